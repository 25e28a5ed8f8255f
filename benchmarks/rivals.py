"""The command of each way to get from the folder `model` to the folder `out`."""

import sys
from pathlib import Path

from benchmarks.measure import FP8CONVERT, Command
from fp8convert import plan

HERE = Path(__file__).parent


def ours(model: Path, out: Path, device: str = "cpu") -> Command:
    return [*FP8CONVERT, "convert", model, out, "--block", "128", "--device", device]


def ours_in(scheme: str, model: Path, out: Path) -> Command:
    return [*FP8CONVERT, "convert", model, out, "--scheme", scheme, "--device", "cpu"]


def copy(model: Path, out: Path) -> Command:
    return ["cp", "-r", "--reflink=never", model, out]


def bare_io(model: Path, out: Path, way: str = "buffered") -> Command:
    planned = plan(model, block="128")
    share = planned.output_bytes / planned.source_bytes
    return [sys.executable, "-S", HERE / "bare_io.py", model, out, str(share), way]


def usual_script(model: Path, out: Path, way: str = "eager", device: str = "cpu") -> Command:
    return [sys.executable, HERE / "scripts.py", way, model, out, device]


def llm_compressor(model: Path, out: Path, python: str, scheme: str = "FP8_BLOCK") -> Command:
    return [python, HERE / "scripts.py", "llm-compressor", model, out, "cpu", scheme]
