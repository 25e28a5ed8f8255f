"""`python -m tools.sweep`: every family through every engine, into the package's evidence."""

import argparse
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from fp8convert.engines.evidence import stored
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


def sweep(engine, folders, store, setups):
    store.mkdir(exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory() as scratch, started(engine, scratch) as ask:
        for family, folder in folders:
            answers = store / f"{folder.name}.json"
            results[family] = entry = results_of(ask, engine, family, folder, answers, setups)
            outcome = f"{len(entry['setups'])} runs" if setups else report.outcome(entry, engine)
            print(f"{engine} {family} {outcome}\n", end="", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument("families", nargs="*", default=tiny.FAMILIES, help="by default, all")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "sweep", help="its store")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="by default, all")
    parser.add_argument("--setups", default="", metavar="REGEX", help="only those of such a name")
    given = parser.parse_args()
    engines, is_partial = given.engine or ENGINES, bool(given.engine or given.setups)
    if unknown := sorted({*given.families} - {*tiny.FAMILIES}):
        parser.error(f"transformers has no causal or image-text model of the type {unknown[0]}")
    if reason := next(filter(None, map(why_not, engines)), None):
        parser.error(reason)
    versions = {engine: version_of(engine) for engine in engines}
    if is_partial and not versions.items() <= stored()["engines"].items():
        parser.error("the evidence is of other versions, so drop --engine and --setups")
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
    stores = {engine: work / f"{engine}-{version}" for engine, version in versions.items()}
    with ThreadPoolExecutor(len(LANES)) as pool:
        lanes = [
            pool.submit(sweep, engine, folders[first::step], stores[engine], given.setups)
            for engine, first, step in LANES
            if engine in engines
        ]
    if is_partial:
        report.amend([lane.result() for lane in lanes], given.setups)
    else:
        report.update(versions, [lane.result() for lane in lanes], unbuilt)


if __name__ == "__main__":
    main()
