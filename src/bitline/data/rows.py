"""Arrays that are too large to hold, whose rows are read when they are needed."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import IO, Any
from weakref import finalize

import numpy as np

from bitline._base.types import Array, Shape

_SPOOL_BYTES = 2 << 30
Read = Callable[[int, int], Array]  # gives the rows from the first up to, but not with, the second


@dataclass(frozen=True)
class Rows:
    """Stands for an array. NumPy's functions take it as one, and then read all of it."""

    shape: Shape
    read: Read

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        first, stop, _ = rows.indices(len(self))
        return self.read(first, stop)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)


class Spool:
    """Keeps rows of bytes that are slow to make in a temporary file, for the passes that follow.

    Whatever the file or the disk has no room for is made again.
    """

    def __init__(self, read: Read, row_shape: Shape) -> None:
        self._read, self._shape, self._row_bytes = read, row_shape, prod(row_shape)
        self._file: IO[bytes] | None = None
        self._count = 0  # of the first rows, which the file has

    def __call__(self, first: int, stop: int) -> Array:
        if self._file and stop <= self._count:
            self._file.seek(first * self._row_bytes)
            return np.fromfile(self._file, np.uint8, (stop - first) * self._row_bytes).reshape(
                -1, *self._shape
            )
        rows = self._read(first, stop)
        if first <= self._count and stop * self._row_bytes <= _SPOOL_BYTES:
            self._keep(first, rows)
        return rows

    def _keep(self, first: int, rows: Array) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                finalize(self, self._file.close)
            self._file.seek(first * self._row_bytes)
            if self._file.write(rows.tobytes()) == rows.nbytes:
                self._count = first + len(rows)
        except OSError:
            pass
