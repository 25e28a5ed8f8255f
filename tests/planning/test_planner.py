import re

import pytest

from fp8convert import Fp8ConvertError
from fp8convert.quant.schemes import Block
from tests.checkpoints import UP, decoder_shapes
from tests.planning.plans import (
    LAYER,
    config_of,
    matrices,
    plan_for,
    quantized,
    skip_list,
    warnings_of,
)


def test_linears_are_quantized_and_the_rest_is_kept_and_listed():
    linears = [
        f"{LAYER}.{name}"
        for name in (
            "self_attn.kv_a_proj_with_mqa",
            "mlp.gate_proj",
            "mlp.gate_up_proj",
            "mlp.experts.3.down_proj",
            "mlp.shared_experts.up_proj",
            "block_sparse_moe.experts.0.w1",
        )
    ]
    kept = [
        "lm_head",
        "model.embed_tokens",
        "model.visual.blocks.0.mlp.down_proj",
        "audio_tower.layers.0.fc1",
        "multi_modal_projector.linear_1",
        *(f"{LAYER}.{name}" for name in ("mlp.gate", "mlp.router", "mlp.shared_expert_gate")),
    ]
    plan = plan_for(
        matrices(*linears, *kept)
        | {f"{LAYER}.mlp.gate_up_proj.weight": (256, 128)}
        | {"model.norm.weight": (128,), "a.bias": (128,)}
    )
    assert quantized(plan) == set(linears)
    assert set(skip_list(plan)) == {*kept, "model.norm"}
    assert not plan.plan.notes


def test_a_tied_head_is_listed_unless_the_head_is_quantized():
    assert "lm_head" in skip_list(plan_for(decoder_shapes()))
    plan = plan_for(decoder_shapes() | matrices("lm_head"), quantize=("lm_head",), format="fp8")
    assert "lm_head" in quantized(plan) - set(skip_list(plan))
    assert "engines may not load them" in warnings_of(plan)


def test_an_unknown_matrix_is_kept_with_a_warning_until_it_is_named():
    shapes = decoder_shapes() | matrices(f"{LAYER}.mixer.novel")
    assert f"no rule knows them: {LAYER}.mixer.novel" in warnings_of(plan_for(shapes))
    assert not plan_for(shapes, keep=("novel",)).plan.notes
    assert f"{LAYER}.mixer.novel" in quantized(plan_for(shapes, quantize=("novel",)))


def test_fused_experts_of_an_unknown_family_are_kept_listed_and_warned_of():
    plan = plan_for(decoder_shapes() | {f"{LAYER}.mlp.experts.gate_up_proj": (4, 256, 128)})
    assert f"{LAYER}.mlp.experts" in skip_list(plan)
    assert "Experts stay as they are, since no rule knows" in warnings_of(plan)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("down_proj", 12),
        ("layers.1", 7),
        ("model.layers.1.*", 7),
        ("*.1?.mlp", 6),
        ("*o_proj*", 12),
    ],
)
def test_a_pattern_matches_whole_dotted_parts(pattern, count):
    assert len(quantized(plan_for(decoder_shapes(layers=12), keep=(pattern,)))) == 84 - count


def test_keep_wins_over_quantize():
    plan = plan_for(decoder_shapes(), keep=("o_proj",), quantize=("self_attn",))
    assert len(quantized(plan)) == 12


def test_modules_that_engines_fuse_share_one_precision():
    experts = [f"{LAYER}.mlp.experts.{i}.{name}_proj" for i in range(2) for name in ("up", "down")]
    shapes = decoder_shapes() | matrices(*experts)
    plan = plan_for(shapes, keep=("layers.0.*.q_proj", "experts.1.up_proj"))
    attention = [f"{LAYER}.self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")]
    assert {*attention, *experts, f"{LAYER}.mlp.experts"} <= set(skip_list(plan))
    assert len(quantized(plan)) == 11
    assert "k_proj" in plan.plan.notes[0].text


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"keep": ("dwon_proj",)}, "matches no tensor. The nearest names: down_proj"),
        ({"quantize": ("input_layernorm",)}, "matches no 2-D weight in bf16"),
        ({"keep": ("*",)}, "--keep leaves no linear layer"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(choices, message):
    with pytest.raises(Fp8ConvertError, match=message):
        plan_for(decoder_shapes(), **choices)


def test_an_fp64_model_is_told_which_dtypes_convert():
    with pytest.raises(Fp8ConvertError, match="no 2-D weight in bf16, fp16 or fp32"):
        plan_for({UP: (128, 128)}, dtypes={UP: "F64"})


@pytest.mark.parametrize("shape", [(256, 400), (400, 256)])
def test_any_ragged_weight_gets_the_warning_about_transformers(shape):
    assert "silently loads wrong" in warnings_of(
        plan_for({"mlp.down_proj.weight": shape}, block="128")
    )


def test_gpt2s_transposed_layers_get_a_single_scale_or_none():
    shapes, config = matrices("h.0.mlp.c_fc"), {"model_type": "gpt2"}
    assert plan_for(shapes, config).settings.scheme_name == "tensor"
    with pytest.raises(Fp8ConvertError, match=r"stored as \[in, out\].*Add --scheme tensor"):
        plan_for(shapes, config, scheme="channel")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (UP, "F8_E4M3"),
        (UP, "U8"),
        (f"{UP}_scale_inv", "F32"),
        (f"{UP}.absmax", "F32"),
        (f"{LAYER}.mlp.up_proj.qweight", "I32"),
        (f"{LAYER}.mlp.experts.down_proj_blocks", "U8"),
    ],
)
def test_a_quantized_source_is_refused(name, dtype):
    with pytest.raises(Fp8ConvertError, match=f"already quantized.*{re.escape(name)}"):
        plan_for(decoder_shapes() | {name: (128, 128)}, dtypes={name: dtype})


@pytest.mark.parametrize(
    ("hidden", "inner", "side", "warning"),
    [(256, 384, 128, ""), (576, 1536, 64, ""), (256, 96, 32, ""), (256, 100, 128, "will not load")],
)
def test_auto_takes_the_largest_block_that_engines_can_serve(hidden, inner, side, warning):
    plan = plan_for(decoder_shapes(hidden, inner), format="fp8")
    assert config_of(plan)["quantization_config"]["weight_block_size"] == [side, side]
    assert warning in warnings_of(plan) if warning else not warnings_of(plan)
    assert any("load only 128x128" in note.text for note in plan.plan.notes) == (side != 128)


def test_deepseeks_ragged_edge_stays_at_128():
    plan = plan_for(
        decoder_shapes() | {f"{LAYER}.self_attn.kv_a_proj_with_mqa.weight": (576, 7168)}
    )
    assert plan.settings.main.scheme.block == Block(128, 128)
    assert (
        b'mqa.weight_scale_inv":{"dtype":"F32","shape":[5,56]' in next(plan.plan.files[0].known)[1]
    )
    assert "Serving engines accept that" in warnings_of(plan)


@pytest.mark.parametrize(
    ("hidden", "side", "warning"), [(576, 128, "--block 64x64 fits"), (256, 64, "only 128")]
)
def test_an_explicit_block_is_obeyed_with_a_warning(hidden, side, warning):
    plan = plan_for(decoder_shapes(hidden), block=(side, side))
    assert plan.settings.main.scheme.block == Block(side, side)
    assert warning in warnings_of(plan)


def test_the_config_gains_one_key_and_keeps_the_others_in_place():
    config = {"z": 1e-6, "limit": [0.0, float("inf")], "a": {"rope": None}, "name": "\u00e9"}
    patched = config_of(plan_for(matrices(UP[:-7]), config))
    assert list(patched.items())[:-1] == list(config.items())
    assert patched["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0",
        "modules_to_not_convert": ["lm_head"],
    }


def test_float_scales_have_no_label_even_under_a_left_over_config():
    stale = {"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0"}}
    plan = plan_for(decoder_shapes(), stale | {"text_config": stale}, recipe="float")
    assert b"scale_fmt" not in next(plan.plan.files[-1].known)[1]
    assert "left-over" in plan.plan.notes[0].text


def test_a_shard_is_split_before_its_header_outgrows_the_hubs_parser():
    plan = plan_for(matrices(*(f"{'n' * 5000}.{i}.up_proj" for i in range(3000))))
    shards = [file for file in plan.plan.files if file.jobs]
    assert [len(next(file.known)[1]) < 25_000_000 for file in shards] == [True, True]
    assert sum(len(file.jobs) for file in shards) == 3000


@pytest.mark.parametrize("recipe", ["ue8m0", "float"])
def test_blocks_of_1x32_are_mxfp8_only_if_that_scheme_is_asked_for(recipe):
    plan = plan_for(decoder_shapes(), recipe=recipe, block="1x32")
    assert config_of(plan)["quantization_config"]["quant_method"] == "fp8"
    assert b'"dtype":"F32","shape":[256,8]' in next(plan.plan.files[0].known)[1]
