import json
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from typer.testing import CliRunner

from fp8convert import Fp8ConvertError, convert, diff, plan, verify
from fp8convert.cli.app import app
from tests.checkpoints import (
    CONFIG,
    DOWN,
    UP,
    assert_quantized,
    assert_refused,
    contents,
    decoder,
    edited,
    gaussian,
    load,
    quantization_of,
    read_json,
    save,
)
from tests.models import tiny_model

SOURCES = {
    "128x128": (128, 128),
    "32x32": (32, 32),
    "channel": (1, -1),
    "tensor": (-1, -1),
    "mx": (1, 32),
}


def values_of(tensors, name, block):
    """code * scale in fp32, by torch alone."""
    codes = tensors[name]
    scales = tensors.get(f"{name}_scale_inv", tensors.get(f"{name}_scale"))
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(1, 1) if scales.dim() < 2 else scales
    for axis, side in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(side if side > 0 else codes.shape[axis], axis)
    return codes.float() * scales[..., : codes.shape[-2], : codes.shape[-1]]


def fp8_names(tensors):
    return {name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn}


def lies_inside(small, large):
    return all(b == -1 or 0 < a <= b for a, b in zip(small, large, strict=True))


@pytest.fixture
def release(src, tmp_path):
    convert(src, tmp_path / "release", recipe="float")
    return tmp_path / "release"


@pytest.mark.parametrize("recipe", ["ue8m0", "float"])
@pytest.mark.parametrize("to", SOURCES)
@pytest.mark.parametrize("of", SOURCES)
def test_any_scheme_goes_to_any_other_with_its_codes_kept_or_as_the_reference_gives_them(
    tmp_path, dst, of, to, recipe
):
    tensors = decoder(layers=1)
    tensors[DOWN] = gaussian(1300, 450)  # ragged, and in several strips
    src = save(tmp_path / "src", tensors, config={})
    theirs = "ue8m0" if of == "mx" else recipe
    convert(src, first := tmp_path / "first", block=of, recipe=theirs)
    result = convert(first, dst, requantize=True, block=to, max_memory="1MB")
    before, after = load(first), load(dst)
    assert fp8_names(after) == fp8_names(before)
    assert result.recipe == ("ue8m0" if to == "mx" else theirs)
    keeps = lies_inside(SOURCES[to], SOURCES[of]) and result.recipe == theirs
    same = True
    for name in fp8_names(before):
        values = values_of(before, name, SOURCES[of])
        if keeps:
            assert torch.equal(after[name].view(torch.uint8), before[name].view(torch.uint8))
        else:
            assert_quantized(after, name, values, SOURCES[to], result.recipe)
        same &= torch.equal(values_of(after, name, SOURCES[to]), values)
    assert result.error.exact == same
    assert same or not keeps
    assert {one.check for one in verify(dst, source=first).findings} <= {"engine"}  # it is ragged
    assert diff(first, dst).ok
    assert diff(dst, first).ok


def test_float_scales_become_powers_of_two_from_the_fp32_values_and_the_error_is_told(release, dst):
    result = convert(release, dst, requantize=True)
    assert "--recipe float keeps them" in " ".join(result.notes)
    before, after, error, norm = load(release), load(dst), 0, 0
    for name in fp8_names(before):
        assert_quantized(after, name, values := values_of(before, name, (128, 128)))
        error += (values_of(after, name, (128, 128)) - values).square().sum()
        norm += values.square().sum()
    assert quantization_of(dst)["scale_fmt"] == "ue8m0"
    assert result.error.relative_error == pytest.approx((error / norm).sqrt().item(), rel=0.03)
    assert f"Error added: {result.error.describe()}" in (dst / "README.md").read_text()
    assert (dst / "README.md").read_text().count("in FP8\n") == 1


def test_one_changed_value_outside_the_sample_is_not_called_exact(tmp_path, dst):
    weight = torch.ones(256, 256, dtype=torch.bfloat16)
    weight[128:, 128:] = 2.0**-20  # underflows once it shares a scale with the ones
    weight[::61] = 0
    convert(save(tmp_path / "src", {UP: weight}), tmp_path / "first")
    error = convert(tmp_path / "first", dst, requantize=True, block=256).error
    assert (error.exact, error.relative_error) == (False, 0)
    assert "other values changed in 1 weight, " in (dst / "README.md").read_text()


def test_a_change_of_format_keeps_every_byte_and_the_library_loads_the_same_values(tmp_path, dst):
    tiny_model("qwen3").save_pretrained(tmp_path / "src")
    convert(tmp_path / "src", first := tmp_path / "first", recipe="qwen", keep="layers.1.mlp")
    result = convert(first, dst, requantize=True, format="compressed-tensors")
    assert result.error.exact
    assert "every value is unchanged" in (dst / "README.md").read_text()
    loading = CompressedTensorsConfig(run_compressed=False)
    theirs = AutoModelForCausalLM.from_pretrained(dst, quantization_config=loading).state_dict()
    for name in fp8_names(before := load(first)):
        assert torch.equal(theirs[name], values_of(before, name, (128, 128)).bfloat16())
    convert(dst, back := tmp_path / "back", requantize=True, format="fp8")
    for name in "model.safetensors", "config.json":
        assert contents(back)[name] == contents(first)[name]


def test_without_the_flag_the_refusal_names_it_and_with_it_a_bf16_source_converts(
    src, release, dst
):
    assert_refused(release, dst, "--requantize")
    assert not convert(src, release, recipe="float", requantize=True).written


def test_the_sources_set_is_the_default_and_patterns_change_it(src, tmp_path, dst):
    convert(src, first := tmp_path / "first", recipe="float", keep="down_proj")
    options = {"requantize": True, "keep": "layers.0.mlp.up_proj", "quantize": "0.mlp.down_proj"}
    actions = {one.name: one.action for one in plan(first, **options).tensors}
    assert (actions[UP], actions[DOWN]) == ("dequantize", "quantize")
    assert not convert(first, dst, **options).error.exact
    before, after = load(first), load(dst)
    assert fp8_names(after) ^ fp8_names(before) == {UP, UP.replace("up", "gate"), DOWN}
    assert torch.equal(after[UP], values_of(before, UP, (128, 128)).bfloat16())
    assert_quantized(after, DOWN, before[DOWN], recipe="float")
    assert verify(dst, source=first).ok
    assert diff(first, dst).ok


@pytest.mark.parametrize("block", [(96, 48), (1000, 1000)])
def test_blocks_that_no_kernel_writes_are_read_in_any_tile(tmp_path, dst, block):
    codes = (gaussian(1152, 1280) * 4000).to(torch.float8_e4m3fn)
    scales = gaussian(-(-1152 // block[0]), -(-1280 // block[1])).abs().half() + 0.001
    config = CONFIG | {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    tensors = {UP: codes, f"{UP}_scale_inv": scales}
    src = save(tmp_path / "src", tensors, shards=2, config=config)
    convert(src, dst, requantize=True, max_memory="1MB")
    assert_quantized(load(dst), UP, values_of(tensors, UP, block))
    assert diff(src, dst, max_memory="1MB").verdict == "bytes"


def test_only_blocks_whose_scales_do_not_fit_are_quantized_again(tmp_path, dst):
    convert(save(tmp_path / "src", decoder(layers=4)), tmp_path / "first")
    changed = 0
    for name in sorted(fp8_names(load(tmp_path / "first")))[:3]:  # some are outside the sample
        first = edited(
            tmp_path / "first",
            tmp_path / name,
            lambda t, c, n=name: t[f"{n}_scale_inv"][0, 1].mul_(1.1),
        )
        convert(first, dst, requantize=True, scheme="mx", overwrite=True)
        before, after = (
            values_of(load(f), name, b) for f, b in ((first, (128, 128)), (dst, (1, 32)))
        )
        assert not torch.equal(after[:128, 128:256], before[:128, 128:256])
        after[:128, 128:256] = before[:128, 128:256]
        assert torch.equal(after, before)
        assert diff(first, dst).verdict == "bytes"
        kept = load(dst)[name][128:].view(torch.uint8)
        changed += torch.equal(kept, load(first)[name][128:].view(torch.uint8))
    assert changed


@pytest.mark.parametrize("inner", [128, 192])
@pytest.mark.parametrize("options", [{"block": 64}, {"scheme": "channel"}], ids=str)
def test_fused_experts_are_split_even_inside_a_block(tmp_path, dst, inner, options):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    codes = (gaussian(2, 2 * inner, 256) * 4000).to(torch.float8_e4m3fn)
    tensors = {
        name: codes,
        f"{name}_scale_inv": gaussian(2, 2 * inner // 128, 2).abs().float() / 99,
    }
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = {"model_type": "qwen3_moe", "hidden_size": 256, "quantization_config": quantization}
    src = save(tmp_path / "src", tensors, config=config)
    result = convert(src, dst, requantize=True, format="compressed-tensors", **options)
    up = values_of(tensors, name, (128, 128))[1, inner:]
    ours = "model.layers.0.mlp.experts.1.up_proj.weight"
    if result.error.exact:
        assert torch.equal(values_of(load(dst), ours, (64, 64)), up)
    else:
        assert_quantized(load(dst), ours, up, (1, -1), "float")
    assert result.error.exact == ("block" in options)
    assert not [one for one in verify(dst, source=src).findings if one.check == "source"]


def test_a_static_cache_is_carried_over_and_static_activations_are_dropped(src, tmp_path, dst):
    scales = {f"layers.{n}.self_attn.{kind}_scale": 0.5 for n in (0, 1) for kind in "kv"}
    (path := tmp_path / "kv.json").write_text(json.dumps(scales))
    convert(src, tmp_path / "first", kv_cache="static", kv_scales=path)

    def make_static(tensors, config):
        config["quantization_config"]["activation_scheme"] = "static"
        tensors |= {n.replace("weight", "input_scale"): torch.ones(()) for n in fp8_names(tensors)}

    first = edited(tmp_path / "first", tmp_path / "static", make_static)
    result = convert(first, dst, requantize=True, format="compressed-tensors")
    assert "dynamic in the output" in " ".join(result.warnings)
    assert not [name for name in load(dst) if "input_scale" in name]
    assert load(dst)["model.layers.1.self_attn.v_scale"].tolist() == [0.5]
    assert quantization_of(dst)["kv_cache_scheme"]
    assert verify(dst, source=first).ok
    assert diff(first, dst).ok

    def drop_the_cache(tensors, config):
        config["quantization_config"]["kv_cache_scheme"] = None
        for name in scales:
            del tensors[f"model.{name}"]

    def enlarge_a_scale(tensors, _):
        tensors["model.layers.0.self_attn.k_scale"] *= 100

    for edit in drop_the_cache, enlarge_a_scale:
        broken = edited(dst, tmp_path / edit.__name__, edit)
        assert not verify(broken, source=first).ok
        assert not diff(first, broken).ok


def test_a_cache_for_another_engine_is_refused_with_a_step_that_helps(src, tmp_path, dst):
    scales = {f"layers.{n}.self_attn.{kind}_scale": 0.5 for n in (0, 1) for kind in "kv"}
    (path := tmp_path / "kv.json").write_text(json.dumps(scales))
    convert(src, first := tmp_path / "a", kv_cache="static", kv_scales=path, engine="fastdeploy")
    assert_refused(first, dst, "other scales with --kv-cache", requantize=True, engine="vllm")
    convert(first, dst, requantize=True, engine="vllm", kv_cache="static", kv_scales=path)
    assert verify(dst, source=first).ok


def test_the_values_level_passes_only_a_requantization_that_lost_nothing(release, tmp_path, dst):
    convert(release, dst, requantize=True)
    convert(dst, tmp_path / "mx", requantize=True, scheme="mx")
    assert "its requantization. Weights differ by up to 2" in diff(release, dst).summary
    assert not diff(release, dst, level="values").ok
    assert diff(dst, tmp_path / "mx", level="values").ok


def test_the_card_tells_weights_that_became_bf16_from_those_that_were_kept(release, dst):
    convert(release, dst, requantize=True, keep="layers.0.mlp.down_proj")
    [line] = [one for one in (dst / "README.md").read_text().splitlines() if "0.mlp.down" in one][
        :1
    ]
    assert line == "- **Dequantized to bf16:** `model.layers.0.mlp.down_proj`."


@pytest.mark.parametrize("options", [{}, {"block": 64}, {"scheme": "tensor"}], ids=str)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t, c: t[UP].view(torch.uint8)[300, 7:8].fill_(0xFF), r"has NaN at \[300, 7\]"),
        (lambda t, c: t[f"{UP}_scale_inv"][1].neg_(), "negative or not finite"),
        (lambda t, c: t[f"{UP}_scale_inv"][1].fill_(torch.nan), "negative or not finite"),
        (lambda t, c: t[f"{UP}_scale_inv"][1].fill_(1e38), "has infinity"),
        (lambda t, c: t.pop(f"{UP}_scale_inv"), "has no scales"),
    ],
)
def test_a_broken_source_is_refused(release, tmp_path, dst, edit, message, options):
    with pytest.raises(Fp8ConvertError, match=message):
        convert(edited(release, tmp_path / "broken", edit), dst, requantize=True, **options)
    assert not dst.exists()


@pytest.mark.parametrize("options", [{}, {"block": 64}], ids=str)
def test_one_code_that_is_a_step_off_fails_both_checks(release, tmp_path, dst, options):
    convert(release, dst, requantize=True, **options)
    shard = next(path for path in dst.glob("*.safetensors") if UP.encode() in path.read_bytes())
    codes = load(dst)[UP].view(torch.uint8)
    at = shard.read_bytes().index(bytes(codes[200].tolist())) + 5
    with shard.open("r+b") as file:
        file.seek(at)
        file.write(bytes([int(codes[200, 5]) - 2]))
    assert [one.tensor for one in verify(dst, source=release).findings] == [UP]
    assert not diff(release, dst).ok


def test_wrong_scales_in_the_source_do_not_vouch_for_the_output(release, tmp_path, dst):
    def invert(tensors, _):
        tensors |= {name: 1 / tensor for name, tensor in tensors.items() if "scale_inv" in name}

    convert(broken := edited(release, tmp_path / "broken", invert), dst, requantize=True)
    assert "inverted" in verify(dst, source=broken).findings[0].text
    assert not diff(broken, dst).ok


def test_an_fp8_model_that_is_not_the_source_is_compared_as_an_equal(src, release, tmp_path, dst):
    convert(release, dst, requantize=True)
    convert(src, direct := tmp_path / "direct")
    result = diff(direct, dst)
    assert (result.ok, result.verdict, result.explanations) == (False, "close", ())
    assert not verify(dst, source=direct).ok


@pytest.mark.parametrize("options", [{}, {"block": 64}, {"scheme": "mx"}], ids=str)
def test_the_commands_in_the_card_and_in_a_diff_give_the_same_shards(
    release, tmp_path, dst, options
):
    convert(release, dst, requantize=True, **options)
    lines = (dst / "README.md").read_text().splitlines()
    in_card = next(line for line in lines if line.startswith("fp8convert convert"))
    for n, command in enumerate([in_card, diff(release, dst).explanations[0].command]):
        places = {"SRC": str(release), "DST": str(again := tmp_path / f"again{n}")}
        words = [places.get(word, word) for word in shlex.split(command)[1:]]
        assert CliRunner().invoke(app, words).exit_code == 0
        for name in read_json(dst / "fp8convert.json")["files"]:
            assert "safetensors" not in name or contents(again)[name] == contents(dst)[name]


@pytest.mark.parametrize("options", [{}, {"scheme": "tensor"}, {"scheme": "mx"}], ids=str)
def test_no_byte_depends_on_the_device_or_the_split_of_the_work(release, tmp_path, dst, options):
    convert(release, dst, requantize=True, **options)
    small = {"device": "reference", "threads": 1, "max_memory": "1MB"}
    convert(release, tmp_path / "small", requantize=True, **small, **options)
    for rank in 0, 1:
        convert(release, tmp_path / "ranks", requantize=True, rank=rank, world_size=2, **options)
    assert contents(tmp_path / "small") == contents(tmp_path / "ranks") == contents(dst)
    assert not convert(release, dst, requantize=True, **options).written
