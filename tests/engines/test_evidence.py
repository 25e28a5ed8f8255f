"""Verdicts come from the runs in evidence.json, and say no more than those do."""

import json

import pytest

from fp8convert import Fp8ConvertError, convert, plan, verify
from fp8convert.engines.evidence import stored
from tests.checkpoints import CONFIG, UP, contents, decoder, edited, gaussian, quantization_of, save
from tools.sweep import report, tiny
from tools.sweep.outputs import MOST_USED


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


def rows(result):
    return {row.engine: row for row in result.engines}


def test_the_evidence_is_of_todays_rules_and_of_every_family():
    families = stored()["families"]
    assert sorted(families) == tiny.FAMILIES
    now = report.digest_of_rules
    stale = [name for name, entry in families.items() if entry.get("rules", now(name)) != now(name)]
    assert not stale, f"run: make sweep FAMILIES='{' '.join(stale)}'"
    assert report.table(stored()) in report.PAGE.read_text()


def test_an_unknown_family_is_untested_in_every_engine_and_gets_no_command(tmp_path, dst):
    src = save(tmp_path / "src", decoder(), config={"model_type": "novel"})
    assert "vllm is untested" in " ".join(convert(src, dst, engine="vllm").notes)
    for result in plan(src), verify(dst):
        answers = {(row.verdict, row.evidence, row.loads, row.command) for row in result.engines}
        assert answers == {("untested", "none", False, None)}
    assert "| vllm | untested | none |" in (dst / "README.md").read_text()
    assert "vllm serve" not in (dst / "README.md").read_text()
    [finding] = verify(dst, engine="vllm").findings
    assert (finding.check, finding.severity) == ("untested", "warning")


def test_llama_in_sglang_is_a_no_with_a_way_out_that_is_a_yes(tmp_path, dst):
    src = save(tmp_path / "src", decoder(), config={"model_type": "llama"})
    [warning] = convert(src, dst, format="fp8").warnings
    assert warning.startswith("sglang will misread the output: it loads wrong values")
    assert "--engine sglang" in warning
    found = rows(verify(dst))
    assert [(found[name].verdict, found[name].evidence) for name in ("vllm", "sglang")] == [
        ("yes", "ran"),
        ("no", "ran"),
    ]
    assert found["vllm"].version == stored()["engines"]["vllm"]
    assert not verify(dst, engine="sglang").ok
    assert "launch_server" not in (dst / "README.md").read_text()

    assert convert(src, tmp_path / "other", engine="sglang").format == "compressed-tensors"
    assert verify(tmp_path / "other", engine="sglang").engines[0].loads
    with pytest.raises(Fp8ConvertError, match="--engine sglang --format compressed-tensors"):
        plan(src, engine="sglang", format="fp8")


@pytest.mark.parametrize("family", [*MOST_USED, "falcon_h1", "param2moe", "bloom", "granitemoe"])
def test_the_flags_in_each_warning_give_an_output_that_the_engine_loads(family, models):
    source = tiny.saved(family, models)
    asked = (
        {},
        {"block": "64x64"},
        {"scale_dtype": "e8m0", "format": "fp8"},
        {"scheme": "FP8_DYNAMIC"},
    )
    for given, warning in ((one, text) for one in asked for text in plan(source, **one).warnings):
        if words := warning.partition("convert with ")[2].removesuffix(".").split():
            names = (flag[2:].replace("-", "_") for flag in words[::2])
            options = given | dict(zip(names, words[1::2], strict=True))
            assert plan(source, **options).engines[0].verdict in ("yes", "partly"), warning
    for engine in "vllm", "sglang", "transformers":
        if report.outcome(stored()["families"][family], engine).startswith("right"):
            [row] = plan(source, engine=engine).engines
            assert (row.verdict in ("yes", "partly"), row.evidence) == (True, "ran"), row


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
def test_vllm_has_loaded_nvfp4_with_4_bit_activations(family, format, models):
    found = plan(tiny.saved(family, models), scheme="nvfp4", activations="static", format=format)
    assert (rows(found)["vllm"].verdict, rows(found)["vllm"].evidence) == ("yes", "ran")


def test_an_engine_that_loads_only_another_scheme_gets_that(models, tmp_path):
    source = tiny.saved("beam", models)
    assert convert(source, tmp_path / "a", engine="sglang").scheme == "channel"
    convert(source, tmp_path / "b", engine="sglang", scheme="channel")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_fused_experts_that_transformers_misreads_are_warned_of(models):
    source = tiny.saved("qwen3_vl_moe", models)
    assert any("transformers will not load" in text for text in plan(source).warnings)
    assert plan(source, engine="transformers").engines[0].loads
    [row] = plan(source, engine="transformers", format="fp8").engines
    assert (row.verdict, row.loads, "as on a CPU" in row.reason) == ("partly", False, True)


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({}, {"quantize": "embed_tokens", "format": "compressed-tensors"}),
        ({"model.layers.0.mlp.novel.weight": gaussian(128, 128)}, {}),
        ({"model.layers.0.mlp.novel.weight": gaussian(128, 128)}, {"quantize": "novel"}),
    ],
)
def test_a_module_that_no_run_had_is_no_yes(tmp_path, more, options):
    assert not any(row.loads for row in plan(save(tmp_path, decoder() | more), **options).engines)


def test_another_class_than_the_runs_is_no_yes(tmp_path):
    config = {"model_type": "qwen2", "architectures": ["LlamaForCausalLM"]}
    row = rows(plan(save(tmp_path, decoder(), config=config)))["sglang"]
    assert (row.verdict, "LlamaForCausalLM" in row.reason) == ("untested", True)


def test_a_broken_checkpoint_is_no_yes(src, tmp_path, dst):
    convert(src, dst)
    broken = edited(dst, tmp_path / "broken", lambda tensors, _: tensors.pop(f"{UP}_scale_inv"))
    assert not any(row.loads for row in verify(broken).engines)


def test_experts_off_the_grid_are_no_yes_though_engines_refine_their_scales(models):
    found = rows(plan(tiny.saved("qwen3_moe", models), block="256x256"))
    assert (found["vllm"].verdict, found["sglang"].verdict) == ("no", "no")


def test_a_skip_list_that_lacks_what_the_runs_had_is_no_yes(models, tmp_path, dst):
    def as_released_before(tensors, config):
        entries = config["quantization_config"]["modules_to_not_convert"]
        entries[:] = [entry for entry in entries if ".mixer" not in entry]

    convert(tiny.saved("falcon_h1", models), dst)
    assert "model.2.mixer.in_proj" in quantization_of(dst)["modules_to_not_convert"]
    assert rows(verify(dst))["vllm"].loads
    row = rows(verify(edited(dst, tmp_path / "old", as_released_before)))["vllm"]
    assert (row.verdict, "mixer.in_proj" in row.reason) == ("untested", True)


def test_what_no_run_had_but_families_share_is_known_from_the_source(tmp_path):
    row = rows(plan(save(tmp_path, decoder(), config=CONFIG), block="32x32"))["vllm"]
    assert (row.verdict, row.evidence, row.version) == ("yes", "source", None)


def test_in_no_run_did_a_blocks_size_or_the_scales_dtype_change_the_outcome():
    for family in MOST_USED:
        for engine in "vllm", "sglang", "transformers":
            runs = stored()["families"][family][engine]
            for name in runs if isinstance(runs, dict) else ():
                base = name.removesuffix(", 64x64").removesuffix(", BF16 scales")
                assert runs[base] is not True or runs[name] is True, (family, engine, name)


def test_the_command_has_the_flags_that_the_checkpoint_needs(tmp_path):
    src = save(tmp_path / "src", decoder(), config={"model_type": "qwen3"})
    scales = {f"layers.{i}.self_attn.{kind}_scale": 0.1 for i in (0, 1) for kind in "kv"}
    (tmp_path / "kv.json").write_text(json.dumps(scales))
    (src / "tokenizer.json").rename(src / "tokenization_own.py")
    found = rows(plan(src, block="64x64", kv_cache="static", kv_scales=tmp_path / "kv.json"))
    flags = "--linear-backend triton --kv-cache-dtype fp8 --trust-remote-code"
    assert found["vllm"].command == f"vllm serve MODEL {flags}"
    assert found["vllm"].reason == f"serve it with {flags}, on a GPU newer than the A100"
    other = rows(plan(src, block="64x64", format="compressed-tensors"))["vllm"]
    assert "A100" not in other.reason  # there it has another kernel
