"""Convert a bf16 checkpoint to block-wise FP8. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fp8convert.errors import Fp8ConvertError

if TYPE_CHECKING:
    from fp8convert.commands.convert import ConvertResult, convert
    from fp8convert.commands.doctor import BackendCheck, DoctorResult, doctor

__version__ = "0.1.0"
__all__ = [
    "BackendCheck",
    "ConvertResult",
    "DoctorResult",
    "Fp8ConvertError",
    "__version__",
    "convert",
    "doctor",
]

# Imported at first use, so that `fp8convert --help` does not wait for numpy.
_COMMAND_OF = {
    "ConvertResult": "convert",
    "convert": "convert",
    "BackendCheck": "doctor",
    "DoctorResult": "doctor",
    "doctor": "doctor",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _COMMAND_OF:
            raise AttributeError(f"module 'fp8convert' has no attribute '{name}'")
        return getattr(import_module(f"fp8convert.commands.{_COMMAND_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
