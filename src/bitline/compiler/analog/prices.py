"""What a layer costs the goal, on arrays with some option or on the vector units.

These are rough, since no layer has its cores yet. They only have to rank one layer's remedies
against another's.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from bitline._base.types import Array
from bitline.compiler.analog.options import Option
from bitline.compiler.graph.nodes import Node
from bitline.compiler.plan import work
from bitline.compiler.plan.options import Goal
from bitline.hardware.chip.schema import Chip

# A row of costs holds cycles, picojoules, cells, and last the room that is taken, in arrays.
ROOM = 3
_DIGITAL_CELLS = 8  # weights in cells that are as dear as one in a core's memory
_PASS_ARRAYS = 0.02  # where layers share arrays, one more pass is as dear as this much of one
_LEAST_FILL = 0.1  # of an array, since a small rectangle can compute only so many points a pass
_ENERGY_WEIGHT = 0.25  # beside the time, so that no goal buys a little speed with much energy


def on_vector_units(node: Node, steps: int, chip: Chip) -> Array:
    """Return the costs of one digital pass. Half the cores are taken to share it."""
    macs, port = node.macs * steps, chip.memory.shared.cost
    cycles = max(chip.vector.cost.least_cycles(macs), int(port.cycles(2 * macs)))
    energy_pj = chip.vector.cost.energy(macs, "mad") + port.energy(2 * macs)
    cells = node.inputs[1].size * _DIGITAL_CELLS
    return np.array([cycles / max(chip.cores / 2, 1), energy_pj, cells, 0], np.float64)


def on_arrays(node: Node, steps: int, way: Option, chip: Chip) -> Array:
    """Return the time and the energy of one pass through arrays.

    What a rectangle leaves of its array may serve other points, and its columns most of all.
    """
    matrix, points = work.matrix_for(node, chip), prod(node.shape[:-1])
    heights, widths = np.repeat([*way.sizes], [*way.sizes.values()], axis=0).T
    cycles = matrix.cost.pass_cycles(widths, heights)
    fill = _LEAST_FILL + widths / matrix.weights_per_row * (1 + heights / matrix.rows) / 2
    busy = points * float((cycles * fill).sum()) / (chip.cores * matrix.arrays)
    energy_pj = points * float(np.sum(sum(matrix.cost.pass_energy(heights, widths))))
    return steps * np.array([np.max(cycles) + busy, energy_pj, 0, 0], np.float64)


def of_cells(node: Node, way: Option, chip: Chip, share_arrays: bool) -> Array:
    """Return the cells and the room that a set of weights takes, however many passes use it."""
    matrix = work.matrix_for(node, chip)
    passes, area = way.sizes.total(), way.area / (matrix.rows * matrix.weights_per_row)
    room = area + _PASS_ARRAYS * passes if share_arrays else passes + _PASS_ARRAYS * area
    return np.array([0, 0, way.area * matrix.slices / chip.matrix.slices, room], np.float64)


def goal_weights(goal: Goal, plain: Sequence[Array], chip: Chip) -> Array:
    """Return what each cost is worth to a goal, such that the `plain` layers cost about 1."""
    totals: Array = np.maximum(np.sum(plain, axis=0), 1)
    if goal == "memory":
        return np.divide([0, 0, 1, 0], totals)
    if goal == "energy":
        weights = np.array([chip.cost.static_energy(1, 1), 1, 0, 0], np.float64)
        return np.asarray(weights / (weights @ totals))
    return np.divide([1, _ENERGY_WEIGHT, 0, 0], totals)
