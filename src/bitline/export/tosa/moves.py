"""Rearranging elements. TOSA's slice has no steps, and its gather has three axes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from bitline._base.types import Shape
from bitline.export.tosa.mlir import Function, Value, constant, integers

_MAX_PARTS = 64  # of one concat, at TOSA's level 8K


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def transpose(f: Function, x: Value, axes: Sequence[int]) -> Value:
    if x.data is not None:
        return constant(x.data.transpose(axes), x.dtype)
    if list(axes) == sorted(axes):
        return x
    shape = [x.shape[axis] for axis in axes]
    if x.axes != x.shape:
        order = np.argsort(np.argsort([axis for axis in axes if x.shape[axis] > 1]))
        return f.reshape(transpose(f, f.reshape(x, x.axes), order.tolist()), shape)
    return f.op("transpose", [x], shape, integers("perms", axes, 32))


def broadcast(f: Function, x: Value, shape: Shape) -> Value:
    x = f.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    times = tuple(n // length for n, length in zip(shape, x.shape))
    return x if x.shape == shape else f.op("tile", [x, times], shape)


def concat(f: Function, parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MAX_PARTS:
        starts = range(0, len(parts), _MAX_PARTS)
        return concat(f, [concat(f, parts[i : i + _MAX_PARTS], axis) for i in starts], axis)
    dtype = np.result_type(*(x.dtype for x in parts)).name
    dtype = "int32" if dtype == "int16" else dtype  # joining these would take an extension
    shape = with_length(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    span = min(x.span[0] for x in parts), max(x.span[1] for x in parts)
    return f.op(
        "concat", [f.cast(x, dtype) for x in parts], shape, f"axis = {axis} : i32", span=span
    )


def stretch(f: Function, x: Value, axis: int, start: int, length: int, fill: float = 0) -> Value:
    """Return `length` elements from `start` on, with `fill` for those outside `x`."""
    first, stop = max(start, 0), min(start + length, x.shape[axis])
    shape = with_length(x.shape, axis, length)
    zeros = (0,) * len(x.shape)
    if first >= stop:
        return constant(np.full(shape, fill), x.dtype)
    if stop - first < x.shape[axis]:
        kept = with_length(x.shape, axis, stop - first)
        if x.data is not None:
            x = constant(x.data.take(range(first, stop), axis), x.dtype)
        else:
            x = f.op("slice", [x, with_length(zeros, axis, first), kept], kept)
    if x.shape == shape:
        return x
    edge = constant(np.full(1, fill), x.dtype)
    padding = (*zeros[:axis] * 2, first - start, start + length - stop, *zeros[axis + 1 :] * 2)
    span = min(x.span[0], edge.span[0]), max(x.span[1], edge.span[1])
    return f.op("pad", [x, padding, edge], shape, span=span)


def in_runs(f: Function, x: Value, axis: int, run: int) -> Value:
    """Reshape to [the axes before, runs, the elements of a run, the axes after]."""
    shape = prod(x.shape[:axis]), x.shape[axis] // run, run, prod(x.shape[axis + 1 :])
    return f.reshape(x, shape)


def stepped(
    f: Function, x: Value, axis: int, start: int, step: int, count: int, fill: float = 0
) -> Value:
    """Return x[start + i * step] for `count` values of i, with `fill` outside `x`."""
    shape = with_length(x.shape, axis, count)
    if step == 0 or count == 1:
        return broadcast(f, stretch(f, x, axis, start, 1, fill), shape)
    if step < 0:
        forwards = stepped(f, x, axis, start + (count - 1) * step, -step, count, fill)
        return f.op("reverse", [forwards], shape, f"axis = {axis} : i32")
    x = stretch(f, x, axis, start, count * step, fill)
    return x if step == 1 else f.reshape(stretch(f, in_runs(f, x, axis, step), 2, 0, 1), shape)


def take(f: Function, x: Value, indices: Value, axis: int = 0) -> Value:
    """Do as np.take does, for int32 indices that lie within the axis."""
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    count = prod(indices.shape)
    rows = f.reshape(x, (prod(before), x.shape[axis], prod(after)))
    rows = f.cast(rows, "int8") if x.dtype == "bool" else rows
    picks = broadcast(f, f.reshape(indices, (1, count)), (prod(before), count))
    taken = f.op("gather", [rows, picks], with_length(rows.shape, 1, count))
    return f.reshape(f.cast(taken, x.dtype), (*before, *indices.shape, *after))
