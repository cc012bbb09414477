"""How long the units of a core take. The planner and the timing pass both use these.

Sizes may be arrays, so that a search or a whole trace is costed in one call.
"""

import numpy as np

from bitline._types import Array
from bitline.hardware.chip.schema import Chip, Matrix

Sizes = Array | int


def ceil_div(a: Sizes, b: Sizes | float) -> Array:
    return np.asarray(np.ceil(np.asarray(a) / b), np.int64)


def systolic_folds(matrix: Matrix, groups: Sizes, depth: Sizes, columns: Sizes) -> Array:
    """Tiles of weights that a product takes. Small groups share one, along its diagonal."""
    together = np.maximum(1, np.minimum(matrix.rows // depth, matrix.cols // columns))
    tiles = ceil_div(depth, matrix.rows) * ceil_div(columns, matrix.cols)
    return np.asarray(ceil_div(groups, together) * tiles)


def systolic_skew_cycles(matrix: Matrix) -> int:
    """To load a tile, and for the last vector to cross the array."""
    return matrix.rows + (matrix.rows + matrix.cols - 2)


def systolic_cycles(
    matrix: Matrix, groups: Sizes, vectors: Sizes, depth: Sizes, columns: Sizes
) -> Array:
    """Cycles that the array is busy. With two slots, the skew delays only the result."""
    if matrix.weight_slots > 1:
        fold_cycles = np.maximum(vectors, matrix.rows)
    else:
        fold_cycles = np.asarray(vectors) + systolic_skew_cycles(matrix)
    return np.asarray(systolic_folds(matrix, groups, depth, columns) * fold_cycles)


def streamed_cycles(
    matrix: Matrix, groups: Sizes, vectors: Sizes, depth: Sizes, columns: Sizes
) -> Array:
    """For weights that come from `shared`. Work arrays are written in turn, and read at once."""
    if not matrix.holds_weights:
        return systolic_cycles(matrix, groups, vectors, depth, columns)
    strips = groups * ceil_div(columns, matrix.weights_per_row)
    rounds = ceil_div(strips * ceil_div(depth, matrix.rows), max(matrix.work_arrays, 1))
    passes = rounds * vectors * pass_cycles(matrix, matrix.weights_per_row)
    return np.asarray(strips * depth * matrix.write_cycles + passes)


def streamed_pj(matrix: Matrix, vectors: Sizes, weights: Sizes) -> Array:
    if not matrix.holds_weights:
        return np.asarray(vectors * weights * matrix.cell_pj)
    each = matrix.write_pj + vectors * matrix.input_steps * matrix.cell_pj
    return np.asarray(weights * matrix.cells_per_weight * each)


def streamed_read_bytes(
    matrix: Matrix, groups: Sizes, vectors: Sizes, depth: Sizes, columns: Sizes
) -> Array:
    """From `shared`: the weights once, and the inputs again for each tile of columns."""
    width = matrix.weights_per_row * max(matrix.work_arrays, 1)
    return np.asarray(groups * depth * (columns + vectors * ceil_div(columns, width)))


def conversions(matrix: Matrix, columns: Sizes) -> Array:
    """In one input step, for `columns` weights of a row. A pair is subtracted before its ADC."""
    if matrix.adc.all_columns:
        columns = np.full_like(columns, matrix.weights_per_row)
    return np.asarray(columns * matrix.slices * (matrix.kind == "analog"))


def pass_cycles(matrix: Matrix, columns: Sizes) -> Array:
    """For one vector through one rectangle of an array. A step converts while the next reads."""
    convert = ceil_div(conversions(matrix, columns), matrix.adc.count) * matrix.adc.cycles
    overlapped = (matrix.input_steps - 1) * np.maximum(matrix.read_cycles, convert)
    return np.asarray(matrix.read_cycles + overlapped + convert)


def pass_pj(matrix: Matrix, rows: Sizes, columns: Sizes) -> tuple[Array, Array]:
    """The energy of that pass, in the cells and in the converters."""
    cells = np.asarray(rows * columns * matrix.cells_per_weight * matrix.cell_pj)
    converters = conversions(matrix, columns) * matrix.adc.pj
    return cells * matrix.input_steps, converters * matrix.input_steps


def vector_cycles(chip: Chip, elements: Sizes) -> Array:
    return ceil_div(elements, chip.vector.lanes) * chip.vector.cycles


def flit_cycles(chip: Chip, hops: int) -> float:
    """Between two single-issue cores."""
    return chip.flit.cycles + hops * chip.flit.hop_cycles
