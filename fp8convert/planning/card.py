"""The model card: the source's metadata, what the conversion did, and the source's own card."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import yaml

from fp8convert.engines.served import precision_of
from fp8convert.engines.support import EngineVerdict
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import Note, format_size
from fp8convert.messages import markdown_code as code
from fp8convert.model.names import experts_module, in_order, kind_of, module_of
from fp8convert.planning.calibrated import CalibratedRounding
from fp8convert.planning.card_entries import has_marker
from fp8convert.planning.settings import Settings
from fp8convert.quant.schemes import SCALE_DTYPES, Scheme
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Origin
from fp8convert.stream.stats import AddedError

_NULLS = "null", "Null", "NULL", "~", ""
# What is not text in YAML 1.2, and dates. PyYAML follows 1.1, in which the language `no` is false.
_NOT_TEXT = re.compile(
    r"(null|Null|NULL|~||true|True|TRUE|false|False|FALSE|[-+]?[0-9]+|0x[0-9a-fA-F]+"
    r"|[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.(?i:inf|nan))"
    r"|[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ][0-9:.]+ ?(Z|[-+][0-9:]+)?)?)\Z"
)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
_KEY_START = re.compile(r"^(?=\w[\w-]*:)", re.MULTILINE)
# The metadata that stays true of the FP8 model. The source's base model and scores do not.
_KEPT_KEYS = "license license_name license_link language library_name pipeline_tag datasets tags"
_MOST_KEPT_NAMED = 30
_EVIDENCE = (
    "`ran`: that version loaded a tiny model of this family, converted the same way, and each "
    "value was compared. `source`: from reading the engine's code."
)


class _Typed(str):
    """A value that is not text, as the source spells it. It is written back without quotes."""


class _Loader(yaml.BaseLoader):
    def construct_typed(self, node: yaml.ScalarNode) -> _Typed:
        return _Typed(self.construct_scalar(node))


class _Dumper(yaml.SafeDumper):
    def represent_typed(self, value: _Typed) -> yaml.Node:
        tag = self.resolve(yaml.ScalarNode, value, (True, False))  # type: ignore[no-untyped-call, unused-ignore]
        return self.represent_scalar(tag, str(value))


_Dumper.add_representer(_Typed, _Dumper.represent_typed)
_Loader.add_implicit_resolver("!typed", _NOT_TEXT, None)
_Loader.add_constructor("!typed", _Loader.construct_typed)


@dataclass(frozen=True)
class Facts:
    origin: Origin
    adapter: Origin | None
    settings: Settings
    flags: Sequence[str]  # that give the same output
    kept: Sequence[str]  # kinds of matrices
    dequantized: Sequence[str]  # those that were quantized in the source
    source_bytes: int
    output_bytes: int
    engines: Sequence[EngineVerdict]
    output: Checkpoint
    calibration: CalibratedRounding | None

    @property
    def schemes(self) -> list[Scheme]:
        return list(chain(*self.output.linear_schemes)) or [self.settings.main.scheme]


def write_card(source_card: bytes, facts: Facts, error: AddedError | None = None) -> bytes:
    origin, lora, named_base = facts.origin, facts.adapter, facts.settings.request.base_model
    base = named_base or (origin.name if origin.revision else None)
    metadata, own_text = _split(source_card)
    kinds = list(dict.fromkeys(s.name if s.element.packed else "fp8" for s in facts.schemes))
    metadata["tags"] = list(dict.fromkeys([*_as_list(metadata.get("tags", [])), *kinds]))
    if base:
        relation = "finetune" if lora and not named_base else "quantized"
        metadata |= {"base_model": base, "base_model_relation": relation}
    verdicts = {engine.engine: engine.verdict for engine in facts.engines}
    if metadata.get("library_name") == "transformers" and verdicts["transformers"] == "no":
        del metadata["library_name"]  # the Hub would show code that loads it there
    title = code(base or origin.name) + (f" with {code(lora.name)}" if lora else "")
    sections = [
        f"# {title} in {' and '.join(kind.upper() for kind in kinds)}",
        "\n".join([*_weights(facts), *_summary(facts, error)]),
        *_instructions(facts),
    ]
    if own_text:
        sections += "---", "## The source's card", own_text
    return _joined(metadata, sections)


def _summary(facts: Facts, error: AddedError | None) -> Iterator[str]:
    settings = facts.settings
    recipe = "; ".join(f"{code(r.name)}: {code(r.arithmetic.formula)}" for r in settings.recipes)
    if settings.keep_codes:
        recipe = f"the source's codes and scales wherever they fit, and elsewhere {recipe}"
    yield f"- **Recipe:** {recipe}."
    if found := facts.calibration:
        yield (
            f"- **Rounding:** {found.describe()} (method {code(found.method)}, a text with the "
            f"digest {found.text}). With 16-bit activations: "
            f"{'; '.join(part.describe() for part in found.held_back)}."
        )
    yield f"- **Kept as they were:** {', '.join(['norms', 'biases', *_named(facts.kept)])}."
    yield f"- **Size:** {format_size(facts.output_bytes)}, from {format_size(facts.source_bytes)}."
    if facts.adapter:
        yield f"- **Merged** first: the LoRA adapter {code(facts.adapter.name)}."
    if settings.source:
        yield (
            f"- **Requantized** from {code(facts.origin.name)}, which was quantized already. "
            f"Error added: {error.describe() if error else 'not measured'}."
        )
    if facts.dequantized:
        yield f"- **Dequantized to bf16:** {', '.join(_named(facts.dequantized))}."


def _instructions(facts: Facts) -> Iterator[str]:
    yield from ("## Serving", _engine_table(facts.engines), _EVIDENCE)
    if serve := [engine.command for engine in facts.engines if engine.command]:
        yield code("\n".join(serve), block=True)
    origin = facts.origin
    source = f"{origin.name}@{origin.revision}" if origin.revision else "SRC"
    command = shlex.join(["fp8convert", "convert", source, "DST", *facts.flags])
    yield from ("## Reproducing it", code(command.replace("\n", r"\n"), block=True))
    if facts.calibration and facts.calibration.applied:
        yield "Calibrated codes depend on the machine's arithmetic, so another gives other bytes."
    if facts.settings.choices:
        yield "`fp8convert.json` has the rules under `choices.rules`, and each module's recipe."


def write_merged_card(source_card: bytes, base: Origin, adapter: Origin) -> bytes:
    """Return the card of a base with an adapter merged into it, which is another model."""
    metadata, own_text = _split(source_card)
    if base.revision:
        metadata |= {"base_model": base.name, "base_model_relation": "finetune"}
    sections = [
        f"# {code(base.name)} with {code(adapter.name)}",
        f"The LoRA adapter {code(adapter.name)}, merged into {code(base.name)}, and not quantized.",
    ]
    if own_text:
        sections += "---", "## The base's card", own_text
    return _joined(metadata, sections)


def _described(scheme: Scheme) -> str:
    group = f"{scheme.block} block" if scheme.block.cols > 0 else scheme.name
    text = (
        f"{scheme.element.name}, with one {SCALE_DTYPES[scheme.scale_dtype]} scale for each {group}"
    )
    return f"{text} and one fp32 global scale" if scheme.has_global_scale else text


def _weights(facts: Facts) -> Iterator[str]:
    settings, output, first = facts.settings, facts.output, facts.schemes[0]
    dense, routed = output.linear_schemes
    if len(dense) > 1 or len(routed) > 1:
        yield f"- **Weights:** a mix, in the {settings.format.name} format."
        yield from _mix(output)
    else:
        yield f"- **Weights:** {_described(first)}, in the {settings.format.name} format."
        others = (scheme for scheme in routed if scheme.plain != first.plain)
        yield from (f"- **Routed experts:** {_described(scheme)}." for scheme in others)
    yield f"- **Precision:** {precision_of(output)}, the bits of weights and activations."
    if settings.static_inputs:
        text = settings.request.calibration_text
        origin = f"{code(text.name)} (digest {text.digest})" if text else "fp8convert's own text"
        if facts.calibration:
            origin = f"the text with the digest {facts.calibration.text}"
        some = "" if all(group.calibrated for group in settings.used) else " of some groups"
        yield f"- **Activations**{some} have static scales, calibrated on {origin}."
    elif any(output.input_scale(name) for name in output.linears):
        which = (
            "the"
            if all(map(output.input_scale, filter(experts_module, output.linears)))
            else "some"
        )
        yield f"- **Activations** of {which} routed experts are FP4, at an uncalibrated scale of 1."


def _mix(output: Checkpoint) -> Iterator[str]:
    """Yield a line for each scheme, with how many modules of each kind have it."""
    modules = defaultdict[str, set[str]](set)
    for name in output.linears:
        modules[_described(output.schemes[name])].add(experts_module(name) or module_of(name))
    for scheme, names in modules.items():
        counts = Counter(map(kind_of, in_order(names)))
        yield f"  - {scheme}: {', '.join(f'{n} x {code(kind)}' for kind, n in counts.items())}."


def _named(kinds: Sequence[str]) -> list[str]:
    named = list(map(code, kinds[:_MOST_KEPT_NAMED]))
    return [*named, "others"] if len(kinds) > _MOST_KEPT_NAMED else named


def _engine_table(engines: Sequence[EngineVerdict]) -> str:
    rows = [("engine", "loads", "evidence", "note"), ("---",) * 4]
    for row in engines:
        note = code(row.reason) if row.reason and row.verdict != "untested" else ""
        rows.append((row.engine, row.verdict, f"{row.evidence} {row.version or ''}".strip(), note))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def notes_on(source_card: bytes) -> list[Note]:
    texts = []
    if "\ufffd" in _decoded(source_card):
        texts.append(
            "The source's card is cut inside a character, or is not Unicode. What could not be "
            "read is replaced in the output's README.md. Correct it, or save the source's as UTF-8."
        )
    if _FRONT_MATTER.match(_split(source_card)[1]):
        texts.append(
            "The metadata of the source's card is not valid YAML, so the new card's has only the "
            "keys that are. The whole of it is in the text: check the output's README.md."
        )
    if has_marker(_decoded(source_card)):
        texts.append(
            "The source's card has figures from `eval` that have lost a marker, so they were "
            "copied. They are not this model's: remove them from the output's README.md."
        )
    return [Note(text, warning=True) for text in texts]


def has_gating_form(card: bytes) -> bool:
    return any(key.startswith("extra_gated") for key in _split(card)[0])


def source_card_of(card: bytes) -> bytes:
    """Strip the conversion's sections from one of our cards. Return any other card unchanged."""
    metadata, text = _split(card)
    if not re.match(r"# .* in [\w ]*FP[48]\n\n- \*\*Weights:", text):
        return card
    metadata["tags"] = [
        tag for tag in _as_list(metadata.get("tags", [])) if tag not in ("fp8", "mxfp4", "nvfp4")
    ]
    own_text = text.partition("## The source's card\n\n")[2]
    return _joined(metadata, [own_text])


def _joined(metadata: Document, sections: Sequence[str]) -> bytes:
    front = yaml.dump(metadata, None, _Dumper, allow_unicode=True, sort_keys=False, width=1 << 20)
    return (f"---\n{front}---\n\n" + "\n\n".join(sections) + "\n").encode(errors="replace")


def _decoded(card: bytes) -> str:
    """Decode UTF-8 (all that the Hub takes) or UTF-16 (which editors save), replacing bad bytes.

    Detecting other encodings would add a third to a small conversion's time, and a bad card is no
    reason to refuse the weights.
    """
    return re.sub("\r\n?", "\n", card.decode(json.detect_encoding(card), errors="replace"))


def _split(card: bytes) -> tuple[Document, str]:
    """Split a card into the metadata to keep and the text below it."""
    text = _decoded(card)
    if not (found := _FRONT_MATTER.match(text)):
        return {}, text.strip()
    if (kept := _kept_of(found[1] or "")) is not None:
        return kept, text[found.end() :].strip()
    # One broken key must not lose the licence. The whole also goes below, as it is.
    each = (_kept_of(entry) or {} for entry in _KEY_START.split(found[1]))
    return {key: value for entry in each for key, value in entry.items()}, text.strip()


def _kept_of(front_matter: str) -> Document | None:
    """Return the metadata to keep, or None if it is not valid YAML."""
    try:
        metadata = yaml.load(front_matter, _Loader)
    except (yaml.YAMLError, RecursionError):
        return None
    return {
        key: value
        for key, value in (metadata.items() if isinstance(metadata, dict) else ())
        if value and (key in _KEPT_KEYS.split() or str(key).startswith("extra_gated"))
    }


def _as_list(value: object) -> list[str]:
    """Return the tags as strings, even those that look like numbers, and drop nulls."""
    tags = value if isinstance(value, list) else [value]
    texts = (tag for tag in tags if isinstance(tag, str))
    return [str(tag) for tag in texts if not (isinstance(tag, _Typed) and tag in _NULLS)]
