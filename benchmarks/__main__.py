import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import CPU, GPU, LONG
from benchmarks.measure import INCOMPLETE, Settings

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="+", choices=("cpu", "gpu", *CPU, *GPU, *LONG))
parser.add_argument("--scratch", help="a folder on the disk to measure, with twice the memory free")
parser.add_argument("--peer-python", help="a Python that has llm-compressor")
parser.add_argument("--baseline-python", help="a Python that has another release, for `tensors`")
parser.add_argument("--rounds", type=int, default=5, help="for whole commands")
parser.add_argument("--layers", type=int, default=9, help="of `cuda_command`; 36 make 16 GB")
parser.add_argument(
    "--text", type=Path, nargs="*", default=(), help="more, for `calibration` and `mixes`"
)
parser.add_argument("--page", type=Path, help="a Markdown page whose tables and chart to replace")
arguments = parser.parse_args()

skipped: list[str] = []
for name in arguments.suites:
    for suite in {"cpu": CPU, "gpu": GPU}.get(name, [name]):
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            settings = Settings(
                Path(scratch),
                arguments.peer_python,
                arguments.rounds,
                arguments.page,
                arguments.baseline_python,
                arguments.layers,
                skipped,
                arguments.text,
            )
            import_module(f"benchmarks.{suite}").run(settings)
for reason in skipped:
    print(f"Not measured: {reason}")
sys.exit(INCOMPLETE if skipped else 0)
