"""A tiny random model of any causal or image-text family that transformers has.

settings.json has what shrinking a config cannot know, by the model_type of a config or of one
inside it. released.json has what a family's releases have and transformers no longer writes:
engines need those keys and names.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from fp8convert import plan
from fp8convert.engines.targets import is_head
from tools.sweep.shrinking import shrunk


def _merged(base, changes):
    nested = {key for key in changes if type(base.get(key)) is type(changes[key]) is dict}
    return base | changes | {key: _merged(base[key], changes[key]) for key in nested}


def _by_type(file):
    table = {}
    for types, entry in json.loads(Path(__file__).with_name(file).read_bytes()).items():
        table |= {one: _merged(table.get(one, {}), entry) for one in types.split()}
    return table


_SETTINGS, _RELEASED = _by_type("settings.json"), _by_type("released.json")
CLASSES = {
    "t5": "T5ForConditionalGeneration",
    "modernbert": "ModernBertForMaskedLM",
    "distilbert": "DistilBertForMaskedLM",
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
FAMILIES = sorted({*CLASSES, *_RELEASED})


def _with_settings(config):
    inner = {key: _with_settings(value) for key, value in config.items() if type(value) is dict}
    return _merged(config | inner, _SETTINGS.get(config.get("model_type"), {}))


def config_of(family):
    return _with_settings(shrunk(transformers.AutoConfig.for_model(family).to_dict()))


def tiny_model(family):
    """FP8 holds its matrices exactly, so an engine must load the same values from either."""
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[family].from_dict(config_of(family))
    model = getattr(transformers, CLASSES[family])._from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.ndim in (2, 3) and parameter.is_floating_point():
            parameter.data.copy_(exact_in_fp8(parameter.shape))
    return model


def exact_in_fp8(shape):
    """Four significant bits, in blocks and rows of different sizes: a misplaced scale shows."""
    *stack, rows, cols = shape
    blocks = torch.randint(-9, -5, (*stack, -(-rows // 128), -(-cols // 128)))
    exponents = blocks.repeat_interleave(128, -2)[..., :rows, :]
    scales = 2.0 ** (exponents - torch.randint(0, 2, (*stack, rows, 1)))
    return torch.randint(-15, 16, shape) * scales.repeat_interleave(128, -1)[..., :cols]


def exact_in_fp4(shape):
    """Each 16 weights of a row have a 6, and each 32 a size of their own. FP8 holds them too."""
    *rows, cols = shape
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = values[torch.randint(0, len(values), shape)]
    values[..., ::16] = 6
    scales = 2.0 ** torch.randint(-8, -5, (*rows, -(-cols // 32)))
    return values * scales.repeat_interleave(32, -1)[..., :cols]


def for_fp4(folder, head=False):
    """The model in `folder` again, with linear layers that FP4 holds exactly, and such a head."""
    if not (twin := folder.with_name(f"{folder.name}-{'head' if head else 'fp4'}")).exists():
        torch.manual_seed(0)
        shutil.copytree(
            folder, partial := folder.with_name(f"{twin.name}.part"), dirs_exist_ok=True
        )
        tensors = load_file(partial / "model.safetensors")
        plans = [plan(folder, block="128")]
        if "gpt_oss" in folder.name:  # whose experts are quantized only in its own format
            plans.append(plan(folder, format="mxfp4", experts="mxfp4"))
        linears = {t.name for one in plans for t in one.tensors if t.action == "quantize"}
        linears.update(filter(is_head, tensors) if head else ())
        for name in sorted(linears & tensors.keys()):
            # Llama 4 and gpt-oss store their experts as [E, in, out].
            turned = tensors[name].ndim == 3 and re.search("llama4|gpt_oss", folder.name)
            values = exact_in_fp4((tensors[name].mT if turned else tensors[name]).shape)
            tensors[name] = (values.mT if turned else values).to(tensors[name].dtype).contiguous()
        save_file(tensors, partial / "model.safetensors", {"format": "pt"})
        partial.rename(twin)
    return twin


def saved(family, models):
    """Its folder in `models`, where it is built once. The name changes with its config."""
    released = _RELEASED.get(family, {})
    built = released.get("from", family)
    digest = hashlib.sha256(repr([config_of(built), released]).encode()).hexdigest()[:8]
    if not (folder := models / f"{family}-{digest}").exists():
        tiny_model(built).save_pretrained(partial := models / f"{family}.part")
        if released:
            _as_released(partial, released)
        partial.rename(folder)
    return folder


def _as_released(folder, released):
    config, file = folder / "config.json", folder / "model.safetensors"
    changed = json.loads(config.read_bytes())
    changed = changed["text_config"] if "text_only" in released else changed
    changed = _merged(changed, released.get("config", {}))
    config.write_text(json.dumps(changed, indent=2))
    tensors = {}
    for name, tensor in load_file(file).items():
        if not re.search(released.get("text_only", ""), name):
            continue
        turned = re.search(released.get("transpose", "$^"), name)
        for old, new in released.get("rename", {}).items():
            name = re.sub(old, new, name)
        tensors[name] = (tensor.mT if turned else tensor).clone(
            memory_format=torch.contiguous_format
        )
    save_file(tensors, file, {"format": "pt"})
