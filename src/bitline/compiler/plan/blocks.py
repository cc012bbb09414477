"""Cutting a layer's weights into blocks that one core's arrays can hold."""

from itertools import product
from math import prod

from bitline._types import Shape
from bitline.compiler.graph.nest import Box, Nest, box_shape
from bitline.compiler.plan.split import cut
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

_SLACK = 1.15  # so many more blocks are worth less traffic between them


def pieces(nest: Nest, box: Box, matrix: Matrix) -> list[Rect]:
    """The rectangles of a block, not yet placed. Small groups share one, along its diagonal."""
    sizes = box_shape(box)
    groups, columns, depth = (
        prod(sizes[axis] for axis in nest.axes(role)) for role in ("group", "column", "depth")
    )
    if together := min(matrix.rows // depth, matrix.weights_per_row // columns):
        spans = [(g, min(together, groups - g)) for g in range(0, groups, together)]
        return [Rect(0, 0, 0, n * depth, n * columns, g * depth, g * columns) for g, n in spans]
    return [
        Rect(0, 0, 0, rows, width, g * depth + k, g * columns + n)
        for g in range(groups)
        for n in range(0, columns, matrix.weights_per_row)
        for k in range(0, depth, matrix.rows)
        for rows, width in [(min(matrix.rows, depth - k), min(matrix.weights_per_row, columns - n))]
    ]


def _depth_parts(depth: Shape, rows: int) -> list[int]:
    """Into how many parts each axis goes. Channels are cut first: that sends no input twice."""
    sizes, parts = list(depth), [1] * len(depth)
    for axis in (len(depth) - 1, *range(len(depth) - 1)):
        sizes[axis] = min(depth[axis], max(1, rows // (prod(sizes) // sizes[axis])))
        parts[axis] = -(-depth[axis] // sizes[axis])
    return parts


def chains(nest: Nest, matrix: Matrix, arrays: int, tight: bool) -> list[list[Box]]:
    """Boxes of at most so many arrays. Those of one chain add up to the same outputs."""
    (group,), (column,) = nest.axes("group"), nest.axes("column")
    groups, columns, depth = nest.shape[group], nest.shape[column], nest.shape[column + 1 :]
    width, points = matrix.weights_per_row, nest.box[:group]
    together = max(1, min(matrix.rows // prod(depth), width // columns))
    each = -(-prod(depth) // matrix.rows) * -(-columns // width)
    if each <= arrays:
        parts = -(-groups // (arrays // each * together))
        return [[(*points, own, *nest.box[column:])] for own in cut(groups, parts, together)]
    choices = []
    for tall in range(1, min(arrays, -(-prod(depth) // matrix.rows)) + 1):
        depth_parts = _depth_parts(depth, tall * matrix.rows)
        column_parts = -(-columns // (arrays // tall * width))
        traffic = 4 * columns * (prod(depth_parts) - 1) + column_parts * prod(depth)
        choices.append((prod(depth_parts) * column_parts, traffic, depth_parts, column_parts))
    limit = min(choices)[0] * (1 if tight else _SLACK)
    *_, depth_parts, column_parts = min((c for c in choices if c[0] <= limit), key=lambda c: c[1])
    sums = list(product(*(cut(length, parts) for length, parts in zip(depth, depth_parts))))
    return [
        [(*points, (g, g + 1), own, *terms) for terms in sums]
        for g in range(groups)
        for own in cut(columns, column_parts, width)
    ]
