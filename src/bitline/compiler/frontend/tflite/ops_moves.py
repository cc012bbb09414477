"""Operators that rearrange elements, and those that work out shapes."""

from math import prod

import numpy as np

from bitline._base.types import Shape
from bitline.compiler.frontend import compose
from bitline.compiler.frontend.tflite.registry import Call, reads
from bitline.compiler.frontend.tflite.tensors import MOST_ELEMENTS
from bitline.compiler.graph.nodes import Node


def _checked(shape: list[int]) -> Shape:
    if min(shape, default=0) < 0 or prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"no tensor can have the shape {tuple(shape)}")
    return tuple(shape)


@reads("RESHAPE")
def reshape(c: Call) -> Node:
    given = c.optional(1)
    shape = c.ints(1) if given and len(given.shape) == 1 else c.option("NewShape", [])
    shape = [] if shape == [0] and c.x.size else shape  # old converters write a scalar so
    rest = prod(size for size in shape if size != -1)
    return c.b.reshape(c.x, [c.x.size // max(rest, 1) if size == -1 else size for size in shape])


@reads("SQUEEZE")
def squeeze(c: Call) -> Node:
    named = [c.axis(axis) for axis in c.option("SqueezeDims", [])]
    return compose.drop_axes(c.b, c.x, named or [i for i, n in enumerate(c.x.shape) if n == 1])


@reads("EXPAND_DIMS")
def expand_dims(c: Call) -> Node:
    return compose.stack(c.b, [c.x], c.axis(c.ints(1)[0], len(c.x.shape) + 1))


@reads("TRANSPOSE")
def transpose(c: Call) -> Node:
    return c.b.permute(c.x, [c.axis(axis) for axis in c.ints(1)])


@reads("CONCATENATION", note="within one step for uint8 inputs of unlike scales")
def concatenation(c: Call) -> Node:
    return c.activated(c.b.concat(c.inputs, c.axis(c.option("Axis"))))


@reads("PACK")
def pack(c: Call) -> Node:
    return compose.stack(c.b, c.inputs, c.axis(c.option("Axis"), len(c.x.shape) + 1))


@reads("UNPACK")
def unpack(c: Call) -> list[Node]:
    axis = c.axis(c.option("Axis"))
    parts = compose.split(c.b, c.x, axis, [1] * len(c.op.outputs))
    return [compose.drop_axes(c.b, part, [axis]) for part in parts]


@reads("SPLIT")
def split(c: Call) -> list[Node]:
    x, count = c.input(1), len(c.op.outputs)
    axis = c.axis(c.ints(0)[0], len(x.shape))
    return compose.split(c.b, x, axis, [x.shape[axis] // count] * count)


@reads("SPLIT_V")
def split_v(c: Call) -> list[Node]:
    axis, lengths = c.axis(c.ints(2)[0]), c.ints(1)
    rest = c.x.shape[axis] - sum(length for length in lengths if length != -1)
    return compose.split(c.b, c.x, axis, [rest if length == -1 else length for length in lengths])


@reads("SLICE")
def slice_(c: Call) -> Node:
    starts = c.ints(1)
    spans = list(zip(starts, c.ints(2), c.x.shape, strict=True))
    shape = [length - start if size == -1 else size for start, size, length in spans]
    if any(not 0 <= start <= start + size <= n for (start, _, n), size in zip(spans, shape)):
        raise ValueError(f"a slice of {shape} from {starts} leaves the shape {c.x.shape}")
    return c.b.slice(c.x, starts, shape)


@reads("STRIDED_SLICE")
def strided_slice(c: Call) -> Node:
    """Read a STRIDED_SLICE, whose masks say how each entry indexes, as one slice and a reshape."""

    def is_set(mask: str, place: int) -> bool:
        return bool(c.option(f"{mask}Mask") >> place & 1)

    entries = list(enumerate(zip(c.ints(1), c.ints(2), c.ints(3), strict=True)))
    lengths = list(c.x.shape)
    taken: list[range] = []
    shape: list[int] = []
    unnamed = len(lengths) - sum(
        not is_set("Ellipsis", i) and not is_set("NewAxis", i) for i, _ in entries
    )
    if unnamed < 0:
        raise ValueError(f"it slices more axes than the shape {c.x.shape} has")
    if c.option("EllipsisMask").bit_count() > 1:
        raise ValueError("its ellipsis_mask has more than one ellipsis")
    for place, (begin, end, step) in entries:
        if is_set("Ellipsis", place):
            shape += lengths[:unnamed]
            taken += map(range, lengths[:unnamed])
            lengths, unnamed = lengths[unnamed:], 0
        elif is_set("NewAxis", place):
            shape.append(1)
        elif is_set("ShrinkAxis", place):
            if step < 0:
                raise ValueError("its shrink_axis_mask names an axis that it walks backwards")
            index = range(lengths.pop(0))[0 if is_set("Begin", place) else begin]
            taken.append(range(index, index + 1))
        else:
            first, stop = (
                None if is_set(mask, place) else v for mask, v in (("Begin", begin), ("End", end))
            )
            whole = range(lengths.pop(0))
            if c.option("Offset"):  # the end is a distance from the start
                taken.append(whole[first::step][: len(range(0, end, step))])
            else:
                taken.append(whole[first:stop:step])
            shape.append(len(taken[-1]))
    taken += map(range, lengths)
    y = c.b.slice(c.x, [r.start for r in taken], [len(r) for r in taken], [r.step for r in taken])
    return c.b.reshape(y, shape + lengths)


@reads("REVERSE_V2")
def reverse(c: Call) -> Node:
    y = c.x
    for axis in map(c.axis, c.ints(1)):
        y = compose.narrow(c.b, y, axis, y.shape[axis] - 1, y.shape[axis], -1)
    return y


def _pad(c: Call, before: list[int], after: list[int], mode: str, fill: float = 0) -> Node:
    _checked([sum(lengths) for lengths in zip(before, c.x.shape, after, strict=True)])
    return compose.pad(c.b, c.x, before, after, mode, fill)


@reads("PAD", "PADV2")
def pad(c: Call) -> Node:
    fill = c.data(2).item() if c.optional(2) else 0
    return _pad(c, c.ints(1)[::2], c.ints(1)[1::2], "constant", fill)


@reads("MIRROR_PAD")
def mirror_pad(c: Call) -> Node:
    return _pad(c, c.ints(1)[::2], c.ints(1)[1::2], "symmetric" if c.option("Mode") else "reflect")


@reads("TILE")
def tile(c: Call) -> Node:
    _checked([size * count for size, count in zip(c.x.shape, c.ints(1), strict=True)])
    return compose.tile(c.b, c.x, c.ints(1))


@reads("BROADCAST_TO")
def broadcast_to(c: Call) -> Node:
    return c.b.expand(c.x, _checked(c.ints(1)))


@reads("DEPTH_TO_SPACE")
def depth_to_space(c: Call) -> Node:
    return compose.depth_to_space(c.b, c.x, c.option("BlockSize"))


@reads("SPACE_TO_DEPTH")
def space_to_depth(c: Call) -> Node:
    return compose.space_to_depth(c.b, c.x, c.option("BlockSize"))


@reads("SPACE_TO_BATCH_ND")
def space_to_batch(c: Call) -> Node:
    blocks, pads = c.ints(1), c.ints(2)
    rank, rest = len(blocks), [0] * (len(c.x.shape) - len(blocks) - 1)
    x = _pad(c, [0, *pads[::2], *rest], [0, *pads[1::2], *rest], "constant")
    cells = [size // block for size, block in zip(x.shape[1:], blocks)]
    pairs = (n for pair in zip(cells, blocks) for n in pair)
    y = c.b.reshape(x, (x.shape[0], *pairs, prod(x.shape[rank + 1 :])))
    y = c.b.permute(y, (*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)))
    return c.b.reshape(y, (x.shape[0] * prod(blocks), *cells, *x.shape[rank + 1 :]))


@reads("BATCH_TO_SPACE_ND")
def batch_to_space(c: Call) -> Node:
    blocks, crops, x = c.ints(1), c.ints(2), c.x
    rank, batch = len(blocks), x.shape[0] // prod(blocks)
    cells, rest = x.shape[1 : rank + 1], x.shape[rank + 1 :]
    y = c.b.reshape(x, (*blocks, batch, *cells, prod(rest)))
    pairs = (axis for i in range(rank) for axis in (rank + 1 + i, i))
    y = c.b.permute(y, (rank, *pairs, 2 * rank + 1))
    y = c.b.reshape(y, (batch, *(n * block for n, block in zip(cells, blocks)), *rest))
    before, after = ([0, *(-n for n in crops[side::2]), *[0] * len(rest)] for side in (0, 1))
    return compose.pad(c.b, y, before, after)


def _take(c: Call, data: Node, indices: Node, axis: int) -> Node:
    if indices.dtype == "float32":
        raise ValueError("its indices are not integers")
    if indices.is_constant:
        return compose.take(c.b, data, indices.data, axis)
    return c.b.gather(data, indices, axis)


@reads("GATHER")
def gather(c: Call) -> Node:
    x, indices = c.inputs
    axis, batched = c.axis(c.option("Axis")), c.option("BatchDims")
    batched += len(indices.shape) if batched < 0 else 0
    if not batched:
        return _take(c, x, indices, axis)
    # Each batch has its own indices, so they become indices into all the batches' rows in turn.
    batch, between, rest = x.shape[:batched], x.shape[batched:axis], x.shape[axis + 1 :]
    starts = np.arange(prod(batch + between), dtype=indices.dtype) * x.shape[axis]
    picks = indices.shape[batched:]
    spread = c.b.reshape(indices, (*batch, *(1,) * len(between), *picks))
    rows = c.b.apply(
        "add", spread, c.b.constant(starts.reshape(*batch, *between, *(1,) * len(picks)))
    )
    return _take(c, c.b.reshape(x, (prod(x.shape[: axis + 1]), *rest)), rows, 0)


@reads("GATHER_ND")
def gather_nd(c: Call) -> Node:
    x, indices = c.inputs
    depth, last = indices.shape[-1], len(indices.shape) - 1
    strides = np.array([prod(x.shape[axis + 1 : depth]) for axis in range(depth)], indices.dtype)
    rows = c.b.reduce("sum", c.b.apply("mul", indices, c.b.constant(strides)), [last])
    flat = c.b.reshape(x, (prod(x.shape[:depth]), *x.shape[depth:]))
    return _take(c, flat, compose.drop_axes(c.b, rows, [last]), 0)


@reads("EMBEDDING_LOOKUP")
def embedding_lookup(c: Call) -> Node:
    return _take(c, c.input(1), c.x, 0)


@reads("ONE_HOT", agreement="")
def one_hot(c: Call) -> Node:
    axis, depth = c.axis(c.option("Axis"), len(c.x.shape) + 1), c.ints(1)[0]
    _checked([*c.x.shape, depth])
    return compose.one_hot(c.b, c.x, depth, axis, c.input(3), c.input(2))


@reads("SHAPE", agreement="")
def shape_of(c: Call) -> Node:
    return c.b.constant(np.array(c.x.shape, c.op.outputs[0].dtype))


@reads("RANK", agreement="")
def rank_of(c: Call) -> Node:
    return c.b.constant(np.int32(len(c.x.shape)))


@reads("BROADCAST_ARGS", agreement="")
def broadcast_args(c: Call) -> Node:
    shape = np.broadcast_shapes(tuple(c.ints(0)), tuple(c.ints(1)))
    return c.b.constant(np.array(shape, c.x.dtype))


@reads("FILL", agreement="")
def fill(c: Call) -> Node:
    return c.b.expand(c.input(1), _checked(c.ints(0)))


@reads("ZEROS_LIKE", agreement="")
def zeros_like(c: Call) -> Node:
    return c.b.constant(np.zeros(c.x.shape, c.x.dtype))


@reads("RANGE", agreement="")
def range_of(c: Call) -> Node:
    start, stop, step = (c.data(index).item() for index in range(3))
    _checked([int((stop - start) / step)])
    return c.b.constant(np.arange(start, stop, step).astype(c.x.dtype))
