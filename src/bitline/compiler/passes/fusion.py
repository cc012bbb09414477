"""Rules that let one layer do the work of its neighbour too."""

from dataclasses import replace
from math import prod

import numpy as np

from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.expr import Expr, arg, call, clip, substitute, walk
from bitline.compiler.graph.move import Gather, Permute, Reshape, Slice
from bitline.compiler.graph.nodes import NO_CLAMP, Node, QuantParams
from bitline.compiler.graph.op import Map, Softmax
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.compiler.passes.moves import is_whole, source_of
from bitline.compiler.passes.rewrite import RewriteContext

_MAX_FORMULA_PARTS = 96  # written out as a tree; it keeps a long chain of functions linear in time


def _is_copy(node: Node) -> bool:
    """Return whether the node is nothing but its clamp and its grid."""
    return isinstance(node.op, Map) and node.epilogue == call("cast", arg(0, node.dtype))


def _grid_of(x: Node) -> QuantParams | None:
    """Return the grid on which all elements are known to lie. Every grid holds zero."""
    while not x.grid and isinstance(x.op, Reshape | Permute | Slice | Gather):
        if isinstance(x.op, Slice) and x.op.fill != 0:
            return None
        x = x.inputs[0]
    return x.grid


def drop_idle_map(node: Node, context: RewriteContext) -> Node | None:
    """Remove a copy, or a rounding to the grid that the values are on already."""
    if _is_copy(node) and node.clamp == NO_CLAMP and node.grid in (None, _grid_of(node.inputs[0])):
        return node.inputs[0]
    return None


def fuse_clamp_and_grid(node: Node, context: RewriteContext) -> Node | None:
    """Move a lone clamp or rounding into the layer before."""
    if not _is_copy(node):
        return None
    x = node.inputs[0]
    if (
        not isinstance(x.op, Contract | Product | Reduce | Map)
        or x.grid
        or not context.has_one_use(x)
    ):
        return None
    low, high = np.clip(x.clamp, *node.clamp).tolist()
    return replace(x, clamp=(low, high), grid=node.grid)


def fuse_log_of_softmax(node: Node, context: RewriteContext) -> Node | None:
    """Fuse log(softmax(x)), since small probabilities would round to zero before the log."""
    if not isinstance(node.op, Map) or node.epilogue != call("log", arg(0)):
        return None
    x = node.inputs[0]
    if not isinstance(x.op, Softmax) or x.op.log or x.grid or x.clamp != NO_CLAMP:
        return None
    fused = Builder(node.name).softmax(x.inputs[0], x.op.axis, log=True)
    has_more = node.grid or node.clamp != NO_CLAMP
    rest = replace(node, inputs=(fused,), epilogue=call("cast", arg(0)))
    return rest if has_more else fused


def _tree_size(formula: Expr) -> int:
    sizes: dict[Expr, int] = {}
    for expr in walk(formula):
        sizes[expr] = 1 + sum(sizes[a] for a in expr.args if isinstance(a, Expr))
    return sizes[formula]


def merge_functions(node: Node, context: RewriteContext) -> Node | None:
    """Merge functions of one and the same tensor into one formula, and so into one table."""
    if not isinstance(node.op, Map) or node.epilogue is None:
        return None
    roots, formulas = [], []
    for x in node.inputs:
        if isinstance(x.op, Map) and len(x.inputs) == 1 and not x.grid and context.has_one_use(x):
            assert x.epilogue is not None
            roots.append(x.inputs[0])
            formulas.append(clip(arg(0, x.dtype) if _is_copy(x) else x.epilogue, *x.clamp))
        else:
            roots.append(x)
            formulas.append(arg(0, x.dtype))
    if len(set(roots)) != 1 or (roots[0],) == node.inputs:
        return None
    formula = substitute(node.epilogue, lambda leaf: formulas[leaf.index])
    if _tree_size(formula) > _MAX_FORMULA_PARTS:
        return None
    return replace(node, inputs=(roots[0],), epilogue=formula)


def _padding(x: Node, fill: float) -> tuple[Node, list[tuple[int, int]]] | None:
    """Return a tensor of the same rank of which `x` is a padded copy, and the padding of
    each axis.
    """
    padded = source_of(x, Reshape) or x
    op = padded.op
    if not isinstance(op, Slice) or padded.grid or op.fill != fill:
        return None
    source = padded.inputs[0]
    lengths, pads = [], []
    for axis, size in enumerate(source.shape):
        before, after = -op.starts[axis], op.to[axis] + op.starts[axis] - size
        if not is_whole(op, axis, size) and (op.steps[axis] != 1 or min(before, after) < 0):
            return None
        if op.to[axis] != 1:
            lengths.append(op.to[axis])
            pads.append((before, after))
    if lengths != [size for size in x.shape if size != 1]:
        return None  # the reshape does more than add or drop axes of length 1
    pads = [pads.pop(0) if size != 1 else (0, 0) for size in x.shape]
    shape = [size - sum(pad) for size, pad in zip(x.shape, pads)]
    return Builder(x.name).reshape(source, shape), pads


def fold_padding(node: Node, context: RewriteContext) -> Node | None:
    """Explicit padding becomes the padding of a convolution's or a pool's windows."""
    op = node.op
    if not isinstance(op, Contract | Reduce) or not (padding := _padding(node.inputs[0], op.fill)):
        return None
    x, pads = padding
    stop = len(pads) - 1 if isinstance(op, Contract) else len(pads)  # channels have no window
    start = stop - len(op.windows)
    if any(pad != (0, 0) for pad in pads[:start] + pads[stop:]):
        return None
    windows: list[Window] = [
        replace(window, before=window.before + before, after=window.after + after)
        for window, (before, after) in zip(op.windows, pads[start:])
    ]
    return replace(node, op=replace(op, windows=tuple(windows)), inputs=(x, *node.inputs[1:]))


def fold_permute_into_dense(node: Node, context: RewriteContext) -> Node | None:
    """A dense layer after a transpose and a flattening reorders its weights instead."""
    if not isinstance(node.op, Contract) or node.op.windows:
        return None
    flat, weights, *bias = node.inputs
    moved = source_of(flat, Reshape)
    if not (moved and isinstance(moved.op, Permute) and not moved.grid):
        return None
    if not weights.is_constant or weights.shape[0] > 1 or not context.has_one_use(weights):
        return None
    x = moved.inputs[0]
    axes = [axis for axis in moved.op.axes if x.shape[axis] > 1]
    sizes = [x.shape[axis] for axis in axes]
    rows = next((i for i in range(len(axes)) if prod(sizes[i:]) == flat.shape[-1]), None)
    if rows is None or axes[:rows] != sorted(axes)[:rows]:
        return None
    b = Builder(weights.name)
    spread = b.reshape(weights, (*weights.shape[:2], *sizes[rows:]))
    reordered = b.reshape(b.permute(spread, (0, 1, *np.argsort(axes[rows:]) + 2)), weights.shape)
    if reordered.grid != weights.grid:
        return None
    return replace(node, inputs=(Builder(flat.name).reshape(x, flat.shape), reordered, *bias))
