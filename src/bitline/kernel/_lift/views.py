"""Finding the moves that pick given elements of a tensor: slices, transposes and reshapes.

An index is an array of flat places in a node. The moves give `node.flat[index]`.
"""

from itertools import pairwise
from math import prod

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.custom import CannotLift
from bitline.compiler.graph.nodes import Node

_MAX_CUTS = 4  # within one another, for elements that no single view holds
Run = tuple[int, int]  # a length, and a stride in the source's elements


def without_repeats(index: Array) -> Array:
    """Return the array with a length of 1 on each axis along which it does not change."""
    for axis, length in enumerate(index.shape):
        if length > 1 and (index == (first := index.take([0], axis))).all():
            index = first
    return index


def progression(numbers: Array) -> tuple[int, int, int]:
    """Return the start, the step and the count of the shortest even steps over all the numbers."""
    start = int(numbers.min())
    step = int(np.gcd.reduce(numbers.ravel() - start)) or 1
    return start, step, (int(numbers.max()) - start) // step + 1


def _cropped(b: Builder, x: Node, index: Array) -> tuple[Node, Array]:
    """Return the smallest slice of `x` that has all the elements, and their places in it."""
    places = np.unravel_index(index, x.shape)
    starts, steps, counts = zip(*map(progression, places))
    inside = tuple((place - start) // step for place, start, step in zip(places, starts, steps))
    return b.slice(x, starts, counts, steps), np.asarray(np.ravel_multi_index(inside, counts))


def _transposed(b: Builder, x: Node, index: Array) -> Node | None:
    """Return a transpose of the very axes of `x`, which can cancel with another, if one serves."""
    axis_of = {prod(x.shape[a + 1 :]): a for a, length in enumerate(x.shape) if length > 1}
    short = [axis for axis, length in enumerate(x.shape) if length == 1]
    order = []
    for axis, length in enumerate(index.shape):
        if length > 1:
            order.append(axis_of.get(int(index.flat[prod(index.shape[axis + 1 :])]), -1))
        elif short:
            order.append(short.pop(0))
    order += short
    if sorted(order) != [*range(len(x.shape))]:
        return None
    moved = np.arange(x.size).reshape(x.shape).transpose(order)
    return b.permute(x, order) if np.array_equal(moved.ravel(), index.ravel()) else None


def _runs(places: Array) -> list[Run] | None:
    """Return the nested loops, from the outermost, that go through these places in turn."""
    runs: list[Run] = []
    while len(places) > 1:
        steps = np.diff(places)
        length = int(np.gcd.reduce(np.append(np.flatnonzero(steps != steps[0]) + 1, len(places))))
        if length == 1:
            return None
        runs.insert(0, (length, int(steps[0])))
        places = places[::length]
    return runs


def _strided(b: Builder, x: Node, index: Array) -> Node | None:
    """Cut `x` into an axis for each loop over the places, and slice and transpose those."""
    if (runs := _runs(index.ravel())) is None:
        return None
    order = sorted(range(len(runs)), key=lambda run: -(abs(runs[run][1]) or x.size))
    lengths, strides = zip(*(runs[run] for run in order))
    spans = [x.size, *(abs(stride) or x.size for stride in strides), 1]
    if any(outer % inner for outer, inner in pairwise(spans)):
        return None
    shape = [outer // inner for outer, inner in pairwise(spans)]
    starts = np.unravel_index(index.flat[0], shape)
    steps = [*np.sign(strides), 1]
    ends = (start + step * (n - 1) for start, step, n in zip(starts, steps, lengths))
    if not all(0 <= end < size for end, size in zip(ends, shape)):
        return None
    picked = b.slice(b.reshape(x, shape), [*map(int, starts)], (*lengths, 1), steps)
    return b.permute(b.reshape(picked, lengths), [*map(int, np.argsort(order))])


def _first_break(index: Array) -> tuple[int, int] | None:
    """Return an axis whose places no loops go through, and where their usual step first fails."""
    for axis in range(index.ndim):
        line = np.moveaxis(index, axis, -1).reshape(-1, index.shape[axis])[0]
        if _runs(line) is None:
            steps = np.diff(line)
            return axis, int((steps != np.median(steps)).argmax()) + 1
    return None


def full_view(b: Builder, x: Node, index: Array, cuts: int = _MAX_CUTS) -> Node:
    """Return the elements of `x` at `index`, in the very shape of `index`."""
    return b.expand(view(b, x, index, cuts), index.shape)


def view(b: Builder, x: Node, index: Array, cuts: int = _MAX_CUTS) -> Node:
    """Return the elements of `x` at `index`, in a shape that broadcasts to that of `index`."""
    index = without_repeats(index)
    shape: Shape = index.shape
    if x.is_constant:
        return b.constant(x.data.astype(x.dtype).ravel()[index])
    if np.array_equal(index.ravel(), np.arange(x.size)):
        return b.reshape(x, shape)
    part, inside = _cropped(b, x, index)
    if moved := _transposed(b, part, inside) or _strided(b, part, inside) or _strided(b, x, index):
        return b.reshape(moved, shape)
    if cuts and (place := _first_break(index)):
        axis, at = place
        return b.concat([full_view(b, x, y, cuts - 1) for y in np.split(index, [at], axis)], axis)
    raise CannotLift("it picks elements in an order that slices and transposes do not give")
