"""Read an update's two factors from the adapter's file, as the merge kernel takes them."""

from collections.abc import Callable
from functools import lru_cache
from threading import Lock
from typing import Any

import numpy as np

from fp8convert.errors import BadSource
from fp8convert.lora.matching import PlacedLora
from fp8convert.quant.dtypes import Bits, Dtype, Floats
from fp8convert.quant.merge import Factors
from fp8convert.storage.files import Files
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.tensors import Tensor

_KEPT = 8  # tensors: the factors of two layers' experts, which every expert needs again
_KEPT_READY = 4  # matrices: each of a matrix's strips needs its factors


class FactorCache:
    def __init__(self, files: Files) -> None:
        self._files, self._lock = files, Lock()
        self._read: Callable[[Tensor], Bits] = lru_cache(_KEPT)(self._read_checked)
        self.of: Callable[[PlacedLora, int, int], Factors] = lru_cache(_KEPT_READY)(self._of)
        # DoRA's scales of each matrix whose outputs are columns. They take a pass of their own.
        self.column_lock, self.column_scales = Lock(), dict[tuple[str, int], Floats]()

    def __reduce__(self) -> tuple[Any, ...]:
        return FactorCache, (self._files,)

    def row(self, tensor: Tensor, index: int) -> Floats:
        """Return DoRA's magnitudes, or a trained token, as a matrix of one row."""
        with self._lock:
            return Dtype[tensor.dtype].widen(self._read(tensor)[index : index + 1])

    def _of(self, update: PlacedLora, matrix: int, rows: int) -> Factors:
        """Return the factors of one matrix of a stored tensor, which has that many rows."""
        lora, expert = update.lora, matrix if update.expert is None else update.expert
        with self._lock:
            a, b = self._read(lora.a), self._read(lora.b)
        # PEFT lays A out as [expert, rank, in], and B as [out, rank, expert].
        ranks = slice(expert * lora.rank, (expert + 1) * lora.rank)
        a, b = a[ranks], b[:, ranks if lora.b_by_expert else slice(expert, None, update.experts)]
        sides = (a, Dtype[lora.a.dtype]), (b, Dtype[lora.b.dtype])
        right, left = (dtype.widen(np.ascontiguousarray(bits)) for bits, dtype in sides)
        if update.transposed:
            left, right = right.T, left.T
        rounds_update = (lora.is_embedding or lora.by_parameter) and not lora.magnitude
        return Factors.of(left[update.first_row :][:rows], right, lora.scale, rounds_update)

    def _read_checked(self, tensor: Tensor) -> Bits:
        bits = read_matrix(self._files, Matrix.of(tensor))
        if not np.isfinite(Dtype[tensor.dtype].amax(bits)):
            raise BadSource(
                f"{tensor.name} in {self._files.label()} has NaN or infinity. Give an adapter from "
                "before the training diverged."
            )
        return bits
