"""Code as a list of steps, with each wait traced to the place in a queue at which it ends.

A *position* counts the instructions that a queue has executed in this inference. Those of earlier
inferences are negative. A *level* is a counter's value above its start.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.codegen.control.affine import plus
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine, Counter, Signal, Wait
from bitline.hardware.isa.spans import span


@dataclass(eq=False)
class Step:
    """A step is an instruction in its loops. Passes change its waits and signals in place."""

    instruction: isa.Instruction
    queue: int
    block: int  # the outermost loop around it, or itself; blocks are numbered through all queues
    counts: tuple[int, ...]
    shared_loops: int  # how many of those loops also hold the step before it
    first: int  # its position in the first round
    strides: list[int]  # how far a round of each loop moves that position
    waits: list[Wait]
    signals: list[Signal]

    @cached_property
    def last(self) -> int:
        return self.first + sum(s * (count - 1) for s, count in zip(self.strides, self.counts))

    def rounds(self, value: Affine, fixed: dict[int, int]) -> tuple[Array, Array]:
        """Return the position and the value in each round, with some loops held at an index."""
        positions, values = np.array([self.first]), np.array([value.constant])
        moves = (*value.steps, *[0] * len(self.counts))
        for loop, rounds in enumerate(self.counts):
            index = np.array([fixed[loop]]) if loop in fixed else np.arange(rounds)
            positions = (positions[:, None] + self.strides[loop] * index).ravel()
            values = (values[:, None] + moves[loop] * index).ravel()
        return positions, values if value.cap is None else np.minimum(values, value.cap)


class Rises(NamedTuple):
    """The times at which a counter rises in one inference, in order."""

    positions: list[int]
    levels: list[int]
    signals: list[int]  # which of the counter's signals does it


@dataclass(eq=False)
class Track:
    """A track is one counter's course through an inference."""

    period: int
    signals: list[tuple[Step, Signal]] = field(default_factory=list)

    @property
    def queue(self) -> int:
        return self.signals[0][0].queue

    @cached_property
    def rises(self) -> Rises:
        step, signal = self.signals[0]
        if len(self.signals) == 1 and not step.counts:  # as in long programs without loops
            return Rises([step.first], [signal.value.at(())], [0])
        acts = [
            step.rounds(signal.value, {loop: step.counts[loop] - 1 for loop in signal.last})
            for step, signal in self.signals
        ]
        positions, levels = map(np.concatenate, zip(*acts))
        signals = np.repeat(np.arange(len(acts)), [len(at) for at, _ in acts])
        order = np.lexsort((-levels, positions))
        before = np.maximum.accumulate(np.append(0, levels[order]))[:-1]
        rising = order[levels[order] > before]
        return Rises(*(column[rising].tolist() for column in (positions, levels, signals)))

    @property
    def top(self) -> int:
        return self.rises.levels[-1]

    def lag(self, level: int) -> int:
        """Return how many inferences ago the counter reached a level."""
        return (self.top - level) // self.period

    def rise(self, level: int) -> int:
        """Return the number of the rise that reaches a level, in whichever inference."""
        return bisect_left(self.rises.levels, level + self.lag(level) * self.period)

    def wraps(self, low: int, high: int) -> bool:
        """Tell whether levels from `low` to `high` begin in one inference and end in a later one.

        So does the wait of a ring's writer, whose first rounds take slots of the inference before.
        """
        return low + self.lag(high) * self.period < 1


class Timeline:
    """A timeline holds the steps and the counters of some code, while passes change them."""

    def __init__(self, code: isa.Code) -> None:
        self.source = code
        self.queues: list[list[Step]] = []
        self.lengths: list[int] = []
        self._blocks = count()
        for queue in code.queues:
            self._add(queue)
        self.steps = [step for steps in self.queues for step in steps]
        self.tracks: dict[int, Track] = {}
        self.set_periods({number: counter.period for number, counter in enumerate(code.counters)})

    def _add(self, queue: isa.Queue) -> None:
        steps: list[Step] = []
        loops: list[tuple[int, int, int]] = []  # each one's count, first position and first step
        position = shared = block = 0
        counters = self.source.counters
        for item in queue.body:
            if not loops:
                block = next(self._blocks)
            if isinstance(item, isa.Loop):
                loops.append((item.count, position, len(steps)))
            elif isinstance(item, isa.End):
                rounds, start, first = loops.pop()
                for step in steps[first:]:
                    step.strides.insert(0, position - start)
                position = start + rounds * (position - start)
                shared = min(shared, len(loops))
            else:
                counts = tuple(rounds for rounds, _, _ in loops)
                waits = [
                    Wait(x.counter, plus(x.value, -counters[x.counter].start)) for x in item.waits
                ]
                signals = [
                    Signal(x.counter, plus(x.value, -counters[x.counter].start), x.last)
                    for x in item.signals
                ]
                steps.append(
                    Step(
                        item, len(self.queues), block, counts, shared, position, [], waits, signals
                    )
                )
                position, shared = position + 1, len(loops)
        self.queues.append(steps)
        self.lengths.append(position)

    def set_periods(self, periods: dict[int, int]) -> None:
        """Make the tracks anew from the steps' signals, as a pass must that has changed them."""
        signals = defaultdict(list)
        for step in self.steps:
            for signal in step.signals:
                signals[signal.counter].append((step, signal))
        self.tracks = {number: Track(periods[number], signals[number]) for number in signals}

    def waiters(self) -> dict[int, list[tuple[Step, Wait]]]:
        """Return the waits on each counter that has any."""
        waiters = defaultdict(list)
        for step in self.steps:
            for wait in step.waits:
                waiters[wait.counter].append((step, wait))
        return dict(waiters)

    def reaches(self, counter: int, level: int) -> tuple[int, int]:
        """Return the queue and the position at which a counter reaches a level."""
        track = self.tracks[counter]
        position = track.rises.positions[track.rise(level)]
        return track.queue, position - track.lag(level) * self.lengths[track.queue]

    def latest_source(self, step: Step, wait: Wait) -> tuple[int, int]:
        """Return the queue and the last position that a wait needs, in any round."""
        return self.reaches(wait.counter, span(wait.value, step.counts)[1])

    def code(self) -> isa.Code:
        """Return the code as it now stands, with its counters numbered without gaps."""
        numbers = {old: new for new, old in enumerate(sorted(self.tracks))}
        steps = iter(self.steps)

        def current(item: isa.Instruction) -> isa.Instruction:
            if isinstance(item, isa.Loop | isa.End):
                return item
            step = next(steps)
            return replace(
                step.instruction,
                waits=tuple(Wait(numbers[x.counter], x.value) for x in step.waits),
                signals=tuple(Signal(numbers[x.counter], x.value, x.last) for x in step.signals),
            )

        return replace(
            self.source,
            counters=tuple(Counter(self.tracks[number].period) for number in numbers),
            queues=tuple(replace(q, body=tuple(map(current, q.body))) for q in self.source.queues),
        )
