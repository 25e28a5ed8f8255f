import pytest

from fp8convert import Fp8ConvertError
from fp8convert.engines import gpus
from fp8convert.engines.gpus import GPUS, GpuType, gpu_named, local_gpus
from tests.quant.emulator import OK, emulate, real


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((name, name) for name in GPUS),
        ("h100", "H100"),
        ("4090", "RTX 4090"),
        ("rtx-4090", "RTX 4090"),
        ("mi300", "MI300X"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA GeForce RTX 5090", "RTX 5090"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000"),
        ("AMD Instinct MI355X", "MI355X"),
    ],
)
def test_a_gpu_is_found_as_people_and_drivers_write_it(text, name):
    assert gpu_named(text) is GPUS[name]


@pytest.mark.parametrize(
    "text",
    ["RTX 4090 Laptop GPU", "A1000", "L40", "A10", "RTX 6000", "H20-3e", "MI300A", "GB200", ""],
)
def test_a_similar_name_is_refused_with_the_known_ones(text):
    with pytest.raises(Fp8ConvertError, match=r"not a known GPU.*A100-40GB.*MI355X"):
        gpu_named(text)


def test_a_gpu_of_two_sizes_needs_its_size():
    with pytest.raises(Fp8ConvertError, match="Choose A100-40GB or A100-80GB"):
        gpu_named("a100")


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(gpus, "shows_gpu", lambda: True)
    driver = emulate(monkeypatch)
    driver.cuDeviceTotalMem = lambda device: (OK, 7 << 30)
    return driver


def test_the_driver_describes_a_gpu_that_the_list_lacks(driver):
    driver.count = 3
    assert local_gpus() == (GpuType("Emulator", "Ampere", 80, 7 << 30, memory_is_read=True), 3)
    assert not any(card.holders for card in driver.cards.values())


def test_only_gpus_like_the_first_are_counted(driver):
    driver.count = 3
    driver.cuDeviceGetName = lambda length, device: (OK, b"Other" if device == 1 else b"First")
    assert local_gpus()[1] == 2


def test_a_driver_that_sees_no_gpu_gives_none(driver):
    driver.cuInit = lambda flags: (real.CUresult.CUDA_ERROR_NO_DEVICE,)
    assert local_gpus() is None
