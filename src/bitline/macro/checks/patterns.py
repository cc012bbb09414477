"""Test patterns: programs of one MATMUL over the whole array, which the virtual chip runs."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.converters import (
    adc_range,
    allowed_steps,
    dac_codes,
    dac_range,
    input_steps,
)
from bitline.hardware.chip.cells import largest_weight, sensed, to_cells
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import Chip, Matrix
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port, pack_image
from bitline.hardware.isa.settings import Settings, words
from bitline.macro.checks.products import RecordedProduct, products

_VECTORS = 8
_ANALOG_READS = 1 << 21  # of cells, in one pattern; a larger array gets fewer vectors
_CLIPPED = 0.8  # of the largest current, where the ADC's range ends, so that clipping is tried
_COARSE = 3  # the least step of the signed pattern, so that rounding is tried on any ADC
_ROOM = {"memory.shared.size": 1 << 24, "memory.register.size": 1 << 24}
_CODE = """
COUNTER c0, period=1
COUNTER c1, period=1
QUEUE engine='host'
  WRITE dst={x}, slot=0, waits=[c1 >= 0], signals=[c0(1)]
QUEUE core=0, context=0, engine='matrix'
  MATMUL dst={y}, x={x}, w=None, groups=0, depth=1, rects=[{rect}], settings={settings}, layer=0, \
waits=[c0 >= 1], signals=[c1(1)]
"""


def _view(scope: str, dtype: str, vectors: int, length: int) -> str:
    shape = [vectors, length]
    size = np.dtype(dtype).itemsize
    where = f"base=0, shape={shape}, strides={[length * size, size]}"
    return f"{scope}.{dtype}({where}, at=[d0, d1], size={shape})"


def _settings(matrix: Matrix, levels: Array, x: Array, finest: int) -> Settings:
    """Return converter settings for a pattern, with ADC steps that clip its largest currents."""
    signed = x.dtype == np.int8 and matrix.dac.signed
    zero = -128 if x.dtype == np.int8 and not signed else 0
    gain = ((1 << matrix.dac.bits) - 1) / 255
    codes = dac_codes(x, zero, gain, dac_range(matrix, signed, 1), 1)
    largest = np.abs(input_steps(matrix, codes) @ sensed(matrix, levels)).max(axis=(0, 1))
    least = _CLIPPED * largest / max(adc_range(matrix, signed)[1], 1)
    # Rounded down, since a coarser step would leave the largest current in range.
    below = least / 2 if matrix.adc.power_of_two else np.floor(least)
    steps = allowed_steps(matrix, np.maximum(below, finest))
    gains = words(np.ones(len(steps) // matrix.slices))
    return Settings(zero, gain, signed, gains, words(steps), b"", b"")


def _pattern(
    chip: Chip, levels: Array, x: Array, first: int = 0, finest: int = 1
) -> list[RecordedProduct]:
    """Run one pattern on the virtual chip: weights from `first` on, ADC steps from `finest` up."""
    matrix = chip.matrix
    vectors, rows = x.shape
    image = np.zeros((matrix.rows, matrix.cols), np.uint8)
    image[:, : levels.shape[1]] = levels
    count = matrix.weights_per_row - first
    analog = matrix.is_analog
    text = _CODE.format(
        x=_view("shared", x.dtype.name, vectors, rows),
        y=_view("register", "int32", vectors, count),
        rect=f"rect(0, 0, {first}, {rows}, {count}, 0, 0)",
        settings=0 if analog else None,
    )
    used = levels[:, first * matrix.cells_per_weight :]
    binary = Binary(
        load_chip(chip, _ROOM),
        assemble(text),
        (Port("x", x.shape, x.dtype.name, 0),),
        (),
        images={(0, 0): pack_image(matrix, image)},
        settings=(_settings(matrix, used, x, finest),) if analog else (),
    )
    return products(binary, {"x": x[None]}, 0)


def _analog(chip: Chip, x: Array, random: np.random.Generator) -> list[RecordedProduct]:
    matrix = chip.matrix
    top = (1 << chip.matrix.cell_bits) - 1
    cells = matrix.rows, matrix.weights_per_row * matrix.cells_per_weight
    levels = random.integers(0, top + 1, cells, np.uint8)
    # Random pairs nearly cancel, so two full ones reach for the ends of the ADC's range.
    full = [top, 0, 0, top][: cells[1] // 4]
    levels[:, : len(full)] = full
    # The least code on one row, in steps of 2, gives ties that float32 cannot blur.
    faint = np.eye(*x.shape, dtype=np.uint8) * -(-255 // ((1 << matrix.dac.bits) - 1))
    return [
        *_pattern(chip, levels, x),
        *_pattern(chip, levels, x.view(np.int8), matrix.weights_per_row // 2, _COARSE),
        *_pattern(chip, levels, faint, finest=2),
    ]


def patterns(chip: Chip, seed: int) -> list[RecordedProduct]:
    matrix = chip.matrix
    random = np.random.default_rng(seed)
    reads = matrix.rows * matrix.cols * matrix.input_steps
    vectors = _VECTORS if not matrix.is_analog else min(max(_ANALOG_READS // reads, 2), _VECTORS)
    x = random.integers(0, 256, (vectors, matrix.rows), np.uint8)
    x[0] = 255
    if matrix.is_analog:
        return _analog(chip, x, random)
    shape = matrix.rows, matrix.weights_per_row
    # Every cell holds a 0 and a 1, and all ones carry through every adder.
    weights = random.integers(-1 - largest_weight(matrix), 1 + largest_weight(matrix), shape)
    cases = (weights, x), (~weights, x.view(np.int8)), (np.full(shape, -1), x)
    return [
        product for w, inputs in cases for product in _pattern(chip, to_cells(matrix, w), inputs)
    ]
