"""`convert` and `dequantize`: read the headers, plan, run the plan, commit."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fp8convert.arguments import PathLike
from fp8convert.commands.adapters import measured_adapter
from fp8convert.commands.options import Options, parse_sizes, takes
from fp8convert.commands.prepare import prepare, prepare_dequantizing, shared_fields
from fp8convert.commands.upload import UploadResult, check_planned_upload, open_repo
from fp8convert.commands.upload import upload as upload_folder
from fp8convert.engines.support import EngineVerdict
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate import check_installed
from fp8convert.lora.survival import MergedAdapter
from fp8convert.messages import Progress, some
from fp8convert.output.commit import RunOptions, write_output
from fp8convert.output.dry_run import check_output
from fp8convert.output.existing import unfinished_choices
from fp8convert.planning.calibrated import CalibratedRounding
from fp8convert.planning.request import Template
from fp8convert.storage.documents import Document
from fp8convert.stream.stats import AddedError, dead_below

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fp8convert.commands.plan import PlanResult


@dataclass(frozen=True, kw_only=True)
class ConvertResult:
    source: str
    revision: str | None  # the commit of a Hub source
    destination: str
    written: bool  # False if the destination already held exactly this output
    recipe: str
    block: tuple[int, int]  # -1 stands for a whole side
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
    scheme: str = "block"
    scale_dtype: str = "fp32"
    format: str = "fp8"
    complete: bool = True  # False for a rank that knows only about its own share
    resumed_bytes: int = 0  # source bytes that an earlier run had converted
    upload: UploadResult | None = None
    requantized: bool = False
    experts: str | None = None  # the routed experts' own scheme
    schemes: tuple[str, ...] = ()  # all that the output has; blocks are named by their size
    precision: str = ""  # the bits of weights and activations, such as W8A8
    error: AddedError | None = None  # None for a rank that did not commit
    lora: MergedAdapter | None = None
    calibration: CalibratedRounding | None = None
    engines: tuple[EngineVerdict, ...] = ()  # as `plan` gives them
    dry_run: bool = False
    plan: "PlanResult | None" = None  # of a dry run


@takes(Options)
def convert(
    src: PathLike,
    dst: PathLike,
    *,
    device: str = "auto",
    threads: int | None = None,
    max_memory: int | str | None = None,
    download: bool = False,
    overwrite: bool = False,
    rank: int | str | None = None,
    world_size: int | None = None,
    ray: str | None = None,
    upload: str | None = None,
    public: bool = False,
    dry_run: bool = False,
    progress: bool = False,
    **options: "Unpack[Options]",
) -> ConvertResult:
    """Convert the checkpoint `src` to FP8, into the folder `dst`.

    Args:
        src: A folder, a .safetensors file, or a Hub id with an optional `@revision`. The folder
            may also be a trainer's checkpoint.
        dst: A new or empty folder, or the output of an earlier conversion.
        {options}
        device: `auto`, `cpu`, `cuda`, `cuda:0,1` or `reference`. All give the same bytes, but
            for what is calibrated. Under `auto`, `calibrate` takes a GPU if torch has one, and
            static scales alone take the CPU.
        threads: At most this many. By default, one for each core that the process may use.
        max_memory: For the buffers, in bytes or as `256MiB`. By default 128 MiB.
        download: Put a Hub source into the Hub cache instead of streaming it, as `calibrate` does.
        overwrite: Replace an earlier conversion in `dst`.
        rank: This process's place among `world_size`, or `auto` to ask torchrun or srun.
        world_size: The number of processes that share `dst`.
        ray: The address of a Ray cluster to run on.
        upload: A Hub repo to publish the output in. Access is checked before the work.
        public: Make that repo public if it is new.
        dry_run: Check the options and `dst`, and return the `plan`. Nothing is written.
        progress: Show notes and progress on stderr.

    Raises:
        Fp8ConvertError: The job could not be done. No new model is left in `dst`, unless only the
            upload failed.
    """
    report = Progress(progress)
    how = RunOptions.parse(dst, device, threads, max_memory, overwrite, rank, world_size, ray)
    if public and not upload:
        raise Fp8ConvertError("--public needs --upload. Add it, with the repo.")
    if options.get("calibrate") and (ray or how.rank.count > 1):
        raise Fp8ConvertError(
            "--calibrate rounds each layer after the one before, so it cannot be spread over "
            f"{'--ray' if ray else 'ranks'}. Run it in one process, with --device cuda for speed."
        )
    if upload:
        open_repo(upload)
    earlier = None if how.overwrite else unfinished_choices(how.folder)
    begun = Template(format=earlier["format"]) if earlier and earlier.get("format") else None
    downloads = download or bool(options.get("calibrate"))  # which reads each weight many times
    conversion, files = prepare(
        src,
        options,
        download=downloads and not dry_run,
        begun=begun,
        scales_on=None if dry_run else how.device,
        output=replace(how, dry_run=dry_run),
        report=report,
    )
    if upload:
        check_planned_upload(conversion.plan, upload, public)
    planned = None
    if dry_run:
        from fp8convert.commands.plan import plan_result

        if conversion.settings.calibrates:
            check_installed()
        outcome = check_output(conversion.plan, files, how, not conversion.settings.calibrates)
        planned = plan_result(src, conversion, files, parse_sizes(None))
    else:
        outcome = write_output(conversion.plan, files, how, report)

    if outcome.dead:
        floor = dead_below(conversion.settings.main.scheme)
        text = f"Nothing in these weights is above {floor:g}, so they may be dead or untrained"
        report.note(f"{text}: {some(outcome.dead)}.")
    adapter = measured_adapter(conversion, how.folder, outcome, report)
    # The rank that committed publishes. If the folder was already finished, rank 0 does.
    publishes = outcome.committed if outcome.written else outcome.complete
    uploaded = None
    if upload and publishes:
        uploaded = upload_folder(dst, upload, public=public, progress=progress)
    return ConvertResult(
        **shared_fields(conversion, files),
        source=os.fspath(src),
        destination=os.fspath(dst),
        written=outcome.written,
        seconds=report.seconds,
        device=outcome.workers.name,
        device_detail=outcome.workers.detail,
        device_reason="The cluster was not asked." if dry_run and ray else outcome.workers.reason,
        threads=outcome.workers.threads,
        notes=planned.notes if planned else report.texts(warnings=False),
        warnings=planned.warnings if planned else report.texts(warnings=True),
        dry_run=dry_run,
        plan=planned,
        complete=outcome.complete,
        resumed_bytes=outcome.resumed_bytes,
        upload=uploaded,
        lora=adapter,
        calibration=conversion.calibration,
        error=outcome.error,
        engines=tuple(conversion.verdicts(parse_sizes(None))),
    )


@dataclass(frozen=True, kw_only=True)
class DequantizeResult:
    source: str
    revision: str | None
    destination: str
    written: bool
    tensors_dequantized: int
    source_bytes: int
    output_bytes: int
    seconds: float
    device: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    error: AddedError | None = None
    lora: MergedAdapter | None = None


def dequantize(
    src: PathLike,
    dst: PathLike,
    *,
    lora: PathLike | None = None,
    leave_out: str | Iterable[str] = (),
    rules: PathLike | Document | None = None,
    max_shard_size: int | str | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_memory: int | str | None = None,
    download: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> DequantizeResult:
    """Write the FP8 or FP4 checkpoint `src` as bf16 into `dst`. The options are `convert`'s."""
    report = Progress(progress)
    how = RunOptions.parse(dst, device, threads, max_memory, overwrite)
    options = Options(lora=lora, leave_out=leave_out, rules=rules, max_shard_size=max_shard_size)
    conversion, files = prepare_dequantizing(src, options, download)
    plan, stored = conversion.plan, conversion.source.unmerged
    outcome = write_output(plan, files, how, report)
    adapter = measured_adapter(conversion, how.folder, outcome, report)
    return DequantizeResult(
        lora=adapter,
        source=os.fspath(src),
        revision=files.origin.revision,
        destination=os.fspath(dst),
        written=outcome.written,
        tensors_dequantized=len(stored.schemes),
        source_bytes=sum(files.sizes[name] for name in plan.source_files),
        output_bytes=plan.output_bytes,
        seconds=report.seconds,
        device=outcome.workers.name,
        notes=report.texts(warnings=False),
        warnings=report.texts(warnings=True),
        error=None if adapter else outcome.error,  # it would leave out the merge's own
    )
