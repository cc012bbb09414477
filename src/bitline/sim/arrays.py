"""The weights that array images hold, gathered into panels that BLAS can multiply."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitline._types import Array
from bitline.hardware.chip.cells import to_weights
from bitline.hardware.isa.binary import unpack_image
from bitline.hardware.isa.instructions import Matmul
from bitline.hardware.isa.operands import Rect
from bitline.sim.tables import Decoded

# The columns of Panels.table. WEIGHTS is where the panel's [columns, rows] start.
INPUT, ROWS, OUTPUT, COLUMNS, WEIGHTS, LARGEST = range(6)


class Panels(NamedTuple):
    ranges: Array  # for each step, its first panel and the one after its last
    table: Array
    weights: Array


def _bounds(rects: list[Rect]) -> tuple[int, int, int, int]:
    first, left = min(r.input for r in rects), min(r.output for r in rects)
    rows = max(r.input + r.rows for r in rects) - first
    return first, rows, left, max(r.output + r.columns for r in rects) - left


def _grouped(rects: tuple[Rect, ...]) -> list[list[Rect]]:
    """All in one panel, unless that would be mostly zeros, as for a depthwise layer."""
    _, rows, _, columns = _bounds(list(rects))
    if 2 * sum(rect.rows * rect.columns for rect in rects) > rows * columns:
        return [list(rects)]
    groups = defaultdict(list)
    for rect in rects:
        groups[rect.output, rect.columns].append(rect)
    return list(groups.values())


def read_panels(program: Decoded) -> Panels:
    binary, matrix = program.binary, program.binary.chip.matrix

    @lru_cache(maxsize=256)
    def held(image: bytes) -> Array:
        cells = unpack_image(matrix, image)[:, : matrix.weights_per_row * matrix.cells_per_weight]
        return to_weights(matrix, cells)

    ranges = np.zeros((len(program.steps), 2), np.int64)
    known: dict[tuple[int, tuple[Rect, ...]], tuple[int, int]] = {}
    table: list[tuple[int, ...]] = []
    weights, used = [np.zeros(0, np.float32)], 0
    for number, step in enumerate(program.steps):
        if not isinstance(step.instruction, Matmul) or not step.instruction.rects:
            continue
        key = step.queue.core, step.instruction.rects
        if key not in known:
            groups = _grouped(step.instruction.rects)
            known[key] = len(table), len(table) + len(groups)
            for rects in groups:
                first, rows, left, columns = _bounds(rects)
                panel = np.zeros((columns, rows), np.float32)
                for r in rects:
                    array = held(binary.images[step.queue.core, r.array])
                    part = array[r.row : r.row + r.rows, r.column : r.column + r.columns]
                    panel[r.output - left :, r.input - first :][: r.columns, : r.rows] += part.T
                table.append((first, rows, left, columns, used, int(max(np.abs(panel).max(), 1))))
                weights.append(panel.ravel())
                used += panel.size
        ranges[number] = known[key]
    return Panels(ranges, np.array(table, np.int64).reshape(-1, 6), np.concatenate(weights))
