"""Operators that rearrange elements."""

from dataclasses import replace

import numpy as np

from bitline.compiler.frontend import compose
from bitline.compiler.frontend.onnx.registry import Call, Made, reads
from bitline.compiler.graph.nodes import Node

# ONNX Runtime reads these as "to the end" in either direction, and exporters rely on it.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@reads("Transpose", moves=True)
def transpose(c: Call) -> Node:
    order = c.attribute("perm", []) or range(c.rank)[::-1]
    return c.b.permute(c.x, [c.axis(axis) for axis in order])


@reads("Concat", any_type=True)
def concat(c: Call) -> Made:
    parts = [c.tensor(index) for index in range(len(c.values))]
    if len({part.dtype for part in parts}) > 1:
        raise ValueError("its inputs differ in type")
    parts = [part for part in parts if part.node.size] or parts  # an empty one may have any rank
    axis = c.axis(c.attribute("axis"), len(parts[0].node.shape))
    if len({part.grid for part in parts}) == 1:
        return replace(parts[0], node=c.b.concat([part.node for part in parts], axis))
    return c.b.concat([part.stored() for part in parts], axis)


@reads("Split", moves=True)
def split(c: Call) -> list[Node]:
    axis = c.axis(c.attribute("axis", 0))
    length, count = c.x.shape[axis], c.attribute("num_outputs", c.outputs)
    even = np.diff(np.minimum(np.arange(count + 1) * -(-length // count), length)).tolist()
    return compose.split(c.b, c.x, axis, c.listed("split", 1, []) or even)


@reads("Slice", moves=True)
def strided_slice(c: Call) -> Node:
    firsts, ends = c.listed("starts", 1), c.listed("ends", 2)
    axes, strides = c.listed("axes", 3, range(len(ends))), c.listed("steps", 4, [1] * len(ends))
    starts, steps, shape = [0] * c.rank, [1] * c.rank, list(c.x.shape)
    for axis, first, end, step in zip(map(c.axis, axes), firsts, ends, strides, strict=True):
        length = shape[axis]
        end = None if end in _OPEN_ENDS else end
        # Python's rules, but that a start before the axis is its first element in both directions.
        picks = range(length)[max(first, -length) : end : step]
        starts[axis], shape[axis] = picks.start, len(picks)
        steps[axis] = step if len(picks) > 1 else 1
    return c.b.slice(c.x, starts, shape, steps)


@reads("Pad")
def pad(c: Call) -> Made:
    axes, amounts = c.listed("axes", 3, range(c.rank)), c.listed("pads", 1)
    if len(amounts) != 2 * len(axes):
        raise ValueError(f"it has {len(amounts)} amounts for {len(axes)} axes")
    before, after = [0] * c.rank, [0] * c.rank
    for axis, low, high in zip(map(c.axis, axes), amounts, amounts[len(axes) :]):
        before[axis], after[axis] = low, high
    mode, source = c.attribute("mode", "constant"), c.tensor(0)
    fill = (c.listed("value", 2, []) or [0])[0] if mode == "constant" else 0
    if grid := source.grid:
        fill = float(grid.dequantize(np.array(fill))) if mode == "constant" else 0
    fill = int(fill) if isinstance(fill, bool) else fill
    return replace(source, node=compose.pad(c.b, source.node, before, after, mode, fill))


@reads("Expand", moves=True)
def expand(c: Call) -> Node:
    return c.b.expand(c.x, np.broadcast_shapes(c.x.shape, tuple(c.ints(1))))


@reads("Tile", moves=True)
def tile(c: Call) -> Node:
    return compose.tile(c.b, c.x, c.ints(1))


@reads("DepthToSpace", "SpaceToDepth", moves=True)
def shuffle_blocks(c: Call) -> Node:
    move = compose.depth_to_space if c.kind == "DepthToSpace" else compose.space_to_depth
    blocks_first = c.attribute("mode", "DCR") == "DCR"
    y = move(c.b, compose.channels_last(c.b, c.x), c.attribute("blocksize"), blocks_first)
    return compose.channels_first(c.b, y)
