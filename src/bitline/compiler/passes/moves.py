"""Rules that merge neighbouring moves."""

from math import prod

from bitline._base.types import Shape
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.move import Concat, Permute, Reshape, Slice, keeps_order
from bitline.compiler.graph.nodes import Node
from bitline.compiler.passes.rewrite import RewriteContext

Run = tuple[int, int]  # the length of an axis, and its stride in the source's elements


def source_of(node: Node, kind: type) -> Node | None:
    """Return the input of a node of this kind that does nothing but move it."""
    return node.inputs[0] if isinstance(node.op, kind) and not node.grid else None


def merge_reshapes(node: Node, context: RewriteContext) -> Node | None:
    if not (x := source_of(node, Reshape)):
        return None
    if source := source_of(x, Reshape):
        return Builder(node.name).reshape(source, node.shape)
    return x if x.shape == node.shape else None


def merge_permutes(node: Node, context: RewriteContext) -> Node | None:
    match node:
        case Node(op=Permute(outer), inputs=[Node(op=Permute(inner), grid=None) as x], grid=None):
            return Builder(node.name).permute(x.inputs[0], [inner[axis] for axis in outer])
    return None


def permute_to_reshape(node: Node, context: RewriteContext) -> Node | None:
    match node:
        case Node(op=Permute(axes), inputs=[x], grid=None) if keeps_order(x.shape, axes):
            return Builder(node.name).reshape(x, node.shape)
    return None


def finer_axes(reshaped: Node) -> tuple[Node, list[list[int]]] | None:
    """Cut the input of a reshaped transpose into axes so fine that both shapes consist of them.

    Return that input, and the fine axes that make up each axis of the reshape.
    """
    inner = source_of(reshaped, Reshape)
    if not (inner and isinstance(inner.op, Permute) and not inner.grid and inner.size):
        return None
    x = inner.inputs[0]
    runs = [(x.shape[a], prod(x.shape[a + 1 :])) for a in inner.op.axes if x.shape[a] > 1]
    groups = _regrouped(runs, reshaped.shape) or _regrouped(_joined(runs), reshaped.shape)
    if not groups:
        return None
    stored = sorted((run for group in groups for run in group), key=lambda run: -run[1])
    fine = Builder(reshaped.name).reshape(x, [length for length, _ in stored])
    return fine, [[stored.index(run) for run in group] for group in groups]


def merge_permutes_across_reshape(node: Node, context: RewriteContext) -> Node | None:
    """Merge two transposes around a reshape, so that a channel shuffle is one move."""
    match node:
        case Node(op=Permute(outer), inputs=[middle], grid=None) if refined := finer_axes(middle):
            b = Builder(node.name)
            fine, groups = refined
            return b.reshape(b.permute(fine, [a for i in outer for a in groups[i]]), node.shape)
    return None


def _joined(runs: list[Run]) -> list[Run]:
    """Merge neighbouring runs that are contiguous in the source."""
    joined: list[Run] = []
    for length, stride in runs:
        if joined and joined[-1][1] == length * stride:
            length *= joined.pop()[0]
        joined.append((length, stride))
    return joined


def _regrouped(runs: list[Run], shape: Shape) -> list[list[Run]] | None:
    """Return the runs that make up each axis of `shape`, cut where need be."""
    pending = runs[::-1]
    groups: list[list[Run]] = []
    for missing in shape:
        groups.append([])
        while missing > 1:
            length, stride = pending.pop()
            if missing % length:
                if length % missing:
                    return None
                pending.append((length // missing, stride))
                length, stride = missing, stride * (length // missing)
            groups[-1].append((length, stride))
            missing //= length
    return groups


def is_whole(op: Slice, axis: int, size: int) -> bool:
    """Return whether a slice leaves an axis of this size as it is."""
    return (op.starts[axis], op.to[axis]) == (0, size) and (op.steps[axis] == 1 or size == 1)


def stays_inside(op: Slice, shape: Shape) -> bool:
    """Return whether a slice reads no padding."""
    spans = zip(op.starts, op.steps, op.to, shape)
    return all(0 <= i < size and 0 <= i + step * (n - 1) < size for i, step, n, size in spans)


def merge_slices(node: Node, context: RewriteContext) -> Node | None:
    match node:
        case Node(op=Slice() as outer, inputs=[Node(op=Slice() as inner, grid=None) as x]):
            if not node.grid and stays_inside(outer, x.shape):
                starts = [i + s * o for i, s, o in zip(inner.starts, inner.steps, outer.starts)]
                steps = [a * b for a, b in zip(inner.steps, outer.steps)]
                return Builder(node.name).slice(x.inputs[0], starts, node.shape, steps, inner.fill)
    return None


def slice_of_concat(node: Node, context: RewriteContext) -> Node | None:
    """A slice that lies within one part reads that part."""
    match node:
        case Node(op=Slice() as op, inputs=[Node(op=Concat(axis), grid=None) as x], grid=None):
            starts = list(op.starts)
            for part in x.inputs:
                ends = starts[axis], starts[axis] + op.steps[axis] * (op.to[axis] - 1)
                if min(ends) >= 0 and max(ends) < part.shape[axis]:
                    return Builder(node.name).slice(part, starts, op.to, op.steps, op.fill)
                starts[axis] -= part.shape[axis]
    return None


def slice_before_reshape(node: Node, context: RewriteContext) -> Node | None:
    """Slice one axis of a reshape's input, which brings the slice next to any transpose above."""
    op = node.op
    if not isinstance(op, Slice) or node.grid or not (x := source_of(node.inputs[0], Reshape)):
        return None
    shape = node.inputs[0].shape
    cuts = list(zip(op.starts, op.steps, op.to))
    changed = [i for i, size in enumerate(shape) if not is_whole(op, i, size)]
    if len(changed) != 1 or (length := shape[changed[0]]) < 2:
        return None
    (start, step, count), lead = cuts[changed[0]], prod(shape[: changed[0]])
    for axis, size in enumerate(x.shape):
        parts, before = size // length, prod(x.shape[:axis])
        if size % length:
            continue
        if before == lead and (parts == 1 or step == 1):  # the slow part of the source's axis
            cut = start * parts, step, count * parts
        elif before * parts == lead and count == 1 and 0 <= start < length:  # its fast part
            cut = start, length, parts
        else:
            continue
        whole = [cut if i == axis else (0, 1, n) for i, n in enumerate(x.shape)]
        starts, steps, to = zip(*whole)
        b = Builder(node.name)
        return b.reshape(b.slice(x, starts, to, steps, op.fill), node.shape)
    return None
