"""With no engine or format named, no engine that we have run misreads the output."""

import json
import re
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM

from fp8convert import Fp8ConvertError, convert, plan, quantize_named, verify
from fp8convert.engines.engines import ENGINES
from fp8convert.engines.evidence import FamilyRuns, stored
from fp8convert.storage.documents import CONFIG, STAGING
from tests.checkpoints import contents, decoder, gaussian, load, read_json, save
from tests.cli.process import run
from tools.sweep import tiny
from tools.sweep.report import REFUSED_BY_DEFAULT

LLAMA = {"model_type": "llama"}


def verdicts(result):
    return {row.engine: row.verdict for row in result.engines}


def loaded_by_transformers(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    return model


def default_runs(engine):
    for family, entry in stored()["families"].items():
        runs = FamilyRuns(ENGINES[engine], family).runs
        for setup in (setup for setup in runs if str(setup) == entry["default"]):
            yield family, setup, runs


def test_the_evidence_shows_no_misread_default_but_those_that_are_refused():
    defaults = (found for engine in stored()["engines"] for found in default_runs(engine))
    misread = {family for family, setup, runs in defaults if runs[setup].silent_fault}
    assert sorted(misread) == sorted(REFUSED_BY_DEFAULT)


def test_transformers_is_barred_only_from_what_it_would_misread():
    barred = {f: (setup, runs) for f, setup, runs in default_runs("transformers") if setup.barred}
    entries = stored()["families"].items()
    assert list(barred) == [f for f, entry in entries if "barring" in (entry.get("default") or "")]
    for family, (setup, runs) in barred.items():
        assert runs[setup._replace(barred=False)].silent_fault, family
        assert "The transformers file in the config" in runs[setup].fault.text, family


def test_llama_gets_what_sglang_gets_and_a_stream_follows(tmp_path, dst):
    source = save(tmp_path / "src", decoder(), config=LLAMA)
    result = convert(source, dst)
    assert (result.format, result.warnings) == ("compressed-tensors", ())
    convert(source, named := tmp_path / "named", engine="sglang")
    for name in CONFIG, "model.safetensors":
        assert contents(dst)[name] == contents(named)[name]
    found = verdicts(verify(dst))
    assert [found[name] for name in ("vllm", "sglang", "transformers")] == ["yes"] * 3
    assert dict(quantize_named(decoder(), LLAMA)).keys() == load(dst).keys()


@pytest.mark.parametrize(
    "options", [{"format": "fp8"}, {"block": "128"}, {"scheme": "FP8_BLOCK"}, {"recipe": "qwen"}]
)
def test_what_is_asked_for_by_name_is_written_and_verify_says_how_to_mend_it(
    tmp_path, dst, options
):
    assert convert(save(tmp_path / "src", decoder(), config=LLAMA), dst, **options).format == "fp8"
    result = verify(dst)
    [finding] = result.findings
    assert (result.ok, finding.text.startswith("sglang misreads it")) == (True, True)
    if "format" in options:
        places = {"MODEL": dst, "DST": (mended := tmp_path / "mended")}
        words = shlex.split(re.search("`fp8convert (.*)`", finding.text)[1])
        assert run(*(places.get(word, word) for word in words)).returncode == 0
        assert verify(mended, engine="sglang").engines[0].loads


def test_verify_fails_what_its_own_engine_misreads(tmp_path, dst):
    convert(save(tmp_path / "src", decoder(), config=LLAMA), dst, engine="vllm")
    assert verify(dst).ok
    manifest = read_json(dst / "fp8convert.json")
    manifest["choices"]["engine"] = "sglang"  # as earlier releases wrote it for SGLang
    (dst / "fp8convert.json").write_text(json.dumps(manifest))
    result = verify(dst)
    assert (result.ok, "converted for sglang, which misreads" in result.findings[0].text) == (
        False,
        True,
    )


def test_a_preset_that_no_serving_engine_loads_is_written_and_fails(tmp_path, dst):
    source = save(tmp_path / "src", decoder(hidden=192, inner=256), config=LLAMA)
    assert any(
        "verify` will fail" in text for text in convert(source, dst, scheme="FP8_BLOCK").warnings
    )
    assert not verify(dst).ok


@pytest.mark.parametrize(
    ("shapes", "scheme", "block"),
    [
        ({"mlp.down_proj": (256, 100)}, "channel", (1, -1)),
        ({"self_attn.kv_a_proj_with_mqa": (192, 256)}, "block", (64, 64)),  # misread at 128
        ({"self_attn.kv_a_proj_with_mqa": (576, 256)}, "block", (128, 128)),  # refused at 128
        ({"mlp.gate_up_proj": (384, 256)}, "block", (64, 64)),
    ],
)
def test_shapes_get_a_block_that_nobody_misreads(tmp_path, shapes, scheme, block):
    tensors = {f"model.layers.0.{name}.weight": gaussian(*shape) for name, shape in shapes.items()}
    result = plan(save(tmp_path, tensors, config={"model_type": "novel"}))
    assert (result.scheme, result.block) == (scheme, block)


@pytest.mark.parametrize(
    ("family", "options"), [("granitemoe", {}), ("qwen3_moe", {"scheme": "nvfp4"})]
)
def test_transformers_raises_with_the_way_out_where_it_would_misread(
    tiny_source, dst, family, options
):
    source = tiny_source(family)
    convert(source, dst, **options)
    with pytest.raises(ValueError, match=r"would load wrong values.*fp8convert dequantize"):
        AutoModelForCausalLM.from_pretrained(dst)
    result = verify(dst, source=source)
    assert (result.ok, result.findings) == (True, ())
    assert (verdicts(result)["vllm"], verdicts(result)["transformers"]) == ("yes", "no")


def test_the_card_of_a_barred_model_reproduces_it_and_names_no_library(tiny_source, tmp_path, dst):
    source = save(
        tmp_path / "src",
        load(tiny_source("granitemoe")),
        config=read_json(tiny_source("granitemoe") / CONFIG),
    )
    (source / "README.md").write_text("---\nlibrary_name: transformers\nlicense: mit\n---\n")
    convert(source, dst)
    card = (dst / "README.md").read_text()
    assert ("library_name" in card, "license: mit" in card) == (False, True)
    flags = shlex.split(re.search("fp8convert convert SRC DST(.*)", card)[1])
    assert run("convert", source, tmp_path / "again", *flags).returncode == 0
    assert contents(tmp_path / "again") == contents(dst)


def test_a_dense_model_of_a_family_with_misread_experts_is_judged_by_itself(tmp_path, dst):
    config = tiny.config_of("gemma4_text") | {"enable_moe_block": False, "num_experts": None}
    config = tiny.transformers.Gemma4TextConfig.from_dict(config)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(source := tmp_path / "src")
    assert convert(source, dst).warnings == ()
    assert verdicts(verify(dst))["transformers"] == "yes"
    ours, theirs = (
        m.model.layers[0].mlp.up_proj.weight for m in (loaded_by_transformers(dst), model)
    )
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


def test_a_model_with_no_safe_default_is_refused_with_flags_that_work(tiny_source, dst):
    with pytest.raises(Fp8ConvertError, match="For transformers, add --engine transformers"):
        convert(tiny_source("lara_mini"), dst)
    assert not dst.exists()
    convert(tiny_source("lara_mini"), dst, engine="transformers")
    assert verify(dst).ok


def test_a_static_cache_that_sglang_drops_needs_an_engine(tiny_source):
    options = {"kv_cache": "static", "kv_scales": tiny.Path(tiny.__file__).with_name("kv.json")}
    for scheme in "block", "channel":
        with pytest.raises(Fp8ConvertError, match=r"drops the scales.*add --engine vllm"):
            plan(tiny_source("qwen3"), scheme=scheme, **options)
    assert plan(tiny_source("qwen3"), engine="vllm", **options).engines[0].loads


def test_an_unfinished_run_ends_in_the_format_that_it_began_in(tmp_path, dst):
    source = save(tmp_path / "src", decoder(), shards=3, config=LLAMA)
    convert(source, whole := tmp_path / "whole", format="fp8")
    convert(source, dst, format="fp8", rank=0, world_size=2)
    assert (dst / STAGING).exists()
    assert convert(source, dst).format == "fp8"
    assert contents(dst) == contents(whole)
    with pytest.raises(Fp8ConvertError, match="To leave it as it is, name its --format fp8"):
        convert(source, dst)
    assert not convert(source, dst, format="fp8").written


def test_a_finished_output_without_the_bar_is_not_taken_for_the_default(tiny_source, dst):
    convert(source := tiny_source("granitemoe"), dst, format="fp8")
    with pytest.raises(Fp8ConvertError, match=r"config\.json .* differs.*--overwrite"):
        convert(source, dst)


def test_a_live_model_that_no_block_fits_follows_convert_to_channel(tmp_path, dst):
    config = tiny.config_of("qwen3") | {"intermediate_size": 100}
    config = tiny.transformers.Qwen3Config.from_dict(config)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "src")
    assert convert(tmp_path / "src", dst).scheme == "channel"
    shapes = (
        {n: t.shape for n, t in pairs} for pairs in (quantize_named(model), load(dst).items())
    )
    assert next(shapes) == next(shapes)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"talker_config": {}, "thinker_config": {}}, "talker.model.layers.0.mlp.up_proj"),
        ({"text_config": {}, "encoder_config": {}}, "encoder.layers.0.ff1.up_proj"),
        ({"flow_head_config": {}}, "flow_head.layers.0.mlp.fc1"),
        ({}, "codec_model.encoder.layers.0.mlp.fc1"),
        ({}, "draft_model.midlayer.mlp.up_proj"),
    ],
)
def test_a_model_beside_the_decoder_is_kept_and_listed(tmp_path, dst, config, name):
    tensors = decoder() | {f"{name}.weight": gaussian(128, 128)}
    convert(save(tmp_path / "src", tensors, config={"model_type": "novel"} | config), dst)
    assert load(dst)[f"{name}.weight"].dtype == torch.bfloat16
    assert name in read_json(dst / CONFIG)["quantization_config"]["modules_to_not_convert"]


def test_like_a_barred_model_is_barred(tiny_source, tmp_path, dst):
    convert(source := tiny_source("granitemoe"), dst)
    convert(source, again := tmp_path / "again", like=dst)
    assert read_json(again / CONFIG) == read_json(dst / CONFIG)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("cosmos3_omni", {"scheme": "tensor"}),
        ("ovis2_5", {"scheme": "nvfp4", "keep": "layers.0"}),
        ("ovis2_5", {"scheme": "channel", "keep": "layers.0", "engine": "transformers"}),
    ],
)
def test_a_misreading_of_a_formats_names_stops_every_scheme(tiny_source, family, options):
    with pytest.raises(Fp8ConvertError, match="transformers would misread"):
        plan(tiny_source(family), **options)


def test_transformers_finds_nemotrons_kept_layers_under_its_own_names(tiny_source, dst):
    convert(tiny_source("nemotron_h"), dst, scheme="channel", keep="layers.0")
    assert loaded_by_transformers(dst)(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
