"""From the integer graph and a chip to Plans."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers.common import sequential
from bitline.compiler.mappers.common.host_link import transfer_cycles
from bitline.compiler.mappers.resident import pipelined, swapping
from bitline.compiler.mappers.resident.pipelined import Style
from bitline.compiler.mappers.resident.placement import placements, too_large
from bitline.compiler.mappers.single_issue import search as serial
from bitline.compiler.mappers.streamed import streaming
from bitline.compiler.plan import work
from bitline.compiler.plan.aim import Aim
from bitline.compiler.plan.plan import Plan
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip

_STYLES = (Style(), Style(slack="overlapped"), Style(share=0.4, slack="overlapped"))


def _on_arrays(graph: Graph, chip: Chip, aim: Aim) -> Iterator[Plan]:
    if chip.single_issue and aim.strategy == "search":
        yield from serial.plans(graph, chip)
    layers = work.on_matrix(graph, chip)
    found = list(
        placements(layers, work.for_weights(graph, chip), aim, transfer_cycles(graph, chip))
    )
    if not found:
        if not chip.matrix.can_rewrite:
            raise too_large(layers, chip)
        yield from sequential.plans(graph, swapping.groups(graph, chip), chip)
        return
    styles = _STYLES[aim.goal == "memory" :]
    tries = [(placed, styles[0]) for placed in found] + [(found[-1], each) for each in styles[1:]]
    for placed, style in tries:
        stages = pipelined.beside_arrays(graph, placed, chip)
        with suppress(DoesNotFit):
            yield pipelined.plan(
                graph, stages, chip, replace(style, barriers=aim.strategy == "puma")
            )
    yield from sequential.plans(graph, list(stages.values()), chip)


def plans(graph: Graph, chip: Chip, aim: Aim) -> Iterator[Plan]:
    """The best first, by the cost model. Not all may find room for their buffers."""
    if chip.matrix.holds_weights:
        return _on_arrays(graph, chip, aim)
    if aim.strategy == "puma":
        raise BitlineError(
            f"the strategy 'puma' is for crossbar chips, and {chip.name} is systolic"
        )
    return streaming.plans(graph, chip, aim)
