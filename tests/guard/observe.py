"""Run a case, and return all that a user sees of it, as lines of text under the names of fields."""

import hashlib
import json
import re
import shutil
import warnings
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path

import fp8convert
from tests.guard.inputs import build, build_for
from tests.guard.tensors import read_shard

# These fields are prose, or count its bytes. Every other one is a decision or a stored byte.
WORDING = {"message", "notes", "reasons", "advice", "card", "size"}
# A calibration's sums differ between CPUs, and a size changes with any word of the card.
UNRECORDED = {"calibrated", "size"}
_DECISIONS = (
    *("recipe", "scheme", "experts", "block", "scale_dtype", "format", "requantized"),
    *("tensors_quantized", "tensors_kept"),
)
_CALIBRATED = re.compile(r"(input|activation|\.[kv]|cache_[kv])(_global)?_scale(_2)?$")
_OUT, _MANIFEST = Path("out"), "fp8convert.json"
_ON_CPU = {"device": "cpu", "threads": 1}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def observe(case):
    fields = {}
    try:
        build_for(case.source, case.options)
        _COMMANDS[case.command](fields, case.source, dict(case.options))
    except fp8convert.Fp8ConvertError as error:
        fields |= {"refused": ["yes"], "message": [str(error)]}
    except Exception as error:
        fields["crashed"] = [repr(error)]
    finally:
        shutil.rmtree(_OUT, ignore_errors=True)
    here = f"{Path.cwd()}/"
    return {key: [line.replace(here, "") for line in lines] for key, lines in fields.items()}


def _named(result, *names):
    return [f"{name}: {getattr(result, name)}" for name in names]


def _notes(result):
    return [*result.notes, *(f"warning: {text}" for text in result.warnings)]


def _engines(verdicts):
    return {
        "engines": [f"{v.engine}: {v.verdict} {v.evidence} {v.tensor_parallel}" for v in verdicts],
        "advice": [f"{v.engine}: {v.reason} | {v.blocked} | {v.command}" for v in verdicts],
    }


def _plan(fields, source, options):
    result = fp8convert.plan(source, **options)
    fields |= _engines(result.engines)
    fields["decisions"] = _named(result, *_DECISIONS, "family_known", "shards", "source_bytes")
    fields["plan"] = [
        f"{t.name} {t.dtype} {t.shape} {t.action} guess={t.guess} {t.source_bytes} {t.output_bytes}"
        for t in result.tensors
    ]
    fields["reasons"] = [f"{g.name} x{g.count} {g.action}: {g.reason}" for g in result.groups]
    fields["notes"] = _notes(result)
    fields["size"] = [str(result.output_bytes)]


def _convert(fields, source, options):
    result = fp8convert.convert(source, _OUT, **_ON_CPU, **options)
    fields["decisions"] = _named(result, *_DECISIONS) + _named(result.error, "exact", "changed")
    fields["notes"] = _notes(result)
    fields |= _written(is_calibrated="calibration_text" in options or "kv_text" in options)


def _plan_and_convert(fields, source, options):
    _plan(fields, source, options)
    planned = {key: fields[key] for key in ("decisions", "notes")}
    _convert(fields, source, options)
    for key, lines in planned.items():
        fields[key] = lines + [f"convert: {line}" for line in fields[key] if line not in lines]


def _dequantize(fields, source, options):
    result = fp8convert.dequantize(source, _OUT, **_ON_CPU, **options)
    fields["decisions"] = _named(result, "tensors_dequantized")
    fields["notes"] = _notes(result)
    fields |= _written(is_calibrated=False)


def _written(is_calibrated):
    manifest = json.loads((_OUT / _MANIFEST).read_bytes())
    del manifest["digests"]
    choices = manifest.pop("choices")
    fields = {"bytes": [], "files": [], "calibrated": []}
    for key in {"input_scales", "kv_scales"} & choices.keys() if is_calibrated else ():
        fields["calibrated"].append(f"{key}: {choices[key]}")
        choices[key] = "calibrated"
    fields["calibrated"].sort()
    fields["manifest"] = [f"{k}: {json.dumps(v)}" for k, v in (choices | manifest).items()]
    for path in sorted(_OUT.iterdir()):
        if path.suffix == ".safetensors":
            _add_shard(fields, path, is_calibrated)
        elif path.name != _MANIFEST:
            key = {"config.json": "config", "README.md": "card"}.get(path.name, "files")
            lines = path.read_bytes().decode().split("\n")
            fields.setdefault(key, []).extend([f"== {path.name}", *lines])
    return fields


def _add_shard(fields, path, is_calibrated):
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    fields["bytes"].append(f"== {path.name} {path.stat().st_size} {digest(header)}")
    for name, tensor in read_shard(path).items():
        key = "calibrated" if is_calibrated and _CALIBRATED.search(name) else "bytes"
        fields[key].append(f"{name} {tensor.dtype} {tensor.shape} {digest(tensor.data)}")


def _live(load, fields, source, options):
    """The option `served` names the checkpoint whose config is given, or is empty for no config."""
    import torch

    given, config = load(source), None
    if served := options.pop("served", source):
        build(served)
        config = json.loads(Path(served, "config.json").read_bytes())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = list(fp8convert.quantize_named(given, config, **options))
    fields["bytes"] = []
    for name, tensor in outputs:
        data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        fields["bytes"].append(f"{name} {tensor.dtype} {tuple(tensor.shape)} {digest(data)}")
    fields["notes"] = [str(one.message) for one in caught if one.category is UserWarning]


def _as_pairs(source):
    from safetensors.torch import load_file

    shards = sorted(Path(source).glob("*.safetensors"))
    return iter(sorted(pair for shard in shards for pair in load_file(shard).items()))


def _in_transformers(source):
    from transformers import AutoModelForCausalLM

    with redirect_stderr(StringIO()):  # its progress bar
        return AutoModelForCausalLM.from_pretrained(source)


def _as_module(source):
    import torch

    model = torch.nn.Module()
    for name, tensor in _as_pairs(source):
        *path, last = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, torch.nn.Parameter(tensor, requires_grad=False))
    return model


def _verify(fields, checkpoint, options):
    result = fp8convert.verify(checkpoint, threads=1, **options)
    fields |= _engines(result.engines)
    found = sorted(f"{one.severity} {one.check} {one.tensor}" for one in result.findings)
    fields["verdict"] = _named(result, "ok", "tensors_checked") + found
    fields["notes"] = [*sorted(one.text for one in result.findings), *result.unchecked]


def _diff(fields, first, options):
    build(second := options.pop("b"))
    result = fp8convert.diff(first, second, threads=1, **options)
    fields["verdict"] = [
        *_named(result, "ok", "verdict", "tensors_compared"),
        *(f"structure: {one.kind}" for one in result.structure),
        *(f"{one.side}: {one.recipes} {one.nearest} {one.command}" for one in result.explanations),
    ]
    fields["notes"] = [result.summary, *result.warnings, *result.unchecked]


_COMMANDS = {
    "plan": _plan,
    "convert": _convert,
    "both": _plan_and_convert,
    "dequantize": _dequantize,
    "stream": partial(_live, _as_pairs),
    "model": partial(_live, _as_module),
    "loaded": partial(_live, _in_transformers),
    "verify": _verify,
    "diff": _diff,
}
