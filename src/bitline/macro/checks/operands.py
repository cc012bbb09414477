"""Operands at the edges of a macro's arithmetic, and their exact sums by the datasheet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.converters import adc_range, input_steps
from bitline.hardware.chip.cells import largest_weight, sensed, slice_worths, to_cells, to_weights
from bitline.hardware.chip.schema import Matrix

_ANALOG_READS = 1 << 12  # of cells in one product, since Icarus takes microseconds for each
_TRIES = 60  # random vectors in which to look for one reading of the ADC
_HALVES = -1.5, -0.5, 0.5, 1.5  # of a step: ties that round up and down, with either sign
_HUGE_STEP = (1 << 31) + 1  # with its top bit lost, the finest step of all


@dataclass(frozen=True)
class ProductOperands:
    """These are the operands of a product. A digital macro takes all weights, and has no ADC."""

    codes: Array  # for each row
    signed: bool
    weights: range
    adc_steps: Array  # for each slice of each weight of the array


def _currents(matrix: Matrix, cells: Array, operands: ProductOperands) -> Array:
    """Return what the ADCs see, as [input steps, slices of the converted weights]."""
    per_weight, weights = matrix.cells_per_weight, operands.weights
    columns = sensed(matrix, cells[:, weights.start * per_weight : weights.stop * per_weight])
    drives = input_steps(matrix, operands.codes[None])[:, 0]
    return np.asarray(drives.astype(np.int64) @ columns.astype(np.int64))


def _slices(matrix: Matrix, operands: ProductOperands) -> slice:
    return slice(operands.weights.start * matrix.slices, operands.weights.stop * matrix.slices)


def exact_sums(matrix: Matrix, cells: Array, operands: ProductOperands) -> Array:
    """Return the sum of each converted weight, given the level of every cell."""
    if not matrix.is_analog:
        used = cells[:, : matrix.weights_per_row * matrix.cells_per_weight]
        return np.asarray(operands.codes @ to_weights(matrix, used).astype(np.int64))
    steps = operands.adc_steps[_slices(matrix, operands)]
    readings = np.rint(_currents(matrix, cells, operands) / steps)
    readings = readings.clip(*adc_range(matrix, operands.signed)).astype(np.int64)
    by_slice = (1 << matrix.input_bits * np.arange(matrix.input_steps)) @ (readings * steps)
    return np.asarray(by_slice.reshape(-1, matrix.slices) @ slice_worths(matrix).astype(np.int64))


def random_rows(matrix: Matrix, count: int, random: np.random.Generator) -> Array:
    """Return the levels of that many rows of cells."""
    cells = random.integers(0, 1 << matrix.cell_bits, (count, matrix.cols), np.uint8)
    if not matrix.is_analog:  # where a weight need not fill its cells
        largest = largest_weight(matrix)
        weights = random.integers(-1 - largest, 1 + largest, (count, matrix.weights_per_row))
        cells[:, : weights.shape[1] * matrix.cells_per_weight] = to_cells(matrix, weights)
    return cells


def extreme_row(matrix: Matrix, phase: int) -> Array:
    """Return a row of the largest and the least weight in turn. A `phase` of 1 swaps them."""
    is_largest = (np.arange(matrix.weights_per_row) + phase) % 2 == 0
    largest = largest_weight(matrix)
    if not matrix.is_analog:
        used = to_cells(matrix, np.where(is_largest, largest, -1 - largest)[None])[0]
    elif matrix.paired:
        used = to_cells(matrix, np.where(is_largest, largest, -largest)[None])[0]
    else:
        used = np.repeat(is_largest, matrix.slices) * ((1 << matrix.cell_bits) - 1)
    return np.pad(used, (0, matrix.cols - len(used))).astype(np.uint8)


def _code_range(matrix: Matrix, signed: bool) -> tuple[int, int]:
    if not matrix.is_analog:
        return (-128, 127) if signed else (0, 255)
    top = (1 << matrix.dac.bits) - 1
    return (-top if signed else 0), top


def fitted(
    matrix: Matrix, cells: Array, codes: Array, signed: bool, random: np.random.Generator
) -> ProductOperands:
    """Return operands with these codes, on some of the weights, with steps that clip nothing.

    `codes` are the rows' inputs. Only few weights are read, which keeps Icarus quick.
    """
    weights = range(matrix.weights_per_row)
    if not matrix.is_analog:
        return ProductOperands(codes, signed, weights, np.zeros(0, np.int64))
    driven_rows = max(int(np.count_nonzero(codes)), 1)
    reads = driven_rows * matrix.cells_per_weight * matrix.input_steps
    most = min(max(_ANALOG_READS // reads, 2), len(weights))
    count = int(random.choice([most, int(random.integers(1, most + 1))]))
    first = int(random.integers(len(weights) - count + 1))
    unused_steps = random.integers(1, 1 << 32, len(weights) * matrix.slices)
    operands = ProductOperands(codes, signed, range(first, first + count), unused_steps)
    largest = np.abs(_currents(matrix, cells, operands)).max(axis=0)
    return _with_steps(matrix, operands, largest // max(adc_range(matrix, signed)[1], 1) + 1)


def _with_steps(matrix: Matrix, operands: ProductOperands, steps: Array | int) -> ProductOperands:
    adc_steps = operands.adc_steps.copy()
    adc_steps[_slices(matrix, operands)] = np.maximum(steps, 1)
    return replace(operands, adc_steps=adc_steps)


def random_operands(
    matrix: Matrix, cells: Array, random: np.random.Generator, rows: Array | None = None
) -> ProductOperands:
    """Return operands that drive those rows, or all, each with a code other than 0."""
    signed = bool(random.integers(2))
    low, high = _code_range(matrix, signed)
    driven = np.arange(matrix.rows) if rows is None else rows
    codes = np.zeros(matrix.rows, np.int64)
    codes[driven] = random.integers(low, high + 1, len(driven))
    codes[driven[codes[driven] == 0]] = high
    return fitted(matrix, cells, codes, signed, random)


def full_scale(
    matrix: Matrix, cells: Array, random: np.random.Generator
) -> Iterator[ProductOperands]:
    """Yield the ends of the inputs' range on every row, which fill the accumulators."""
    for signed in False, True:
        for code in _code_range(matrix, signed):
            operands = fitted(matrix, cells, np.full(matrix.rows, code), signed, random)
            yield operands
            if matrix.is_analog and code:
                # Just over half a step rounds up, which nearly doubles a sum.
                largest = np.abs(_currents(matrix, cells, operands)).max(axis=0)
                for steps in 2 * largest - 1, 2 * largest + 1, 1, _HUGE_STEP:
                    yield _with_steps(matrix, operands, steps)


def _reading(
    matrix: Matrix, cells: Array, signed: bool, target: float, random: np.random.Generator
) -> ProductOperands | None:
    """Return operands for which some current is `target` steps, if a short search finds any."""
    low, high = _code_range(matrix, signed)
    for _ in range(_TRIES):
        ends = np.sort(random.integers(low, high + 1, 2))
        codes = random.integers(ends[0], ends[1] + 1, matrix.rows)
        codes = np.where(random.random(matrix.rows) < 0.5, codes, random.choice([low, high]))
        codes[random.random(matrix.rows) < random.random()] = 0
        operands = fitted(matrix, cells, codes, signed, random)
        currents = _currents(matrix, cells, operands)[random.integers(matrix.input_steps)]
        steps = np.maximum(np.rint(currents / target), 1)
        readings = currents / steps if target % 1 else np.rint(currents / steps)
        if (readings == target).any():
            return _with_steps(matrix, operands, steps)
    return None


def adc_edges(
    matrix: Matrix, cells: Array, random: np.random.Generator
) -> Iterator[ProductOperands]:
    """Yield operands whose currents are ties, or lie just inside or outside the ADC's range."""
    for signed in (False, True) if matrix.is_analog else ():
        low, high = adc_range(matrix, signed)
        for target in filter(None, (low - 1, low, high, high + 1, *_HALVES)):
            if operands := _reading(matrix, cells, signed, target, random):
                yield operands
