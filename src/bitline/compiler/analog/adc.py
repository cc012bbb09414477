"""Choosing each ADC's step from the currents that it will meet.

Drives are [input steps, vectors, rows], and `sensed` is what the ADCs see of the cells, as
[rows, converters]. One step serves every group of rows that a converter reads in turn.
"""

from collections.abc import Iterator
from math import log, sqrt

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.converters import adc_range, allowed_steps
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

SPREADS_A_BIT = 0.7  # the range that best trades rounding for clipping grows so with the bits
FEW_VECTORS = 64
_NARROWINGS = 0.8 ** np.arange(7)  # of the range that suits the loudest group, to try on them all
_TRIAL_VECTORS = 256


def _reaches(matrix: Matrix, drives: Array, sensed: Array) -> Array:
    """Return how far each converter's range should go for these rows."""
    count, bits = drives.shape[1], matrix.adc.bits
    currents = (drives.reshape(-1, len(sensed)) @ sensed).reshape(len(drives), count, -1)
    mean = currents.mean(axis=1)
    currents -= mean[:, None]
    variance = np.einsum("svc,svc->sc", currents, currents) / count
    peak = np.maximum(currents.max(axis=1), -currents.min(axis=1))
    # A heavy tail shows in the peak. Few vectors say little of one column, and more of all.
    spread = np.maximum(np.sqrt(variance), peak / sqrt(2 * log(count + 1)))
    doubt = (variance + mean**2 / count).mean(axis=1, keepdims=True) * min(
        FEW_VECTORS / count / 2, 1
    )
    reach = (np.abs(mean) + SPREADS_A_BIT * bits * np.maximum(spread, np.sqrt(doubt))).max(axis=0)
    strongest = (1 << min(matrix.input_bits, matrix.dac.bits)) - 1
    return np.asarray(np.minimum(reach, np.abs(sensed).sum(axis=0) * strongest))


def _safe_reaches(matrix: Matrix, drives: Array, probe_drives: Array, sensed: Array) -> Array:
    """Return ranges that also hold every probe, since one that clips misleads the trim."""
    currents = probe_drives.reshape(-1, len(sensed)) @ sensed
    probe_peaks = np.abs(currents, out=currents).max(axis=0, initial=0)
    return np.asarray(np.maximum(_reaches(matrix, drives, sensed), probe_peaks))


def row_groups(matrix: Matrix, rect: Rect, sensed: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the inputs of each group of rows, and what the ADCs see of their cells.

    Copies down a column take the same inputs, so a group may hold an input several times.
    """
    for first in range(0, rect.height, matrix.rows_summed):
        rows = np.arange(first, min(first + matrix.rows_summed, rect.height))
        inputs, copies = np.unique(rows % len(sensed), return_counts=True)
        yield inputs, sensed[inputs] * copies.astype(np.float32)[:, None]


def _steps_for_groups(
    matrix: Matrix, rect: Rect, drives: Array, probe_drives: Array, sensed: Array, signed: bool
) -> Array:
    """Return the steps with the least error, of a few that are tried on every group's currents.

    A rule of thumb would not do. A group's currents are small whole numbers, of which a step of 1
    rounds none and a step of 2 half, so it pays to clip a few.
    """
    low, high = adc_range(matrix, signed)
    top, groups = max(high, -low), list(row_groups(matrix, rect, sensed))
    reaches = [
        _safe_reaches(matrix, drives[..., inputs], probe_drives[..., inputs], part)
        for inputs, part in groups
    ]
    reach = np.max(reaches, axis=0)
    trials = allowed_steps(matrix, np.outer(_NARROWINGS, reach / top))
    if trials.max() == 1:
        return np.asarray(trials[0])
    drives = np.hstack([drives[:, :_TRIAL_VECTORS], probe_drives])
    worths = 4.0 ** (matrix.input_bits * np.arange(len(drives)))  # of each input step's variance
    # One more vector is taken to go as far as `reach`, so that few vectors narrow a range little.
    errors = np.square(np.maximum(reach - trials * top, 0)) * worths.sum()
    for inputs, part in groups:
        currents = drives[..., inputs] @ part
        for error, step in zip(errors, trials.astype(np.float32)):
            lost = np.rint(currents / step).clip(low, high) * step - currents
            error += np.einsum("s,sc->c", worths, np.einsum("svc,svc->sc", lost, lost))
    return np.asarray(np.take_along_axis(trials, errors.argmin(axis=0)[None], axis=0)[0])


def fit_steps(
    matrix: Matrix, rect: Rect, drives: Array, probe_drives: Array, sensed: Array, signed: bool
) -> Array:
    """Return each converter's step, for rectangles of the form of `rect` side by side."""
    if matrix.rows_summed < matrix.rows:
        return _steps_for_groups(matrix, rect, drives, probe_drives, sensed, signed)
    reach = rect.down * _safe_reaches(matrix, drives, probe_drives, sensed)
    return allowed_steps(matrix, reach / max(adc_range(matrix, signed)[1], 1))
