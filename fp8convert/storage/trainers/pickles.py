"""Read a pickle as plain data. Nothing that it names is imported or called.

`pickle.Unpickler` with an allow-list would also run nothing, but a few bytes can make it fill the
memory (a large memo index) or crash (a deep tuple as a key).
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pickletools import genops
from typing import Any

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError

MAX_PICKLE_BYTES = 1_000_000_000  # a distributed checkpoint's metadata has 170 bytes for a piece
_MAX_DIMENSIONS = 16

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


def text_of(value: Any) -> str:
    """Validate a name. A pickle can hold a lone surrogate, but UTF-8 cannot."""
    if not isinstance(value, str | int):
        raise ValueError("a name is no string")
    return str(value).encode().decode()


def dtype_of(name: Any) -> str:
    return DTYPES[text_of(name)][0]


def shape_of(value: Any) -> tuple[int, ...]:
    """Validate a shape, strides or a position, which may be a `torch.Size`."""
    numbers = value.arguments[0] if isinstance(value, Call) else value
    is_short = isinstance(numbers, tuple | list) and len(numbers) <= _MAX_DIMENSIONS
    if not (is_short and all(type(n) is int and 0 <= n < 1 << 48 for n in numbers)):
        raise ValueError("a tensor has no valid shape")
    return tuple(numbers)


@contextmanager
def parsing(label: str) -> Iterator[None]:
    """Explain the errors of taking apart data that has another form than torch gives it."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f": {error}" if type(error) is ValueError else ""
        raise BrokenCheckpoint(
            f"{label} is damaged, or is not as torch saves it{cause}. Copy or save it again."
        ) from error


# The opcodes of protocols 2 to 5 whose argument is their value.
_LITERAL_NAMES = """NONE BININT BININT1 BININT2 LONG1 LONG4 BINFLOAT SHORT_BINUNICODE BINUNICODE
    SHORT_BINBYTES BINBYTES BYTEARRAY8"""
_LITERALS = frozenset(_LITERAL_NAMES.split())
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

    A name outside the allow-list is an error or, if `lenient`, becomes `module.name`. A set is
    read as a list, and a frozenset as a tuple.
    """
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each mark
    memo: dict[Any, Any] = {}
    (stream := io.BytesIO(data)).seek(at)
    for opcode, argument, _ in genops(stream):
        match opcode.name:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case name if name in _LITERALS:
                stack.append(argument)
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE" | "FROZENSET":
                items, stack = stack, outer.pop()
                stack.append(tuple(items))
            case "SETITEMS" | "APPENDS" | "ADDITEMS" as name:
                items, stack = stack, outer.pop()
                _add(stack[-1], items, pairs=name == "SETITEMS")
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "GLOBAL" | "STACK_GLOBAL":
                path = argument.split(" ") if argument else (stack.pop(-2), stack.pop())
                module, name = map(text_of, path)
                stack.append(_allowed(module, name, label, lenient))
            case name if name not in ("PROTO", "FRAME", "STOP"):
                _build(name, stack)
    return stack.pop(), stream.tell()


def _build(opcode: str, stack: list[Any]) -> None:
    """Run an opcode that needs only the stack."""
    match opcode:
        case "TUPLE1" | "TUPLE2" | "TUPLE3":
            count = int(opcode[-1])
            stack[-count:] = [tuple(stack[-count:])]
        case "REDUCE" | "NEWOBJ":
            arguments, name = stack.pop(), stack.pop()
            stack.append({} if name == "OrderedDict" and arguments == () else Call(name, arguments))
        case "BUILD":
            state = stack.pop()
            if not isinstance(stack[-1], dict):  # a state dict has only its modules' versions
                stack[-1].state = state
        case "EMPTY_TUPLE":
            stack.append(())
        case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
            stack.append({} if opcode == "EMPTY_DICT" else [])
        case "NEWTRUE" | "NEWFALSE":
            stack.append(opcode == "NEWTRUE")
        case "SETITEM" | "APPEND":
            items = [stack.pop(-2), stack.pop()] if opcode == "SETITEM" else [stack.pop()]
            _add(stack[-1], items, pairs=opcode == "SETITEM")
        case "NEWOBJ_EX":
            stack[-3:] = [Call(stack[-3], tuple(stack[-2:]))]
        case "POP":  # after an object that contains itself
            stack.pop()
        case _:
            raise ValueError(f"its pickle has the opcode {opcode}")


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


def _allowed(module: str, name: str, label: str, lenient: bool) -> str:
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
