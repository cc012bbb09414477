"""A coarse timeline: tasks of a few equal steps, which wait for each other and share resources."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bitline.compiler.estimate.transfers import Resource


class Wait(NamedTuple):
    """Each step of a task waits for one step of the `other`, or for none if that is negative."""

    other: Task
    steps: Sequence[int]  # it may be shorter than the task, whose later steps then do not wait
    lead: float = 0  # a step may start so many cycles before that one ends; if negative, after


class Demand(NamedTuple):
    """A step takes so many cycles of a resource, in so many turns."""

    resource: Resource
    cycles: float
    turns: float = 1


class LastSends(NamedTuple):
    """These take a task's last tile to other cores, often just when those send theirs too."""

    engine: Resource
    delay: float  # from the end of the last step
    transfers: Sequence[tuple[float, Sequence[Resource]]]  # the cycles and the links of each


@dataclass(eq=False)
class Task:
    """A step takes `period` cycles, or longer if the resources that it demands are taken."""

    steps: int
    period: float
    demands: list[Demand]
    tail: float = 0  # from the end of a step until its results have arrived
    waits: list[Wait] = field(default_factory=list)
    holds: Resource | None = None  # even while it waits for its other resources
    last_sends: LastSends | None = None
    start: float = 0
    ends: list[float] = field(default_factory=list)

    def after(self, other: Task, lead: float = 0) -> None:
        """Start only once another task has ended."""
        self.waits.append(Wait(other, (other.steps - 1,), lead))

    @property
    def done(self) -> float:
        return self.ends[-1] + self.tail


def _ready_time(task: Task) -> float | Task:
    """Return when a task's next step can start, or the task that must first go further."""
    step = len(task.ends)
    time = task.ends[-1] if step else 0.0
    for other, steps, lead in task.waits:
        if step < len(steps) and (needed := steps[step]) >= 0:
            if needed >= len(other.ends):
                return other
            if (end := other.ends[needed] - lead) > time:
                time = end
    return time


class _Use(NamedTuple):
    until: float
    turn_cycles: float
    is_held: bool = False


def _step_end(task: Task, start: float, uses: dict[Resource, list[_Use]]) -> float:
    """Take the resources for a step, and return when it ends.

    It waits for those who came before it, but only for one turn of theirs in each of its own.
    """
    end = start + task.period
    for resource, cycles, turns in task.demands:
        others = uses[resource] = [use for use in uses[resource] if use.until > start]
        served = start + cycles
        if others:
            in_turns = served + turns * sum(use.turn_cycles for use in others)
            served = max(use.until for use in others) + cycles
            end = max(end, min(served, in_turns))
        others.append(_Use(served, cycles / turns))
    for resource, _, turns in task.demands if task.holds else ():
        if resource == task.holds:
            until = max(uses[resource][-1].until, end)
            uses[resource][-1] = _Use(until, (end - start) / turns, is_held=True)
    return end


def _send_end(
    sends: LastSends,
    number: int,
    start: float,
    uses: dict[Resource, list[_Use]],
    free: dict[Resource, float],
) -> float:
    """Return when one of a task's last sends ends. It waits for a load, and then for its links."""
    cycles, links = sends.transfers[number]
    held = (use.turn_cycles for use in uses[sends.engine] if use.is_held and use.until > start)
    start += max(held, default=0) * (1 if number else 1 / 2)
    for link in links:
        free[link] = max(free.get(link, 0), start) + cycles
    return max([start + cycles, *(free[link] for link in links)])


def run(tasks: Sequence[Task]) -> bool:
    """Give every step its time. Return False if some wait for each other in a circle."""
    uses: dict[Resource, list[_Use]] = defaultdict(list)
    sleepers: dict[Task, list[int]] = defaultdict(list)
    woken = list(range(len(tasks)))
    ready: list[tuple[float, int]] = []
    sent: dict[int, int] = {}  # for each task that is at its last sends, how many are done
    free: dict[Resource, float] = {}  # when each link has done those
    while True:
        for number in woken:
            time = _ready_time(tasks[number])
            if isinstance(time, Task):
                sleepers[time].append(number)
            else:
                heapq.heappush(ready, (time, number))
        if not ready:
            return not sleepers
        start, number = heapq.heappop(ready)
        task = tasks[number]
        sends, woken = task.last_sends, []
        if sends and number in sent:
            end = _send_end(sends, sent[number], start, uses, free)
            sent[number] += 1
            if sent[number] < len(sends.transfers):
                heapq.heappush(ready, (end, number))
                continue
            end -= sends.delay + sum(cycles for cycles, _ in sends.transfers)  # those are its tail
        else:
            end = _step_end(task, start, uses)
            if not task.ends:
                task.start = start
                task.waits = [wait for wait in task.waits if len(wait.steps) > 1]
            if sends and len(task.ends) == task.steps - 1:
                sent[number] = 0
                heapq.heappush(ready, (end + sends.delay, number))
                continue
        task.ends.append(end)
        woken = sleepers.pop(task, [])
        if len(task.ends) < task.steps:
            woken.append(number)
