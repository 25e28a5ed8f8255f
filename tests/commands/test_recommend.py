import json
import shlex
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch

import fp8convert
import fp8convert.commands.recommend as command
from fp8convert import Fp8ConvertError, convert, recommend
from fp8convert.engines import gpus
from fp8convert.engines.fitting import USUAL_SHARE
from tests.checkpoints import load
from tests.models import add_tokenizer, tiny_model
from tools.sweep import tiny
from tools.sweep.outputs import MOST_USED

TEXT = "The mix is chosen on these few words, one token for each of their bytes. " * 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, built = tmp_path_factory.mktemp("recommend") / "my model", tiny_model("qwen3")
    built.model.layers[1].mlp.down_proj.weight.data *= 16
    built.save_pretrained(folder)
    add_tokenizer(folder)
    folder.with_name("text.txt").write_text(TEXT)
    return folder


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def options_of(flags):
    return {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}


def with_memory(monkeypatch, name, usable, count=1):
    """This machine gets GPUs that leave so many bytes for the weights and the cache."""
    gpu = replace(gpus.gpu_named(name), memory=int(usable / USUAL_SHARE))
    monkeypatch.setattr(command, "local_gpus", lambda: (gpu, count))


@pytest.mark.parametrize("family", MOST_USED)
def test_each_choice_for_the_most_used_families_plans_and_was_not_seen_to_fail(family, tmp_path):
    source = tiny.saved(family, tmp_path)
    planned = set()
    for advice in recommend(source).advice:
        assert advice.recommended.verdict == "yes", advice
        assert advice.recommended.convert
        planned |= {choice.flags for choice in advice.choices if choice.convert and choice.serve}
    # Where experts have no NVFP4, that choice would be the larger one.
    assert (len(planned) == 1) == (family in ("gpt_oss", "gemma4", "qwen3_vl_moe"))
    for flags in planned:
        engines = fp8convert.plan(source, **options_of(flags)).engines
        assert next(one.verdict for one in engines if one.engine == "vllm") == "yes", flags


def test_the_printed_commands_write_the_predicted_sizes(model):
    (advice,) = recommend(model, gpu="RTX 5090").advice
    assert [(choice.name, choice.precision, choice.computes) for choice in advice.choices] == [
        ("bf16", "W16A16", "yes"),
        ("FP8", "W8A8", "yes"),
        ("NVFP4", "W4A16", "no"),
        ("NVFP4 W4A4", "W4A4", "yes"),
    ]
    assert advice.choices[0].weight_bytes == size_of(model)
    for choice in advice.choices[1:]:
        _, _, source, folder, *flags = shlex.split(choice.convert)
        assert shlex.split(choice.serve)[:3] == ["vllm", "serve", folder]
        text = {"calibration_text": model.with_name("text.txt")} if "static" in flags else {}
        result = convert(source, folder, **options_of(flags), **text)
        assert size_of(model.parent / folder) == choice.weight_bytes
        assert result.precision == choice.precision
        assert (
            f"**Precision:** {choice.precision}"
            in (model.parent / folder / "README.md").read_text()
        )
        assert any("--activations static" in n for n in result.notes) == (choice.name == "NVFP4")


def test_an_ampere_gpu_only_stores_fp8(model):
    best = recommend(model, gpu="A100-80GB").advice[0].recommended
    assert (best.name, best.precision, best.computes) == ("FP8", "W8A16", "no")


@pytest.mark.parametrize(("name", "expected"), [("H100", "NVFP4"), ("B200", "NVFP4 W4A4")])
def test_fp4_is_taken_where_fp8_leaves_too_little(model, monkeypatch, name, expected):
    sizes = {c.name: c.weight_bytes for c in recommend(model, gpu=name).advice[0].choices}
    config = json.loads((model / "config.json").read_text())
    token = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    with_memory(monkeypatch, name, sizes["NVFP4"] + 2100 * token)
    (advice,) = recommend(model).advice
    assert advice.recommended.name == expected
    assert advice.recommended.tokens == pytest.approx(2100, abs=20)
    assert advice.recommended.serve.endswith("--max-model-len 2048")


def test_if_nothing_fits_it_says_how_many_gpus_would_and_takes_them_if_they_are_here(
    tmp_path, monkeypatch
):
    model = tiny.saved("llama", tmp_path)
    with_memory(monkeypatch, "H100", usable := 3_500_000)  # 2,048 tokens take 4.2 MB
    (advice,) = recommend(model).advice
    assert advice.recommended is None
    assert advice.why.endswith("--gpus 2.")
    assert not any(choice.serve for choice in advice.choices)
    with_memory(monkeypatch, "H100", usable, count=8)
    assert "--tensor-parallel-size 2" in recommend(model).advice[0].recommended.serve


def test_heads_that_do_not_divide_are_not_recommended(model):
    (advice,) = recommend(model, gpu="H100", gpus=5).advice
    assert advice.recommended is None
    assert all("do not divide" in choice.reason for choice in advice.choices)
    assert advice.why.endswith("--gpus 1.")


def test_a_quantized_source_is_served_as_it_is_or_requantized(model, dst):
    convert(model, dst)
    (advice,) = recommend(dst, gpu="H100").advice
    assert (advice.recommended.convert, advice.recommended.serve) == (None, f"vllm serve {dst}")
    assert advice.choices[1].flags == ("--requantize", "--scheme", "nvfp4")


def test_an_fp4_source_that_the_engine_does_not_load_is_offered_in_fp8(model, dst):
    convert(model, dst, scheme="nvfp4")
    best = recommend(dst, gpu="H100", engine="lmdeploy").advice[0].recommended
    assert best.flags == ("--requantize", "--scheme", "block", "--engine", "lmdeploy")


def test_only_a_folder_that_needs_no_change_is_served_as_it_is(model, dst, monkeypatch):
    convert(model, dst)
    monkeypatch.setenv("HOME", str(dst.parent))
    assert recommend(f"~/{dst.name}", gpu="H100").advice[0].recommended.serve == f"vllm serve {dst}"
    for source, options in (dst / "model.safetensors", {}), (dst, {"keep": "down_proj"}):
        assert recommend(source, gpu="H100", **options).advice[0].recommended.convert


def test_what_an_engine_does_not_load_is_shown_and_not_taken(model):
    (advice,) = recommend(model, gpu="H100", engine="lmdeploy").advice
    assert [choice.verdict for choice in advice.choices] == ["yes", "yes", "no"]
    assert advice.recommended.serve.startswith("lmdeploy serve")


def test_without_a_size_torch_is_not_imported(model):
    code = "import fp8convert, sys; fp8convert.recommend(sys.argv[1]); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, model], check=True)


def mix_of(model, size, file, **options):
    text = model.with_name("text.txt")
    return recommend(model, size=size, write_rules=file, text=text, **options).mix


def test_the_mix_fits_its_size_and_has_less_kl_than_keeping_groups_in_bf16(model, tmp_path):
    text, file = model.with_name("text.txt"), tmp_path / "mix.json"
    kept = fp8convert.sensitivity(model, text=text, scheme="nvfp4", budget="20%")
    convert(model, tmp_path / "kept", scheme="nvfp4", keep=kept.keep)
    mix = mix_of(model, size := size_of(tmp_path / "kept"), file, engine="vllm")
    convert(model, tmp_path / "mix", rules=file)
    assert size_of(tmp_path / "mix") == mix.weight_bytes <= size
    assert "model.layers.1.mlp.down_proj.weight_packed" not in load(tmp_path / "mix")
    assert fp8convert.verify(tmp_path / "mix", source=model, engine="vllm").ok
    measured = fp8convert.eval(tmp_path / "mix", source=model, text=text, activations=True).kl
    assert (
        measured < fp8convert.eval(tmp_path / "kept", source=model, text=text, activations=False).kl
    )


@pytest.mark.parametrize(("share", "static"), [*product([0, 0.5, 0.95], [None]), (0.1, "static")])
def test_any_size_from_nvfp4s_up_to_bf16s_is_kept_to(model, tmp_path, share, static):
    sizes = [choice.weight_bytes for choice in recommend(model, gpu="B200").advice[0].choices]
    least = sizes[3 if static else 2]
    size, file = int(least + share * (sizes[0] - least)), tmp_path / "mix.json"
    mix = mix_of(model, size, file, max_tokens=16, activations=static, gpu="B200")
    assert ("W4A4" in mix.precision) == bool(static)
    text = {"calibration_text": model.with_name("text.txt")} if static else {}
    convert(model, tmp_path / "mix", rules=file, **text)
    assert 0.85 * size < size_of(tmp_path / "mix") == mix.weight_bytes <= size


def test_the_file_alone_keeps_what_keep_names(model, tmp_path):
    mix_of(model, "1.9MB", file := tmp_path / "mix.json", max_tokens=8, keep="layers.0.self_attn")
    convert(model, tmp_path / "mix", rules=file)
    assert load(tmp_path / "mix")["model.layers.0.self_attn.o_proj.weight"].dtype == torch.bfloat16


def test_a_mix_is_never_larger_than_a_source_in_bf16_or_a_quantized_one(model, tmp_path, dst):
    file, text = tmp_path / "mix.json", {"max_tokens": 8}
    convert(model, dst)
    with pytest.raises(Fp8ConvertError, match="quantized already"):
        recommend(dst, size="2.5MB", write_rules=file, **text)
    tiny_model("qwen3").float().save_pretrained(fp32 := tmp_path / "fp32")
    add_tokenizer(fp32)
    assert recommend(fp32, gpu="H100").advice[0].choices[0].name == "fp32"
    with pytest.raises(Fp8ConvertError, match="Add --round-to-bf16"):
        recommend(fp32, size="2.8MB", write_rules=file, **text)
    mix = recommend(fp32, size="2.8MB", write_rules=file, round_to_bf16=True, **text).mix
    assert "--round-to-bf16" in mix.convert
    assert 2_500_000 < mix.weight_bytes <= 2_800_000


def test_only_an_unedited_file_of_its_own_is_replaced(model, tmp_path):
    file = tmp_path / "mix.json"
    for size in "1.5MB", "1.6MB":
        mix_of(model, size, file, max_tokens=8)
    file.write_text(edited := file.read_text().replace("channel", "tensor"))
    with pytest.raises(Fp8ConvertError, match="not replaced"):
        mix_of(model, "1.5MB", file)
    assert file.read_text() == edited


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "40"}, "needs --write-rules"),
        ({"size": "40", "write_rules": "mix.json"}, "with every group in NVFP4"),
        ({"size": "40GB", "write_rules": "mix.json"}, "fits in 40.0 GB as it is"),
        ({"write_rules": "mix.json", "max_tokens": 9}, "--write-rules and --max-tokens are for"),
        ({"gpu": "H1000"}, "not a known GPU"),
        ({"gpus": 0}, "--gpus is 0"),
        ({"keep": "nothing"}, "nothing"),
        ({"rules": {"groups": [{"scheme": "mx"}]}}, "which `recommend` chooses"),
    ],
)
def test_bad_options_are_refused(model, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Fp8ConvertError, match=message):
        recommend(model, **options)
    assert not list(tmp_path.iterdir())
