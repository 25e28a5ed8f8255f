"""Static activations: the scales, their place in each format, and what else must know of them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fp8convert import convert, dequantize, diff, plan, quantize_named, verify
from fp8convert.evaluate import calibration
from fp8convert.messages import Progress
from fp8convert.quant.devices import parse_device
from tests.checkpoints import (
    CONFIG,
    assert_refused,
    contents,
    decoder,
    edited,
    load,
    quantization_of,
    read_json,
    save,
)
from tests.models import add_tokenizer, tiny_model
from tools.sweep.outputs import without_calibration

TEXT = "each layer sees inputs of its own size"
LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.down_proj"
TWO_LAYERS = {"num_hidden_layers": 2}


def saved(family, folder):
    tiny_model(family).save_pretrained(folder, max_shard_size="2MB")
    add_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return saved("qwen3", tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return saved("qwen3_moe", tmp_path_factory.mktemp("moe"))


@pytest.fixture
def static(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return {"activations": "static", "calibration_text": path}


def largest_inputs(source):
    """Of each linear layer, as transformers alone runs it."""
    model, peaks = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: peaks.update({name: inputs[0].abs().max().item()})
            )
    model(torch.tensor([add_tokenizer(source)(TEXT)["input_ids"]]))
    return peaks


def layout(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load(folder).items()}


@pytest.mark.parametrize(
    ("options", "ending", "shape", "as_largest"),
    [
        ({"format": "fp8"}, "input_scale", (), lambda s: 448 * s),
        ({"format": "modelopt"}, "input_scale", (), lambda s: 448 * s),
        ({"scheme": "channel"}, "input_scale", (1,), lambda s: 448 * s),
        ({"scheme": "nvfp4"}, "input_global_scale", (1,), lambda s: 6 * 448 / s),
        ({"scheme": "nvfp4", "format": "modelopt"}, "input_scale", (), lambda s: 6 * 448 * s),
    ],
)
def test_each_scale_just_covers_its_inputs(dense, dst, static, options, ending, shape, as_largest):
    result = convert(dense, dst, **static, **options)
    assert "only 38 tokens" in " ".join(result.warnings)
    tensors, peaks = load(dst), largest_inputs(dense)
    assert len(peaks) == sum("input_" in name and "scale" in name for name in tensors) == 14
    for module, peak in peaks.items():
        scale = tensors[f"{module}.{ending}"]
        assert (scale.dtype, scale.shape) == (torch.float32, shape)
        assert 0.9999 <= as_largest(scale.item()) / peak <= 1.125
    assert verify(dst, source=dense).ok


def test_the_libraries_load_the_scales(dense, tmp_path, static, monkeypatch):
    convert(dense, ours := tmp_path / "ct", **static)
    layer = AutoModelForCausalLM.from_pretrained(ours).get_submodule(DOWN)
    assert not layer.quantization_scheme.input_activations.dynamic
    assert layer.input_scale.item() == load(ours)[f"{DOWN}.input_scale"].item()

    convert(dense, ours := tmp_path / "fp8", format="fp8", engine="transformers", **static)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model, info = AutoModelForCausalLM.from_pretrained(ours, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["unexpected_keys"]
    assert model.get_submodule(DOWN).activation_scale == load(ours)[f"{DOWN}.activation_scale"]
    assert "it looks for" in verify(ours, engine="vllm").engines[0].reason


def test_experts_that_the_text_never_reaches_share_their_layers_scales(moe, dst, static):
    static["calibration_text"].write_text("aa")  # so two of the four experts
    assert "never reaches" in " ".join(convert(moe, dst, **static).notes)
    tensors = load(dst)
    scales = [
        {tensors[f"{LAYER}.mlp.experts.{n}.{part}_proj.input_scale"].item() for n in range(4)}
        for part in ("gate", "up", "down")
    ]
    assert list(map(len, scales)) == [1, 1, 1]
    assert scales[0] == scales[1] != scales[2]
    assert_refused(moe, dst, "no routed experts in the channel scheme", scheme="channel", **static)


def test_weights_that_the_text_never_reaches_stay_in_16_bits(dense, tmp_path, dst, static):
    def add_a_layer_that_never_runs(tensors, config):
        tensors[f"{LAYER}.spare.o_proj.weight"] = tensors[f"{DOWN}.weight"].clone()

    source = edited(dense, tmp_path / "spare", add_a_layer_that_never_runs)
    assert f"no input scale: {LAYER}.spare.o_proj" in " ".join(
        convert(source, dst, **static).warnings
    )
    assert load(dst)[f"{LAYER}.spare.o_proj.weight"].dtype == torch.bfloat16
    assert f"{LAYER}.spare.o_proj" in quantization_of(dst)["ignore"]


def test_a_release_like_ministral_3_is_followed(tmp_path, dst, static):
    source = saved("mistral3", tmp_path / "source")
    convert(source, tmp_path / "first", scheme="tensor", recipe="float-bf16", engine="transformers")

    def as_released(tensors, config):
        config["quantization_config"]["activation_scheme"] = "static"
        for name in [name for name in tensors if name.endswith("weight_scale_inv")]:
            scale = torch.tensor(9.0, dtype=torch.bfloat16)
            tensors[name.replace("weight_scale_inv", "activation_scale")] = scale

    theirs = edited(tmp_path / "first", tmp_path / "release", as_released)
    convert(source, dst, like=theirs, calibration_text=static["calibration_text"])
    assert layout(dst) == layout(theirs)
    assert quantization_of(dst) == quantization_of(theirs)
    assert diff(theirs, dst, level="structure").ok
    convert(source, plain := tmp_path / "plain", **static)
    for name, scale in load(plain).items():
        if name.endswith("input_scale"):
            assert load(dst)[name.replace("input_", "activation_")].float() == scale
    assert [row.verdict for row in verify(dst, engine="vllm").engines] == ["yes"]

    convert(source, dst, like=theirs, activations="dynamic", overwrite=True)
    assert quantization_of(dst)["activation_scheme"] == "dynamic"
    assert not [name for name in load(dst) if "activation" in name]
    assert plan(source, like=theirs, scheme="block").scheme == "block"
    towers = plan(source, activations="static", quantize="vision_tower*o_proj").tensors
    assert {one.action for one in towers if "vision_tower" in one.name} == {"keep"}


def test_fused_experts_of_a_release_get_a_scale_each(moe, tmp_path, dst, static):
    model = AutoModelForCausalLM.from_pretrained(moe)
    weights = {name: one.detach() for name, one in model.state_dict().items()}
    config = read_json(moe / "config.json")
    add_tokenizer(source := save(tmp_path / "fused", weights, config=config))
    tensors = dict(weights)
    for name in [name for name in weights if ".experts." in name]:
        tensors[name] = weights[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.ones(4, 1, 1)
        tensors[f"{name}_activation_scale"] = torch.full((4,), 9.0)
    kept = [name.removesuffix(".weight") for name in weights if ".experts." not in name]
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    config["quantization_config"] = quantization | {"modules_to_not_convert": kept}
    theirs = save(tmp_path / "release", tensors, config=config)

    assert convert(source, dst, like=theirs, **static).error.relative_error < 0.04
    assert layout(dst) == layout(theirs)
    assert load(dst)[scale := f"{LAYER}.mlp.experts.down_proj_activation_scale"].max() < 1
    assert verify(dst, source=source).ok
    assert dict(quantize_named(weights, like=theirs))[scale].tolist() == [9.0] * 4
    assert not verify(edited(dst, tmp_path / "lost", lambda tensors, _: tensors.pop(scale))).ok
    dequantize(dst, tmp_path / "back")
    assert layout(tmp_path / "back") == layout(source)


def test_a_restored_layer_has_the_references_input_scales_if_the_output_is_static(
    src, tmp_path, dst
):
    with without_calibration():
        convert(save(tmp_path / "three", decoder(layers=3)), tmp_path / "all", activations="static")
        theirs = edited(tmp_path / "all", tmp_path / "ref", lambda _, c: c.update(TWO_LAYERS))
        source = save(tmp_path / "two", load(src), config=CONFIG | TWO_LAYERS)
        convert(source, dst, like=theirs, restore_mtp=True)
    assert layout(dst) == layout(theirs)
    convert(source, dst, like=theirs, restore_mtp=True, activations="dynamic", overwrite=True)
    assert layout(dst).keys() == {name for name in layout(theirs) if "input_scale" not in name}
    assert_refused(source, dst, "no input scale", like=dst, restore_mtp=True, activations="static")


def test_one_pass_gives_the_caches_scales_too(dense, tmp_path, dst, static, monkeypatch):
    convert(
        dense,
        cache := tmp_path / "kv",
        kv_cache="static",
        kv_text=static["calibration_text"],
        engine="vllm",
    )
    passes, real = [], calibration.calibrate
    monkeypatch.setattr(calibration, "calibrate", lambda *a, **k: passes.append(k) or real(*a, **k))
    convert(dense, dst, kv_cache="static", engine="vllm", **static)
    assert len(passes) == 1
    name = f"{LAYER}.self_attn.k_scale"
    assert load(dst)[name] == load(cache)[name]
    assert f"{DOWN}.input_scale" in load(dst)


def test_ranks_and_reruns_never_mix_two_calibrations(dense, tmp_path, dst, static, monkeypatch):
    assert not convert(dense, dst, rank=0, world_size=2, **static).complete
    (other := tmp_path / "other.txt").write_text(TEXT.upper())
    assert_refused(dense, dst, "--calibration-text was", **static | {"calibration_text": other})
    with monkeypatch.context() as patch:
        patch.setattr(calibration, "_LEAST_AMAX", 99.0)
        assert_refused(dense, dst, "input scales were calibrated on other", **static)
    assert convert(dense, dst, rank=1, world_size=2, **static).complete
    convert(dense, clean := tmp_path / "clean", **static)
    assert contents(dst) == contents(clean)
    card = (dst / "README.md").read_text()
    assert "static scales, calibrated on `text.txt`" in card
    assert "--activations static --calibration-text FILE\n" in card
    assert str(tmp_path) not in card + json.dumps(read_json(dst / "fp8convert.json"))


def test_a_quantized_source_can_get_static_scales(dense, tmp_path, dst, static):
    convert(dense, first := tmp_path / "blocks")
    assert convert(first, dst, requantize=True, **static).scheme == "tensor"
    assert f"{DOWN}.input_scale" in load(dst)
    assert verify(dst, source=first).ok


@pytest.mark.parametrize("recipe", ["ue8m0", "float"])
def test_float_scales_of_fused_weights_get_a_note(src, recipe):
    notes = " ".join(plan(src, activations="static", recipe=recipe).notes)
    assert ("rounds fused weights again" in notes) == (recipe == "float")


def test_a_verdict_needs_a_run_with_static_activations(tmp_path):
    src = save(tmp_path / "src", decoder(), config={"model_type": "llama"})
    rows = {row.engine: row for row in plan(src, activations="static", format="fp8").engines}
    assert (rows["vllm"].verdict, rows["vllm"].evidence) == ("yes", "ran")
    assert (rows["transformers"].verdict, rows["tensorrt-llm"].verdict) == ("no", "untested")
    unswept = save(tmp_path / "gemma", load(src), config={"model_type": "gemma2"})
    assert plan(unswept, scheme="channel", engine="vllm").engines[0].verdict == "yes"
    [row] = plan(unswept, scheme="channel", engine="vllm", activations="static").engines
    assert row.verdict == "untested"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "block"}, "The block scheme has no static activations"),
        ({"block": "64"}, "Choose --scheme tensor, channel or nvfp4"),
        ({"scheme": "mx"}, "The mx scheme has no static"),
        ({"scheme": "mxfp4"}, "The mxfp4 scheme has no static"),
        ({"scheme": "channel", "format": "fp8"}, "nearest that loads is --format compressed"),
        ({"engine": "fastdeploy"}, "fastdeploy is not known to load"),
        ({"activations": "fixed"}, "Choose dynamic or static"),
        ({"activations": "dynamic"}, "--calibration-text is for --activations static"),
        ({"kv_cache": "static", "kv_text": __file__}, "one text gives all the scales"),
    ],
)
def test_what_has_no_static_form_is_refused(src, dst, static, options, message):
    assert_refused(src, dst, message, **static | options)


def test_the_calibration_takes_the_gpu_only_if_torch_has_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    report, names = Progress(False), ("auto", "cuda", "cuda:1,0", "cuda:2")
    found = [calibration.device_for(parse_device(name), report) for name in names]
    assert found == ["cpu", "cuda:0", "cuda:1", "cpu"]
    assert len(report.notes) == 1
