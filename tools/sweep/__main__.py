"""`python -m tools.sweep`: every family through every engine, into the package's evidence."""

import argparse
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from tests.serving.engine import ROOT, started, version_of, why_not
from tools.sweep import report, tiny
from tools.sweep.judging import shortened
from tools.sweep.outputs import WITH_FP4
from tools.sweep.running import results_of

# With its two load paths and its forward pass, transformers takes as long as the others together.
LANES = (
    *(("transformers", first, 2) for first in (0, 1)),
    *((engine, 0, 1) for engine in ("vllm", "sglang", "lmdeploy")),
)
ENGINES = sorted({engine for engine, _, _ in LANES})


def sweep(engine, folders, store):
    store.mkdir(exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch, started(engine, scratch) as ask:
        for family, folder in folders:
            results[family] = results_of(ask, engine, family, folder, store / f"{folder.name}.json")
            print(
                f"{engine} {family} {report.outcome(results[family], engine)}\n", end="", flush=True
            )
    return results


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument("families", nargs="*", default=tiny.FAMILIES, help="by default, all")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "sweep", help="its store")
    given = parser.parse_args()
    if unknown := sorted({*given.families} - {*tiny.FAMILIES}):
        parser.error(f"transformers has no causal or image-text model of the type {unknown[0]}")
    if reason := next(filter(None, map(why_not, ENGINES)), None):
        parser.error(reason)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    folders, unbuilt, work = [], {}, given.work.absolute()
    for family in given.families:
        try:
            folders.append((family, folder := tiny.saved(family, work / "models")))
            if family in WITH_FP4:  # before the engines' threads, which would race to make it
                tiny.for_fp4(folder)
                tiny.for_fp4(folder, head=True)
        except Exception as error:
            unbuilt[family] = shortened(f"{type(error).__name__}: {' '.join(str(error).split())}")
    versions = {engine: version_of(engine) for engine in ENGINES}
    with ThreadPoolExecutor(len(LANES)) as pool:
        lanes = [
            pool.submit(sweep, engine, folders[first::step], work / f"{engine}-{versions[engine]}")
            for engine, first, step in LANES
        ]
    report.update(versions, [lane.result() for lane in lanes], unbuilt)


if __name__ == "__main__":
    main()
