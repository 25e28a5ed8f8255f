"""Split the output files among processes (ranks) that share one output folder."""

import hashlib
import heapq
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fp8convert.errors import Fp8ConvertError
from fp8convert.storage.documents import CARD
from fp8convert.stream.jobs import OutputFile

PATIENCE = 30.0  # seconds that a rank waits for others to start, once its own share is done


class RankMark(NamedTuple):
    """The contents of the file that a rank writes to the staging folder when it starts."""

    plan: str  # a digest of the output's config and headers
    busy: int  # how many ranks have files to write; they are the lowest ones

    @classmethod
    def of(cls, shares: Sequence[Sequence[OutputFile]]) -> "RankMark":
        digest = hashlib.sha256()
        for file in (file for share in shares for file in share if file.name != CARD):
            for _, data in file.known:
                digest.update(data)
        return cls(digest.hexdigest(), sum(map(bool, shares)))


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    local: int = 0  # its index on its own machine
    # True if read from a launcher's variables, which a lone child process may have inherited.
    inferred: bool = False

    def shares(self, files: Sequence[OutputFile]) -> list[list[OutputFile]]:
        """Return each rank's files. The largest goes first, to the rank with the fewest bytes."""
        if self.count == 1:  # nothing to balance, so the plan's order stays
            return [list(files)]
        loads = [(0, index) for index in range(self.count)]
        shares: list[list[OutputFile]] = [[] for _ in loads]
        for file in sorted(files, key=lambda file: -file.source_bytes):
            load, index = loads[0]
            heapq.heapreplace(loads, (load + file.source_bytes, index))
            shares[index].append(file)
        return shares

    def _mark_path(self, folder: Path, index: int) -> Path:
        return folder / f".rank-{index}-of-{self.count}"

    def check_in(self, folder: Path, mark: RankMark) -> None:
        self._mark_path(folder, self.index).write_text(f"{mark.plan} {mark.busy}\n")

    def _marks(self, folder: Path) -> dict[int, RankMark]:
        """Return the marks for this world size, by rank. An empty or torn one is skipped."""
        marks = {}
        for path in folder.glob(f".rank-*-of-{self.count}"):
            with suppress(ValueError):
                plan, busy = path.read_text().split()
                marks[int(path.name.split("-")[1])] = RankMark(plan, int(busy))
        return marks

    def is_sibling_of(self, folder: Path, *, idle: bool) -> bool:
        """Return whether the ranks that wrote to `folder` may belong to this rank's job.

        Ranks can start hours apart, so a job is surely over only if this rank has run in it.
        """
        marks = self._marks(folder)
        return self.index not in marks and any(
            not idle or self.index < mark.busy for mark in marks.values()
        )

    def disagreeing(self, folder: Path, mark: RankMark) -> list[int]:
        marks = self._marks(folder)
        return sorted(index for index in marks if index < mark.busy and marks[index] != mark)

    def never_started(self, folder: Path, shares: Sequence[Sequence[OutputFile]]) -> list[int]:
        """Wait a while, and return the ranks that have files to write but have not started."""
        needed = [index for index, share in enumerate(shares) if share]
        deadline = time.monotonic() + PATIENCE
        while True:
            absent = [i for i in needed if not self._mark_path(folder, i).exists()]
            if not folder.exists():
                return []
            if not absent or time.monotonic() > deadline:
                return absent
            time.sleep(0.1)


def parse_rank(
    rank: int | str | None, world_size: int | None, environment: Mapping[str, str]
) -> Rank:
    if rank == "auto" and world_size is None:
        return _from_launcher(environment)
    if rank in (None, "auto") and world_size in (None, 1):
        return Rank()
    index = int(str(rank)) if str(rank).isdecimal() else None
    if index is None or world_size is None or not index < world_size <= 100_000:
        raise Fp8ConvertError(
            "--rank and --world-size go together. Give --rank R --world-size N, with R from 0 to "
            "N-1."
        )
    return Rank(index, world_size, _from_launcher(environment).local)


def _from_launcher(environment: Mapping[str, str]) -> Rank:
    """Read the rank from torchrun or srun. A Slurm batch script has most variables, but no step."""
    launchers = [("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    in_step = "SLURM_STEP_ID" in environment or "SLURM_STEPID" in environment
    if in_step and "SLURM_PTY_PORT" not in environment:
        tasks = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environment else "SLURM_NTASKS"
        launchers.append(("SLURM_PROCID", tasks, "SLURM_LOCALID"))
    for names in launchers:
        with suppress(KeyError, ValueError):
            index, count, local = (int(environment[name]) for name in names)
            if 0 <= index < count:
                return Rank(index, count, local, inferred=True)
    return Rank()
