"""The limits that a container or a batch job puts on this process."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import ceil
from pathlib import Path


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    files = {"": "memory.max", "memory": "memory.limit_in_bytes"}
    return (numbers[0] for numbers in _limits(files, root))


def core_limits(root: Path = Path("/")) -> Iterator[int]:
    return (ceil(quota / period) for quota, period in _limits({"": "cpu.max"}, root))


def _limits(files: Mapping[str, str], root: Path) -> Iterator[list[int]]:
    """Yield a file's numbers in this process's group and in those above it.

    `files` has its name by controller in version 1 of cgroups, and under "" in version 2.
    """
    with suppress(OSError):  # not Linux
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            groups = Path(path[1:]), *Path(path[1:]).parents
            for group in groups if controller in files else ():
                file = root / "sys/fs/cgroup" / controller / group / files[controller]
                with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                    yield [int(number) for number in file.read_text().split()]
