"""How many threads run, and how large a buffer each has, under a memory budget."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fp8convert.errors import Fp8ConvertError
from fp8convert.planning.plan import Job, Quantize
from fp8convert.run.strips import buffer_needed
from fp8convert.sizes import MIB, parse_size

DEFAULT_MEMORY = 128 * MIB
LEAST_MEMORY = 1_000_000  # holds the largest block, of fp32, with its codes
# A row of blocks that needs more is cut across, which costs one read for each row of weights.
_LARGEST_BUFFER = 32 * MIB


@dataclass(frozen=True)
class Limits:
    threads: int
    memory: int  # for all threads' buffers together


@dataclass(frozen=True)
class Budget:
    threads: int
    buffer_bytes: int  # for each thread
    strip_bytes: int  # what a strip takes of it, unless one row of blocks needs more


def parse_limits(threads: int | None, max_memory: int | str | None) -> Limits:
    if threads is not None and threads < 1:
        raise Fp8ConvertError(f"--threads is {threads}. Give 1 or more.")
    memory = DEFAULT_MEMORY if max_memory is None else parse_size(max_memory)
    if memory < LEAST_MEMORY:
        raise Fp8ConvertError(f"--max-memory is {memory:,} bytes. Give 1MB or more, as in 256MiB.")
    return Limits(threads or usable_cores(), memory)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that the process may run on, or fewer if a container's quota says so."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def make_budget(jobs: Iterable[Job], limits: Limits, preferred_strip: int) -> Budget:
    """Where memory is short, whole rows for fewer threads are faster than pieces for all."""
    widest = max(
        (
            buffer_needed(job.kernel, job.kernel.block.rows, job.tensor.shape[1])
            for job in jobs
            if isinstance(job, Quantize)
        ),
        default=0,
    )
    strip = min(preferred_strip, max(limits.memory // limits.threads, LEAST_MEMORY))
    buffer = min(max(strip, widest), _LARGEST_BUFFER, limits.memory)
    return Budget(min(limits.threads, limits.memory // buffer), buffer, strip)
