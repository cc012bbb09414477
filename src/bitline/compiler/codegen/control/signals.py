"""Dropping the counters that say what another says, and the signals that nobody waits for."""

from bisect import bisect_left
from collections import defaultdict

import numpy as np

from bitline.compiler.codegen.control.affine import times
from bitline.compiler.codegen.control.timeline import Step, Timeline, Track
from bitline.hardware.isa.operands import Affine, Signal, Wait
from bitline.hardware.isa.spans import span


def _is_multiple(fine: Track, coarse: Track) -> bool:
    """Tell whether one counter reaches some multiple of each level just when another does."""
    factor, rest = divmod(fine.period, coarse.period)
    if rest or fine.top != fine.period or coarse.top != coarse.period:
        return False
    highs = np.array(coarse.rises.levels)
    lows = np.append(0, highs[:-1]) + 1
    rises = np.searchsorted(fine.rises.levels, factor * np.stack([lows, highs]))
    return bool((np.take(fine.rises.positions, rises) == coarse.rises.positions).all())


def _translated(value: Affine, old: Track, new: Track) -> Affine | None:
    """Return the value on another counter that ends a wait at the same moments, if there is one."""
    if value.steps:
        return times(value, new.period // old.period) if _is_multiple(new, old) else None
    position = old.rises.positions[old.rise(value.constant)]
    rise = bisect_left(new.rises.positions, position)
    if new.rises.positions[rise] != position:
        return None
    return Affine(new.rises.levels[rise] - old.lag(value.constant) * new.period)


def merge_alike(timeline: Timeline) -> None:
    """Move all waits of a counter to another that the same step signals, where that is exact.

    A MATMUL that takes a tile and gives a tile in each round needs only one counter for both.
    """
    tracks, waiters = timeline.tracks, timeline.waiters()
    kept: dict[tuple[int, int], list[int]] = defaultdict(list)
    finest_first = sorted(waiters, key=lambda n: (-len(tracks[n].rises.levels), -tracks[n].period))
    for number in finest_first:
        track = tracks[number]
        ending_together = kept[track.queue, track.rises.positions[-1]]
        for other in ending_together:
            values = [_translated(wait.value, track, tracks[other]) for _, wait in waiters[number]]
            if all(values):
                for (step, wait), value in zip(waiters[number], filter(None, values)):
                    step.waits[step.waits.index(wait)] = Wait(other, value)
                break
        else:
            ending_together.append(number)


def _awaited(track: Track, waits: list[tuple[Step, Wait]]) -> set[int]:
    """Return the rises of a counter that may end one of its waits."""
    rises: set[int] = set()
    for low, high in {span(wait.value, step.counts) for step, wait in waits}:
        if track.wraps(low, high):
            return set(range(len(track.rises.levels)))
        rises.update(range(track.rise(low), track.rise(high) + 1))
    return rises


def drop_unheard(timeline: Timeline) -> None:
    """Drop the signals that end no wait. One that matters only at its end loses its loop terms."""
    for step in timeline.steps:
        step.signals = []
    for number, waits in timeline.waiters().items():
        track = timeline.tracks[number]
        first_heard: dict[int, int] = {}
        for rise in sorted(_awaited(track, waits)):
            first_heard.setdefault(track.rises.signals[rise], rise)
        for which, rise in first_heard.items():
            step, signal = track.signals[which]
            if track.rises.positions[rise] == step.last:
                every_loop = tuple(range(len(step.counts)))
                signal = Signal(number, Affine(track.rises.levels[rise]), every_loop)
            step.signals.append(signal)
    timeline.set_periods({number: track.period for number, track in timeline.tracks.items()})
