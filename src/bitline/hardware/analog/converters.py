"""The ranges of the DAC and the ADC, and what the DAC makes of inputs."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.devices import ADC_STREAM, floor_levels
from bitline.hardware.chip import cells
from bitline.hardware.chip.schema import Matrix


def dac_range(matrix: Matrix, signed: bool, signs: int) -> tuple[int, int]:
    """Return the lowest and highest code. With two signs, each has a row and the whole range."""
    top = (1 << matrix.dac.bits) - 1
    if signs == 2:
        return -top, top
    return (-1 - top // 2, top // 2) if signed else (0, top)


def adc_range(matrix: Matrix, signed: bool) -> tuple[int, int]:
    """Return the lowest and the highest reading, in steps.

    A current can be negative only in a pair of columns, or under signed inputs.
    """
    top = (1 << matrix.adc.bits) - 1
    return (-1 - top // 2, top // 2) if matrix.paired or signed else (0, top)


def sensed_floor(matrix: Matrix) -> float:
    """Return what an ADC sees of a cell's least conductance, in levels. A pair cancels it."""
    return 0.0 if matrix.paired else floor_levels(matrix.device, matrix.cell_bits)


def sensed_zero(matrix: Matrix) -> float:
    """Return what the ADCs make of a weight of 0, which the adders take off again."""
    if matrix.paired:
        return 0.0
    return cells.offset(matrix) + sensed_floor(matrix) * float(cells.slice_worths(matrix).sum())


def adc_offsets(matrix: Matrix, key: tuple[int, ...]) -> Array:
    """Return the offsets that one array's columns meet, or its pairs of columns.

    They are fractions of the largest reading. Columns that take turns at a converter share one.
    """
    columns = matrix.cols // (2 if matrix.paired else 1)
    if not matrix.adc.offset:
        return np.zeros(columns)
    random = np.random.Generator(np.random.SFC64((ADC_STREAM, *key)))
    offsets = matrix.adc.offset * random.standard_normal(min(matrix.adc.count, columns))
    return np.resize(offsets, columns)


def low_inputs(x: Array, zero: int, count: int) -> Array:
    """Clip each vector to the distance from `zero` that all but `count` of its inputs keep."""
    if not count:
        return x
    centred = x.astype(np.int16) - np.int16(zero)
    reach = np.partition(np.abs(centred), -1 - count, axis=1)[:, -1 - count, None]
    return np.asarray(centred.clip(-reach, reach) + zero, x.dtype)


def dac_codes(x: Array, zero: int, gain: float, limits: tuple[int, int], signs: int) -> Array:
    """Return the code that drives each row, as float32 [vectors, rows * signs]."""
    codes = np.rint((x.astype(np.float32) - zero) * np.float32(gain)).clip(*limits)
    return np.hstack([codes.clip(0), (-codes).clip(0)]) if signs == 2 else np.asarray(codes)


def input_steps(matrix: Matrix, codes: Array) -> Array:
    """Cut each code into signed slices, lowest first. The result is [steps, vectors, rows]."""
    if matrix.input_steps == 1:
        return codes[None]
    shifts = matrix.input_bits * np.arange(matrix.input_steps, dtype=np.uint8)[:, None, None]
    slices = (np.abs(codes).astype(np.uint8) >> shifts) & ((1 << matrix.input_bits) - 1)
    return np.asarray(slices * np.sign(codes), np.float32)


def allowed_steps(matrix: Matrix, least: Array) -> Array:
    """Return the finest steps that the ADC has, of those that are no finer than `least`."""
    steps = np.ceil(np.maximum(least, 1))
    return np.asarray(2 ** np.ceil(np.log2(steps)) if matrix.adc.power_of_two else steps, np.int64)
