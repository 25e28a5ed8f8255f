from dataclasses import replace

import pytest

from fp8convert import Fp8ConvertError
from tests.quant.test_backends import DEFAULT, KERNELS, SPREAD

nvrtc = pytest.importorskip("fp8convert.quant.nvrtc", exc_type=ModuleNotFoundError)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(("arch", "inputs"), [(80, 1), (89, 384), (90, 1), (100, 384)])
def test_the_kernels_compile(arch, inputs):
    inverse = [replace(kernel, inverse=True) for kernel in (*KERNELS[::2], *SPREAD[1:4])]
    for kernel in *KERNELS, *inverse, *SPREAD[arch % 3 :: 3]:
        code = nvrtc.cubin(nvrtc.Variant(kernel, arch, arch >= 89, inputs))
        assert code.startswith(b"\x7fELF")
        assert b".text.kernel" in code


def test_a_compiler_error_is_our_error():
    with pytest.raises(Fp8ConvertError, match="NVRTC cannot compile"):
        nvrtc.cubin(nvrtc.Variant(DEFAULT, 80, hardware_cast=True))


def test_the_cache_spares_a_second_compilation_unless_it_is_damaged(cache, monkeypatch):
    variant = nvrtc.Variant(DEFAULT, 90, hardware_cast=True)
    code = nvrtc.cubin(variant)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: b"compiled again")
    assert nvrtc.cubin(variant) == code
    assert nvrtc.cubin(nvrtc.Variant(DEFAULT, 90, hardware_cast=False)) == b"compiled again"
    for path in cache.rglob("*.kernel"):
        path.write_bytes(path.read_bytes()[:-1])
    assert nvrtc.cubin(variant) == b"compiled again"


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file in the folder's place")
    assert nvrtc.cubin(nvrtc.Variant(DEFAULT, 90, hardware_cast=True)).startswith(b"\x7fELF")
