"""Each layer's values as the binary computes them, gathered from what it writes to buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bitline._types import Array
from bitline.compiler.debug import Debug
from bitline.compiler.graph.evaluate import real_value
from bitline.compiler.graph.move import Permute, Reshape
from bitline.compiler.graph.nest import Box, intersect
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan.plan import Buffer
from bitline.hardware.isa.operands import View
from bitline.runtime.session import run
from bitline.sim.analog import Conditions
from bitline.sim.chip import VirtualChip
from bitline.sim.driver import Watch
from bitline.sim.order import Order
from bitline.sim.values import Turn

_BACK_TO_BACK = 3  # at least, where there are as many samples


@dataclass(frozen=True)
class Seen:
    """A layer's values [samples, *shape]. Those that nothing reads may be written nowhere."""

    values: Array
    written: Array


def real_values(graph: Graph, node: Node, values: Array) -> Array:
    """Of [samples, *shape]. A multi-point layer gets its scales only once it is put in order."""
    for reader in () if node.grid or -1 in node.shape else graph.nodes:
        if isinstance(reader.op, Reshape) and reader.inputs[0] is node:
            shaped = values.reshape(len(values), *reader.shape)
            return real_values(graph, reader, shaped).reshape(values.shape)
        if isinstance(reader.op, Permute) and reader.inputs[0] is node:
            axes = [0, *(axis + 1 for axis in reader.op.axes)]
            return real_values(graph, reader, values.transpose(axes)).transpose(np.argsort(axes))
    return real_value(node, values)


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


def _record(
    seen: Seen, samples: Array, values: Array, corner: list[int], view: View, box: Box
) -> None:
    """Put a view's values, whose first is at `corner` of its buffer, in their places."""
    moving = [(i, dim) for i, dim in enumerate(view.dims, 1) if values.shape[i] > 1]
    axes = [dim.axis for _, dim in moving]
    if shared := [(i, dim) for i, dim in moving if dim.step != 1 or axes.count(dim.axis) > 1]:
        place, dim = max(shared, key=lambda pair: abs(pair[1].step))
        for i in range(values.shape[place]):
            moved = [at + i * dim.step * (axis == dim.axis) for axis, at in enumerate(corner)]
            _record(seen, samples, values.take([i], place), moved, view, box)
        return
    sizes = {dim.axis: values.shape[i] for i, dim in moving}
    block = values.reshape(len(values), *sizes.values()).transpose(0, *np.argsort(axes) + 1)
    block = block.reshape(len(values), *(sizes.get(axis, 1) for axis in range(len(box))))
    own = tuple((low + at, low + at + n) for (low, _), at, n in zip(box, corner, block.shape[1:]))
    if (inside := intersect(own, box)) is not None:
        to = tuple(slice(*ends) for ends in inside)
        kept = (slice(a - first, b - first) for (a, b), (first, _) in zip(inside, own))
        seen.written[to] = True
        seen.values[:, *to][samples] = block[:, *kept]


def layer_values(
    chip: VirtualChip,
    debug: Debug,
    inputs: Mapping[str, Array],
    count: int,
    order: Order,
    conditions: Conditions | None = None,
) -> tuple[dict[Node, Seen], dict[str, Array]]:
    """What a run of back-to-back inferences writes for each layer, and its outputs."""
    buffers = _buffers_written(chip, debug)
    nodes = {debug.graph.by_name[buffer.tensor] for buffer in buffers.values()}
    seen = {x: Seen(np.zeros((count, *x.shape), x.dtype), np.zeros(x.shape, bool)) for x in nodes}

    def see(turn: Turn, values: Array, samples: Array) -> None:
        buffer, view = buffers[turn.number], turn.step.instruction.writes
        assert view is not None
        corner = [start.at(turn.index.tolist()) for start in view.start]
        _record(seen[debug.graph.by_name[buffer.tensor]], samples, values, corner, view, buffer.box)

    watch = Watch(np.isin(np.arange(len(chip.program.steps)), list(buffers)), see)
    lanes = max(1, count // _BACK_TO_BACK)
    return seen, run(
        chip, inputs, count, order=order, max_lanes=lanes, watch=watch, conditions=conditions
    )
