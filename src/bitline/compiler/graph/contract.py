"""Sums of products: convolutions, dense layers and products of two activations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from bitline._base.stored import stored_as
from bitline._base.types import Array, Shape
from bitline.compiler.graph.nest import (
    PLAIN,
    Access,
    Index,
    Nest,
    Replication,
    Role,
    along,
    broadcast,
    identity,
)
from bitline.compiler.graph.op import Op
from bitline.compiler.graph.window import Window, slide

_EXACT_TERMS = 512  # products of a byte and a signed byte, whose sum stays below 2 ** 24


def _exact(x: Array) -> Array:
    """Return integers as float64, in which BLAS sums their products without rounding."""
    return x if x.dtype == np.float32 else x.astype(np.float64)


def _product(x: Array, weights: Array, are_bytes: bool) -> Array:
    """Multiply stacks of matrices. Bytes come as float32s, whose short sums are exact."""
    if not are_bytes:
        return np.asarray(x @ weights)
    total = np.zeros((*x.shape[:-1], weights.shape[-1]))
    for first in range(0, x.shape[-1], _EXACT_TERMS):
        part = slice(first, first + _EXACT_TERMS)
        total += x[..., part] @ weights[..., part, :]
    return total


def _result(y: Array, factor: Array) -> Array:
    return y.astype(np.float32 if factor.dtype.kind == "f" else np.int64, copy=False)


@stored_as("Contract")
@dataclass(frozen=True)
class Contract(Op):
    """A convolution or a dense layer multiplies its input by weights and sums the products.

    The input is x[..., spatial..., groups * inputs], and the weights are [groups, outputs, taps...,
    inputs]. There is a window for each spatial axis, so a dense layer has none.
    """

    arity = 2
    windows: tuple[Window, ...] = ()
    fill: float = 0
    spread: Replication = PLAIN

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        x, weights = shapes[0], shapes[1]
        lead = len(x) - len(self.windows) - 1
        if lead < 0 or weights[2:-1] != tuple(w.size for w in self.windows):
            raise ValueError(f"weights of shape {weights} do not suit an input of shape {x}")
        if x[-1] != weights[0] * weights[-1]:
            wanted = weights[0] * weights[-1]
            raise ValueError(f"the weights take {wanted} channels and the input has {x[-1]}")
        spatial = (w.outputs(length) for w, length in zip(self.windows, x[lead:]))
        return (*x[:lead], *spatial, weights[0] * weights[1])

    def evaluate(self, values: Sequence[Array]) -> Array:
        x, weights = values[0], values[1]
        if len(weights) > 1:  # weights that are computed differ from sample to sample
            x = np.broadcast_to(x, (len(weights), *x.shape[1:]))
            return np.concatenate([self.evaluate([a[None], b[None]]) for a, b in zip(x, weights)])
        groups, outputs, inputs = *weights.shape[1:3], weights.shape[-1]
        are_bytes = x.itemsize == 1 and weights.dtype == np.int8
        are_bytes &= inputs > 1 or groups == 1 or prod(weights.shape[3:]) <= _EXACT_TERMS
        floats, kernel = (v.astype(np.float32) if are_bytes else _exact(v) for v in (x, weights[0]))
        taps = slide(floats, x.ndim - len(self.windows) - 1, self.windows, self.fill)
        points = taps.shape[: x.ndim - 1]
        if inputs == 1 and groups > 1:  # a sum over taps beats thousands of one-column products
            y = sum(
                taps[(..., *tap)][..., None] * kernel[(slice(None), slice(None), *tap, 0)]
                for tap in np.ndindex(*kernel.shape[2:-1])
            )
        else:
            taps = taps.reshape(*points, groups, inputs, *taps.shape[x.ndim :])
            patches = np.moveaxis(taps, (len(points), len(points) + 1), (0, -1))
            matrix = kernel.reshape(groups, outputs, -1).swapaxes(1, 2)
            y = _product(patches.reshape(groups, prod(points), -1), matrix, are_bytes).swapaxes(
                0, 1
            )
        return _result(np.reshape(y, (*points, groups * outputs)), x)

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        weights, points = shapes[1], self.shape(shapes)[:-1]
        lead, group = len(points) - len(self.windows), len(points)
        column, channel = group + 1, group + len(weights) - 1
        spatial = (w.index(lead + i, column + 1 + i) for i, w in enumerate(self.windows))
        x = (*identity(lead), *spatial, Index(((group, weights[-1]), (channel, 1))))
        w = tuple(along(axis) for axis in range(group, channel + 1))
        y = (*identity(group), Index(((group, weights[1]), (column, 1))))
        rows: list[Role] = ["row"] * group
        depth: list[Role] = ["depth"] * (len(weights) - 2)
        roles: tuple[Role, ...] = (*rows, "group", "column", *depth)
        operands = Access(0, x, self.fill), Access(1, w)
        return [Nest("product", points + weights, roles, operands, y, self.spread)]


@stored_as("DigitalContract")
@dataclass(frozen=True)
class DigitalContract(Contract):
    """This one is for the vector unit, where no analog error reaches it."""


@stored_as("Depthwise")
@dataclass(frozen=True)
class Depthwise(Contract):
    """This convolution keeps its channels apart, and is for the vector unit.

    Its weights are [taps..., channels], so that the lanes find theirs side by side.
    """

    @property
    def as_contract(self) -> Contract:
        return Contract(self.windows, self.fill)

    @staticmethod
    def _grouped(weights: Shape) -> Shape:
        return (*weights[-1:], 1, *weights[:-1], 1)

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        return self.as_contract.shape([shapes[0], self._grouped(shapes[1])])

    def evaluate(self, values: Sequence[Array]) -> Array:
        weights = np.moveaxis(values[1], -1, 1)[:, :, None, ..., None]
        return self.as_contract.evaluate([values[0], weights])

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        (nest,) = self.as_contract.nests([shapes[0], self._grouped(shapes[1])])
        x, weights = nest.operands
        group, _, *taps, _ = weights.indices
        return [replace(nest, operands=(x, Access(1, (*taps, group))))]


@stored_as("DiagonalDepthwise")
@dataclass(frozen=True)
class DiagonalDepthwise(Depthwise):
    """This one is for a systolic array, which takes each tap's weights as its diagonal."""


@stored_as("Product")
@dataclass(frozen=True)
class Product(Op):
    """A product is a[..., m, k] times b[..., k, n], with leading axes broadcast as in NumPy."""

    arity = 2

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        a, b = shapes[0], shapes[1]
        if len(a) != len(b) or len(a) < 2 or a[-1] != b[-2]:
            raise ValueError(f"cannot multiply shapes {a} and {b}")
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])

    def evaluate(self, values: Sequence[Array]) -> Array:
        return _result(_exact(values[0]) @ _exact(values[1]), values[0])

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        shape = self.shape(shapes)
        lead = len(shape) - 2
        m, n, k = along(lead), along(lead + 1), along(lead + 2)
        a = Access(0, (*broadcast(shapes[0][:-2], identity(lead)), m, k))
        b = Access(1, (*broadcast(shapes[1][:-2], identity(lead)), k, n))
        batch: list[Role] = ["group" if size > 1 else "row" for size in shapes[1][:-2]]
        roles: tuple[Role, ...] = (*batch, "row", "column", "depth")
        return [Nest("product", (*shape, shapes[0][-1]), roles, (a, b), identity(len(shape)))]


@stored_as("WrittenProduct")
@dataclass(frozen=True)
class WrittenProduct(Product):
    """This product writes its second factor into a core's work arrays at run time."""
