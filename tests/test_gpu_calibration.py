"""Whole calibrations on a real card. The kernel's own cases are in quant/test_feedback.py."""

import pytest
import torch

import fp8convert
from tests.checkpoints import contents
from tests.models import add_tokenizer, tiny_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("scheme", ["block", "nvfp4"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_gpu_gains_what_the_cpu_does_and_repeats_its_bytes(tmp_path, family, scheme):
    assert torch.cuda.is_available()  # or the CPU would calibrate in its place
    tiny_model(family).save_pretrained(src := tmp_path / "src")
    add_tokenizer(src)

    def calibrated(name, device):
        options = {"scheme": scheme, "calibrate": True, "device": device}
        return fp8convert.convert(src, tmp_path / name, **options).calibration

    cpu, gpu = calibrated("cpu", "cpu"), calibrated("gpu", "cuda")
    assert gpu.applied
    assert gpu.held_back[0].kl < gpu.held_back[0].plain_kl
    # The devices add in different orders, and one code that differs changes the rest of its row.
    assert gpu.held_back[0].kl == pytest.approx(cpu.held_back[0].kl, rel=0.25)
    calibrated("again", "cuda")
    assert contents(tmp_path / "again") == contents(tmp_path / "gpu")
