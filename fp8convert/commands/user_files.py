"""The small files that options name: rules, a KV cache's scales, and texts."""

import os
from pathlib import Path

import numpy as np

from fp8convert.checkpoint.documents import (
    MAX_DOCUMENT_BYTES,
    Document,
    decode_text,
    parse_document,
)
from fp8convert.checkpoint.matrix import Matrix, read_matrix
from fp8convert.checkpoint.source import read_source
from fp8convert.commands.locate import locate
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.quant.backend import Dtype
from fp8convert.sizes import format_size


def _path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


def _read(path: str | os.PathLike[str]) -> bytes:
    with explained(f"read {path}"), _path(path).open("rb") as file:
        data = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        limit = format_size(MAX_DOCUMENT_BYTES)
        raise Fp8ConvertError(
            f"{path} is over the limit of {limit}. Check that it is the right file."
        )
    return data


def read_document(path: str | os.PathLike[str]) -> Document:
    return parse_document(_read(path), str(path))


def read_text(path: str | os.PathLike[str]) -> str:
    text = decode_text(_read(path)).strip()
    if not text or "\0" in text:
        raise Fp8ConvertError(
            f"{path} is {'no text' if text else 'empty'}. Give a text file in UTF-8."
        )
    return text


def read_numbers(path: str | os.PathLike[str]) -> Document:
    """A JSON file, or a checkpoint's tensors that are named as scales, each as a list."""
    if str(path).lower().endswith(".json") or (
        _path(path).is_file() and _path(path).suffix != ".safetensors"
    ):
        return read_document(path)
    files, numbers = locate(path), {}
    for tensor in read_source(files).tensors:
        if tensor.name.endswith(("k_scale", "v_scale")) and tensor.dtype in Dtype.__members__:
            bits = read_matrix(files, Matrix.flat(tensor))
            numbers[tensor.name] = np.ravel(Dtype[tensor.dtype].widen(bits)).tolist()
    return numbers
