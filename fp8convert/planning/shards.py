"""Output shards, from units: the tensors that must lie in one shard, and the way to fill them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from fp8convert.checkpoint.documents import INDEX
from fp8convert.checkpoint.header import Tensor, lay_out
from fp8convert.checkpoint.index import render_index, shard_name
from fp8convert.model.names import is_weight
from fp8convert.planning.jobs import Copy, Job, OutputFile

MAX_OUTPUT_HEADER_BYTES = 24_000_000  # the Hub's parser stops at 25 MB


class Unit(NamedTuple):
    outputs: tuple[Tensor, ...]
    # The one output's bytes, or a function from the outputs, at their offsets, to their jobs.
    fill: bytes | Callable[..., Iterable[Job]]
    source: str = ""  # the file that it comes from, if any


def copied(*tensors: Tensor, to_bf16: bool = False) -> Unit:
    def fill(*outputs: Tensor) -> Iterator[Job]:
        for tensor, output in zip(tensors, outputs, strict=True):
            yield Copy(tensor, output.offset, is_weight(tensor.name), to_bf16)

    outputs = tuple(tensor._replace(dtype="BF16") if to_bf16 else tensor for tensor in tensors)
    return Unit(outputs, fill, tensors[0].file)


def plan_files(
    units: Iterable[Unit], side_files: Mapping[str, int], max_shard_size: int | None
) -> list[OutputFile]:
    """The shards, the side files and the index."""
    groups = list(_group(units, max_shard_size))
    files, shards, total = [], {}, 0
    for number, group in enumerate(groups, 1):
        name = shard_name(number, len(groups))
        shards[name] = tensors = [tensor for unit in group for tensor in unit.outputs]
        head, offsets, size = lay_out(tensors)
        total += size - len(head)
        known = ((offsets[u.outputs[0].name], u.fill) for u in group if isinstance(u.fill, bytes))
        files.append(OutputFile(name, size, ((0, head), *known), partial(_jobs, group, offsets)))
    for name, size in side_files.items():
        whole = [Copy(Tensor(name, "U8", (size,), 0, name), 0)]
        files.append(OutputFile(name, size, make_jobs=whole.copy))
    files.append(OutputFile.of(INDEX, render_index(shards, total)))
    return files


def _jobs(units: Iterable[Unit], offsets: Mapping[str, int]) -> Iterator[Job]:
    for outputs, fill, _ in units:
        if callable(fill):
            yield from fill(*[Tensor(t.name, t.dtype, t.shape, offsets[t.name]) for t in outputs])


def _group(units: Iterable[Unit], max_size: int | None) -> Iterator[list[Unit]]:
    """Without a size, an output shard is a source shard, unless its header would be too long."""
    group: list[Unit] = []
    header = size = 0
    for unit in units:
        # As if every unit were a weight and its scales.
        entries = 2 * (len(unit.outputs[0].name.encode()) + 110)
        unit_size = sum(tensor.size for tensor in unit.outputs) + entries if max_size else 0
        if max_size:
            full = size + unit_size > max_size
        else:
            full = bool(group) and unit.source not in ("", group[0].source)
        if group and (full or header + entries > MAX_OUTPUT_HEADER_BYTES):
            yield group
            group, header, size = [], 0, 0
        group.append(unit)
        header, size = header + entries, size + unit_size
    if group:
        yield group
