"""Waits beyond the limit go to *carriers*: instructions that run just before, and move nothing.

The matrix unit and the host have no instruction that is so cheap. Their carriers go to a spare
queue of the DMA engine or the vector unit, which follows their loops and signals each round.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bitline.compiler.codegen.control.timeline import Step, Timeline
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.census import home_core
from bitline.hardware.isa.operands import Affine, Counter, Signal, View, Wait

# A relay runs ahead of its layer. A profile expects that of loads, so they are the first choice.
_CARRYING: tuple[isa.Engine, ...] = ("load", "store", "vector")


def _carriers(
    queue: isa.Queue, step: Step, waits: Sequence[Wait], limit: int
) -> list[isa.Instruction]:
    """Return the carriers for some waits. They write outside their view's shape, so nothing."""
    outside = View("shared", queue.core, "int8", 0, (1,), (1,), (Affine(1),), (), fill=0)
    empty: isa.Instruction = isa.Copy(outside, outside)
    if queue.engine == "vector":
        empty = isa.Vec(outside, "cast", (0,))
    return [
        replace(empty, waits=tuple(waits[first : first + limit]), layer=step.instruction.layer)
        for first in range(0, len(waits), limit)
    ]


def _split(step: Step, room: int) -> tuple[list[Wait], list[Wait], int]:
    """Return the waits that a step keeps, the rest, and the loops that must lie around those.

    It keeps those of the innermost loops, so that the carriers run as seldom as can be.
    """
    waits = sorted(step.waits, key=lambda wait: -len(wait.value.steps))
    return waits[:room], waits[room:], max(step.shared_loops, len(waits[room].value.steps))


def _by_step(queue: isa.Queue, steps: list[Step]) -> Iterator[tuple[list[isa.Instruction], Step]]:
    """Yield each step, with the ENDs and LOOPs between the one before and it."""
    pending = iter(steps)
    brackets: list[isa.Instruction] = []
    for item in queue.body:
        if isinstance(item, isa.Loop | isa.End):
            brackets.append(item)
        else:
            yield brackets, next(pending)
            brackets = []


def _around(
    brackets: list[isa.Instruction], step: Step, depth: int, carriers: list[isa.Instruction]
) -> list[isa.Instruction]:
    """Return the ENDs and LOOPs before a step, with carriers inside `depth` of its loops."""
    place = len(brackets) - (len(step.counts) - depth)
    return [*brackets[:place], *carriers, *brackets[place:]]


def _closed(body: list[isa.Instruction], last: Step) -> tuple[isa.Instruction, ...]:
    """Return a body with its last loops closed, and without the loops that hold nothing."""
    kept: list[isa.Instruction] = []
    for item in [*body, *[isa.End()] * len(last.counts)]:
        if isinstance(item, isa.End) and isinstance(kept[-1], isa.Loop):
            kept.pop()
        else:
            kept.append(item)
    return tuple(kept)


def _with_carriers(queue: isa.Queue, steps: list[Step], limit: int) -> isa.Queue:
    body: list[isa.Instruction] = []
    for brackets, step in _by_step(queue, steps):
        if len(step.waits) <= limit:
            body += *brackets, step.instruction
            continue
        kept, surplus, depth = _split(step, limit)
        body += _around(brackets, step, depth, _carriers(queue, step, surplus, limit))
        body.append(replace(step.instruction, waits=tuple(kept)))
    return replace(queue, body=_closed(body, steps[-1]))


def _with_relay(
    queue: isa.Queue, steps: list[Step], limit: int, relay: isa.Queue, counter: int
) -> tuple[isa.Queue, isa.Queue]:
    """Return a queue, and the relay that waits for it. The counter tells to which position."""
    body: list[isa.Instruction] = []
    relayed: list[isa.Instruction] = []
    for brackets, step in _by_step(queue, steps):
        if len(step.waits) <= limit:
            body += *brackets, step.instruction
            relayed += brackets
            continue
        kept, surplus, depth = _split(step, limit - 1)
        cleared = Affine(step.first + 1, tuple(step.strides[:depth]))
        carriers = _carriers(relay, step, surplus, limit)
        carriers[-1] = replace(carriers[-1], signals=(Signal(counter, cleared),))
        relayed += _around(brackets, step, depth, carriers)
        body += *brackets, replace(step.instruction, waits=(*kept, Wait(counter, cleared)))
    return (
        replace(queue, body=_closed(body, steps[-1])),
        replace(relay, body=_closed(relayed, steps[-1])),
    )


def _spare(queues: Sequence[isa.Queue], core: int, chip: Chip) -> isa.Queue | None:
    taken = {(queue.context, queue.engine) for queue in queues if queue.core == core}
    places = ((context, engine) for engine in _CARRYING for context in range(chip.contexts))
    return next((isa.Queue(core, *place, ()) for place in places if place not in taken), None)


def carry_surplus(code: isa.Code, chip: Chip) -> isa.Code:
    """Return code in which no instruction has too many waits. Its counters must start at 0."""
    timeline, limit = Timeline(code), chip.control.waits
    queues, counters = list(code.queues), list(code.counters)
    for number, (queue, steps) in enumerate(zip(code.queues, timeline.queues)):
        if (needed := max(len(step.waits) for step in steps)) <= limit:
            continue
        if queue.engine in _CARRYING:
            queues[number] = _with_carriers(queue, steps, limit)
        elif spare := _spare(queues, home_core(queue), chip):
            queues[number], relay = _with_relay(queue, steps, limit, spare, len(counters))
            queues.append(relay)
            counters.append(Counter(timeline.lengths[number]))
        else:
            raise DoesNotFit(
                f"an instruction of {queue} needs {needed} waits, and the chip has {limit} "
                f"(control.waits) and no spare queue to take the rest",
                {"control.waits": needed},
            )
    return replace(code, counters=tuple(counters), queues=tuple(queues))
