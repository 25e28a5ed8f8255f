"""`convert`: read the headers, plan, run the plan, commit."""

import os
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fp8convert.checkpoint.locate import locate
from fp8convert.checkpoint.source import read_source
from fp8convert.commands.progress import Progress
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note, some
from fp8convert.planning.choices import Choices
from fp8convert.planning.plan import make_plan
from fp8convert.quant.devices import NO_CPU_KERNEL, open_backend, parse_device
from fp8convert.quant.recipes import parse_block, recipe_named
from fp8convert.run.budget import make_budget, parse_limits
from fp8convert.run.destination import claim
from fp8convert.run.executor import Executor


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    source: str
    revision: str | None  # the commit of a Hub source
    destination: str
    written: bool  # False if the destination already held exactly this output
    recipe: str
    block: tuple[int, int]
    tensors_quantized: int
    tensors_kept: int
    source_bytes: int
    output_bytes: int
    seconds: float
    device: str  # cpu, cuda or reference
    device_detail: str
    device_reason: str
    threads: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    *,
    recipe: str = "ue8m0",
    block: str | tuple[int, int] = "auto",
    keep: str | Iterable[str] = (),
    quantize: str | Iterable[str] = (),
    device: str = "auto",
    threads: int | None = None,
    max_memory: int | str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> ConvertResult:
    """Write the block-FP8 twin of the checkpoint `src` into the folder `dst`.

    Args:
        src: A folder, a .safetensors file, or a Hub id with an optional `@revision`.
        dst: A new or empty folder, or the output of an earlier conversion.
        recipe: `ue8m0` for power-of-two scales, or `float`.
        block: `auto`, or a size such as `128x128` or `(128, 128)`.
        keep: Globs for weights to leave as they are. These win over `quantize`.
        quantize: Globs for weights to quantize beyond the default ones.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `reference`. All give the same bytes.
        threads: At most this many. By default, one for each core that the process may use.
        max_memory: For the buffers, in bytes or as `256MiB`. By default 128 MiB.
        overwrite: Replace an earlier conversion in `dst`.
        progress: Show notes and progress on stderr.

    Raises:
        Fp8ConvertError: The job could not be done. No new model is left in `dst`.
    """
    start = time.perf_counter()
    asked_block = None if block == "auto" else parse_block(block)
    choices = Choices(recipe_named(recipe), asked_block, _patterns(keep), _patterns(quantize))
    asked_device, limits = parse_device(device), parse_limits(threads, max_memory)
    if not os.fspath(dst):
        raise Fp8ConvertError("The destination is an empty string. Give a new or empty folder.")
    folder = Path(os.path.expanduser(dst))  # noqa: PTH111 (Path's raises for an unknown user)

    files = locate(src)
    plan = make_plan(read_source(files), choices)
    backend, reason = open_backend(asked_device, plan.kernels, plan.source_bytes)
    budget = make_budget(plan.jobs, limits, backend.strip_bytes)
    report = Progress(progress)
    with closing(backend), claim(folder, plan, files, overwrite=overwrite) as destination:
        report.add(plan.notes)
        if backend.name == "reference" and asked_device.kind != "reference":
            report.add([Note(NO_CPU_KERNEL, warning=True)])
        report.say(f"device: {backend.name} ({backend.detail}). {reason}")
        files.prepare(plan.source_files, progress=report.on_terminal)
        verb = "comparing" if destination.comparing else "converting"
        with report.counting(verb, plan.source_bytes) as advance:
            dead = Executor(backend, budget, advance).run(plan.files, files, destination.open)
    if dead:
        text = (
            f"Nothing in these weights is above about {choices.recipe.floor:g}, the recipe's "
            f"floor, so they may be dead or untrained: {some(dead)}."
        )
        report.add([Note(text)])

    return ConvertResult(
        source=os.fspath(src),
        revision=files.origin.revision,
        destination=os.fspath(dst),
        written=not destination.comparing,
        recipe=choices.recipe.name,
        block=(plan.block.rows, plan.block.cols),
        tensors_quantized=plan.tensors_quantized,
        tensors_kept=plan.tensors_kept,
        source_bytes=sum(files.sizes[name] for name in plan.source_files),
        output_bytes=plan.output_bytes,
        seconds=round(time.perf_counter() - start, 3),
        device=backend.name,
        device_detail=backend.detail,
        device_reason=reason,
        threads=budget.threads,
        notes=tuple(note.text for note in report.notes if not note.warning),
        warnings=tuple(note.text for note in report.notes if note.warning),
    )


def _patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)
