"""The whole array through the fast nodal solver, against conjugate gradients on a few vectors."""

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.sparse.linalg import LinearOperator, cg

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.design import Macro
from bitline.sim.analog import wires

_SIDE = 1024  # the most rows and columns that are solved


def _lines(g: Array) -> Array:
    """Return the banded nodal matrix of the wires along the last axis, fed at their start."""
    beside = np.full(g.shape, -1.0)
    diagonal = g + 2
    beside[:, 0] = 0
    diagonal[:, -1] -= 1
    return np.stack([beside.ravel(), diagonal.ravel()])


def _currents(g: Array, vectors: Array) -> Array:
    """Return the columns' currents for each vector, by conjugate gradients.

    The rows' nodes are eliminated, which leaves a symmetric system in those of the columns.
    """
    rows, columns = g.shape
    down = _lines(g.T)
    row_factor, column_factor = cholesky_banded(_lines(g)), cholesky_banded(down)

    def through_rows(fed: Array) -> Array:
        volts = cho_solve_banded((row_factor, False), fed.ravel(), check_finite=False)
        return np.asarray((g * volts.reshape(g.shape)).T.ravel())

    def apply(v: Array) -> Array:
        result = down[1] * v - through_rows(g * v.reshape(columns, rows).T)
        result[1:] += down[0, 1:] * v[:-1]
        result[:-1] += down[0, 1:] * v[1:]
        return np.asarray(result)

    def precondition(v: Array) -> Array:
        return np.asarray(cho_solve_banded((column_factor, False), v, check_finite=False))

    system, rough = (LinearOperator((g.size,) * 2, f, dtype=float) for f in (apply, precondition))
    fed = np.zeros(g.shape)
    currents = []
    for vector in vectors:
        fed[:, 0] = vector
        volts, _ = cg(system, through_rows(fed), rtol=1e-8, maxiter=1000, M=rough)
        currents.append(volts[::rows])
    return np.array(currents)


def whole_array(macro: Macro, levels: Array, on: Array) -> MacroCheck:
    """Compare the simulator's solver for wires with a slow one that shares no code with it."""
    report("Solving the whole array's wires")
    matrix = macro.matrix
    levels = levels[:_SIDE, :_SIDE]
    on = on[:, :_SIDE].astype(float)
    unit = matrix.device.g_max_us * 1e-6 / (2**matrix.cell_bits - 1) * macro.wire_ohms
    seen = wires.through_wires(levels, unit, 1).astype(float)
    got, wanted = on @ seen, _currents(levels * unit, on) / unit
    # The solver promises each conductance to within its tolerance of the largest.
    errors = np.abs(got - wanted) / np.maximum(on.sum(axis=1, keepdims=True) * seen.max(), 1)
    faults = [
        f"column {j}, vector {v}: the fast solver gives {got[v, j]:.6g}, not {wanted[v, j]:.6g}"
        for v, j in np.argwhere(~(errors <= wires.TOLERANCE))[:4]
    ]
    ideal = (on @ levels).sum()
    loss = float(1 - got.sum() / ideal) if ideal else 0.0
    summary = (
        f"{levels.shape[0]} x {levels.shape[1]} cells, {len(on)} vectors: the wires take "
        f"{loss:.2%} of the current"
    )
    return checked("fast solver", summary, faults, error=float(errors.max()), wire_loss=loss)
