"""Adapters that are refused, swapped, or read from elsewhere."""

import pickle
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

import fp8convert
from fp8convert.commands.prepare import prepare
from tests.checkpoints import assert_refused, contents
from tests.cli.process import run
from tests.lora.training import (
    LINEARS,
    WEIGHTS,
    changed,
    save_adapter,
    save_base,
    share_equal,
    train,
    trained,
)
from tests.models import add_tokenizer
from tests.output.killing import run_killed_at
from tests.storage.hub.conftest import command, hub, start  # noqa: F401
from tests.storage.hub.loopback import REPO

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    saving = {"max_shard_size": "1MB"}
    return trained(tmp_path_factory.mktemp("lora"), "qwen3", saving, target_modules="all-linear")


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"layer_replication": [[0, 2], [1, 2]]},
    ],
    ids=str,
)
def test_a_variant_that_peft_wrote_is_refused_by_name(tmp_path, dst, settings):
    save_adapter(tmp_path, train(save_base(tmp_path, "qwen2"), target_modules=LINEARS, **settings))
    assert_refused(tmp_path / "base", dst, next(iter(settings)), lora=tmp_path / "adapter")


def rename(old, new):
    return lambda t: t.update({n.replace(old, new): t.pop(n) for n in list(t) if old in n})


BROKEN = {
    "peft_type IA3": ({"peft_type": "IA3"}, None),
    "use_newest": ({"use_newest": True}, None),
    "gives it a rank of 4": ({"r": 4}, None),
    "no valid use_rslora": ({"use_rslora": "false"}, None),
    "no valid r": ({"r": 0}, None),
    "no valid lora_alpha": ({"lora_alpha": "16"}, None),
    "has lora_alpha 0": ({"lora_alpha": 0}, None),
    "no lora_magnitude_vector": ({"use_dora": True}, None),
    "no valid rank_pattern": ({"rank_pattern": ["q_proj"]}, None),
    "is no regular expression": ({"alpha_pattern": {"*_proj": 2}}, None),
    "has no model.layers.7.": ({}, rename("layers.1.", "layers.7.")),
    "has no score.weight": ({}, lambda t: t.update({"score.weight": torch.ones(2, 384)})),
    "lacks its other factor": ({}, lambda t: t.pop(B)),
    "does not fit": ({}, lambda t: t.update({B: t[B][:-1]})),
    "not two matrices": ({}, lambda t: t.update({A: t[A][..., None]})),
    "is empty": ({}, lambda t: t.update({A: torch.empty(0)})),
    "has no tensor": ({}, dict.clear),
    "has NaN or infinity": ({}, lambda t: t[B].fill_(torch.nan)),
}


@pytest.mark.parametrize(("message", "change"), BROKEN.items(), ids=BROKEN)
def test_a_broken_adapter_is_refused(made, tmp_path, dst, message, change):
    assert_refused(made[0], dst, message, lora=changed(made[1], tmp_path / "lora", *change))


def test_a_folder_that_is_no_adapter_is_refused(made, dst):
    assert_refused(made[0], dst, "has no adapter_config.json", lora=made[0])
    assert_refused(made[0], dst, "such as adapter in it", lora=made[1].parent)
    with pytest.raises(fp8convert.Fp8ConvertError, match="applies to --source"):
        fp8convert.verify(made[0], lora=made[1])


def test_nothing_is_written_into_the_adapter(made, tmp_path):
    adapter = changed(made[1], tmp_path / "lora")
    before = contents(adapter)
    with pytest.raises(fp8convert.Fp8ConvertError):
        fp8convert.convert(made[0], adapter, lora=adapter, overwrite=True)
    assert contents(adapter) == before


def test_two_adapters_are_refused_and_so_is_one_merged_again(made, tmp_path, dst):
    done = run("convert", made[0], dst, "--lora", made[1], "--lora", made[1])
    assert (done.returncode, "takes one adapter" in done.stderr) == (2, True)
    fp8convert.convert(made[0], dst, lora=made[1])
    again, options = tmp_path / "again", {"lora": made[1], "requantize": True}
    assert_refused(dst, again, "added twice", **options)
    assert fp8convert.convert(dst, again, leave_out="fp8convert.json", **options).written


def test_tokens_past_the_embedding_are_warned_of(made, tmp_path):
    tokenizer = add_tokenizer(adapter := changed(made[1], tmp_path / "lora"))
    tokenizer.add_tokens([f"<{i}>" for i in range(100)])
    tokenizer.save_pretrained(adapter)
    assert "ids up to 355" in fp8convert.plan(made[0], lora=adapter).warnings[0]


def test_an_adapter_may_lie_in_its_bases_folder(made, tmp_path):
    both = shutil.copytree(made[1], shutil.copytree(made[0], tmp_path / "b"), dirs_exist_ok=True)
    assert_refused(both, tmp_path / "out", f"add --lora {both}")
    fp8convert.convert(both, tmp_path / "out", lora=both)
    fp8convert.convert(made[0], tmp_path / "apart", lora=made[1])
    assert share_equal(tmp_path / "out", tmp_path / "apart") == 1
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "apart").keys()


def test_a_pickled_adapter_beside_a_trainers_state_gives_the_same_bytes(made, tmp_path, dst):
    adapter = changed(made[1], tmp_path / "adapter")
    tensors = load_file(made[1] / WEIGHTS)
    for name in "adapter_model.bin", "pytorch_model_fsdp.bin":
        torch.save(tensors, adapter / name)
    (adapter / WEIGHTS).unlink()
    fp8convert.convert(made[0], dst, lora=adapter)
    fp8convert.convert(made[0], tmp_path / "clean", lora=made[1])
    assert contents(dst) == contents(tmp_path / "clean")


def test_a_pickled_adapter_without_a_tensor_is_refused(made, tmp_path, dst):
    adapter = changed(made[1], tmp_path / "adapter")
    torch.save({}, adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    assert_refused(made[0], dst, "has no tensor", lora=adapter)


def test_an_untrained_adapter_is_warned_of(made, tmp_path, dst):
    def untrain(tensors):
        tensors.update({name: one * 0 for name, one in tensors.items() if "lora_B" in name})

    result = fp8convert.convert(made[0], dst, lora=changed(made[1], tmp_path / "l", edit=untrain))
    assert ["is zero" in text for text in result.warnings] == [True]


@pytest.mark.parametrize("swap", [None, {"lora_alpha": 13}, "weights"], ids=str)
def test_a_resumed_run_keeps_only_the_shards_of_the_same_adapter(made, tmp_path, dst, swap):
    base, adapter = made[0], changed(made[1], tmp_path / "adapter")
    assert run_killed_at(8, base, dst, lora=adapter, threads=1)
    if swap:
        shutil.rmtree(adapter)
        edit = (lambda t: t[B][100].neg_()) if swap == "weights" else None
        changed(made[1], adapter, () if edit else swap, edit)
    result = fp8convert.convert(base, dst, lora=adapter, overwrite=swap is not None)
    fp8convert.convert(base, tmp_path / "clean", lora=adapter)
    assert contents(dst) == contents(tmp_path / "clean")
    assert bool(result.resumed_bytes) == (not swap)


def test_a_worker_that_gets_the_files_pickled_reads_the_same(made):
    conversion, files = prepare(made[0], {"lora": made[1]})
    tensor = conversion.source.tensors["model.layers.0.self_attn.q_proj.weight"]
    reads = []
    for one in files, pickle.loads(pickle.dumps(files)):
        with closing(one.open(tensor.file)) as reader:
            reads.append(reader.read(tensor.size, tensor.offset))
    assert reads[0] == reads[1]


def test_dora_streams_from_the_hub_in_few_requests(hub, command, tmp_path, dst):  # noqa: F811
    base, adapter, _ = trained(tmp_path, use_dora=True, target_modules=["embed_tokens", "q_proj"])
    hub.add(REPO, base)
    command("convert", REPO, dst, "--lora", adapter)
    fp8convert.convert(base, tmp_path / "local", lora=adapter)
    assert share_equal(dst, tmp_path / "local") == 1
    assert len(hub.requests("GET /storage")) < 50


@pytest.mark.parametrize("quantized", [False, True])
def test_a_base_and_an_adapter_stream_from_the_hub(made, hub, command, tmp_path, dst, quantized):  # noqa: F811
    base = made[0]
    if quantized:
        fp8convert.convert(made[0], base := tmp_path / "fp8")
    hub.add(REPO, base)
    commit = hub.add("someone/lora", made[1]).branches["main"]
    result = command("convert", REPO, dst, "--lora", "someone/lora", *["--requantize"] * quantized)
    fp8convert.convert(base, tmp_path / "local", lora=made[1], requantize=quantized)
    assert share_equal(dst, tmp_path / "local") == 1
    assert result["lora"]["revision"] == commit
    card = (dst / "README.md").read_text()
    assert f"--lora someone/lora@{commit}" in card
    assert "base_model_relation: finetune" in card
    assert len(hub.requests("GET /storage")) < 150
