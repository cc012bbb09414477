"""The trim at load: a gain and an offset for each column, which also make up for drift.

It knows only what a real chip's loader would: the weights that were meant, the probes in the
program, and what the noisy ADC reads for them.
"""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.converters import dac_codes, dac_range, low_inputs
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.settings import Settings
from bitline.sim.analog import reading
from bitline.sim.analog.bands import Band, matmul_record, scratch_bytes

_LOAD_EVENT = -1
_GAIN_SPREAD = 0.03  # by which the gains of neighbouring columns are expected to differ
_MAX_GAIN = 16.0  # a guess at the most that a trim could make up for
_NO_CURRENT = 1e-6  # what rounding leaves of none, from which no gain can be told


def _measured(band: Band, probes: Array) -> Array:
    """Return what the band's noisy converters read for the probes."""
    rect = band.rect
    record = matmul_record([band], np.zeros((0, 3)), probes.shape[1], rect.output + rect.columns)
    scratch = np.empty(scratch_bytes([band]), np.uint8)
    totals = np.empty((len(probes), rect.output + rect.columns))
    addresses = (x.ctypes.data for x in (record[0], scratch, probes, totals))
    reading.read.ctypes(*addresses, 0, 1, len(probes), _LOAD_EVENT)
    return totals[:, rect.output :]


def _slopes(wanted: Array, read: Array) -> Array:
    """Return each column's slope of `read` against `wanted`.

    Where the probes say little of a column, it takes the slope of all columns together.
    """
    x, y = wanted - wanted.mean(axis=0), read - read.mean(axis=0)
    xx, xy = (x * x).sum(axis=0), (x * y).sum(axis=0)
    if not np.ptp(wanted, axis=0).any():  # the probes are all alike, as after a single sample
        xx, xy = (wanted * wanted).sum(axis=0), (wanted * read).sum(axis=0)
    power = np.maximum((wanted * wanted).sum(axis=0), 1e-9)
    common = (xy / power).sum() / (xx / power).sum() if xx.any() else 1.0
    common = float(np.clip(common, 1 / _MAX_GAIN, _MAX_GAIN))
    doubt = np.square(y - common * x).mean(axis=0) / (_GAIN_SPREAD * common) ** 2 + 1e-9
    return np.asarray(((xy + doubt * common) / (xx + doubt)).clip(common / 2, common * 2))


def trim(band: Band, matrix: Matrix, settings: Settings, probes: Array, weights: Array) -> None:
    """Correct a band's gains and offsets in place, from what it reads for the probes.

    `probes` are float32 inputs of the whole MATMUL, and `weights` are those of this band.
    """
    rect = band.rect
    x = probes[:, rect.input : rect.input + rect.rows]
    limits = dac_range(matrix, settings.signed, rect.signs)
    low = low_inputs(x, settings.zero, settings.high_count(rect))
    codes = dac_codes(low, settings.zero, settings.input_gain, limits, rect.signs)
    digital = np.outer(codes.sum(axis=1, dtype=np.float64), band.of_sum) + band.offsets
    if settings.high_inputs:
        digital += (x - low).astype(np.float64) @ weights
    wanted, read = x.astype(np.float64) @ weights - digital, _measured(band, probes) - digital
    wanted[np.abs(wanted) < _NO_CURRENT] = 0
    gains = 1 / _slopes(wanted, read)
    band.worths[:] *= gains
    band.offsets[:] += (wanted - gains * read).mean(axis=0)
