"""Dropping the waits that others imply. What comes before what stays exactly as it was."""

from collections import defaultdict

import numpy as np

from bitline._base.types import Array
from bitline.compiler.codegen.control.affine import step_of
from bitline.compiler.codegen.control.precedence import Clocks
from bitline.compiler.codegen.control.timeline import Step, Timeline
from bitline.hardware.isa.operands import Affine, Wait


def keep_latest(timeline: Timeline) -> None:
    """Of a step's waits that no loop changes, keep the latest for each other queue."""
    for step in timeline.steps:
        latest: dict[int, tuple[int, Wait]] = {}
        for wait in (wait for wait in step.waits if not wait.value.steps):
            level, track = wait.value.at(()), timeline.tracks[wait.counter]
            queue, position = timeline.reaches(wait.counter, level)
            if queue not in latest or latest[queue][0] < position:
                # A level that the counter jumps over between two inferences is its first rise.
                level = max(level, 1 - track.lag(level) * track.period)
                latest[queue] = position, Wait(wait.counter, Affine(level))
        step.waits = [wait for wait in step.waits if wait.value.steps]
        step.waits += (wait for _, wait in latest.values())


def drop_met_at_start(timeline: Timeline, clocks: Clocks) -> None:
    """Drop each wait that is over, for all rounds, by the time that its step first runs."""
    for step in (step for step in timeline.steps if step.waits):
        before = clocks.after(step.queue, step.first - 1)
        learns = {
            wait: clocks.after(*timeline.reaches(wait.counter, wait.value.at(())))
            for wait in step.waits
        }
        for wait in list(learns):
            queue, position = timeline.latest_source(step, wait)
            others = (clock for other, clock in learns.items() if other is not wait)
            if any(clock[queue] >= position for clock in (before, *others)):
                del learns[wait]
        step.waits = list(learns)


def _sources(timeline: Timeline, step: Step, wait: Wait) -> tuple[Array, Array]:
    """Return the positions at which a wait takes a new value, and those that it then needs."""
    unmoved = {loop: 0 for loop in range(len(step.counts)) if not step_of(wait.value, loop)}
    positions, levels = step.rounds(wait.value, unmoved)
    track = timeline.tracks[wait.counter]
    lags = (track.top - levels) // track.period
    rises = np.searchsorted(track.rises.levels, levels + lags * track.period)
    return positions, np.take(track.rises.positions, rises) - lags * timeline.lengths[track.queue]


def drop_met_each_round(timeline: Timeline) -> None:
    """Drop each wait that, in every round, asks no more of a queue than its loops already did.

    A step that needs three tiles from one queue of loads then waits only for the last of them.
    """
    rivals = defaultdict(list)
    for step in timeline.steps:
        for wait in step.waits if step.counts else ():
            rivals[step.block, timeline.tracks[wait.counter].queue].append((step, wait))
    for waits in (waits for waits in rivals.values() if len(waits) > 1):
        rounds = [_sources(timeline, step, wait) for step, wait in waits]
        positions, needed = map(np.concatenate, zip(*rounds))
        numbers = np.repeat(np.arange(len(waits)), [len(at) for at, _ in rounds])
        order = np.lexsort((-needed, positions))
        is_news = np.append(True, needed[order][1:] > np.maximum.accumulate(needed[order])[:-1])
        for number in set(range(len(waits))) - set(numbers[order[is_news]].tolist()):
            step, wait = waits[number]
            step.waits.remove(wait)
