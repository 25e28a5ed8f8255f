"""`convert --dry-run`: plan, and check the destination and the device."""

import os
from typing import Any

from fp8convert.arguments import PathLike
from fp8convert.commands.options import Options, parse_sizes
from fp8convert.commands.plan import plan_result
from fp8convert.commands.prepare import prepare, shared_fields
from fp8convert.evaluate import check_installed
from fp8convert.messages import Progress
from fp8convert.output.commit import RunOptions
from fp8convert.output.dry_run import check_output
from fp8convert.planning.request import Template


def dry_run_of(
    src: PathLike,
    dst: PathLike,
    options: Options,
    begun: Template | None,
    how: RunOptions,
    report: Progress,
) -> dict[str, Any]:
    """Return the fields of `convert`'s result. No weight is read or downloaded."""
    conversion, files = prepare(src, options, begun=begun)
    calibrates = conversion.settings.calibrates
    if calibrates:
        check_installed()
    workers = check_output(conversion.plan, files, how, whole=not calibrates).workers
    plan = plan_result(src, conversion, files, parse_sizes(None))
    return shared_fields(conversion, files) | {
        "source": os.fspath(src),
        "destination": os.fspath(dst),
        "written": False,
        "complete": False,
        "seconds": report.seconds,
        "device": workers.name,
        "device_detail": workers.detail,
        "device_reason": "The cluster was not asked." if how.ray else workers.reason,
        "threads": workers.threads,
        "notes": plan.notes,
        "warnings": plan.warnings,
        "lora": plan.lora,
        "dry_run": True,
        "plan": plan,
    }
