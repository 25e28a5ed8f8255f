"""One family through one engine.

Each answer is stored under a digest of the checkpoint that was loaded, so a sweep that was stopped
goes on, and after a change to the rules only the outputs that it changed are loaded again.
"""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from fp8convert import convert, dequantize
from fp8convert.engines.evidence import DEQUANTIZING
from fp8convert.storage.listing import read_listing
from fp8convert.storage.sources import locate
from tools.sweep.judging import cache_fault_of, can_be_judged, fault_of, why_unusable
from tools.sweep.outputs import (
    WAY_BACK,
    WITH_FP4,
    default_of,
    mixes_of,
    outputs_of,
    way_back_of,
    without_calibration,
    without_evidence,
)
from tools.sweep.report import record_of
from tools.sweep.tiny import for_fp4


def results_of(ask, engine, family, folder, store, setups=""):
    """The family's entry in the evidence, as far as this engine and these setups decide it."""

    def chosen(outputs):
        return [output for output in outputs if re.search(setups, output.name)]

    default = default_of(read_listing(locate(folder)))
    outputs = _outputs(folder, family, engine, default, fp4=False)
    answers = _answers(ask, folder, chosen(outputs), store)
    whole = [output.variant for output in outputs if "keep" not in output.options]
    entry = {
        "default": default and str(default.support.variant.setup),
        "setups": {},
        "class": outputs[0].variant.model_class if outputs else None,
        "quantized": {kind for variant in whole for kind in variant.quantized},
        "kept": {kind for variant in whole for kind in variant.kept},
    }
    if reason := why_unusable(answers["source"]):
        return entry | {engine: reason}
    entry[engine] = {}
    _judge(entry, engine, chosen(outputs), answers)

    def judge_twin(twin, outputs):
        if outputs := chosen(outputs):
            answers = _answers(ask, twin, outputs, store.with_name(f"{twin.name}.json"))
            _judge(entry, engine, outputs, answers)

    if family in WITH_FP4:
        twin = for_fp4(folder)
        judge_twin(twin, _outputs(twin, family, engine, default, fp4=True))
    if family in WITH_FP4 and engine != "lmdeploy":  # which has only one scheme
        twin = for_fp4(folder, head=True)
        judge_twin(twin, mixes_of(read_listing(locate(twin)), engine))
    return entry


def _outputs(folder, family, engine, default, fp4):
    outputs = outputs_of(read_listing(locate(folder)), family, engine, fp4)
    if engine == "transformers" and default and default.output.has_fp4 == fp4:
        outputs.append(way_back_of(default))
    return outputs


def _judge(entry, engine, outputs, answers):
    for output in outputs:
        if not can_be_judged(output.name, answers[output.digest]["gpu"], answers["source"]):
            continue
        paths = {
            path: fault_of(one, answers["source"]) for path, one in answers[output.digest].items()
        }
        if "kv_cache" in output.options and engine != "transformers":  # which has no FP8 cache
            paths["gpu"] = paths["gpu"] or cache_fault_of(answers[output.digest]["gpu"])
        if output.name == WAY_BACK:
            entry[WAY_BACK] = paths["gpu"].text if paths["gpu"] else True
            continue
        entry["setups"][output.name] = record_of(output.setup)
        entry[engine][output.name] = record_of(paths["gpu"]) if paths["gpu"] else True
        if paths.get("cpu"):
            entry.setdefault(engine + DEQUANTIZING, {})[output.name] = record_of(paths["cpu"])


def _answers(ask, folder, outputs, store):
    answers = json.loads(store.read_bytes()) if store.exists() else {}
    if "source" not in answers:
        first = ask("load", source=folder, outputs=[])
        answers["source"] = first.get("source", first)
    pending = {output.digest: output for output in outputs if output.digest not in answers}
    if pending and not why_unusable(answers["source"]):
        with TemporaryDirectory() as scratch:
            converted = [
                (Path(scratch, digest), one.block, one.static) for digest, one in pending.items()
            ]
            for (place, *_), output in zip(converted, pending.values(), strict=True):
                with without_evidence(), without_calibration():
                    convert(folder, place, device="cpu", threads=1, **output.options)
                if output.name == WAY_BACK:
                    dequantize(place.rename(place.with_suffix(".fp8")), place, threads=1)
            found = ask("load", source=folder, outputs=converted)
        if "error" in found:
            raise RuntimeError(f"{folder.name} loaded once, and then not: {found['error']}")
        answers |= dict(zip(pending, found["outputs"], strict=True))
    store.with_suffix(".part").write_text(json.dumps(answers))
    store.with_suffix(".part").replace(store)
    return answers
