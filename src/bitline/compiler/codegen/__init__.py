"""From a Plan to a binary."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bitline.compiler.codegen import custom
from bitline.compiler.codegen.host import lower_host
from bitline.compiler.codegen.images import Contents, Fit
from bitline.compiler.codegen.link import link
from bitline.compiler.codegen.stage import StageLowering
from bitline.compiler.codegen.tasks import Store, Task
from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import work
from bitline.compiler.plan.buffers import by_tensor, target_buffers
from bitline.compiler.plan.plan import Buffer, Plan, Stage
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.operands import Counter

_KERNEL_PARTS = (1, 2, 8, 32)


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
) -> tuple[list[list[Task]], list[Store]]:
    """The tasks of each group, and the stores that they add."""
    held, numbers = list(zip(plan.buffers, buffers)), by_tensor(plan)
    tasks: list[list[Task]] = [[] for _ in plan.groups]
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
                own.lower([held[n] for n in target_buffers(plan, numbers[stage.layer], box)], None)
            else:
                own.lower([], lowerings[stage.next].receive())
            for task in own.tasks:
                task.keep_alive(index)
            for store in own.prefetched:
                store.born = max(index - stage.prefetch, 0)
            tasks[index] += own.tasks
            slots += own.stores
    return tasks, [*slots, *images.values()]


def _with_kernels(
    groups: list[list[Task]], stores: list[Store], kernels: list[tuple[int, list[Task]]]
) -> tuple[list[Task], int]:
    """All tasks, with each kernel's after its group at a time of their own; and the last time."""
    if not kernels:
        return [task for own in groups for task in own], len(groups)
    pace = len(kernels) + 1
    for store in stores:
        store.born, store.dies = (store.born + 1) * pace, (store.dies + 1) * pace
    timed = {(index + 1) * pace: own for index, own in enumerate(groups)}
    for turn, (after, own) in enumerate(kernels, 1):
        timed[time := (after + 1) * pace + turn] = own
        for task in own:
            task.keep_alive(time)
    return [task for time in sorted(timed) for task in timed[time]], (len(groups) + 1) * pace


def generate(graph: Graph, plan: Plan, chip: Chip, fit: Fit | None = None) -> Generated:
    """Raises DoesNotFit if the Plan's buffers and tiles find no room."""
    # The Plan leaves no room for a kernel, so its tiling is offered less and less of `shared`.
    for part in _KERNEL_PARTS[:-1] if custom.kernels(graph) else ():
        with suppress(DoesNotFit):
            return _generate(graph, plan, chip, fit, chip.memory.shared.size // part)
    return _generate(graph, plan, chip, fit, chip.memory.shared.size // _KERNEL_PARTS[-1])


def _generate(
    graph: Graph, plan: Plan, chip: Chip, fit: Fit | None, kernel_bytes: int
) -> Generated:
    read = set(work.read_by_host(graph))
    names = tuple(n.name for n in graph.nodes if work.from_host(n) or n.nests or n in read)
    tags = {name: tag for tag, name in enumerate(names)}
    buffers = [_store(graph, buffer) for buffer in plan.buffers]
    for buffer, store in zip(plan.buffers, buffers):
        store.overwrites = None if buffer.overwrites is None else buffers[buffer.overwrites]
    contents = Contents(graph, chip.matrix, fit)
    groups, slots = _lower_stages(graph, plan, chip, buffers, tags, contents)
    of_tensor = {name: [buffers[n] for n in own] for name, own in by_tensor(plan).items()}
    staging = custom.staging(graph, of_tensor, chip)
    of_tensor |= {store.name: [store] for store in staging}
    done = work.completed_in(graph, plan.groups)
    host = lower_host(graph, of_tensor, done, tags)
    kernels, counters = [], list[Counter]()
    for node in custom.kernels(graph):
        own, memory = custom.lower_kernel(
            graph, node, chip, kernel_bytes, of_tensor, tags, counters
        )
        kernels.append((done[node], own))
        slots += memory
    tasks, end = _with_kernels(groups, buffers + staging + slots, kernels)
    tasks += host.tasks
    far = [store for store in buffers + staging if store.scope == "global"]
    # Reused bytes would have each single-issue core wait for a message from every other.
    apart = chip.single_issue and 2 * sum(s.size_bytes for s in far) <= chip.memory.global_.size
    for store in far:
        # With bytes of their own, inputs and outputs can move while the chip is at work.
        if apart or any(use.task.lane[2] == "host" for use in store.uses):
            store.born, store.dies = 0, end
    code, constants = link(buffers + staging + slots, tasks, chip, counters)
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
