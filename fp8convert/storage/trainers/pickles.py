"""Read a pickle as plain data. Nothing that it names is imported or called.

`pickle.Unpickler` with an allow-list would also run nothing, but a few bytes can make it fill the
memory (a large memo index) or crash (a deep tuple as a key).
"""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError

MAX_PICKLE_BYTES = 1_000_000_000  # a distributed checkpoint's metadata has 170 bytes for a piece

RESAVE = (
    "Nothing in it was run. If you trust it, load it with its trainer and save only the model's "
    "weights, as safetensors."
)

# For each of torch's dtypes: its name in safetensors, and the class of its storages if it has one.
DTYPES = {
    "float64": ("F64", "DoubleStorage"),
    "float32": ("F32", "FloatStorage"),
    "float16": ("F16", "HalfStorage"),
    "bfloat16": ("BF16", "BFloat16Storage"),
    "int64": ("I64", "LongStorage"),
    "int32": ("I32", "IntStorage"),
    "int16": ("I16", "ShortStorage"),
    "int8": ("I8", "CharStorage"),
    "uint8": ("U8", "ByteStorage"),
    "bool": ("BOOL", "BoolStorage"),
    "uint64": ("U64", ""),
    "uint32": ("U32", ""),
    "uint16": ("U16", ""),
    "float8_e4m3fn": ("F8_E4M3", ""),
    "float8_e5m2": ("F8_E5M2", ""),
    "float8_e8m0fnu": ("F8_E8M0", ""),
}
_BY_MODULE = {
    "collections": "OrderedDict",
    "_codecs": "encode",  # bytes, in protocol 2
    "__builtin__": "getattr set",  # getattr names a nested class
    "builtins": "getattr set",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "torch": " ".join(["Size Tensor device", *DTYPES, *(kind for _, kind in DTYPES.values())]),
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_wrapper_subclass "
    "_rebuild_parameter _rebuild_parameter_with_state",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "torch.distributed._mesh_layout": "_MeshLayout _FlatLayout",
    "torch.distributed._shard.metadata": "ShardMetadata",
    "torch.distributed._shard.sharded_tensor.api": "ShardedTensor",
    "torch.distributed._shard.sharded_tensor.metadata": "ShardedTensorMetadata TensorProperties "
    "MEM_FORMAT_ENCODING",
    "torch.distributed._shard.sharded_tensor.shard": "Shard",
    "torch.distributed._shard.sharding_spec.api": "EnumerableShardingSpec",
    "torch.distributed._shard.sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING",
    "torch.distributed.device_mesh": "DeviceMesh",
    "torch.distributed.remote_device": "_remote_device",
    "torch.distributed.tensor": "DTensor",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta ShardOrderEntry",
    "torch.distributed.tensor.placement_types": "Shard Replicate Partial _StridedShard",
}
ALLOWED = {(module, name) for module, names in _BY_MODULE.items() for name in names.split()}
# Training state has these. They are never read, so they need only be known to make no weights.
_OF_PLAIN_DATA = re.compile(
    r"(builtins|__builtin__|collections|datetime|copy_?reg|functools)\.(frozenset|x?range|slice"
    r"|complex|bytearray|bytes|defaultdict|deque|date|datetime|time|timedelta|timezone|partial"
    r"|_reconstructor)|numpy\.(random\..*|[\w.]*(dtype|scalar|_reconstruct|_frombuffer))"
)


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """Stands for the object that unpickling would make. Classes and functions are their names."""

    name: Any
    arguments: Any
    state: Any = None
    items: Any = None  # a dict or a list, if it is a container of that kind

    @property
    def fields(self) -> dict[str, Any]:
        return fields_of(self.state)


def fields_of(state: Any) -> dict[str, Any]:
    """Return an object's attributes. The state of one with slots is a pair of dicts."""
    match state:
        case dict():
            return state
        case (dict() | None as attributes, dict(slots)):
            return (attributes or {}) | slots
    raise ValueError("an object has no attributes")


@contextmanager
def parsing(label: str) -> Iterator[None]:
    """Explain the errors of taking apart data that has another form than torch gives it."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
        struct.error,
    ) as error:
        cause = f": {error}" if type(error) is ValueError else ""
        raise BrokenCheckpoint(
            f"{label} is damaged, or is not as torch saves it{cause}. Copy or save it again."
        ) from error


# The opcodes of protocols 2 to 5, as `pickletools` documents them. These have a number after them.
_OPERANDS = {
    code: struct.Struct(layout)
    for layout, codes in {
        "<B": b"Kq\x8cC\x8a\x80",
        "<H": b"M",
        "<i": b"J",
        "<I": b"jrXB\x8b",
        "<Q": b"\x96\x95",
        ">d": b"G",
    }.items()
    for code in codes
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_KEYS = (str, int, float, bool, bytes, Call, type(None))


def unpickle(
    data: bytes,
    label: str,
    persistent: Callable[[Any], Any] = lambda key: key,
    at: int = 0,
    *,
    lenient: bool = False,
) -> tuple[Any, int]:
    """Return the pickle that starts `at`, and its end. `persistent` stands in for a storage.

    A name outside the allow-list is an error or, if `lenient`, becomes `module.name`.
    """
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each mark
    memo: dict[int, Any] = {}
    while True:
        code, at = data[at], at + 1
        if code == 0x94:  # MEMOIZE. It and the next are half of all opcodes, so they come first.
            memo[len(memo)] = stack[-1]
        elif code == 0x68:  # BINGET
            stack.append(memo[data[at]])
            at += 1
        elif operand := _OPERANDS.get(code):
            (number,), at = operand.unpack_from(data, at), at + operand.size
            if code in b"qr":
                memo[number] = stack[-1]
            elif code in b"j":
                stack.append(memo[number])
            elif code in b"KMJG":
                stack.append(number)
            elif code not in b"\x80\x95":  # the protocol and a frame's length are not needed
                stack.append(_decoded(code, data[at : at + number]))
                at += number
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in b"(":
            outer.append(stack)
            stack = []
        elif code in b"tue\x90\x91":  # each takes all since the last mark
            items, stack = stack, outer.pop()
            if code in b"t\x91":  # a frozenset is read as a tuple
                stack.append(tuple(items))
            else:
                _add(stack[-1], items, pairs=code in b"u")
        elif code in b"Q":
            stack.append(persistent(stack.pop()))
        elif code in b"ci":  # GLOBAL, and INST, which is refused but for its name
            end = data.index(b"\n", data.index(b"\n", at) + 1)
            module, name = data[at:end].decode().split("\n")
            stack.append(_allowed(module, name, label, lenient and code in b"c"))
            at = end + 1 if code in b"c" else len(data)
        elif code == 0x93:  # STACK_GLOBAL
            stack.append(_allowed(stack.pop(-2), stack.pop(), label, lenient))
        elif code in b".":
            return stack.pop(), at
        else:
            _build(code, stack)


def _decoded(code: int, raw: bytes) -> int | bytes | str:
    if code in b"\x8a\x8b":
        return int.from_bytes(raw, "little", signed=True)
    return raw if code in b"CB\x96" else raw.decode()


def _build(code: int, stack: list[Any]) -> None:
    """Run an opcode that needs only the stack."""
    if code in b"\x85\x86\x87":  # a tuple of one to three
        stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
    elif code in b"R\x81":  # REDUCE, NEWOBJ
        arguments, name = stack.pop(), stack.pop()
        stack.append({} if name == "OrderedDict" and arguments == () else Call(name, arguments))
    elif code in b"}]\x8f":  # a set is read as a list
        stack.append({} if code in b"}" else [])
    elif code in b"b":  # BUILD. A state dict's attributes are only its modules' versions.
        state = stack.pop()
        if not isinstance(stack[-1], dict):
            stack[-1].state = state
    elif code in b"sa":
        items = [stack.pop(-2), stack.pop()] if code in b"s" else [stack.pop()]
        _add(stack[-1], items, pairs=code in b"s")
    elif code == 0x92:  # NEWOBJ_EX
        stack[-3:] = [Call(stack[-3], tuple(stack[-2:]))]
    elif code in b"0":  # POP, after an object that contains itself
        stack.pop()
    else:
        raise ValueError(f"its pickle has the opcode {code:#04x}")


def _add(container: Any, items: list[Any], pairs: bool) -> None:
    if isinstance(container, Call):
        if container.items is None:
            container.items = {} if pairs else []
        container = container.items
    if not isinstance(container, dict):
        container.extend(items)
        return
    for key, value in zip(items[::2], items[1::2], strict=True):
        container[key if type(key) in _KEYS else Call("tuple", key)] = value


def _allowed(module: Any, name: Any, label: str, lenient: bool) -> str:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("its pickle names a class by no string")
    if (module, name) in ALLOWED:
        return name
    if not lenient:
        raise Fp8ConvertError(
            f"{label} is a pickle that {not_allowed(f'{module}.{name}')}. {RESAVE}"
        )
    return f"{module}.{name}"


def not_allowed(name: str) -> str:
    return f"names {name[:200]}, which is not on the allow-list of tensors and their containers"


def is_foreign(name: Any) -> bool:
    return isinstance(name, str) and "." in name


def may_make_weights(call: Call) -> bool:
    """An unknown function may return anything. An object of any class holds only its contents."""
    is_function = (
        is_foreign(call.name) and not call.name.rpartition(".")[2].lstrip("_")[:1].isupper()
    )
    return is_function and not _OF_PLAIN_DATA.fullmatch(call.name)


def contents_of(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield a value and all that it holds, but for what has been `seen`."""
    ahead = [value]
    while ahead:
        value = ahead.pop()
        if not isinstance(value, Call | dict | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, Call):
            ahead += value.arguments, value.state, value.items
        else:
            ahead += value.values() if isinstance(value, dict) else value
