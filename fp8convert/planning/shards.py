"""Which units go in each shard and where, and the index that lists them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from fp8convert.model.weights import Parameter
from fp8convert.planning.units import Unit, copies
from fp8convert.storage.documents import INDEX
from fp8convert.storage.header import Layout
from fp8convert.storage.index import index_size, render_index
from fp8convert.storage.listing import shard_name
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.jobs import Job, Known, OutputFile

MAX_OUTPUT_HEADER_BYTES = 24_000_000  # the Hub's parser stops at 25 MB


def plan_files(
    units: Sequence[Unit], side_files: Mapping[str, int], max_shard_size: int | None
) -> list[OutputFile]:
    """Plan the shards, the side files and the index."""
    groups = list(_groups(units, max_shard_size))
    shards = [_Shard(shard_name(at, len(groups)), group) for at, group in enumerate(groups, 1)]
    files = [
        OutputFile(shard.name, shard.layout.size, shard.known, shard.jobs, shard.unplaced_jobs)
        for shard in shards
    ]
    names = {shard.name: shard.layout.names for shard in shards}
    total = sum(shard.layout.data_size for shard in shards)
    for name, size in side_files.items():
        whole = Parameter(Tensor(name, "U8", (size,), 0, name))
        files.append(OutputFile(name, size, make_jobs=partial(copies, whole, whole)))
    index = OutputFile(INDEX, index_size(names, total), lambda: [(0, render_index(names, total))])
    return [*files, index]


def _groups(units: Iterable[Unit], max_size: int | None) -> Iterator[list[Unit]]:
    """Group units into shards: by size, or else as in the source. Long headers also split."""
    group, header, size, file = list[Unit](), 0, 0, ""
    for unit in units:
        output = unit.output
        # As if every unit were at least a weight and its scales.
        entries = (3 if output.global_scale else 2) * (len(output.tensor.name.encode()) + 110)
        if max_size:
            added = entries + sum(part.size for part in output.parts)
            is_full = size + added > max_size
        else:
            added, is_full = 0, unit.source not in ("", file)
        if group and (is_full or header + entries > MAX_OUTPUT_HEADER_BYTES):
            yield group
            group, header, size, file = [], 0, 0, ""
        group.append(unit)
        header, size, file = header + entries, size + added, unit.source or file
    if group:
        yield group


class _Shard:
    def __init__(self, name: str, units: Sequence[Unit]) -> None:
        self.name, self._units = name, units
        self.layout = Layout([part for unit in units for part in unit.output.parts])

    def known(self) -> Known:
        yield 0, self.layout.header()
        filled = {u.output.tensor.name: u.fill for u in self._units if isinstance(u.fill, bytes)}
        offsets = self.layout.offsets() if filled else {}
        for name, data in filled.items():
            yield offsets[name], data

    def jobs(self) -> Iterator[Job]:
        offsets = self.layout.offsets()
        for unit in self._units:
            if callable(unit.fill):
                yield from unit.fill(_placed(unit.output, offsets))

    def unplaced_jobs(self) -> Iterator[Job]:
        for unit in self._units:
            if callable(unit.fill):
                yield from unit.fill(unit.output)


def _placed(output: Parameter, offsets: Mapping[str, int]) -> Parameter:
    """A table's shared scale gets the offset -1 in the shards that do not hold it."""
    tensor, scales, scheme, fused, number, stored = output
    offset = offsets[(stored or tensor).name]
    return Parameter(
        Tensor(tensor.name, tensor.dtype, tensor.shape, offset),
        scales and Tensor(scales.name, scales.dtype, scales.shape, offsets.get(scales.name, -1)),
        scheme,
        fused,
        number and Tensor(number.name, number.dtype, number.shape, offsets[number.name]),
        stored and Tensor(stored.name, stored.dtype, stored.shape, offset),
    )
