"""The memory that a calibration needs, and the threads that it takes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.memory import available_memory
from fp8convert.evaluate.windows import WINDOW
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import format_size
from fp8convert.model.names import experts_module, is_table, layer_of
from fp8convert.stream.buffers import usable_cores
from fp8convert.stream.jobs import OutputFile

BATCHES = 4  # of windows. Each has two threads, and only one batch moves at a time


def strip_values(device: torch.device) -> int:
    """Return how many of a weight's values are rounded at once. A GPU has a thread for each row."""
    return 1 << 26 if device.type == "cuda" else 1 << 22


def memory_needed(
    source: Checkpoint, outputs: Iterable[OutputFile], tokens: int, device: torch.device
) -> tuple[int, int]:
    """Return the bytes for the work on one weight, and those that the stopped runs hold."""
    targets = (job.target for file in outputs for job in file.jobs)
    shapes = {t.values.shape for t in targets if t.scheme and not is_table(t.name)}
    largest = max((rows * cols for rows, cols in shapes), default=0)
    widest = max((cols for _, cols in shapes), default=0)
    in_layers = (t for name, t in source.tensors.items() if layer_of(name) is not None)
    dense = (t.shape for t in in_layers if len(t.shape) == 2 and not experts_module(t.name))
    inner, hidden = max(map(max, dense), default=0), source.rules.architecture.hidden or widest
    # A stopped run holds a layer's inner values and four hidden states, or attention's eight.
    held = 2 * tokens * max(inner + 4 * hidden, 8 * hidden)
    moving = 3 * inner * tokens // BATCHES
    rounding = widest**2 + 5 * largest + 5 * min(largest, strip_values(device))
    return 4 * max(moving, rounding), 4 * held


def disk_for_states(source: Checkpoint, tokens: int) -> int:
    """Both models' hidden states are kept after two layers, in fp32, and a third's are written."""
    return 2 * 3 * 4 * tokens * (source.rules.architecture.hidden or 0)


def check_memory(
    source: Checkpoint, outputs: Iterable[OutputFile], tokens: int, device: torch.device
) -> str:
    """Return what the calibration will take, in words."""
    for_weight, for_text = memory_needed(source, outputs, tokens, device)
    needed, available = for_weight + for_text, available_memory(device)
    text = f"Calibrating on {tokens:,} tokens needs about {format_size(needed)} on {device}"
    if needed <= available:
        return f"{text}."
    fitting = (available - for_weight) * tokens // for_text
    shorter = f", or a --calibration-text of {fitting:,} tokens" if fitting > WINDOW else ""
    other = ", or use --device cpu" if device.type == "cuda" else ""
    raise Fp8ConvertError(
        f"{text}, which has {format_size(available)} of memory left. Give the job "
        f"more{shorter}{other}."
    )


@contextmanager
def threads(most: int | None) -> Iterator[None]:
    """torch counts the machine's cores, also where a container's quota allows fewer."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, most or usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)
