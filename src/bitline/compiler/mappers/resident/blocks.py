"""Cutting a layer's weights into blocks that one core's arrays can hold."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import product
from math import prod

from bitline._base.types import Shape
from bitline.compiler.graph.nest import PLAIN, Box, Nest, box_shape
from bitline.compiler.mappers.common.split import cut
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

_SLACK = 1.15  # so many more arrays or blocks are worth less traffic between them


def _usable(nest: Nest, matrix: Matrix) -> Matrix:
    """Return the part of an array that is left for one copy of the weights."""
    matrix = matrix.for_weight_bits(nest.weight_bits)
    if (spread := nest.spread) == PLAIN:
        return matrix
    cols = matrix.weights_per_row // spread.across * matrix.cells_per_weight
    return matrix.model_copy(
        update={"rows": matrix.rows // (spread.down * spread.signs), "cols": cols}
    )


def each_piece(nest: Nest, box: Box, matrix: Matrix) -> Iterator[Rect]:
    """Yield a block's rectangles, not yet placed. Small groups share one, along its diagonal."""
    sizes, usable, spread = box_shape(box), _usable(nest, matrix), astuple(nest.spread)
    rows, width = usable.rows, usable.weights_per_row
    groups, columns, depth = (
        prod(sizes[axis] for axis in nest.axes(role)) for role in ("group", "column", "depth")
    )
    if together := min(rows // depth, width // columns):
        for g in range(0, groups, together):
            n = min(together, groups - g)
            yield Rect(0, 0, 0, n * depth, n * columns, g * depth, g * columns, *spread)
        return
    for g, n, k in product(range(groups), range(0, columns, width), range(0, depth, rows)):
        size = min(rows, depth - k), min(width, columns - n)
        yield Rect(0, 0, 0, *size, g * depth + k, g * columns + n, *spread)


def pieces(nest: Nest, box: Box, matrix: Matrix) -> list[Rect]:
    return list(each_piece(nest, box, matrix))


def _lengths(total: int, most: int) -> list[tuple[int, int]]:
    """Return the lengths into which `total` is cut, each with how often it occurs."""
    pairs = (most, total // most), (total % most, 1)
    return [(length, count) for length, count in pairs if length and count]


def piece_sizes(nest: Nest, box: Box, matrix: Matrix) -> Counter[tuple[int, int]]:
    """Count a block's `pieces` by their height and width, without making them."""
    groups, _, depth, columns = nest.product_shape(box_shape(box))
    down, across = nest.spread.down * nest.spread.signs, nest.spread.across
    rows = matrix.rows // down
    width = matrix.for_weight_bits(nest.weight_bits).weights_per_row // across
    if together := min(rows // depth, width // columns):
        sizes = {(n * depth, n * columns): count for n, count in _lengths(groups, together)}
    else:
        sizes = {
            (tall, wide): groups * high * along
            for tall, high in _lengths(depth, rows)
            for wide, along in _lengths(columns, width)
        }
    return Counter({(tall * down, wide * across): n for (tall, wide), n in sizes.items()})


def _depth_parts(depth: Shape, rows: int, order: Sequence[int]) -> list[int]:
    """Return into how many parts each axis goes, if they are cut in this order until a
    part fits.
    """
    sizes, parts = list(depth), [1] * len(depth)
    for axis in order:
        sizes[axis] = min(depth[axis], max(1, rows // (prod(sizes) // sizes[axis])))
        parts[axis] = -(-depth[axis] // sizes[axis])
    return parts


@dataclass(frozen=True)
class _BlockCut:
    """This is one way to cut a group's weights that are too many for one core."""

    depth_parts: list[int]
    column_parts: int
    arrays: int
    traffic_bytes: int  # for each vector

    @property
    def blocks(self) -> int:
        return prod(self.depth_parts) * self.column_parts


def _cuts(depth: Shape, columns: int, matrix: Matrix, arrays: int) -> Iterator[_BlockCut]:
    """Yield the ways to cut one group's weights into blocks of at most so many arrays.

    Cutting channels first sends no input twice. Cutting taps first may fill the rows better.
    """
    width, axes = matrix.weights_per_row, range(len(depth))
    for tall in range(1, min(arrays, -(-prod(depth) // matrix.rows)) + 1):
        column_parts = -(-columns // (arrays // tall * width))
        for order in (axes[-1], *axes[:-1]), axes:
            parts = _depth_parts(depth, tall * matrix.rows, order)
            rows = prod(-(-length // count) for length, count in zip(depth, parts))
            used = prod(parts) * -(-rows // matrix.rows) * -(-columns // width)
            inputs = column_parts * prod(parts[:-1]) * depth[-1]
            yield _BlockCut(parts, column_parts, used, 4 * columns * (prod(parts) - 1) + inputs)


def chains(nest: Nest, matrix: Matrix, arrays: int, tight: bool, cores: int) -> list[list[Box]]:
    """Return boxes of at most so many arrays. Those of one chain add up to the same outputs.

    A `tight` cut takes the fewest arrays; any other has less traffic.
    """
    (group,), (column,) = nest.axes("group"), nest.axes("column")
    matrix = _usable(nest, matrix)
    groups, columns, depth = nest.shape[group], nest.shape[column], nest.shape[column + 1 :]
    width, points = matrix.weights_per_row, nest.box[:group]
    together = max(1, min(matrix.rows // prod(depth), width // columns))
    arrays_per_group = -(-prod(depth) // matrix.rows) * -(-columns // width)
    if arrays_per_group <= arrays:
        parts = -(-groups // (arrays // arrays_per_group * together))
        return [[(*points, span, *nest.box[column:])] for span in cut(groups, parts, together)]
    cuts = list(_cuts(depth, columns, matrix, arrays))
    cuts = [c for c in cuts if prod(c.depth_parts) <= cores] or cuts
    least = min(c.arrays for c in cuts)
    cuts = [c for c in cuts if c.arrays <= least * (1 if tight else _SLACK)]
    least = min(c.blocks for c in cuts)
    cuts = [c for c in cuts if c.blocks <= least * (1 if tight else _SLACK)]
    best = min(cuts, key=lambda c: c.traffic_bytes)
    sums = list(product(*(cut(length, parts) for length, parts in zip(depth, best.depth_parts))))
    return [
        [(*points, (g, g + 1), span, *terms) for terms in sums]
        for g in range(groups)
        for span in cut(columns, best.column_parts, width)
    ]
