"""The kernels of calibrated rounding against the reference step, and that against the textbook."""

import ctypes
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

from fp8convert import Fp8ConvertError
from fp8convert.quant import feedback, launch
from fp8convert.quant.cpu import runnable_versions
from fp8convert.quant.feedback import PANEL, Panel, first_mismatch, has_kernel, kernel_step, probe
from fp8convert.quant.schemes import BLOCK_FP8, E4M3, MXFP4, NVFP4
from fp8convert.rounding.method import factor, round_columns, round_panel
from tests.quant.emulated_torch import emulate_torch

LARGEST = torch.finfo(torch.float32).max
KERNELS = [*runnable_versions(), "cuda-on-cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
each_scheme = pytest.mark.parametrize("scheme", [BLOCK_FP8, NVFP4, MXFP4], ids=lambda s: s.name)
pytestmark = pytest.mark.skipif(not runnable_versions(), reason="needs the C++ library")


def copy_of(panel, device="cpu"):
    return Panel(*(x.to(device, copy=True) if torch.is_tensor(x) else x for x in panel))


@pytest.fixture
def emulator(monkeypatch):
    from tests.quant.emulator import emulate

    emulate_torch(monkeypatch, driver := emulate(monkeypatch))
    monkeypatch.setattr(launch, "_gpu", cache(launch._gpu.__wrapped__))
    return driver


@pytest.fixture(params=KERNELS)
def rounded(request):
    """Gives a panel's result from one of the kernels."""
    step = partial(feedback.on_cpu, version=request.param)
    if request.param == "cuda":
        step = kernel_step
    if request.param == "cuda-on-cpu":
        request.getfixturevalue("emulator")
        step = feedback.on_gpu

    def run(panel):
        step(panel := copy_of(panel, "cuda" if request.param == "cuda" else "cpu"))
        return panel

    return run


def with_result(panel):
    round_panel(right := copy_of(panel))
    return panel, right


def assert_same(found, right):
    if mismatch := first_mismatch(found, right):
        pytest.fail(f"{mismatch}, in a panel of {tuple(right.values.shape)}")


@cache
def ragged_cases(scheme):
    """Around the edges of a vector, a strip, a thread block and a tile."""
    widths = (128, 96, 32, 64, 32) if scheme.element.packed else (128, 127, 1, 17, 16)
    shapes = zip(widths, (259, 1, 63, 64, 65), strict=True)
    return [with_result(probe(scheme, *shape)) for shape in shapes]


@cache
def extreme_cases(scheme):
    """Rows of every size and of zeros, under scales that fit them and scales that do not."""
    panel, random = probe(scheme, 32, 300), torch.Generator().manual_seed(0)
    sizes = 2 ** torch.arange(-170, 130, dtype=torch.float64)
    panel.values.copy_((torch.randn(32, 300, generator=random) * sizes).clamp(-LARGEST, LARGEST))
    panel.values[::5] *= 0  # of both signs
    panel.feedback.mul_(10)
    if scheme.has_global_scale:
        return [with_result(panel._replace(global_scale=g)) for g in (2.0**-140, 1 / 3, 2.0**117)]
    if scheme.element.packed:
        return [with_result(panel)]
    fitting = (sizes / 256).clamp(2.0**-127, 2.0**120).float()
    scales = [fitting, *(torch.tensor(scale) for scale in (2.0**-149, 2.0**-127, 2.0**120))]
    return [with_result(panel._replace(scales=s.expand(32, 300).contiguous())) for s in scales]


@cache
def tied_case(scheme):
    """Each value of the format, each midpoint and the floats beside it, with no error fed on."""
    values = np.unique(scheme.element.values[~np.isnan(scheme.element.values)])
    middles = (values[1:] + values[:-1]) / 2
    points = np.r_[values, middles, np.nextafter(middles, -LARGEST), np.nextafter(middles, LARGEST)]
    panel = probe(scheme, 32, len(points))._replace(global_scale=1.0)
    panel.feedback.zero_()
    panel.values[:] = scheme.element.maximum  # so that FP4 chooses the scale 1
    panel.values[::16] = torch.from_numpy(points)
    panel.scales.fill_(1)
    return with_result(panel)


@each_scheme
def test_a_kernel_gives_the_references_bits_in_any_shape(rounded, scheme):
    for panel, right in ragged_cases(scheme):
        assert_same(rounded(panel), right)


@each_scheme
def test_tiny_huge_and_zero_weights_give_the_references_bits_and_no_nan(rounded, scheme):
    for panel, right in extreme_cases(scheme):
        assert_same(rounded(panel), right)
        assert right.values.isfinite().all()
        assert not scheme.element.has_nan(right.codes.numpy())


@each_scheme
def test_ties_go_where_the_reference_sends_them(rounded, scheme):
    panel, right = tied_case(scheme)
    assert_same(rounded(panel), right)


@each_scheme
def test_threads_do_not_change_the_bits(monkeypatch, scheme):
    monkeypatch.setattr(feedback, "_ROWS_FOR_A_THREAD", 50)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    panel, right = ragged_cases(scheme)[0]
    kernel_step(found := copy_of(panel))
    assert_same(found, right)


def test_a_gpu_is_checked_once_and_then_only_launched_on(emulator):
    emulator._cuStreamSynchronize = None
    for _ in range(3):
        feedback.on_gpu(probe(NVFP4, 16, 1))
    assert emulator.launches.total() == 1 + 3


def test_a_gpu_with_a_wrong_bit_is_refused_each_time(emulator):
    launch_kernel = emulator.cuLaunchKernel

    def faulty(*arguments):
        status, ((job,), _) = launch_kernel(*arguments), arguments[-2]
        ctypes.c_uint8.from_address(job.addresses[-1] + 3 * job.rows + 7).value ^= 1
        return status

    emulator.cuLaunchKernel = faulty
    for _ in range(2):
        with pytest.raises(Fp8ConvertError, match=r"failed its self-check: codes\[3, 7\] is 0x"):
            feedback.on_gpu(probe(BLOCK_FP8, 16, 1))


@pytest.mark.gpu
def test_the_step_is_queued_on_torchs_stream_without_waiting():
    panel, right = ragged_cases(NVFP4)[0]
    kernel_step(copy_of(panel, "cuda"))  # the self-check waits, and a capture would refuse that
    found, graph = copy_of(panel, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel_step(found)
    assert_same(found, panel)
    graph.replay()
    assert_same(found, right)


def test_there_is_no_kernel_for_another_element_or_device_or_without_the_library(monkeypatch):
    cpu, e5m2 = torch.device("cpu"), replace(E4M3, name="e5m2", dtype="F8_E5M2")
    assert has_kernel(BLOCK_FP8, cpu)
    assert has_kernel(NVFP4, torch.device("cuda"))
    assert not has_kernel(replace(BLOCK_FP8, element=e5m2), cpu)
    assert not has_kernel(BLOCK_FP8, torch.device("meta"))
    monkeypatch.setattr("fp8convert.quant.cpu.library", lambda: None)
    assert not has_kernel(BLOCK_FP8, cpu)


def textbook_gptq(weight, hessian, scale):
    """Algorithm 1 of Frantar et al. in float64, without its batches. `weight` is [out, in]."""
    upper = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True)
    codes = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
    for j in range(len(hessian)):
        codes[:, j] = (weight[:, j] / scale).clamp(-448, 448)
        error = (weight[:, j] - codes[:, j].double() * scale) / upper[j, j]
        weight[:, j:] -= torch.outer(error, upper[j, j:])
    return codes.view(torch.uint8)


def test_the_reference_gives_the_codes_of_textbook_gptq():
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    width, rows, scale = 2 * PANEL + 40, 64, 2.0**-6
    inputs = (randn(500, 20) @ randn(20, width) + randn(500, width)) * randn(width).exp()
    weight, scales = randn(width, rows), torch.full((width, rows), scale)
    found = factor([inputs], [torch.ones(500, 1)], 1, None)
    codes, _ = round_columns(weight[found.order], found, BLOCK_FP8, scales, round_panel)

    order = found.order.flip(0)  # the textbook goes from the first column to the last
    hessian = (inputs.double().T @ inputs.double())[order][:, order] + found.ridge.flip(0).diag()
    right = textbook_gptq(weight[order].T.double(), hessian, scale).T
    nearest = (weight[order] / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    # float32 may send a near tie the other way, and the rest of that row then differs.
    assert (codes[order] == right).all(0).float().mean() > 0.9
    assert (nearest != right).any(0).all()
