"""The cells of each array, from the weights that a Plan puts there."""

from collections import defaultdict

import numpy as np

from bitline._types import Array
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan.plan import Plan
from bitline.hardware.chip.cells import to_cells
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.binary import pack_image
from bitline.hardware.isa.operands import Rect


def _part(block: Array, rect: Rect) -> Array:
    """Of the matrix that has each group of block[groups, columns, depth] on its diagonal."""
    _, columns, depth = block.shape
    row_group, k = np.divmod(rect.input + np.arange(rect.rows)[:, None], depth)
    group, n = np.divmod(rect.output + np.arange(rect.columns), columns)
    return np.asarray(block[group, n, k] * (row_group == group), np.int8)


def array_images(graph: Graph, plan: Plan, matrix: Matrix) -> dict[tuple[int, int], bytes]:
    parts: dict[tuple[int, int], dict[Rect, Array]] = defaultdict(dict)
    for stage in (stage for group in plan.groups for stage in group if stage.rects):
        weights = graph.by_name[stage.layer].inputs[1].data
        block = weights[tuple(slice(*ends) for ends in stage.box[-weights.ndim :])]
        block = block.reshape(*block.shape[:2], -1)
        for rect in stage.rects:
            parts[stage.core, rect.array][rect] = block
    images = {}
    for place, own in parts.items():
        cells, width = np.zeros((matrix.rows, matrix.cols), np.uint8), matrix.cells_per_weight
        for rect, block in own.items():
            area = cells[rect.row :, rect.column * width :][: rect.rows, : rect.columns * width]
            area[:] = to_cells(matrix, _part(block, rect))
        images[place] = pack_image(matrix, cells)
    return images
