"""Measuring an integer graph against its float graph, on a few of the calibration samples.

The estimate of each tensor's noise is right only while errors are small. This catches the rest,
such as a logarithm of values that round to zero.
"""

from collections.abc import Mapping

import numpy as np

from bitline._types import Array
from bitline.compiler.graph.evaluate import real_value, trace
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.quant.fixed import INFINITE
from bitline.compiler.quant.groups import is_real, probes
from bitline.compiler.quant.sensitivity import sample_parts

_MOST_SAMPLES = 32


class Audit:
    def __init__(self, graph: Graph, samples: Mapping[str, Array]) -> None:
        self.samples = sample_parts(graph, samples, _MOST_SAMPLES)[0]
        judged = probes(graph)
        # Only a tensor of the source model can be found again in the integer graph.
        if not all(node.origin for node in judged):
            judged = [port.node for port in graph.outputs if is_real(port.node)]
        self.outputs = {i: port.node for i, port in enumerate(graph.outputs) if port.node in judged}
        self.wanted = {node: x for node, x in trace(graph, self.samples) if node in judged}

    def error(self, integer: Graph) -> float:
        """The largest at any result: the norm of the difference, over that of the float values."""
        twins: dict[Node, Node] = {integer.outputs[i].node: x for i, x in self.outputs.items()}
        by_origin = {node.origin: node for node in self.wanted if node.origin}
        errors = [0.0]
        for node, value in trace(integer, self.samples):
            twin = twins.get(node) or (node.origin and by_origin.get(node.origin))
            if twin and twin.shape == node.shape and value.dtype != object:
                got, wanted = real_value(node, value), self.wanted[twin]
                usual = np.abs(wanted) < INFINITE
                if got.shape == wanted.shape and (size := np.linalg.norm(wanted[usual])):
                    errors.append(
                        float(np.linalg.norm(np.nan_to_num(got[usual]) - wanted[usual]) / size)
                    )
        return max(errors)
