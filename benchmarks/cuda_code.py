"""What NVRTC makes of the CUDA kernels: registers, spills and instructions. It needs no GPU."""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import files
from pathlib import Path

from benchmarks.inputs import FP4_RECIPES, fp4_kernel
from benchmarks.measure import Settings, run_command
from fp8convert.quant.backend import Kernel
from fp8convert.quant.dtypes import Dtype, ScaleDtype
from fp8convert.quant.nvrtc import KernelVariant, cubin
from fp8convert.quant.recipes import RECIPES
from fp8convert.quant.schemes import BLOCK_128, CHANNEL, E2M1, MXFP4, NVFP4, Block

ARCHS = 80, 90
_DEFAULT = Kernel(Dtype.BF16, BLOCK_128, RECIPES["ue8m0"].arithmetic)
KERNELS = {
    "128x128, `ue8m0`": _DEFAULT,
    "128x128, `ue8m0`, from fp32": replace(_DEFAULT, dtype=Dtype.F32),
    **{
        f"{'channel' if block == CHANNEL else block}, `{recipe}`": Kernel(
            Dtype.BF16, block, RECIPES[recipe].arithmetic
        )
        for block, recipe in (
            (BLOCK_128, "float"),
            (BLOCK_128, "llm-compressor"),
            (Block(1, 128), "ue8m0"),
            (Block(1, 128), "float"),
            (MXFP4.block, "torchao-mx"),
            (CHANNEL, "ue8m0"),
            (CHANNEL, "llm-compressor"),
        )
    },
    **{f"`{recipe}`": fp4_kernel(recipe)[0] for recipe in FP4_RECIPES},
    "dequantize 128x128": Kernel.to_dequantize(Dtype.BF16, BLOCK_128),
    "dequantize channel": Kernel.to_dequantize(Dtype.BF16, CHANNEL),
    "dequantize NVFP4": Kernel.to_dequantize(Dtype.BF16, NVFP4.block, ScaleDtype.FP32, E2M1),
}


def run(settings: Settings) -> None:
    figures = "registers", "spilled bytes", "instructions a weight"
    columns = ["kernel", *(f"sm_{arch}: {figure}" for arch in ARCHS for figure in figures)]
    rows = ([name, *_cells(kernel, settings.scratch)] for name, kernel in KERNELS.items())
    settings.table("cuda code", columns, rows)


def _cells(kernel: Kernel, scratch: Path) -> Iterator[str]:
    nvdisasm = next(one for one in files("nvidia-cuda-nvdisasm") or () if one.name == "nvdisasm")
    for arch in ARCHS:
        code = cubin(KernelVariant(kernel, arch, hardware_cast=arch >= 89))
        (path := scratch / "kernel.cubin").write_bytes(code)
        listing = run_command([Path(nvdisasm.locate()), "--print-code", path])
        stored, instructions = usual_path(listing)
        bits = 8 * kernel.dtype.bits.itemsize if kernel.inverse else 8 >> kernel.element.packed
        yield from map(str, registers_and_spills(code))
        yield f"{instructions / (stored / bits):.1f}"


def registers_and_spills(code: bytes) -> tuple[int, int]:
    """A thread's registers, and the bytes of its stack, which holds what did not fit in them."""

    def attribute(number: int) -> int:
        # A record of the section .nv.info: format 4, the attribute, 8 bytes: a symbol and a value.
        records = re.findall(re.escape(bytes([4, number, 8, 0])) + b"(.{8})", info, re.DOTALL)
        return max(int.from_bytes(record[4:], "little") for record in records)

    table, size, count = struct.unpack_from("<Q10xHH", code, 0x28)  # ELF's section headers
    sections = (struct.unpack_from("<4xI16xQQ4xI", code, table + i * size) for i in range(count))
    info = next(code[at : at + n] for kind, at, n, of in sections if (kind, of) == (7 << 28, 0))
    return attribute(0x2F), attribute(0x11)


def usual_path(listing: str) -> tuple[int, int]:
    """The bits that a thread stores, and its instructions, on the path of aligned, finite weights.

    That is taken to be the shortest of the paths with the most wide loads and stores. Each loop
    counts once, so the listing can be read backwards, with the best way on from each place.
    """
    nowhere = (-(10**9), 0, 0)
    best, labels = nowhere, {}  # bits stored, bits loaded, and minus the instructions
    for label, condition, name, rest in reversed(
        re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(@\S+ )?\s*([\w.]+)(.*);", listing, re.MULTILINE)
    ):
        if label:
            labels[label] = best
            continue
        if name.startswith(("BRA", "EXIT", "RET")):
            target = re.search(r"\.L\w+", rest)
            taken = labels.get(target[0], nowhere) if target else (0, 0, 0)
            best = max(taken, best) if condition or "," in rest or ".DIV" in name else taken
        width = 128 if ".128" in name else 64 if ".64" in name else 0
        cost = 100 if name.startswith("CALL") else 1  # a division's slow path
        stored, loaded = (width * name.startswith(kind) for kind in ("STG", "LDG"))
        best = best[0] + stored, best[1] + loaded, best[2] - cost
    return best[0], -best[2]
