"""An adapter merged into a checkpoint with a scheme for each group, and onto one."""

import pytest
import torch
import transformers

import fp8convert
from tests.checkpoints import load, quantization_of
from tests.commands.test_groups import DENSE, MIXES, rules_of, sources  # noqa: F401
from tests.lora.training import LINEARS, save_adapter, save_merged, share_equal, train

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "linears and head": ("qwen3", {"target_modules": [*LINEARS, "up_proj", "lm_head"]}),
    "saved head": ("qwen3", {"target_modules": ["down_proj"], "modules_to_save": ["lm_head"]}),
    "experts": ("qwen3_moe", {"target_modules": LINEARS, "target_parameters": EXPERTS}),
}
STATIC = [{"match": "lm_head", "scheme": "FP8"}, {"match": "mlp", "scheme": "NVFP4"}, *DENSE[1:3]]


def trained_on(base, folder, kind="AutoModelForCausalLM", **settings):
    model = getattr(transformers, kind).from_pretrained(base, dtype=torch.bfloat16)
    save_adapter(folder, model := train(model, **settings))
    save_merged(folder, model)
    return folder / "adapter", folder / "merged"


@pytest.mark.parametrize("case", ADAPTERS)
def test_merging_into_a_mix_gives_the_mix_of_pefts_merge(sources, tmp_path, dst, case):  # noqa: F811
    family, settings = ADAPTERS[case]
    source, rules = sources[family], rules_of(MIXES[family])
    adapter, merged = trained_on(source, tmp_path, **settings)
    result = fp8convert.convert(source, dst, lora=adapter, rules=rules)
    fp8convert.convert(merged, tmp_path / "expected", rules=rules)
    assert share_equal(dst, tmp_path / "expected") > 0.999
    assert result.lora.survived > 0.9
    assert fp8convert.verify(dst, source=source, lora=adapter).ok
    kl = [
        fp8convert.eval(dst, max_tokens=64, **options).kl
        for options in ({"source": source, "lora": adapter}, {"source": merged})
    ]
    assert kl[0] == pytest.approx(kl[1], rel=0.01)


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_mixed_base_keeps_its_groups(sources, tmp_path, dst, case):  # noqa: F811
    family, settings = ADAPTERS[case]
    fp8convert.convert(sources[family], base := tmp_path / "base", rules=rules_of(MIXES[family]))
    fp8convert.dequantize(base, tmp_path / "bf16")
    adapter, merged = trained_on(tmp_path / "bf16", tmp_path, size=0.05, **settings)
    fp8convert.convert(base, dst, lora=adapter, requantize=True, engine="vllm")
    assert quantization_of(dst) == quantization_of(base)
    assert {n: t.dtype for n, t in load(dst).items()} == {n: t.dtype for n, t in load(base).items()}
    assert fp8convert.verify(dst, source=base, lora=adapter).ok
    fp8convert.dequantize(base, tmp_path / "exact", lora=adapter)
    fp8convert.dequantize(dst, tmp_path / "rounded")
    exact, rounded = load(tmp_path / "exact"), load(tmp_path / "rounded")
    for name, weight in load(merged).items():
        assert torch.dist(exact[name], weight) <= 2**-8 * weight.norm(), name
        assert torch.dist(rounded[name], weight) <= 0.11 * weight.norm(), name


@pytest.mark.parametrize("case", ["linears and head", "saved head"])
def test_a_mixed_base_keeps_which_groups_are_static(sources, tmp_path, dst, case):  # noqa: F811
    fp8convert.convert(sources["qwen3"], base := tmp_path / "base", rules=rules_of(STATIC))
    adapter, _ = trained_on(sources["qwen3"], tmp_path, **ADAPTERS[case][1])
    options = {"requantize": True, "engine": "vllm", "activations": "static"}
    fp8convert.convert(base, dst, lora=adapter, **options)
    assert (quantization_of(dst), load(dst).keys()) == (quantization_of(base), load(base).keys())
    result = fp8convert.eval(dst, source=base, lora=adapter, activations=True, max_tokens=64)
    assert (result.ok, result.activation_scales) == (True, "float+nvfp4+static")


def test_a_classifier_drops_every_tensor_of_a_quantized_head(sources, tmp_path, dst):  # noqa: F811
    fp8convert.convert(sources["qwen3"], base := tmp_path / "base", rules=rules_of(STATIC))
    settings = {"target_modules": LINEARS, "task_type": "SEQ_CLS"}
    kind = "AutoModelForSequenceClassification"
    adapter, merged = trained_on(sources["qwen3"], tmp_path, kind, **settings)
    fp8convert.dequantize(base, tmp_path / "bf16", lora=adapter)
    assert load(tmp_path / "bf16").keys() == load(merged).keys()
    fp8convert.convert(base, dst, lora=adapter, requantize=True, engine="vllm")
    assert not [name for name in load(dst) if "lm_head" in name]
    assert fp8convert.verify(dst, source=base, lora=adapter).ok
