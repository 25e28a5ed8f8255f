"""A skip list or targets fail a plain check only if they are wrong."""

import re

import pytest
import torch
from compressed_tensors.utils.match import is_match
from transformers import AutoModelForCausalLM

from fp8convert import Fp8ConvertError, convert, dequantize, diff, plan, verify
from fp8convert.engines.engines import ENGINES
from fp8convert.engines.matching import Module
from tests.checkpoints import decoder, edited, gaussian, quantization_of, save
from tests.models import tiny_model
from tools.sweep import tiny

MLP = "re:.*mlp.*_proj$"
CT = "compressed-tensors"
MLPS = [f"model.layers.{i}.mlp.{part}_proj" for i in (0, 1) for part in ("gate", "up", "down")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A source, and its conversion with only the MLPs in FP8."""
    folder = tmp_path_factory.mktemp("targets")
    tiny_model("qwen3").save_pretrained(folder / "src")
    convert(folder / "src", folder / "mlps", format=CT, keep="self_attn")
    return folder / "src", folder / "mlps"


def targeting(*groups, ignore=()):
    def edit(_, config):
        quantization = config["quantization_config"]
        group = quantization["config_groups"]["group_0"]
        quantization["config_groups"] = {
            f"group_{i}": group | {"targets": targets} for i, targets in enumerate(groups)
        }
        quantization["ignore"] = list(ignore)

    return edit


def verdicts(result):
    return {row.engine: row.verdict for row in result.engines}


def loads_in_transformers(folder, scratch):
    """Whether its own load gives the logits of the values in the files."""
    dequantize(folder, scratch)
    tokens = torch.arange(8)[None]
    right = AutoModelForCausalLM.from_pretrained(scratch)(tokens).logits.float()
    try:
        model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        logits = model(tokens).logits.float()
    except RuntimeError:
        return False
    return not any(info.values()) and bool((logits - right).norm() < 0.2 * right.norm())


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (targeting([MLP]), None),
        (targeting(MLPS[:3], [r"re:model\.layers\.1\.mlp\.\w+_proj"]), None),
        (targeting(["re:.*_proj$"], ignore=["re:.*self_attn"]), None),
        (targeting(MLPS[:-1]), f"no group of the config targets {MLPS[-1]}, which is FP8"),
        (targeting(MLPS[1:]), "targets some parts of model.layers.0.mlp.gate_up_proj"),
        (targeting(["re:.*(gate_up|down)_proj"]), "by transformers, no group of the config"),
        (targeting(["re:mlp"]), "no group of the config targets"),
        (targeting([MLP, "re:.*o_proj"]), "misses model.layers.0.self_attn.o_proj"),
        (targeting([MLP], ignore=MLPS[-1:]), f"matches {MLPS[-1]}, which is FP8"),
    ],
)
def test_targets_pass_where_transformers_loads_the_right_model(models, tmp_path, edit, fault):
    source, folder = models[0], edited(models[1], tmp_path / "edited", edit)
    result = verify(folder)
    assert result.ok == loads_in_transformers(folder, tmp_path / "bf16") == (fault is None)
    assert result.ok == diff(source, folder).ok
    assert fault in result.findings[0].text if fault else result.findings == ()


@pytest.mark.parametrize("target", [MLP, "re:mlp", "re:model", "up_proj", MLPS[1], "model.layers"])
def test_a_target_matches_as_in_the_library(target):
    for engine in "vllm", "transformers":
        ours = ENGINES[engine].formats[CT].targets([target])
        for name in MLPS:
            assert ours(Module(name, (name,))) == is_match(name, torch.nn.Linear(1, 1), target)


def test_a_module_that_is_neither_targeted_nor_ignored_stops_only_some_engines(models, tmp_path):
    folder = edited(models[1], tmp_path / "edited", targeting([MLP]))
    found = verdicts(result := verify(folder))
    assert [name for name in found if found[name] == "yes"] == ["vllm", "transformers"]
    assert (result.engines[0].evidence, found["sglang"]) == ("source", "no")
    assert verify(folder, engine="vllm").findings == ()
    refused = verify(folder, engine="sglang")
    assert (refused.ok, "neither targeted nor ignored" in refused.findings[0].text) == (False, True)
    listed = targeting([MLP], ignore=quantization_of(models[1])["ignore"])
    [row] = verify(edited(models[1], tmp_path / "listed", listed), engine="sglang").engines
    assert (row.verdict, "from a group that targets Linear" in row.reason) == ("no", True)
    convert(models[0], rows := tmp_path / "rows", format=CT, scheme="channel", keep="self_attn")
    assert verify(edited(rows, tmp_path / "named", listed), engine="sglang").engines[0].loads


@pytest.mark.parametrize(("keep", "fault"), [("self_attn", None), ("mlp", "no group")])
def test_targets_may_name_the_experts(tmp_path, dst, keep, fault):
    convert(tiny.saved("qwen3_moe", tmp_path), dst, format=CT, scheme="channel", keep=keep)
    ignore = quantization_of(dst)["ignore"] if fault else ()
    result = verify(edited(dst, tmp_path / "edited", targeting([MLP], ignore=ignore)))
    assert fault in result.findings[0].text if fault else result.findings == ()


@pytest.mark.parametrize("groups", [[[MLP]], [MLPS[:3], MLPS[3:]]])
@pytest.mark.parametrize("options", [{}, {"keep": "down_proj"}, {"quantize": "o_proj"}])
def test_like_keeps_the_references_targets_only_while_they_are_true(
    models, tmp_path, dst, groups, options
):
    reference = edited(models[1], tmp_path / "reference", targeting(*groups))
    convert(models[0], dst, like=reference, **options)
    assert (quantization_of(dst) == quantization_of(reference)) == (not options)
    assert verify(dst, source=models[0]).findings == ()
    assert loads_in_transformers(dst, tmp_path / "bf16")


def test_like_for_an_engine_that_refuses_the_targets_names_the_way_out(models, tmp_path):
    reference = edited(models[1], tmp_path / "reference", targeting([MLP]))
    with pytest.raises(Fp8ConvertError, match=r"neither targeted nor ignored\. --like copies"):
        plan(models[0], like=reference, engine="sglang")


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("git", "sglang"),
        ("cosmos3_edge", "lmdeploy"),
        ("mistral_large4", "lmdeploy"),
    ],
)
def test_a_right_list_that_one_engine_misreads_fails_only_for_that_engine(
    tmp_path, dst, family, engine
):
    convert(source := tiny.saved(family, tmp_path), dst)
    result = verify(dst)
    assert (result.ok, diff(source, dst).ok, verdicts(result)[engine]) == (True, True, "no")
    named = verify(dst, engine=engine)
    assert (named.ok, {one.check for one in named.findings}) == (False, {"skip_list"})


def test_that_holds_for_what_a_user_keeps_but_not_for_an_entry_that_is_wrong(tmp_path, dst):
    mtp = "mtp.layers.0.mlp.down_proj"
    source = save(tmp_path / "src", decoder() | {f"{mtp}.weight": gaussian(256, 384)})
    with pytest.raises(Fp8ConvertError, match="For all engines, keep both modules"):
        convert(source, dst, keep="model.layers.0")
    assert convert(source, tmp_path / "both", keep="layers.0").written
    convert(source, dst, keep="model.layers.0", format="fp8")
    assert (verify(dst).ok, diff(source, dst).ok) == (True, True)
    for entry in mtp, "mtp", "down_proj":

        def add(_, config, entry=entry):
            config["quantization_config"]["modules_to_not_convert"].append(entry)

        assert not verify(edited(dst, tmp_path / entry, add)).ok


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (targeting([MLP], ignore=["re:(.*)*z"]), "skip list's entry 're:(.*)*z' is a regular"),
        (targeting(["re:(.*)*z"]), "config's target 're:(.*)*z' is a regular"),
        (targeting(["re:("]), "config's target 're:(' is no regular expression"),
    ],
)
def test_an_entry_that_cannot_be_matched_is_a_finding(models, tmp_path, edit, text):
    result = verify(edited(models[1], tmp_path / "edited", edit), engine="vllm")
    assert (result.ok, text in result.findings[0].text) == (False, True)


def test_so_is_one_in_the_fp8_format_and_in_rules_it_is_an_error(src, tmp_path, dst):
    def add(_, config):
        config["quantization_config"]["modules_to_not_convert"].append("(.*)*z")

    convert(src, dst)
    finding = verify(edited(dst, tmp_path / "edited", add)).findings[0]
    assert (finding.severity, finding.tensor) == ("error", "(.*)*z")
    with pytest.raises(Fp8ConvertError, match=re.escape("'re:(.*)*z' is a regular expression")):
        plan(src, format=CT, rules={"also_skip": ["re:(.*)*z"]})
