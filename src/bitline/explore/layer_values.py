"""Each layer's values as the binary computes them, gathered from what it writes to buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bitline._types import Array
from bitline.compiler.debug import Debug
from bitline.compiler.graph.nodes import Node
from bitline.compiler.plan.plan import Buffer
from bitline.hardware.isa.operands import View
from bitline.runtime.session import Watch, run
from bitline.sim.chip import VirtualChip
from bitline.sim.order import Order
from bitline.sim.values import Turn

_BACK_TO_BACK = 3  # at least, where there are as many samples


@dataclass(frozen=True)
class Seen:
    """A layer's values [samples, elements]. Those that nothing reads may be written nowhere."""

    values: Array
    written: Array


def _buffers_written(chip: VirtualChip, debug: Debug) -> dict[int, Buffer]:
    """By the number of the step that writes them."""
    names = dict(enumerate(debug.facts.layer_names))
    places = {
        (buffer.tensor, buffer.scope, buffer.core, address): buffer
        for buffer, address in zip(debug.plan.buffers, debug.facts.addresses)
    }
    found = {}
    for number, step in enumerate(chip.program.steps):
        if dst := step.instruction.writes:
            key = names.get(step.instruction.layer, ""), dst.scope, dst.core, dst.base
            if key in places and len(dst.shape) == max(len(places[key].box), 1):
                found[number] = places[key]
    return found


def _elements(view: View, index: list[int], buffer: Buffer, node: Node) -> tuple[Array, Array]:
    """Which of a view's elements lie in its buffer, and their places in the whole tensor."""
    grids = np.indices([dim.size.at(index) for dim in view.dims], sparse=True)
    inside, place = np.ones([grid.size for grid in grids], bool), np.zeros((), np.int64)
    for axis, ((low, high), length) in enumerate(zip(buffer.box, node.shape)):
        moves = (dim.step * grid for dim, grid in zip(view.dims, grids) if dim.axis == axis)
        at = low + view.start[axis].at(index) + sum(moves, np.zeros((), np.int64))
        inside &= (low <= at) & (at < high)
        place = place * length + at
    return inside.ravel(), np.broadcast_to(place, inside.shape)[inside]


def layer_values(
    chip: VirtualChip, debug: Debug, inputs: Mapping[str, Array], count: int, order: Order
) -> tuple[dict[Node, Seen], dict[str, Array]]:
    """What a run of back-to-back inferences writes for each layer, and its outputs."""
    buffers = _buffers_written(chip, debug)
    nodes = {debug.graph.by_name[buffer.tensor] for buffer in buffers.values()}
    seen = {x: Seen(np.zeros((count, x.size), x.dtype), np.zeros(x.size, bool)) for x in nodes}

    def see(turn: Turn, values: Array, samples: Array) -> None:
        buffer, view = buffers[turn.number], turn.step.instruction.writes
        assert view is not None
        node = debug.graph.by_name[buffer.tensor]
        inside, places = _elements(view, turn.index.tolist(), buffer, node)
        seen[node].values[samples[:, None], places] = values.reshape(len(samples), -1)[:, inside]
        seen[node].written[places] = True

    watch = Watch(np.isin(np.arange(len(chip.program.steps)), list(buffers)), see)
    lanes = max(1, count // _BACK_TO_BACK)
    return seen, run(chip, inputs, count, order=order, max_lanes=lanes, watch=watch)
