"""The reads and writes of a conversion and nothing else: `python -S bare_io.py SRC DST SHARE WAY`.

It reads every byte of SRC and writes that share of them into preallocated files. WAY is `buffered`,
as `convert` writes; `direct`, for writes past the page cache; or `all-direct`, for reads too. It
imports nothing that takes time.
"""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

STRIP, PAGE, WINDOW, ON_THE_WAY = 2 << 20, 4096, 8 << 20, 8
START, START_AND_WAIT = 2, 7
libc, long = ctypes.CDLL(None), ctypes.c_int64


def work(source: int, target: int, offsets: Iterator[int], share: float, way: str) -> None:
    buffer = memoryview(mmap.mmap(-1, STRIP))  # aligned, as direct I/O needs
    for offset in offsets:
        count = os.preadv(source, [buffer], offset)
        start, end = (int(at * share) // PAGE * PAGE for at in (offset, offset + count))
        os.pwrite(target, buffer[: end - start], start)
        if way == "buffered" and end // WINDOW > start // WINDOW > 0:
            full = (start // WINDOW - 1) * WINDOW  # by now, the window before is
            libc.sync_file_range(target, long(full), long(WINDOW), START)
            if (old := full - ON_THE_WAY * WINDOW) >= 0:
                libc.sync_file_range(target, long(old), long(WINDOW), START_AND_WAIT)
                os.posix_fadvise(target, old, WINDOW, os.POSIX_FADV_DONTNEED)


def main(src: Path, dst: Path, share: float, way: str) -> None:
    dst.mkdir()
    threads, count = [], len(os.sched_getaffinity(0)) * (1 if way == "buffered" else 2)
    reads, writes = (os.O_DIRECT if on else 0 for on in (way == "all-direct", way != "buffered"))
    for path in sorted(src.iterdir()):
        size, source = path.stat().st_size, os.open(path, os.O_RDONLY | reads)
        target = os.open(dst / path.name, os.O_WRONLY | os.O_CREAT | writes)
        libc.fallocate(target, 0, long(0), long(int(size * share)))  # while the last is written
        for thread in threads:
            thread.join()
        job = source, target, iter(range(0, size, STRIP)), share, way
        threads = [threading.Thread(target=work, args=job) for _ in range(count)]
        for thread in threads:
            thread.start()


def fail(failure: threading.ExceptHookArgs) -> None:
    print(failure.exc_value, file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    threading.excepthook = fail
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
