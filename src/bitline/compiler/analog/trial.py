"""A trial of a few of a layer's weights: the errors of their cells, and the steps of their ADCs.

Variances are those of one copy, relative to the largest weight of the whole column.
"""

from dataclasses import dataclass, replace
from functools import cache
from math import erfc, sqrt
from typing import NamedTuple, get_args

import numpy as np

from bitline._base.types import Array
from bitline.compiler.analog.adc import fit_steps, row_groups
from bitline.compiler.analog.fit import (
    HIGH_ONE_IN,
    column_gains,
    driven_power,
    fit_dac,
    low_part,
    split_inputs,
)
from bitline.compiler.analog.inputs import Inputs
from bitline.compiler.codegen.images import with_signs
from bitline.hardware.analog import converters
from bitline.hardware.analog.checked_model import CheckedModel
from bitline.hardware.analog.device_model import DAY_S
from bitline.hardware.analog.devices import Cells, Source
from bitline.hardware.chip import cells
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

# Sizes of the trials, which trade the estimate's noise for compile time. All are tuned guesses.
_MOST_COLUMNS, _MOST_BLOCKS, _VECTORS = 32, 4, 128
_TRIAL_CELLS, _LEAST_WEIGHTS = 1 << 14, 1 << 10


def planned_age_s(matrix: Matrix) -> float:
    """Return the age that the layout is planned for. Most of a power law's drift takes a day."""
    model = CheckedModel(matrix.device)
    return min(max(DAY_S, model.youngest_s), model.oldest_s)


@cache
def _device(matrix: Matrix) -> Cells:
    return Cells(matrix.device, matrix.cell_bits, planned_age_s(matrix), get_args(Source))


@cache
def _level_variance(matrix: Matrix) -> float:
    """Return the variance of a cell's reading, in levels, averaged over all its levels."""
    device = _device(matrix)
    levels = np.arange(_TRIAL_CELLS) % (device.top + 1)
    errors = device.conductances(levels, (0,)) - levels
    return float(np.square(errors).mean() + device.read_variance.mean())


def _strongest(matrix: Matrix) -> int:
    return (1 << min(matrix.input_bits, matrix.dac.bits)) - 1


def rounds_away(matrix: Matrix, rows: int) -> bool:
    """Return whether the errors of so many rows, half of them driven, stay within half a level.

    An ADC that resolves levels then removes most of them, which it could not do for copies.
    """
    cells_read = rows if matrix.paired else rows / 2
    adc_variance = (matrix.adc.noise * ((1 << matrix.cell_bits) - 1)) ** 2
    variance = cells_read * _level_variance(matrix) + adc_variance
    return bool(variance * _strongest(matrix) ** 2 < 0.5**2)


def _kept_by_rounding(variance: float) -> float:
    """Return the share of a normal error's variance that is left once it is rounded to levels."""
    if not 0 < variance < 1:
        return 1.0
    tails = ((2 * k - 1) * erfc((k - 0.5) / sqrt(2 * variance)) for k in range(1, 7))
    return sum(tails) / variance


@dataclass(frozen=True, eq=False)
class Block:
    """A block is some columns of one group, over as many rows as one array has."""

    weights: Array  # [rows, columns]
    largest: Array  # of each column, over all the layer's rows
    seen: Inputs

    def rect(self, signs: int, down: int = 1) -> Rect:
        rows, columns = self.weights.shape
        return Rect(0, 0, 0, rows, columns, 0, 0, down, 1, signs)


def blocks_of(matrix: Matrix, weights: Array, seen: Inputs) -> list[Block]:
    """Return a few blocks that stand for weights [groups, outputs, taps..., channels]."""
    groups, columns = weights.shape[:2]
    rows = weights.reshape(groups, columns, -1)[:, :: -(-columns // _MOST_COLUMNS)].astype(np.int16)
    depth = rows.shape[2]
    bands = np.array_split(np.arange(depth), -(-depth // matrix.rows))
    places = [(group, band) for group in range(groups) for band in bands]
    blocks = []
    for group, band in places[:: -(-len(places) // _MOST_BLOCKS)]:
        vectors, probes, mean = (
            x[:_VECTORS].reshape(-1, groups, depth)[:, group, band]
            for x in (seen.vectors, seen.probes, seen.mean[None])
        )
        part = replace(seen, vectors=vectors, probes=probes, mean=mean[0])
        largest = np.maximum(np.abs(rows[group]).max(axis=1), 1)
        blocks.append(Block(rows[group][:, band].T, largest, part))
    return blocks


class CellErrors(NamedTuple):
    lasting: float
    lasting_at_zero: float  # of the empty cells between the groups on a diagonal
    read: float
    drift: float  # the share of a conductance that is left
    power: float  # the mean square of the weights in the cells
    terms: float  # the share of the weights that have a digital part


def _in_cells(matrix: Matrix, weights: Array, high_bit: bool) -> tuple[Array, Array]:
    """Return the part of each weight that its cells hold, and each column's gain."""
    gains = column_gains(matrix, weights, len(weights) // HIGH_ONE_IN if high_bit else 0)
    return low_part(matrix, weights, gains, 1), gains


def cell_errors(matrix: Matrix, block: Block, high_bit: bool) -> CellErrors:
    """Measure the errors of a trial programming. A small block is programmed several times."""
    device, worths = _device(matrix), cells.slice_worths(matrix)
    low, gains = _in_cells(matrix, block.weights, high_bit)
    terms = float((low != block.weights).mean())
    low = np.tile(low, (-(-_LEAST_WEIGHTS // low.size), 1))
    largest, wanted = block.largest * gains.astype(np.float64), np.vstack([low * gains, 0 * low])
    levels = cells.to_cells(matrix, wanted)
    sensed = cells.sensed(matrix, device.conductances(levels, (0,)))
    got = sensed.reshape(*wanted.shape, -1) @ worths
    meant = wanted + (0.0 if matrix.paired else float(cells.offset(matrix)))
    drift = float(np.clip(np.vdot(got, meant) / max(np.vdot(meant, meant), 1), 1 / 16, 16))
    lasting, zeros = np.square((got / drift - meant) / largest).reshape(2, -1).mean(axis=1)
    reads = device.read_variance[levels[: len(low)]].reshape(*low.shape, matrix.slices, -1)
    read = (reads.sum(axis=3) @ worths**2 / (drift * largest) ** 2).mean()
    power = np.square(meant[: len(low)] / largest).mean()
    return CellErrors(lasting, zeros, read, drift, power, terms)


def _driven(matrix: Matrix, block: Block, signs: int, high_bit: bool) -> Inputs:
    """Return the inputs that go into the rows, which are the low parts if they are split."""
    split = split_inputs(matrix, block.seen, [block.rect(signs)], True) if high_bit else None
    return split or block.seen


def power_left(matrix: Matrix, block: Block, signs: int) -> float:
    """Return the share of the inputs' power that still goes into the rows with `high-bit`."""
    both = _driven(matrix, block, signs, True), block.seen
    after, before = (driven_power(matrix, inputs, signs) for inputs in both)
    return after / before if before else 1.0


class ConverterErrors(NamedTuple):
    """The variances are for each row of the block, so that they add up over a layer's depth."""

    rounding: float  # of the ADCs
    noise: float  # likewise
    dac: float  # of its rounding, for a weight as large as the largest
    kept: float  # the share of the cells' errors that is left where an ADC resolves levels
    bends: float  # of both converters' nonlinearity, which copies do not average out


def _bent(values: Array, nonlinearity: float, largest: Array | float) -> Array:
    return np.asarray(values / (1 + nonlinearity * np.abs(values) / largest))


def _wanted_and_bent(
    matrix: Matrix, rect: Rect, drives: Array, sensed: Array, steps: Array, signed: bool
) -> Array:
    """Return each converter's sum for each vector, without nonlinearity and then with it."""
    top = max(map(abs, converters.dac_range(matrix, signed, rect.signs)))
    bent = _bent(drives, matrix.dac.nonlinearity, min(top, (1 << matrix.input_bits) - 1))
    reach = steps.ravel() * max(map(abs, converters.adc_range(matrix, signed)))
    readings = (
        _bent(bent[..., inputs] @ part, matrix.adc.nonlinearity, reach)
        for inputs, part in row_groups(matrix, rect, sensed)
    )
    # Bent currents are no whole levels, so even a step of one level rounds them.
    read = sum(np.where(steps.ravel() == 1, np.rint(x), x) for x in readings)
    worths = 2.0 ** (matrix.input_bits * np.arange(len(drives)))
    return np.stack([np.tensordot(worths, x, 1) for x in (drives @ sensed * rect.down, read)])


def _after_trim(sums: Array, probed: Array) -> Array:
    """Return wanted and bent sums, with the gain and the offset that those of the probes give."""
    means = probed.mean(axis=1, keepdims=True)
    wanted, read = probed - means
    gains = np.square(wanted).sum(axis=0) / np.maximum((wanted * read).sum(axis=0), 1e-9)
    wanted, read = sums - means
    return np.stack([wanted, read * gains.clip(1, 16)])


def converter_errors(
    matrix: Matrix, block: Block, signs: int, down: int, high_bit: bool, trim: bool = True
) -> ConverterErrors:
    """Fit the converters to a block, as code generation will, and return what they add."""
    low, gains = _in_cells(matrix, block.weights, high_bit)
    rect = block.rect(signs, down)
    seen = _driven(matrix, block, signs, high_bit)
    drive = fit_dac(matrix, seen, signs, True)
    drives, probe_drives = (
        converters.input_steps(matrix, drive.codes(matrix, x))
        for x in (seen.vectors, drive.within_range(matrix, seen.probes))
    )
    held = cells.to_cells(matrix, with_signs(low * gains, rect))
    sensed = np.asarray(cells.sensed(matrix, held), np.float32)
    steps = fit_steps(matrix, rect, drives, probe_drives, sensed, drive.signed)
    steps = steps.reshape(-1, matrix.slices).astype(np.float64)
    groups = int(matrix.cost.row_groups(rect.height))
    by_step = 4.0 ** (matrix.input_bits * np.arange(len(drives)))
    levels = cells.slice_worths(matrix) / (drive.gain * down * gains * block.largest)[:, None]
    worths = np.square(levels) * by_step.sum() * groups / len(low)
    # Currents are whole levels, so a step of one level rounds nothing but their errors.
    rounding = (worths * np.square(steps) * (steps > 1)).sum(axis=1).mean() / 12
    resolved = (worths * (steps == 1)).sum() / worths.sum()
    powers = np.square(drives).sum(axis=2).mean(axis=1) * down / groups
    variances = powers * _level_variance(matrix) * (2 if matrix.paired else 1)
    kept = np.average([*map(_kept_by_rounding, variances)], weights=by_step * powers + 1e-9)
    full_scale = ((1 << matrix.cell_bits) - 1) * _strongest(matrix)
    noise = worths.sum(axis=1).mean() * (matrix.adc.noise * full_scale) ** 2
    dac = 1 / (12 * drive.gain**2) if drive.gain < 1 else 0.0
    bends = 0.0
    if matrix.dac.nonlinearity or matrix.adc.nonlinearity:
        sums, probed = (
            _wanted_and_bent(matrix, rect, x, sensed, steps, drive.signed)
            for x in (drives, probe_drives)
        )
        wanted, read = _after_trim(sums, probed) if trim else sums
        left = np.square(read - wanted).mean(axis=0).reshape(steps.shape)
        bends = (np.square(levels) * left).sum(axis=1).mean() / len(low)
    return ConverterErrors(rounding, noise, dac, 1 - resolved + resolved * kept, bends)
