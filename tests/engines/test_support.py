import json

import pytest

from fp8convert import Fp8ConvertError, convert, verify
from fp8convert.engines.engines import ENGINES
from fp8convert.engines.matching import Module
from tests.checkpoints import decoder, decoder_shapes, save
from tests.planning.plans import LAYER, config_of, matrices, plan_for, warnings_of

HEADS = {"model_type": "qwen3_moe", "num_attention_heads": 16, "num_key_value_heads": 16}
MLP = f"{LAYER}.mlp"
GATE_UP = Module(f"{MLP}.gate_up_proj", (f"{MLP}.gate_proj", f"{MLP}.up_proj"))
EXPERTS = Module(
    f"{MLP}.experts", tuple(f"{MLP}.experts.0.{p}_proj" for p in ("gate", "up", "down")), True
)
MTP = Module("mtp.layers.0.mlp.down_proj", ("mtp.layers.0.mlp.down_proj",))


def moe_shapes(inner):
    dense = {
        name: shape for name, shape in decoder_shapes(2048, layers=1).items() if ".mlp." not in name
    }
    return dense | {
        f"{MLP}.experts.gate_up_proj": (8, 2 * inner, 2048),
        f"{MLP}.experts.down_proj": (8, 2048, inner),
    }


def support(plan):
    return {name: plan.support.verdict(engine) for name, engine in ENGINES.items()}


# y: skipped, n: not, !: the engine raises. vLLM's and SGLang's are what their own code answered.
# The order: vllm, sglang, lmdeploy, fastdeploy, tensorrt-llm, transformers.
@pytest.mark.parametrize(
    ("format", "entries", "module", "answers"),
    [
        ("fp8", [f"{MLP}.gate"], GATE_UP, "nnnnnn"),
        ("fp8", [f"{MLP}.gate_proj"], GATE_UP, "!!yny!"),
        ("fp8", [*GATE_UP.parts, GATE_UP.name], GATE_UP, "yyyyyy"),
        ("fp8", [MLP], GATE_UP, "nynyyy"),
        ("fp8", [f"{MLP}.down_proj"], MTP, "nynnnn"),
        ("fp8", [EXPERTS.name], EXPERTS, "yyyyyy"),
        ("fp8", EXPERTS.parts[:1], EXPERTS, "yyynnn"),
        ("compressed-tensors", [EXPERTS.name], EXPERTS, "nnyn"),
        ("compressed-tensors", EXPERTS.parts, EXPERTS, "yyny"),
        ("compressed-tensors", ["re:.*gate_proj$"], GATE_UP, "!!y!"),
    ],
)
def test_each_engine_matches_in_its_own_way(format, entries, module, answers):
    formats = [engine.formats[format] for engine in ENGINES.values() if format in engine.formats]
    assert (
        "".join({True: "y", False: "n", None: "!"}[d.skips(entries)(module)] for d in formats)
        == answers
    )


def test_a_list_that_one_engine_misreads_is_a_warning_or_with_that_engine_an_error():
    shapes = decoder_shapes() | matrices(MTP.name)
    assert f"sglang will not load the output: the skip list matches {MTP.name}" in warnings_of(
        plan_for(shapes, keep="model.layers.0")
    )
    assert not warnings_of(plan_for(shapes, keep="model.layers.0", engine="vllm"))
    with pytest.raises(Fp8ConvertError, match="sglang would not load"):
        plan_for(shapes, keep="model.layers.0", engine="sglang")


def test_a_dense_width_of_1536_splits_over_four_gpus_and_not_eight():
    for name, one in support(plan_for(decoder_shapes(2048, 1536), HEADS)).items():
        if name != "transformers":
            assert one.tensor_parallel == (1, 2, 4)
            assert "_proj.weight [1536, 2048] leaves each GPU 192 of 1536" in one.blocked["8"]


def test_for_experts_of_that_width_each_engine_has_its_own_answer():
    found = support(plan_for(moe_shapes(1536), HEADS))
    assert [8 in found[name].tensor_parallel for name in ("vllm", "sglang", "lmdeploy")] == [
        True,
        True,
        True,
    ]
    assert "expert parallelism" in found["tensorrt-llm"].blocked["8"]
    found = support(plan_for(moe_shapes(1536), HEADS, format="compressed-tensors"))
    assert "expert parallelism" in found["sglang"].blocked["8"]


def test_kv_heads_are_copied_to_further_gpus_but_heads_must_divide():
    shapes = decoder_shapes(2048, 2048, 1) | {
        f"{LAYER}.self_attn.{p}_proj.weight": (256, 2048) for p in "kv"
    }
    support = plan_for(shapes, HEADS | {"num_key_value_heads": 2}).support
    result = support.verdict(ENGINES["vllm"], (3, 8, 16))
    assert (result.tensor_parallel, "16 attention heads" in result.blocked["3"]) == ((8, 16), True)


@pytest.mark.parametrize(
    ("options", "format", "engines"),
    [
        ({}, "fp8", "vllm sglang lmdeploy fastdeploy tensorrt-llm transformers"),
        ({"scale_dtype": "e8m0"}, "fp8", "vllm sglang lmdeploy transformers"),
        ({"block": "64x128"}, "fp8", "sglang transformers"),
        ({"scheme": "tensor"}, "compressed-tensors", "vllm sglang transformers"),
        ({"scheme": "tensor", "format": "fp8"}, "fp8", "vllm sglang"),
        ({"scheme": "tensor", "engine": "transformers"}, "fp8", "transformers"),
        ({"scheme": "mx"}, "mxfp8", "sglang transformers"),
        ({"scheme": "mx", "engine": "vllm"}, "compressed-tensors", "vllm transformers"),
        ({"scheme": "channel"}, "compressed-tensors", "vllm sglang tensorrt-llm transformers"),
    ],
)
def test_each_combination_is_loaded_by_its_engines(options, format, engines):
    plan = plan_for(decoder_shapes(), {"model_type": "qwen3"}, **options)
    assert config_of(plan)["quantization_config"]["quant_method"] == format
    assert [name for name, one in support(plan).items() if one.verdict != "no"] == engines.split()


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"scheme": "channel", "format": "fp8"}, "--format compressed-tensors"),
        ({"format": "compressed-tensors", "engine": "lmdeploy"}, "--format fp8"),
        ({"format": "compressed-tensors", "scale_dtype": "e8m0"}, "--scale-dtype fp32"),
        ({"scheme": "channel", "engine": "fastdeploy"}, "--scheme block --format fp8"),
        ({"scheme": "tensor", "format": "compressed-tensors", "engine": "vllm"}, "--format fp8"),
    ],
)
def test_a_combination_that_does_not_load_is_refused_with_the_nearest_that_does(options, nearest):
    with pytest.raises(Fp8ConvertError, match=f"The nearest that loads is {nearest}"):
        plan_for(moe_shapes(128), HEADS, **options)


def test_an_engine_that_takes_only_128_is_refused_shapes_off_that_grid():
    with pytest.raises(Fp8ConvertError, match=r"576.*No options are known to help"):
        plan_for(decoder_shapes(576), engine="lmdeploy")
    with pytest.raises(Fp8ConvertError, match="Add --scheme channel"):
        plan_for(decoder_shapes(576), engine="tensorrt-llm")
    assert plan_for(decoder_shapes(576), engine="tensorrt-llm", scheme="channel").support


@pytest.mark.parametrize(
    ("written_for", "readers"),
    [("vllm", "vllm sglang"), ("sglang", "vllm sglang"), ("fastdeploy", "fastdeploy")],
)
def test_a_static_kv_cache_fails_in_an_engine_that_names_its_scales_otherwise(
    tmp_path, dst, written_for, readers
):
    src = save(tmp_path / "src", decoder(), config={"model_type": "gemma3"})
    scales = {f"layers.{i}.self_attn.{kind}_scale": 0.1 for i in (0, 1) for kind in "kv"}
    (tmp_path / "kv.json").write_text(json.dumps(scales))
    convert(src, dst, engine=written_for, kv_cache="static", kv_scales=tmp_path / "kv.json")
    plain = verify(dst)
    assert plain.ok
    assert {row.engine: row.verdict for row in plain.engines}["tensorrt-llm"] == "untested"
    for engine in "vllm", "sglang", "fastdeploy", "lmdeploy":
        result = verify(dst, engine=engine)
        assert result.ok == (engine in readers.split())
        assert result.ok or "KV cache" in result.findings[0].text
