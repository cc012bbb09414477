"""A kernel's own binary as part of a model's.

Its memory becomes allocations that live between two groups, and its queues join those of context 0.
In place of its host, the first core's DMA engine moves its operands in and its results out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from bitline.compiler.codegen.pending import Allocation, MemoryAccess, PendingInstruction, QueueId
from bitline.compiler.codegen.views import whole
from bitline.compiler.graph.custom import Custom, registered
from bitline.compiler.graph.host import Result
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan import work
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip, ControlLimits, Scope
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Counter, Signal, View, Wait
from bitline.hardware.isa.validate import end_address, views

_GATE = QueueId(core=0, context=0, engine="store")  # it moves a kernel's operands in and out
Memories = Mapping[tuple[Scope, int], Allocation]


def kernels(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.op, Custom)]


def results(graph: Graph, node: Node) -> list[tuple[int, Node]]:
    """Return each output of a kernel that the graph uses, with its number."""
    return [(x.op.index, x) for x in graph.users[node] if isinstance(x.op, Result)]


def staging(
    graph: Graph, allocations: Mapping[str, list[Allocation]], chip: Chip
) -> list[Allocation]:
    """Return allocations for tensors between kernels and the host, which the Plan lacks."""
    scope: Scope = "shared" if chip.memory.global_.read_only else "global"
    tensors = (
        work.holder(x) for kernel in kernels(graph) for x in (*kernel.inputs, *graph.users[kernel])
    )
    unplanned = (x for x in dict.fromkeys(tensors) if x.name not in allocations)
    return [Allocation(x.name, scope, 0, x.dtype, x.shape or (1,)) for x in unplanned]


def _binary(graph: Graph, node: Node, chip: Chip, shared_bytes: int) -> Binary:
    assert isinstance(node.op, Custom)
    if any(x.grid for x in (*node.inputs, *graph.users[node])):
        raise BitlineError(f"{chip.name} has no floats, and the kernel of '{node.name}' needs them")
    inputs = tuple((x.shape, x.dtype) for x in node.inputs)
    # The limits of control are met later, by the model's code and the kernel's together.
    no_limits = ControlLimits(**dict.fromkeys(ControlLimits.model_fields, 0))
    unlimited = chip.model_copy(update={"control": no_limits})
    try:
        return registered(node.op.kind).binary(node.op, inputs, unlimited, shared_bytes)
    except BitlineError as error:
        raise type(error)(f"in {node.op.kind} '{node.name}': {error}") from None


def _memories(name: str, binary: Binary) -> Memories:
    """Return one allocation for all that a kernel uses of each memory."""
    ends: dict[tuple[Scope, int], int] = {}
    for view in (x for queue in binary.code.queues for step in queue.body for x in views(step)):
        ends[view.scope, view.core] = max(ends.get((view.scope, view.core), 0), end_address(view))
    return {key: Allocation(f"{name}: kernel", *key, "uint8", (end,)) for key, end in ends.items()}


def _operand(memories: Memories, view: View, like: MemoryAccess) -> MemoryAccess:
    """Return a kernel's operand, with the dims of the tensor that it is copied from or to."""
    memory = whole(memories[view.scope, view.core])
    item = ITEM_BYTES[view.dtype]
    steps = (stride // item for stride in like.view.strides)
    dims = tuple(replace(dim, axis=0, step=step) for dim, step in zip(like.view.dims, steps))
    start, length = Affine(view.base // item), end_address(view) // item
    return MemoryAccess(
        memory.allocation,
        replace(view, shape=(length,), start=(start,), dims=dims),
        memory.progress,
    )


def _relocated(
    body: Sequence[isa.Instruction], memories: Memories, first_counter: int, layer: int
) -> list[isa.Instruction]:
    """Return a kernel's code with the addresses, counters and layer tag that it has in
    the model.
    """

    def moved(x: Any) -> Any:
        if isinstance(x, View):
            return replace(x, base=x.base + memories[x.scope, x.core].address)
        if isinstance(x, Wait | Signal):
            return replace(x, counter=x.counter + first_counter)
        return tuple(map(moved, x)) if isinstance(x, tuple) else x

    def changed(step: isa.Instruction) -> isa.Instruction:
        if isinstance(step, isa.Loop | isa.End):
            return step
        operands = {field.name: moved(getattr(step, field.name)) for field in fields(step)}
        return replace(replace(step, **operands), layer=layer)

    return [changed(step) for step in body]


def lower_kernel(
    graph: Graph,
    node: Node,
    chip: Chip,
    shared_bytes: int,
    allocations: Mapping[str, list[Allocation]],
    tags: Mapping[str, int],
    counters: list[Counter],
) -> tuple[list[PendingInstruction], list[Allocation]]:
    """Return a kernel's instructions and its memory. Its counters are added to `counters`."""
    binary = _binary(graph, node, chip, shared_bytes)
    first = len(counters)
    counters += binary.code.counters
    memories = _memories(node.name, binary)
    host, *queues = binary.code.queues
    writes = [step for step in host.body if isinstance(step, isa.Write)]
    reads = [step for step in host.body if isinstance(step, isa.Read)]

    def copy(layer: Node, dst: MemoryAccess, src: MemoryAccess) -> PendingInstruction:
        # Each claims all the memory, so it waits for earlier owners, and later ones wait for it.
        claims = tuple(map(whole, memories.values()))
        operands = {"dst": dst, "src": src}
        return PendingInstruction(
            _GATE, node, (), tags[layer.name], isa.Copy, operands, claims=claims
        )

    instructions = []
    for x, write in zip(map(work.holder, node.inputs), writes):
        src = whole(
            next(
                allocation
                for allocation in allocations[x.name]
                if allocation.shape == (x.shape or (1,))
            )
        )
        instructions.append(copy(node, _operand(memories, write.dst, src), src))
        instructions[-1].signals += (replace(x, counter=x.counter + first) for x in write.signals)
    for queue in queues:
        code = partial(_relocated, queue.body, memories, first, tags[node.name])
        queue_id = QueueId(queue.core, 0, queue.engine)
        instructions.append(PendingInstruction(queue_id, node, (), 0, isa.Loop, {}, passage=code))
    for index, result in results(graph, node):
        for dst in map(whole, allocations[result.name]):
            instructions.append(copy(result, dst, _operand(memories, reads[index].src, dst)))
            instructions[-1].waits += (
                replace(x, counter=x.counter + first) for x in reads[0].waits
            )
    return instructions, list(memories.values())
