import errno
import os
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8convert import Fp8ConvertError, convert, diff
from fp8convert.quant.recipes import RECIPES
from fp8convert.storage.local import FileReader
from fp8convert.stream.executor import Executor
from tests.checkpoints import (
    DOWN,
    INDEX,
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

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@settings(max_examples=80)
@given(
    shape=st.tuples(st.integers(1, 2500), st.integers(1, 700))
    | st.tuples(st.integers(1, 300), st.integers(2500, 9000)),
    dtype=st.sampled_from(DTYPES),
    block=st.sampled_from(
        [(128, 128), (32, 32), (1, 16), (256, 256), (64, 128), (1, -1), (-1, -1)]
    ),
    recipe=st.sampled_from(list(RECIPES)),
    threads=st.integers(1, 5),
    max_memory=st.sampled_from(["1MB", "3MiB", None]),
)
def test_any_cut_into_strips_gives_the_references_bytes(
    tmp_path_factory, shape, dtype, block, recipe, threads, max_memory
):
    folder, weight = tmp_path_factory.mktemp("strips"), gaussian(*shape, dtype=dtype)
    options = {
        "recipe": recipe,
        "threads": threads,
        "max_memory": max_memory,
        "scale_dtype": "fp32",
    }
    convert(save(folder / "src", {UP: weight}), folder / "dst", block=block, **options)
    assert_quantized(load(folder / "dst"), UP, weight, block, recipe)


@pytest.mark.parametrize("block", [(1, -1), (-1, -1)])
def test_a_row_or_a_tensor_larger_than_the_memory_has_one_scale(tmp_path, dst, block):
    weight = gaussian(3, 900_001)
    weight[1, -1] = 3
    convert(save(tmp_path / "src", {UP: weight}), dst, block=block, threads=3, max_memory="3MB")
    assert_quantized(load(dst), UP, weight, block)


@pytest.mark.parametrize("scheme", ["channel", "tensor", "mx"])
def test_a_nan_is_found_in_each_scheme(tmp_path, dst, scheme):
    weight = gaussian(2000, 1024)
    weight[1990, 17] = torch.nan
    src = save(tmp_path / "src", {UP: weight})
    assert_refused(src, dst, "NaN at [1990, 17]", scheme=scheme, threads=3, max_memory="3MB")


def test_fp32_masters_rounded_to_bf16_give_the_bytes_of_their_bf16_copy(tmp_path):
    bias = {"mlp.gate.e_score_correction_bias": gaussian(7, dtype=torch.float32)}
    masters = {name: gaussian(*t.shape, dtype=torch.float32) for name, t in decoder().items()}
    masters[UP][0, :4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0, 1e-40])
    copy = {name: tensor.bfloat16() for name, tensor in masters.items()}
    for name, tensors in ("float32", masters), ("bfloat16", copy):
        src = save(tmp_path / name / "src", tensors | bias, config={"dtype": name})
        convert(src, tmp_path / name / "dst", round_to_bf16=name == "float32", max_memory="1MB")
    ours, theirs = (contents(tmp_path / name / "dst") for name in ("float32", "bfloat16"))
    assert {name for name, _ in ours.items() ^ theirs.items()} == {"README.md", "fp8convert.json"}


def test_resharding_keeps_each_weight_with_its_scales_and_each_file_under_the_size(src, tmp_path):
    convert(src, tmp_path / "plain")
    convert(src, tmp_path / "small", max_shard_size="200kB")
    shards = sorted((tmp_path / "small").glob("*.safetensors"))
    assert len(shards) > 6
    assert max(shard.stat().st_size for shard in shards) <= 200_000
    places = read_json(tmp_path / "small" / INDEX)["weight_map"]
    assert all(places[name] == places[name.removesuffix("_scale_inv")] for name in places)
    assert diff(tmp_path / "plain", tmp_path / "small").verdict == "bytes"


def test_kept_tensors_keep_their_bytes_dtype_and_shape(tmp_path, dst):
    kept = {
        "model.embed_tokens.weight": gaussian(3001, 333),
        "mlp.gate.e_score_correction_bias": gaussian(7, dtype=torch.float32),
        "mask": torch.tensor([0.0, -torch.inf]),
        "odd": torch.ones(3, dtype=torch.bool),
        "scalar": torch.tensor(7),
        "empty.weight": gaussian(0),
    }
    convert(save(tmp_path / "src", decoder() | kept), dst, max_memory="1MB")
    output = load(dst)
    for name, tensor in kept.items():
        assert (output[name].dtype, output[name].shape) == (tensor.dtype, tensor.shape)
        assert raw(output[name]).tobytes() == raw(tensor).tobytes()


def test_an_empty_weight_gets_empty_scales(tmp_path, dst):
    convert(save(tmp_path / "src", {UP: gaussian(0, 256), DOWN: gaussian(256, 0)}), dst)
    assert [load(dst)[f"{name}_scale_inv"].shape for name in (UP, DOWN)] == [(0, 2), (2, 0)]


def test_the_reference_back_end_writes_the_same_folder(src, tmp_path):
    results = [convert(src, tmp_path / name, device=name) for name in ("cpu", "reference")]
    assert [result.device for result in results] == ["cpu", "reference"]
    assert contents(tmp_path / "cpu") == contents(tmp_path / "reference")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("value", "kind"), [("nan", "NaN"), ("inf", "infinity"), ("-inf", "infinity")]
)
@pytest.mark.parametrize("name", [UP, "model.embed_tokens.weight"])
def test_nan_or_infinity_is_refused_with_its_position(tmp_path, dst, name, value, kind, dtype):
    tensors = decoder() | {name: gaussian(200, 4000, dtype=dtype)}
    tensors[name][190, 3900] = float(value)
    src = save(tmp_path / "src", tensors, shards=3)
    assert_refused(src, dst, f"{name} has {kind} at [190, 3900]", max_memory="1MB")


@pytest.mark.parametrize("recipe", ["ue8m0", "float", "qwen", "llm-compressor"])
def test_a_dead_weight_gets_a_note(tmp_path, dst, recipe):
    tensors = decoder() | {UP: gaussian(384, 256) * 1e-19}
    (note,) = convert(save(tmp_path / "src", tensors), dst, recipe=recipe).notes
    assert note.endswith(f"dead or untrained: {UP}.")


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 9999), lambda p: os.utime(p, (1, 1))]
)
def test_a_source_that_changes_during_the_run_is_refused(tmp_path, dst, monkeypatch, change):
    src, read_into = save(tmp_path / "src", decoder()), FileReader.read_into

    def change_then_read(reader, buffer, offset):
        if offset:
            change(src / "model.safetensors")
        read_into(reader, buffer, offset)

    monkeypatch.setattr(FileReader, "read_into", change_then_read)
    with pytest.raises(Fp8ConvertError, match="changed while it was being read"):
        convert(src, dst)
    assert not dst.exists()


def test_short_reads_and_writes_lose_nothing(src, tmp_path, monkeypatch):
    convert(src, tmp_path / "whole")
    preadv, pwrite = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:999]], at))
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:999], at))
    convert(src, tmp_path / "short")
    assert contents(tmp_path / "short") == contents(tmp_path / "whole")


def test_a_whole_file_is_kept_though_a_later_one_has_failed_before_its_sync(
    tmp_path, dst, monkeypatch
):
    tensors = decoder(hidden=128, inner=128, layers=1)
    src = save(tmp_path / "src", tensors, shards=2)
    finish, read = Executor._finish, os.preadv
    last = max(src.glob("*.safetensors")).stat().st_ino

    def failing(fd, *arguments):
        if (
            threading.current_thread() is not threading.main_thread()
            and os.fstat(fd).st_ino == last
        ):
            raise OSError(errno.EIO, "Input/output error")
        return read(fd, *arguments)

    def late(self, *task):
        assert self._stop.wait(60)
        finish(self, *task)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        patch.setattr(Executor, "_finish", late)
        with pytest.raises(Fp8ConvertError, match="Input/output error"):
            convert(src, dst, threads=1)
    assert convert(src, dst).resumed_bytes > 0
    convert(src, tmp_path / "clean")
    assert contents(dst) == contents(tmp_path / "clean")


def test_tiny_and_large_weights_that_share_a_scale_give_the_same_bytes_on_any_threads(tmp_path):
    rows = {"gate": 8, "up": 8, "down": 8}
    tensors = {}
    for expert in range(400):
        for part, count in (rows | {"up": 4096} if expert % 50 == 7 else rows).items():
            name = f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight"
            tensors[name] = gaussian(count, 128, seed=len(tensors))
    src = save(tmp_path / "src", tensors, shards=3)
    for threads in 1, 5:
        convert(src, tmp_path / str(threads), scheme="nvfp4", threads=threads, max_memory="5MB")
    assert contents(tmp_path / "1") == contents(tmp_path / "5")
    assert diff(src, tmp_path / "5", threads=5).verdict == "bytes"
