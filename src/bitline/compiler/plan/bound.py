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


def _host_bytes(graph: Graph) -> int:
    read = {work.holder(x) for node in work.layers(graph) for x in node.inputs}
    crossing = [x for x in read if work.from_host(x)] + work.read_by_host(graph)
    return sum(x.size * x.itemsize for x in crossing)


def transfer_cycles(graph: Graph, chip: Chip) -> float:
    """Of the host's link, for the inputs and outputs."""
    return _host_bytes(graph) / chip.host_link.bytes_per_cycle


def bound_cycles(graph: Graph, chip: Chip) -> int:
    """The most that the matrix units, the vector units, `global` or the host link must work."""
    layers, matrix = work.layers(graph), chip.matrix
    on_matrix = [node for node in layers if work.unit_of(node, chip) == "matrix"]
    matrix_macs = sum(node.macs for node in on_matrix)
    vector_macs = sum(node.macs for node in layers) - matrix_macs
    weight_bytes = sum(x.size for x in {node.inputs[1] for node in on_matrix} if x.is_constant)
    held = chip.cores * matrix.arrays * matrix.rows * matrix.weights_per_row * matrix.holds_weights
    global_bytes = max(weight_bytes - held, 0)
    global_bytes += 0 if chip.memory.global_.read_only else _host_bytes(graph)
    demands = (
        matrix_macs / (chip.cores * _macs_per_cycle(matrix)),
        vector_macs * chip.vector.cycles / (chip.cores * chip.vector.lanes),
        global_bytes / chip.memory.global_.bytes_per_cycle,
        transfer_cycles(graph, chip),
    )
    return ceil(max(demands))
