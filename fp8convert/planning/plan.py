"""The plan: every output file, and where each of its bytes comes from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fp8convert.checkpoint.documents import CONFIG, INDEX, MANIFEST, Document, render_document
from fp8convert.checkpoint.header import Tensor, lay_out
from fp8convert.checkpoint.index import build_index, shard_name
from fp8convert.checkpoint.source import Source
from fp8convert.messages import Note
from fp8convert.planning.blocks import choose_block
from fp8convert.planning.choices import Choices
from fp8convert.planning.config import patch_config
from fp8convert.planning.manifest import build_manifest
from fp8convert.planning.rules import is_weight
from fp8convert.planning.selection import select
from fp8convert.quant.backend import Dtype, Kernel
from fp8convert.quant.recipes import Block

MAX_OUTPUT_HEADER_BYTES = 24_000_000  # the Hub's parser stops at 25 MB


@dataclass(frozen=True, slots=True)
class Copy:
    tensor: Tensor  # in the source file; a side file counts as one tensor of bytes
    to: int
    must_be_finite: bool = False


@dataclass(frozen=True, slots=True)
class Quantize:
    tensor: Tensor
    kernel: Kernel
    codes_to: int
    scales_to: int


Job = Copy | Quantize


@dataclass(frozen=True)
class OutputFile:
    name: str
    size: int
    head: bytes = b""  # the part that is known now: a header, or all of a JSON file
    source: str | None = None  # the file that the jobs read
    jobs: tuple[Job, ...] = ()


@dataclass(frozen=True)
class Plan:
    files: tuple[OutputFile, ...]  # in the order of the commit, with the config last
    manifest: Document
    block: Block
    tensors_quantized: int
    tensors_kept: int
    notes: tuple[Note, ...]

    @property
    def jobs(self) -> Iterator[Job]:
        return (job for file in self.files for job in file.jobs)

    @property
    def kernels(self) -> set[Kernel]:
        return {job.kernel for job in self.jobs if isinstance(job, Quantize)}

    @property
    def source_files(self) -> list[str]:
        return list(dict.fromkeys(file.source for file in self.files if file.source))

    @property
    def source_bytes(self) -> int:
        return sum(job.tensor.size for job in self.jobs)

    @property
    def output_bytes(self) -> int:
        return sum(file.size for file in self.files)


def make_plan(source: Source, choices: Choices) -> Plan:
    quantized, selection_notes = select(source, choices)
    weights = [tensor for tensor in source.tensors if tensor.name in quantized]
    block, block_notes = choose_block(weights, choices.block)
    config, config_notes = patch_config(source, quantized, block, choices.recipe)

    kernels = {dtype.name: Kernel(dtype, block, choices.recipe) for dtype in Dtype}
    kernel_of = {weight.name: kernels[weight.dtype] for weight in weights}
    parts = [(name, part) for name, tensors in source.shards.items() for part in _split(tensors)]
    files, shards = [], {}
    for number, (source_name, tensors) in enumerate(parts, 1):
        name = shard_name(number, len(parts))
        file, shards[name] = _plan_shard(name, source_name, tensors, kernel_of)
        files.append(file)
    for name, size in source.side_files.items():
        whole = Copy(Tensor(name, "U8", (size,)), to=0)
        files.append(OutputFile(name, size, source=name, jobs=(whole,)))

    names = [*(file.name for file in files), INDEX, MANIFEST, CONFIG]
    manifest = build_manifest(source.origin, choices, block, names)
    for name, document in ((INDEX, build_index(shards)), (MANIFEST, manifest), (CONFIG, config)):
        text = render_document(document)
        files.append(OutputFile(name, len(text), text))
    notes = (*source.notes, *selection_notes, *block_notes, *config_notes)
    return Plan(
        tuple(files), manifest, block, len(weights), len(source.tensors) - len(weights), notes
    )


def _split(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """An output shard is a source shard, unless the added scales would make its header too long."""
    part: list[Tensor] = []
    header_bytes = 0
    for tensor in tensors:
        entries = 2 * (len(tensor.name.encode()) + 110)  # a weight's and a scale's
        if part and header_bytes + entries > MAX_OUTPUT_HEADER_BYTES:
            yield part
            part, header_bytes = [], 0
        part.append(tensor)
        header_bytes += entries
    if part:
        yield part


def _scale_name(weight: Tensor) -> str:
    return f"{weight.name}_scale_inv"


def _plan_shard(
    name: str, source_name: str, tensors: Sequence[Tensor], kernel_of: dict[str, Kernel]
) -> tuple[OutputFile, list[Tensor]]:
    outputs = []
    for tensor in tensors:
        if kernel := kernel_of.get(tensor.name):
            outputs.append(Tensor(tensor.name, "F8_E4M3", tensor.shape))
            outputs.append(Tensor(_scale_name(tensor), "F32", kernel.block.grid(*tensor.shape)))
        else:
            outputs.append(tensor)
    head, offsets = lay_out(outputs)
    jobs = tuple(
        Quantize(tensor, kernel, offsets[tensor.name], offsets[_scale_name(tensor)])
        if (kernel := kernel_of.get(tensor.name))
        else Copy(tensor, offsets[tensor.name], must_be_finite=is_weight(tensor))
        for tensor in tensors
    )
    size = len(head) + sum(tensor.size for tensor in outputs)
    return OutputFile(name, size, head, source_name, jobs), outputs
