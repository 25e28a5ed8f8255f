"""A scheme for each group, from a rules file."""

import json
import re
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM

import fp8convert
from tests.checkpoints import (
    assert_refused,
    contents,
    edited,
    load,
    quantization_of,
    raw,
    read_json,
)
from tests.cli.process import run
from tests.live.streams import assert_same
from tests.models import add_tokenizer, tiny_model

DENSE = [
    {"match": "layers.1.mlp", "scheme": "bf16"},
    {"match": "o_proj", "scheme": "block", "recipe": "float"},
    {"match": "layers.0.self_attn", "scheme": "block"},
    {"match": ["self_attn", "lm_head"], "scheme": "channel"},
    {"scheme": "nvfp4"},
]
MOE = [
    {"match": "layers.0.mlp.experts", "scheme": "nvfp4", "recipe": "modelopt"},
    {"match": "experts", "scheme": "channel"},
    {"match": "o_proj", "scheme": "bf16"},
    {"scheme": "block"},
]
MIXES = {"qwen3": DENSE, "qwen3_moe": MOE}


def rules_of(groups, **more):
    return {"engine": "vllm", "groups": groups, **more}


def model_files(folder):
    return {n: d for n, d in contents(folder).items() if n not in ("README.md", "fp8convert.json")}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {}
    for family in MIXES:
        model, folders[family] = tiny_model(family), tmp_path_factory.mktemp(family)
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))
        model.save_pretrained(folders[family])
        add_tokenizer(folders[family])
    return folders


@pytest.fixture(scope="module", params=MIXES)
def mix(request, sources, tmp_path_factory):
    """A source, its groups, and their conversion."""
    source, groups = sources[request.param], MIXES[request.param]
    folder = tmp_path_factory.mktemp("mix") / "out"
    fp8convert.convert(source, folder, rules=rules_of(groups))
    return source, groups, folder


def test_each_group_has_the_bytes_of_a_conversion_in_its_own_scheme(mix, tmp_path):
    source, groups, folder = mix
    left = load(folder)
    for number, group in enumerate(groups):
        patterns = group.get("match", "")
        patterns = [patterns] if isinstance(patterns, str) else patterns
        options = {key: group[key] for key in ("scheme", "recipe") if key in group}
        alone = source
        if group["scheme"] != "bf16":
            head = ["lm_head"] if "lm_head" in patterns else []
            alone = tmp_path / str(number)
            fp8convert.convert(source, alone, format="compressed-tensors", quantize=head, **options)
        expected = {n: t for n, t in load(alone).items() if n in left}
        names = [name for name in left if any(pattern in name for pattern in patterns)]
        assert names
        for name in names:
            assert (raw(left.pop(name)) == raw(expected[name])).all(), name
    assert not left


def test_transformers_reads_a_dense_mix_as_we_dequantize_it(sources, tmp_path):
    fp8convert.convert(sources["qwen3"], tmp_path / "mix", rules=rules_of(DENSE))
    fp8convert.dequantize(tmp_path / "mix", tmp_path / "bf16")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "mix")
    model(torch.tensor([[1, 2]]))  # compressed-tensors unpacks the weights at the first call
    theirs = model.state_dict()
    for name, weight in load(tmp_path / "bf16").items():
        torch.testing.assert_close(theirs[name].float(), weight.float(), rtol=2**-6, atol=0)


def test_the_checks_take_a_mix(mix):
    source, _, folder = mix
    assert fp8convert.verify(folder, source=source).ok
    assert fp8convert.diff(source, folder).ok


def test_like_gives_a_mix_again(mix, dst):
    source, _, folder = mix
    fp8convert.convert(source, dst, like=folder, engine="vllm")
    assert model_files(dst) == model_files(folder)
    fp8convert.convert(source, dst.parent / "third", like=dst, engine="vllm")
    assert model_files(dst.parent / "third") == model_files(folder)


def test_a_scheme_beside_like_overrides_a_mix(mix, dst):
    source, _, folder = mix
    result = fp8convert.convert(source, dst, like=folder, scheme="nvfp4")
    assert result.schemes == ("nvfp4",)


def test_requantizing_keeps_the_groups_and_their_values(mix, dst):
    source, groups, folder = mix
    before = fp8convert.plan(source, rules=rules_of(groups))
    result = fp8convert.convert(folder, dst, requantize=True, engine="vllm")
    assert result.schemes == before.schemes
    assert result.error.relative_error == 0
    assert quantization_of(dst) == quantization_of(folder)


def test_rules_regroup_a_quantized_source(mix, dst):
    _, _, folder = mix
    groups = [{"match": "v_proj", "scheme": "mxfp4"}]
    plan = fp8convert.plan(folder, requantize=True, rules=rules_of(groups))
    before = fp8convert.plan(folder, requantize=True, engine="vllm")
    for old, new in zip(before.tensors, plan.tensors, strict=True):
        assert new.scheme == ("mxfp4" if re.search("[qkv]_proj", new.name) else old.scheme)


def test_live_weights_get_the_same_bytes_by_rules_and_by_like(mix):
    source, groups, folder = mix
    model, rules = AutoModelForCausalLM.from_pretrained(source), rules_of(groups)
    assert_same(fp8convert.quantize_named(model, rules=rules), folder)
    assert_same(fp8convert.quantize_named(model, like=folder), folder)
    assert_same(fp8convert.quantize_named(model, like=folder, rules=rules), folder)
    assert_same(fp8convert.quantize_named(load(source), model.config, rules=rules), folder)
    other = rules_of([{"match": "v_proj", "scheme": "mxfp4"}])
    with pytest.raises(fp8convert.Fp8ConvertError, match="`rules` asks for other tensors"):
        list(fp8convert.quantize_named(model, like=folder, rules=other))


def test_live_weights_follow_the_config_of_a_mix(sources, dst):
    groups = [{key: group[key] for key in group.keys() - {"recipe"}} for group in MOE]
    groups.insert(0, {"match": "layers.1.self_attn.q_proj", "scheme": "mxfp4"})
    fp8convert.convert(source := sources["qwen3_moe"], dst, rules=rules_of(groups))
    assert_same(fp8convert.quantize_named(load(source), read_json(dst / "config.json")), dst)


def test_the_cards_command_gives_the_same_folder(mix, tmp_path):
    source, groups, folder = mix
    (tmp_path / "rules.json").write_text(json.dumps(rules_of(groups)))
    command = re.search("^fp8convert (convert .*)$", (folder / "README.md").read_text(), re.M)[1]
    places = {"SRC": source, "DST": tmp_path / "again", "FILE": tmp_path / "rules.json"}
    assert run(*(places.get(word, word) for word in shlex.split(command))).returncode == 0
    assert contents(tmp_path / "again") == contents(folder)


def test_only_the_static_groups_are_calibrated(sources, dst):
    groups = [{"match": "mlp", "scheme": "NVFP4"}, {"scheme": "block"}]
    source = sources["qwen3"]
    fp8convert.convert(source, dst, rules=rules_of(groups))
    fp8convert.convert(source, every := dst.parent / "every", scheme="NVFP4", engine="vllm")
    scales = {
        name: scale for name, scale in load(dst).items() if ".input_" in name and "scale" in name
    }
    assert scales == {n: s for n, s in load(every).items() if "mlp" in n and "input_global" in n}
    fp8convert.convert(source, again := dst.parent / "again", like=dst, activations="static")
    assert model_files(again) == model_files(dst)


def test_flags_fill_in_what_a_group_leaves_open(sources):
    groups = [{"match": "mlp", "scheme": "channel"}, {"scheme": "nvfp4", "recipe": "modelopt"}]
    source, rules = sources["qwen3"], rules_of(groups)
    assert fp8convert.plan(source, rules=rules).recipe == "modelopt-nvfp4+ue8m0"
    plan = fp8convert.plan(source, rules=rules, scheme="block", recipe="float", keep="layers.0")
    assert (plan.recipe, plan.schemes) == ("float", ("channel", "128x128"))
    assert not any(tensor.scheme for tensor in plan.tensors if "layers.0" in tensor.name)


@pytest.mark.parametrize(
    "flags",
    [
        {"scheme": "nvfp4", "recipe": "modelopt", "format": "modelopt"},
        {"experts": "nvfp4", "recipe": "float", "engine": "vllm"},
        {"scheme": "bf16", "experts": "block", "block": "64", "scale_dtype": "bf16"},
        {"scheme": "channel", "quantize": "lm_head", "keep": "o_proj"},
        {"scheme": "bf16", "experts": "channel", "quantize": "o_proj", "engine": "vllm"},
        {"recipe": "float", "rules": rules_of([{"match": "o_proj", "scheme": "channel"}])},
    ],
)
def test_the_rules_that_sensitivity_writes_need_no_flag(sources, tmp_path, flags):
    source, path = sources["qwen3_moe"], tmp_path / "rules.json"
    fp8convert.sensitivity(source, max_tokens=16, budget=0, write_rules=path, **flags)
    fp8convert.convert(source, tmp_path / "by-file", rules=path)
    fp8convert.convert(source, tmp_path / "by-flags", **flags)
    fp8convert.convert(source, tmp_path / "by-both", **flags | {"rules": path})
    assert model_files(tmp_path / "by-file") == model_files(tmp_path / "by-flags")
    assert model_files(tmp_path / "by-both") == model_files(tmp_path / "by-flags")
    fp8convert.sensitivity(source, max_tokens=16, budget=0, write_rules=path, **flags)


@pytest.mark.parametrize(
    ("last", "flags", "schemes", "recipe"),
    [
        ({"scheme": "bf16"}, {"recipe": "modelopt-nvfp4"}, ("nvfp4",), "modelopt-nvfp4"),
        (
            {"scheme": "channel", "recipe": "float"},
            {"recipe": "modelopt-nvfp4"},
            ("nvfp4", "channel"),
            "float+modelopt-nvfp4",
        ),
        (
            {"scheme": "channel", "recipe": "float"},
            {"recipe": "deepgemm"},
            ("nvfp4", "channel"),
            "deepgemm+search-nvfp4",
        ),
    ],
)
def test_a_recipe_leaves_the_last_group_its_scheme(sources, last, flags, schemes, recipe):
    rules = rules_of([{"match": "mlp", "scheme": "nvfp4"}, last])
    plan = fp8convert.plan(sources["qwen3"], rules=rules, **flags)
    assert (plan.schemes, plan.recipe) == (schemes, recipe)


def test_a_block_size_is_only_for_the_groups_in_blocks(sources, dst):
    rules = rules_of([{"match": "self_attn", "scheme": "block"}, {"scheme": "nvfp4"}])
    assert fp8convert.plan(sources["qwen3"], rules=rules, block="64").schemes == ("nvfp4", "64x64")
    rules = rules_of([{"scheme": "nvfp4"}])
    assert_refused(
        sources["qwen3"], dst, "No group of the rules has blocks", rules=rules, block="64"
    )


def test_requantizing_keeps_each_groups_kind_of_scales(sources, dst):
    groups = [
        {"match": "self_attn", "scheme": "channel", "recipe": "float"},
        {"scheme": "block", "recipe": "qwen"},
    ]
    fp8convert.convert(sources["qwen3"], mix := dst.parent / "mix", rules=rules_of(groups))
    (mix / "fp8convert.json").unlink()  # as another tool's would be
    fp8convert.convert(mix, dst, requantize=True, engine="vllm")
    assert model_files(dst) == model_files(mix)


@pytest.mark.parametrize(
    ("family", "groups", "format"),
    [
        ("qwen3", [{"match": "self_attn", "scheme": "channel"}, {"scheme": "nvfp4"}], "modelopt"),
        ("qwen3_moe", [{"match": "experts", "scheme": "mxfp4"}], "fp8"),
        (
            "qwen3",
            [
                {"match": "layers.0", "scheme": "block", "block": 64, "recipe": "float"},
                {"match": "mlp", "scheme": "block", "recipe": "qwen"},
                {"scheme": "channel"},
            ],
            "compressed-tensors",
        ),
    ],
)
def test_a_stream_takes_the_rules_that_made_the_served_model(sources, dst, family, groups, format):
    source, rules = sources[family], rules_of(groups)
    fp8convert.convert(source, dst, rules=rules, format=format)
    config = read_json(dst / "config.json")
    assert_same(fp8convert.quantize_named(load(source), config, rules=rules), dst)
    assert_same(fp8convert.quantize_named(load(source), like=dst, rules=rules), dst)


@pytest.mark.parametrize("other", [{"scheme": "channel"}, {"match": "o_proj", "scheme": "channel"}])
def test_gpt_oss_has_mxfp4_experts_alone(tmp_path, dst, other):
    tiny_model("gpt_oss").save_pretrained(source := tmp_path / "source")
    experts = {"match": "experts", "scheme": "mxfp4"}
    assert_refused(source, dst, "holds only quantized experts", rules={"groups": [experts, other]})
    fp8convert.convert(source, dst, rules={"groups": [experts]})
    config = read_json(source / "config.json")
    assert_same(fp8convert.quantize_named(load(source), config, rules={"groups": [experts]}), dst)


def test_a_prediction_layer_can_have_its_own_scheme(sources, tmp_path):
    def add_layer(tensors, _):
        layer = {n: t.clone() for n, t in tensors.items() if n.startswith("model.layers.0.")}
        tensors.update({name.replace("model.", "mtp."): t for name, t in layer.items()})

    tiny_model("qwen3_next").save_pretrained(tmp_path / "plain")
    source = edited(tmp_path / "plain", tmp_path / "source", add_layer)
    groups = [{"match": "mtp", "scheme": "channel"}, {"scheme": "nvfp4"}]
    plan = fp8convert.plan(source, rules=rules_of(groups))
    assert {t.scheme for t in plan.tensors if t.name.startswith("mtp.")} == {None, "channel"}


def test_a_wildcard_takes_no_head_router_or_embedding(sources):
    plan = fp8convert.plan(
        sources["qwen3_moe"], rules=rules_of([{"match": "*", "scheme": "channel"}])
    )
    assert all("_proj" in tensor.name for tensor in plan.tensors if tensor.scheme)


def test_fused_modules_follow_the_first_group_that_names_one(sources):
    groups = [{"match": ["k_proj", "layers.1.mlp.experts.1"], "scheme": "nvfp4"}]
    plan = fp8convert.plan(sources["qwen3_moe"], rules=rules_of(groups))
    for tensor in (tensor for tensor in plan.tensors if tensor.scheme):
        is_named = re.search(r"[qkv]_proj|layers\.1\.mlp\.experts", tensor.name)
        assert tensor.scheme == ("nvfp4" if is_named else "128x128")
    assert any("these follow" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "mlp"}], 'In group 1 of the rules: It has no "scheme"'),
        ([{"match": "mlp", "scheme": "nvfp8"}], "Did you mean"),
        ([{"match": [], "scheme": "nvfp4"}], "'match' is invalid"),
        ([{"matches": "mlp", "scheme": "nvfp4"}], "unknown key 'matches'"),
        ([{"scheme": "nvfp4"}, {"match": "mlp", "scheme": "block"}], "Put that one last"),
        ([{"match": "mlp", "scheme": "bf16", "recipe": "float"}], 'bf16 has no "recipe"'),
        ([{"match": "mlp", "scheme": "nvfp4", "recipe": "float"}], "no recipe 'float'"),
        ([{"match": "mlp", "scheme": "block", "activations": "static"}], "no static activations"),
        ([{"match": "mpl", "scheme": "nvfp4"}], "'mpl' matches no weight"),
        ([{"match": "embed_tokens", "scheme": "channel"}], "stays as it is: an embedding"),
        ([{"match": "*", "scheme": "nvfp4"}, {"match": "mlp", "scheme": "mx"}], "earlier groups"),
        ([{"match": "mlp", "scheme": "nvfp4", "activations": "unit"}], "for routed experts"),
        ([{"match": ["embed_tokens", "mlp"], "scheme": "nvfp4"}], "only weights that stay"),
        ([{"scheme": "bf16"}], "quantizes nothing"),
    ],
)
def test_a_group_that_cannot_be_meant_is_refused(sources, dst, groups, message):
    assert_refused(sources["qwen3"], dst, message, rules=rules_of(groups))


def test_a_format_that_cannot_hold_a_mix_is_refused_by_name(sources, dst):
    message = "in the fp8 format: its config has one scheme for all weights"
    assert_refused(sources["qwen3"], dst, message, rules=rules_of(DENSE, format="fp8"))


def test_like_names_a_head_that_its_reference_does_not(sources, dst):
    def unname(_, config):
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["Linear"]

    source, named = sources["qwen3"], dst.parent / "named"
    fp8convert.convert(source, named, scheme="channel", quantize="lm_head")
    fp8convert.convert(source, dst, like=edited(named, dst.parent / "unnamed", unname))
    assert quantization_of(dst) == quantization_of(named)


def test_a_tied_head_is_refused(src, dst):
    rules = rules_of([{"match": "lm_head", "scheme": "nvfp4"}])
    assert_refused(src, dst, "no head of its own", rules=rules)
