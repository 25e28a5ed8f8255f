import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.measure import Settings

SUITES = ("cpu_kernel", "cuda_kernel", "large_model", "small_model", "memory", "cuda_command")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="+", choices=SUITES)
parser.add_argument("--scratch", help="a folder on the disk to measure, with 25 GB free")
parser.add_argument("--peer-python", help="a Python that has llm-compressor, for small_model")
arguments = parser.parse_args()
if "small_model" in arguments.suites and not arguments.peer_python:
    parser.error("small_model needs --peer-python; `make bench` sets it up")

for suite in arguments.suites:
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        import_module(f"benchmarks.{suite}").run(Settings(Path(scratch), arguments.peer_python))
