"""The conductances under a MATMUL's rectangles, laid out for `reading`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.converters import (
    adc_range,
    allowed_steps,
    dac_range,
    sensed_floor,
    sensed_zero,
)
from bitline.hardware.chip.cells import slice_worths
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.compensation import Compensation
from bitline.hardware.isa.instructions import Matmul
from bitline.hardware.isa.operands import Rect
from bitline.hardware.isa.settings import Settings, words
from bitline.sim.analog import reading
from bitline.sim.analog.product import packed_in_groups

_MAX_CONVERTERS = 512  # of a band of several rectangles, so that its currents stay in cache
_FINE_STEP = 2.0**-10  # an ADC step so fine that it stands for no converter at all


@dataclass(frozen=True)
class Held:
    """What one programmed array holds."""

    weights: Array  # that its image stands for
    conductances: Array  # in levels; a pair's may leave out the least conductance, which cancels
    read_variances: Array | float
    adc_offsets: Array  # for each column or pair, as fractions of the largest reading
    compensation: Compensation | None = None

    def shares(self, matrix: Matrix, rect: Rect) -> Array:
        """Return what the wires are expected to leave of each of a rectangle's columns."""
        return self.compensation.shares(matrix, rect) if self.compensation else np.ones(rect.width)


@dataclass(frozen=True)
class Band:
    """Rectangles that take the same inputs, prepared for `reading`.

    A trim may change `worths` and `offsets`.
    """

    words: Array
    rect: Rect  # the first, with the columns of all
    worths: Array  # [planes, columns]
    of_sum: Array  # what each output takes of the sum of the DAC's codes
    offsets: Array
    kept: tuple[Array | None, ...]


def plain_settings(matrix: Matrix, step: Matmul) -> Settings:
    """Return settings for a MATMUL that has none: no gains, and ADCs that span the worst case."""
    largest = (1 << matrix.cell_bits) - 1 + sensed_floor(matrix)
    top = largest * ((1 << min(matrix.input_bits, matrix.dac.bits)) - 1)
    summed = [min(rect.height, matrix.rows_summed) for rect in step.rects]
    worst = top * np.repeat(summed, [rect.columns for rect in step.rects])
    steps = allowed_steps(matrix, worst / max(adc_range(matrix, False)[1], 1)).repeat(matrix.slices)
    zero = -128 if step.x.dtype == "int8" else 0
    gain = ((1 << matrix.dac.bits) - 1) / 255
    return Settings(zero, gain, False, words(np.ones_like(worst)), words(steps), b"", b"")


def banded(matrix: Matrix, rects: Sequence[Rect]) -> Iterator[list[int]]:
    """Group rectangles into bands, and yield the numbers of each band's rectangles."""

    def form(rect: Rect) -> tuple[int, ...]:
        return rect.input, rect.rows, rect.down, rect.across, rect.signs

    band: list[int] = []
    for number in sorted(range(len(rects)), key=lambda n: (form(rects[n]), rects[n].output)):
        rect = rects[number]
        last = rects[band[-1]] if band else rect
        converters = matrix.slices * sum(rects[n].width for n in (*band, number))
        follows = form(last) == form(rect) and last.output + last.columns == rect.output
        if band and not (follows and converters <= _MAX_CONVERTERS):
            yield band
            band = []
        band.append(number)
    yield band


def _merged_copies(matrix: Matrix, rect: Rect) -> int:
    """Return how many copies down a column can be added up beforehand, into one row.

    That is all of them if one conversion sums the whole rectangle. If not, each row stays apart.
    """
    return rect.down if rect.height <= matrix.rows_summed else 1


def _table(matrix: Matrix, per_rect: Sequence[Array], unit: Array) -> Array:
    """Join what `_at_converters` gives for each rectangle, and pack it in each converter's unit."""
    height = len(per_rect[0])
    table = np.concatenate(per_rect, axis=3).reshape(height, -1) / unit
    return packed_in_groups(table, min(height, matrix.rows_summed))


def _at_converters(matrix: Matrix, cells: Array, rect: Rect, pair: Callable[..., Array]) -> Array:
    """Return a rectangle's cells as its ADCs see them: [rows, copies across, slices, columns].

    Copies down a column add up in its current. `pair` combines the two cells of a pair.
    """
    left, width = rect.column * matrix.cells_per_weight, rect.width * matrix.cells_per_weight
    part = cells[rect.row :, left:][: rect.height, :width]
    part = pair(part[:, ::2], part[:, 1::2]) if matrix.paired else part
    merged = _merged_copies(matrix, rect)
    part = part.reshape(merged, -1, rect.across, rect.columns, matrix.slices)
    return np.asarray(part.sum(axis=0) if merged > 1 else part[0]).swapaxes(2, 3)


def _noise(
    matrix: Matrix, parts: Sequence[tuple[Rect, Held]], steps: Array, converts: bool
) -> tuple[Array | None, Array | None]:
    """Return the two tables of a band that `reading` calls VARIANCES and NOISES."""
    rect, uniform = parts[0][0], parts[0][1].read_variances
    full_scale = ((1 << matrix.cell_bits) - 1) * (
        (1 << min(matrix.input_bits, matrix.dac.bits)) - 1
    )
    floor = (matrix.adc.noise * full_scale) ** 2 if converts else 0.0
    variances = None
    if not isinstance(uniform, float):
        per_rect = [
            _at_converters(matrix, np.asarray(h.read_variances), r, np.add) for r, h in parts
        ]
        variances = _table(matrix, per_rect, steps**2)
        uniform = 0.0
    cells_per_input = 2 if matrix.paired else 1
    noises = np.outer(
        [uniform * _merged_copies(matrix, rect) * cells_per_input, floor], steps**-2.0
    )
    noises = np.vstack([noises, np.sqrt(noises[0])])
    return variances, noises.astype(np.float32) if noises.any() or variances is not None else None


def _distortion(
    matrix: Matrix, parts: Sequence[tuple[Rect, Held]], dac: tuple[int, int], adc: tuple[int, int]
) -> tuple[float, float, Array | None]:
    """Return the bends of a band's DAC and ADCs, and the table that `reading` calls OFFSETS."""
    largest_input = min(max(-dac[0], dac[1]), (1 << matrix.input_bits) - 1)
    largest_reading = max(-adc[0], adc[1])
    offsets = None
    if matrix.adc.offset:
        per_rect = [
            held.adc_offsets[r.column * matrix.slices :][: r.width * matrix.slices].reshape(
                r.across, r.columns, -1
            )
            for r, held in parts
        ]
        planes = np.concatenate(per_rect, axis=1).swapaxes(1, 2)
        offsets = (planes.ravel() * largest_reading).astype(np.float32)
    bends = matrix.dac.nonlinearity / largest_input, matrix.adc.nonlinearity / largest_reading
    return *bends, offsets


def make_band(
    matrix: Matrix,
    parts: Sequence[tuple[Rect, Held]],
    settings: Settings,
    columns: Array,
    weights: Array,
    key: tuple[int, ...],
    converts: bool,
) -> Band:
    """Build a band from its rectangles and the arrays that they lie in.

    `columns` are the band's places in the settings, and `weights` those that were meant.
    """
    first = parts[0][0]
    shape = first.across, matrix.slices, len(columns)
    fitted = settings.adc_steps(matrix)[columns].T if converts else _FINE_STEP
    steps = np.broadcast_to(fitted, shape).astype(np.float32).ravel()
    per_rect = [
        _at_converters(matrix, held.conductances, rect, np.subtract) for rect, held in parts
    ]
    currents = _table(matrix, per_rect, steps)
    height = len(per_rect[0])
    variances, noises = _noise(matrix, parts, steps, converts)

    scale = 1 / (settings.input_gain * settings.column_gains[columns])
    worths = (
        steps.reshape(shape) * slice_worths(matrix)[:, None] * scale / (first.down * first.across)
    )
    shares = [held.shares(matrix, r).reshape(r.across, 1, -1) for r, held in parts]
    worths /= np.concatenate(shares, axis=2)
    of_sum = -sensed_zero(matrix) * scale
    offsets = settings.zero * weights.sum(axis=0, dtype=np.float64)
    sums = np.vstack([worths.reshape(-1, len(columns)), of_sum, offsets])
    signed = settings.signed and first.signs == 1
    dac, adc = dac_range(matrix, settings.signed, first.signs), adc_range(matrix, signed)
    *bends, adc_offsets = _distortion(matrix, parts, dac, adc) if converts else (0.0, 0.0, None)
    readings = adc if converts else (-np.inf, np.inf)
    reals = np.array([settings.zero, settings.input_gain, *dac, *readings, *bends], np.float32)
    high = settings.high_count(first)
    digital = np.ascontiguousarray(weights, np.float32) if high else None
    kept = currents, variances, noises, sums, reals, digital, adc_offsets
    record = np.zeros(reading.BAND_WORDS, np.int64)
    record[: reading.INPUT] = [0 if x is None else x.ctypes.data for x in kept]
    digest = blake2b(repr((*key, first.array, first.row, first.column)).encode(), digest_size=7)
    record[reading.INPUT :] = (
        *(first.input, first.rows, first.signs, first.output, len(columns), len(sums) - 2),
        *(matrix.input_steps, matrix.input_bits, high, int.from_bytes(digest.digest())),
        *(height, min(height, matrix.rows_summed)),
    )
    rect = Rect(**vars(first) | {"columns": len(columns)})
    return Band(record, rect, sums[:-2], sums[-2], sums[-1], kept)


def matmul_record(bands: Sequence[Band], terms: Array, inputs: int, outputs: int) -> list[Array]:
    """Return a MATMUL's record for `reading.read`, and then the arrays that it points to."""
    table = np.stack([band.words for band in bands])
    kept = [table, np.ascontiguousarray(terms, np.int32), reading.normals()]
    sizes = len(bands), len(terms), inputs, outputs
    return [np.array([*(x.ctypes.data for x in kept), *sizes], np.int64), *kept]


def scratch_bytes(bands: Sequence[Band]) -> int:
    sizes = (
        reading.scratch_bytes(
            band.rect.rows * band.rect.signs, int(band.words[reading.GROUP_ROWS]), band.worths.size
        )
        for band in bands
    )
    return max(sizes, default=0)
