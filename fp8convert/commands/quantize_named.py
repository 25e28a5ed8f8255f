"""A stream of named tensors, as `convert` would write them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.header import Tensor
from fp8convert.checkpoint.matrix import Matrix
from fp8convert.errors import Fp8ConvertError
from fp8convert.model.cleaning import clean_name
from fp8convert.model.fusions import precision_group, siblings
from fp8convert.model.names import experts_module
from fp8convert.model.patterns import check_patterns
from fp8convert.model.rules import Experts, Rules
from fp8convert.paths import PathLike
from fp8convert.planning.formats import choose_format
from fp8convert.planning.jobs import Recode
from fp8convert.planning.review import refuse_quantized
from fp8convert.planning.selection import Selector
from fp8convert.planning.shards import Unit
from fp8convert.planning.units import Units
from fp8convert.quant.blocks import PORTABLE
from fp8convert.quant.reference import SAFETENSORS_DTYPES, TORCH_DTYPES
from fp8convert.steps.options import Options
from fp8convert.tensors.api import quantize as quantize_all

_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()}


def quantize_named(
    tensors: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    config: Any = None,
    *,
    recipe: str | None = None,
    scheme: str | None = None,
    block: str | tuple[int, int] = "auto",
    scale_dtype: str | None = None,
    format: str | None = None,
    engine: str | None = None,
    keep: str | Iterable[str] = (),
    quantize: str | Iterable[str] = (),
    rules: PathLike | Document | None = None,
    round_to_bf16: bool = False,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and tensors that `convert` would write, each as soon as its source has come.

    Args:
        tensors: Pairs such as `model.named_parameters()`, or a state dict.
        config: The model's config, as a dict or as transformers has it. It selects the family's
            rules, which fused experts need.

    The options are those of `convert`. A stream shows no shapes ahead, so the block `auto` is
    128x128 here.
    """
    choices = Options.among(locals()).choices()
    family = Rules(config.to_dict() if hasattr(config, "to_dict") else config or {}, choices.rules)
    selector = Selector(family, choices)
    choices, _ = choose_format(choices, routed=family.experts is not None)
    units = Units(choices, choices.block or PORTABLE, selector.layout)
    names, precisions = [], dict[str, bool]()
    for name, values in tensors.items() if isinstance(tensors, Mapping) else tensors:
        dtype = _NAMES.get(values.dtype, "C64")  # any other is kept, as complex numbers are
        tensor = Tensor(clean_name(name, family), dtype, tuple(values.shape))
        refuse_quantized(tensor, "The stream")
        names.append(tensor.name)
        decision = selector.decide([tensor, *_fused_with(tensor, family)])[0]
        group, wanted = precision_group(tensor.name), decision.quantize
        if len(tensor.shape) > 1 and precisions.setdefault(group, wanted) != wanted:
            raise Fp8ConvertError(
                f"A pattern splits {group}, which needs one precision. Name all of it."
            )
        made = list(units.of(decision))
        if decision.quantize:
            yield from _quantized(values.detach().contiguous(), made, choices.recipe.name)
        else:
            rounded = made[0].outputs[0].dtype != tensor.dtype
            yield tensor.name, values.detach().bfloat16() if rounded else values.detach()
    check_patterns("keep", choices.keep, names, "tensor")
    check_patterns("quantize", choices.quantize, names, "tensor")


def _fused_with(tensor: Tensor, rules: Rules) -> list[Tensor]:
    """Stand-ins for the weights that must share its precision, which may not have come yet."""
    names = siblings(tensor.name)
    if module := experts_module(tensor.name):
        parts = (rules.experts or Experts()).names
        names = [f"{module}.0.{part}.weight" for part in parts]
        names += [f"{module}.gate_up_proj", f"{module}.down_proj"]
    return [Tensor(name, tensor.dtype, (1, 1)) for name in names if name != tensor.name]


def _quantized(
    source: torch.Tensor, units: list[Unit], recipe: str
) -> Iterator[tuple[str, torch.Tensor]]:
    """Carries out the units' jobs, whose offsets are from the start of each tensor."""
    jobs = [_recodes(unit) for unit in units]
    flat = [job for own in jobs for job in own]
    if not flat:
        return
    kernel = flat[0].kernel
    source = source.to(TORCH_DTYPES[kernel.dtype])
    stored = str(kernel.arithmetic.scale_dtype)
    matrices = [_view(source, job.weights) for job in flat]
    results = iter(quantize_all(matrices, recipe, kernel.block, scale_dtype=stored))
    for unit, own in zip(units, jobs, strict=True):
        pairs = [next(results) for _ in own]
        for side, output in enumerate(unit.outputs):
            dtype = SAFETENSORS_DTYPES[output.dtype]
            if len(own) == 1 and not own[0].codes.transposed:
                yield output.name, pairs[0][side].view(dtype).reshape(output.shape)
                continue
            whole = source.new_empty(output.shape, dtype=dtype)
            for job, pair in zip(own, pairs, strict=True):
                _view(whole, (job.codes, job.scales)[side]).copy_(pair[side].view(dtype))
            yield output.name, whole


def _recodes(unit: Unit) -> list[Recode]:
    jobs = unit.fill(*unit.outputs) if callable(unit.fill) else ()
    return [job for job in jobs if isinstance(job, Recode)]


def _view(tensor: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    strides = (1, matrix.stride) if matrix.transposed else (matrix.stride, 1)
    return tensor.as_strided(
        matrix.shape, strides, int(tensor.storage_offset()) + matrix.offset // matrix.itemsize
    )
