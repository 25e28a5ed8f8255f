"""What `diff` finds in headers and in each `quantization_config`: differences, and load errors."""

import re
from collections.abc import Iterator, Sequence

from fp8convert.compare.checks import Finding, check_headers, check_names
from fp8convert.compare.engine_checks import check_engines
from fp8convert.compare.explanations import Input
from fp8convert.compare.pairs import Difference, difference_in
from fp8convert.engines.engines import ENGINES
from fp8convert.engines.rulings import recorded_engine
from fp8convert.engines.support import EngineSupport
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.encoding import Encoding
from fp8convert.formats.fp8 import FP8
from fp8convert.model.decoder import Decoder
from fp8convert.model.names import experts_module, is_later_expert, module_of
from fp8convert.quant.recipes import names_in_recipe, recipe_named

# With the same tensors and settings, a bf16 source has these faults too.
_INHERITED = ("shape", "incomplete", "unused")


def in_side(side: Input, kind: str, found: Finding) -> Difference:
    claim = found.claim and f"{found.claim} in {side.letter}"
    text = f"In {side.letter}, {found.text}"
    return Difference(kind=kind, tensor=found.tensor, text=text, claim=claim)


def config_differences(a: Checkpoint, b: Checkpoint) -> list[Difference]:
    if not (a.quantized and b.quantized):
        return []
    first, second = _meaning(a), _meaning(b)
    found = [
        Difference(kind=kind, text=f"The {subject} is {x} in A, and {second[kind, subject]} in B.")
        for (kind, subject), x in first.items()
        if second.get((kind, subject), x) != x
    ]
    return [*sorted(found, key=lambda difference: difference.text), *_scheme_differences(a, b)]


def _meaning(model: Checkpoint) -> dict[tuple[str, str], object]:
    """Return what the quantization_config says, keyed by the kind of difference and a subject."""
    quant, config = model.quant_config, model.quantization or {}
    if quant is None:
        return {("unreadable", "quantization_config"): "there" if config else "missing"}
    scaled = [p for name, p in model.parameters.items() if p.scales and not is_later_expert(name)]
    endings = {"scale" + p.scales.name.rpartition("scale")[2] for p in scaled if p.scales}
    meaning: dict[tuple[str, str], object] = {
        ("unreadable", "quantization_config"): "there",
        ("layout", "format"): quant.format,
        ("layout", "layout of experts"): model.experts_layout,
        ("config", "block"): " and ".join(sorted({str(group.scheme) for group in quant.groups})),
        ("config", "kind of activations"): quant.activations,
        ("config", f"ending of scale names in {quant.format}"): sorted(endings),
        ("config", "KV cache"): quant.kv_cache or "not FP8",
    }
    if stored := {" ".join(filter(None, Encoding.of(p)[2:5])) for p in scaled if p.stored}:
        meaning["config", f"storage of FP4 in {quant.format}"] = " and ".join(sorted(stored))
    if quant.format == FP8:
        meaning["config", "scale_fmt"] = "ue8m0" if quant.powers_of_two else "absent"
        meaning["config", "fmt"] = re.sub(r"^float8_|fn$", "", str(config.get("fmt", "e4m3")))
    return meaning


def _scheme_differences(a: Checkpoint, b: Checkpoint) -> list[Difference]:
    """Name the modules that two mixes quantize differently, where their dtypes do not show that."""
    first, second = a.quant_config, b.quant_config
    if not (first and second and (first.groups[1:] or second.groups[1:])):
        return []
    claims = {}
    for name in filter(b.schemes.__contains__, a.linears):
        x, y, module = a.schemes[name], b.schemes[name], module_of(name)
        in_a, in_b = first.group_of(module).activations, second.group_of(module).activations
        if (x.element, x.scale_dtype) != (y.element, y.scale_dtype):
            continue
        if x.block != y.block:
            claim = f"quantized as {x} in A, and as {y} in B"
        elif in_a != in_b:
            claim = f"given activations that are {in_a} in A, and {in_b} in B"
        else:
            continue
        claims[experts_module(name) or module] = claim
    return [difference_in(module, "config", claim) for module, claim in claims.items()]


def config_errors(side: Input, source: Checkpoint, recipes: Sequence[str]) -> Iterator[Difference]:
    """Yield errors in a quantized side's config. `recipes` reproduce its scales from its source."""
    model = side.model
    if source.rules.architecture.model_type and not model.quantization:
        yield Difference(kind="unreadable", text=f"{side.letter} has no quantization_config.")
    labelled = model.quant_config and model.quant_config.powers_of_two
    for name in names_in_recipe(recipes[0]) if labelled and recipes else ():
        if not recipe_named(name).arithmetic.has_powers_of_two:
            text = (
                f"The config says ue8m0, but the scales are those of {name}, and no powers of two."
            )
            yield Difference(kind="config", text=text)


def load_errors(model: Checkpoint) -> list[Finding]:
    """Return the errors that `verify` finds in a checkpoint without reading a weight."""
    found = list(check_headers(model, Decoder(model.model_tensors(), model.listing, model.rules)))
    if support := EngineSupport.of(model):
        # A peer's bytes may be worth proving even if they suit neither vLLM nor SGLang.
        made_for = recorded_engine(model.listing)
        readers = [made_for] if made_for else ENGINES.values()
        is_excused = any(support.loads(engine).verdict != "no" for engine in readers)
        findings = check_engines(support, None, None, model.listing)
        found += (finding for finding in findings if not (is_excused and finding.check == "engine"))
    return [finding for finding in found if finding.severity == "error"]


def load_faults(
    sides: Sequence[Input], source: Input | None, known: Sequence[Difference], selective: bool
) -> tuple[list[Difference], list[str]]:
    """Return the failures and the warnings among the reasons why a side would not load.

    A fault that both sides have, or that --only may have left out, is only a warning.
    """
    failures, warnings = [], []
    errors = [_errors_of(side.model, side is source) for side in sides]
    reported = {difference.tensor for difference in known} - {None}
    for side, found, of_other in zip(sides, errors, reversed(errors), strict=True):
        shared = {error.text for error in of_other}
        for error in found:
            if error.tensor in reported:
                continue
            text = f"{side.letter} does not load: {error.text}"
            inherited = side is source or (source and error.check in _INHERITED)
            unselected = selective and error.tensor and error.check != "skip_list"
            if error.check != "names" and (inherited or unselected or error.text in shared):
                warnings.append(text)
            else:
                kind = "skip_list" if error.check == "skip_list" else "unloadable"
                failures.append(Difference(kind=kind, tensor=error.tensor, text=text))
    return failures, warnings


def _errors_of(model: Checkpoint, is_source: bool) -> list[Finding]:
    """Leave out a source's names, which `convert` would mend."""
    found = load_errors(model) if model.quantized and model.quantization else check_names(model)
    return [f for f in found if f.severity == "error" and not (is_source and f.check == "names")]
