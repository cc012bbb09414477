"""How a signed 8-bit weight lies in the cells of a row.

A weight's slices are side by side, lowest first. A differential array follows each slice of the
positive part with the same slice of the negative part. Other analog arrays hold the weight plus
128, and digital ones hold its two's complement.
"""

import numpy as np

from bitline._types import Array
from bitline.hardware.chip.schema import Matrix


def to_cells(matrix: Matrix, weights: Array) -> Array:
    """Levels [rows, columns * cells_per_weight] for int8 weights [rows, columns]."""
    values = np.arange(256, dtype=np.uint8).view(np.int8).astype(np.int16)
    if matrix.paired:
        parts = np.stack([np.maximum(values, 0), np.maximum(-values, 0)], axis=1)
    else:
        parts = (values + 128 if matrix.kind == "analog" else values & 0xFF)[:, None]
    shifts = matrix.cell_bits * np.arange(matrix.slices)[:, None]
    table = ((parts[:, None, :] >> shifts) & ((1 << matrix.cell_bits) - 1)).astype(np.uint8)
    return np.asarray(table.take(weights.view(np.uint8), axis=0).reshape(len(weights), -1))


def to_weights(matrix: Matrix, cells: Array) -> Array:
    """The weights, as float32, that error-free cells of these levels multiply by."""
    worth = 2.0 ** (matrix.cell_bits * np.arange(matrix.slices))
    if matrix.paired:
        worth = np.outer(worth, [1, -1]).ravel()
    sums = cells.reshape(-1, len(worth)).astype(np.float32) @ worth.astype(np.float32)
    if matrix.kind == "digital":
        sums = (sums + 128) % 256
    return np.asarray(sums if matrix.paired else sums - 128).reshape(len(cells), -1)
