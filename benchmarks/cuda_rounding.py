"""Calibrated rounding's inner step on the card: the kernel against the torch reference."""

from benchmarks.measure import Settings
from benchmarks.rounding_step import compare
from fp8convert.quant.feedback import on_gpu


def run(settings: Settings) -> None:
    compare(settings, "cuda rounding step", {"kernel": on_gpu}, "cuda")
