import gc
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from fp8convert import Fp8ConvertError
from fp8convert.quant.devices import open_cuda
from tests import golden
from tests.checkpoints import decoder, save

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")
    parser.addoption("--kills", type=int, default=8, help="seeded moments to kill a run at")
    parser.addoption("--mutations", type=int, default=0, help="seeded changes, of all families")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--require-gpu"):
        return
    try:
        open_cuda([])[0].close()
    except Fp8ConvertError as error:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(str(error)))


def pytest_collection_finish():
    """The collector would walk all of torch and transformers every few thousand allocations."""
    gc.freeze()
    gc.set_threshold(200_000)


@pytest.fixture(scope="session")
def smollm():
    """The real model, as a snapshot in the Hub cache."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.md", "model.safetensors"]
    return Path(snapshot_download(golden.MODEL, revision=golden.REVISION, allow_patterns=patterns))


@pytest.fixture
def src(tmp_path):
    return save(tmp_path / "src", decoder(), shards=3)


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "dst"


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    """Gives the folder of a family's tiny model, which tests share and must not change."""
    from tools.sweep import tiny

    return partial(tiny.saved, models=tmp_path_factory.mktemp("tiny"))
