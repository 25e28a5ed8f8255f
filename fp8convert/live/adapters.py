"""A model's weights with its active LoRA adapters merged in. The model itself is not changed."""

import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.live.inputs import whole_tensor
from fp8convert.model.rules import unwrapped
from fp8convert.quant import merge, reference_lora
from fp8convert.quant.launch import bits_of
from fp8convert.quant.schemes import ONE_WEIGHT
from fp8convert.quant.tensor_api import kernel_dtype_of
from fp8convert.quant.tensor_api_shards import (
    gathered,
    is_sharded,
    local_part,
    on_block_edges,
    sharded_like,
)

_STRIP = 1 << 25  # weights: on a GPU the merge needs several fp32 copies of what it is given
_WAY_OUT = "If PEFT can merge it, give the `merge_and_unload()` of a copy of the model."
_PLAIN_VARIANTS = "MiCA", "Velora", "Monteclora"  # they differ only in how they are trained
_VARIANTS = {"ALora": "aLoRA", "QALora": "QA-LoRA", "BdLora": "BD-LoRA"}
_ONE_EXPERT = re.compile(r"\.experts\.(gate_up|down)_projs\.\d+\.$")  # in Unsloth's gpt-oss
_UNSLOTH_EXPERTS = "unsloth_zoo.temporary_patches.moe_utils"
_SAVE_IT = "Save the adapter, and merge it with `convert(..., lora=...)`."


class Update(NamedTuple):
    """One adapter's matrices for one weight, as PEFT holds them."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float
    transposed: bool  # the weight is [..., in, out]
    rounded: bool  # to the weight's dtype, before it is added
    magnitude: torch.Tensor | None = None  # DoRA's
    b_by_expert: bool = False  # as Unsloth may have the factors of fused experts

    def factors(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `a` and `b` such that `b @ a` has the weight's shape."""
        a, b = (gathered(factor).to(weight.device) for factor in (self.a, self.b))
        if weight.dim() == 3:  # fused experts: `a` has the expert first, and `b` has it last
            a = a.unflatten(0, (weight.shape[0], -1))
            if self.b_by_expert:
                b = b.unflatten(1, (weight.shape[0], -1)).permute(1, 0, 2)
            else:
                b = b.unflatten(1, (-1, weight.shape[0])).permute(2, 0, 1)
        return (b.mT, a.mT) if self.transposed else (a, b)


Rows = tuple[list[int], torch.Tensor]  # PEFT's `trainable_token_indices`, and what replaces them


class Adapted(NamedTuple):
    base: torch.Tensor
    updates: tuple[Update, ...] = ()
    replaced: bool = False  # by an adapter's own copy: PEFT's `modules_to_save`
    tokens: tuple[Rows, ...] = ()

    def merged(self) -> torch.Tensor:
        weight = self.base
        for indices, rows in self.tokens:
            weight = _on_whole(weight, partial(_with_tokens, indices, rows))
        for update in self.updates:
            if update.magnitude is None:
                weight = _with_lora(update, weight)
            else:
                weight = _on_whole(weight, partial(_with_dora, update, update.magnitude))
        return weight


def _with_lora(update: Update, weight: Any) -> torch.Tensor:
    a, b = update.factors(weight)
    if not is_sharded(weight):
        return _merged(weight, a, b, update)
    weight, cols = on_block_edges(weight, ONE_WEIGHT), weight.dim() - 1
    a, b = local_part(weight, a, [*range(cols - 1), cols]), local_part(weight, b, range(cols))
    return sharded_like(weight, _merged(weight.to_local(), a, b, update), weight.shape)


def _on_whole(weight: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Make a change that needs more than a rank's shard, and cut the result as the weight is."""
    if not is_sharded(weight):
        return change(weight)
    weight = on_block_edges(weight, ONE_WEIGHT)
    local = local_part(weight, change(gathered(weight)), range(weight.dim()))
    return sharded_like(weight, local.contiguous(), weight.shape)


def _with_tokens(indices: list[int], rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    places = torch.tensor(indices, device=weight.device)
    return weight.index_copy(0, places, gathered(rows).to(weight))


def _with_dora(update: Update, magnitude: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    sums = _with_lora(update, weight.float())
    by_output = sums.T if update.transposed else sums
    step, magnitudes = max(_STRIP // by_output.shape[1], 1), gathered(magnitude).to(sums)
    for rows in (slice(first, first + step) for first in range(0, len(by_output), step)):
        by_output[rows] = reference_lora.with_magnitudes(by_output[rows], magnitudes[rows])
    return sums.to(weight.dtype)


def _merged(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, update: Update) -> torch.Tensor:
    result, numbers = weight.new_empty(weight.shape), (update.scale, update.rounded)
    if weight.is_meta or not weight.numel():
        return result
    stacks = (t if t.dim() == 3 else t[None] for t in (weight, result, b.float(), a.float()))
    for base, merged, left, right in zip(*stacks, strict=True):
        if weight.is_cpu:
            factors = merge.Factors.of(left.numpy(), right.numpy(), *numbers)
            dtype = kernel_dtype_of(base.dtype)
            merge.merge(bits_of(base.contiguous()), bits_of(merged), dtype, factors)
        else:
            _merge_in_torch(base, merged, left, right, update)
    return result


def _merge_in_torch(
    base: torch.Tensor, merged: torch.Tensor, b: torch.Tensor, a: torch.Tensor, update: Update
) -> None:
    step = max(_STRIP // base.shape[1], 1)
    for rows in (slice(first, first + step) for first in range(0, len(base), step)):
        merged[rows] = reference_lora.merge(base[rows], a, b[rows], update.scale, update.rounded)


def weights_of(model: torch.nn.Module) -> tuple[Any, dict[str, Adapted]]:
    """Return the model inside any wrappers, and its weights by the names that it has for them."""
    state = {
        unwrapped(name): whole_tensor(name, values)
        for name, values in model.state_dict(keep_vars=True).items()
        if not name.endswith("_extra_state")
    }
    # A wrapper and what it wraps get one key, and the inner one comes later.
    named = model.named_modules(remove_duplicate=False)
    modules: dict[str, Any] = {unwrapped(name and f"{name}."): module for name, module in named}
    for config in getattr(modules[""], "peft_config", {}).values():
        if config.peft_type != "LORA":
            kind = config.peft_type.value
            raise Fp8ConvertError(f"The adapter is {kind}, and only LoRA is merged. {_WAY_OUT}")
    if "peft" not in sys.modules:  # which need not be installed
        return modules[""], {name: Adapted(values) for name, values in state.items()}
    root = "base_model.model." if hasattr(modules[""], "get_base_model") else ""
    wrappers = {path: _wrapper(path, module, state) for path, module in modules.items()}
    weights = dict(filter(None, (_unwrap(*pair, wrappers) for pair in state.items())))
    return modules[root], {name.removeprefix(root): weight for name, weight in weights.items()}


class _Wrapper(NamedTuple):
    """A module of PEFT's in the place of one of the model's."""

    inner: str  # the path from it to the module whose weights are in use
    parameter: str = ""  # the one that the updates are for
    updates: tuple[Update, ...] = ()
    tokens: tuple[Rows, ...] = ()


def _unwrap(
    name: str, values: torch.Tensor, wrappers: Mapping[str, _Wrapper | None]
) -> tuple[str, Adapted] | None:
    """Return a tensor's plain name and its updates, or None if only PEFT has it."""
    plain, weight = name, Adapted(values)
    paths = list(accumulate(f"{part}." for part in name.split(".")[:-1]))
    for path in reversed(paths):
        if wrapper := wrappers.get(path):
            if not plain.startswith(path + wrapper.inner):
                return None
            plain = path + plain.removeprefix(path + wrapper.inner)
            if plain == path + wrapper.parameter:
                updates, tokens = weight.updates + wrapper.updates, weight.tokens + wrapper.tokens
                weight = weight._replace(updates=updates, tokens=tokens)
            if wrapper.inner.startswith("modules_to_save."):
                weight = weight._replace(replaced=True)
    return plain, weight


def _wrapper(path: str, module: Any, state: Mapping[str, torch.Tensor]) -> _Wrapper | None:
    from peft.tuners import tuners_utils
    from peft.utils import other

    if isinstance(module, other.ModulesToSaveWrapper):
        copies = (name for name in module.active_adapters if name in module.modules_to_save)
        name = None if module.disable_adapters else next(copies, None)
        return _Wrapper(f"modules_to_save.{name}." if name else "original_module.")
    if isinstance(module, other.TrainableTokensWrapper):
        return _Wrapper("token_adapter.")
    if isinstance(module, other.AuxiliaryTrainingWrapper):
        raise _refusal(path, f"a {type(module).__name__}")
    is_tuner = isinstance(module, tuners_utils.BaseTunerLayer)
    return _tuner(path, module, state) if is_tuner else None


def _tuner(path: str, layer: Any, state: Mapping[str, torch.Tensor]) -> _Wrapper:
    from peft.tuners import lora, trainable_tokens

    module: object = layer
    if layer.merged and layer.disable_adapters:
        raise Fp8ConvertError(
            f"{path[:-1]} has an adapter that is merged but disabled. Call `unmerge_adapter()`."
        )
    active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
    if isinstance(module, trainable_tokens.TrainableTokensLayer):
        tokens = (
            (layer.token_indices[name], state[f"{path}trainable_tokens_delta.{name}"])
            for name in active
            if name in layer.token_indices
        )
        return _Wrapper("base_layer.", "weight", tokens=tuple(tokens))
    if not isinstance(module, lora.LoraLayer):
        raise _refusal(path, f"an adapter of {type(module).__module__}")
    updates = tuple(_update(path, layer, name, state) for name in active if name in layer.r)
    if len(updates) > 1 and any(update.magnitude is not None for update in updates):
        raise _refusal(path, "DoRA beside another active adapter")
    return _Wrapper("base_layer.", getattr(module, "parameter_name", "weight"), updates)


def _update(path: str, layer: Any, name: str, state: Mapping[str, torch.Tensor]) -> Update:
    from peft.tuners import lora

    variant = type(layer.lora_variant[name]).__name__ if name in layer.lora_variant else ""
    if variant and not variant.startswith(("Dora", *_PLAIN_VARIANTS)):
        usual = (usual for start, usual in _VARIANTS.items() if variant.startswith(start))
        raise _refusal(path, f"the LoRA variant {next(usual, variant)}")
    if layer.lora_bias[name]:
        raise _refusal(path, "a LoRA bias (`lora_bias`)")
    if _ONE_EXPERT.search(path):
        raise _refusal(path, "the factors of one expert of a stack", _SAVE_IT)
    if not isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
        raise _refusal(path, f"LoRA on a {type(layer.get_base_layer()).__name__}")
    key, transposed = f"lora_{{}}.{name}.weight", getattr(layer, "fan_in_fan_out", False)
    is_stack = isinstance(layer, lora.ParamWrapper) and cast(Any, layer).get_param().dim() == 3
    if isinstance(layer, lora.Embedding):
        key, transposed = f"lora_embedding_{{}}.{name}", True
    elif is_stack:
        transposed = getattr(layer.get_base_layer(), "is_transposed", False)
    a, b = (state[path + key.format(letter)] for letter in "AB")
    is_dora = variant.startswith("Dora")
    return Update(
        a,
        b,
        layer.scaling[name],
        transposed,
        rounded=not (is_dora or isinstance(layer, lora.Linear)),
        magnitude=state[f"{path}lora_magnitude_vector.{name}.weight"] if is_dora else None,
        b_by_expert=is_stack and _is_by_expert(path, layer, name),
    )


def _is_by_expert(path: str, layer: Any, name: str) -> bool:
    """Once imported, Unsloth runs fused experts itself, and may read B in another order."""
    if not (unsloth := sys.modules.get(_UNSLOTH_EXPERTS)):
        return False
    if not hasattr(unsloth, "moe_lora_b_layout_for_wrapper"):
        raise _refusal(path, "a `lora_B_layout` that this Unsloth does not tell", _SAVE_IT)
    return bool(unsloth.moe_lora_b_layout_for_wrapper(layer, name) == "grouped_by_expert")


def _refusal(path: str, what: str, step: str = _WAY_OUT) -> Fp8ConvertError:
    return Fp8ConvertError(f"{path[:-1]} has {what}, which is not merged here. {step}")
