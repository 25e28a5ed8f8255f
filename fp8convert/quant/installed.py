"""Where the build put the contents of kernels/."""

import sys
from functools import cache
from pathlib import Path


@cache
def kernels_folder() -> Path:
    """The folder with the CUDA source and, if there was a C++ compiler, the CPU library.

    It is inside the package, unless the package was imported from a checkout: then it is inside
    the installed copy, further down the path.
    """
    roots = [Path(__file__).parents[2], *map(Path, sys.path)]
    folders = [root / "fp8convert" / "_kernels" for root in roots]
    return next((folder for folder in folders if folder.is_dir()), folders[0])
