"""From a Plan to a binary."""

from dataclasses import dataclass

import numpy as np

from bitline.compiler.codegen.host import lower_host
from bitline.compiler.codegen.images import Contents, Fit
from bitline.compiler.codegen.link import link
from bitline.compiler.codegen.stage import StageLowering
from bitline.compiler.codegen.tasks import Store, Task
from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import wiring, work
from bitline.compiler.plan.plan import Buffer, Plan, Stage
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary


@dataclass(frozen=True)
class Generated:
    binary: Binary
    layer_names: tuple[str, ...]  # by the instructions' tag
    addresses: tuple[int, ...]  # of the Plan's buffers


def _store(graph: Graph, buffer: Buffer) -> Store:
    node, data = graph.by_name[buffer.tensor], None
    if node.is_constant:
        data = np.asarray(node.data[tuple(slice(*e) for e in buffer.box)], node.dtype).tobytes()
    shape, axis = box_shape(buffer.box) or (1,), work.row_axis(node.shape)
    place = node.name, buffer.scope, buffer.core, node.dtype, shape, axis, buffer.ring
    return Store(*place, data=data, barrier=buffer.barrier)


def _images(contents: Contents, stage: Stage, known: dict[bytes, Store]) -> Store:
    """The constant from which a stage rewrites its arrays."""
    data = b"".join(image for _, image in sorted(contents.images([stage]).items()))
    store = Store(f"{stage.layer}: images", "global", 0, "uint8", (len(data),), data=data)
    return known.setdefault(data, store)


def _lower_stages(
    graph: Graph,
    plan: Plan,
    chip: Chip,
    buffers: list[Store],
    tags: dict[str, int],
    contents: Contents,
) -> tuple[list[Task], list[Store]]:
    held, numbers = list(zip(plan.buffers, buffers)), wiring.by_tensor(plan)
    tasks: list[Task] = []
    slots: list[Store] = []
    images: dict[bytes, Store] = {}
    for index, group in enumerate(plan.groups):
        lowerings = [
            StageLowering(
                graph.by_name[stage.layer],
                stage,
                tags[stage.layer],
                chip,
                [None if n is None else held[n] for n in stage.sources],
                contents.settings_number(stage),
            )
            for stage in group
        ]
        for stage, own in zip(group, lowerings):
            if stage.rewrites:
                own.rewrite(_images(contents, stage, images))
            if stage.next is None:
                box = work.writing(own.node, stage).box
                own.lower([held[n] for n in wiring.targets(plan, numbers[stage.layer], box)], None)
            else:
                own.lower([], lowerings[stage.next].receive())
            for task in own.tasks:
                task.keep_alive(index)
            for store in own.prefetched:
                store.born = max(index - stage.prefetch, 0)
            tasks += own.tasks
            slots += own.stores
    return tasks, [*slots, *images.values()]


def generate(graph: Graph, plan: Plan, chip: Chip, fit: Fit | None = None) -> Generated:
    """Raises DoesNotFit if the Plan's buffers and tiles find no room."""
    read = set(work.read_by_host(graph))
    names = tuple(n.name for n in graph.nodes if work.from_host(n) or n.nests or n in read)
    tags = {name: tag for tag, name in enumerate(names)}
    buffers = [_store(graph, buffer) for buffer in plan.buffers]
    for buffer, store in zip(plan.buffers, buffers):
        store.overwrites = None if buffer.overwrites is None else buffers[buffer.overwrites]
    contents = Contents(graph, chip.matrix, fit)
    tasks, slots = _lower_stages(graph, plan, chip, buffers, tags, contents)
    of_tensor = {name: [buffers[n] for n in own] for name, own in wiring.by_tensor(plan).items()}
    host = lower_host(graph, of_tensor, work.completed_in(graph, plan.groups), tags)
    tasks += host.tasks
    far = [store for store in buffers if store.scope == "global"]
    # Reused bytes would have each single-issue core wait for a message from every other.
    apart = chip.single_issue and 2 * sum(s.size_bytes for s in far) <= chip.memory.global_.size
    for store in far:
        # With bytes of their own, inputs and outputs can move while the chip is at work.
        if apart or any(use.task.lane[2] == "host" for use in store.uses):
            store.born, store.dies = 0, len(plan.groups)
    code, constants = link(buffers + slots, tasks, chip)
    binary = Binary(
        chip,
        code,
        host.inputs,
        host.outputs,
        constants,
        contents.images(s for group in plan.groups for s in group if not s.rewrites),
        host.models,
        settings=tuple(contents.settings),
    )
    return Generated(binary, names, tuple(store.address for store in buffers))
