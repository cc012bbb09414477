"""The fewest cycles in which any schedule could run a graph on a chip."""

from math import ceil

import numpy as np

from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import work
from bitline.hardware.chip import costs
from bitline.hardware.chip.schema import Chip, Matrix


def _macs_per_cycle(matrix: Matrix) -> float:
    if not matrix.holds_weights:
        return matrix.rows * matrix.cols
    columns = np.arange(1, matrix.weights_per_row + 1)
    return float((matrix.arrays * matrix.rows * columns / costs.pass_cycles(matrix, columns)).max())


def bound_cycles(graph: Graph, chip: Chip) -> int:
    """The most that the matrix units, the vector units, `global` or the host link must work."""
    layers = work.layers(graph)
    on_matrix = [node for node in layers if work.unit_of(node, chip) == "matrix"]
    matrix_macs = sum(node.macs for node in on_matrix)
    vector_macs = sum(node.macs for node in layers) - matrix_macs
    read = {work.holder(x) for node in layers for x in node.inputs}
    crossing = [x for x in read if work.from_host(x)] + work.read_by_host(graph)
    host_bytes = sum(x.size * x.itemsize for x in crossing)
    streamed = set() if chip.matrix.holds_weights else {node.inputs[1] for node in on_matrix}
    global_bytes = sum(x.size * x.itemsize for x in streamed if x.is_constant)
    global_bytes += 0 if chip.memory.global_.read_only else host_bytes
    demands = (
        matrix_macs / (chip.cores * _macs_per_cycle(chip.matrix)),
        vector_macs * chip.vector.cycles / (chip.cores * chip.vector.lanes),
        global_bytes / chip.memory.global_.bytes_per_cycle,
        host_bytes / chip.host_link.bytes_per_cycle,
    )
    return ceil(max(demands))
