import numpy as np
import pytest
import torch

from fp8convert.quant import merge as binding
from fp8convert.quant.cpu import library, runnable_versions
from fp8convert.quant.dtypes import Dtype
from fp8convert.quant.merge import Factors, merge, round_into
from fp8convert.quant.reference import TORCH_DTYPES
from fp8convert.quant.reference_lora import merge as specified
from tests.checkpoints import gaussian, raw


@pytest.fixture(params=[*runnable_versions(), None])
def version(request, monkeypatch):
    kernel = request.param and getattr(library(), f"fp8_merge_{request.param}")
    monkeypatch.setattr(binding, "_kernel", lambda: kernel)


@pytest.mark.parametrize("dtype", Dtype)
@pytest.mark.parametrize("from_fp32", [False, True])
@pytest.mark.parametrize("rounds", [False, True])
def test_every_tile_has_the_bytes_of_the_reference(version, dtype, from_fp32, rounds):
    for rows, cols, rank in (1, 1, 1), (4, 64, 16), (7, 203, 5), (33, 129, 70):
        weight = gaussian(rows, cols, dtype=torch.float32 if from_fp32 else TORCH_DTYPES[dtype])
        weight[0] *= 1e-4  # subnormal in fp16
        a, b = (gaussian(*s, dtype=torch.float32, seed=1) for s in ((rank, cols), (rows, rank)))
        wanted = specified(weight, a, b, 1.7, rounds, TORCH_DTYPES[dtype])
        factors = Factors.of(b.numpy(), a.numpy(), 1.7, rounds)
        for row, col in (0, 0), (rows // 2, cols // 3):
            tile = weight[row:, col:]
            bits = raw(tile).view(f"u{tile.itemsize}").reshape(tile.shape).copy()
            merged = np.empty(tile.shape, dtype.bits) if from_fp32 else bits
            merge(bits, merged, dtype, factors, (row, col))
            assert merged.tobytes() == raw(wanted[row:, col:]).tobytes()


@pytest.mark.parametrize("dtype", [Dtype.BF16, Dtype.F16])
def test_no_update_changes_no_number(version, dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = bits[bits & 0x7FFF <= dtype.infinity][None]
    merged = np.empty_like(bits)
    round_into(dtype.widen(bits), merged, dtype)
    assert np.array_equal(merged, bits)


@pytest.mark.parametrize("dtype", [Dtype.BF16, Dtype.F16])
def test_every_weight_rounds_as_in_the_reference_at_ties_and_at_the_top(version, dtype):
    bits = np.tile(np.arange(1 << 16, dtype=np.uint16), (5, 1))
    weight = torch.from_numpy(bits.copy()).view(TORCH_DTYPES[dtype])
    # Of each weight's binade: half a step, just more and just less, and an update that overflows.
    half = 2.0 ** (-8 if dtype is Dtype.BF16 else -11)
    b = torch.tensor([[half], [-half], [half * 1.001], [half * 0.999], [1]])
    a = (weight[:1].float().view(torch.int32) & 0x7F800000).view(torch.float32)
    wanted = specified(weight, a, b, 1.0)
    merge(bits, bits, dtype, Factors.of(b.numpy(), a.numpy(), 1.0, False))
    nan = wanted.isnan().numpy()
    assert np.isnan(dtype.widen(bits)[nan]).all()
    assert np.array_equal(bits[~nan], wanted.view(torch.uint16).numpy()[~nan])
