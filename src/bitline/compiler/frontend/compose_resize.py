"""Resizing, one axis at a time. A reader says where each output lies among the inputs."""

from collections.abc import Callable, Mapping
from functools import reduce
from math import ceil
from operator import add

import numpy as np

from bitline._base.types import Array
from bitline.compiler.frontend.compose import along_axis, drop_axes, repeat, take
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.nodes import Node

_MAX_TERMS = 4  # of a weighted sum in one formula; longer ones become a reduction


def resize_nearest(b: Builder, x: Node, indices: Mapping[int, Array]) -> Node:
    """Resize by picking element `indices[axis]` for each output, held to the axis's ends."""
    counts = [1] * len(x.shape)
    for axis, wanted in indices.items():
        length = x.shape[axis]
        picks = np.clip(wanted, 0, length - 1).astype(np.int64)
        if np.array_equal(picks, np.arange(length).repeat(len(picks) // length)):
            counts[axis] = len(picks) // length
        else:
            x = take(b, x, picks, axis)
    return repeat(b, x, counts)


def resize_linear(b: Builder, x: Node, positions: Mapping[int, Array]) -> Node:
    """Resize by linear interpolation at `positions[axis]`, where input element i lies at i."""
    for axis, places in positions.items():
        x = interpolate(b, x, axis, *filter_taps(places, x.shape[axis], triangle, 1))
    return x


def triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - distance, 0))


def cubic(distance: Array, a: float = -0.75) -> Array:
    """Return Keys's cubic kernel, whose radius is 2, at these distances."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def filter_taps(
    positions: Array,
    length: int,
    kernel: Callable[[Array], Array],
    radius: int,
    widen: float = 1.0,
    exclude_outside: bool = False,
) -> tuple[Array, Array]:
    """Return the indices and weights of a resampling filter, each [outputs, taps].

    Taps beyond the axis read its ends, unless they are excluded. `widen` stretches the kernel,
    which prevents aliasing when an axis shrinks.
    """
    reach = ceil(radius * widen)
    indices = np.floor(positions).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    weights = kernel(np.abs(indices - positions[:, None]) / widen)
    if exclude_outside:
        weights = weights * ((indices >= 0) & (indices < length))
    total = weights.sum(1, keepdims=True)
    used = weights.any(0) if weights.any() else slice(1)
    return np.clip(indices, 0, length - 1)[:, used], (weights / np.where(total, total, 1))[:, used]


def interpolate(b: Builder, x: Node, axis: int, indices: Array, weights: Array) -> Node:
    """Output i of the axis is the sum over t of weights[i, t] * x[indices[i, t]]."""
    rank, taps = len(x.shape), indices.shape[1]
    if taps == 1 and (weights == 1).all():
        return take(b, x, indices[:, 0], axis)
    if taps > _MAX_TERMS:
        gains = b.constant(weights.reshape(*weights.shape, *(1,) * (rank - axis - 1)))
        terms = b.apply("mul", take(b, x, indices, axis), gains)
        return drop_axes(b, b.reduce("sum", terms, [axis + 1]), [axis + 1])
    parts = [take(b, x, column, axis) for column in indices.T]
    factors = [along_axis(b, column, axis, rank) for column in weights.T]
    return b.map(
        lambda *v: reduce(add, (part * factor for part, factor in zip(v, v[taps:]))),
        *parts,
        *factors,
    )
