"""Checkpoints with several schemes, in the real engines, which must do as their verdicts say."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fp8convert import convert, verify
from tests.checkpoints import edited, read_json
from tests.serving.inside.values import MIXED
from tests.serving.test_answers import QUESTION, RIGHT, command_in_card, error_in
from tools.sweep import tiny
from tools.sweep.judging import fault_of

CT = "compressed-tensors"
KEPT = {"match": "layers.1.self_attn.o_proj", "scheme": "bf16"}
ATTENTION = {"match": "self_attn", "scheme": "channel"}
HEAD = {"match": "lm_head", "scheme": "nvfp4"}
# ModelOpt's format has no experts with a scale for each row.
FIRST_EXPERTS = {CT: "channel", "modelopt": "mx"}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def source_of(family, models):
    return tiny.for_fp4(tiny.saved(family, models), head=True)


def fp4_mix(family, format, *more):
    experts = {"match": "layers.0.mlp.experts", "scheme": FIRST_EXPERTS[format]}
    groups = [*more, KEPT, ATTENTION, *([experts] if "moe" in family else []), {"scheme": "nvfp4"}]
    return {"format": format, "groups": groups}


def faults_in(ask, source, *folders):
    found = ask("load", source=source, outputs=[(folder, MIXED, None) for folder in folders])
    return [fault_of(output["gpu"], found["source"]) for output in found["outputs"]]


def verdict_of(engine, folder):
    return verify(folder, engine=engine).engines[0].verdict


@pytest.mark.parametrize("engine", ["vllm"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_vl"])
def test_vllm_loads_every_value_of_nvfp4_fp8_and_bf16(ask, engine, family, models, tmp_path):
    source, folders = source_of(family, models), []
    for format in FIRST_EXPERTS:
        for head in [], [HEAD]:
            folders.append(folder := tmp_path / f"{format}-{len(head)}")
            convert(source, folder, rules=fp4_mix(family, format, *head))
            stored = load_file(folder / "model.safetensors")
            kinds = {t.dtype for name, t in stored.items() if "_proj.weight" in name}
            assert kinds >= {torch.uint8, torch.float8_e4m3fn, torch.bfloat16}
            assert ("lm_head.weight_scale" in stored) == bool(head)
            assert verdict_of(engine, folder) == "yes"
    assert faults_in(ask, source, *folders) == [None] * 4


@pytest.mark.parametrize("engine", ["vllm"])
def test_a_layer_keeps_its_scheme_beside_a_prediction_layer_of_its_number(ask, engine, models, dst):
    """Its targets then have the decoder's prefix, which the engine renames."""

    def add_layer(tensors, _):
        first = "model.language_model.layers.0."
        layer = {name: t.clone() for name, t in tensors.items() if name.startswith(first)}
        assert layer
        tensors.update({name.replace(first, "mtp.layers.0."): t for name, t in layer.items()})

    plain = source_of("qwen3_5_moe", models)
    source = edited(plain, dst.parent / "source", add_layer)
    shutil.copytree(plain, source, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))
    rows = {"scheme": "channel"}
    groups = [{"match": "mtp", **rows}, {"match": "experts", "scheme": "nvfp4"}, rows]
    convert(source, dst, rules={"engine": engine, "groups": groups})
    assert faults_in(ask, plain, dst) == [None]


@pytest.mark.parametrize("engine", ["vllm"])
def test_a_mixture_with_a_quantized_head_gives_its_sources_logits(ask, engine, models, dst):
    convert(source := source_of("qwen3_moe", models), dst, rules=fp4_mix("qwen3_moe", CT, HEAD))
    assert error_in(ask, dst, source) < RIGHT


@pytest.mark.parametrize("engine", ["vllm"])
def test_smollm2_answers_from_a_mix_with_a_quantized_head(ask, engine, smollm, tmp_path, dst):
    shutil.copytree(smollm, untied := tmp_path / "untied")
    tensors = load_file(file := untied / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    config = read_json(untied / "config.json") | {"tie_word_embeddings": False}
    (untied / "config.json").write_text(json.dumps(config))
    fp8 = {"match": ["self_attn", "lm_head"], "scheme": "channel"}
    groups = [{"match": "layers.0", "scheme": "bf16"}, fp8, {"scheme": "nvfp4"}]
    convert(untied, dst, rules={"groups": groups})
    reply = ask("answer", command=command_in_card(dst, engine), folder=dst, question=QUESTION)
    assert "The capital of France is Paris" in reply.get("text", ""), reply


@pytest.mark.parametrize("engine", ["sglang", "transformers"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_vl"])
def test_a_mix_of_fp8_loads_elsewhere_too(ask, engine, family, models, dst):
    """SGLang cannot finish the load of FP4 without a GPU."""
    rows = {"match": ["self_attn", "lm_head"], "scheme": "channel"}
    rules = {"format": CT, "groups": [KEPT, rows, {"scheme": "block"}]}
    convert(source := source_of(family, models), dst, rules=rules)
    found = ask("load", source=source, outputs=[(dst, MIXED, None)])
    faults = {path: fault_of(load, found["source"]) for path, load in found["outputs"][0].items()}
    assert faults.pop("gpu") is None
    # To dequantize on load, transformers takes one scheme for all dense layers, and raises.
    assert [fault.silent for fault in faults.values()] == ([False] if faults else [])
    assert verdict_of(engine, dst) == {"sglang": "yes", "transformers": "partly"}[engine]


def without_target(word):
    def edit(_, config):
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = [target for target in group["targets"] if word not in target]

    return edit


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_head_must_be_named_and_for_sglang_a_fused_module(ask, engine, models, tmp_path, dst):
    first = {"match": "layers.0.self_attn", "scheme": "block"}
    rows = {"match": ["lm_head", "self_attn", "mlp"], "scheme": "channel"}
    convert(source := source_of("qwen3", models), dst, rules={"groups": [first, rows]})
    folders = [edited(dst, tmp_path / word, without_target(word)) for word in ("head", "qkv_proj")]
    loaded = [fault is None for fault in faults_in(ask, source, *folders)]
    assert loaded == [False, engine == "vllm"]
    assert loaded == [verdict_of(engine, folder) == "yes" for folder in folders]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_no_head_loads_in_blocks(ask, engine, models, tmp_path):
    source, folders = source_of("qwen3", models), [tmp_path / "fp8", tmp_path / CT]
    for folder in folders:
        convert(source, folder, format=folder.name, quantize="lm_head")
        assert verdict_of(engine, folder) == "no"
    assert all(faults_in(ask, source, *folders))
