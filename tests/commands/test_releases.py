"""Each maker's layout is read, and followed after a round trip through bf16."""

import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config
from typer.testing import CliRunner

from fp8convert import (
    Fp8ConvertError,
    convert,
    dequantize,
    diff,
    eval,
    plan,
    quantize_named,
    verify,
)
from fp8convert.cli.app import app
from tests import packing
from tests.checkpoints import (
    assert_refused,
    edited,
    gaussian,
    load,
    quantization_of,
    read_json,
    save,
)
from tests.models import add_tokenizer
from tests.packing import RELEASES, release
from tools.sweep.outputs import without_calibration

CALIBRATED = "ModelOpt FP8", "Quark FP8", "Mistral"
DENSE_W4A4 = "ModelOpt NVFP4, in its second file alone", "Quark NVFP4"
NVFP4_EXPERTS = "NVIDIA's DeepSeek-V4", "MiniMax-M3.1", "ModelOpt mixed"


def layout(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load(folder).items()}


def assert_values(folder, values, scratch):
    dequantize(folder, scratch)
    ours = load(scratch)
    assert ours.keys() == values.keys()
    for name, tensor in ours.items():
        assert torch.equal(tensor, values[name].to(tensor.dtype)), name


@pytest.mark.parametrize("name", RELEASES)
def test_it_is_valid_and_dequantizes_to_the_values_that_were_packed(name, tmp_path, dst):
    values = release(name, theirs := tmp_path / "release")
    assert_values(theirs, values, dst)
    assert [
        one.text for one in verify(theirs, source=dst).findings if one.severity == "error"
    ] == []
    assert "fp4" not in (dst / "config.json").read_text()
    assert not (dst / "hf_quant_config.json").exists()
    assert diff(theirs, theirs).verdict == "bytes"


@pytest.mark.parametrize("name", [n for n in RELEASES if n not in (*CALIBRATED, *DENSE_W4A4)])
def test_a_round_trip_gives_the_same_structure_and_values(name, tmp_path, dst):
    values = release(name, theirs := tmp_path / "release")
    dequantize(theirs, bf16 := tmp_path / "bf16")
    error = convert(bf16, dst, like=theirs).error
    assert layout(dst) == layout(theirs)
    assert read_json(dst / "config.json") == read_json(theirs / "config.json")
    assert verify(dst, source=bf16).ok
    assert diff(theirs, dst, level="structure").ok
    if name not in NVFP4_EXPERTS:  # whose global scale is made anew
        assert_values(dst, values, tmp_path / "again")
        assert diff(theirs, dst, level="values").ok
        # Under a float scale, a code's value does not fit bf16.
        has_float_scales = any(
            t.dtype == torch.float32 for n, t in load(dst).items() if "weight_scale" in n
        )
        assert error.exact == (not error.changed) == (not has_float_scales)
    found = diff(bf16, dst)
    assert found.ok, found.explanations
    card = (dst / "README.md").read_text().partition("fp8convert convert SRC DST")[2].split("\n")[0]
    told = found.explanations[0].command.partition(" DST")[2]
    for at, flags in enumerate((card, told)):
        again = tmp_path / str(at)
        flags = [str(theirs) if flag == "release" else flag for flag in shlex.split(flags)]
        result = CliRunner().invoke(app, ["convert", str(bf16), str(again), *flags])
        assert result.exit_code == 0, result.output
        assert diff(dst, again).ok


@pytest.mark.parametrize("name", [*CALIBRATED[:2], DENSE_W4A4[0]])
def test_static_activations_are_followed_with_new_scales(name, tmp_path, dst):
    release(name, theirs := tmp_path / "release")
    dequantize(theirs, bf16 := tmp_path / "bf16")
    with without_calibration():
        convert(bf16, dst, like=theirs, activations="static" if name in DENSE_W4A4 else None)
    assert layout(dst) == layout(theirs)
    assert verify(dst, source=bf16).ok
    assert diff(theirs, dst, level="structure").ok


def test_mistrals_own_format_cannot_be_followed(tmp_path, dst):
    release("Mistral", theirs := tmp_path / "release")
    dequantize(theirs, tmp_path / "bf16")
    assert_refused(tmp_path / "bf16", dst, "cannot be followed", like=theirs)


@pytest.mark.parametrize("name", DENSE_W4A4)
def test_calibrated_fp4_activations_become_16_bit_and_for_experts_1(name, tmp_path, dst):
    release(name, theirs := tmp_path / "release")
    dequantize(theirs, bf16 := tmp_path / "bf16")
    assert "16-bit" in " ".join(convert(bf16, dst, like=theirs).warnings)
    scales = {name: one.item() for name, one in load(dst).items() if "input" in name}
    assert ({*scales.values()}, len(scales)) == ({1}, 6)
    assert verify(dst, source=bf16).ok


@pytest.mark.parametrize("name", RELEASES)
@pytest.mark.parametrize("options", [{}, {"scheme": "block"}, {"experts": "nvfp4"}], ids=str)
def test_it_is_requantized(name, options, tmp_path, dst):
    release(name, theirs := tmp_path / "release")
    has_experts = any(".experts.0" in one for one in load(theirs))
    if (name == "gpt-oss" and options) or ("experts" in options and not has_experts):
        assert_refused(theirs, dst, "would", requantize=True, **options)
        return
    convert(theirs, dst, requantize=True, **options)
    assert [
        one.text for one in verify(dst, source=theirs).findings if one.severity == "error"
    ] == []
    assert diff(theirs, dst).ok


@pytest.mark.parametrize("name", ["DeepSeek-V4", "Kimi-K3", "Ling"])
@pytest.mark.parametrize("experts", ["block", "mx", "nvfp4"])
def test_mxfp4_is_cast_exactly(name, experts, tmp_path, dst):
    values = release(name, theirs := tmp_path / "release")
    error = convert(theirs, dst, requantize=True, experts=experts).error
    assert (error.exact, error.changed) == (True, 0)
    assert_values(dst, values, tmp_path / "bf16")
    assert diff(theirs, dst, level="values").ok


@pytest.mark.parametrize(("experts", "exact_within"), [("block", 14), ("nvfp4", 17)])
def test_a_group_too_far_below_the_largest_is_named_as_changed(experts, exact_within, tmp_path):
    release("Kimi-K3", tmp_path / "release")
    up = "language_model.model.layers.0.block_sparse_moe.experts.1.w3.weight"
    for gap in exact_within, exact_within + 1:

        def spread(tensors, _, gap=gap):
            for name in (name for name in tensors if name.endswith("_scale")):
                tensors[name][:] = 120
            tensors[f"{up}_scale"][5, 1] -= gap  # in no sampled row
            tensors[f"{up}_packed"][5, 16:32] = 0x31

        theirs = edited(tmp_path / "release", tmp_path / f"in{gap}", spread)
        error = convert(theirs, tmp_path / f"{gap}", requantize=True, experts=experts).error
        assert (error.exact, error.first_changed) == ((True, ()), (False, (up,)))[
            gap > exact_within
        ]
    assert up in error.describe()


def test_transformers_reads_the_gpt_oss_that_we_write_and_eval_runs_it(tmp_path, dst):
    values = release("gpt-oss", theirs := tmp_path / "release")
    dequantize(theirs, bf16 := tmp_path / "bf16")
    assert convert(bf16, dst, experts="mxfp4").format == "mxfp4"
    loading = Mxfp4Config(dequantize=True)
    loaded = AutoModelForCausalLM.from_pretrained(dst, quantization_config=loading).state_dict()
    assert all(torch.equal(loaded[name].float(), one) for name, one in values.items())
    add_tokenizer(bf16)
    assert eval(theirs, source=bf16, max_tokens=32, activations=False).kl == pytest.approx(
        0, abs=1e-6
    )


def test_gpt_oss_is_streamed_as_it_is_converted(tmp_path, dst):
    release("gpt-oss", theirs := tmp_path / "release")
    dequantize(theirs, bf16 := tmp_path / "bf16")
    convert(bf16, dst, experts="mxfp4")
    streamed = dict(quantize_named(load(bf16), read_json(bf16 / "config.json"), experts="mxfp4"))
    written = load(dst)
    assert streamed.keys() == written.keys()
    assert all(torch.equal(streamed[name], tensor) for name, tensor in written.items())


@pytest.mark.parametrize("follows", [True, False])
def test_the_format_of_gpt_oss_holds_no_other_weight(follows, tmp_path, dst):
    release("gpt-oss", theirs := tmp_path / "release")
    dequantize(theirs, bf16 := tmp_path / "bf16")
    options = {"like": theirs} if follows else {"experts": "mxfp4"}
    assert_refused(bf16, dst, "holds only quantized experts", quantize="o_proj", **options)


@pytest.mark.parametrize(
    ("name", "key", "entry"),
    [
        ("gpt-oss", "modules_to_not_convert", "model.layers.*.mlp"),
        ("Quark FP8", "exclude", "*self_attn*"),
        ("MiMo", "ignored_layers", "model.layers.0.self_attn.qkv_proj"),
    ],
)
def test_a_skip_list_that_names_a_quantized_weight_fails_in_any_format(name, key, entry, tmp_path):
    release(name, theirs := tmp_path / "release")
    broken = edited(
        theirs, tmp_path / "broken", lambda _, c: c["quantization_config"][key].append(entry)
    )
    assert {one.check for one in verify(broken).findings if one.severity == "error"} == {
        "skip_list"
    }


def test_requantizing_names_what_it_changes_unasked(tmp_path, dst):
    values = release("Ling", theirs := tmp_path / "release")
    head = packing.mxfp4(values["lm_head.weight"], "lm_head.weight", "lm_head.weight_scale")[0]

    mixed = edited(theirs, tmp_path / "mixed", lambda tensors, _: tensors.update(head))
    warnings = " ".join(convert(mixed, dst, requantize=True, experts="nvfp4").warnings)
    assert load(dst)["lm_head.weight_packed"].equal(head["lm_head.weight"])
    assert "FP4 at a static scale of 1 in the output: model.layers.0.mlp.experts" in warnings
    assert "uncalibrated scale of 1" in (dst / "README.md").read_text()


def test_deepseek_v4_is_told_which_experts_it_has(tmp_path, dst):
    release("DeepSeek-V4", theirs := tmp_path / "release")
    convert(theirs, dst, requantize=True, experts="block")
    assert read_json(dst / "config.json")["expert_dtype"] == "fp8"
    for folder, value in (dst, "fp4"), (theirs, "fp8"):
        wrong = edited(folder, tmp_path / value, lambda _, c, v=value: c.update(expert_dtype=v))
        assert "config" in {one.check for one in verify(wrong).findings if one.severity == "error"}
    assert verify(edited(theirs, tmp_path / "unset", lambda _, c: c.pop("expert_dtype"))).ok


def test_the_shards_of_a_table_share_one_scale(tmp_path, dst):
    table, tensors = "model.layers.0.ple.ngram_embedding", packing.moe()
    config = {"model_type": "q", "quantization_config": packing._fp8()}
    values = packing.write(tmp_path / "plain", tensors, config, {"_proj": packing.fp8})
    parts, whole = packing.fp8(gaussian(150, 64), (999, 999), "scale", shape=lambda *_: (1,))
    names = [f"{table}.shard_{n}.weight" for n in range(3)]
    stored = dict(zip(names, map(torch.clone, parts["weight"].chunk(3)), strict=True))
    stored |= load(tmp_path / "plain") | {f"{table}.weight_scale": parts["scale"]}
    theirs = save(tmp_path / "release", stored, shards=4, config=config)
    values |= dict(zip(names, whole.chunk(3), strict=True))
    assert_values(theirs, values, bf16 := tmp_path / "bf16")
    convert(bf16, dst, like=theirs)
    assert layout(dst) == layout(theirs)
    assert_values(dst, values, tmp_path / "again")
    assert diff(bf16, dst).ok
    assert convert(theirs, tmp_path / "64", requantize=True, block=64).error.exact
    assert_values(tmp_path / "64", values, tmp_path / "third")
    assert not verify(
        edited(theirs, tmp_path / "x", lambda t, _: t.pop(f"{table}.weight_scale"))
    ).ok


def test_mistrals_own_config_loses_only_its_quantization(tmp_path, dst):
    release("Mistral", tmp_path / "release")
    dequantize(tmp_path / "release", dst)
    assert read_json(dst / "params.json") == {"dim": 256}


def test_keeping_a_layer_of_a_mixed_release_updates_its_config(tmp_path, dst):
    release("ModelOpt mixed", theirs := tmp_path / "release")
    dequantize(theirs, bf16 := tmp_path / "bf16")
    convert(bf16, dst, like=theirs, keep="o_proj")
    second = read_json(dst / "hf_quant_config.json")["quantization"]
    for layers in quantization_of(dst)["quantized_layers"], second["quantized_layers"]:
        assert [name for name in layers if "attn" in name][-1].endswith("v_proj")
        assert not [name for name in layers if "o_proj" in name]
    assert verify(dst, source=bf16).ok


@pytest.mark.parametrize(
    ("name", "dtype", "words"),
    [
        ("weight_packed", torch.int32, "INT4"),
        ("qweight", torch.int32, "GPTQ or AWQ"),
        ("weight", torch.int8, "INT8"),
        ("comfy_quant", torch.uint8, "ComfyUI"),
        ("pre_quant_scale", torch.float32, "AWQ"),
    ],
)
def test_other_layouts_are_refused_by_name(name, dtype, words, tmp_path):
    tensors = {f"a.{name}": torch.ones(8, 32, dtype=dtype), "a.weight_scale": torch.ones(8, 1)}
    for command in verify, plan:
        with pytest.raises(Fp8ConvertError, match=words):
            command(save(tmp_path / "src", tensors))
