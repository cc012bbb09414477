"""The mean level of the cells that a stage reads, on which the energy of a pass depends."""

from math import prod

import numpy as np

from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Node
from bitline.compiler.plan.plan import Stage
from bitline.hardware.chip.cells import to_cells
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.cost.activity import STATED_DRIVE, Activity

_SAMPLES = 1009  # a prime, so that they do not keep step with a kernel's axes


def activity_of(node: Node, stage: Stage, matrix: Matrix) -> Activity:
    """Return the activity at the stated drive. The cells between small groups hold zeros."""
    weights, top = node.inputs[1].data, (1 << matrix.cell_bits) - 1
    sample = weights.flat[np.arange(_SAMPLES) * weights.size // _SAMPLES]
    filled, empty = (to_cells(matrix, x[None]).mean() / top for x in (sample, 0 * sample[:1]))
    held = prod(box_shape(stage.box)[-weights.ndim :])
    share = held / sum(rect.rows * rect.columns for rect in stage.rects)
    return Activity(STATED_DRIVE, STATED_DRIVE * float(empty + share * (filled - empty)))
