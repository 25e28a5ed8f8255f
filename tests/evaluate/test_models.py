import gc
import weakref

import pytest
import torch

from fp8convert import Fp8ConvertError
from fp8convert.evaluate import deferred, models
from fp8convert.evaluate.memory import torch_device
from fp8convert.formats.checkpoint import read_checkpoint
from fp8convert.storage.cgroups import memory_limits
from fp8convert.storage.sources import JoinedFiles, locate
from tests.models import FAMILIES, tiny_model
from tools.sweep import tiny

IDS = torch.randint(3, 250, (2, 9), generator=torch.Generator().manual_seed(0))


def opened(folder):
    files = JoinedFiles()
    return models.Model(files, read_checkpoint(files.add(locate(folder))), torch.device("cpu"))


@pytest.fixture(autouse=True)
def scarce(monkeypatch):
    """As for a large model: nothing is cached, and each weight is read in several tiles."""
    monkeypatch.setattr(models, "available_memory", lambda device: 0)
    monkeypatch.setattr(deferred, "_TILE_VALUES", 100 * 384)


@pytest.mark.parametrize(
    "family",
    # Tied, capped logits, three ways to store experts, Mamba, audio, Conv1D, changed in place.
    [
        "llama",
        "gemma2",
        "mixtral",
        "gpt_oss",
        "llama4_text",
        "nemotron_h",
        "qwen2_audio",
        "gpt2",
        "rwkv",
    ],
)
def test_one_weight_at_a_time_gives_the_logits_of_a_whole_load(tmp_path, family):
    built = tiny_model(family) if family in FAMILIES else tiny.tiny_model(family)
    built.save_pretrained(tmp_path)
    whole, model = type(built).from_pretrained(tmp_path, dtype=torch.float32), opened(tmp_path)
    with torch.no_grad():
        theirs = whole(input_ids=IDS, use_cache=False).logits.flatten(0, 1)
        ours = model.logits(model.hidden(IDS).flatten(0, 1))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def test_no_weight_outlives_its_use_even_with_gradients(tmp_path, monkeypatch):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    model, read, alive, most = opened(tmp_path), models.Model._read, [], [0]

    def counted(self, rows):
        alive.append(weakref.ref(values := read(self, rows)))
        most[0] = max(most[0], sum(one() is not None for one in alive))
        return values

    def product(inputs, weight):
        return deferred.multiply(inputs + anchor, weight)

    monkeypatch.setattr(models.Model, "_read", counted)
    anchor = torch.zeros((), requires_grad=True)
    model.hidden(IDS, product).square().sum().backward()
    assert anchor.grad != 0
    assert len(alive) > 50
    assert most[0] <= 2  # an expert's gate and up


def test_a_model_is_freed_without_the_garbage_collector(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model = opened(tmp_path)
    gc.disable()
    try:
        model.logits(model.hidden(IDS)[0])
        model = weakref.ref(model)
        assert model() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "7"}),
        ("3:cpu:/x\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "7"}),
    ],
)
def test_a_containers_limit_is_found_in_both_versions_of_cgroups(tmp_path, line, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(memory_limits(tmp_path)) == [7]


@pytest.mark.parametrize(
    ("device", "words"),
    [("reference", "No model runs"), ("cuda:0,1", "No model runs"), ("gpu", "Did you mean cuda")],
)
def test_a_model_runs_on_one_device_of_torch(device, words):
    with pytest.raises(Fp8ConvertError, match=words):
        torch_device(device)
