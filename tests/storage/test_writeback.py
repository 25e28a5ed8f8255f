import ctypes
import errno
import os
import random
from contextlib import closing
from itertools import pairwise

import pytest

from fp8convert import Fp8ConvertError
from fp8convert.storage import writer


def test_each_window_goes_to_the_disk_once_and_only_when_full(tmp_path, monkeypatch):
    seeded, sent = random.Random(0), []
    data = bytes(seeded.choices(range(1, 256), k=1050))

    def send(fd, start, size, flags):
        (partial,) = tmp_path.iterdir()
        if flags == writer._START:
            sent.append((start.value, partial.read_bytes()[start.value :][: size.value]))

    monkeypatch.setattr(writer, "_WRITEBACK_BYTES", 100)
    monkeypatch.setattr(writer, "_sync_file_range", send)
    strips = list(pairwise([0, 250, 300, 300, *sorted(seeded.sample(range(301, 1050), 20)), 1050]))
    seeded.shuffle(strips)
    with closing(writer.Writer(tmp_path / "file", len(data))) as sink:
        for start, end in strips:
            sink.write(memoryview(data)[start:end], start)
        sink.finish()
    assert sorted(sent) == [(at, data[at : at + 100]) for at in range(0, 1000, 100)]
    assert (tmp_path / "file").read_bytes() == data


def write_windows(path, monkeypatch, error=0):
    """Return the windows that were waited for, and those that left the page cache."""
    waited, dropped = [], []

    def sync(fd, start, size, flags):
        if flags == writer._START:
            return 0
        waited.append(start.value)
        ctypes.set_errno(error)
        return -1 if error else 0

    monkeypatch.setattr(writer, "_WRITEBACK_BYTES", 100)
    monkeypatch.setattr(writer, "_sync_file_range", sync)
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, start, *_: dropped.append(start))
    writer.replace_file(path, bytes(1100))
    return waited, dropped


def test_a_window_leaves_the_page_cache_once_it_is_on_the_disk(tmp_path, monkeypatch):
    assert write_windows(tmp_path / "file", monkeypatch) == ([0, 100, 200], [0, 100, 200])
    assert write_windows(tmp_path / "file", monkeypatch, errno.ENOSYS)[1] == []


@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC, errno.EDQUOT])
def test_a_window_that_fails_on_its_way_fails_the_file(tmp_path, monkeypatch, error):
    """Linux reports such an error once, so `fsync` would succeed."""
    with pytest.raises(Fp8ConvertError):
        write_windows(tmp_path / "file", monkeypatch, error)
    assert not list(tmp_path.iterdir())
