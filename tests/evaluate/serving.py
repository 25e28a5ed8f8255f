"""A dequantized model in transformers, with its linear layers' inputs rounded in plain torch."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8convert import dequantize
from tests.checkpoints import load

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def nvfp4(values, multiplier):
    groups = values.unflatten(-1, (-1, 16))
    scales = e4m3(groups.abs().amax(-1, keepdim=True) / 6 / multiplier) * multiplier
    nearest = ((groups.abs() / scales)[..., None] - E2M1).abs().argmin(-1)
    return (E2M1[nearest] * groups.sign() * scales).flatten(-2)


def dynamic(values, width):
    groups = values.unflatten(-1, (-1, width))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    return (e4m3(groups / scales) * scales).flatten(-2)


def rounded(stored, module, values):
    """The stored tensors show how: NVFP4 without an input scale has inputs of 16 bits."""
    scale, divisor = (stored.get(f"{module}.input_{end}") for end in ("scale", "global_scale"))
    if divisor is not None:
        return nvfp4(values, 1 / divisor)
    if scale is not None:
        is_nvfp4 = f"{module}.weight_scale_2" in stored
        return nvfp4(values, scale) if is_nvfp4 else e4m3(values / scale) * scale
    weight = stored.get(f"{module}.weight")
    if weight is None or weight.dtype != torch.float8_e4m3fn:
        return values
    return dynamic(values, values.shape[-1] // stored[f"{module}.weight_scale"].shape[-1])


def exact_weight(stored, module):
    """In fp32. Rounding a weight to bf16 would change which way many later inputs round."""
    codes = stored.get(f"{module}.weight_packed", stored.get(f"{module}.weight"))
    scales = torch.atleast_2d(stored[f"{module}.weight_scale"].float())
    if codes.dtype == torch.uint8:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        codes = torch.cat([E2M1, -E2M1])[nibbles.int()]
        scales = scales * stored.get(f"{module}.weight_scale_2", 1)
        scales = scales / stored.get(f"{module}.weight_global_scale", 1)
    for axis in 0, 1:
        scales = scales.repeat_interleave(codes.shape[axis] // scales.shape[axis], axis)
    return codes.float() * scales


def perplexity_in_transformers(arguments, activations=False):
    folder = arguments["checkpoint"]
    dequantize(folder, back := folder.with_name("back"), overwrite=True)
    model = AutoModelForCausalLM.from_pretrained(back, dtype=torch.float32)
    stored = load(folder)
    for name, module in model.named_modules():
        if f"{name}.weight_scale" in stored:
            module.weight.data = exact_weight(stored, name)
        if activations and isinstance(module, torch.nn.Linear):
            hook = partial(rounded, stored, name)
            module.register_forward_pre_hook(lambda _, inputs, hook=hook: hook(inputs[0]))
    tokenizer = AutoTokenizer.from_pretrained(arguments["source"])
    tokens = tokenizer(arguments["text"].read_text(), return_tensors="pt")["input_ids"]
    return model(tokens, labels=tokens).loss.exp().item()
