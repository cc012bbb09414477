"""Operators that pick or place elements by index."""

from math import prod

import numpy as np

from bitline._base.types import Array
from bitline.compiler.frontend import compose
from bitline.compiler.frontend.onnx.registry import Call, OnHost, reads
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.expr import call
from bitline.compiler.graph.nodes import Node


def _pick(b: Builder, x: Node, indices: Node, axis: int) -> Node:
    if indices.is_constant:
        return compose.take(b, x, indices.data, axis)
    return b.gather(x, indices, axis)


def _from_start(b: Builder, indices: Node, lengths: Array | int) -> Node:
    """Return the indices with negative ones, which count from the end, made positive."""
    if indices.is_constant and ((indices.data < -lengths) | (indices.data >= lengths)).any():
        raise ValueError("an index lies outside its axis")
    ends = b.constant(np.asarray(lengths, np.int64))
    return b.map(lambda i, n: call("select", call("lt", i, 0), i + n, i), indices, ends)


def _element_places(c: Call) -> Node:
    """Return where in the flattened input 0 each index of input 1 points."""
    axis, indices = c.axis(c.attribute("axis", 0)), c.input(1)
    grid = list(np.indices(indices.shape, sparse=True))
    grid[axis] = np.zeros_like(grid[axis])
    starts = c.b.constant(np.ravel_multi_index(grid, c.x.shape).astype(np.int64))
    stride, along = prod(c.x.shape[axis + 1 :]), _from_start(c.b, indices, c.x.shape[axis])
    return c.b.map(lambda i, start: call("mad", i, stride, start), along, starts)


def _row_places(c: Call, batch: int = 0) -> tuple[Node, Node]:
    """Return input 0 with its indexed axes as one, and the row that each tuple of input 1 names."""
    indices, shape = c.input(1), c.x.shape
    stop, last = batch + indices.shape[-1], len(indices.shape) - 1
    if stop > c.rank or shape[:batch] != indices.shape[:batch]:
        raise ValueError(f"indices of shape {indices.shape} do not suit shape {shape}")
    strides = np.array([prod(shape[axis + 1 : stop]) for axis in range(batch, stop)], np.int64)
    along = _from_start(c.b, indices, np.array(shape[batch:stop]))
    places = c.b.reduce("sum", c.b.apply("mul", along, c.b.constant(strides)), [last])
    places = compose.drop_axes(c.b, places, [last])
    if batch:
        starts = np.arange(prod(shape[:batch]), dtype=np.int64) * prod(shape[batch:stop])
        starts = starts.reshape(shape[:batch] + (1,) * (last - batch))
        places = c.b.apply("add", places, c.b.constant(starts))
    return c.b.reshape(c.x, (prod(shape[:stop]), *shape[stop:])), places


@reads("Gather", moves=True)
def gather(c: Call) -> Node:
    return _pick(c.b, c.x, c.input(1), c.axis(c.attribute("axis", 0)))


@reads("GatherElements", moves=True)
def gather_elements(c: Call) -> Node:
    return _pick(c.b, c.b.reshape(c.x, (c.x.size,)), _element_places(c), 0)


@reads("GatherND", moves=True)
def gather_rows(c: Call) -> Node:
    return _pick(c.b, *_row_places(c, c.attribute("batch_dims", 0)), 0)


@reads("ScatterND", "ScatterElements", "Scatter")
def scatter(c: Call) -> Node:
    """Assign to constant indices, by picking among the old and the new rows."""
    if c.attribute("reduction", "none") != "none":
        raise OnHost("it accumulates at indices")
    c.data(1)
    if c.kind == "ScatterND":
        rows, places = _row_places(c)
    else:
        rows, places = c.b.reshape(c.x, (c.x.size,)), _element_places(c)
    picks = np.arange(rows.shape[0])
    picks[places.data.ravel()] = len(picks) + np.arange(places.size)
    both = c.b.concat([rows, c.b.reshape(c.input(2), (places.size, *rows.shape[1:]))], 0)
    return c.b.reshape(compose.take(c.b, both, picks, 0), c.x.shape)


@reads("Compress", moves=True)
def compress(c: Call) -> Node:
    picks = np.flatnonzero(c.data(1))
    if "axis" in c.attributes:
        return compose.take(c.b, c.x, picks, c.axis(c.attribute("axis")))
    return compose.take(c.b, c.b.reshape(c.x, (c.x.size,)), picks, 0)


@reads("ReverseSequence", moves=True)
def reverse_sequences(c: Call) -> Node:
    time, lengths = c.attribute("time_axis", 0), c.data(1)
    steps = np.arange(c.x.shape[time])[:, None]
    source = np.where(steps < lengths, lengths - 1 - steps, steps), np.arange(len(lengths))
    places = np.ravel_multi_index(source[::-1] if time else source, c.x.shape[:2])
    rows = c.b.reshape(c.x, (places.size, *c.x.shape[2:]))
    return compose.take(c.b, rows, places.T if time else places, 0)


@reads("OneHot")
def one_hot(c: Call) -> Node:
    depth, axis = c.ints(1)[0], c.axis(c.attribute("axis", -1), c.rank + 1)
    indices = c.b.map(
        lambda i: call("select", call("lt", i, 0), i + depth, i), c.b.cast(c.x, "int64")
    )
    off, on = (compose.take(c.b, c.input(2), index, 0) for index in range(2))
    return compose.one_hot(c.b, indices, depth, axis, off, on)


@reads("Trilu")
def triangle(c: Call) -> Node:
    rows, columns = np.indices(c.x.shape[-2:], np.int64, sparse=True)
    offsets = c.b.constant(columns - rows), c.b.reshape(c.optional(1) or c.b.constant(0), ())
    kept = c.b.apply("le", *(offsets[::-1] if c.attribute("upper", 1) else offsets))
    return c.b.apply("select", kept, c.x, c.b.constant(np.zeros((), c.x.dtype)))
