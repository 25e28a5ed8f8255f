import ctypes
import gc
import traceback

import numpy as np
import pytest

import fp8convert
from fp8convert.quant import devices
from fp8convert.quant.backend import Kernel
from fp8convert.quant.dtypes import Dtype
from fp8convert.quant.recipes import RECIPES
from fp8convert.quant.schemes import BLOCK_128
from tests.checkpoints import UP, assert_refused, contents, gaussian, save
from tests.quant.emulator import OK, emulate
from tests.quant.test_schemes import E5M2


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(devices, "shows_gpu", lambda: True)
    return emulate(monkeypatch)


@pytest.fixture
def src(tmp_path):
    return save(tmp_path / "src", {UP: gaussian(1024, 1024), "model.norm.weight": gaussian(9)})


@pytest.fixture
def any_source_is_large(monkeypatch):
    monkeypatch.setattr(devices, "GPU_WORTHWHILE_BYTES", 0)


def spoil_one_code(codes_address):
    ctypes.c_uint8.from_address(codes_address + 5).value ^= 1
    return OK


def test_cuda_refuses_an_element_without_a_kernel_and_auto_passes_it_over(driver):
    kernel = Kernel(Dtype.BF16, BLOCK_128, RECIPES["ue8m0"].arithmetic, element=E5M2)
    with pytest.raises(fp8convert.Fp8ConvertError, match="no CUDA kernel for e5m2"):
        devices.open_backends(devices.Device("cuda"), [kernel], 0)
    (backend,), reason = devices.open_backends(devices.Device("auto"), [kernel], 10**12)
    assert (backend.name, "no CUDA kernel for e5m2" in reason) == ("cpu", True)


def test_cuda_writes_the_cpus_folder_and_frees_what_it_took(driver, src, tmp_path):
    result = fp8convert.convert(src, tmp_path / "cuda", device="cuda", threads=2, max_memory="2MB")
    fp8convert.convert(src, tmp_path / "cpu", device="cpu")
    assert (result.device, result.device_detail) == ("cuda", "Emulator, sm_80")
    assert contents(tmp_path / "cuda") == contents(tmp_path / "cpu")
    assert not driver.memory
    assert not driver.streams


def is_allocated(driver, view):
    return any(0 <= view.ctypes.data - at < block.size for at, block in driver.memory.items())


@pytest.mark.parametrize("view_of", [lambda array: array[8:].view("u2"), memoryview])
def test_pinned_memory_lives_as_long_as_its_views(driver, view_of):
    (backend,) = devices.open_cuda([])
    view = view_of(backend.allocate(64))
    backend.close()
    assert is_allocated(driver, np.asarray(view))
    del view
    assert not driver.memory
    assert not driver.cards[0].holders


@pytest.mark.parametrize("cause", ["NaN", "CUDA_ERROR_ECC_UNCORRECTABLE"])
def test_a_traceback_can_show_its_locals_after_a_failed_run(driver, tmp_path, dst, cause):
    weight = gaussian(128, 128)
    if cause == "NaN":
        weight[3, 5] = np.nan
    else:
        statuses = iter([OK] * 2)  # the self-check's
        driver.after_launch = lambda _: next(statuses, getattr(driver.CUresult, cause))

    def fail_and_show():
        with pytest.raises(fp8convert.Fp8ConvertError, match=cause) as failure:
            fp8convert.convert(save(tmp_path / "bad", {UP: weight}), dst, device="cuda")
        scopes = [frame.f_locals for frame, _ in traceback.walk_tb(failure.tb)]
        buffers = [scope["work"]._buffer for scope in scopes if "work" in scope]
        assert {is_allocated(driver, buffer) for buffer in buffers} == {True}
        traceback.TracebackException.from_exception(failure.value, capture_locals=True)

    fail_and_show()
    gc.collect()
    assert not driver.memory
    assert not driver.cards[0].holders


def test_auto_leaves_a_small_source_to_the_cpu(driver, src, dst):
    result = fp8convert.convert(src, dst)
    assert result.device == "cpu"
    assert "Below 10.0 GB" in result.device_reason


@pytest.mark.parametrize("worthwhile", [0, 10**10])
def test_auto_says_nothing_of_a_gpu_where_there_is_none(monkeypatch, src, dst, capsys, worthwhile):
    def absent(*_):
        raise fp8convert.Fp8ConvertError("No NVIDIA driver is installed.")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(devices, "open_cuda", absent)
    monkeypatch.setattr(devices, "GPU_WORTHWHILE_BYTES", worthwhile)
    said = fp8convert.convert(src, dst, progress=True).device_reason + capsys.readouterr().err
    assert "GPU" not in said
    assert "NVIDIA" not in said


def test_auto_gives_a_large_source_to_the_gpu(driver, any_source_is_large, src, dst):
    assert fp8convert.convert(src, dst).device == "cuda"


def test_a_gpu_that_gets_one_code_wrong_is_refused(driver, src, dst):
    driver.after_launch = spoil_one_code
    assert_refused(src, dst, "failed its self-check: code [0, 5]", device="cuda")
    assert not driver.memory


def test_auto_says_why_it_passes_over_a_faulty_gpu(driver, any_source_is_large, src, dst):
    driver.after_launch = spoil_one_code
    result = fp8convert.convert(src, dst)
    assert result.device == "cpu"
    assert "failed its self-check" in result.device_reason


def test_doctor_fails_a_faulty_gpu(driver):
    driver.after_launch = spoil_one_code
    result = fp8convert.doctor()
    assert not result.ok
    assert [check.device for check in result.backends if check.status == "failed"] == ["cuda"]
    assert result.versions["nvrtc"].startswith(("12.", "13."))


def test_doctor_fails_a_gpu_on_which_a_kernel_faults(driver):
    driver.after_launch = lambda _: driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    result = fp8convert.doctor()
    assert not result.ok
    assert "ILLEGAL_ADDRESS" in result.backends[-1].detail


def test_a_gpu_fault_in_the_middle_of_a_run_leaves_nothing(driver, src, dst):
    statuses = iter([OK] * 3)  # the self-check launches twice
    driver.after_launch = lambda _: next(statuses, driver.CUresult.CUDA_ERROR_ECC_UNCORRECTABLE)
    assert_refused(src, dst, "CUDA_ERROR_ECC_UNCORRECTABLE", device="cuda", max_memory="1MB")


def test_a_gpu_that_is_too_old_or_not_there_is_refused(driver, src, dst):
    assert_refused(src, dst, "There is no cuda:1", device="cuda:1")
    driver.major = 7
    assert_refused(src, dst, "is sm_70; the kernel needs sm_80", device="cuda")


@pytest.mark.parametrize(
    ("nvrtc", "cuda", "advice"),
    [
        ((13, 0), 12080, "CUDA 12.8. Upgrade the NVIDIA driver, or install fp8convert's `cuda12`"),
        ((12, 6), 11080, "CUDA 11.8. Upgrade the NVIDIA driver."),
    ],
)
def test_a_driver_that_is_older_than_nvrtc_is_refused(
    driver, any_source_is_large, src, dst, monkeypatch, nvrtc, cuda, advice
):
    monkeypatch.setattr("fp8convert.quant.nvrtc.version", lambda: nvrtc)
    driver.cuda_version = cuda
    assert_refused(src, dst, advice, device="cuda")
    result = fp8convert.convert(src, dst)
    assert result.device == "cpu"
    assert advice in result.device_reason


@pytest.mark.parametrize(("nvrtc", "cuda"), [((12, 9), 12020), ((12, 6), 13000), ((13, 5), 13000)])
def test_a_driver_of_nvrtcs_major_version_or_a_later_one_is_used(
    driver, src, dst, monkeypatch, nvrtc, cuda
):
    monkeypatch.setattr("fp8convert.quant.nvrtc.version", lambda: nvrtc)
    driver.cuda_version = cuda
    assert fp8convert.convert(src, dst, device="cuda").device == "cuda"


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("cuda.driver.cuInit", "No NVIDIA driver"),
        ("cuda.driver.cuDeviceGetName", "driver lacks cuDeviceGetName"),
        ("nvrtc.nvrtc.nvrtcVersion", "compiler, is missing"),
    ],
)
def test_auto_says_which_library_the_bindings_cannot_load(
    driver, any_source_is_large, src, dst, monkeypatch, function, reason
):
    def not_found(*_):
        raise RuntimeError("not found")

    monkeypatch.setattr(f"fp8convert.quant.{function}", not_found)
    result = fp8convert.convert(src, dst)
    assert result.device == "cpu"
    assert reason in result.device_reason


def test_several_gpus_share_the_work_and_write_the_cpus_folder(driver, tmp_path):
    driver.count = 3
    src = save(tmp_path / "large", {UP: gaussian(4096, 512)})
    result = fp8convert.convert(
        src, tmp_path / "gpus", device="cuda:0,2", threads=2, max_memory="2MB"
    )
    fp8convert.convert(src, tmp_path / "cpu", device="cpu")
    assert contents(tmp_path / "gpus") == contents(tmp_path / "cpu")
    assert result.device_detail.count("Emulator") == 2
    assert {gpu for gpu, count in driver.launches.items() if count > 2} == {0, 2}  # 2 check it
    assert not driver.memory


def test_each_rank_takes_the_gpu_of_its_place_on_its_machine(driver, src, dst, monkeypatch):
    driver.count = 2
    for name, value in ("RANK", "0"), ("WORLD_SIZE", "1"), ("LOCAL_RANK", "3"):
        monkeypatch.setenv(name, value)
    fp8convert.convert(src, dst, device="cuda", rank="auto")
    assert driver.launches.keys() == {1}


def test_a_gpu_that_is_short_of_memory_says_what_to_lower(driver, src, dst):
    driver.free = 2_000_000
    assert_refused(src, dst, "out of memory. Lower --max-memory", device="cuda")
    assert fp8convert.convert(src, dst, device="cuda", max_memory="1MB").written


@pytest.mark.parametrize("scheme", ["tensor", "mx"])
def test_cuda_converts_and_dequantizes_each_scheme_as_the_cpu_does(driver, tmp_path, scheme):
    src = save(tmp_path / "small", {UP: gaussian(64, 1024)})
    for device in "cuda", "cpu":
        fp8convert.convert(src, tmp_path / device / "fp8", scheme=scheme, device=device)
        fp8convert.dequantize(tmp_path / device / "fp8", tmp_path / device / "bf16", device=device)
    assert contents(tmp_path / "cuda") == contents(tmp_path / "cpu")
