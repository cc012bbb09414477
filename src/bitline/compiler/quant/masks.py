"""Finding the masks before a softmax, which calibration misses if its samples mask nothing."""

from collections.abc import Mapping

from bitline._base.types import Array
from bitline.compiler.graph.expr import walk
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.op import Input, Map, Softmax
from bitline.compiler.quant.groups import MOVES, is_real

MASKED = 2.0**12  # a score this far below 0 is a mask


def may_hold_masks(graph: Graph, samples: Mapping[str, Array]) -> set[Node]:
    """Return the elementwise steps from a mask's large number to the softmax that it acts on.

    A float input that is added to the scores, and holds only zeros and such numbers, is a mask.
    """
    before_softmax: set[Node] = set()
    for node in reversed(graph.nodes):
        leads_on = (isinstance(x.op, Softmax) or x in before_softmax for x in graph.users[node])
        if isinstance(node.op, (Input, Map, *MOVES)) and is_real(node) and any(leads_on):
            before_softmax.add(node)
    found = {
        port.node
        for port in graph.inputs
        if port.node in before_softmax and _is_additive_mask(samples[port.name])
    }
    for node in graph.nodes:
        if node in before_softmax and (_has_large_number(node) or found.intersection(node.inputs)):
            found.add(node)
    return found


def _is_additive_mask(samples: Array) -> bool:
    return bool(((samples == 0) | (samples <= -MASKED)).all())


def _has_large_number(node: Node) -> bool:
    functions = [expr for expr in walk(node.epilogue) if not expr.is_leaf] if node.epilogue else []
    numbers = [term for expr in functions for term in expr.args if isinstance(term, float)]
    numbers += [x.data.min(initial=0) for x in node.inputs if x.is_constant and is_real(x)]
    return any(abs(number) >= MASKED for number in numbers)
