"""`pytest tests/run/test_resume.py --kills 200` is the full run."""

import errno
import itertools
import os
import random
import resource
import shutil
import time
from pathlib import Path

import pytest

from fp8convert import Fp8ConvertError, convert
from tests.checkpoints import UP, assert_refused, contents, decoder, gaussian, save
from tests.cli.process import run_after, started
from tests.run.test_destination import visible

SHARD = "model-00001-of-00003.safetensors"


def assert_safe_and_resumable(src, dst, source_before, clean):
    assert not (dst / "config.json").exists() or visible(dst) == clean
    assert contents(src) == source_before
    result = convert(src, dst)
    assert contents(dst) == clean
    shutil.rmtree(dst)
    return result


def test_a_kill_at_seeded_moments_never_leaves_a_broken_model(tmp_path, dst, request):
    src = save(tmp_path / "src", decoder(hidden=512, inner=1024, layers=12), shards=24)
    before, generator = contents(src), random.Random(0)

    def run_for(seconds):
        """Counted from when the folder appears. Returns the time that it really ran."""
        with started("convert", src, dst, "--quiet") as process:
            while not dst.exists() and process.poll() is None:
                time.sleep(0.0005)
            start = time.perf_counter()
            while process.poll() is None and time.perf_counter() < start + seconds:
                time.sleep(0.0005)
        return time.perf_counter() - start

    whole, clean = run_for(600), contents(dst)
    shutil.rmtree(dst)
    for _ in range(request.config.getoption("--kills")):
        run_for(generator.uniform(0, whole))
        assert_safe_and_resumable(src, dst, before, clean)


@pytest.mark.parametrize(
    "function", ["pwrite", "preadv", "fsync", "replace", "write_bytes", "mkdir"]
)
def test_each_failing_call_in_turn_leaves_a_folder_that_resumes(
    src, tmp_path, dst, monkeypatch, function
):
    convert(src, tmp_path / "clean")
    before, clean, resumed = contents(src), contents(tmp_path / "clean"), []
    owner = os if function in ("pwrite", "preadv", "fsync") else Path
    real = getattr(owner, function)
    for step in itertools.count():
        calls = itertools.count()

        def failing(*arguments, step=step, calls=calls, **named):
            if next(calls) == step:
                raise OSError(errno.EIO, "Input/output error")
            return real(*arguments, **named)

        with monkeypatch.context() as patch:
            patch.setattr(owner, function, failing)
            try:
                convert(src, dst, threads=1)
            except Fp8ConvertError as error:
                assert "Input/output error" in str(error)  # noqa: PT017
        resumed.append(assert_safe_and_resumable(src, dst, before, clean).resumed_bytes)
        if next(calls) <= step:
            break
    assert max(resumed) > 0


@pytest.fixture
def stopped(src, dst, monkeypatch):
    """A run that lost its disk after the first shard. Gives that shard's path."""
    fsync, calls = os.fsync, itertools.count()

    def failing(fd):
        if next(calls) > 1:  # the record's, and one shard's
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(fd)

    with monkeypatch.context() as patch, pytest.raises(Fp8ConvertError, match="No space left"):
        patch.setattr(os, "fsync", failing) or convert(src, dst)
    (path,) = dst.rglob("*.safetensors")
    return path


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_finished_shard_is_not_written_again(stopped, src, dst, overwrite):
    inode = stopped.stat().st_ino, stopped.stat().st_mtime_ns
    result = convert(src, dst, overwrite=overwrite)
    assert ((dst / SHARD).stat().st_ino, (dst / SHARD).stat().st_mtime_ns) == inode
    assert 0 < result.resumed_bytes < (src / SHARD).stat().st_size


def flip_a_bit_and_hide_it(path):
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    time.sleep(0.02)  # a clock tick
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "alter", [flip_a_bit_and_hide_it, lambda p: os.truncate(p, 999), Path.unlink]
)
def test_an_altered_shard_is_written_again(stopped, src, dst, tmp_path, alter):
    alter(stopped)
    assert convert(src, dst).resumed_bytes == 0
    convert(src, tmp_path / "clean")
    assert contents(dst) == contents(tmp_path / "clean")


def test_a_source_that_changed_between_runs_is_noticed(stopped, src, dst, tmp_path):
    save(src, decoder(seed=7), shards=3)
    assert_refused(src, dst, f"{SHARD} has changed")
    assert convert(src, dst, overwrite=True).resumed_bytes == 0
    convert(src, tmp_path / "clean")
    assert contents(dst) == contents(tmp_path / "clean")


def test_a_config_that_changed_between_runs_reaches_the_output(stopped, src, dst):
    (src / "config.json").write_text('{"model_type": "llama", "changed": true}')
    convert(src, dst)
    assert "changed" in (dst / "config.json").read_text()


def test_a_nan_leaves_nothing_in_the_way_of_the_mended_source(tmp_path, dst):
    tensors = decoder() | {"z.up_proj.weight": gaussian(128, 128) / 0}
    assert_refused(
        save(tmp_path / "src", tensors, shards=19), dst, "z.up_proj.weight has", threads=1
    )


def test_a_thousand_shards_need_few_open_files(tmp_path, dst):
    tensors = {UP.replace(".0.", f".{i}."): gaussian(16, 16) for i in range(1000)}
    src = save(tmp_path / "src", tensors, shards=1000)
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_NOFILE}, (256, 256))"
    for command in (
        ("convert", src, dst, "--threads", "32"),
        ("convert", src, tmp_path / "one", "--max-shard-size", "1GB", "--threads", "32"),
        ("diff", dst, tmp_path / "one", "--threads", "32"),
    ):
        done = run_after(limit, *command)
        assert done.returncode == 0, done.stderr
