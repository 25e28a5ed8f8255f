"""Every back end walks the same cases, and must give the reference's bytes and the peers'."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp8convert.quant.backend import Dtype, Kernel
from fp8convert.quant.cpu import VERSIONS, CpuBackend, runnable_versions
from fp8convert.quant.probe import probe
from fp8convert.quant.recipes import BLOCK_COLS, BLOCK_ROWS, RECIPES, Block
from fp8convert.quant.reference import ReferenceBackend
from tests import golden

REFERENCE = ReferenceBackend()
BLOCK = Block(128, 128)
DEFAULT = Kernel(Dtype.BF16, BLOCK, RECIPES["ue8m0"])
KERNELS = [Kernel(dtype, BLOCK, recipe) for dtype in Dtype for recipe in RECIPES.values()]
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-software-cast")]
BACKENDS = [*VERSIONS, "cuda-on-cpu", *GPUS]

on_each_backend = pytest.mark.parametrize("name", BACKENDS)
on_the_reference_too = pytest.mark.parametrize("name", ["reference", *BACKENDS])
for_each_kernel = pytest.mark.parametrize(
    "kernel", KERNELS, ids=lambda kernel: f"{kernel.dtype.name}-{kernel.recipe.name}"
)


@pytest.fixture
def quantize(name, monkeypatch):
    """The back end's `quantize`, with its outputs poisoned first and fenced on both sides."""
    if name in VERSIONS and name not in runnable_versions():
        assert name != "portable", "the C++ kernel was not built"
        pytest.skip(f"this processor has no {name}")
    if name == "cuda-on-cpu":
        from tests.quant.emulator import emulate

        emulate(monkeypatch)

    @cache
    def backend_for(kernel):
        if not name.startswith("cuda"):
            return REFERENCE if name == "reference" else CpuBackend(name)
        from fp8convert.quant.cuda import CudaBackend
        from fp8convert.quant.gpu import Gpu

        gpu = Gpu(software_cast=name == "cuda-software-cast")
        return stack.enter_context(closing(CudaBackend(gpu, [kernel], REFERENCE)))

    def run(kernel, weights):
        grid = kernel.block.grid(*weights.shape)
        codes, scales = (REFERENCE.allocate(128 + n) for n in (weights.size, 4 * np.prod(grid)))
        codes[:] = scales[:] = 0xFF
        inner = codes[64:-64].reshape(weights.shape), scales[64:-64].view(np.float32).reshape(grid)
        backend_for(kernel).quantize_into(kernel, weights, *inner)
        assert all((out[:64] & out[-64:] == 0xFF).all() for out in (codes, scales))
        return inner

    with ExitStack() as stack:
        yield run


def assert_same(got, wanted):
    for what, ours, right in zip(("code", "scale"), got, wanted, strict=True):
        if not np.array_equal(ours, right):
            at = tuple(np.argwhere(ours != right)[0])
            pytest.fail(f"the first wrong {what} is at {at}: {ours[at]}, not {right[at]}")


@lru_cache(maxsize=1)
def every_value_at_every_scale(kernel):
    """Each row of blocks has one peak, and every 16-bit value up to it in both signs.

    The peaks cover every exponent, with the mantissas around 448's (1.75) and at both ends.
    fp32 gets each bf16 value and its two neighbours, which lie just off the ties.
    """
    half = Dtype.F16 if kernel.dtype is Dtype.F16 else Dtype.BF16
    binade = half.infinity & -half.infinity
    mantissas = [0, binade * 3 // 4, binade * 3 // 4 + 1, binade - 1]
    peaks = np.add.outer(np.arange(0, half.infinity, binade), mantissas).reshape(-1, 1, 1)
    magnitudes = np.arange(4 * 8191).reshape(4, 8191)
    magnitudes = np.minimum(np.pad(magnitudes, ((0, 0), (0, 1)), constant_values=1 << 15), peaks)
    magnitudes = magnitudes.astype(kernel.dtype.bits)
    if kernel.dtype is Dtype.F32:
        nudges = np.random.default_rng(0).integers(0, 3, magnitudes.shape, np.uint32)
        magnitudes = np.maximum((magnitudes << 16) + nudges, 1) - 1
    blocks = np.stack([magnitudes, magnitudes | kernel.dtype.sign], axis=-1)
    weights = blocks.reshape(-1, 4, 128, 128).swapaxes(1, 2).reshape(-1, 512)
    return weights, REFERENCE.quantize(kernel, weights)


@on_each_backend
@for_each_kernel
def test_every_value_at_every_scale_equals_the_reference(name, quantize, kernel):
    weights, (codes, scales) = every_value_at_every_scale(kernel)
    if name == "cuda-on-cpu":  # a thread for each CUDA thread is slow: take a spread of the peaks
        rows = np.linspace(0, len(scales) - 1, 24).astype(int)
        weights, codes = (a.reshape(-1, 128, 512)[rows].reshape(-1, 512) for a in (weights, codes))
        scales = scales[rows]
    assert_same(quantize(kernel, weights), (codes, scales))


@on_each_backend
@pytest.mark.parametrize("dtype", [Dtype.BF16, Dtype.F16], ids=["BF16", "F16"])
def test_every_mantissa_divided_by_every_scale_equals_the_reference(quantize, dtype):
    binade = dtype.infinity & -dtype.infinity
    peaks = dtype.infinity // 4 * 3 // binade * binade + np.arange(binade)
    weights = np.maximum(peaks[:, None] - np.arange(128 * 128), 0).astype(dtype.bits)
    weights, kernel = weights.reshape(-1, 128), Kernel(dtype, BLOCK, RECIPES["float"])
    assert_same(quantize(kernel, weights), REFERENCE.quantize(kernel, weights))


@on_each_backend
@for_each_kernel
@settings(max_examples=15)
@given(rows=st.integers(1, 300), cols=st.integers(1, 300) | st.sampled_from([576, 1024, 2051]))
def test_ragged_shapes_equal_the_reference(quantize, kernel, rows, cols):
    weights = probe(kernel.dtype, rows, cols)
    assert_same(quantize(kernel, weights), REFERENCE.quantize(kernel, weights))


@on_each_backend
def test_each_block_size_equals_the_reference(name, quantize):
    blocks = [Block(rows, cols) for rows in BLOCK_ROWS for cols in BLOCK_COLS]
    if name == "cuda-on-cpu":  # each is a compilation: take the usual ones and the corners
        blocks = [Block(*b) for b in ((64, 64), (32, 32), (1, 16), (1, 128), (256, 16), (256, 256))]
    for block in blocks:
        kernel = replace(DEFAULT, block=block)
        for cols in 5 * block.cols, 3 * block.cols + 8, 1100 if name in VERSIONS else 3:
            weights = probe(kernel.dtype, 2 * block.rows + 1, cols)
            assert_same(quantize(kernel, weights), REFERENCE.quantize(kernel, weights))


@on_the_reference_too
@for_each_kernel
def test_only_blocks_with_nan_or_infinity_get_a_nan_scale(quantize, kernel):
    dtype = kernel.dtype
    weights = probe(dtype, 130, 385)
    weights[0, 0], weights[127, 255] = dtype.infinity, dtype.sign + dtype.infinity
    weights[129, 384], weights[128, 130] = dtype.infinity + 1, 2 * dtype.sign - 1
    _, scales = quantize(kernel, weights)
    assert np.isnan(scales).tolist() == [[True, True, False, False], [False, True, False, True]]


@on_the_reference_too
@pytest.mark.parametrize(
    ("peer", "recipe"),
    [
        ("deepgemm-block-ue8m0", RECIPES["ue8m0"]),
        ("lmdeploy", replace(RECIPES["float"], floor=1e-6)),
    ],
)
@pytest.mark.parametrize("case", ["probe", "edge"])
def test_the_bytes_are_the_peers(quantize, peer, recipe, case):
    result = quantize(replace(DEFAULT, recipe=recipe), getattr(golden, case)())
    assert [golden.digest(array) for array in result] == golden.digests_of(peer)[case]


@pytest.mark.parametrize("name", VERSIONS)
def test_scales_too_small_for_the_integer_cast_equal_the_reference(quantize):
    kernel = replace(DEFAULT, recipe=replace(DEFAULT.recipe, floor=2.0**-116))
    weights = probe(kernel.dtype, 128, 128 * 255)
    assert_same(quantize(kernel, weights), REFERENCE.quantize(kernel, weights))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_block_of_zeros_gets_the_least_scale_of_its_recipe(recipe):
    codes, scales = REFERENCE.quantize(replace(DEFAULT, recipe=recipe), np.zeros((2, 2), np.uint16))
    assert not codes.any()
    assert scales[0, 0] == recipe.least_scale > 0
