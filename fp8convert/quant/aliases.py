"""Other tools' names for our schemes: llm-compressor's presets, and `mxfp8`."""

from typing import NamedTuple

from fp8convert.errors import Fp8ConvertError


class Alias(NamedTuple):
    """The options that a name stands for."""

    scheme: str
    block: str | None = None
    activations: str | None = None

    def __str__(self) -> str:
        return " ".join(f"--{key} {value}" for key, value in self._asdict().items() if value)


# The presets of compressed-tensors 0.21 whose weights and activations are exactly ours.
ALIASES = {
    "mxfp8": Alias("mx"),
    "FP8_BLOCK": Alias("block", "128x128", "dynamic"),
    "FP8_DYNAMIC": Alias("channel", activations="dynamic"),
    "FP8": Alias("tensor", activations="static"),
    "NVFP4": Alias("nvfp4", activations="static"),
    "NVFP4A16": Alias("nvfp4", activations="dynamic"),
    "MXFP4A16": Alias("mxfp4", activations="dynamic"),
}
# `fp8` and `nvfp4` name number formats, so only the capitals ask for a calibration.
_IN_ANY_CASE = {
    name.upper(): alias for name, alias in ALIASES.items() if alias.activations != "static"
}
_LOOKALIKES = {
    "fp8": "Choose block, the default, or channel, tensor or mx. In capitals, FP8 is "
    f"llm-compressor's name for {ALIASES['FP8']}.",
    "MXFP4": "llm-compressor's preset of that name has FP4 activations, which fp8convert does not "
    "write. Choose mxfp4, which is its MXFP4A16.",
    "MXFP8A16": "llm-compressor's preset of that name has 16-bit activations. Choose mxfp8, which "
    "has the same weights and FP8 activations.",
}


def alias_of(name: object) -> Alias | None:
    """Return what a name stands for, or None if it is no alias."""
    if not isinstance(name, str):
        return None
    if advice := _LOOKALIKES.get(name):
        raise Fp8ConvertError(f"There is no scheme '{name}'. {advice}")
    return ALIASES.get(name) or _IN_ANY_CASE.get(name.upper().replace("-", "_"))
