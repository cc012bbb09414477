"""The fewest cycles in which any schedule could run a graph on a chip."""

from bisect import bisect_left
from collections import Counter
from math import ceil

import numpy as np

from bitline.compiler.graph.contract import Product
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan import work
from bitline.compiler.plan.plan import Plan
from bitline.hardware.chip import costs
from bitline.hardware.chip.schema import Chip, Matrix


def macs_per_cycle(matrix: Matrix) -> float:
    if not matrix.holds_weights:
        return matrix.rows * matrix.cols
    columns = np.arange(1, matrix.weights_per_row + 1)
    return float((matrix.arrays * matrix.rows * columns / costs.pass_cycles(matrix, columns)).max())


def _host_bytes(graph: Graph) -> int:
    read = {work.holder(x) for node in work.layers(graph) for x in node.inputs}
    written = [x for x in read if work.from_host(x) and not work.from_kernel(x)]
    crossing = written + work.sent_to_host(graph)
    return sum(x.size * x.itemsize for x in crossing)


def transfer_cycles(graph: Graph, chip: Chip) -> float:
    """Of the host's link, for the inputs and outputs."""
    return _host_bytes(graph) / chip.host_link.bytes_per_cycle


def bound_cycles(graph: Graph, chip: Chip) -> int:
    """The most that the matrix units, the vector units, `global` or the host link must work."""
    layers, matrix = work.layers(graph), chip.matrix
    on_matrix = [node for node in layers if work.unit_of(node, chip) == "matrix"]
    matrix_macs = sum(node.macs for node in on_matrix)
    # With work arrays, either unit can do a product of two activations.
    others = [x for x in layers if not (matrix.work_arrays and isinstance(x.op, Product))]
    vector_macs = sum(node.macs for node in others if work.unit_of(node, chip) != "matrix")
    weight_bytes = sum(x.size for x in {node.inputs[1] for node in on_matrix} if x.is_constant)
    held = chip.cores * matrix.arrays * matrix.rows * matrix.weights_per_row * matrix.holds_weights
    global_bytes = max(weight_bytes - held, 0)
    global_bytes += 0 if chip.memory.global_.read_only else _host_bytes(graph)
    demands = (
        matrix_macs / (chip.cores * macs_per_cycle(matrix)),
        vector_macs * chip.vector.cycles / (chip.cores * chip.vector.lanes),
        global_bytes / chip.memory.global_.bytes_per_cycle,
        transfer_cycles(graph, chip),
    )
    return ceil(max(demands))


def bound_interval_cycles(graph: Graph, plan: Plan, chip: Chip) -> int:
    """Between inferences, for any mapping that gives each array one layer's weights, if this does.

    A layer then needs arrays enough to hold its weights, and enough to do its work in an interval.
    """
    least, matrix = bound_cycles(graph, chip), chip.matrix
    stages = [stage for group in plan.groups for stage in group if stage.rects]
    held = {(s.core, r.array, graph.by_name[s.layer].inputs[1]) for s in stages for r in s.rects}
    if not held or stages[0].rewrites or len({place[:2] for place in held}) < len(held):
        return least
    macs: Counter[Node] = Counter()
    for node in work.on_matrix(graph, chip):
        macs[node.inputs[1]] += node.macs
    to_hold = np.array([x.size for x in macs]) / (matrix.rows * matrix.weights_per_row)
    array_cycles = np.array([*macs.values()]) * matrix.arrays / macs_per_cycle(matrix)

    def is_enough(interval: int) -> bool:
        return bool(
            np.maximum(to_hold, array_cycles / interval).sum() <= chip.cores * matrix.arrays
        )

    return bisect_left(range(1 << 62), True, lo=max(least, 1), key=is_enough)
