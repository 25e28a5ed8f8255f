"""The groups of a config give each module its own scheme, under any engine's name for it."""

import pytest
import torch
from compressed_tensors.utils.match import match_targets

from fp8convert import Fp8ConvertError, plan
from fp8convert.engines.engines import DENSE, ENGINES, EXPERTS, SchemeUse, why_unread
from fp8convert.engines.targets import HEAD, config_groups
from fp8convert.formats import FORMATS
from fp8convert.formats.config import DYNAMIC, ROUTED_EXPERTS
from fp8convert.model.rules import Rules
from fp8convert.quant.schemes import SCHEMES
from tools.sweep import tiny

CT = "compressed-tensors"


def groups_of(schemes):
    modules = {module: (SCHEMES[name], DYNAMIC) for module, name in schemes.items()}
    return config_groups(modules, Rules({}))


def scheme_in_the_library(groups, module):
    by_target = {target: group for group in groups for target in group.targets}
    by_target["Linear"] = groups[0]
    return by_target[match_targets(module, torch.nn.Linear(1, 1), by_target)[0]].scheme.name


def test_dense_layers_and_experts_need_only_one_expression():
    groups = groups_of({"model.layers.0.mlp.experts": "nvfp4", "model.layers.0.o_proj": "channel"})
    assert [(group.scheme.name, group.targets) for group in groups] == [
        ("channel", ()),
        ("nvfp4", (ROUTED_EXPERTS,)),
    ]


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model.", ""])
def test_a_mix_is_found_under_any_prefix_and_when_fused(prefix):
    layers = "model.language_model.layers"
    schemes = {f"{layers}.{n}.mlp.down_proj": "nvfp4" for n in (1, 2, 11)}
    schemes |= {f"{layers}.1.mlp.{part}_proj": "channel" for part in ("gate", "up")}
    schemes |= {f"{layers}.1.mlp.experts": "mx", f"{layers}.11.mlp.experts": "nvfp4"}
    groups = groups_of(schemes | {"lm_head": "nvfp4"})
    expected = {
        "1.mlp.gate_up_proj": "channel",
        "11.mlp.gate_up_proj": "nvfp4",
        "1.mlp.experts.3.up_proj": "mx",
        "1.mlp.shared_experts.up_proj": "nvfp4",
        "11.mlp.experts.3.up_proj": "nvfp4",
    }
    found = {name: scheme_in_the_library(groups, f"{prefix}layers.{name}") for name in expected}
    assert found == expected
    assert groups[0].targets == ("re:.*lm_head$",)


def test_a_prediction_layer_is_told_from_the_first_layer():
    schemes = {f"model.layers.{n}.mlp.down_proj": "nvfp4" for n in range(2)}
    schemes |= {"mtp.layers.0.mlp.down_proj": "channel"}
    groups = groups_of(schemes)
    assert {module: scheme_in_the_library(groups, module) for module in schemes} == schemes


def test_blocks_get_the_group_of_every_linear_layer_however_few_they_are():
    schemes = {f"model.layers.{n}.mlp.down_proj": "nvfp4" if n else "block" for n in range(4)}
    assert groups_of(schemes)[0].scheme.name == "block"


@pytest.mark.parametrize(
    ("format", "dense", "experts", "reason"),
    [
        ("fp8", "block", "mxfp4", None),
        ("fp8", "block", "mxfp4 block", "128x128 and mxfp4"),
        ("fp8", "block channel", "", "128x128 and channel"),
        ("fp8", "", "mxfp4", "its only FP4"),
        ("mxfp4", "mxfp4", "mxfp4", "all else in bf16"),
        (CT, "block nvfp4 channel", "mx mxfp4", None),
    ],
)
def test_a_format_says_why_it_cannot_hold_a_mix(format, dense, experts, reason):
    schemes = ([SCHEMES[name] for name in names.split()] for names in (dense, experts))
    found = FORMATS[format].why_not(*schemes)
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("format", "uses", "readers"),
    [
        (CT, [SchemeUse(DENSE, "block"), SchemeUse(HEAD, "channel")], "vllm sglang transformers"),
        (CT, [SchemeUse(DENSE, "block"), SchemeUse(HEAD, "block")], "transformers"),
        ("fp8", [SchemeUse(DENSE, "tensor"), SchemeUse(HEAD, "tensor")], "transformers"),
        ("modelopt", [SchemeUse(DENSE, "channel")], "vllm sglang"),
        ("modelopt", [SchemeUse(DENSE, "channel"), SchemeUse(EXPERTS, "nvfp4")], "vllm"),
    ],
)
def test_each_mix_has_its_readers(format, uses, readers):
    engines = ("vllm", "sglang", "transformers")
    assert [e for e in engines if not why_unread(ENGINES[e], format, uses)] == readers.split()


def test_transformers_has_one_scheme_for_all_experts(tmp_path):
    source = tiny.saved("qwen3_moe", tmp_path)
    groups = [{"match": "layers.0.mlp.experts", "scheme": "tensor"}, {"scheme": "channel"}]
    rows = {row.engine: row for row in plan(source, format=CT, rules={"groups": groups}).engines}
    assert rows["transformers"].verdict == "no"
    assert "takes model.layers.1.mlp.experts for tensor" in rows["transformers"].reason


def test_a_mix_is_judged_by_the_runs_that_had_its_groups(tmp_path):
    source = tiny.saved("qwen3_moe", tmp_path)

    def rules(experts):
        groups = [{"match": "o_proj", "scheme": "block"}, {"match": "experts", "scheme": experts}]
        return {"groups": [*groups, {"scheme": "channel"}]}

    [row] = plan(source, rules=rules("nvfp4"), engine="vllm").engines
    assert (row.verdict, row.evidence) == ("yes", "source")
    assert plan(source, rules=rules("nvfp4"), engine="sglang").engines[0].verdict == "untested"
    with pytest.raises(
        Fp8ConvertError, match=r"sglang would misread it.*wrong values into experts"
    ):
        plan(source, rules=rules("mxfp4"))


def test_sglang_is_told_not_to_fuse_a_shared_expert_of_another_scheme(tmp_path):
    source = tiny.saved("glm4_moe", tmp_path)
    for experts in "channel", "block":
        [row] = plan(source, engine="sglang", format=CT, experts=experts).engines
        assert ("--disable-shared-experts-fusion" in row.command) == (experts == "channel")


@pytest.mark.parametrize("options", [{}, {"engine": "vllm"}])
def test_a_head_in_blocks_is_refused_with_a_way_out(tmp_path, options):
    source = tiny.saved("qwen3", tmp_path)
    with pytest.raises(Fp8ConvertError, match=r"for the head.*Give lm_head the channel scheme"):
        plan(source, quantize="lm_head", **options)
    assert plan(source, quantize="lm_head", scheme="channel", **options).engines[0].loads
    groups = [{"match": "lm_head", "scheme": "channel"}]
    assert plan(source, rules={"groups": groups}, **options).engines[0].loads
