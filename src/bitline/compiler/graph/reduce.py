"""Reductions over windows. Pooling is one, and so is a reduction over whole axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from bitline._base.stored import stored_as
from bitline._base.types import Array, Shape
from bitline.compiler.graph.nest import Access, Nest, Role, identity, plain_roles
from bitline.compiler.graph.op import Op
from bitline.compiler.graph.window import Window, slide

Reduction = Literal["sum", "max", "min"]
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_SHORT_WINDOW = 8  # a tuned guess: NumPy reduces a last axis of up to this length slowly


@stored_as("Reduce")
@dataclass(frozen=True)
class Reduce(Op):
    """A reduction has a window for every axis of the input, and its output keeps all the axes."""

    fn: Reduction
    windows: tuple[Window, ...]
    fill: float = 0

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        if len(self.windows) != len(shapes[0]):
            raise ValueError(f"{len(self.windows)} windows do not suit shape {shapes[0]}")
        return tuple(window.outputs(length) for window, length in zip(self.windows, shapes[0]))

    def evaluate(self, values: Sequence[Array]) -> Array:
        x, ufunc = values[0], _UFUNCS[self.fn]
        if self.fn == "sum" and x.dtype.kind != "f":
            x = x.astype(np.int64)
        fill = self.fill
        for axis, window in enumerate(self.windows, 1):
            if window == Window():
                continue
            taps = slide(x, axis, [window], fill)
            if window.size <= _SHORT_WINDOW:
                x = reduce(ufunc, (taps[..., tap] for tap in range(window.size)))
            else:
                x = ufunc.reduce(taps, axis=-1)
            if self.fn == "sum":  # padding on a later axis stands for a whole window of this one
                fill *= window.size
        return x

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        rank = len(self.windows)
        x = tuple(window.index(axis, rank + axis) for axis, window in enumerate(self.windows))
        shape = self.shape(shapes) + tuple(window.size for window in self.windows)
        depth: list[Role] = ["depth"] * rank
        roles = (*plain_roles(rank), *depth)
        return [Nest("reduce", shape, roles, (Access(0, x, self.fill),), identity(rank))]
