"""Tensors with no data, and a record of where a loader puts them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch.utils._python_dispatch import TorchDispatchMode

Headers = Sequence[tuple[str, str, list[int]]]  # each tensor's name, dtype and shape

_DTYPES = {"F8_E8M0": torch.float8_e8m0fnu} | _TYPES
_aten = torch.ops.aten


def meta_tensors(headers: Headers) -> Iterator[tuple[str, torch.Tensor]]:
    for name, dtype, shape in headers:
        yield name, torch.empty(shape, dtype=_DTYPES[dtype], device="meta")


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Tracer(TorchDispatchMode):
    """Follows each tensor through views and casts to a parameter, and counts the values written.

    That shows what a loader's own report does not: a tensor that it passes over or cuts short, and
    one expert that is missing from a parameter which holds them all.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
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
        flat = (one for arg in args for one in (arg if isinstance(arg, list) else [arg]))
        inputs = [one for one in flat if isinstance(one, torch.Tensor) and one.is_meta]
        names = frozenset[str]().union(*(self._names.get(_storage(one), ()) for one in inputs))
        self._read.update({_storage(one): one.numel() for one in inputs})
        if op in (_aten.copy_.default, _aten.fill_.Tensor, _aten.fill_.Scalar, _aten.zero_.default):
            if op is _aten.copy_.default:
                args[1].expand(args[0].shape)  # raises as the copy would
            self.used |= names
            self._written[_storage(args[0])] += args[0].numel()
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
