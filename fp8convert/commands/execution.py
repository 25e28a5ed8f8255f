"""What `convert` and `dequantize` share: a plan, carried out into a folder."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.commands.progress import Progress
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note, some
from fp8convert.planning.jobs import OutputFile, sources_of
from fp8convert.planning.plan import Plan
from fp8convert.quant.devices import NO_CPU_KERNEL, Device, parse_device
from fp8convert.run import cluster
from fp8convert.run.budget import Limits, parse_limits
from fp8convert.run.destination import claim
from fp8convert.run.machine import Demand, open_machine
from fp8convert.run.ranks import Rank, parse_rank
from fp8convert.run.writing import write_files


@dataclass(frozen=True)
class Execution:
    """The options that change no byte."""

    folder: Path
    device: Device
    limits: Limits
    overwrite: bool
    rank: Rank
    ray: str | None

    @classmethod
    def parse(
        cls,
        dst: str | os.PathLike[str],
        device: str,
        threads: int | None,
        max_memory: int | str | None,
        overwrite: bool,
        rank: int | str | None = None,
        world_size: int | None = None,
        ray: str | None = None,
    ) -> "Execution":
        if not os.fspath(dst):
            raise Fp8ConvertError("The destination is an empty string. Give a new or empty folder.")
        ours = parse_rank(None if ray and rank == "auto" else rank, world_size, os.environ)
        if ray and ours.count > 1:
            raise Fp8ConvertError("--ray spreads the work itself. Drop --rank and --world-size.")
        folder = Path(os.path.expanduser(dst))  # noqa: PTH111 (Path's raises for an unknown user)
        asked = replace(parse_device(device), local_rank=ours.local)
        return cls(folder, asked, parse_limits(threads, max_memory), overwrite, ours, ray)


@dataclass(frozen=True)
class Outcome:
    written: bool
    complete: bool
    committed: bool  # by this process
    resumed_bytes: int
    dead: Sequence[str]
    device: str
    device_detail: str
    device_reason: str
    threads: int


def carry_out(plan: Plan, files: JoinedFiles, how: Execution, report: Progress) -> Outcome:
    rank, shares = (
        how.rank,
        how.rank.shares(plan.files) if how.rank.count > 1 else [list(plan.files)],
    )
    with ExitStack() as stack:
        if how.ray:
            ray = stack.enter_context(cluster.connected(how.ray))
            kind, threads = (
                how.device.kind.replace("auto", "cpu"),
                how.limits.threads or cluster.TASK_THREADS,
            )
            device = kind, "on Ray", "Each task runs on a node of the cluster."
        else:
            machine = stack.enter_context(
                open_machine(files, Demand.of(plan.files), how.device, how.limits)
            )
            device, threads = (machine.name, machine.detail, machine.reason), machine.budget.threads
        destination = stack.enter_context(
            claim(how.folder, plan, files, overwrite=how.overwrite, shared=rank.count > 1)
        )
        target = destination.target
        report.add(plan.notes)
        if device[0] == "reference" and how.device.kind != "reference":
            report.add([Note(NO_CPU_KERNEL, warning=True)])
        report.say("device: {} ({}). {}".format(*device))

        def write_all(outputs: Sequence[OutputFile]) -> list[str]:
            files.prepare(sources_of(outputs), progress=report.on_terminal)
            verb = "comparing" if destination.comparing else "converting"
            with report.counting(verb, sum(file.source_bytes for file in outputs)) as advance:
                if how.ray:
                    return cluster.write_on_cluster(
                        ray, outputs, files, target, Device(kind), how.limits, advance
                    )
                return write_files(outputs, target.open, machine.executor(advance))

        # Comparing leaves no trace in the folder, so only a rank that sees all can vouch for it.
        sees_all = destination.comparing and rank.index == 0
        mine = plan.files if sees_all else shares[rank.index]
        pending = destination.join(rank, mine)
        waiting = {file.name for file in pending}
        done = [file for file in mine if file.jobs and file.name not in waiting]
        if resumed := sum(file.source_bytes for file in done):
            report.add([Note(f"Going on from an earlier run, which finished {len(done)} files.")])
        dead = write_all(pending)
        complete = destination.commit()
        if not complete and rank.inferred and (absent := rank.absentees(target.folder)):
            text = f"Rank {some(list(map(str, absent)))} never started, so this one takes over."
            report.add([Note(text, warning=True)])
            dead += write_all(destination.pending([file for i in absent for file in shares[i]]))
        complete = complete or destination.commit()
        if destination.comparing:
            complete = sees_all
        elif not complete and rank.count == 1:
            raise Fp8ConvertError(
                f"A finished file in {how.folder} was changed before the commit. Run the same "
                "command to write it again."
            )
    return Outcome(
        not destination.comparing, complete, destination.committed, resumed, dead, *device, threads
    )
