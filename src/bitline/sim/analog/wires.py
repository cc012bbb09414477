"""Wire resistance, as the conductances that an array then seems to have.

Cells are linear and idle rows are held at 0 V, so the wires make one fixed linear map. Rows are
driven beside column 0 and columns are sensed beside row 0, each through one more length of wire.
Conductances here are in units of that of one length.
"""

import numpy as np
from scipy.linalg import solve_banded

from bitline._base.types import Array
from bitline.sim.native import entry, kernel, pointer

TOLERANCE = 1e-4  # of `iterated`, relative to the largest result
# The exact method is slow, so it serves only a few small arrays. Both limits are tuned guesses.
_EXACT_CELLS = 128 * 128
_EXACT_ARRAYS = 256  # in a program
_MAX_ROUNDS = 200
_LANES = 32  # rows that are driven side by side


def exact(g: Array) -> Array:
    """Return the effective conductances, by eliminating rows from the farthest to the nearest.

    All that lies beyond a row acts on it as one source and one admittance.
    """
    rows, columns = g.shape
    if columns > rows:  # by reciprocity; the work is cubic in the columns
        return exact(g.T).T
    one, wire = np.eye(columns), np.full((3, columns), [[-1.0], [2.0], [-1.0]])
    wire[1, -1] = 1
    beyond = np.zeros((columns, columns + rows))
    for row in reversed(range(rows)):
        cells = g[row].astype(np.float64)
        # Of the row's nodes, for a unit voltage on each column; and by symmetry, for its driver.
        volts = solve_banded((1, 1), wire + np.outer([0, 1, 0], cells), np.diag(cells))
        beyond[:, :columns] += cells[:, None] * (one - volts)
        beyond[:, columns + row] = volts[0]
        beyond = np.linalg.solve(one + beyond[:, :columns], beyond)
    return np.asarray(beyond[:, columns:].T)


@kernel
def _relax(
    g: int, pivots: int, crossing_volts: int, volts: int, lines: tuple[int, int, int, int]
) -> None:
    """Solve each wire of one direction, given the voltages of the others and of its own end."""
    count, length, pitch, stride = lines
    cells, inverse = pointer(g, np.float32), pointer(pivots, np.float32)
    for line in range(count):
        for i in range(length):
            at = line * pitch + i * stride
            here = pointer(volts + 4 * _LANES * at, np.float32)
            across = pointer(crossing_volts + 4 * _LANES * at, np.float32)
            before = pointer(volts + 4 * _LANES * (at - stride), np.float32)
            cell, pivot = cells[at], inverse[at]
            for lane in range(_LANES):
                here[lane] = (cell * across[lane] + before[lane]) * pivot
        for i in range(length - 2, -1, -1):
            at = line * pitch + i * stride
            here, pivot = pointer(volts + 4 * _LANES * at, np.float32), inverse[at]
            after = pointer(volts + 4 * _LANES * (at + stride), np.float32)
            for lane in range(_LANES):
                here[lane] += pivot * after[lane]


@entry
def _round(g: Array, row_pivots: Array, column_pivots: Array, u: Array, v: Array) -> None:
    """Solve all row wires and then all column wires, once.

    `u` and `v` are their voltages. Each array has an extra first row and column, for the wires'
    ends.
    """
    rows, columns = g.shape[0] - 1, g.shape[1] - 1
    pitch, corner = columns + 1, 4 * (columns + 2)
    cells = np.int64(g.ctypes.data) + corner
    along, down = np.int64(row_pivots.ctypes.data), np.int64(column_pivots.ctypes.data)
    on_rows = np.int64(u.ctypes.data) + corner * _LANES
    on_columns = np.int64(v.ctypes.data) + corner * _LANES
    _relax(cells, along + corner, on_columns, on_rows, (rows, columns, pitch, 1))
    _relax(cells, down + corner, on_rows, on_columns, (columns, rows, 1, pitch))


def _pivots(g: Array) -> Array:
    """Return the inverse pivots of each column's tridiagonal system."""
    result = np.zeros(g.shape)
    for i in range(len(g)):
        wire_beyond = 1 if i < len(g) - 1 else 0
        eliminated = result[i - 1] if i > 0 else 0
        result[i] = 1 / (g[i].astype(np.float64) + 1 + wire_beyond - eliminated)
    return result


def iterated(g: Array) -> Array | None:
    """Return the effective conductances, by solving rows and columns in turn.

    The result is None if the wires are so poor that this would take long.
    """
    cells, along, down = (
        np.pad(x, (1, 0)).astype(np.float32, order="C") for x in (g, _pivots(g.T).T, _pivots(g))
    )
    result = np.empty(g.shape, np.float32)
    u, v = np.empty((2, *cells.shape, _LANES), np.float32)
    for first in range(0, len(g), _LANES):
        driven = np.arange(first, min(first + _LANES, len(g)))
        u[:, 0] = v[:] = 0
        last, change = np.zeros(()), np.inf
        u[1 + driven, 0, driven - first] = 1
        for _ in range(_MAX_ROUNDS):
            _round(cells, along, down, u, v)
            currents = v[1, 1:, : len(driven)].T.copy()
            change, earlier, last = np.abs(currents - last).max(), change, currents
            # Changes shrink by a steady ratio, so those to come add up to a geometric series.
            if earlier < np.inf and 4 * change**2 <= TOLERANCE * last.max() * (earlier - change):
                break
        else:
            return None
        result[driven] = last
    return result


def through_wires(conductances: Array, unit: float, arrays: int) -> Array:
    """Return the conductances that an array seems to have through its wires.

    `unit` is a conductance of 1 times the wire's resistance. `arrays` is how many the program has,
    since the exact method is too slow for many.
    """
    g = conductances.astype(np.float64) * unit
    few = g.size <= _EXACT_CELLS and arrays <= _EXACT_ARRAYS
    seen = None if few else iterated(g)
    return np.asarray((exact(g) if seen is None else seen) / unit, np.float32)
