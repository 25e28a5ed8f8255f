"""LMDeploy's PyTorch loader: what it refuses, and that the sweep's judge sees what it misreads."""

import pytest

from fp8convert import convert
from tests.checkpoints import edited
from tools.sweep import tiny
from tools.sweep.judging import fault_of
from tools.sweep.outputs import without_calibration, without_evidence

pytestmark = pytest.mark.parametrize("engine", ["lmdeploy"])


@pytest.fixture
def llama(tmp_path):
    return tiny.saved("llama", tmp_path)


def converted(source, folder, **options):
    with without_evidence(), without_calibration():
        convert(source, folder, **{"format": "fp8"} | options)
    return folder


def fault_in(ask, source, folder, static=None):
    found = ask("load", source=source, outputs=[(folder, None, static)])
    fault = fault_of(found["outputs"][0]["gpu"], found["source"])
    return fault and fault.text


@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.experts.2.up_proj"])
def test_scales_that_are_misplaced_or_missing_are_seen(ask, module, tmp_path, dst):
    name = f"model.layers.1.{module}.weight_scale_inv"

    def misplace(tensors, config):
        tensors[name] = tensors[name].flip(0)

    def drop(tensors, config):
        del tensors[name]

    source = tiny.saved("qwen3_moe", tmp_path)
    assert fault_in(ask, source, converted(source, dst)) is None
    for damage in misplace, drop:
        damaged = edited(dst, tmp_path / damage.__name__, damage)
        assert "wrong values" in fault_in(ask, source, damaged)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"format": "compressed-tensors"}, "`pack-quantized`"),
        ({"format": "modelopt"}, "Unsupported quant method"),
        ({"block": "64x64"}, "Attempted to load weight"),
    ],
)
def test_other_formats_and_blocks_are_refused(ask, llama, dst, options, error):
    assert error in fault_in(ask, llama, converted(llama, dst, **options))


def test_a_kept_weight_that_it_quantizes_at_load_is_no_fault(ask, llama, dst):
    """Its Llama reads no skip list."""
    assert fault_in(ask, llama, converted(llama, dst, keep="down_proj")) is None


def test_a_kept_weight_that_it_casts_with_no_scale_is_a_fault(ask, llama, dst):
    converted(llama, dst, keep="down_proj", scheme="tensor", activations="static")
    assert "wrong values into mlp.down_proj" in fault_in(ask, llama, dst, static="all")
