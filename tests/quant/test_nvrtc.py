import pickle
import subprocess
import sys
from dataclasses import replace
from itertools import cycle

import pytest

from fp8convert import Fp8ConvertError
from fp8convert.quant.backend import Kernel, kernels_folder
from fp8convert.quant.dtypes import Dtype, ScaleDtype
from fp8convert.quant.feedback import PANEL, PanelKind
from fp8convert.quant.recipes import FP4_RECIPES
from fp8convert.quant.schemes import CHANNEL, E2M1, NVFP4
from tests.quant.cases import DEFAULT, KERNELS, SPREAD, fp4_kernel
from tests.quant.groups import environment_with

nvrtc = pytest.importorskip("fp8convert.quant.nvrtc", exc_type=ModuleNotFoundError)

FP4 = [fp4_kernel(name, Dtype(at % 3)) for at, name in enumerate(FP4_RECIPES)]
FP4 += [Kernel.to_dequantize(dtype, NVFP4.block, ScaleDtype.FP32, E2M1) for dtype in Dtype]
# The bindings take an NVRTC that the process has loaded before any other.
COMPILE = """
import ctypes, pickle, sys
ctypes.CDLL(sys.argv[1])
from fp8convert.quant import nvrtc
codes = [nvrtc.cubin(variant) for variant in pickle.load(sys.stdin.buffer)]
pickle.dump((nvrtc.version(), codes), sys.stdout.buffer)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(("arch", "inputs"), [(80, 1), (89, 384), (90, 1), (100, 384)])
def test_the_kernels_compile(arch, inputs):
    inverse = [replace(kernel, inverse=True) for kernel in (*KERNELS[::2], *SPREAD[1:4])]
    for kernel in *KERNELS, *inverse, *SPREAD[arch % 3 :: 3], *FP4[arch % 3 :: 3]:
        code = nvrtc.cubin(nvrtc.KernelVariant(kernel, arch, arch >= 89, inputs))
        assert code.startswith(b"\x7fELF")
        assert b".text.kernel" in code


@pytest.mark.parametrize(
    ("group", "version"), [("nvrtc-oldest", (12, 6)), ("nvrtc-of-torch", (13, 0))]
)
def test_the_kernels_compile_with_the_older_nvrtcs_that_users_have(group, version):
    folder, environment = environment_with(group)
    library = next(folder.rglob(f"libnvrtc.so.{version[0]}"))
    # Each source with each dtype, and a third of the recipes, with cards and launches in turn.
    rows = [replace(kernel, block=CHANNEL) for kernel in KERNELS[1::2]]
    inverse = [replace(kernel, inverse=True) for kernel in KERNELS[::2]]
    targets = cycle([(80, False, 1), (89, True, 384), (90, True, 1), (80, False, 384)])
    kernels = (
        *KERNELS[1::2],
        *rows,
        *inverse,
        *SPREAD[version[0] % 3 :: 3],
        *FP4[version[0] % 2 :: 2],
    )
    variants = [nvrtc.KernelVariant(kernel, *next(targets)) for kernel in kernels]
    variants += [nvrtc.PanelVariant(int(format), next(targets)[0]) for format in PanelKind]
    assert {one.source for one in variants} == {p.name for p in kernels_folder().glob("*.cu")}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE, library],
        input=pickle.dumps(variants),
        env=environment | {"LD_LIBRARY_PATH": str(library.parent)},  # for 13.0's builtins
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    loaded, codes = pickle.loads(done.stdout)
    assert loaded == version
    assert [b".text.kernel" in code for code in codes] == [True] * len(variants)


@pytest.mark.parametrize("arch", [80, 89, 90])
def test_the_default_kernel_fits_in_64_registers_without_spills(arch):
    """With more, a multiprocessor holds fewer than 1024 threads."""
    from benchmarks.cuda_code import registers_and_spills

    registers, spilled = registers_and_spills(
        nvrtc.cubin(nvrtc.KernelVariant(DEFAULT, arch, arch >= 89))
    )
    assert 32 < registers <= 64  # the weights alone take 32
    assert not spilled


@pytest.mark.parametrize("arch", [80, 89, 90, 100])
def test_calibrated_rounding_holds_all_but_a_rows_errors_in_registers(arch):
    from benchmarks.cuda_code import registers_and_spills

    for format in PanelKind:
        _, stack = registers_and_spills(nvrtc.cubin(nvrtc.PanelVariant(format, arch)))
        assert stack == 4 * PANEL, format


@pytest.mark.parametrize("inverse", [False, True])
def test_a_matrix_that_32_bits_cannot_index_is_refused(inverse):
    variant = nvrtc.KernelVariant(replace(DEFAULT, block=NVFP4.block, inverse=inverse), 90, True)
    assert variant.grid(1 << 18, 1 << 17) < 1 << 31
    with pytest.raises(Fp8ConvertError, match="too large for one launch"):
        variant.grid(1 << 20, 1 << 17)


def test_the_macros_are_the_same_where_enums_format_as_in_python_3_10(monkeypatch):
    variant = nvrtc.KernelVariant(DEFAULT, 90, hardware_cast=True)
    macros = variant.macros
    monkeypatch.setattr(ScaleDtype, "__format__", lambda self, spec: format(str(self), spec))
    assert variant.macros == macros
    assert f"-DRECIPE=0,0,0,{(1e-4).hex()}f,0,0,4,0" in macros


def test_a_compiler_error_is_our_error():
    with pytest.raises(Fp8ConvertError, match="NVRTC cannot compile"):
        nvrtc.cubin(nvrtc.KernelVariant(DEFAULT, 80, hardware_cast=True))


def test_the_cache_spares_a_second_compilation_unless_it_is_damaged(cache, monkeypatch):
    variant = nvrtc.KernelVariant(DEFAULT, 90, hardware_cast=True)
    code = nvrtc.cubin(variant)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: b"compiled again")
    assert nvrtc.cubin(variant) == code
    assert nvrtc.cubin(nvrtc.KernelVariant(DEFAULT, 90, hardware_cast=False)) == b"compiled again"
    for path in cache.rglob("*.kernel"):
        path.write_bytes(path.read_bytes()[:-1])
    assert nvrtc.cubin(variant) == b"compiled again"


def test_code_from_another_nvrtc_is_not_taken_from_the_cache(monkeypatch):
    variant = nvrtc.KernelVariant(DEFAULT, 90, hardware_cast=True)
    nvrtc.cubin(variant)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: b"compiled again")
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 0))
    assert nvrtc.cubin(variant) == b"compiled again"


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file in the folder's place")
    assert nvrtc.cubin(nvrtc.KernelVariant(DEFAULT, 90, hardware_cast=True)).startswith(b"\x7fELF")
