"""The cells of each array, from the weights that a Plan puts there."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from bitline._types import Array
from bitline.compiler.graph.nest import Box
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan.plan import Stage
from bitline.hardware.chip.cells import to_cells
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.binary import pack_image
from bitline.hardware.isa.operands import Rect

Block = tuple[Node, Box]  # weights, and the part of them


def _part(block: Array, rect: Rect) -> Array:
    """Of the matrix that has each group of block[groups, columns, depth] on its diagonal."""
    groups, columns, depth = block.shape
    if groups == 1:
        return np.ascontiguousarray(
            block[0, rect.output :, rect.input :][: rect.columns, : rect.rows].T
        )
    row_group, k = np.divmod(rect.input + np.arange(rect.rows)[:, None], depth)
    group, n = np.divmod(rect.output + np.arange(rect.columns), columns)
    return np.asarray(block[group, n, k] * (row_group == group), np.int8)


def array_images(
    graph: Graph, stages: Iterable[Stage], matrix: Matrix
) -> dict[tuple[int, int], bytes]:
    """By core and array."""
    parts: dict[tuple[int, int], dict[Rect, Block]] = defaultdict(dict)
    for stage in (stage for stage in stages if stage.rects):
        weights = graph.by_name[stage.layer].inputs[1]
        for rect in stage.rects:
            own = weights, stage.box[-len(weights.shape) :]
            parts[stage.core, rect.array][replace(rect, array=0)] = own

    @lru_cache(maxsize=8)
    def values(weights: Node, box: Box) -> Array:
        block = weights.data[tuple(slice(*ends) for ends in box)]
        return block.reshape(*block.shape[:2], -1)

    @cache  # copies of a block have equal images
    def image(own: tuple[tuple[Rect, Block], ...]) -> bytes:
        cells, width = np.zeros((matrix.rows, matrix.cols), np.uint8), matrix.cells_per_weight
        for rect, block in own:
            area = cells[rect.row :, rect.column * width :][: rect.rows, : rect.columns * width]
            area[:] = to_cells(matrix, _part(values(*block), rect))
        return pack_image(matrix, cells)

    return {place: image(tuple(own.items())) for place, own in parts.items()}
