"""`convert --dry-run`: make the checks that come before the first write, and write nothing."""

import os
from dataclasses import replace

from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.output.commit import Outcome, RunOptions
from fp8convert.output.existing import ExistingOutput, build_record
from fp8convert.output.guards import check_place, check_room
from fp8convert.planning.layout import Plan
from fp8convert.quant.devices import Device
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.executor import Requirements, open_machine


def check_output(plan: Plan, files: JoinedFiles, options: RunOptions, whole: bool) -> Outcome:
    """Raise what `write_output` would. `whole` is False if the plan still lacks a calibration."""
    check_folder(plan, files, options, whole)
    if options.ray:  # the cluster is not asked, and this machine need not have its devices
        options = replace(options, device=Device("cpu"))
    with open_machine(
        files, Requirements.of(plan.files), options.device, options.limits
    ) as workers:
        return Outcome(workers, written=False)


def check_folder(
    plan: Plan, files: JoinedFiles, options: RunOptions, whole: bool, meanwhile: int = 0
) -> None:
    """A calibration keeps `meanwhile` more bytes in the folder, until the commit."""
    path = options.folder
    with explained(f"write to {path}"):
        check_place(path, files.places(plan.source_files))
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise Fp8ConvertError(
                f"Cannot write to {path}: {nearest} is no folder that you may write to. Check its "
                "permissions, or choose another place."
            )
        finished = resumes = False
        if nearest == path:
            existing = ExistingOutput.for_run(path, plan, files, options.overwrite)
            if not options.overwrite:
                existing.refuse_other_run(build_record(plan, files), before_calibration=not whole)
            finished = existing.finished
            resumes = bool(existing.record) and not finished
        if not resumes:
            compares = finished and not options.overwrite
            needed = meanwhile + (0 if compares else plan.output_bytes)
            check_room(nearest, needed, beside_another=finished and not compares)
