"""`eval`: how much a quantized model's predictions differ from its source's."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fp8convert.arguments import PathLike
from fp8convert.commands.adapters import adapter_of, with_adapter
from fp8convert.commands.eval_checks import (
    changes_from,
    check_weights,
    faults_for_loaders,
    forgotten_adapter,
)
from fp8convert.commands.eval_limits import check_limits, destruction, judged, limits_of
from fp8convert.commands.eval_reports import RENDERERS, TITLE
from fp8convert.commands.eval_serving import ServedArithmetic, ServingOptions
from fp8convert.commands.options import read_rules
from fp8convert.commands.sources import read_source
from fp8convert.commands.update_card import Context, add_figures, check_card
from fp8convert.compare.pairs import SOURCE_LABELS, Pairing, pair_up
from fp8convert.compare.report_files import check_writable, is_report, write_reports
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate import check_installed
from fp8convert.evaluate.eval_result import EvalResult
from fp8convert.evaluate.media import Media
from fp8convert.evaluate.texts import FOR_EVAL, Text, built_in
from fp8convert.formats.checkpoint import Checkpoint, read_checkpoints
from fp8convert.messages import Progress
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files, Origin
from fp8convert.storage.listing import recorded_leave_out
from fp8convert.storage.sources import JoinedFiles, finished, locate

__all__ = ["EvalResult", "eval"]


def eval(
    checkpoint: PathLike,
    *,
    source: PathLike,
    lora: PathLike | None = None,
    config_from: PathLike | None = None,
    text: PathLike | None = None,
    media: PathLike | Iterable[PathLike] | None = None,
    max_tokens: int = 8192,
    activations: bool | None = None,
    activation_scales: str | None = None,
    kv_cache: bool = False,
    gpu: str | None = None,
    engine: str | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    max_perplexity_ratio: float | None = None,
    min_cosine: float | None = None,
    min_agreement: float | None = None,
    strict: bool = False,
    rules: PathLike | Document | None = None,
    update_card: bool = False,
    junit: PathLike | None = None,
    markdown: PathLike | None = None,
    device: str = "cpu",
    download: bool = False,
    progress: bool = False,
) -> EvalResult:
    """Run a quantized checkpoint and its source, with one weight in memory at a time.

    Args:
        checkpoint: A folder, a .safetensors file, or a Hub id with an optional `@revision`.
        source: Its bf16 model, whose tokenizer is used.
        lora, config_from: As in `convert`, for `source`.
        text: A text file, or JSON Lines of chats, texts or queries. By default a built-in text.
        media: Audio or image files, or folders of them, for a model that takes those.
        max_tokens: Use at most this many tokens of the text.
        activations: Quantize each quantized layer's input too, as an engine would. By default that
            is done where the config asks for it. False measures the weights alone.
        activation_scales: `float` or `ue8m0`, for activations that have no static scales. It
            implies `activations`. By default `ue8m0` if the config says so of the weights'.
        kv_cache: Round keys and values to FP8, with the checkpoint's scales or else with 1.
        gpu, engine: Round activations, weights and the cache as that engine does on that GPU. By
            default the engine is vLLM, and the GPU this machine's.
        max_kl, min_top1, max_perplexity_ratio: Thresholds that the result must meet to be `ok`.
            Without `max_kl`, a KL divergence above 1 fails: such a model is destroyed.
        min_cosine, min_agreement: The same for embeddings, and for neighbours or an order.
        strict: Fail on a warning too, and if anything is not checked: without a threshold, or
            where the inputs do not run a quantized weight.
        update_card: Add the figures to the checkpoint's README.md.
        junit, markdown: Files to write reports to. Markdown is added to its file.
        device: `cpu`, `cuda`, `cuda:N` or `auto`.

    The other options are those of `convert`.
    """
    report, own_rules = Progress(progress), read_rules(rules)
    if max_tokens < 2:
        raise Fp8ConvertError("Set --max-tokens to 2 or more.")
    limits = limits_of(
        max_kl=max_kl,
        min_top1=min_top1,
        max_perplexity_ratio=max_perplexity_ratio,
        min_cosine=min_cosine,
        min_agreement=min_agreement,
    )
    serving = ServingOptions.parse(activations, activation_scales, kv_cache, gpu, engine)
    given = _given(text, media)
    reports = {"junit": junit, "markdown": markdown}
    read = (checkpoint, source, rules, lora, config_from, text)
    check_writable(reports, read, partial(is_report, title=TITLE))
    card = check_card(checkpoint) if update_card else None
    files = JoinedFiles()
    located = finished(locate(checkpoint, download))
    stored, left_out = files.add(located), recorded_leave_out(located)
    source_rules = own_rules or stored.recorded_rules
    listing = read_source(source, download, config_from, left_out, rules=source_rules)
    merged = files.add(with_adapter(listing, lora, download, own_rules))
    base, quantized = read_checkpoints([merged, stored], own_rules)
    is_own_source = not lora and _place(listing.files) == _place(located)
    pairing, warnings = _paired(base, quantized, os.fspath(checkpoint), is_own_source, report)

    check_installed()
    from fp8convert.evaluate import deferred, kinds, memory, models, tasks

    place = memory.torch_device(device)
    kind = kinds.kind_of(base, given.kinds if isinstance(given, Media) else frozenset(["text"]))
    check_limits(limits, kind.name, base.name)
    report.add(given.notes)
    task = tasks.task_of(tasks.Job(kind, base, given, max_tokens, bool(text), report))
    files.prepare([*base.listing.shards, *quantized.listing.shards], progress=report.on_terminal)
    served = ServedArithmetic(serving, quantized, kind.name, files, report)
    build = partial(models.Model, files, device=place, source=base, builder=kind.builder)
    reference, model = build(base), build(quantized)
    with served.inside(model):
        scores = task.score(((reference, deferred.multiply), (model, served.product)))
    thresholds = tuple(judged(scores, limits))

    faults, unchecked = check_weights(pairing, model.used, kind.name, files, report)
    faults += faults_for_loaders(quantized, files)
    missed = (threshold.failure for threshold in thresholds if threshold.failure)
    failures = [*destruction(scores, limits, task.most_kl), *missed, *faults]
    unchecked = [*_unchecked(base, kind.name, bool(thresholds)), *unchecked, *served.unchecked()]
    result = EvalResult(
        ok=not (failures or (strict and (warnings or unchecked))),
        checkpoint=os.fspath(checkpoint),
        source=os.fspath(source),
        tokens=task.tokens,
        **served.fields(),
        dtype="F32",
        **_finite(scores),
        failures=tuple(failures),
        seconds=report.seconds,
        notes=report.texts(warnings=False),
        strict=strict,
        warnings=warnings,
        unchecked=tuple(unchecked),
        text=given.name,
        text_digest=given.digest,
        window=task.window,
        device=str(place),
        kind=kind.name,
        inputs=task.inputs,
        thresholds=thresholds,
    )
    if card:
        adapter = adapter_of(base.files)
        origin = Origin(adapter.name, adapter.revision) if adapter else None
        context = Context(listing.origin, origin, bool(base.quantized), not (faults or unchecked))
        for note in add_figures(card, files, quantized.listing.shards, result, context):
            report.note(note)
        result = replace(result, card=str(card), notes=report.texts(warnings=False))
    write_reports(result, reports, RENDERERS)
    return result


def _given(text: PathLike | None, media: PathLike | Iterable[PathLike] | None) -> Text | Media:
    if text and media:
        raise Fp8ConvertError("--text and --media are separate measurements. Run one at a time.")
    if media:
        return Media(media)
    return Text(text) if text else built_in(FOR_EVAL)


def _place(files: Files) -> object:
    return files.path.resolve() if files.path else (files.origin, files.label())


def _paired(
    base: Checkpoint, quantized: Checkpoint, label: str, is_own_source: bool, report: Progress
) -> tuple[Pairing, tuple[str, ...]]:
    """Refuse two models that cannot be compared. Return their pairs of weights, and warnings."""
    if not quantized.quantized:
        raise Fp8ConvertError(
            f"{label} has no FP8 weight. Give the FP8 model first, and the bf16 one as --source."
        )
    quantized.refuse_faults()
    if is_own_source:
        raise Fp8ConvertError(
            f"--source is {label} itself, which would pass any check. Give the model that it "
            "was converted from."
        )
    pairing = pair_up(base, quantized, source=base, labels=SOURCE_LABELS)
    if shapes := [found.text for found in pairing.differences if found.kind == "shape"]:
        raise Fp8ConvertError(f"{shapes[0]} Give the source of this model.")
    if base.quantized:
        report.note("The source is quantized too, so the figures leave out what that cost.")
    return pairing, (
        *forgotten_adapter(base, quantized),
        *changes_from(base, quantized, pairing.differences),
    )


def _unchecked(base: Checkpoint, kind: str, is_judged: bool) -> Iterator[str]:
    from fp8convert.evaluate.models import other_task

    if not is_judged:
        yield "the quality, since no threshold was given"
    if kind == "decoder" and (task := other_task(base)):
        yield f"its own task, since it is {task} and was run as a decoder"


def _finite(scores: dict[str, float]) -> dict[str, Any]:
    return {name: figure if math.isfinite(figure) else None for name, figure in scores.items()}
