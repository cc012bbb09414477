"""How rows flow through a pipeline of layers, for any choice of their layouts.

This is the search's model. It sees layers and not stages, so it can weigh thousands of designs at
once: the arrays here have an item for each design.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.move import Interleave
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.resident.layouts import (
    Layouts,
    hop_cycles,
    layouts_of,
    overhead_cycles,
    runs_of_a_transfer,
    streamed_axis,
)
from bitline.compiler.mappers.resident.splits import Split
from bitline.compiler.plan import work
from bitline.compiler.plan.plan import Stage
from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.sizes import ceil_div

_MAX_ROWS = 64  # in which a layer's progress is followed
Forms = Mapping[Node, Sequence[Node]]  # other nodes that give a layer's results


class Feed(NamedTuple):
    """A feed is one input of a layer that is not constant."""

    input: int
    tensor: Node
    needs: Array  # for each row of the layer, the share of the tensor that must be there


@dataclass(frozen=True)
class Layer:
    forms: Sequence[Node]  # the first is the layer as it is in the graph
    splits: list[list[Split]]  # for each form
    layouts: Layouts
    rows: int
    feeds: list[Feed]
    owner: Node  # the first layer with the same weights on arrays, whose layout it must take
    uses: int  # the layers that have those weights

    @property
    def node(self) -> Node:
        return self.forms[0]


class Loads(NamedTuple):
    """These are the cycles of a layer's largest stage, once it is known where its results go."""

    vector: Array
    dma: Array
    port: Array
    far: Array
    busy: Array  # from one inference to the next
    step: Array  # from a step's inputs to its results, in the cores that read them
    sending: Array  # the part of `step` that a reader in the same core would save


def _streams(node: Node) -> bool:
    """Tell whether a layer makes its tensor's rows one after another."""
    axis, output = streamed_axis(node.nests[0]), node.nests[0].output
    return axis is not None and axis in dict(output[work.row_axis(node.shape)].terms)


def _feeds(node: Node, rows: int) -> list[Feed]:
    feeds = []
    for part, nest in enumerate(node.nests):
        stage = Stage(node.name, part, 0, nest.box, tile=(1,) * len(nest.shape))
        axis = streamed_axis(nest)
        for operand, access in enumerate(nest.operands):
            touch = work.reading(node, stage, operand)
            if touch.tensor.is_constant:
                continue
            needs = np.ones(rows)
            if axis is not None and touch.rows and not work.from_host(touch.tensor):
                _, high, step = touch.sweep(stage, axis)
                last = ceil_div(np.arange(1, rows + 1) * nest.shape[axis], rows) - 1
                height = touch.tensor.shape[work.row_axis(touch.tensor.shape)]
                if _streams(touch.tensor):
                    needs = np.clip(high + step * last, 1, height) / height
            feeds.append(Feed(access.input, touch.tensor, needs))
    return feeds


def _with_interleaving(layouts: Layouts, result: Node, chip: Chip) -> Layouts:
    """Add what it takes to put the results of several points a pass in their places."""
    stage_bytes = result.size * result.itemsize / layouts.senders
    moving = chip.mesh_link.cost.cycles(stage_bytes)
    return replace(
        layouts,
        port=layouts.port + chip.memory.shared.cost.cycles(2 * stage_bytes),
        delay=layouts.delay + moving / layouts.steps + overhead_cycles(chip) + hop_cycles(chip),
        energy_pj=layouts.energy_pj
        + chip.memory.shared.cost.energy(2 * stage_bytes * layouts.senders),
    )


def computing(form: Node) -> Node:
    """Return the node that does a form's work."""
    return form.inputs[0] if isinstance(form.op, Interleave) else form


def layers_of(graph: Graph, chip: Chip, others: Forms) -> list[Layer]:
    """Describe each layer with all its layouts, in its own form and in the `others`."""
    sharing: dict[Node, list[Node]] = {}
    for node in work.on_matrix(graph, chip):
        sharing.setdefault(node.inputs[1], []).append(node)
    layers = []
    for node in work.layers(graph):
        users = sharing[node.inputs[1]] if work.has_rects(node, chip) else [node]
        may_copy = len(Counter(user.shape for user in users)) == 1
        forms = [node, *(others.get(node, ()) if all(x in others for x in users) else ())]
        splits, parts = [], []
        for number, form in enumerate(forms):
            worker = computing(form) if number else form
            form_splits, layouts = layouts_of(worker, number, chip, may_copy)
            splits.append(form_splits)
            parts.append(layouts if worker is form else _with_interleaving(layouts, form, chip))
        axis = streamed_axis(node.nests[0])
        rows = 1 if axis is None else min(node.nests[0].shape[axis], _MAX_ROWS)
        joined = Layouts.joined(parts)
        layers.append(Layer(forms, splits, joined, rows, _feeds(node, rows), users[0], len(users)))
    return layers


def loads(layer: Layer, layouts: Layouts, sent_bytes: Array, inlets: Array, chip: Chip) -> Loads:
    """Return a layer's loads, if its readers take so many bytes, at so many `inlets`."""
    port, node = chip.memory.shared.cost, layer.node
    stage_bytes = sent_bytes / layouts.senders
    # A strip goes to each reader whose window covers it, and is cut where a reader's begins.
    readers = sent_bytes / (node.size * node.itemsize) + np.maximum(inlets - 1, 0) / layouts.copies
    transfers = layouts.steps * np.maximum(readers, 1)
    rate = min(chip.mesh_link.bytes_per_cycle, chip.memory.shared.bytes_per_cycle)
    sending, far = stage_bytes / rate + overhead_cycles(chip) * transfers, layouts.far
    if work.unit_of(node, chip) == "dma":  # each transfer reads its source anew
        runs = np.maximum(readers, 1) * runs_of_a_transfer(node)
        bursts = chip.memory.global_.cost.cycles(stage_bytes) + runs
        sending = np.where(far > 0, bursts + transfers, sending)
        far = np.where(far > 0, bursts * layouts.senders, 0)
    dma, through = layouts.dma + sending, layouts.port + port.cycles(stage_bytes)
    in_turn = layouts.matrix + layouts.vector + dma
    busy = np.maximum(np.maximum(layouts.matrix, layouts.vector), np.maximum(dma, through))
    busy = np.maximum(busy * np.where(layouts.arrays > 0, layer.uses, 1), far)
    # With two tiles in flight, no more than two engines work at once.
    busy = np.maximum(busy, (in_turn + layouts.delay * layouts.steps) / 2)
    # A lone tile has one slot, so the next inference waits for the engine after it to finish.
    neighbours = layouts.vector + np.maximum(layouts.matrix, dma)
    busy = np.where(layouts.steps == 1, np.maximum(busy, neighbours), busy)
    step = np.maximum(in_turn, far) / layouts.steps + layouts.delay + hop_cycles(chip)
    saved = sending / layouts.steps + hop_cycles(chip)
    return Loads(layouts.vector, dma, through, far, busy, step, saved)


def _host_cycles(node: Node, chip: Chip) -> float:
    link = chip.host_link.cost
    return link.cycles(max(node.size, 0) * node.itemsize) + link.delay_cycles(1)


def latency(
    graph: Graph,
    layers: Sequence[Layer],
    timings: Sequence[tuple[Array, Array, Array]],
    chip: Chip,
) -> Array:
    """Return the cycles of one inference, given each layer's `busy`, `step` and `step_share`."""
    designs = len(timings[0][0])
    by_node = {layer.node: (layer, timing) for layer, timing in zip(layers, timings)}
    done: dict[Node, Array] = {}  # when each row is there
    for node in graph.nodes:
        if node in by_node:
            layer, (busy, step, step_share) = by_node[node]
            ready = np.zeros((designs, layer.rows))
            for feed in layer.feeds:
                rows = done[feed.tensor]
                last = np.ceil(feed.needs * rows.shape[1] - 1e-9).astype(int) - 1
                ready = np.maximum(ready, rows[:, last])
            together = np.maximum(np.rint(step_share * layer.rows), 1).astype(int)[:, None]
            first = np.arange(layer.rows) // together * together
            ready = np.take_along_axis(ready, np.minimum(first + together, layer.rows) - 1, axis=1)
            elapsed = first * (busy / layer.rows)[:, None]
            done[node] = np.maximum.accumulate(ready - elapsed, axis=1) + elapsed + step[:, None]
        elif work.from_host(node):
            sources = (done[x][:, -1:] for x in map(work.holder, node.inputs) if x in done)
            start = np.max([np.zeros((designs, 1)), *sources], axis=0)
            done[node] = start + _host_cycles(node, chip)
    results = [work.holder(port.node) for port in graph.outputs]
    ends = (done[x][:, -1] + _host_cycles(x, chip) for x in results if x in done)
    return np.asarray(np.max([np.ones(designs), *ends], axis=0))
