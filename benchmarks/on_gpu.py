"""Everything that needs a card, for `make gpu`: the GPU tests, then the GPU benchmarks.

Each step is a process of its own, since after a fault in a kernel every later CUDA call in that
process fails too. A step that fails or hangs does not stop the next.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks import GPU
from benchmarks.measure import FP8CONVERT, Command

ROOT = Path(__file__).parents[1]
STEP_SECONDS = 1200
_TIMED_OUT = 124  # the exit code of `timeout`


def all_steps() -> dict[str, Command]:
    # Only files with GPU tests are named, as others import packages that the machine may lack.
    tests = [p for p in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in p.read_text()]
    pytest = sys.executable, "-m", "pytest", "-m", "gpu", "--require-gpu"
    return {
        "nvidia-smi": ["nvidia-smi"],
        "doctor": [*FP8CONVERT, "doctor"],
        **{path.stem: [*pytest, path] for path in tests},
        **{suite: [sys.executable, "-m", "benchmarks", suite] for suite in GPU},
    }


def run_steps(steps: Mapping[str, Command], results: Path, limit: float = STEP_SECONDS) -> bool:
    """Whether all passed. Output is saved as it comes, so a run that is cut short keeps it."""
    results.parent.mkdir(parents=True, exist_ok=True)
    summary, statuses = ["\n## summary\n"], []
    with results.open("wb", buffering=0) as file:

        def save(output: bytes) -> None:
            file.write(output)
            sys.stdout.buffer.write(output)
            sys.stdout.flush()

        for name, command in steps.items():
            save(f"\n## {name}\n".encode())
            start = time.monotonic()
            limited = ["timeout", "--kill-after=10", str(limit), "env", "PYTHONUNBUFFERED=1"]
            with subprocess.Popen(
                [*limited, *command], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            ) as step:
                try:
                    while output := step.stdout.read1():
                        save(output)
                except BaseException:  # `timeout` leads a process group, which Ctrl-C misses
                    step.terminate()
                    raise
            statuses.append(status := step.returncode)
            verdict = {0: "passed", _TIMED_OUT: "timed out"}.get(status, f"failed with {status}")
            summary.append(f"{name}: {verdict} after {time.monotonic() - start:.0f} s\n")
            save(summary[-1].encode())
        save("".join(summary).encode())
    return not any(statuses)


def main() -> None:
    steps = all_steps()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_gpu")
    parser.add_argument("results", type=Path, help="the file for all output")
    parser.add_argument("steps", nargs="*", help=f"by default all: {' '.join(steps)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.steps if name not in steps]:
        parser.error(f"There is no step {unknown[0]}. Choose from {' '.join(steps)}.")
    chosen = {name: steps[name] for name in arguments.steps or steps}
    try:
        passed = run_steps(chosen, arguments.results)
    except OSError as error:
        parser.error(f"{error}. Check that RESULTS can be written and `timeout` is installed.")
    print(f"The results are in {arguments.results}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
