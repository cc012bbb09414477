"""The weights that array images hold, gathered into panels that BLAS can multiply."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitline._types import Array
from bitline.errors import Fault
from bitline.hardware.chip.cells import to_weights
from bitline.hardware.isa.binary import image_bytes, unpack_image
from bitline.hardware.isa.instructions import Matmul, Setw
from bitline.hardware.isa.operands import Rect
from bitline.hardware.isa.validate import arrays_written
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


def _rewritten(
    program: Decoded, constants: Array, feeds: Mapping[int, list[int]]
) -> dict[int, dict[int, bytes]]:
    """For each MATMUL, the images that SETW has put in its arrays."""
    chip, images = program.binary.chip, defaultdict[int, dict[int, bytes]](dict)
    size = image_bytes(chip.matrix)
    for number, step in enumerate(program.steps):
        if isinstance(step.instruction, Setw):
            is_constant, offset = program.layout.locate(step.instruction.src)
            if not is_constant:
                raise Fault(f"{step} must take its images from the program's constants")
            for place, array in enumerate(arrays_written(chip, step.instruction)):
                image = constants[offset + place * size :][:size].tobytes()
                for reader in feeds.get(number, []):
                    if images[reader].setdefault(array, image) != image:
                        raise Fault(f"{program.steps[reader]} meets two images in array {array}")
    return images


def read_panels(program: Decoded, constants: Array, feeds: Mapping[int, list[int]]) -> Panels:
    """Copies of a block of weights share their panels."""
    binary, matrix = program.binary, program.binary.chip.matrix
    rewritten = _rewritten(program, constants, feeds)

    @lru_cache(maxsize=256)
    def held(image: bytes) -> Array:
        cells = unpack_image(matrix, image)[:, : matrix.weights_per_row * matrix.cells_per_weight]
        return to_weights(matrix, cells)

    ranges = np.zeros((len(program.steps), 2), np.int64)
    known: dict[Hashable, tuple[int, int]] = {}
    table: list[tuple[int, ...]] = []
    weights, used = [np.zeros(0, np.float32)], 0
    for number, step in enumerate(program.steps):
        if not isinstance(step.instruction, Matmul) or not step.instruction.rects:
            continue
        own, core = step.instruction.rects, step.queue.core
        images = rewritten.get(number) or {r.array: binary.images[core, r.array] for r in own}
        key = tuple(
            (images[r.array], r.row, r.column, r.rows, r.columns, r.input, r.output) for r in own
        )
        if key not in known:
            groups = _grouped(own)
            known[key] = len(table), len(table) + len(groups)
            for rects in groups:
                first, rows, left, columns = _bounds(rects)
                panel = np.zeros((columns, rows), np.float32)
                for r in rects:
                    array = held(images[r.array])
                    part = array[r.row : r.row + r.rows, r.column : r.column + r.columns]
                    panel[r.output - left :, r.input - first :][: r.columns, : r.rows] += part.T
                table.append((first, rows, left, columns, used, int(max(np.abs(panel).max(), 1))))
                weights.append(panel.ravel())
                used += panel.size
        ranges[number] = known[key]
    return Panels(ranges, np.array(table, np.int64).reshape(-1, 6), np.concatenate(weights))
