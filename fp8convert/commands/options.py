"""What the commands' options share: their signature, and the small files that they name."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import Parameter
from textwrap import indent
from typing import ParamSpec, TypeVar, cast

import numpy as np

from fp8convert.arguments import PathLike, expand
from fp8convert.arguments import one_of as one_of
from fp8convert.commands.aliases import as_patterns as as_patterns
from fp8convert.commands.aliases import without_aliases
from fp8convert.engines.support import USUAL_SIZES
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.messages import format_size
from fp8convert.model.rules import check_rules
from fp8convert.planning.request import Options as Options
from fp8convert.planning.request import WeightOptions
from fp8convert.quant.dtypes import Dtype
from fp8convert.storage.documents import MAX_DOCUMENT_BYTES, Document, parse_document
from fp8convert.storage.listing import read_listing
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.sources import locate

# Any other option is None or False by default.
_DEFAULTS = {"block": "auto", "keep": (), "ignore": (), "quantize": (), "leave_out": ()}
P = ParamSpec("P")
T = TypeVar("T")


def _read(path: PathLike) -> bytes:
    with explained(f"read {path}"), expand(path).open("rb") as file:
        data = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        limit = format_size(MAX_DOCUMENT_BYTES)
        raise Fp8ConvertError(
            f"{path} is over the limit of {limit}. Check that it is the right file."
        )
    return data


def read_document(path: PathLike) -> Document:
    return parse_document(_read(path), str(path), typed=True)


def read_numbers(path: PathLike) -> Document:
    """Read KV cache scales from a JSON file, or from a checkpoint's k_scale and v_scale tensors."""
    place = expand(path)
    if place.suffix.lower() == ".json" or (place.is_file() and place.suffix != ".safetensors"):
        return read_document(path)
    files, numbers = locate(path), {}
    for tensor in read_listing(files).tensors:
        if tensor.name.endswith(("k_scale", "v_scale")) and tensor.dtype in Dtype.__members__:
            bits = read_matrix(files, Matrix.flat(tensor))
            numbers[tensor.name] = np.ravel(Dtype[tensor.dtype].widen(bits)).tolist()
    return numbers


def takes(options: type) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """List a function's `**options` as keywords in its signature, and refuse any other.

    The function gets them without aliases, and `{options}` in its docstring lists them all.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        *parameters, _ = (signature := inspect.signature(function)).parameters.values()
        for name, kind in options.__annotations__.items():
            default = _DEFAULTS.get(name, False if kind is bool else None)
            parameters.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)
            )
        signature = signature.replace(parameters=parameters)

        @wraps(function)
        def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
            signature.bind(*arguments, **keywords)
            given = without_aliases(keywords, "activations" in options.__annotations__)
            return cast(Callable[..., T], function)(*arguments, **given)

        checked.__annotations__ = {p.name: p.annotation for p in parameters}
        checked.__annotations__["return"] = signature.return_annotation
        listed = "\n".join(
            inspect.cleandoc(kind.__doc__ or "") for kind in (WeightOptions, Options)
        )
        checked.__doc__ = (function.__doc__ or "").replace(
            "{options}", indent(listed, " " * 8).strip()
        )
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate


def read_rules(rules: PathLike | Document | None) -> Document | None:
    if rules is None or isinstance(rules, dict):
        return rules and check_rules(rules, "the rules")
    return check_rules(read_document(rules), str(rules))


def parse_share(flag: str, value: float | str | None) -> float | None:
    if value is None:
        return None
    text = str(value).strip()
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= share < math.inf and (share <= 1 or text.endswith("%")):
            return share
    raise Fp8ConvertError(f"{flag} is {value}. Give a share up to 1, such as 0.05, or write 5%.")


def parse_sizes(tp: int | None) -> list[int]:
    """Return the tensor-parallel sizes to try."""
    if tp is not None and tp < 1:
        raise Fp8ConvertError(f"--tp is {tp}. Give 1 or more.")
    return sorted({*USUAL_SIZES, tp or 1})
