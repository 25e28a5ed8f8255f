"""Stand-ins for compiled libraries that need a GPU build of torch. Engines import them at once."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from transformers.utils import import_utils


class Absent(type):
    """A name in such a library. It can be imported and subclassed, and computes nothing."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __getitem__(cls, _):
        return cls

    def __call__(cls, *_, **__):
        if not cls.__name__.startswith(
            "sgl_kernel"
        ):  # modules build transforms and kernels on import
            return cls
        raise NotImplementedError(f"{cls.__name__} is absent without a GPU")


class _Finder:
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, *_):
        if any(f"{name}.".startswith(f"{package}.") for package in self._packages):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(Absent(module.__name__, (), {}), name)


def stand_in_for(*packages):
    # transformers caches the true answers, and so never uses the stand-in.
    import_utils.is_torchvision_available()
    import_utils.is_torchvision_v2_available()
    sys.meta_path.insert(0, _Finder(packages))
