"""Rewriting a queue until each instruction passes a rule, which may have a loop unrolled."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from bitline.compiler.codegen.control.affine import with_numbers, without_loop
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.spans import Counts


@dataclass(frozen=True)
class Unroll:
    loop: int  # of those around the instruction, from the outermost


# What a rule asks for an instruction: code in its place, or one loop less around it.
Remedy = list[isa.Instruction] | Unroll
Rule = Callable[[isa.Instruction, Counts], Remedy | None]


def _in_round(step: isa.Instruction, loop: int, index: int, count: int) -> isa.Instruction:
    """Return an instruction as it is in one round of an unrolled loop."""
    signals = tuple(
        replace(x, last=tuple(n if n < loop else n - 1 for n in x.last if n != loop))
        for x in step.signals
        if loop not in x.last or index == count - 1
    )
    fixed = partial(without_loop, loop=loop, index=index)
    return with_numbers(replace(step, signals=signals), fixed)


def _end_of(body: list[isa.Instruction], start: int) -> int:
    """Return the place of the END that matches the LOOP at `start`."""
    depth, place = 1, start
    while depth:
        place += 1
        depth += isinstance(body[place], isa.Loop) - isinstance(body[place], isa.End)
    return place


def rewritten(queue: isa.Queue, rule: Rule) -> isa.Queue:
    """Apply a rule to each instruction, and again to whatever takes its place."""
    body, place = list(queue.body), 0
    starts: list[int] = []  # of the loops that are open
    counts: list[int] = []
    while place < len(body):
        step = body[place]
        if isinstance(step, isa.Loop):
            starts.append(place)
            counts.append(step.count)
        elif isinstance(step, isa.End):
            del starts[-1], counts[-1]
        elif isinstance(remedy := rule(step, tuple(counts)), Unroll):
            place, count = starts[remedy.loop], counts[remedy.loop]
            end = _end_of(body, place)
            body[place : end + 1] = [
                _in_round(inner, remedy.loop, index, count)
                for index in range(count)
                for inner in body[place + 1 : end]
            ]
            del starts[remedy.loop :], counts[remedy.loop :]
            continue
        elif remedy:
            body[place : place + 1] = remedy
            continue
        place += 1
    return replace(queue, body=tuple(body))


def shallow(queue: isa.Queue, limit: int) -> isa.Queue:
    """Unroll the shortest loops of each nest that is too deep, and of equal ones the innermost."""

    def rule(_: isa.Instruction, counts: Counts) -> Unroll | None:
        if len(counts) <= limit:
            return None
        return Unroll(min(reversed(range(len(counts))), key=counts.__getitem__))

    return rewritten(queue, rule)
