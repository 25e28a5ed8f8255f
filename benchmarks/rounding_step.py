"""Calibrated rounding's inner step on one core: the kernel against the torch reference."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median

import torch

from benchmarks.measure import Settings, in_turns, ratio, seconds
from fp8convert.quant.cpu import runnable_versions
from fp8convert.quant.feedback import PANEL, Panel, on_cpu, probe
from fp8convert.quant.schemes import BLOCK_FP8, MXFP4, NVFP4
from fp8convert.rounding.method import round_panel

Step = Callable[[Panel], None]

SCHEMES = {"FP8": BLOCK_FP8, "NVFP4": NVFP4, "MXFP4": MXFP4}
ROWS = 1536, 8192


def run(settings: Settings) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    kernels = {version: partial(on_cpu, version=version) for version in runnable_versions()}
    compare(settings, "rounding step", kernels, "cpu")
    torch.set_num_threads(threads)


def compare(settings: Settings, title: str, kernels: Mapping[str, Step], device: str) -> None:
    columns = ["format", "panel", "reference, ms", *(f"reference / {name}" for name in kernels)]
    settings.table(title, columns, _rows(kernels, device, settings.rounds))


def _rows(kernels: Mapping[str, Step], device: str, rounds: int) -> Iterator[list[str]]:
    steps = {"reference": round_panel, **kernels}
    for name, scheme in SCHEMES.items():
        for rows in ROWS:
            panel = probe(scheme, PANEL, rows, device)
            times = in_turns({n: partial(_seconds, s, panel) for n, s in steps.items()}, rounds)
            ratios = (ratio(times["reference"], times[kernel]) for kernel in kernels)
            yield [name, f"{rows}x{PANEL}", f"{1e3 * median(times['reference']):.0f}", *ratios]


def _seconds(step: Step, panel: Panel) -> float:
    """By the host's clock on a card too, since most of the reference's time there is launches."""
    wait = torch.cuda.synchronize if panel.values.is_cuda else lambda: None
    fresh = panel._replace(values=panel.values.clone())
    wait()
    return seconds(lambda: (step(fresh), wait()))
