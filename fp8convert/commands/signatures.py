"""Tell a caller which argument has the wrong type, in place of an error from deep inside."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from os import PathLike
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import listed

_WORDS = {
    str: "a string",
    PathLike: "a path",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    dict: "a dict",
    tuple: "a pair of integers",
    Iterable: "a list of strings",
}
_FOR_A_MODEL = (
    "Save it with save_pretrained() and give that folder, or quantize it in memory with "
    "fp8convert.quantize_named()."
)


def explaining_types(command: Callable[..., Any]) -> Callable[..., Any]:
    """Types are looked at only after a failure, so whatever acts like the right one is taken."""
    signature = inspect.signature(command)

    @wraps(command)
    def explained(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        try:
            return command(*arguments, **keywords)
        except (TypeError, AttributeError) as error:
            for name, value in given.items():
                if fault := _fault_of(name, value, signature.parameters[name].annotation):
                    raise Fp8ConvertError(fault) from error
            raise

    explained.__module__ = "fp8convert"  # where pickle finds it
    return explained


def _fault_of(name: str, value: Any, annotation: Any) -> str | None:
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = [
        get_origin(kind) or kind for kind in (get_args(annotation) if is_union else [annotation])
    ]
    if not all(kind in _WORDS or kind is NoneType for kind in kinds):
        return None
    if any(_is_of(value, kind) for kind in kinds):
        return None
    is_model = hasattr(value, "state_dict") or (isinstance(value, dict) and PathLike in kinds)
    wanted = listed([_WORDS[kind] for kind in kinds if kind is not NoneType], "or")
    step = _FOR_A_MODEL if is_model else "Correct the call."
    return f"`{name}` must be {wanted}, and this {type(value).__name__} is not. {step}"


def _is_of(value: Any, kind: type) -> bool:
    if kind is Iterable and isinstance(value, list | tuple | set):
        return all(isinstance(item, str) for item in value)
    return isinstance(value, int | float if kind is float else kind)
