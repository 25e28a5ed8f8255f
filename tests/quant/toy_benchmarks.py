"""`python -m benchmarks`, with the same arguments, at toy sizes on the emulator."""

import runpy
import sys
from functools import partial

import pytest

from benchmarks import (
    cuda_command,
    cuda_fp4,
    cuda_kernel,
    cuda_link,
    cuda_rivals,
    cuda_timing,
    rivals,
    rounding_step,
)
from benchmarks import tensor_api as api
from benchmarks.inputs import one_weight
from tests.quant.emulated_torch import emulate_torch, mend_triton
from tests.quant.emulator import emulate

EMULATED_COMMAND = """
import pytest
from fp8convert.__main__ import main
from tests.quant.emulator import emulate
emulate(pytest.MonkeyPatch())
main()
"""

patch = pytest.MonkeyPatch()
for module in cuda_kernel, cuda_rivals:
    patch.setattr(module, "SHAPES", [(128, 256)])
patch.setattr(cuda_fp4, "SHAPE", (128, 256))
# Each case is a compilation, so of those that differ only in their formula one is kept.
cases = {(dtype, block, cast): recipe for dtype, block, recipe, cast in cuda_kernel.CASES}
patch.setattr(cuda_kernel, "CASES", [(d, b, recipe, c) for (d, b, c), recipe in cases.items()])
patch.setattr(cuda_fp4, "FP4_RECIPES", ["llm-compressor-mxfp4", "search-nvfp4"])
patch.setattr(rounding_step, "ROWS", [8])
patch.setattr(cuda_timing, "WEIGHTS_IN_ROTATION", 0)
patch.setattr(cuda_timing, "ROUNDS", 1)
patch.setattr(cuda_link, "STRIPS", [(128, 256)])
calls = [(f, block, (*(min(n, 2) for n in shape[:-1]), 256)) for f, block, shape in api.CASES]
patch.setattr(api, "CASES", list(dict.fromkeys(calls)))
patch.setattr(api, "MOST_CALLS", 2)
patch.setattr(api, "BEYOND_CACHE", 1000)
patch.setattr(cuda_command, "dense", lambda layers: one_weight(128, 256))
patch.setattr(cuda_command, "in_turns", partial(cuda_command.in_turns, warm_up=0))
patch.setattr("os.sync", lambda: None)  # it would wait for other tests' files
patch.setattr(rivals, "FP8CONVERT", (sys.executable, "-c", EMULATED_COMMAND))
usual_script = rivals.usual_script
patch.setattr(rivals, "usual_script", lambda *folders, device: usual_script(*folders))

mend_triton(patch)
with emulate_torch(patch, emulate(patch)):
    runpy.run_module("benchmarks", run_name="__main__")
