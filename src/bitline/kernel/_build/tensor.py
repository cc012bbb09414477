"""Buffers, and the strided views of them that kernels work with."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Shape
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.schema import Scope
from bitline.hardware.isa import operands

ITEM_BYTES = operands.ITEM_BYTES | {"float16": 2}
_ALIGNMENT_BYTES = 8


def check_dtype(what: str, dtype: str) -> str:
    if dtype not in ITEM_BYTES:
        raise BitlineError(f"{what} is {dtype}, which no chip holds: {nearest(dtype, ITEM_BYTES)}")
    return dtype


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT_BYTES


def dense_strides(shape: Shape) -> Shape:
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()


def _listed(given: tuple[Any, ...]) -> list[int]:
    """Return numbers that come one by one or in a sequence, as NumPy takes them, as a list."""
    numbers = given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given
    return [operator.index(n) for n in numbers]


@dataclass(eq=False)
class KernelBuffer:
    """A buffer is named memory with one or more slots. Generation g lies in slot g % slots."""

    name: str
    scope: Scope
    core: int
    dtype: str
    elements: int  # in a slot
    slots: int = 1
    read_only: bool = False
    generation: int = 0
    allocation: int = 0  # counts the calls that asked for it, each of which ends the earlier views
    is_freed: bool = False
    address: int = 0

    @property
    def size_bytes(self) -> int:
        return aligned(self.slots * self.elements * ITEM_BYTES[self.dtype])

    def whole(self, shape: Shape) -> Tensor:
        return Tensor(self, self.allocation, 0, shape, dense_strides(shape))


@dataclass(slots=True, eq=False, repr=False)
class Tensor:
    """A tensor is elements of a buffer. It is indexed, reshaped and transposed as in NumPy."""

    _buffer: KernelBuffer
    _allocation: int
    _offset: int
    shape: Shape
    _strides: Shape  # in elements

    def __repr__(self) -> str:
        return f"'{self._buffer.name}' ({self.dtype}{list(self.shape)} in {self.scope})"

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def dtype(self) -> str:
        return self._buffer.dtype

    @property
    def scope(self) -> str:
        return self._buffer.scope

    @property
    def size(self) -> int:
        return prod(self.shape)

    def _view(self, offset: int, shape: Shape, strides: Shape) -> Tensor:
        return Tensor(self._buffer, self._allocation, offset, shape, strides)

    def __getitem__(self, key: Any) -> Tensor:
        keys = key if isinstance(key, tuple) else (key,)
        if not keys:
            return self
        spare = len(self.shape) - len(keys) + keys.count(None) + keys.count(...)
        if spare < 0:
            raise IndexError(f"too many indices for {self}")
        offset = self._offset
        axis = 0
        shape: list[int] = []
        strides: list[int] = []
        for item in keys:
            if item is None:
                shape.append(1)
                strides.append(0)
            elif item is ...:
                shape += self.shape[axis : axis + spare]
                strides += self._strides[axis : axis + spare]
                axis = axis + spare
                spare = 0
            elif isinstance(item, slice):
                picked = range(*item.indices(self.shape[axis]))
                offset += picked.start * self._strides[axis]
                shape.append(len(picked))
                strides.append(picked.step * self._strides[axis])
                axis += 1
            elif -self.shape[axis] <= (index := operator.index(item)) < self.shape[axis]:
                offset += index % self.shape[axis] * self._strides[axis]
                axis += 1
            else:
                raise IndexError(f"index {item} is outside axis {axis} of {self}")
        return self._view(offset, (*shape, *self.shape[axis:]), (*strides, *self._strides[axis:]))

    def reshape(self, *shape: Any) -> Tensor:
        """Reshape a view whose elements are adjacent. One length may be -1."""
        lengths = _listed(shape)
        known = -int(prod(lengths))
        if lengths.count(-1) == 1 and known > 0:
            lengths[lengths.index(-1)] = self.size // known
        if prod(lengths) != self.size or min(lengths, default=0) < 0:
            raise BitlineError(f"cannot reshape {self} to {_listed(shape)}")
        if not self._is_dense():
            raise BitlineError(f"cannot reshape this view of {self}: its elements are not adjacent")
        return self._view(self._offset, tuple(lengths), dense_strides(tuple(lengths)))

    def transpose(self, *given: Any) -> Tensor:
        rank = len(self.shape)
        axes = _listed(given)
        order = [axis + rank if axis < 0 else axis for axis in axes] or [*range(rank)][::-1]
        if sorted(order) != [*range(rank)]:
            raise BitlineError(f"{axes} is no order of the axes of {self}")
        shape, strides = (
            tuple(values[axis] for axis in order) for values in (self.shape, self._strides)
        )
        return self._view(self._offset, shape, strides)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def _is_dense(self) -> bool:
        dense = dense_strides(self.shape)
        return all(a == b or n == 1 for a, b, n in zip(self._strides, dense, self.shape))

    def _broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(n not in (1, m) for n, m in zip(self.shape, shape[extra:])):
            raise BitlineError(f"{self} does not broadcast to {list(shape)}")
        strides = (0 if n == 1 else stride for n, stride in zip(self.shape, self._strides))
        return self._view(self._offset, shape, (*(0,) * extra, *strides))

    def _distinct(self) -> Tensor:
        """Return the view with a length of 1 wherever it repeats an element."""
        shape = tuple(n if stride else 1 for n, stride in zip(self.shape, self._strides))
        return self._view(self._offset, shape, self._strides)

    def _axes(self, axes: list[int]) -> Tensor:
        """Return the view with only these axes, at the first index of all others."""
        shape, strides = (
            tuple(values[axis] for axis in axes) for values in (self.shape, self._strides)
        )
        return self._view(self._offset, shape, strides)

    def _is_same(self, other: Tensor) -> bool:
        """Tell whether each index gives the same element in both, which have one shape."""
        steps = zip(self._strides, other._strides, self.shape)
        starts = self._buffer is other._buffer and self._offset == other._offset
        return starts and all(a == b or n == 1 for a, b, n in steps)

    def _overlaps(self, other: Tensor) -> bool:
        if self._buffer is not other._buffer or not (self.size and other.size):
            return False
        cells = np.empty(self._buffer.elements, bool)
        a, b = (np.ndarray(x.shape, bool, cells, x._offset, x._strides) for x in (self, other))
        return bool(np.shares_memory(a, b))

    def _span(self) -> tuple[int, int]:
        """Return the first element of the buffer that it touches, and the one after the last."""
        low = high = self._offset
        for length, stride in zip(self.shape, self._strides):
            low += min(stride, 0) * (length - 1)
            high += max(stride, 0) * (length - 1)
        return low, high + 1
