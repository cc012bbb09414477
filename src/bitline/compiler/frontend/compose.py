"""Operators that rearrange or pick elements, composed from primitives for any reader to use.

Axes are counted from 0, and a ValueError means that the arguments do not suit each other.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.expr import call
from bitline.compiler.graph.nodes import Node
from bitline.compiler.graph.window import Window

_MAX_RUNS = 4  # of evenly spaced indices, for which slices beat a gather


def resized(shape: Shape, axis: int, *lengths: int) -> Shape:
    """Return the shape with one axis replaced by any number of others."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def along_axis(b: Builder, values: Array, axis: int, rank: int) -> Node:
    """Return a constant vector that broadcasts along one axis of a tensor of `rank` axes."""
    return b.constant(values.reshape(-1, *(1,) * (rank - axis - 1)))


def move_axis(b: Builder, x: Node, source: int, destination: int) -> Node:
    axes = list(range(len(x.shape)))
    axes.insert(destination, axes.pop(source))
    return b.permute(x, axes)


def channels_last(b: Builder, x: Node) -> Node:
    return move_axis(b, x, 1, len(x.shape) - 1)


def channels_first(b: Builder, x: Node) -> Node:
    return move_axis(b, x, len(x.shape) - 1, 1)


def narrow(b: Builder, x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """Slice one axis. The result is zero where it lies outside `x`."""
    rank = len(x.shape)
    starts, steps = resized((0,) * rank, axis, start), resized((1,) * rank, axis, step)
    return b.slice(x, starts, resized(x.shape, axis, count), steps)


def split(b: Builder, x: Node, axis: int, lengths: Sequence[int]) -> list[Node]:
    if sum(lengths) != x.shape[axis] or min(lengths) < 0:
        raise ValueError(f"cannot split an axis of {x.shape[axis]} into {list(lengths)}")
    starts = np.cumsum([0, *lengths])
    return [narrow(b, x, axis, start, count) for start, count in zip(starts, lengths)]


def stack(b: Builder, parts: Sequence[Node], axis: int) -> Node:
    return b.concat([b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def take(b: Builder, x: Node, indices: Array | int, axis: int) -> Node:
    """Do np.take with constant indices: as slices if they allow it, and else as a gather."""
    picks = np.asarray(indices, np.int64)
    length = x.shape[axis]
    if ((picks < -length) | (picks >= length)).any():
        raise ValueError(f"an index lies outside an axis of length {length}")
    flat = np.where(picks < 0, picks + length, picks).ravel()
    runs = _runs(flat)
    if x.is_constant or not 0 < len(runs) <= _MAX_RUNS:
        y = b.gather(x, b.constant(flat.astype(np.int32)), axis)
    else:
        y = b.concat([narrow(b, x, axis, *run) for run in runs], axis)
    return b.reshape(y, resized(x.shape, axis, *picks.shape))


def _runs(indices: Array) -> list[tuple[int, int, int]]:
    """Return start, count and step of the first few runs of evenly spaced indices."""
    runs: list[tuple[int, int, int]] = []
    while len(indices) and len(runs) <= _MAX_RUNS:
        steps = np.diff(indices)
        changes = np.flatnonzero(steps != steps[:1])
        count = int(changes[0]) + 1 if len(changes) else len(indices)
        runs.append((int(indices[0]), count, int(steps[0]) if count > 1 else 1))
        indices = indices[count:]
    return runs


def pad(
    b: Builder,
    x: Node,
    before: Sequence[int],
    after: Sequence[int],
    mode: str = "constant",
    fill: float = 0,
) -> Node:
    """Pad in np.pad's modes constant, edge, reflect, symmetric or wrap. Negative amounts crop."""
    shape = [low + size + high for low, size, high in zip(before, x.shape, after, strict=True)]
    if min(shape, default=0) < 0:
        raise ValueError(f"the padding crops more than there is of shape {x.shape}")
    if mode == "constant":
        return b.slice(x, [-low for low in before], shape, fill=fill)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"unknown padding mode '{mode}'")
    for axis, (low, high) in enumerate(zip(before, after)):
        kept = np.arange(max(-low, 0), x.shape[axis] + min(high, 0))
        indices = np.pad(kept, (max(low, 0), max(high, 0)), mode)  # type: ignore[call-overload]
        x = take(b, x, indices, axis)
    return x


def repeat(b: Builder, x: Node, counts: Sequence[int]) -> Node:
    """Repeat each element `counts[axis]` times in a row, on every axis."""
    return _stretch(b, x, counts, copies_outermost=False)


def tile(b: Builder, x: Node, counts: Sequence[int]) -> Node:
    """Repeat the whole tensor as np.tile does, with a count for every axis."""
    return _stretch(b, x, counts, copies_outermost=True)


def _stretch(b: Builder, x: Node, counts: Sequence[int], copies_outermost: bool) -> Node:
    """Broadcast over a new axis before or after each axis that grows, and merge the two."""
    pairs = list(zip(x.shape, counts, strict=True))
    thin: list[int] = []
    wide: list[int] = []
    for size, count in pairs:
        if count == 1:
            thin.append(size)
            wide.append(size)
        else:
            thin += (1, size) if copies_outermost else (size, 1)
            wide += (count, size) if copies_outermost else (size, count)
    return b.reshape(b.expand(b.reshape(x, thin), wide), [size * count for size, count in pairs])


def depth_to_space(b: Builder, x: Node, block: int, blocks_first: bool = True) -> Node:
    """Move the channels of an NHWC tensor into square blocks of pixels.

    With `blocks_first`, channels count (row, column, channel), as in TensorFlow. Otherwise they
    count (channel, row, column), as in PyTorch.
    """
    batch, rows, columns, depth = x.shape
    channels = depth // block**2
    inner = (block, block, channels) if blocks_first else (channels, block, block)
    axes = (0, 1, 3, 2, 4, 5) if blocks_first else (0, 1, 4, 2, 5, 3)
    y = b.permute(b.reshape(x, (batch, rows, columns, *inner)), axes)
    return b.reshape(y, (batch, rows * block, columns * block, channels))


def space_to_depth(b: Builder, x: Node, block: int, blocks_first: bool = True) -> Node:
    """Return the inverse of `depth_to_space`."""
    batch, rows, columns, channels = x.shape
    y = b.reshape(x, (batch, rows // block, block, columns // block, block, channels))
    y = b.permute(y, (0, 1, 3, 2, 4, 5) if blocks_first else (0, 1, 3, 5, 2, 4))
    return b.reshape(y, (*y.shape[:3], prod(y.shape[3:])))


def drop_axes(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    """Remove the given axes, each of which has length 1."""
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def arg_extreme(b: Builder, x: Node, axis: int, largest: bool = True, last: bool = False) -> Node:
    """Return the arg-max or arg-min as int32, with the axis kept.

    Of equal elements the first wins, or the `last`.
    """
    length = x.shape[axis]
    extreme = b.reduce("max" if largest else "min", x, [axis])
    places = along_axis(b, np.arange(length, dtype=np.int32), axis, len(x.shape))
    loser = 0 if last else length - 1
    candidates = b.map(
        lambda hit, i: call("select", hit, i, loser), b.apply("eq", x, extreme), places
    )
    return b.reduce("max" if last else "min", candidates, [axis])


def one_hot(b: Builder, indices: Node, depth: int, axis: int, off: Node, on: Node) -> Node:
    """Return one-hot vectors on a new axis. An index outside 0 to `depth` - 1 lights nothing."""
    column = b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    places = along_axis(b, np.arange(depth, dtype=np.int32), axis, len(column.shape))
    return b.apply("select", b.apply("eq", column, places), on, off)


def cumulative_sum(
    b: Builder, x: Node, axis: int, exclusive: bool = False, reverse: bool = False
) -> Node:
    """Return running sums, as a window as long as the axis that slides in from the padding."""
    length, shift = x.shape[axis], int(exclusive)
    near, far = length - 1 + shift, -shift
    window = Window(length, before=far if reverse else near, after=near if reverse else far)
    return b.pool("sum", x, [window if i == axis else Window() for i in range(len(x.shape))])
