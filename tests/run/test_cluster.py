import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fp8convert import convert
from tests.checkpoints import assert_refused, contents, decoder, save
from tests.serving.engine import NAMESPACES


def test_a_cluster_that_loses_a_node_writes_one_processs_folder(tmp_path, dst):
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*NAMESPACES, "true"]).returncode:
        pytest.skip("Ray asks cloud metadata addresses, and no network namespace can be made here")
    src = save(tmp_path / "src", decoder(hidden=1024, inner=2048, layers=16), shards=64)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # for the paths of its sockets
        settings = {"HOME": str(tmp_path), "RAY_TMPDIR": short, "RAY_USAGE_STATS_ENABLED": "0"}
        done = subprocess.run(
            [*NAMESPACES, sys.executable, "-m", "tests.run.lose_a_node", src, dst],
            cwd=Path(__file__).parents[2],
            env=os.environ | settings | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    convert(src, tmp_path / "clean")
    assert contents(dst) == contents(tmp_path / "clean")


def test_without_ray_the_extra_is_named(src, dst, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert_refused(src, dst, "Install fp8convert's `ray` extra", ray="auto")
    assert_refused(src, dst, "Drop --rank", ray="auto", rank=0, world_size=2)
