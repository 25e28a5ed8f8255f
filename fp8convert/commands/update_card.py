"""`eval --update-card`: put the figures in a checkpoint's README.md."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import fp8convert
from fp8convert.arguments import PathLike, expand
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.evaluate.eval_result import EvalResult
from fp8convert.messages import markdown_code as code
from fp8convert.output.guards import LOCK_FILE, commit_lock, refuse_links
from fp8convert.planning.card_entries import Entry, digest, with_entry
from fp8convert.storage.documents import CARD
from fp8convert.storage.files import Files, Origin
from fp8convert.storage.writer import check_replaceable, replace_file

_TITLES = {"KL": "KL divergence", "ratio": "Perplexity ratio"}


@dataclass(frozen=True)
class Context:
    """What the card says beside the result."""

    source: Origin
    adapter: Origin | None
    quantized_source: bool
    conclusive: bool  # the figures speak for the whole model


def check_card(checkpoint: PathLike) -> Path:
    """Return the card's path. Fail now, not after the evaluation, if it cannot take the figures."""
    folder = expand(checkpoint)
    path = folder / CARD
    with explained(f"write {path}"):
        steps = pairwise(folder.resolve().parts)
        if folder.is_file():
            fault = f"{checkpoint} is one file, and has no card. Give its folder"
        elif not folder.is_dir():
            fault = (
                f"{checkpoint} is not a local folder. Check the spelling, download a Hub model "
                "with `hf download --local-dir`"
            )
        elif any(repo.startswith("models--") and below == "snapshots" for repo, below in steps):
            fault = f"{checkpoint} is in the Hub's cache. Copy it out with `cp -rL`"
        elif path.is_symlink():
            fault = f"{path} is a link, which other models may share. Put a copy in its place"
        elif path.exists() and not path.is_file():
            fault = f"{path} is not a file. Move it away"
        else:
            refuse_links(folder / LOCK_FILE)
            check_replaceable(path)
            _read(path)
            return path
    raise Fp8ConvertError(f"{fault}, or drop --update-card.")


def add_figures(
    path: Path, files: Files, shards: Collection[str], result: EvalResult, context: Context
) -> list[str]:
    """Write the entry, unless the `shards` that were measured have changed. Return notes."""
    scales, origins = result.activation_scales, (context.source, context.adapter)
    settings = (result.text_digest, result.tokens, result.window, scales, *map(_named, origins))
    settings += tuple(filter(None, (result.kv_cache, result.served_by)))
    # A conversion's commit takes this lock too, as does another evaluation.
    with explained(f"write {path}"), commit_lock(path.parent, needed=False):
        files.check_unchanged(shards)
        weights = digest(repr([files.fingerprint(name) for name in sorted(shards)]))
        entry = Entry(digest(repr(settings)), weights, _section(result, context))
        card, notes = with_entry(_read(check_card(path.parent)), entry)
        replace_file(path, card.encode())
    return notes


def _read(path: Path) -> str:
    try:
        card = path.read_bytes().decode() if path.exists() else ""
    except UnicodeDecodeError:
        card = "\0"
    if "\0" in card:
        raise Fp8ConvertError(
            f"{path} is not UTF-8, which the Hub requires. Save it as UTF-8, or drop --update-card."
        )
    return card


def _named(origin: Origin | None) -> str:
    return code("@".join(filter(None, (origin.name, origin.revision)))) if origin else ""


def _section(result: EvalResult, context: Context) -> str:
    """Render the entry. The texts of failures and warnings stay out, as they may hold paths."""
    figures = {name: text.replace("+/-", "±") for name, text in result.figures().items()}
    source = _named(context.source)
    if context.quantized_source:
        source += ", itself quantized"
    if context.adapter:
        source += f", with the adapter {_named(context.adapter)}"
    within = "met" if context.conclusive else "**inconclusive**"
    checks = [
        f"{threshold.text}: {'**not met**' if threshold.failure else within}"
        for threshold in result.thresholds
    ]
    inputs = f"{code(result.text)} (digest `{result.text_digest}`)"
    rows = {
        **({} if result.kind == "decoder" else {"Kind": result.kind}),
        **{_TITLES.get(name, name.capitalize()): text for name, text in figures.items()},
        **{name[0].upper() + name[1:]: text for name, text in result.arithmetic().items()},
        "Text" if result.window else "Files": result.extent(inputs),
        "Source": source,
        "Thresholds": "; ".join(checks) or "none were set",
    }
    if result.thresholds and result.unchecked:
        rows["Not checked"] = "; ".join(map(code, result.unchecked))
    if result.failures:
        rows["Result"] = "**failed**"
    rounded = "quantized" if "fp4" in (result.activation_scales or "") else "FP8"
    scope = f" with {rounded} activations" if result.activations else ", weights only"
    if result.served_by:
        scope = f" with the arithmetic of {result.served_by}"
    elif result.kv_cache:
        scope = f"{scope} and an FP8 KV cache" if result.activations else " with an FP8 KV cache"
    lines = [f"| {name} | {text} |" for name, text in rows.items()]
    errors = " ± gives one standard error." if "±" in str(figures) else ""
    return "\n".join(
        [
            f"## Quality{scope}\n",
            f"Measured against the source by `fp8convert eval` {fp8convert.__version__}, in "
            f"transformers and not in a serving engine.{errors}\n",
            "| measure | value |\n| --- | --- |",
            *lines,
        ]
    )
