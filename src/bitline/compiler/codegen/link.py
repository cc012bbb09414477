"""From instructions and their allocations to code: addresses, then waits, then queues."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from bitline.compiler.codegen.control import within_limits
from bitline.compiler.codegen.memory import allocate
from bitline.compiler.codegen.pending import (
    Allocation,
    MemoryAccess,
    PendingChoice,
    PendingInstruction,
    QueueId,
)
from bitline.compiler.codegen.sync import synchronise
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Segment
from bitline.hardware.isa.operands import Choice, Counter


def _resolved(value: Any) -> Any:
    """Return an operand with each access replaced by its view, at its final address."""
    if isinstance(value, MemoryAccess):
        return replace(value.view, base=value.allocation.address)
    if isinstance(value, PendingChoice):
        return Choice(value.number, _resolved(value.flag))
    return tuple(map(_resolved, value)) if isinstance(value, tuple) else value


def _body(instructions: Sequence[PendingInstruction]) -> tuple[isa.Instruction, ...]:
    """Return one queue's code. Neighbours with the same owner share their outer loops."""
    body: list[isa.Instruction] = []
    depth, owner = 0, None
    joint: tuple[object, ...] = ()
    for pending in instructions:
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(joint, pending.joint))
        shared = depth if pending.owner is owner else len(list(alike))
        kept, joint = min(depth, len(pending.counts), shared), pending.joint
        body += [isa.End()] * (depth - kept) + [isa.Loop(count) for count in pending.counts[kept:]]
        depth, owner = len(pending.counts), pending.owner
        if pending.passage:
            body += pending.passage()
            continue
        fields = {name: _resolved(value) for name, value in pending.fields.items()}
        waits, signals = tuple(pending.waits), tuple(pending.signals)
        body.append(pending.kind(**fields, waits=waits, signals=signals, layer=pending.layer))
    return (*body, *[isa.End()] * depth)


def link(
    allocations: Sequence[Allocation],
    instructions: Sequence[PendingInstruction],
    chip: Chip,
    counters: Sequence[Counter] = (),
    launch: tuple[int, ...] = (),
) -> tuple[isa.Code, tuple[Segment, ...]]:
    """Return the code and its constants, or raise DoesNotFit if they do not fit the chip.

    `counters` are those that the instructions already use.
    """
    allocations = [allocation for allocation in allocations if allocation.accesses]
    allocate(allocations, chip)
    counters = synchronise(allocations, instructions, counters)
    by_queue: dict[QueueId, list[PendingInstruction]] = defaultdict(list)
    for pending in instructions:
        by_queue[pending.queue_id].append(pending)
    queues = tuple(
        isa.Queue(*queue_id, _body(queued)) for queue_id, queued in sorted(by_queue.items())
    )
    constants = tuple(Segment(s.scope, s.core, s.address, s.data) for s in allocations if s.data)
    return within_limits(isa.Code(counters, queues, launch), chip), constants
