"""Writing MXFP4 and NVFP4, and checking them."""

import json
import os
import shlex

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import fp8convert
from fp8convert import Fp8ConvertError, convert, dequantize, diff, plan, verify
from fp8convert.cli.app import app
from fp8convert.quant.recipes import FP4_RECIPES
from fp8convert.storage.documents import MANIFEST
from tests import golden
from tests.checkpoints import (
    DOWN,
    UP,
    assert_refused,
    contents,
    decoder,
    edited,
    load,
    quantization_of,
    raw,
    read_json,
    save,
)
from tests.models import tiny_model

MIXED = [
    {"scheme": "nvfp4"},
    {"scheme": "mxfp4"},
    {"experts": "nvfp4"},
    {"experts": "mxfp4", "recipe": "float+deepgemm-mxfp4"},
    {"experts": "mxfp4", "format": "fp8"},
    {"experts": "nvfp4", "scheme": "bf16"},
    {"experts": "block", "scheme": "nvfp4", "block": 64},
    {"experts": "nvfp4", "scheme": "mx", "format": "modelopt", "recipe": "torchao"},
    {"scheme": "nvfp4", "format": "modelopt", "recipe": "llm-compressor"},
    {"experts": "block", "scheme": "bf16"},
]


@pytest.fixture(params=[True, False], ids=["split", "fused"])
def moe(request, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "moe", save_original_format=request.param)
    return tmp_path / "moe"


@pytest.mark.parametrize(
    ("peer", "format", "endings"),
    [
        ("llmcompressor-nvfp4", None, ("_packed", "_scale", "_global_scale")),
        ("llmcompressor-mxfp4", None, ("_packed", "_scale")),
        ("modelopt-nvfp4-fused", "modelopt", ("", "_scale", "_scale_2")),
    ],
)
def test_the_real_model_has_the_peers_bytes_and_diff_names_it(smollm, dst, peer, format, endings):
    recipe = golden.FP4_PEERS[peer]["recipe"]
    tool, _, scheme = recipe.rpartition("-")
    convert(smollm, dst, scheme=scheme, recipe=tool, format=format)
    tensors = load(dst)
    names = sorted(name for name in load(smollm) if name.endswith("_proj.weight"))
    digests = [golden.digest_of_all(raw(tensors[n + end]) for n in names) for end in endings]
    assert digests == golden.FP4_PEERS[peer]["model"]
    assert diff(smollm, dst).explanations[0].recipes[0] == recipe


def test_the_search_has_a_quarter_less_error_than_the_plain_rule(smollm, tmp_path):
    errors = [
        convert(smollm, tmp_path / name, scheme="nvfp4", recipe=name).error.relative_error ** 2
        for name in ("search", "modelopt")
    ]
    assert errors[0] < 0.0067 < 0.0089 < errors[1]


@pytest.mark.parametrize("recipe", FP4_RECIPES)
@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
def test_diff_names_each_recipe_from_the_bytes(tmp_path, dst, recipe, format):
    tensors = decoder()
    tensors[DOWN][:4, :32] = torch.from_numpy(golden.fp4_edge()).view(torch.bfloat16) / 64
    src = save(tmp_path / "src", tensors, shards=3)
    if format == "modelopt" and recipe.endswith("mxfp4"):
        assert_refused(src, dst, "--format compressed-tensors", recipe=recipe, format=format)
        return
    convert(src, dst, recipe=recipe, format=format)
    (dst / "fp8convert.json").unlink()
    for options in {}, {"only": "k_proj"}, {"max_memory": "1MB", "sample": 5}:
        result = diff(src, dst, **options)
        assert result.ok
        assert recipe in result.explanations[0].recipes
    assert diff(src, dst).explanations[0].recipes == (recipe,)


@pytest.mark.parametrize("options", [one for one in MIXED if "format" not in one], ids=str)
def test_the_library_gives_back_the_values_that_we_meant(options, tmp_path, dst):
    """transformers has fused experts, so plain modules under their stored names stand in."""
    tiny_model("qwen3_moe").save_pretrained(src := tmp_path / "src")
    convert(src, dst, **{"format": "compressed-tensors"} | options)
    dequantize(dst, tmp_path / "bf16")
    stored, ours, model = load(dst), load(tmp_path / "bf16"), torch.nn.Module()
    linears = [name.removesuffix(".weight") for name in ours if name.endswith("_proj.weight")]
    for name in linears:
        parent = model
        for part in name.split(".")[:-1]:
            parent.add_module(part, getattr(parent, part, torch.nn.Module()))
            parent = getattr(parent, part)
        parent.add_module(name.split(".")[-1], torch.nn.Linear(*ours[f"{name}.weight"].mT.shape))
    apply_quantization_config(model, QuantizationConfig.model_validate(quantization_of(dst)))
    for name in linears:
        own = {n.removeprefix(f"{name}."): t for n, t in stored.items() if n.startswith(f"{name}.")}
        if scheme := getattr(model.get_submodule(name), "quantization_scheme", None):
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            assert own.keys() >= {*compressor.compression_param_names(scheme)}
            own = compressor.decompress(own, scheme)
        assert torch.equal(own["weight"].bfloat16(), ours[f"{name}.weight"]), name


@pytest.mark.parametrize("options", MIXED, ids=str)
def test_mixed_output_is_checked_reproduced_and_streamed(moe, options, tmp_path, dst):
    result = convert(moe, dst, **options)
    assert result.output_bytes == plan(moe, **options).output_bytes
    assert verify(dst, source=moe).ok
    found = diff(moe, dst)
    assert found.ok
    card = (dst / "README.md").read_text().partition("convert SRC DST")[2].split("\n")[0]
    for at, flags in enumerate((card, found.explanations[0].command.partition(" DST")[2])):
        again = tmp_path / str(at)
        run = CliRunner().invoke(app, ["convert", str(moe), str(again), *shlex.split(flags)])
        assert run.exit_code == 0, run.output
        assert diff(dst, again).ok
    model = AutoModelForCausalLM.from_pretrained(moe, dtype=torch.bfloat16)
    streamed = dict(fp8convert.quantize_named(model.state_dict(), model.config, **options))
    written = load(dst)
    assert streamed.keys() == written.keys()
    for name, tensor in written.items():
        assert (tensor.dtype, tensor.shape) == (streamed[name].dtype, streamed[name].shape)
        assert np.array_equal(raw(tensor), raw(streamed[name])), name


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_no_byte_depends_on_the_device_the_memory_or_the_ranks(tmp_path, dst, scheme):
    """`save` deals tensors out in turn, so fused siblings lie in different shards."""
    tensors = decoder(hidden=32, inner=300_000 // 32 * 32, layers=1)
    tensors[UP], tensors[DOWN] = tensors[UP].float() * 3, tensors[DOWN].half()
    src = save(tmp_path / "src", tensors, shards=3)
    first = convert(src, dst, scheme=scheme)
    for at, how in enumerate([{"max_memory": "1MB"}, {"device": "reference", "threads": 1}]):
        assert convert(src, tmp_path / str(at), scheme=scheme, **how).error == first.error
        assert contents(tmp_path / str(at)) == contents(dst)
    for rank in 2, 0, 1:
        convert(src, tmp_path / "ranks", scheme=scheme, rank=rank, world_size=3)
    assert contents(tmp_path / "ranks") == contents(dst)
    assert verify(dst, source=src, max_memory="1MB").ok


def test_a_shard_is_written_again_if_a_sibling_in_another_has_changed(src, tmp_path, dst):
    convert(src, dst, scheme="nvfp4", rank=0, world_size=3)
    convert(src, dst, scheme="nvfp4", rank=1, world_size=3)
    tensors = decoder()
    for name in (name for name in tensors if "k_proj" in name or "gate_proj" in name):
        tensors[name][77, 5] = 3
    before = {path: path.read_bytes() for path in src.glob("*.safetensors")}
    times = {path: path.stat().st_mtime_ns for path in before}
    changed = save(tmp_path / "changed", tensors, shards=3)
    for path, data in before.items():
        if (new := (changed / path.name).read_bytes()) != data:
            path.write_bytes(new)
            os.utime(path, ns=(times[path] + 10**9,) * 2)
    convert(src, dst, scheme="nvfp4", overwrite=True)
    convert(src, tmp_path / "fresh", scheme="nvfp4")
    assert contents(dst) == contents(tmp_path / "fresh")


K = "model.layers.1.self_attn.k_proj.weight"


def _unshare(tensors, _):
    """Each weight alone is still right."""
    tensors[f"{K}_global_scale"] /= 2
    tensors[f"{K}_scale"] = (tensors[f"{K}_scale"].float() / 2).to(torch.float8_e4m3fn)


def _invert(tensors, _):
    tensors.update({name: 1 / one for name, one in tensors.items() if "global" in name})


def _rename(tensors, _):
    for name in [name for name in tensors if "global" in name]:
        tensors[name.replace("global_scale", "scale_2")] = 1 / tensors.pop(name)


def _weights(config):
    return config["quantization_config"]["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("edit", "check"),
    [
        (_unshare, "global_scale"),
        (_invert, "magnitude"),
        (_rename, "config"),
        (lambda t, c: t.pop(f"{DOWN}_global_scale"), "scales"),
        (lambda t, c: t.pop(f"{DOWN}_scale"), "scales"),
        (lambda t, c: t.update({f"{DOWN}_scale": t[f"{DOWN}_scale"][:, ::2]}), "scales"),
        (lambda t, c: t.update({f"{DOWN}_scale": t[f"{DOWN}_scale"].view(torch.uint8)}), "scales"),
        (lambda t, c: t[f"{DOWN}_global_scale"].zero_(), "bad_scale"),
        (lambda t, c: t[f"{DOWN}_global_scale"].neg_(), "bad_scale"),
        (lambda t, c: t[f"{DOWN}_scale"].view(torch.uint8)[9, 3:4].fill_(0x7F), "bad_scale"),
        (lambda t, c: t[f"{DOWN}_scale"].view(torch.uint8)[9, 3:4].add_(0x80), "bad_scale"),
        (lambda t, c: _weights(c)["weights"].update(group_size=32, strategy="group"), "config"),
        (lambda t, c: _weights(c).update(format="float-quantized"), "config"),
        (lambda t, c: c.pop("quantization_config"), None),
        (lambda t, c: c["quantization_config"]["ignore"].append(DOWN[:-7]), "skip_list"),
        (
            lambda t, c: _weights(c).update(
                input_activations=_weights(c)["weights"] | {"dynamic": "local"}
            ),
            "scales",
        ),
    ],
)
def test_verify_knows_the_traps_without_the_source(src, dst, tmp_path, edit, check):
    convert(src, dst, scheme="nvfp4")
    broken = edited(dst, tmp_path / "broken", edit)
    if check is None:  # ComfyUI has the same names, and other bytes
        with pytest.raises(Fp8ConvertError, match="not understood"):
            verify(broken)
        return
    assert check in {one.check for one in verify(broken).findings if one.severity == "error"}
    assert not diff(src, broken, level="structure").ok or check == "bad_scale"


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"group_size": 32}),
        ("hf_quant_config.json", {"group_size": 32}),
        ("hf_quant_config.json", {"quant_algo": "NVFP4"}),
        ("hf_quant_config.json", {"exclude_modules": ["*down_proj"]}),
    ],
    ids=str,
)
def test_each_of_modelopts_two_files_must_fit_the_tensors(src, dst, file, change):
    convert(src, dst, scheme="nvfp4", format="modelopt")
    (dst / MANIFEST).unlink()
    assert verify(dst).ok
    document = read_json(dst / file)
    (document.get("quantization") or document["quantization_config"]).update(change)
    (dst / file).write_text(json.dumps(document))
    assert not verify(dst).ok


def test_an_input_scale_is_one_number(moe, dst, tmp_path):
    name = "model.layers.0.mlp.experts.1.up_proj.input_global_scale"
    convert(moe, dst, experts="nvfp4")
    broken = edited(dst, tmp_path / "broken", lambda t, _: t.update({name: torch.ones(7)}))
    assert "must be one number" in " ".join(one.text for one in verify(broken).findings)


def test_carried_kv_scales_need_no_flag_in_the_command_that_diff_gives(moe, dst, tmp_path):
    scales = {f"model.layers.{n}.self_attn.{k}_scale": 0.5 for n in (0, 1) for k in "kv"}
    (file := tmp_path / "kv.json").write_text(json.dumps(scales))
    convert(
        moe,
        first := tmp_path / "first",
        scheme="nvfp4",
        format="modelopt",
        kv_cache="static",
        kv_scales=file,
    )
    convert(first, dst, requantize=True, format="compressed-tensors")
    words = shlex.split(diff(first, dst).explanations[0].command)[1:]
    words[words.index("DST")] = str(again := tmp_path / "again")
    assert "--kv-cache" not in words
    assert CliRunner().invoke(app, words).exit_code == 0
    assert load(again).keys() == load(dst).keys()


def test_requantizing_mends_global_scales_that_are_not_shared(src, dst, tmp_path):
    convert(src, dst, scheme="nvfp4")
    broken = edited(dst, tmp_path / "broken", _unshare)
    convert(broken, tmp_path / "mended", requantize=True)
    assert verify(tmp_path / "mended", source=broken).ok


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    "change",
    [lambda b: b >> 4 | b << 4, lambda b: b.index_put((torch.tensor(7),), b[7] ^ 0x02)],
    ids=["swapped nibbles", "wrong codes in a row"],
)
def test_wrong_codes_fail_against_the_source(src, dst, tmp_path, scheme, change):
    convert(src, dst, scheme=scheme)
    name = f"{UP}_packed"
    broken = edited(dst, tmp_path / "broken", lambda t, _: t.update({name: change(t[name])}))
    assert not verify(broken, source=src).ok
    assert not diff(src, broken, level="close").ok
    assert diff(dst, broken).tensors[0].codes_differing > 0


@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (3, 1, 2, 1)), ({"scheme": "channel"}, (384,)), ({"scheme": "mx"}, (384, 8))],
)
def test_fp8_in_modelopts_format_has_its_shapes_and_both_files(src, tmp_path, dst, options, shape):
    convert(src, dst, format="modelopt", **options)
    assert load(dst)[f"{UP}_scale"].shape == shape
    second = read_json(dst / "hf_quant_config.json")["quantization"]
    assert second["quant_algo"] == quantization_of(dst)["quant_algo"]
    assert second.keys() >= {"group_size", "exclude_modules", "kv_cache_quant_algo"}
    convert(src, tmp_path / "usual", **options)
    assert diff(dst, tmp_path / "usual", level="values").ok
    (dst / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert not verify(dst).ok


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"experts": "nvfp4"}, "has no routed experts"),
        ({"scheme": "bf16"}, "Add --experts"),
        ({"scheme": "nvfp4", "recipe": "deepgemm"}, "Choose one of search, llm-compressor"),
        ({"scheme": "block", "recipe": "torchao-even"}, "It is for --scheme mxfp4"),
        ({"scheme": "nvfp4", "format": "fp8"}, "--format compressed-tensors"),
        ({"scheme": "nvfp4", "scale_dtype": "fp32"}, "no other scale dtype"),
        ({"scheme": "tensor", "format": "modelopt"}, "cannot write"),
        ({"scheme": "mxfp4", "format": "mxfp4"}, "gpt-oss's own"),
        ({"format": "quark"}, "There is no --format"),
    ],
    ids=str,
)
def test_a_choice_that_cannot_work_is_refused(src, dst, options, words):
    assert_refused(src, dst, words, **options)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_a_weight_with_nan_or_without_whole_groups_is_named(tmp_path, dst, scheme):
    assert_refused(save(tmp_path / "odd", decoder(inner=200)), dst, DOWN, scheme=scheme)
    tensors = decoder()
    tensors[UP][3, 7] = torch.nan
    assert_refused(save(tmp_path / "nan", tensors), dst, f"{UP} has NaN at [3, 7]", scheme=scheme)
