"""From the integer graph and a chip to a Plan."""

from collections.abc import Iterator
from contextlib import suppress

from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import pipelined, sequential, work
from bitline.compiler.plan.placement import place
from bitline.compiler.plan.plan import Plan
from bitline.compiler.plan.split import spread
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

_RING_SHARES = (0.75, 0.4)


def plans(graph: Graph, chip: Chip) -> Iterator[Plan]:
    """The best Plan first. Each later one is for use if the buffers of the last found no room."""
    layers = work.layers(graph)
    if not chip.matrix.holds_weights:
        yield from sequential.plans(graph, [spread(node, chip) for node in layers], chip)
        return
    placed = place([node for node in layers if work.unit_of(node, chip) == "matrix"], chip)
    stages = pipelined.beside_arrays(graph, placed, chip)
    for share in _RING_SHARES:
        with suppress(DoesNotFit):
            yield pipelined.plan(graph, stages, chip, share)
    yield from sequential.plans(graph, list(stages.values()), chip)
