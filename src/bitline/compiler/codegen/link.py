"""From tasks and their stores to code: addresses, then waits, then queues."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bitline.compiler.codegen.memory import allocate
from bitline.compiler.codegen.sync import synchronise
from bitline.compiler.codegen.tasks import Lane, Store, Task, Use
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Segment
from bitline.hardware.isa.operands import Counter


def _resolved(value: Any) -> Any:
    if isinstance(value, Use):
        return replace(value.view, base=value.store.address)
    return tuple(map(_resolved, value)) if isinstance(value, tuple) else value


def _body(tasks: Sequence[Task]) -> tuple[isa.Instruction, ...]:
    body: list[isa.Instruction] = []
    depth, owner = 0, None
    for task in tasks:
        kept = min(depth, len(task.counts)) if task.owner is owner else 0
        body += [isa.End()] * (depth - kept) + [isa.Loop(count) for count in task.counts[kept:]]
        depth, owner = len(task.counts), task.owner
        if task.passage:
            body += task.passage()
            continue
        fields = {name: _resolved(value) for name, value in task.fields.items()}
        waits, signals = tuple(task.waits), tuple(task.signals)
        body.append(task.kind(**fields, waits=waits, signals=signals, layer=task.layer))
    return (*body, *[isa.End()] * depth)


def link(
    stores: Sequence[Store], tasks: Sequence[Task], chip: Chip, counters: Sequence[Counter] = ()
) -> tuple[isa.Code, tuple[Segment, ...]]:
    """The code and its constants. Raises DoesNotFit if the stores find no room.

    `counters` are those that the tasks already use.
    """
    stores = [store for store in stores if store.uses]
    allocate(stores, chip)
    counters = synchronise(stores, tasks, counters)
    lanes: dict[Lane, list[Task]] = defaultdict(list)
    for task in tasks:
        lanes[task.lane].append(task)
    queues = tuple(isa.Queue(*lane, _body(own)) for lane, own in sorted(lanes.items()))
    constants = tuple(Segment(s.scope, s.core, s.address, s.data) for s in stores if s.data)
    return isa.Code(counters, queues), constants
