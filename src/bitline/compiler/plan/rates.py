"""The best that a matrix unit and the host's link can do."""

import numpy as np

from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import work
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
