"""Where a model runs, and how much of it, of its inputs and of its logits is held at once."""

import ctypes
import resource
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import psutil
import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import format_size
from fp8convert.model.names import experts_module, is_later_expert, layer_of
from fp8convert.quant.devices import parse_device
from fp8convert.storage.cgroups import memory_limits

OUT_OF_MEMORY = "Out of memory while running the model. Give the job more, or use another --device."
_MOST_TOKENS_ON_CPU = 8192  # from here on, reading the weights again costs about a hundredth
_ACTIVE_EXPERTS, _LEAST_WINDOW = 8, 64
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def torch_device(name: str) -> torch.device:
    """Return the one device on which --device has a model run."""
    device = parse_device(name)
    if device.kind == "reference" or len(device.indices) > 1:
        raise Fp8ConvertError(f"No model runs on --device '{name}'. Choose cpu, cuda or cuda:N.")
    if device.kind == "cpu" or (device.kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = max(device.indices, default=0), torch.cuda.device_count()
    if index >= count:
        raise Fp8ConvertError(
            f"There is no {name}: torch {torch.__version__} finds {count or 'no'} CUDA devices. "
            "Use --device cpu, or install a torch that is built for this driver."
        )
    return torch.device("cuda", index)


def available_memory(device: torch.device) -> int:
    """Return the bytes that are left, also under a container's limit and `ulimit -v` or `-d`."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    used, left = psutil.Process().memory_info(), [int(psutil.virtual_memory().available)]
    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(limit - getattr(used, field, used.rss))
    left += (limit - used.rss for limit in memory_limits())
    return max(min(left), 0)


def tokens_at_once(model: Checkpoint, window: int, device: torch.device) -> int:
    """Return how many tokens go through the layers together. Each batch reads every weight."""
    matrices = (t.shape for n, t in model.tensors.items() if layer_of(n) is not None and t.shape)
    widest = max((max(shape[-2:]) for shape in matrices), default=0)
    sizes = model.rules.architecture
    each = 4 * (8 * widest + 3 * (sizes.heads or 1) * window)
    fitting = available_memory(device) // 4 // each
    return min(fitting, _MOST_TOKENS_ON_CPU) if device.type == "cpu" else fitting


def tokens_with_gradients(model: Checkpoint, device: torch.device, roundings: int = 1) -> int:
    """Return how many tokens a backward pass takes. It keeps each layer's inputs and outputs, and
    how each rounding changes the outputs.
    """
    shapes = ((name, t.shape) for name, t in model.tensors.items() if not is_later_expert(name))
    sides = sum(
        sum(shape[-2:]) * (_ACTIVE_EXPERTS if experts_module(name) else 1)
        for name, shape in shapes
        if layer_of(name) is not None and len(shape) > 1
    )
    each = (5 + 3 * roundings) * sides or 1  # measured for one rounding: 5 to 6 bytes
    available = available_memory(device)
    if (fitting := available * 2 // 3 // each) < _LEAST_WINDOW:
        raise Fp8ConvertError(
            f"Ranking {model.name} needs about {format_size(_LEAST_WINDOW * each * 3 / 2)} of "
            f"memory, and {format_size(available)} is available. Use a larger machine."
        )
    return min(1 << fitting.bit_length() - 1, 512 if device.type == "cpu" else 8192)


def logits_at_once(vocabulary: int, device: torch.device) -> int:
    """Return for how many tokens logits are made together. Scoring holds about six copies."""
    return min(max(available_memory(device) // 4 // (6 * 4 * vocabulary), 16), 512)


@contextmanager
def freeing_at_once() -> Iterator[None]:
    """Have glibc give large tensors back to the system. It would keep some for every thread."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)

    def keep_up_to(size: int) -> None:
        mallopt(_M_MMAP_THRESHOLD, size)
        mallopt(_M_TRIM_THRESHOLD, 2 * size)

    keep_up_to(6 << 20)
    try:
        yield
    finally:
        keep_up_to(32 << 20)  # where its own rule ends up


class Cache:
    """Keep a small model whole. Of a large one keep the last weights read, as many as its head."""

    def __init__(self, whole: int, largest: int, available: int) -> None:
        self._room = next((size for size in (whole, largest) if size <= available // 8), 0)
        self._kept = OrderedDict[Hashable, torch.Tensor]()

    def get(self, key: Hashable, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        if key not in self._kept:
            self._kept[key] = make()
            self._room -= self._kept[key].nbytes
        self._kept.move_to_end(key)
        tensor = self._kept[key]
        while self._room < 0:
            self._room += self._kept.popitem(last=False)[1].nbytes
        return tensor
