"""Print `recommend`'s result for people."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from fp8convert.cli.output import print_command, print_line, print_table, print_text
from fp8convert.messages import counted, format_size, listed, percent, roughly

if TYPE_CHECKING:
    from fp8convert.commands.recommend_results import (
        BestMix,
        GpuAdvice,
        RecommendResult,
        ServingChoice,
    )

_GPU_DOES = {"yes": "computes", "partly": "both", "no": "stores", "": ""}


def recommend(result: RecommendResult) -> None:
    subject = f"{result.source} ({result.family or 'no model_type'}) in {result.engine}"
    if result.mix:
        _mix(result.mix, subject)
    if len(result.advice) > 1:
        print_line("Choices for", "bold green", f"{subject}, on the common GPUs")
        _by_gpu(result)
    elif result.advice:
        advice = result.advice[0]
        print_line("Choices for", "bold green", f"{subject}, on {_gpus(advice)}")
        _choices(advice)
    if result.mix and not (result.advice and result.advice[0].recommended):
        _commands(result.mix.convert, result.mix.serve)


def _gpus(advice: GpuAdvice) -> str:
    return f"{advice.gpus} x {advice.gpu}" if advice.gpus > 1 else advice.gpu


def _commands(*commands: str | None) -> None:
    for command in filter(None, commands):
        print_command(command)


def _mix(mix: BestMix, subject: str) -> None:
    print_line("Wrote", "bold green", f"{mix.rules_file}, a mix of {subject}")
    parts = (f"{percent(p.share)} {p.scheme} ({counted(p.groups, 'group')})" for p in mix.parts)
    facts = {
        "weights": listed(list(parts)),
        "format": mix.precision,
        "size": f"{format_size(mix.weight_bytes)} of the {format_size(mix.size)} allowed",
        "KL": f"{mix.kl:.5f}, where NVFP4 alone has {mix.kl_of_nvfp4:.5f}; estimated on "
        f"{mix.tokens:,} tokens of {mix.text}",
        "loads": mix.verdict,
    }
    for name, text in facts.items():
        print_text(f"  {name:<8} {text}", indent=11)
    print()


def _room(choice: ServingChoice, gpus: int) -> tuple[str, str]:
    if choice.gpus_needed != gpus:
        return "", f"needs {counted(choice.gpus_needed, 'GPU')}" if choice.gpus_needed else ""
    return format_size(choice.cache_bytes), "unknown" if choice.tokens is None else roughly(
        choice.tokens
    )


def _choices(advice: GpuAdvice) -> None:
    rows = (
        (
            f"{'*' if choice is advice.recommended else ' '} {choice.name}",
            choice.precision.replace(", ", "+").replace(" and ", "+"),
            format_size(choice.weight_bytes) if choice.weight_bytes else "",
            *_room(choice, advice.gpus),
            _GPU_DOES[choice.computes],
            choice.verdict,
        )
        for choice in advice.choices
    )
    print()
    columns = "  by loss", "runs as", "size", "KV cache", "tokens", "the GPU"
    print_table((*columns, "loads"), rows)
    print()
    for choice in advice.choices:
        if text := "; ".join(_details(choice)):
            print_text(f"  {choice.name}: {text}.", indent=4)
    print_text(f"  Read: {'; '.join(advice.read)}.", indent=4)
    print_text(f"  Estimated: {'; '.join(advice.estimated)}.", indent=4)
    print()
    print_text(advice.why, indent=0)
    if advice.recommended:
        _commands(advice.recommended.convert, advice.recommended.serve)


def _details(choice: ServingChoice) -> list[str]:
    texts = [f"`{shlex.join(choice.flags)}`"] if choice.flags else []
    if choice.kernels and choice.kernels_are_read:
        texts.append(f"the kernel is {listed(choice.kernels)}")
    return [*texts, choice.reason.rstrip(".")] if choice.reason else texts


def _by_gpu(result: RecommendResult) -> None:
    rows = []
    for advice in result.advice:
        cells = ["nothing fits", "", "", "", ""]
        if best := advice.recommended:
            size = format_size(best.weight_bytes)
            cells = [best.name, best.precision, size, _room(best, advice.gpus)[1], best.verdict]
        rows.append((_gpus(advice), *cells))
    print()
    print_table(
        ("GPU", "take", "runs as", "size", "tokens, estimated", f"{result.engine} loads"), rows
    )
    for advice in result.advice:
        print()
        print_text(advice.why, indent=0)
        if advice.recommended:
            _commands(advice.recommended.convert, advice.recommended.serve)
    print()
    print_text("Add --gpu NAME to see every choice for one GPU, and --gpus N for several.")
