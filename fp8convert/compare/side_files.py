"""Compare two models' tokenizers, chat templates, generation configs and processors by meaning."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from os.path import commonprefix
from typing import Any

from fp8convert.compare.carried_files import Folder, file_changes, large_files
from fp8convert.compare.configs import Change, Effect, change_of, config_changes, differing
from fp8convert.compare.tokenizers import tokenizer_changes, tokenizer_meaning
from fp8convert.errors import BrokenCheckpoint
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import with_quantization
from fp8convert.messages import some
from fp8convert.model.settings import GENERATION_DEFAULTS, decoder_of, is_bookkeeping, plain
from fp8convert.storage.documents import Document
from fp8convert.storage.side_files import (
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    has_tokenizer,
    load_tokenizer,
)

_TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_TEMPLATE = re.compile(r"chat_template\.jinja|additional_chat_templates/(.*)\.jinja")
_PROCESSOR_TEMPLATE, _PROCESSOR = "chat_template.json", "processor_config.json"
_TEMPLATE_FILES = (TOKENIZER_CONFIG, _PROCESSOR_TEMPLATE, _PROCESSOR)  # and any .jinja ones
# Each processor's settings are in its own file, or under this key in processor_config.json.
_PROCESSORS = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
_PROCESSOR_FILES = (_PROCESSOR, *_PROCESSORS.values())
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def changes_beside_weights(
    a: Checkpoint, b: Checkpoint, source: Checkpoint | None, *, large: bool = True
) -> tuple[list[Change], list[str]]:
    """Return the changes in the config and the side files, and what could not be compared.

    Without `large`, large files are compared by their sizes.
    """
    changes, unchecked = list[Change](), []
    if not (with_quantization(a.config, None) or with_quantization(b.config, None)):
        unchecked.append("the config, since neither has one")
    elif not (a.config and b.config):
        unchecked.append(f"the config, since {b.name if a.config else a.name} has none")
    else:
        changes += config_changes(a, b)
    first, second = (Folder(m.listing, m is source or not m.quantized) for m in (a, b))
    unread = [] if large else large_files(first, second)
    if unread:
        unchecked.append(f"the contents of {some(unread)}")
    if not (has_tokenizer(first.sizes) or has_tokenizer(second.sizes)):
        unchecked.append("the tokenizer, since neither has one")
    found = sorted(_side_file_changes(first, second, unread), key=lambda change: -change.effect)
    return changes + found, unchecked


def _side_file_changes(a: Folder, b: Folder, unread: Iterable[str]) -> Iterator[Change]:
    present = {*a.sizes, *b.sizes}
    templates = {*_TEMPLATE_FILES, *filter(_TEMPLATE.fullmatch, present)}
    if _differ(a, b, _PROCESSOR_FILES):
        compare = partial(_processor_changes, a, b)
        yield from _parsed_changes("The processor", a, b, _processors, compare, Effect.PART)
    if _differ(a, b, _TOKENIZER_FILES):
        yield from _parsed_changes("The tokenizer", a, b, _tokenizer, tokenizer_changes)
    if _differ(a, b, templates):
        yield from _parsed_changes("The chat template", a, b, _templates, _template_changes)
    if _differ(a, b, [GENERATION_CONFIG]):
        yield from _parsed_changes("The generation config", a, b, _generation, _generation_changes)
    elif GENERATION_CONFIG not in present:  # then the token ids are reported with the configs
        changes = _parsed_changes("The generation config", a, b, _generation, _generation_changes)
        yield from (change for change in changes if not change.subject.endswith(_TOKEN_IDS))
    parsed = {*_PROCESSOR_FILES, *_TOKENIZER_FILES, *templates, GENERATION_CONFIG}
    yield from file_changes(a, b, present.difference(parsed, unread))


def _differ(a: Folder, b: Folder, names: Iterable[str]) -> bool:
    present = (name for name in names if name in a.sizes or name in b.sizes)
    return any(a.sizes.get(n) != b.sizes.get(n) or a.read(n) != b.read(n) for n in present)


def _parsed_changes(
    subject: str,
    a: Folder,
    b: Folder,
    parse: Callable[[Folder], Document | None],
    compare: Callable[[Document, Document], Iterable[Change]],
    effect: Effect = Effect.SIDE_FILE,
) -> Iterable[Change]:
    """Compare one part by meaning. `effect` is that of a side that lacks it or cannot be read."""
    meanings = _meaning(parse, a), _meaning(parse, b)
    states = [meaning if isinstance(meaning, str) else "there" for meaning in meanings]
    if states == ["there", "there"]:
        return compare(*meanings)
    return [] if states == ["missing", "missing"] else [Change(effect, subject, *states)]


def _meaning(meaning_of: Callable[[Folder], Document | None], folder: Folder) -> Any:
    try:
        meaning = meaning_of(folder)
    except (BrokenCheckpoint, AttributeError, LookupError, TypeError, ValueError):
        return "unreadable"  # no JSON, or not of the form that such a file has
    return "missing" if meaning is None else meaning


def _named_templates(value: Any) -> dict[str, str]:
    """Parse the `chat_template` of a JSON file, which is one template or a list of named ones."""
    if isinstance(value, list):
        return {entry["name"]: str(entry["template"]) for entry in value}
    return dict(value) if isinstance(value, dict) else {"default": str(value)} if value else {}


def _changes_by_name(a: Mapping[str, str], b: Mapping[str, str], whose: str) -> Iterator[Change]:
    for name in sorted(a.keys() | b.keys()):
        subject = f"{whose} chat template" + ("" if name == "default" else f" '{name}'")
        if name not in a or name not in b:
            states = ("there" if name in side else "missing" for side in (a, b))
            yield Change(Effect.SIDE_FILE, subject, *states)
        elif a[name] != b[name]:
            tokens = zip(_tokens(a[name]), _tokens(b[name]), strict=False)
            if lines := next(((x[0], y[0]) for x, y in tokens if x[1:] != y[1:]), None):
                first = "\n".join(a[name].splitlines()[lines[0] - 1 :])
                second = "\n".join(b[name].splitlines()[lines[1] - 1 :])
                start = max(len(commonprefix([first, second])) - 20, 0)  # noqa: RUF071
                subject += f", from line {lines[0]},"
                yield change_of(Effect.SIDE_FILE, subject, first[start:], second[start:])


def _tokens(template: str) -> list[tuple[int, str, str]]:
    """Return each token's line, kind and text, without running the template."""
    import jinja2  # slow to import, and templates seldom differ

    lexer = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lexer  # as in transformers
    tokens = []
    try:
        for is_text, run in groupby(lexer.tokenize(template), lambda token: token.type == "data"):
            # A delimiter's text has the spaces that it strips.
            found = [
                (t.lineno, t.type, t.type if t.type.endswith(("_begin", "_end")) else str(t.value))
                for t in run
            ]
            tokens += [(found[0][0], "data", "".join(t[2] for t in found))] if is_text else found
    except jinja2.TemplateSyntaxError as error:
        return [(error.lineno, "error", template)]
    return [*tokens, (template.count("\n") + 1, "end", "")]


def _tokenizer(folder: Folder) -> Document | None:
    if not has_tokenizer(folder.sizes) and TOKENIZER_CONFIG not in folder.sizes:
        return None
    # Loading and saving rewrites older forms of tokenizer.json in the installed version's form.
    saved = load_tokenizer(folder.text(TOKENIZER)).to_str() if TOKENIZER in folder.sizes else "{}"
    return tokenizer_meaning(json.loads(saved), *map(folder.document, _TOKENIZER_FILES[1:]))


def _templates(folder: Folder) -> Document:
    """Return the templates in use. A tokenizer prefers .jinja files, a processor its JSON."""
    found = filter(None, map(_TEMPLATE.fullmatch, folder.sizes))
    jinja = {match[1] or "default": folder.text(match[0]).decode() for match in found}
    stated = (folder.document(name).get("chat_template") for name in _TEMPLATE_FILES)
    tokenizer, separate, inside = map(_named_templates, stated)
    return {
        "tokenizer": jinja or tokenizer or separate,
        "processor": separate or jinja or inside or tokenizer,
    }


def _template_changes(a: Document, b: Document) -> Iterable[Change]:
    changes = list(_changes_by_name(a["tokenizer"], b["tokenizer"], "The"))
    return changes or _changes_by_name(a["processor"], b["processor"], "The processor's")


def _generation(folder: Folder) -> Document:
    """Return the generation config, which transformers takes from config.json if it is missing."""
    if GENERATION_CONFIG in folder.sizes:
        stated = folder.document(GENERATION_CONFIG)
    else:
        keys = decoder_of(folder.config)[1] | folder.config
        stated = {key: keys.get(key) for key in (*GENERATION_DEFAULTS, *_TOKEN_IDS)}
    stated = {k: v for k, v in plain(stated).items() if not is_bookkeeping(k, v)}
    return GENERATION_DEFAULTS | {key: value for key, value in stated.items() if value is not None}


def _generation_changes(a: Document, b: Document) -> Iterator[Change]:
    for path, x, y in differing(a, b):
        harmless = path[0] in ("pad_token_id", "trust_remote_code")
        effect = Effect.REMARK if harmless else Effect.SIDE_FILE
        yield change_of(effect, f"The generation config's {'.'.join(path)}", x, y)


def _processors(folder: Folder) -> Document:
    whole = folder.document(_PROCESSOR)
    if "image_processor" not in whole:  # an audio model's has the same file
        whole["image_processor"] = whole.pop("feature_extractor", None)
    for key, name in _PROCESSORS.items():
        whole[key] = whole.get(key) or folder.document(name) or None
    return dict(plain(whole))


def _processor_changes(a: Folder, b: Folder, *settings: Document) -> Iterator[Change]:
    """A key on one side only may be a saved default, unless our own output has lost it."""
    names = [name for name in _PROCESSOR_FILES if name in a.sizes or name in b.sizes]
    for path, x, y in differing(*settings):
        # The side that has the key comes first and, if both do, the source.
        having, other = (b, a) if x is None or (y is not None and b.is_source) else (a, b)
        was_carried = having.is_source and not other.written.isdisjoint(names)
        if path[-1].endswith(("_class", "chat_template")) or path[-1].startswith("_"):
            continue
        if path[-1].endswith("_type") and not (was_carried and _is_other_class(x, y)):
            continue
        if was_carried or None not in (x, y):
            effect = Effect.PART
        elif path == ("image_processor",):
            effect = Effect.SIDE_FILE if other.is_source else Effect.PART
        else:
            effect = Effect.REMARK
        yield change_of(effect, f"The processor's {'.'.join(path)}", x, y)


def _is_other_class(a: object, b: object) -> bool:
    """Saving again may give a class the ending of another back end."""
    return re.sub("(Fast|Pil)$", "", str(a)) != re.sub("(Fast|Pil)$", "", str(b))
