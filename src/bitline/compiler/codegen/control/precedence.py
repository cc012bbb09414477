"""Which steps are sure to come before which, and one order in which all can run."""

from bisect import bisect_right
from collections import defaultdict

import numpy as np

from bitline._base.types import Array
from bitline.compiler.codegen.control.timeline import Step, Timeline

_UNKNOWN = -(1 << 40)


class Clocks:
    """A clock gives, for each queue, the last position that is sure to have run by some moment.

    Clocks are kept only for each step's first and last round, so their cost does not grow with the
    loops. A round in between counts as knowing no more than the last moment that has a clock.
    """

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._lengths = np.array(timeline.lengths)
        self._positions: list[list[int]] = []
        self._sources: list[list[list[tuple[int, int]]]] = []
        for steps in timeline.queues:
            sources = {}
            for step in steps:
                sources[step.last] = [timeline.latest_source(step, wait) for wait in step.waits]
                if step.first < step.last:
                    sources[step.first] = [
                        timeline.reaches(wait.counter, wait.value.at(())) for wait in step.waits
                    ]
            self._positions.append(sorted(sources))
            self._sources.append([sources[position] for position in self._positions[-1]])
        unknown = np.full(len(timeline.queues), _UNKNOWN)
        self._clocks = [[unknown] * len(positions) for positions in self._positions]
        order = self._order()
        for _ in range(2):  # the second lap learns from the inference before
            for queue, moment in order:
                clock = self.after(queue, self._positions[queue][moment] - 1)
                for source in self._sources[queue][moment]:
                    np.maximum(clock, self.after(*source), out=clock)
                self._clocks[queue][moment] = clock

    def _moment(self, queue: int, position: int) -> int:
        return bisect_right(self._positions[queue], position) - 1

    def _order(self) -> list[tuple[int, int]]:
        """Return the moments of all queues, each after those that it waits for."""
        order = []
        done = [0] * len(self._positions)
        for root, positions in enumerate(self._positions):
            wanted = {root: len(positions)}  # a stack of queues, with the moments needed of each
            while wanted:
                queue = next(reversed(wanted))
                if done[queue] >= wanted[queue]:
                    del wanted[queue]
                    continue
                for other, position in self._sources[queue][done[queue]]:
                    # A queue that is on the stack means a deadlock, which the virtual chip reports.
                    if other not in wanted and self._moment(other, position) >= done[other]:
                        wanted[other] = self._moment(other, position) + 1
                        break
                else:
                    order.append((queue, done[queue]))
                    done[queue] += 1
        return order

    def after(self, queue: int, position: int) -> Array:
        """Return a new clock, of the moment at which a queue has run a position."""
        inference, within = divmod(position, self._timeline.lengths[queue])
        clock = self._clocks[queue][self._moment(queue, within)]
        clock = clock + inference * self._lengths if inference else clock.copy()
        clock[queue] = position
        return clock

    def at_start(self, step: Step) -> Array:
        """Return the clock of a step's first round, once its waits are over."""
        return self._clocks[step.queue][self._moment(step.queue, step.first)]


def _needs(timeline: Timeline) -> dict[int, list[int]]:
    """Return for each block those that it waits for or follows, within one inference."""
    firsts = [[step.first for step in steps] for steps in timeline.queues]
    needs = defaultdict(list)
    for steps in timeline.queues:
        for before, step in zip([steps[0], *steps], steps):
            needs[step.block].append(before.block)
            for queue, position in (timeline.latest_source(step, wait) for wait in step.waits):
                if position >= 0:
                    source = timeline.queues[queue][bisect_right(firsts[queue], position) - 1]
                    needs[step.block].append(source.block)
    return needs


def turns(timeline: Timeline) -> dict[int, int]:
    """Number the blocks in an order in which they could run, layer by layer.

    Blocks that wait for each other, as the two sides of a ring do, share a turn. So new waits
    cannot deadlock as long as each is for an earlier turn. The turns are the strongly connected
    components of the blocks, as Gabow's path-based search finds them.
    """
    needs = _needs(timeline)
    turn_of: dict[int, int] = {}
    path: list[int] = []  # the blocks that were seen and have no turn yet
    places: dict[int, int] = {}
    boundaries: list[int] = []  # the places on the path at which a component begins
    turn = 0
    roots = [step.block for step in sorted(timeline.steps, key=lambda x: x.instruction.layer)]
    stack = [(-1, iter(roots))]
    while stack:
        block, others = stack[-1]
        other = next(others, None)
        if other is None:
            stack.pop()
            if stack and boundaries[-1] == places[block]:
                turn_of |= dict.fromkeys(path[places[block] :], turn)
                del path[boundaries.pop() :]
                turn += 1
        elif other not in places:
            places[other] = len(path)
            boundaries.append(len(path))
            path.append(other)
            stack.append((other, iter(needs[other])))
        elif other not in turn_of:
            while boundaries[-1] > places[other]:
                boundaries.pop()
    return turn_of
