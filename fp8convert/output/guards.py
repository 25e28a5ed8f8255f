"""Keep a run from harming other files: locks, and checks of the place that it writes to.

Each lock ends with its process, so a killed run never blocks the next.
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from fp8convert.errors import Fp8ConvertError, shortage
from fp8convert.messages import format_size
from fp8convert.output.staging import remove_if_empty

LOCK_FILE = ".fp8convert-lock"


@contextmanager
def claimed(folder: Path, shared: bool) -> Iterator[list[Path]]:
    """Make the folder and lock it. Yield the new folders, which go again if they stay empty.

    Without locks, two runs only repeat work.
    """
    missing = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Fp8ConvertError(
                f"Another conversion is writing to {folder}. Wait for it, or give another folder."
            ) from None
        except OSError:
            pass
        refuse_links(folder / LOCK_FILE)
        try:
            yield missing
        finally:
            remove_if_empty([] if shared else missing)
    finally:
        os.close(fd)


@contextmanager
def commit_lock(folder: Path, needed: bool) -> Iterator[None]:
    """Wait while another process begins or commits. NFS can lock only a file open for writing."""
    path = folder / LOCK_FILE
    try:
        fd = _lock(path)
    except OSError as error:
        if shortage(error):  # the file may be another process's lock
            raise
        with suppress(OSError):
            path.unlink()
        if needed:
            raise Fp8ConvertError(
                f"Ranks need a file lock in {folder}, and cannot have one ({error.strerror}). "
                "Mount its file system with locks, or use --ray or one process."
            ) from error
        fd = None
    try:
        yield
    finally:
        if fd is not None:
            with suppress(OSError):
                path.unlink()
            os.close(fd)


def _lock(path: Path) -> int:
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            # The last holder removed this file, and another process may have created a new one.
            if path.exists() and os.path.samestat(os.fstat(fd), path.stat()):
                return fd
        except BaseException as error:
            if not (isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ESTALE)):
                os.close(fd)
                raise
        os.close(fd)


def check_place(path: Path, places: Iterable[tuple[str, Path]]) -> None:
    """Refuse an output path that overlaps the source's `places`, or that is not a folder."""
    target = Path(os.path.realpath(path))
    for link, place in places:
        if target.is_relative_to(place) or place.is_relative_to(target):
            relation = "is inside" if place in target.parents else "holds"
            through = f" ({link} leads there)" if link else ""
            raise Fp8ConvertError(
                f"{path} {'is' if place == target else relation} the source{through}, which is "
                "never written to. Give a new folder outside it."
            )
    if os.path.lexists(path) and not path.is_dir():
        raise Fp8ConvertError(f"{path} exists and is not a folder. Give a new or empty folder.")


def check_room(folder: Path, needed: int, *, beside_another: bool) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        beside = ", beside the one that it replaces" if beside_another else ""
        raise Fp8ConvertError(
            f"The output needs {format_size(needed)}{beside}, and {folder} has "
            f"{format_size(free)} free. Free some space, or choose another disk."
        )


def refuse_links(*paths: Path | os.DirEntry[str]) -> None:
    """Refuse any symlink at or below our hidden paths. We create none, and must follow none."""
    for path in paths:
        if path.is_symlink():
            raise Fp8ConvertError(
                f"{Path(path)} is a symbolic link, which would lead a write out of the output "
                "folder. Remove the link."
            )
        if path.is_dir():
            refuse_links(*os.scandir(path))
