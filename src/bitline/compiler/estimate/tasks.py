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


@dataclass(eq=False)
class Task:
    """A step takes `period` cycles, or longer if the resources that it demands are taken."""

    steps: int
    period: float
    demands: dict[Resource, float]  # of one step
    tail: float = 0  # from the end of a step until its results have arrived
    waits: list[Wait] = field(default_factory=list)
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


def run(tasks: Sequence[Task]) -> bool:
    """Give every step its time. Return False if some wait for each other in a circle."""
    free: dict[Resource, float] = defaultdict(float)
    sleepers: dict[Task, list[int]] = defaultdict(list)
    woken = list(range(len(tasks)))
    ready: list[tuple[float, int]] = []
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
        end = start + task.period
        for resource, cycles in task.demands.items():
            free[resource] = served = max(free[resource], start) + cycles
            end = max(end, served)
        if not task.ends:
            task.start = start
            task.waits = [wait for wait in task.waits if len(wait.steps) > 1]
        task.ends.append(end)
        woken = sleepers.pop(task, [])
        if len(task.ends) < task.steps:
            woken.append(number)
