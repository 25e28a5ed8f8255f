import json
from math import prod

import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8convert import Fp8ConvertError, convert, verify
from fp8convert.storage.header import Layout
from fp8convert.storage.tensors import DTYPE_BITS, Tensor
from tests.checkpoints import assert_refused, decoder, save
from tests.storage.headers import entry, read, shard


@given(
    st.dictionaries(
        st.text(max_size=8),
        st.tuples(
            st.sampled_from([dtype for dtype, bits in DTYPE_BITS.items() if bits >= 8]),
            st.lists(st.integers(0, 4), max_size=3).map(tuple),
        ),
    )
)
def test_the_official_reader_and_ours_find_each_tensor_where_the_layout_put_it(kinds):
    tensors = [Tensor(name, *kind) for name, kind in kinds.items()]
    layout = Layout(tensors)
    head, offsets = layout.header(), layout.offsets()
    data = head + bytes(i % 251 for i in range(sum(tensor.size for tensor in tensors)))
    assert len(head) % 8 == 0
    assert len(head) - len(head.rstrip(b" ")) < 8
    assert layout.size == len(data)
    official = dict(safetensors.deserialize(data))
    assert {tensor.name: tensor.offset for tensor in read(data)} == offsets
    assert official.keys() == kinds.keys()
    for tensor in tensors:
        start = offsets[tensor.name]
        assert start % (DTYPE_BITS[tensor.dtype] // 8) == 0
        assert official[tensor.name]["data"] == data[start : start + tensor.size]


BROKEN = {
    "the file ends inside it": [b"", b"abc", shard({"a": entry()})[:20]],
    "longer than 100,000,000": [b"<!DOCTYPE html><html>"],
    "Git LFS pointer": [b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"],
    "not JSON": [
        shard(b"{oops"),
        shard(b"\xff{}"),
        shard({"\ud800": entry()}),
        shard(b"[" * 99999),
    ],
    "not a JSON object": [shard([])],
    "metadata": [shard({"__metadata__": {"a": 1}}, 0)],
    "lacks a valid": [
        shard({"a": value})
        for value in (1, {}, entry(shape=(-2,)), entry(shape=(2.0,)), entry(shape=(True, 2)))
    ],
    "unknown dtype": [shard({"a": entry("BF17")})],
    "which is not BF16": [shard({"a": entry(shape=(3,))}), shard({"a": entry(offsets=(4, 0))})],
    "overlaps another tensor, or follows a hole": [
        shard({"a": entry(), "b": entry()}),
        shard({"a": entry(offsets=(2, 6))}, 6),
    ],
    "is cut short": [shard({"a": entry()}, 3)],
    "bytes after its last tensor": [shard({"a": entry()}, 5)],
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_file_that_the_official_reader_rejects_is_refused_with_the_cause(cause):
    for data in BROKEN[cause]:
        with pytest.raises(safetensors.SafetensorError):
            safetensors.deserialize(data)
        with pytest.raises(Fp8ConvertError, match=f"the-shard.*{cause}"):
            read(data)


def test_a_name_given_twice_is_refused():
    one = json.dumps(entry())
    with pytest.raises(Fp8ConvertError, match="names a twice"):
        read(shard(f'{{"a": {one}, "a": {one}}}'.encode()))


def test_a_header_longer_than_the_first_read_is_read_whole():
    name = "n" * 300_000
    assert [tensor.name for tensor in read(shard({name: entry()}))] == [name]


@pytest.mark.parametrize("shape", [(10**12, 0, 128), (1000, 1000, 0, 1), (10_000, 2, 2)])
def test_a_stack_of_many_empty_or_tiny_fp8_matrices_is_refused_but_no_convolution(shape):
    size = prod(shape)
    with pytest.raises(Fp8ConvertError, match=r"is a stack of [\d,]+ (empty|tiny) matrices"):
        read(shard({"a": entry("F8_E4M3", shape, (0, size))}, size))
    assert read(shard({"a": entry("BF16", shape, (0, 2 * size))}, 2 * size))[0].shape == shape


@pytest.mark.parametrize(
    ("count", "inner", "hidden"), [(10**9, 0, 128), (10**4, 1, 4), (256, 8, 8)]
)
def test_so_are_such_fused_experts_but_not_a_toy_models(tmp_path, dst, count, inner, hidden):
    shapes = {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)}
    experts = {
        f"model.layers.0.mlp.experts.{name}": torch.ones(shape, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }
    src = save(tmp_path / "src", decoder() | experts, config={"model_type": "qwen3_moe"})
    if count == 256:
        assert convert(src, dst).written
        return
    assert_refused(src, dst, f"is a stack of {count:,}")
    assert any("is a stack of" in finding.text for finding in verify(src).findings)
