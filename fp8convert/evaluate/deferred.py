"""A weight that stays on disk until the model uses it.

transformers loads these like any tensors. What it does to them on the way, such as stacking experts
or joining gate and up, is only recorded. So each parameter can be made again from the checkpoint at
any time, and knows which stored weights it is made of. Nothing here depends on a model's family.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from fp8convert.errors import Fp8ConvertError

Tensor = torch.Tensor
aten = torch.ops.aten
_TILE_VALUES = 1 << 24  # 64 MiB in fp32
_KEEP_ROWS = {aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default}
# RWKV rescales its weights. Youtu's loader blanks a view of the padding row, which engines do not.
_IN_PLACE = {aten.div_.Tensor: aten.div.Tensor, aten.zero_.default: aten.zeros_like.default}
_MATMULS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}


class Rows(NamedTuple):
    """A range of a stored tensor's first dimension."""

    name: str
    start: int
    stop: int


class Operation(NamedTuple):
    """A torch call that makes a weight from others."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int | None = None  # which one, if it has several


class Owner(Protocol):
    def read(self, rows: Rows) -> Tensor: ...

    def product(self, inputs: Tensor, weight: "Deferred") -> Tensor:
        """Return `inputs` times the transposed weight, which is [out, in]."""


class Deferred(Tensor):
    origin: Rows | Operation
    owner: Owner

    @staticmethod
    def __new__(
        cls: Any, like: Tensor, device: torch.device, origin: Rows | Operation, owner: Owner
    ) -> "Deferred":
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self.origin, self.owner = origin, owner
        return self  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({next(self.sources())}, {list(self.shape)})"

    def sources(self) -> Iterator[str]:
        """Yield the names of the stored tensors that it is made of."""
        return (rows.name for rows in self.leaves())

    def leaves(self) -> Iterator[Rows]:
        if isinstance(self.origin, Rows):
            yield self.origin
            return
        for part in _deferred_in(self.origin.args):
            yield from part.leaves()

    def value(self) -> Tensor:
        if isinstance(self.origin, Rows):
            return self.owner.read(self.origin)
        function, args, kwargs, output = self.origin
        result = function(*tree_map_only(Deferred, Deferred.value, args), **kwargs)
        return result if output is None else result[output]  # type: ignore[no-any-return]

    def rows(self, start: int, stop: int) -> "Deferred | None":
        """Return a range of the first dimension, if it can be made without reading the rest."""
        origin = self.origin
        if isinstance(origin, Rows):
            part = Rows(origin.name, origin.start + start, origin.start + stop)
            return Deferred(_meta(self)[start:stop], self.device, part, self.owner)
        function, (first, *rest), kwargs, _ = origin
        dims = [dim % self.ndim for dim in tree_leaves(rest) if isinstance(dim, int)]
        if function is aten.stack.default and dims in ([], [0]):
            return function(first[start:stop])  # type: ignore[no-any-return]
        if not (
            function in _KEEP_ROWS
            or (function in (aten.cat.default, aten.transpose.int) and dims and all(dims))
            or (function is aten.permute.default and dims[0] == 0)
        ):
            return None
        parts = tree_map_only(Deferred, lambda part: part.rows(start, stop), first)
        if any(part is None for part in (parts if isinstance(parts, list | tuple) else [parts])):
            return None
        return function(parts, *rest, **kwargs)  # type: ignore[no-any-return]

    def tiles(self) -> Iterator[tuple[int, "Deferred"]]:
        """Yield ranges of rows that are small enough to hold, each with its first row."""
        step = max(_TILE_VALUES // self.shape[1], 1)
        if len(self) <= step or self.rows(0, 1) is None:
            yield 0, self
            return
        for start in range(0, len(self), step):
            tile = self.rows(start, min(start + step, len(self)))
            assert tile is not None
            yield start, tile

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _as_product(function, *args, **kwargs or {})
            return function(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = dict(kwargs or {}), next(_deferred_in((args, kwargs)))
        if function._schema.is_mutable and isinstance(args[0], Deferred):
            if function not in _IN_PLACE:
                raise NotImplementedError(f"it changes {next(first.sources())} in place")
            before = Deferred(first, first.device, first.origin, first.owner)
            first.origin = Operation(_IN_PLACE[function], (before, *args[1:]), kwargs)
            return first
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_one_index = function is aten.index.Tensor and len(args[1]) == 1
        if is_one_index and [tensor.ndim for tensor in tensors[1:]] == [0]:
            function, args, tensors = aten.select.int, (first, 0, int(tensors[1])), [first]
        gives_tensors = all("Tensor" in str(returned.type) for returned in function._schema.returns)
        if not (gives_tensors and all(isinstance(tensor, Deferred) for tensor in tensors)):
            args, kwargs = tree_map_only(Deferred, Deferred.value, (args, kwargs))
            return function(*args, **kwargs)
        kwargs.pop("device", None)  # it is read onto the device where the model runs
        if function is aten.select.int and args[1] == 0:  # one expert of a stack
            index = args[2] % len(first)
            if (row := first.rows(index, index + 1)) is not None:
                args = row, 0, 0
        result = function(*tree_map_only(Deferred, _meta, args), **kwargs)

        def deferred(like: Tensor, output: int | None = None) -> Deferred:
            return Deferred(
                like, first.device, Operation(function, args, kwargs, output), first.owner
            )

        if isinstance(result, Tensor):
            return deferred(result)
        return [deferred(like, output) for output, like in enumerate(result)]


def _deferred_in(tree: Any) -> Iterator[Deferred]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Deferred))


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _as_product(function: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """Run a linear layer or an embedding, however the model spells it. Return None for the rest."""
    bias = kwargs.get("bias")
    if function is torch.addmm and not kwargs:
        function, (bias, *args) = torch.mm, args  # type: ignore[assignment]
    if len(args) < 2 or isinstance(args[0], Deferred) or not isinstance(args[1], Deferred):
        return None
    inputs, weight, *rest = args
    if function is functional.embedding:
        return _look_up(inputs, weight)
    if function is functional.linear and weight.ndim == 2:
        bias = rest[0] if rest else bias
        result = weight.owner.product(inputs, weight)
    elif function in _MATMULS and weight.ndim == 2:
        result = weight.owner.product(inputs, weight.t())
    elif function in _MATMULS and weight.ndim == inputs.ndim == 3 and len(inputs) == len(weight):
        products = (weight.owner.product(rows, weight[at].t()) for at, rows in enumerate(inputs))
        result = torch.stack(list(products))
    else:
        return None
    return result if bias is None else result + bias  # type: ignore[no-any-return]


def _look_up(ids: Tensor, table: Deferred) -> Tensor:
    if ids.numel() and ids.max() >= len(table):
        raise Fp8ConvertError(
            f"The text needs row {int(ids.max())} of {next(table.sources())}, which has "
            f"{len(table)}. If those are positions, give a shorter text or --max-tokens. If they "
            "are tokens, the tokenizer is not this model's."
        )
    result = torch.empty((*ids.shape, table.shape[1]), dtype=table.dtype, device=ids.device)
    for start, tile in table.tiles():
        if (inside := (ids >= start) & (ids < start + len(tile))).any():
            result[inside] = tile.value()[ids[inside] - start]
    return result


class _Product(torch.autograd.Function):
    """The backward pass reads the weight again, so the graph holds none."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, tiles: list[tuple[int, Deferred]]) -> Tensor:
        context.tiles = tiles
        if len(tiles) == 1:
            return functional.linear(inputs, tiles[0][1].value())
        result = inputs.new_empty((*inputs.shape[:-1], sum(len(tile) for _, tile in tiles)))
        for start, tile in tiles:
            result[..., start : start + len(tile)] = functional.linear(inputs, tile.value())
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        terms = (
            gradient[..., start : start + len(tile)] @ tile.value() for start, tile in context.tiles
        )
        return sum(terms, next(terms)), None


def multiply(inputs: Tensor, weight: Deferred) -> Tensor:
    """Return `inputs` times the transposed weight, holding one tile of it at a time."""
    return _Product.apply(inputs, list(weight.tiles()))  # type: ignore[no-any-return, no-untyped-call]
