"""What is wrong with an FP8 checkpoint, what that does at load time, and how to mend it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fp8convert.checkpoint.documents import CARD, INDEX, MANIFEST
from fp8convert.checkpoint.files import Files
from fp8convert.checkpoint.side_files import is_weights
from fp8convert.comparing.pairs import Difference, Pair
from fp8convert.comparing.tallies import Tally
from fp8convert.engines.engines import ENGINES, Engine
from fp8convert.engines.support import Cause, Judge
from fp8convert.formats.config import FORMATS
from fp8convert.formats.inventory import CODES, KV_TENSOR, Inventory
from fp8convert.model.completeness import gaps_in_layers, missing_parts
from fp8convert.model.names import layer_of, module_of

_AGAIN = "Convert the bf16 model again."
_GARBAGE = "The model loads, and gives garbage or NaN."
# For each check: what happens at load time, and the way out.
_CHECKS = {
    "files": ("No loader opens it.", "Finish the download or the conversion."),
    "side_files": (
        "A loader that needs the file fails.",
        f"Restore it; if it was removed on purpose, take it out of {MANIFEST} too.",
    ),
    "config": (
        "Engines fail, or take the codes for something else.",
        "Restore the quantization_config, or convert the bf16 model again.",
    ),
    "other_format": (
        "We have no model of how engines read that config.",
        "Load it once in your engine.",
    ),
    "not_fp8": ("Engines would quantize it at load, or fail.", "Run `fp8convert convert` on it."),
    "scales": ("Engines fail on the shape, or leave the weight unscaled.", _AGAIN),
    "stray_scales": ("Engines fail on the unexpected tensor, or scale a weight twice.", _AGAIN),
    "nan code": (_GARBAGE, _AGAIN),
    "bad scale": (_GARBAGE, _AGAIN),
    "not finite": (_GARBAGE, "Convert a checkpoint from before the training diverged."),
    "no power of two": (
        "transformers rounds the scales to powers of two, which changes the weights.",
        "Remove scale_fmt from the config, or convert with --recipe ue8m0.",
    ),
    "incomplete": (
        "Loaders fail, or leave those weights random.",
        "Save the model from every rank, and convert it again.",
    ),
    "skip_list": (
        "That engine builds the module in the other precision, and fails or gives garbage.",
        "List the full name of each kept linear module, and no other; `convert` does.",
    ),
    "engine": (
        "That engine fails at load.",
        "Run `fp8convert plan` on the source with --engine and --tp.",
    ),
    "kv_unexpected": (
        "A dynamic cache has no such parameter, and loading fails.",
        "Convert with --kv-cache dynamic, which drops them.",
    ),
    "kv_undeclared": (
        "They are used only if the engine is told to have an FP8 cache.",
        "Serve it with one, or convert with --kv-cache.",
    ),
    "kv_missing": (
        "The cache uses a scale of 1.0, and may clip.",
        "Convert with --kv-cache static and --kv-text.",
    ),
    "source": (
        "The model loads, but is not the source's twin.",
        "Check that --source is the right model; if it is, convert it again.",
    ),
}
_FLAWS = {
    "nan code": "has a NaN code at {}",
    "bad scale": "has a scale that is not finite and positive, at {}",
    "no power of two": "has a scale that is no power of two, under the label ue8m0, at {}",
    "not finite": "has NaN or infinity at {}",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    severity: str  # error or warning
    check: str
    tensor: str | None
    text: str
    effect: str  # at load time
    fix: str


def finding(check: str, text: str, tensor: str | None = None, *, error: bool = True) -> Finding:
    effect, fix = _CHECKS[check]
    severity = "error" if error else "warning"
    return Finding(
        severity=severity,
        check=check.replace(" ", "_"),
        tensor=tensor,
        text=text,
        effect=effect,
        fix=fix,
    )


def of_manifest(files: Files) -> Iterator[Finding]:
    """The index answers for the weights, and the card is the user's own."""
    listed = files.document(MANIFEST).get("files") if MANIFEST in files.sizes else None
    for name in map(str, listed if isinstance(listed, list) else ()):
        if name not in files.sizes and name not in (CARD, INDEX) and not is_weights(name):
            yield finding("side_files", f"{name} is missing, and the conversion wrote it.")


def of_headers(model: Inventory) -> Iterator[Finding]:
    yield from _of_config(model)
    yield from (finding("scales", text, name) for name, text in model.faults().items())
    for name in model.tensors:
        weight, suffix, rest = name.rpartition("_scale")
        if (
            suffix
            and rest in ("", "_inv")
            and (weight.endswith(".weight") or weight in model.tensors)
        ):
            fp8 = weight in model.tensors and model.tensors[weight].dtype == CODES
            text = f"{name} is {'a second scale' if fp8 else 'the scale of no FP8 weight'}."
            yield finding("stray_scales", text, name)
    yield from (
        finding("incomplete", text, name)
        for name, text in missing_parts(model.tensors.values(), model.rules)
    )
    for name, text in gaps_in_layers(model.tensors.values(), model.rules):
        yield finding("incomplete", text, name, error=model.rules.known)
    yield from _of_kv_cache(model)


def _of_config(model: Inventory) -> Iterator[Finding]:
    config, declared = model.quantization or {}, model.declared
    method = config.get("quant_method")
    if not model.quantized:
        yield from [] if model.faults() else [finding("not_fp8", "It has no e4m3 weight.")]
    elif not declared and isinstance(method, str) and method not in (*FORMATS, "mxfp8"):
        yield finding(
            "other_format",
            f"Its quant_method is {method}, so only its tensors were checked.",
            error=False,
        )
    elif not declared:
        yield finding("config", "Its config has no quantization_config that describes FP8 weights.")
    elif declared.activations not in ("dynamic", "static", "not quantized") or "e5m2" in str(
        config.get("fmt")
    ):
        yield finding(
            "config",
            f"Its config has the fmt {config.get('fmt')} and activations that are "
            f"{declared.activations}, which does not fit e4m3 weights.",
        )
    elif declared.activations == "static":
        for module in (
            module_of(tensor.name) for tensor in model.quantized if len(tensor.shape) == 2
        ):
            if not {f"{module}.input_scale", f"{module}.activation_scale"} & model.tensors.keys():
                yield finding(
                    "scales", f"Activations are static, but {module} has no input_scale.", module
                )


def _of_kv_cache(model: Inventory) -> Iterator[Finding]:
    cache = model.declared and model.declared.kv_cache
    scales = [name for name in model.tensors if KV_TENSOR.search(name)]
    if cache == "dynamic":
        yield from (
            finding("kv_unexpected", f"{name} belongs to a static KV cache.", name)
            for name in scales
        )
    elif cache == "static":
        have = {
            (layer_of(name), kind) for name in scales for kind in "kv" if _is_scale_of(kind, name)
        }
        for name in model.tensors:
            attention = name.endswith((".k_proj.weight", ".qkv_proj.weight"))
            if (
                attention
                and not model.rules.in_tower(name)
                and not model.rules.architecture.is_mtp(name)
            ):
                for kind in (kind for kind in "kv" if (layer_of(name), kind) not in have):
                    lacking = f"{name.rsplit('.', 2)[0]}.{kind}_scale"
                    yield finding(
                        "kv_missing", f"The cache is static, but {lacking} is missing.", lacking
                    )
    elif scales:
        text = f"{scales[0]} is a KV cache's scale, but the config has no static cache."
        yield finding("kv_undeclared", text, scales[0], error=False)


def _is_scale_of(kind: str, name: str) -> bool:
    endings = (
        f".{kind}_scale",
        ".kv_scale",
        f"{kind}_proj.output_scale",
        f"{kind}_matmul.activation_scale",
    )
    return name.endswith((*endings, f"cache_{kind}_scale"))


def of_engines(judge: Judge, engine: Engine | None, tp: int | None) -> Iterator[Finding]:
    """A misread skip list is always an error. What else stops an engine is one if it was named,
    or if it stops them all.
    """
    misread, stopped = dict[str | None, list[tuple[str, str]]](), []
    engines = [engine] if engine else list(ENGINES.values())
    for one in engines:
        obstacles = judge.obstacles(one)
        obstacles += filter(None, [judge.split_obstacle(one, tp)] if tp and not obstacles else [])
        for cause, text, name in obstacles:
            if cause is Cause.SKIP_LIST:
                misread.setdefault(name, []).append((one.name, text))
            else:
                stopped.append((one.name, text, name))
    for name, readings in misread.items():
        readers = ", ".join(reader for reader, _ in readings)
        yield finding("skip_list", f"As read by {readers}, {readings[0][1]}.", name)
    for name in judge.unlisted_towers():  # some engines never quantize a tower, or rename entries
        yield finding(
            "skip_list", f"The skip list does not name {name}, which is not FP8.", name, error=False
        )
    serving = {one.name for one in engines if one.on_grid} - {name for name, _, _ in stopped}
    if engine or not serving:
        size = f" at --tp {tp}" if tp else ""
        for reader, text, name in stopped:
            yield finding(
                "engine",
                f"{reader} does not load it{size}: {text}.",
                name,
                error=bool(engine or tp) or len({one for one, _, _ in stopped}) == len(engines),
            )


def of_values(pairs: Sequence[Pair], tallies: Sequence[Tally]) -> Iterator[Finding]:
    for pair, tally in zip(pairs, tallies, strict=True):
        name = pair.b.name
        for flaw in (flaw for flaw in _FLAWS if flaw in tally.firsts):
            yield finding(
                flaw, f"{name} {_FLAWS[flaw].format(list(tally.position(flaw, pair)))}.", name
            )
        if not pair.a:
            continue
        # A kept tensor is equal or, if it went from fp32 to bf16, rounded.
        kept = not pair.b.scales and pair.a.tensor.dtype == pair.b.tensor.dtype
        if kept and tally.verdict != "bytes":
            text = (
                f"{name} was kept, but differs from the source's at "
                f"{list(tally.position('bytes', pair))}."
            )
            yield finding("source", text, name)
        elif tally.beyond:
            where = list(tally.position("beyond", pair))
            text = (
                f"{name} is further from the source than rounding allows in {tally.beyond:,} "
                f"values, the first at {where}."
            )
            yield finding("source", text, name)
        elif tally.verdict == "different":
            text = (
                f"{name} is {tally.relative_error:.0%} off the source: its scales are far too "
                "large."
            )
            yield finding("source", text, name)


def of_structure(differences: Iterable[Difference], model: Inventory) -> Iterator[Finding]:
    """With the source as A."""
    for difference in differences:
        name, kind = difference.tensor or "", difference.kind
        if kind in ("only_in_a", "only_in_b", "shape"):
            text = difference.text.replace(" in A", " in the source").replace(
                " in B", " in the FP8 model"
            )
            restored = kind == "only_in_b" and model.rules.architecture.is_mtp(name)
            yield finding("source", text, name, error=not restored)
