"""`--lora` in the commands: merge the adapter into a source, and report what became of it."""

from dataclasses import replace
from pathlib import Path

from fp8convert.arguments import PathLike
from fp8convert.formats.checkpoint import Checkpoint, read_checkpoint
from fp8convert.lora.adapter import Adapter
from fp8convert.lora.listing import merged_listing
from fp8convert.lora.merged import WEIGHTS, MergedFiles
from fp8convert.lora.survival import LITTLE, MergedAdapter, measure_survival
from fp8convert.messages import Progress
from fp8convert.output.commit import Outcome
from fp8convert.planning.planner import Conversion
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files
from fp8convert.storage.listing import Listing


def with_adapter(
    base: Listing, lora: PathLike | None, download: bool, rules: Document | None
) -> Listing:
    if lora is None:
        return base
    return merged_listing(read_checkpoint(base, rules), Adapter(lora, download, base.leave_out))


def adapter_of(files: Files) -> MergedAdapter | None:
    if not isinstance(files, MergedFiles):
        return None
    return MergedAdapter(
        name=files.adapter.origin.name,
        revision=files.adapter.origin.revision,
        tensors_updated=sum(bool(entry.updates or entry.tokens) for entry in files.merged),
        tensors_replaced=sum(entry.source.tensor.file == WEIGHTS for entry in files.merged),
    )


def measured_adapter(
    conversion: Conversion, folder: Path, outcome: Outcome, report: Progress
) -> MergedAdapter | None:
    """Describe the adapter with what a finished output has of it, and warn if that is little."""
    adapter = adapter_of(files := conversion.source.files)
    if not (adapter and isinstance(files, MergedFiles) and outcome.complete):
        return adapter
    size, survived = measure_survival(files, conversion.plan.files, folder)
    if size == 0:
        report.warn("The adapter's update is zero in every weight sampled. Check that it trained.")
    elif survived is not None and survived < LITTLE:
        were_codes = any(entry.source.scheme for entry in files.merged)
        other = "Merge into the bf16 base, or serve" if were_codes else "Serve"
        report.warn(
            f"Only {survived:.0%} of the adapter's update survived rounding, so the output is "
            f"nearer to the base than the model that was trained. {other} the adapter unmerged."
        )
    return replace(adapter, relative_size=size, survived=survived)


def unmatched_adapter(source: Checkpoint, model: Checkpoint) -> str | None:
    """Return the adapter that a conversion merged, if nothing says that `source` has one too."""
    if adapter_of(source.files) or "lora" in (source.listing.recorded or {}):
        return None
    match model.listing.recorded:
        case {"lora": {"name": str(name)}}:
            return name
    return None
