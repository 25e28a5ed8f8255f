"""Every command sees each expert of a layer, and not only the first."""

import json
import random

import pytest
import torch

import fp8convert
from fp8convert import Fp8ConvertError
from fp8convert.storage.listing import read_listing
from fp8convert.storage.sources import locate
from tests.checkpoints import (
    CONFIG,
    INDEX,
    assert_quantized,
    edited,
    gaussian,
    load,
    save,
)

LATER = "model.layers.1.mlp.experts.11.up_proj.weight"
HOW = "device", "max_memory"


def experts(count=12, bias=False):
    shapes = {"model.embed_tokens.weight": (64, 128), "model.norm.weight": (128,)}
    for layer in range(2):
        shapes[f"model.layers.{layer}.self_attn.o_proj.weight"] = 128, 128
        for expert in range(count):
            module = f"model.layers.{layer}.mlp.experts.{expert}"
            for part, shape in {"gate": (64, 128), "up": (64, 128), "down": (128, 64)}.items():
                shapes[f"{module}.{part}_proj.weight"] = shape
                shapes |= {f"{module}.{part}_proj.bias": shape[:1]} if bias else {}
    return {name: gaussian(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "float", "block": "64x64", "max_shard_size": "200kB", "max_memory": "1MB"},
        {"scheme": "channel", "recipe": "llm-compressor"},
        {"scheme": "tensor", "recipe": "float"},
        {"scheme": "mx", "device": "reference"},
        {"experts": "mxfp4"},
        {"scheme": "nvfp4"},
        {"keep": ["layers.1.*.11.up_proj"]},
        {"keep": ["o_proj"], "kv_cache": "dynamic"},
    ],
    ids=str,
)
def test_every_command_takes_experts_in_any_order(tmp_path, options):
    tensors = experts(bias="recipe" in options)
    tensors[LATER.replace("11", "3")].zero_()
    tensors[LATER.replace("11", "4")].fill_(0.25)
    tensors[LATER.replace("11", "5")][0] = 0
    names = random.Random(0).sample(list(tensors), len(tensors))
    src, out = save(tmp_path / "src", {n: tensors[n] for n in names}, 3), tmp_path / "out"
    planned = fp8convert.plan(src, **{k: v for k, v in options.items() if k not in HOW})
    assert [tensor.name for tensor in planned.tensors] == [
        tensor.name for tensor in read_listing(locate(src)).tensors
    ]
    assert fp8convert.convert(src, out, **options).written
    for result in fp8convert.verify(out), fp8convert.verify(out, source=src):
        assert result.tensors_checked == len(tensors)
    assert fp8convert.diff(src, out).verdict == "bytes"
    assert fp8convert.diff(out, out, source=src).ok
    assert fp8convert.dequantize(out, tmp_path / "back").written
    assert fp8convert.diff(src, tmp_path / "back").tensors_compared == len(tensors)
    assert fp8convert.convert(out, tmp_path / "again", requantize=True, scheme="mx").written
    assert fp8convert.diff(out, tmp_path / "again").tensors_compared == len(tensors)
    assert fp8convert.convert(src, tmp_path / "like", like=out).written


def test_small_experts_get_the_references_bytes_and_the_index_that_json_gives(tmp_path, dst):
    tensors = experts()
    fp8convert.convert(save(tmp_path / "src", tensors, 2), dst, block="64x64")
    output, text = load(dst), (dst / INDEX).read_text()
    for name in (name for name in tensors if ".experts." in name):
        assert_quantized(output, name, tensors[name], (64, 64))
    assert text == json.dumps(json.loads(text), indent=2, sort_keys=True) + "\n"
    assert json.loads(text)["weight_map"].keys() == output.keys()


def set_first(name, value):
    return lambda tensors, _: (
        tensors[name].view(torch.uint8).view(-1)[:4].copy_(torch.tensor(value))
    )


FAULTS = {
    "a NaN code": set_first(LATER, [0x7F] * 4),
    "other codes": set_first(LATER, [0x7E] * 4),
    "a scale of 0": set_first(f"{LATER}_scale_inv", [0] * 4),
    "a scale of 1": set_first(f"{LATER}_scale_inv", [0, 0, 0x80, 0x3F]),
    "no power of two": lambda tensors, _: tensors[f"{LATER}_scale_inv"].mul_(1.01),
    "no scale": lambda tensors, _: tensors.pop(f"{LATER}_scale_inv"),
    "no weight": lambda tensors, _: [tensors.pop(n) for n in (LATER, f"{LATER}_scale_inv")],
    "no expert": lambda tensors, _: [tensors.pop(n) for n in list(tensors) if "ts.11." in n],
    "a shape": lambda tensors, _: tensors.update({LATER: tensors[LATER][:32]}),
    "a NaN bias": lambda tensors, _: tensors[LATER.replace("weight", "bias")].fill_(torch.nan),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_later_expert_is_found(tmp_path, dst, fault):
    src = save(tmp_path / "src", experts(bias=True), config=CONFIG | {"num_experts": 12})
    fp8convert.convert(src, dst, block="64x64")
    assert fp8convert.verify(dst, source=src).ok
    bad = edited(dst, tmp_path / "bad", FAULTS[fault])
    needs_source = fault in ("other codes", "a scale of 1")
    assert fp8convert.verify(bad).ok == needs_source
    assert not fp8convert.verify(bad, source=src).ok
    assert not fp8convert.diff(src, bad).ok
    assert not fp8convert.diff(bad, dst).ok


def test_a_nan_in_a_later_expert_of_the_source_is_named(tmp_path, dst):
    tensors = experts()
    tensors[LATER][3, 5] = torch.nan
    with pytest.raises(Fp8ConvertError, match=rf"{LATER} has NaN at \[3, 5\]"):
        fp8convert.convert(save(tmp_path / "src", tensors), dst)


@pytest.mark.parametrize("indent", [None, 2])
def test_every_entry_of_an_index_is_checked(tmp_path, indent):
    src = save(tmp_path / "src", experts(), 2)
    index = json.loads((src / INDEX).read_text()) | {"metadata": {}}
    (src / INDEX).write_text(text := json.dumps(index, indent=indent))
    assert read_listing(locate(src)).plain_index
    shard = index["weight_map"][LATER]
    other = next(name for name in index["weight_map"].values() if name != shard)
    entry = f'"{LATER}": "{shard}"'
    for new, error in (
        (f'"{LATER}": "{other}"', f"puts {LATER} in"),
        (entry.replace("up_", "upp_"), f"omits {LATER}"),
        (f"{entry},", "not valid JSON"),
    ):
        (src / INDEX).write_text(text.replace(entry, new))
        with pytest.raises(Fp8ConvertError, match=error):
            read_listing(locate(src))
