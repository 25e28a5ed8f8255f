"""The GPUs that models are served on: those in gpus.json, and this machine's."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from fp8convert.arguments import MIB
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import listed
from fp8convert.quant.devices import shows_gpu

# The generations between which engines choose other kernels. Blackwell has two: the B200's, which
# the B300 shares, and that of the RTX 50 and RTX PRO series.
AMPERE, ADA, HOPPER, B200, RTX_50, CDNA3, CDNA4 = range(1, 8)
_GENERATIONS = {80: AMPERE, 86: AMPERE, 89: ADA, 90: HOPPER, 100: B200, 103: B200, 120: RTX_50}


@dataclass(frozen=True)
class GpuType:
    name: str
    architecture: str
    capability: int  # 90 for sm_90, and 0 for AMD
    memory: int  # bytes, as the driver reports them with its default ECC setting
    memory_is_read: bool  # from a driver's output, and not estimated from the nominal size

    @property
    def generation(self) -> int | None:
        amd = {"CDNA3": CDNA3, "CDNA4": CDNA4}.get(self.architecture)
        return _GENERATIONS.get(self.capability, amd)


def _key(name: str) -> str:
    """Drop only what tells no two GPUs apart, so that "RTX 4090 Laptop GPU" is not a 4090."""
    return re.sub(r"nvidia|geforce|rtx|amd|instinct|[\s_-]", "", name.lower())


_ROWS = json.loads(Path(__file__).with_name("gpus.json").read_bytes())
GPUS: dict[str, GpuType] = {
    row["name"]: GpuType(
        row["name"], row["architecture"], row["capability"], row["mib"] * MIB, row["memory_is_read"]
    )
    for row in _ROWS
}
COMMON = tuple(GPUS[name] for name in ("RTX 4090", "A100-80GB", "H100", "B200"))
_BY_KEY = {
    _key(name): GPUS[row["name"]] for row in _ROWS for name in (row["name"], *row["aliases"])
}
_ARCHITECTURES = {gpu.capability: gpu.architecture for gpu in GPUS.values()}


def gpu_named(text: str) -> GpuType:
    """Return the GPU of this name, as people or nvidia-smi write it."""
    key = _key(str(text))
    if key in _BY_KEY:
        return _BY_KEY[key]
    if sizes := [name for name in GPUS if _key(name.rpartition("-")[0] or name) == key]:
        raise Fp8ConvertError(f"The {text} comes in several sizes. Choose {listed(sizes, 'or')}.")
    raise Fp8ConvertError(f"'{text}' is not a known GPU. Choose {listed(list(GPUS), 'or')}.")


def local_gpus() -> tuple[GpuType, int] | None:
    """Return the first visible NVIDIA GPU and how many are like it, if the driver can be asked."""
    if not shows_gpu():
        return None
    try:
        from fp8convert.quant.cuda import count_gpus

        found = [_ask_driver(index) for index in range(count_gpus())]
    except (ImportError, Fp8ConvertError):
        return None
    return (found[0], sum(gpu.name == found[0].name for gpu in found)) if found else None


def _ask_driver(index: int) -> GpuType:
    """`cuda.Gpu` would need NVRTC, and take memory on the GPU for a context."""
    from cuda.bindings import driver

    from fp8convert.quant.cuda import call

    device, attributes = call("cuDeviceGet", index), driver.CUdevice_attribute
    major, minor = (
        call("cuDeviceGetAttribute", attribute, device)
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    capability = 10 * major + minor
    return GpuType(
        name=call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(),
        architecture=_ARCHITECTURES.get(capability, f"sm_{capability}"),
        capability=capability,
        memory=int(call("cuDeviceTotalMem", device)),
        memory_is_read=True,
    )
