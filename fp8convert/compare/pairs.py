"""Pair up two checkpoints' weights, whatever their sharding, format and expert layout."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fp8convert.compare.calibration_marks import who_says_calibrated
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint, is_of_activations
from fp8convert.model.names import INPUT_EMBEDDING, OLD_BUFFER, scale_groups
from fp8convert.model.patterns import Patterns, check_patterns
from fp8convert.model.settings import TIED, decoder_of
from fp8convert.model.weights import Parameter, Weight
from fp8convert.quant.dtypes import WEIGHT_DTYPES, Dtype
from fp8convert.quant.schemes import ELEMENTS, TENSOR
from fp8convert.storage.matrix import Matrix
from fp8convert.storage.tensors import DTYPE_BITS, Tensor
from fp8convert.stream.jobs import ScaleGroup

SOURCE_LABELS = "the source", "the quantized model"

# A plain matrix stays the checkpoint's own `Parameter` until it is read: a `Weight` for each of a
# model's experts would take as much memory as the checkpoint itself.
Stored = Parameter | Weight


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A difference between two checkpoints, other than in a tensor's values."""

    # For tensors: only_in_a, only_in_b, shape, dtype, quantized, magnitude, static_scale or
    # unreadable. For the quantization_config: config, layout or skip_list. For the model's config:
    # architecture or setting. Otherwise side_file, recipe, source or unloadable.
    kind: str
    tensor: str | None = None
    text: str
    claim: str = ""  # as in `Remark`


class Pair(NamedTuple):
    name: str
    a: Stored | None  # None if `b` is only to be scanned
    b: Stored
    rows: range | None = None  # the part to read, if not all; for a flat tensor, a range of items

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns that strips are cut from. A flat tensor counts as one column."""
        values = weight_of(self.b).values
        return (values.cols, 1) if is_flat(self.b) else values.shape

    @property
    def size(self) -> int:
        """The bytes of B's values that are read."""
        size = self.b.values.size if isinstance(self.b, Weight) else self.b.tensor.size
        return size if self.rows is None else len(self.rows) * size // self.shape[0]

    def band(self, seed: int, weights: int, step: int = 1) -> "Pair":
        """Cut a large pair down to a random band with a multiple of `step` rows."""
        rows, cols = self.shape
        height = max(weights // max(cols, 1) // step, 1) * step
        if height >= rows:
            return self
        start = random.Random(f"{seed} {self.name}").randrange(0, rows, height)
        return self._replace(rows=range(start, min(start + height, rows)))


@dataclass(frozen=True)
class Pairing:
    """Two checkpoints side by side. If one is the other's source, that one is A."""

    a: Checkpoint
    b: Checkpoint
    from_source: bool
    pairs: list[Pair]  # that --only selects, in the file order of A
    differences: list[Difference]  # likewise
    all_pairs: list[Pair]  # one for each weight of B, whether A has it or not
    calibrated: bool = False  # a side other than the source is, so the looser bound applies

    @cached_property
    def scale_groups(self) -> dict[str, tuple[Stored, ...]]:
        """For each of B's weights with a scale over whole weights, those weights in A."""
        groups, sharing = dict[str, tuple[Stored, ...]](), dict[str, Stored]()
        for name, a, b, _ in self.all_pairs:
            if a and b.scheme and (b.global_scale or b.scheme.shared):
                sharing[name] = a
            elif a and b.scheme and b.scheme.block == TENSOR:
                groups[name] = (a,)
        for names in scale_groups(sharing):
            groups |= dict.fromkeys(names, tuple(map(sharing.__getitem__, names)))
        return groups

    def scale_group_of(self, name: str) -> ScaleGroup:
        members = [(weight_of(a), kernel_dtype(a)) for a in self.scale_groups.get(name, ())]
        return tuple([(weight, dtype) for weight, dtype in members if dtype is not None])


def weight_of(stored: Stored) -> Weight:
    return stored if isinstance(stored, Weight) else stored.matrix()


def is_flat(stored: Stored) -> bool:
    """Return whether it is a whole tensor that is no matrix, and so is read as one row."""
    tensor = stored.tensor
    return len(tensor.shape) != 2 and isinstance(stored, Weight) and stored.name == tensor.name


def kernel_dtype(stored: Stored) -> Dtype | None:
    """Return the dtype in which kernels get the values, or None for integers and the like."""
    return Dtype.F32 if stored.scheme else WEIGHT_DTYPES.get(stored.tensor.dtype)


def alone(model: Checkpoint) -> Pairing:
    """Return a pairing in which each of the model's weights stands alone."""
    weights = _weights_of(model, model, model.can_split_experts()).items()
    return Pairing(model, model, False, [], [], [Pair(name, None, b) for name, b in weights])


def pair_up(
    a: Checkpoint,
    b: Checkpoint,
    only: Sequence[str] = (),
    source: Checkpoint | None = None,
    labels: tuple[str, str] = ("A", "B"),
    calibrated: bool = False,
) -> Pairing:
    """If one side is the other's `source`, differences in quantization are not reported.

    `calibrated` is the user's word; a checkpoint may also say so itself.
    """
    split = all(model.can_split_experts() for model in (a, b) if model is not source)
    in_a, in_b = _weights_of(a, b, split), _weights_of(b, a, split)
    _add_tied_head(in_a, in_b, a)
    first, second, firsts, seconds = (b, a, in_b, in_a) if source is b else (a, b, in_a, in_b)
    if source and was_rounded(second):
        firsts |= {name: _rounded(stored, seconds.get(name)) for name, stored in firsts.items()}
    skipped = uncompared_scales(first, second) if source else set()

    found = [*_unreadable(a, labels[0]), *_unreadable(b, labels[1])]
    excused = skipped | a.faults.keys() | b.faults.keys()
    found += _only_in("only_in_a", labels[0], in_a, in_b, excused, peers=not source)
    found += _only_in("only_in_b", labels[1], in_b, in_a, excused, peers=not source)
    pairs = []
    for name, stored in firsts.items():
        if name in seconds and name not in skipped:
            differences = _differences(name, in_a[name], in_b[name], labels, peers=not source)
            found += differences
            if not (differences and differences[0].kind == "shape"):
                pairs.append(Pair(name, stored, seconds[name]))
    paired = {pair.name for pair in pairs}
    all_pairs = pairs + [Pair(name, None, seconds[name]) for name in seconds if name not in paired]
    if only:
        names = _selected(only, in_a, in_b, [*a.faults, *b.faults])
        pairs = [pair for pair in pairs if pair.name in names]
        found = [difference for difference in found if difference.tensor in names]
    loose = any(
        who_says_calibrated(side, calibrated, source) for side in (a, b) if side is not source
    )
    return Pairing(first, second, bool(source), pairs, found, all_pairs, loose)


def _weights_of(model: Checkpoint, other: Checkpoint, split: bool) -> dict[str, Stored]:
    """Return the readable tensors, cut into the matrices that the other side has too."""
    weights, faults = dict[str, Stored](), model.faults
    slabs = {name: scheme.slabs for name, scheme in other.schemes.items() if scheme.slabs > 1}
    for name, parameter in model.parameters.items():
        tensor, scheme = parameter.tensor, parameter.scheme
        if name in faults:
            continue
        if len(tensor.shape) == 2 and DTYPE_BITS[tensor.dtype] != 6:
            count = (
                slabs[name] if name in slabs and other.tensors[name].shape == tensor.shape else 1
            )
            if count > 1 or (scheme and scheme.slabs > 1):
                weights.update((slab.name, slab) for slab in parameter.weights(slabs=count))
            else:
                weights[name] = parameter
        elif len(tensor.shape) > 2 and _is_stack(tensor, model, other):
            weights.update((weight.name, weight) for weight in parameter.weights(split))
        else:
            weights[name] = Weight(name, tensor, Matrix.flat(tensor))
    return weights


def _is_stack(tensor: Tensor, model: Checkpoint, other: Checkpoint) -> bool:
    """Return whether it holds matrices that either side quantizes, or that `convert` splits."""
    theirs, experts = other.tensors.get(tensor.name, tensor), model.rules.experts
    return (
        tensor.dtype in ELEMENTS
        or (theirs.dtype in ELEMENTS and theirs.shape[:-2] == tensor.shape[:-2])
        or bool(experts and experts.write != "keep" and tensor.name in model.fused)
    )


def _add_tied_head(in_a: dict[str, Stored], in_b: dict[str, Stored], a: Checkpoint) -> None:
    """Compare a tied head that only one side saved with the embedding, as loaders would use it."""
    if not decoder_of(a.config)[1].get(TIED):
        return
    for name in [name for name in in_a.keys() ^ in_b.keys() if name.endswith("lm_head.weight")]:
        has, lacks = (in_a, in_b) if name in in_a else (in_b, in_a)
        embeddings = (lacks[key] for key in lacks if INPUT_EMBEDDING.search(key))
        if embedding := next((e for e in embeddings if _shape(e) == _shape(has[name])), None):
            lacks[name] = embedding
        else:
            del has[name]


def was_rounded(converted: Checkpoint) -> bool:
    return bool((converted.listing.recorded or {}).get("round_to_bf16"))


def _rounded(stored: Stored, converted: Stored | None) -> Stored:
    """Label fp32 values as bf16, so that `in_dtype` rounds them as `--round-to-bf16` did."""
    if stored.tensor.dtype != "F32" or not converted or converted.tensor.dtype == "F32":
        return stored  # a router's bias stays in fp32
    return weight_of(stored)._replace(tensor=stored.tensor._replace(dtype="BF16"))


def uncompared_scales(source: Checkpoint, converted: Checkpoint) -> set[str]:
    """Return the static scales that a conversion may drop or add. It carries over a KV cache's."""
    replaced = not source.quantized or "kv_cache" in (converted.listing.recorded or {})
    static = filter(is_of_activations, source.tensors | converted.tensors)
    return {name for name in static if replaced or not KV_TENSOR.search(name)}


def _unreadable(model: Checkpoint, label: str) -> Iterator[Difference]:
    for name, text in model.faults.items():
        yield Difference(kind="unreadable", tensor=name, text=f"In {label}, {text}")


def _only_in(
    kind: str,
    label: str,
    weights: dict[str, Stored],
    others: dict[str, Stored],
    excused: set[str],
    peers: bool,
) -> Iterator[Difference]:
    for name, stored in weights.items():
        if name in others or name in excused or stored.tensor.name in excused:
            continue
        if peers or not OLD_BUFFER.search(name):
            yield difference_in(name, kind, f"only in {label}")


def difference_in(name: str, kind: str, claim: str) -> Difference:
    return Difference(kind=kind, tensor=name, text=f"{name} is {claim}.", claim=claim)


def _differences(
    name: str, a: Stored, b: Stored, labels: tuple[str, str], peers: bool
) -> list[Difference]:
    """Compare shapes and dtypes. `peers` is False if one checkpoint is the other's source."""
    facts: list[tuple[str, object, object]] = []
    if _shape(a) != _shape(b):
        facts.append(("shape", list(_shape(a)), list(_shape(b))))
    if (peers or not (a.scheme or b.scheme)) and _storage(a) != _storage(b):
        kind = "dtype" if bool(a.scheme) == bool(b.scheme) else "quantized"
        facts.append((kind, _storage(a), _storage(b)))
    return [
        difference_in(name, kind, f"{x} in {labels[0]}, and {y} in {labels[1]}")
        for kind, x, y in facts
    ]


def _shape(stored: Stored) -> tuple[int, ...]:
    if isinstance(stored, Weight) and not is_flat(stored):
        return stored.values.shape
    name, shape = stored.tensor.name, stored.tensor.shape
    return () if shape == (1,) and KV_TENSOR.search(name) else shape  # loaders take either


def _storage(stored: Stored) -> str:
    dtype, scheme = stored.tensor.dtype, stored.scheme
    return f"{dtype} with {scheme.scale_dtype} scales" if scheme else dtype


def _selected(
    only: Sequence[str], in_a: dict[str, Stored], in_b: dict[str, Stored], unreadable: list[str]
) -> set[str]:
    """Return the names that --only selects. An expert also matches by its fused tensor's name."""
    fused = [
        (name, stored.tensor.name)
        for name, stored in (*in_a.items(), *in_b.items())
        if len(stored.tensor.shape) > 2 or name.endswith("]")
    ]
    names = [*(in_a | in_b), *unreadable, *{whole for _, whole in fused}]
    check_patterns("--only", only, names, "tensor")
    picked = set(filter(Patterns(only), names))
    return picked | {name for name, whole in fused if whole in picked}


def sampled(pairs: Sequence[Pair], count: int, seed: int) -> list[Pair]:
    """Pick `count` pairs by their names, whatever the order of the files, and keep their order."""
    by_name = sorted(range(len(pairs)), key=lambda index: pairs[index].name)
    picked = random.Random(seed).sample(by_name, min(count, len(pairs)))
    return [pairs[index] for index in sorted(picked)]
