import json

import pytest

from fp8convert import convert
from tests.checkpoint.loopback_hub import COMMIT, REPO, serving
from tests.checkpoints import contents
from tests.cli.process import run

TOKEN = "hf_not_a_real_token"


@pytest.fixture
def hub(src):
    with serving(src) as server:
        yield server


@pytest.fixture
def from_hub(hub, tmp_path):
    def run_convert(source, dst, **more):
        home = tmp_path / "hf"
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": TOKEN,
        }
        done = run("convert", source, dst, "--json", **environment | more)
        assert TOKEN not in done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout)

    return run_convert


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_hub_id_gives_the_local_folders_output(hub, from_hub, src, tmp_path, honours_ranges):
    hub.honours_ranges = honours_ranges
    convert(src, tmp_path / "local")
    (src / "pytorch_model.bin").write_text("not needed")
    assert from_hub(REPO, tmp_path / "remote")["revision"] == COMMIT
    local, remote = contents(tmp_path / "local"), contents(tmp_path / "remote")
    assert {name for name, _ in local.items() ^ remote.items()} == {"fp8convert.json"}
    assert "pytorch_model.bin" not in hub.downloads


def test_the_cache_serves_a_second_run_and_an_offline_one(hub, from_hub, tmp_path):
    from_hub(REPO, tmp_path / "first")
    hub.downloads.clear()
    from_hub(f"{REPO}@main", tmp_path / "second")
    offline = from_hub(REPO, tmp_path / "offline", HF_HUB_OFFLINE="1")
    assert "out of reach" in offline["warnings"][0]
    assert not hub.downloads
    first = contents(tmp_path / "first")
    assert first == contents(tmp_path / "second") == contents(tmp_path / "offline")


@pytest.mark.parametrize("name", ["config.json", "model-00003-of-00003.safetensors"])
def test_offline_a_partial_download_is_refused(from_hub, tmp_path, dst, name):
    from_hub(REPO, tmp_path / "first")
    next((tmp_path / "hf").rglob(name)).unlink()
    assert "error" in from_hub(REPO, dst, HF_HUB_OFFLINE="1")
    assert not dst.exists()


def test_a_refusal_comes_before_any_download(hub, from_hub, dst):
    dst.mkdir()
    (dst / "notes.txt").touch()
    assert "holds files that no conversion wrote" in from_hub(REPO, dst)["error"]
    assert not hub.downloads


@pytest.mark.parametrize(
    ("source", "offline", "message"),
    [
        ("org/modle", "0", "'org/modle' is neither a path nor a Hub repo"),
        ("org/gated", "0", "org/gated is gated"),
        (f"{REPO}@v9", "0", "has no revision 'v9'"),
        (REPO, "1", "is not a path, and the Hub could not be asked"),
    ],
)
def test_each_failure_has_its_own_message(from_hub, dst, source, offline, message):
    assert message in from_hub(source, dst, HF_HUB_OFFLINE=offline)["error"]
    assert not dst.exists()
