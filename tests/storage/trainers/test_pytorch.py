import argparse
import collections
import datetime
import enum
import json
import sys
import zipfile

import numpy as np
import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

import fp8convert
from fp8convert import convert, verify
from fp8convert.storage.sources import locate
from tests.checkpoints import (
    DOWN,
    UP,
    assert_quantized,
    assert_refused,
    contents,
    decoder,
    gaussian,
    load,
    raw,
    read_json,
    save,
)
from tests.models import add_tokenizer, tiny_model
from tests.storage.hub.conftest import command, hub, start  # noqa: F401
from tests.storage.trainers.outputs import output_of

BIN = "pytorch_model.bin"
RENAMED = "gemma3", "mistral3", "qwen2_5_vl", "qwen2_audio", "granitemoehybrid", "nemotron_h"


@pytest.fixture
def expected(tmp_path):
    return output_of(save(tmp_path / "model", decoder()), tmp_path / "expected")


@pytest.fixture
def src(tmp_path):
    """A config and a tokenizer, without weights."""
    (save(tmp_path / "src", {}) / "model.safetensors").unlink()
    return tmp_path / "src"


def save_in_shards(tensors, folder):
    save_torch_state_dict(tensors, folder, max_shard_size=900_000, safe_serialization=False)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_each_of_torchs_formats_gives_what_safetensors_give(src, dst, expected, options):
    torch.save(decoder(), src / BIN, **options)
    torch.save({"lr": 1}, src / "training_args.bin")
    assert output_of(src, dst) == expected


def test_shards_follow_their_index(src, dst, expected):
    save_in_shards(decoder(), src)
    assert output_of(src, dst) == expected


def test_shards_stream_from_the_hub(src, dst, expected, hub, command):  # noqa: F811
    save_in_shards(decoder(), src)
    hub.add("org/tuned", src)
    assert command("plan", "org/tuned")["tensors_quantized"] == 14
    assert hub.sent < 200_000
    command("convert", "org/tuned", dst)
    assert load(dst).keys() == load(dst.with_name("expected")).keys()
    assert verify(dst, source=dst.with_name("model")).ok


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", *RENAMED])
def test_a_state_dict_gives_the_tensors_that_save_pretrained_gives(family, tmp_path):
    (model := tiny_model(family)).save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    ours = output_of(tmp_path / "state.pt", tmp_path / "ours", config_from=tmp_path / "model")
    assert ours == output_of(tmp_path / "model", tmp_path / "theirs")


@pytest.mark.parametrize("family", ["kimi_k25", "kimi_linear"])
def test_tensors_that_transformers_rearranges_are_taken_only_as_it_stores_them(family, tmp_path):
    (model := tiny_model(family)).save_pretrained(folder := tmp_path / "model")
    torch.save(load(folder), state := tmp_path / "state.pt")
    assert output_of(state, tmp_path / "a", config_from=folder) == output_of(folder, tmp_path / "b")
    torch.save(model.state_dict(), state)
    assert_refused(state, tmp_path / "c", "save_pretrained()", config_from=folder)


def test_eval_takes_the_tokenizer_of_config_from(tmp_path, dst):
    (model := tiny_model("qwen3")).save_pretrained(folder := tmp_path / "model")
    add_tokenizer(folder)
    torch.save(model.state_dict(), state := tmp_path / "state.pt")
    convert(folder, dst)
    ours = fp8convert.eval(dst, source=state, config_from=folder, max_tokens=32)
    assert ours.kl == fp8convert.eval(dst, source=folder, max_tokens=32).kl


def test_without_transformers_names_that_may_be_wrong_are_refused(tmp_path, monkeypatch):
    (model := tiny_model("gemma3")).save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / BIN)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(fp8convert.Fp8ConvertError, match="other names"):
        locate(tmp_path / BIN)


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_in_the_embeddings_storage_stays_only_if_the_config_unties_it(src, dst, tied):
    tensors = decoder()
    torch.save(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, src / BIN)
    (src / "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    convert(src, dst)
    assert ("lm_head.weight" in load(dst)) != tied


def test_views_parameters_and_shared_storages_keep_their_values(src, dst, tmp_path):
    tensors, wide = decoder(), gaussian(800, 600)
    tensors[UP] = torch.nn.Parameter(wide[3:771:2, 40:296])
    tensors[DOWN] = wide[100:484, 300:556].T
    tensors["model.norm.weight"] = wide[5, :256]
    tensors["model.norm.weight"].marked = True
    tensors["model.ids"] = torch.arange(9).expand(2, 9)
    tensors["model.count"] = torch.tensor(3, dtype=torch.uint32)
    tensors["model.nothing"] = torch.empty(0)
    torch.save(tensors, src / BIN)
    model = save(
        tmp_path / "model", {n: t.detach().contiguous().clone() for n, t in tensors.items()}
    )
    assert output_of(src, dst) == output_of(model, tmp_path / "expected")


@pytest.mark.parametrize("key", ["model", "module", "state_dict", "weights"])
def test_the_model_is_found_beside_training_state(src, dst, expected, key):
    moments = {"state": {0: {"exp_avg": gaussian(4, 4)}, UP: {"exp_avg": gaussian(4, 4)}}}
    torch.save({"optimizer": moments, key: decoder(), "seed": torch.ones(3)}, src / "last.ckpt")
    assert output_of(src / "last.ckpt", dst) == expected


def test_a_second_model_is_named(src, dst):
    torch.save({"student": decoder(), "teacher": decoder()}, src / BIN)
    assert_refused(src, dst, "has weights under student, teacher")
    torch.save({"policy": decoder(), "ema": {"module": decoder()}}, src / BIN)
    assert_refused(src, dst, "has weights under policy, ema.module")
    torch.save(decoder() | {f"ref_model.{n}": t for n, t in decoder().items()}, src / BIN)
    assert_refused(src, dst, "a second model")


@pytest.mark.parametrize(
    ("state", "stop", "glob"),
    [
        ({"ema": decoder(seed=5), "model": decoder()}, "add --leave-out ema.", "ema"),
        ({"ema": decoder(), "model": decoder(seed=5)}, "add --leave-out model.", "model"),
        ({"student": decoder(), "teacher": decoder(seed=5)}, "with --leave-out", "teacher"),
        (decoder() | {"ref_model.model.x": gaussian(2, 2)}, "'ref_model.*'", "ref_model.*"),
        ({"model": decoder(), "ema": {"shadow": [gaussian(2, 2)]}}, "out ema.shadow.", "ema"),
        ({"model": decoder(), "ema": {0.99: decoder()}}, "out ema.0.99.", "ema.0.99"),
        ({"model": decoder(), "v_head.bias": gaussian(1)}, "outside the model", "v_head.bias"),
        (decoder() | {"freqs": torch.ones(2, dtype=torch.cfloat)}, "ComplexFloatStorage", "freqs"),
        ({"model": decoder(), "head": torch.nn.Linear(2, 2)}, "in a list or an object", "head"),
        ({"model": decoder(), "t": torch.nn.Parameter(torch.ones(()))}, "outside the model", "t"),
        ({"model": decoder(), "p": [torch.nn.Parameter(torch.ones(2))]}, "in a list", "p"),
        ({"model": decoder(), "prompt": gaussian(256)}, "outside the model", "prompt"),
        ({"model": decoder(), "v": {"weight": gaussian(1, 256)}}, "output. To convert with", "v"),
    ],
)
def test_other_weights_in_a_save_stop_it_until_they_are_left_out(src, dst, state, stop, glob):
    torch.save(state, src / BIN)
    assert_refused(src, dst, stop)
    convert(src, dst, leave_out=glob)
    assert_quantized(load(dst), UP, decoder()[UP])
    assert verify(dst, source=src).ok


class Stage(enum.Enum):
    FIT = 1


@pytest.mark.parametrize("protocol", [2, 5])
def test_training_state_of_any_kind_is_skipped(src, dst, expected, protocol):
    optimizer = torch.optim.SGD([weight := torch.ones(2, 2, requires_grad=True)], momentum=0.9)
    weight.sum().backward()
    optimizer.step()
    state = {
        "model": decoder(),
        "opt": optimizer.state_dict(),
        "sched": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict(),
        "train_losses": torch.ones(5),
        "kl": torch.tensor(0.1),
        "cpu_generator": torch.get_rng_state(),
        "seen": frozenset({1, 2}),
        "best": np.float64(0.5),
        "random": [np.random.RandomState(0).get_state(), np.random.default_rng(0), range(3)],
        "args": argparse.Namespace(stage=Stage.FIT, started=datetime.datetime(2020, 1, 1)),
        "losses": collections.defaultdict(list, last=collections.deque([1.0])),
    }
    torch.save(state, src / BIN, pickle_protocol=protocol)
    assert output_of(src, dst) == expected
    skipped = {part.name for part in fp8convert.plan(src).account if part.fate == "not needed"}
    assert {"opt.state", "seen", "best", "args"} <= skipped


def test_a_whole_module_is_no_state_dict(src, dst):
    torch.save(torch.nn.Linear(2, 2), src / BIN)
    assert_refused(src, dst, "holds an object of torch.nn.modules.linear.Linear")


@pytest.mark.parametrize("options", [{}, {"threads": 2, "max_memory": "1MB"}, {"scheme": "tensor"}])
def test_zeros_inside_a_tensor_are_found_by_its_checksum(src, dst, options):
    tensors = decoder(hidden=512, inner=2048, layers=1)
    torch.save(tensors, path := src / BIN)
    convert(src, dst.with_name("good"), **options)
    row = raw(tensors[UP][1500]).tobytes()
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    assert_refused(src, dst, "do not have the checksum", **options)


def test_a_save_without_checksums_is_taken(src, dst, expected):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(decoder(), src / BIN)
    finally:
        torch.serialization.set_crc32_options(True)
    assert output_of(src, dst) == expected


def test_a_value_head_in_safetensors_is_not_taken_for_the_model(src, dst):
    torch.save(decoder(), src / BIN)
    save_file({"v_head.summary.weight": gaussian(1, 256)}, src / "value_head.safetensors")
    convert(src, dst)
    assert_quantized(load(dst), UP, decoder()[UP])
    assert contents(dst)["value_head.safetensors"] == contents(src)["value_head.safetensors"]


def test_safetensors_win_and_the_pickle_is_not_opened(src, dst, expected):
    (src / BIN).write_bytes(b"no pickle")
    save_file(decoder(), src / "model.safetensors")
    assert output_of(src, dst) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("decoder.layers.0.self_attention.linear_qkv.weight", "Megatron Bridge"),
        ("tok_embeddings.weight", "torchtitan"),
        ("base_model.model.model.layers.0.mlp.up_proj.lora_A.default.weight", "--lora ADAPTER"),
        ("model.layers.0._flat_param", "SHARDED_STATE_DICT"),
    ],
)
def test_names_that_are_not_the_hubs_are_refused_with_the_way_out(src, dst, name, message):
    torch.save(decoder() | {name: gaussian(8, 8)}, src / BIN)
    assert_refused(src, dst, message)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("latest_checkpointed_iteration.txt", "Megatron Bridge"),
        ("dist_ckpt/common.pt", "Megatron Bridge"),
        ("global_step9/zero_pp_rank_0_mp_rank_00_model_states.pt", "zero_to_fp32.py"),
        ("pytorch_model-00001-of-00002.bin", "but no pytorch_model.bin.index.json"),
        (BIN, "is no file of torch.save"),
    ],
)
def test_a_folder_that_cannot_be_read_says_what_it_is(src, dst, name, message):
    (src / name).parent.mkdir(exist_ok=True)
    (src / name).touch()
    assert_refused(src, dst, message)


def test_a_missing_or_stale_shard_is_named(src, dst):
    save_in_shards(decoder(), src)
    shard = src / read_json(src / f"{BIN}.index.json")["weight_map"][UP]
    torch.save({}, shard)
    assert_refused(src, dst, "but it is in no shard")
    shard.write_text("version https://git-lfs.github.com/spec/v1")
    assert_refused(src, dst, "git lfs pull")
    shard.unlink()
    assert_refused(src, dst, f"lacks {shard.name}")


@pytest.mark.parametrize(
    ("edit", "compression", "message"),
    [
        (lambda name, data: data, zipfile.ZIP_DEFLATED, "it is compressed"),
        (lambda name, data: data[:-2] if "/data/" in name else data, 0, "past the end"),
        (lambda name, data: b"big" if data == b"little" else data, 0, "big-endian"),
    ],
)
def test_an_archive_whose_bytes_are_not_its_values_is_refused(src, dst, edit, compression, message):
    torch.save(decoder(), path := src.with_name("whole.pt"))
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(src / BIN, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    assert_refused(src, dst, message)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(1).expand(1 << 20, 1 << 20), "has only 1 stored"),
        (torch.ones(4)._neg_view(), "negated"),
    ],
    ids=["expanded", "negated"],
)
def test_a_view_that_is_not_what_is_stored_is_refused(src, dst, tensor, message):
    torch.save(decoder() | {"model.view": tensor}, src / BIN)
    assert_refused(src, dst, message)


def test_fp8_in_a_pickle_is_a_source_but_no_valid_checkpoint(src, dst, expected, tmp_path):
    fp8 = tmp_path / "expected"
    torch.save(load(fp8), src / BIN)
    (src / "config.json").write_bytes((fp8 / "config.json").read_bytes())
    assert any("as a trainer saved them" in one.text for one in verify(src).findings)
    assert (
        output_of(src, dst, requantize=True)["model.safetensors"] == expected["model.safetensors"]
    )


def test_names_that_no_transformers_can_translate_stop_the_run(tmp_path, dst, monkeypatch):
    (model := tiny_model("gemma3")).config.save_pretrained(folder := tmp_path / "model")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(folder, dst, "Install the `eval` extra")
