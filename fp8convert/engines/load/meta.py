"""Tensors with no data, and a record of where a loader puts them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Headers = Sequence[tuple[str, str, list[int]]]  # each tensor's name, dtype and shape

_DTYPES = {"F8_E8M0": torch.float8_e8m0fnu} | _TYPES
_EXPERT = re.compile(r"(.*\.experts)\.(\d+\..*)")
_aten = torch.ops.aten


def meta_tensors(headers: Headers) -> Iterator[tuple[str, torch.Tensor]]:
    for name, dtype, shape in headers:
        yield name, torch.empty(shape, dtype=_DTYPES[dtype], device="meta")


def with_fewer_experts(headers: Headers) -> tuple[Headers, set[str]]:
    """Keep only expert 0 of layers that repeat an earlier layer's experts; also return its names.

    A loader's time goes by the number of tensors, and nearly all of a large model's are experts'.
    """
    layers = defaultdict[str, set[tuple[object, ...]]](set)
    for name, dtype, shape in headers:
        if expert := _EXPERT.fullmatch(name):
            layers[expert[1]].add((expert[2], dtype, *shape))
    # Keep the lowest layer complete: the loader would skip a multi-token-prediction layer.
    last_first = sorted(layers, key=lambda layer: ("mtp" in layer, len(layer), layer), reverse=True)
    firsts = {frozenset(layers[layer]): layer for layer in last_first}
    repeats = layers.keys() - firsts.values()
    fewer, samples = [], set()
    for header in headers:
        if (expert := _EXPERT.fullmatch(header[0])) and expert[1] in repeats:
            if not expert[2].startswith("0."):
                continue
            samples.add(header[0])
        fewer.append(header)
    return fewer, samples


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Tracer(TorchDispatchMode):
    """Follows each tensor through views and casts to a parameter, and counts the values written.

    That shows what a loader's own report does not: a tensor that it skips or cuts short, and
    one expert that is missing from a parameter which holds them all.
    """

    def __init__(self, samples: Collection[str] = ()) -> None:
        """Each of `samples` stands for all the tensors of its parameter."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._samples = samples
        self.used: set[str] = set()
        self.last: str | None = None
        self._names: dict[int, frozenset[str]] = {}
        self._alive: list[torch.Tensor] = []  # or a storage's address would be used again
        self._read, self._written = Counter[int](), Counter[int]()

    def feed(self, tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors.items():
            self.last, self._names[_storage(tensor)] = name, frozenset([name])
            yield name, tensor
        self.last = None

    def values_read(self, tensor: torch.Tensor) -> int:
        return self._read[_storage(tensor)]

    def values_written(self, parameter: torch.Tensor) -> int:
        if names := self._names.get(_storage(parameter)):  # it was assigned, not copied into
            self.used |= names
            return parameter.numel()
        return self._written[_storage(parameter)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        inputs = [arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor) and arg.is_meta]
        names = frozenset[str]()
        for tensor in inputs:
            names |= self._names.get(_storage(tensor), frozenset())
            self._read[_storage(tensor)] += tensor.numel()
        if op in (_aten.copy_.default, _aten.fill_.Tensor, _aten.fill_.Scalar, _aten.zero_.default):
            if op is _aten.copy_.default:
                args[1].expand(args[0].shape)  # raises as the copy would
            self.used |= names
            whole = any(name in self._samples for name in names)
            count = args[0].untyped_storage().nbytes() if whole else args[0].numel()
            self._written[_storage(args[0])] += count
            return args[0]
        if inputs and op is _aten._local_scalar_dense.default:
            self.used |= names
            return 1.0 if inputs[0].is_floating_point() else 1
        if inputs:
            kwargs.pop("device", None)
        result = op(*args, **kwargs)
        if names and isinstance(result, torch.Tensor):
            self._names[_storage(result)] = names
            self._alive.append(result)
        return result
