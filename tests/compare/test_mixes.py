"""`diff` and `verify --source` on checkpoints whose groups have their own schemes and recipes."""

import json
import shlex
import shutil

import pytest
import torch

from fp8convert import Fp8ConvertError, convert, diff, verify
from fp8convert.storage.documents import MANIFEST
from tests.checkpoints import contents, decoder, edited, save
from tests.cli.process import run
from tests.models import tiny_model

LAYER = "model.layers"
GROUPS = [
    {"match": "layers.0.mlp.experts", "scheme": "nvfp4", "recipe": "modelopt"},
    {"match": "layers.1.mlp.experts", "scheme": "nvfp4", "recipe": "torchao"},
    {"match": "layers.0.self_attn.o_proj", "scheme": "mxfp4", "recipe": "modelopt"},
    {"match": "layers.1.self_attn.o_proj", "scheme": "block", "recipe": "deepgemm"},
    {"match": "layers.0.self_attn", "scheme": "block", "recipe": "ue8m0"},
    {"match": "lm_head", "scheme": "tensor", "recipe": "float"},
    {"scheme": "channel", "recipe": "transformers"},
]
# A weight of each group, its module and its recipe.
MEMBERS = [
    (f"{LAYER}.0.mlp.experts.2.up_proj", f"{LAYER}.0.mlp.experts", "modelopt-nvfp4"),
    (f"{LAYER}.1.mlp.experts.1.down_proj", f"{LAYER}.1.mlp.experts", "torchao-nvfp4"),
    (f"{LAYER}.0.self_attn.o_proj", None, "modelopt-mxfp4"),
    (f"{LAYER}.1.self_attn.o_proj", None, "deepgemm"),
    (f"{LAYER}.0.self_attn.k_proj", None, "ue8m0"),
    ("lm_head", None, "float"),
    (f"{LAYER}.1.self_attn.v_proj", None, "transformers"),
]


def mixed(source, folder, groups, **options):
    convert(source, folder, rules={"format": "compressed-tensors", "groups": groups}, **options)
    return folder


def shards(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith("safetensors")}


def rerun(command, folder):
    assert run(*shlex.split(command.replace("DST", str(folder)))[1:]).returncode == 0
    return shards(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("mixes"), tiny_model("qwen3_moe")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))
    model.save_pretrained(folder / "src")
    return folder / "src", mixed(folder / "src", folder / "mix", GROUPS)


def test_each_groups_recipe_is_found_and_the_command_gives_the_mix_again(models, dst):
    result = diff(*models)
    (explanation,) = result.explanations
    assert (result.ok, "exact conversion" in result.summary) == (True, True)
    assert len(explanation.groups) == len(GROUPS)
    for weight, module, recipe in MEMBERS:
        (group,) = (group for group in explanation.groups if (module or weight) in group.modules)
        assert recipe in group.recipes
        assert f"{group.recipes[0]} for " in explanation.text
    assert rerun(explanation.command, dst) == shards(models[1])


def test_the_recipes_come_from_the_bytes_and_not_from_the_manifest(models, dst):
    (shutil.copytree(models[1], dst) / MANIFEST).unlink()
    result = diff(dst, models[0])
    (explanation,) = result.explanations
    assert (result.ok, explanation.command) == (True, None)
    assert explanation.groups == diff(*models).explanations[0].groups
    with pytest.raises(Fp8ConvertError, match="made with several recipes"):
        convert(models[0], dst.parent / "like", like=dst, like_base=models[0])


def test_a_mix_with_a_recipe_for_each_element_has_one_recipe_option(models, tmp_path, dst):
    groups = [{"match": "o_proj", "scheme": "channel"}, {"match": "experts", "scheme": "nvfp4"}]
    mixed(models[0], dst, [*groups, {"scheme": "block"}], recipe="deepgemm+torchao-nvfp4")
    (explanation,) = diff(models[0], dst).explanations
    assert explanation.recipes == ("deepgemm+torchao-nvfp4",)
    assert rerun(explanation.command, tmp_path / "again") == shards(dst)
    assert diff(models[0], dst, recipe="deepgemm+torchao-nvfp4").ok
    assert not diff(*models, recipe="deepgemm+torchao-nvfp4", level="close").ok


def test_a_small_group_that_the_sample_misses_gets_its_recipe(tmp_path, dst):
    source = save(tmp_path / "src", decoder(hidden=128, inner=128, layers=40))
    rare = {"match": "layers.17.mlp.down_proj", "scheme": "block", "recipe": "deepgemm"}
    result = diff(source, mixed(source, dst, [rare, {"scheme": "block"}]))
    usual, found = result.explanations[0].groups
    assert (result.ok, usual.recipes[0], len(usual.modules)) == (True, "ue8m0", 279)
    assert ("deepgemm" in found.recipes, found.modules) == (True, (f"{LAYER}.17.mlp.down_proj",))


def test_one_weight_with_two_recipes_is_not_reproduced(tmp_path, dst):
    name = f"{LAYER}.0.mlp.up_proj.weight"
    source = save(tmp_path / "src", decoder(hidden=1024, inner=1024, layers=1))
    convert(source, dst, recipe="lmdeploy")
    convert(source, tmp_path / "other", recipe="deepgemm-cuda")
    other = {}
    edited(tmp_path / "other", tmp_path / "unused", lambda tensors, _: other.update(tensors))

    def splice(tensors, _):
        tensors[name][512:] = other[name][512:]
        tensors[f"{name}_scale_inv"][4:] = other[f"{name}_scale_inv"][4:]

    result = diff(source, edited(dst, tmp_path / "spliced", splice), max_memory="1MB")
    assert [tensor.name for tensor in result.tensors if result.fails(tensor)] == [name]
    assert result.explanations[0].recipes == ()


@pytest.mark.parametrize("weight", [weight for weight, _, _ in MEMBERS])
def test_a_damaged_weight_fails_in_any_group_and_no_other_does(models, tmp_path, weight):
    def flip_signs(tensors, _):
        codes = tensors.get(f"{weight}.weight_packed", tensors.get(f"{weight}.weight"))
        codes.view(torch.uint8)[3, :8] ^= 0x80

    source, name = models[0], f"{weight}.weight"
    broken = edited(models[1], tmp_path / "broken", flip_signs)
    for sound in models:
        result = diff(sound, broken)
        assert [(t.name, t.verdict) for t in result.tensors if result.fails(t)] == [
            (name, "different")
        ]
    errors = [
        found for found in verify(broken, source=source).findings if found.severity == "error"
    ]
    assert [(found.check, found.tensor) for found in errors] == [("source", name)]


def test_a_sample_of_a_mix_and_a_source_behind_two(models, dst):
    source, mix = models
    assert all(diff(source, mix, sample=6, seed=seed).ok for seed in range(3))
    assert diff(source, mix, only=["lm_head", "gate_proj"]).ok
    convert(source, dst, scheme="nvfp4", format="compressed-tensors")
    result = diff(mix, dst, source=source, level="close")
    assert result.ok
    assert [len(found.groups) for found in result.explanations] == [len(GROUPS), 0]


def test_a_requantized_mix_is_explained_by_its_source(models, dst):
    groups = [{"match": "layers.1.self_attn", "scheme": "mxfp4"}]
    mixed(models[1], dst, groups, requantize=True)
    assert "its requantization" in diff(models[1], dst).summary
    assert verify(dst, source=models[1]).ok


@pytest.mark.parametrize(
    ("other", "claim"),
    [
        ({"scheme": "channel"}, "is quantized as 128x128 in A, and as channel in B."),
        ({"scheme": "block", "block": 64}, "is quantized as 128x128 in A, and as 64x64 in B."),
        ({"scheme": "nvfp4"}, "is F8_E4M3 with F32 scales in A, and F4 with F8_E4M3 scales in B."),
    ],
)
def test_a_module_whose_scheme_differs_between_two_mixes_is_named(src, tmp_path, other, claim):
    """Both have the same list of schemes, and only their places differ."""
    a, b = (
        mixed(
            src,
            tmp_path / str(n),
            [other | {"match": f"{n}.self_attn.o_proj"}, {"scheme": "block"}],
        )
        for n in (0, 1)
    )
    result = diff(a, b, level="structure")
    assert not result.ok
    first, second = sorted(result.structure, key=lambda found: found.tensor)
    assert first.tensor.startswith(f"{LAYER}.0.self_attn.o_proj")
    assert second.text == f"{second.tensor} {claim}"
    assert second.tensor.startswith(f"{LAYER}.1.self_attn.o_proj")


def test_implausible_weights_are_found_in_the_smaller_part_of_a_mix(models, tmp_path):
    def shrink(tensors, _):
        for name in [name for name in tensors if name.endswith("weight_global_scale")]:
            tensors[name] *= 1e4

    mixed(
        models[0], tmp_path / "mix", [{"match": "o_proj", "scheme": "nvfp4"}, {"scheme": "block"}]
    )
    findings = verify(edited(tmp_path / "mix", tmp_path / "broken", shrink)).findings
    assert [found.text[:22] for found in findings if found.check == "magnitude"] == [
        "FP4 weights are mostly"
    ]


def test_every_report_describes_the_mix(models, tmp_path):
    reports = {kind: tmp_path / kind for kind in ("junit", "markdown", "html")}
    flags = [word for kind, path in reports.items() for word in (f"--{kind}", path)]
    screen = run("diff", *models, *flags).stdout
    assert " match the recipe, " in screen
    for text in screen, *(path.read_text() for path in reports.values()):
        assert "torchao-nvfp4 for 12 weights in nvfp4" in text
    assert "\n`A mix of recipes" in reports["markdown"].read_text()  # its names are no markup
    groups = json.loads(run("diff", *models, "--json").stdout)["explanations"][0]["groups"]
    assert {group["scheme"] for group in groups} == {
        "nvfp4",
        "mxfp4",
        "128x128",
        "tensor",
        "channel",
    }


def test_modules_whose_activations_differ_between_two_mixes_are_named(src, tmp_path, dst):
    def weights_only(group):
        def edit(_, config):
            config["quantization_config"]["config_groups"][group]["input_activations"] = None

        return edited(dst, tmp_path / group, edit)

    mixed(src, dst, [{"match": "o_proj", "scheme": "channel"}, {"scheme": "block"}])
    result = diff(weights_only("group_0"), weights_only("group_1"))
    assert (result.ok, len(result.structure)) == (False, 14)
    assert all(" activations that are " in found.text for found in result.structure)


def test_a_skip_list_that_names_a_quantized_module_fails_unless_both_sides_have_it(models, dst):
    def skip(_, config):
        config["quantization_config"]["ignore"].append(f"{LAYER}.0.self_attn.o_proj")

    edited(models[1], dst, skip)
    for sound in models:
        result = diff(sound, dst)
        assert (result.ok, {found.kind for found in result.structure}) == (False, {"skip_list"})
    both = diff(dst, dst)
    assert (both.ok, "o_proj" in both.warnings[0]) == (True, True)
