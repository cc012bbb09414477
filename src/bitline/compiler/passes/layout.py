"""Rules that push transposes and reshapes down the graph, until they meet and cancel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TypeVar

import numpy as np

from bitline._base.types import Shape
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.expr import tables
from bitline.compiler.graph.move import Concat, Gather, Permute, Reshape, Slice, keeps_order
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.op import Map, Normalize, Op, Softmax
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.passes.moves import finer_axes, is_whole, source_of, stays_inside
from bitline.compiler.passes.rewrite import RewriteContext

T = TypeVar("T")
_MAX_CROP = 2  # times as many elements before it as after


def _laid_out_inputs(node: Node) -> tuple[Node, ...]:
    """Return the inputs whose axes are the node's own. There are none if it needs them in this
    order.
    """
    if isinstance(node.op, Gather):
        return node.inputs[:1] if len(node.inputs[1].shape) == 1 else ()
    free = isinstance(node.op, Map | Reduce | Concat | Slice | Softmax | Normalize)
    return node.inputs if free and not tables(node.epilogue) else ()


def _inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.argsort(axes)))


def _picked(values: Sequence[T], axes: Sequence[int]) -> tuple[T, ...]:
    return tuple(values[axis] for axis in axes)


def _aligned(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _transposed_op(op: Op, order: tuple[int, ...]) -> Op:
    """Return the primitive that does the same to inputs that were transposed by `order`."""
    match op:
        case Reduce():
            return replace(op, windows=_picked(op.windows, order))
        case Slice():
            starts, steps, to = (_picked(v, order) for v in (op.starts, op.steps, op.to))
            return Slice(starts, steps, to, op.fill)
        case Concat() | Softmax() | Gather():
            return replace(op, axis=order.index(op.axis))
        case Normalize():
            return replace(op, axes=tuple(sorted(order.index(axis) for axis in op.axes)))
    return op


def _computed_in(node: Node, order: tuple[int, ...]) -> Node:
    """Return the same value, computed on inputs transposed by `order` and transposed back."""
    b, count = Builder(node.name), len(_laid_out_inputs(node))
    moved = [
        Builder(x.name).permute(b.reshape(x, _aligned(x.shape, len(order))), order)
        for x in node.inputs[:count]
    ]
    inner = replace(
        node,
        op=_transposed_op(node.op, order),
        inputs=(*moved, *node.inputs[count:]),
        shape=_picked(node.shape, order),
    )
    return b.permute(inner, _inverse(order))


def _moves_for_free(x: Node, order: tuple[int, ...]) -> bool:
    """Return whether transposing `x` by `order` leaves no transpose to run."""
    if isinstance(x.op, Permute) and not x.grid and len(x.shape) == len(order):
        return keeps_order(x.inputs[0].shape, _picked(x.op.axes, order))
    return x.is_constant or keeps_order(_aligned(x.shape, len(order)), order)


def sink_permute(node: Node, context: RewriteContext) -> Node | None:
    """Transpose a layer's result in place of its inputs, if that moves no more elements."""
    inputs = _laid_out_inputs(node)
    permutes = [x for x in inputs if source_of(x, Permute) and len(x.shape) == len(node.shape)]
    if not permutes:
        return None
    assert isinstance(permutes[0].op, Permute)
    order = _inverse(permutes[0].op.axes)
    if not all(_moves_for_free(x, order) for x in inputs):
        return None
    # A transpose with several users is gone only once it has sunk through each of them.
    saved = sum(x.size / max(context.uses[x], 1) for x in permutes)
    pads = (
        isinstance(node.op, Slice) and context.has_one_use(permutes[0]) and 0 not in node.op.steps
    )
    worthwhile = node.size <= saved or pads or keeps_order(node.shape, order)
    return _computed_in(node, order) if worthwhile else None


def feeding_convolutions(graph: Graph) -> frozenset[Node]:
    """Return the nodes whose values reach a transpose to channels last without any product
    between.
    """
    ranks: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(graph.nodes):
        reached, rank = ranks[node], len(node.shape)
        if isinstance(node.op, Permute):
            wanted = rank > 2 and node.op.axes == _to_channels_last(rank)
            reached = reached | {rank} if wanted else reached - {rank}
        moves = isinstance(node.op, Permute | Reshape)
        for x in node.inputs if moves else _laid_out_inputs(node):
            ranks[x] |= reached
    return frozenset(node for node in graph.nodes if len(node.shape) in ranks[node])


def follow_convolutions(node: Node, context: RewriteContext) -> Node | None:
    """Compute the layers between a transpose and a convolution with channels last."""
    if node not in context.feeds_convolution:
        return None
    sources = (source_of(x, Reshape) or x for x in _laid_out_inputs(node))
    if any(source_of(x, Permute) for x in sources):
        return _computed_in(node, _to_channels_last(len(node.shape)))
    return None


def hoist_permute_over_concat(node: Node, context: RewriteContext) -> Node | None:
    """Join parts in the wanted order at once, if they have it already, as single channels do."""
    match node:
        case Node(op=Permute(order), inputs=[Node(op=Concat()) as x], grid=None):
            if context.has_one_use(x) and all(_moves_for_free(part, order) for part in x.inputs):
                return _computed_in(x, order).inputs[0]
    return None


def normalise_before_moving(node: Node, context: RewriteContext) -> Node | None:
    """Run a group norm before the transpose and reshape that feed it, so that those can sink."""
    if not isinstance(node.op, Normalize) or not (refined := finer_axes(node.inputs[0])):
        return None
    b = Builder(node.name)
    fine, groups = refined
    op = replace(node.op, axes=tuple(sorted(a for axis in node.op.axes for a in groups[axis])))
    inner = replace(node, op=op, inputs=(fine,), shape=fine.shape)
    return b.reshape(b.permute(inner, [axis for group in groups for axis in group]), node.shape)


def sink_crop(node: Node, context: RewriteContext) -> Node | None:
    """Apply a formula before a small crop, such as a transposed convolution ends with."""
    variables = [x for x in _laid_out_inputs(node) if not x.is_constant]
    if not isinstance(node.op, Map) or len(variables) != 1:
        return None
    crop, op = variables[0], variables[0].op
    if not isinstance(op, Slice) or crop.grid or crop.shape != node.shape:
        return None
    x = crop.inputs[0]
    if not (
        context.has_one_use(crop) and stays_inside(op, x.shape) and _is_fresh_product(x, context)
    ):
        return None
    cut = [axis for axis, size in enumerate(x.shape) if not is_whole(op, axis, size)]
    shapes = [_aligned(c.shape, len(x.shape)) for c in node.inputs if c.is_constant]
    if x.size > _MAX_CROP * crop.size or any(shape[axis] > 1 for shape in shapes for axis in cut):
        return None
    inner = replace(node, inputs=tuple(x if y is crop else y for y in node.inputs), shape=x.shape)
    return Builder(crop.name).node(op, inner)


def _is_fresh_product(x: Node, context: RewriteContext) -> bool:
    """Return whether it is a Contract's result, at most rearranged, that nothing else reads."""
    while context.has_one_use(x) and not x.grid and isinstance(x.op, Reshape | Permute):
        x = x.inputs[0]
    return isinstance(x.op, Contract) and context.has_one_use(x)


def sink_reshape(node: Node, context: RewriteContext) -> Node | None:
    """Apply a formula before a reshape, where it meets the layer that it can fuse with."""
    if not isinstance(node.op, Map) or not _laid_out_inputs(node):
        return None
    variables = [x for x in node.inputs if not x.is_constant]
    sources = [source_of(x, Reshape) if x.shape == node.shape else None for x in variables]
    if not sources or not (first := sources[0]):
        return None
    for x, source in zip(variables, sources):
        if not source or source.shape != first.shape:
            return None
        if source_of(source, Permute) and not context.has_one_use(x):
            return None  # the transpose would sink too, and then run twice
    inputs = [
        _constant_for(x, node.shape, first.shape) if x.is_constant else x.inputs[0]
        for x in node.inputs
    ]
    if not all(inputs):
        return None
    inner = replace(node, inputs=tuple(filter(None, inputs)), shape=first.shape)
    return Builder(node.name).reshape(inner, node.shape)


def _constant_for(constant: Node, old: Shape, new: Shape) -> Node | None:
    """Return the constant that broadcasts over shape `new` as this one does over shape `old`."""
    b, shape = Builder(constant.name), _aligned(constant.shape, len(old))
    varying = [axis for axis, size in enumerate(shape) if size > 1]
    if not varying:
        return b.reshape(constant, ())
    old_cuts, new_cuts = ([prod(s[:i]) for i in range(len(s) + 1)] for s in (old, new))
    common = set(old_cuts) & set(new_cuts)
    low = max(cut for cut in common if cut <= old_cuts[varying[0]])
    high = min(cut for cut in common if cut >= old_cuts[varying[-1] + 1])
    if high // low > (constant.size if constant.grid else max(constant.size, new[-1])):
        return None

    def span(sizes: Shape, cuts: list[int]) -> list[int]:
        return [size if low <= cut < high else 1 for size, cut in zip(sizes, cuts)]

    return b.reshape(b.expand(constant, span(old, old_cuts)), span(new, new_cuts))
