"""Giving one of the chip's counters to several tracks in turn, as a register holds several values.

A track continues from the level at which the one before it stopped, and the counter's period is
the sum of theirs. Waits keep their meaning, but for one kind. The first rounds of a ring's writer
ask for levels of 0 and below, which meant the inference before and now mean the track before. That
costs nothing if that track is sure to be over by then. Otherwise the writer is held up, so this is
done only when counters run short, and with tracks as far apart as the limit allows.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from bitline.compiler.codegen.control.affine import plus
from bitline.compiler.codegen.control.precedence import Clocks, turns
from bitline.compiler.codegen.control.timeline import Timeline
from bitline.errors import DoesNotFit
from bitline.hardware.isa.census import home_core
from bitline.hardware.isa.operands import Signal, Wait
from bitline.hardware.isa.spans import span

_NEVER = 1 << 50


@dataclass(frozen=True)
class _Life:
    """This is the live range of a track, in positions of its queue and in turns."""

    number: int
    queue: int
    first: int
    last: int
    last_turn: int
    # These two are for the waits that reach back to the track before, if it has any.
    known_done: int  # the last position that is sure to have run before any of them begins
    first_turn: int
    is_alone: bool  # it has such waits, and stops short of its period


def _lives(timeline: Timeline, clocks: Clocks) -> Iterator[_Life]:
    turn_of = turns(timeline)
    for number, waits in timeline.waiters().items():
        track = timeline.tracks[number]
        known_done = first_turn = _NEVER
        is_alone = False
        for step, wait in waits:
            low, high = span(wait.value, step.counts)
            if track.wraps(low, high):
                is_alone |= track.top < track.period
                if track.lag(high) == 0:
                    known_done = min(known_done, int(clocks.at_start(step)[track.queue]))
                    first_turn = min(first_turn, turn_of[step.block])
        first = min(step.first for step, _ in track.signals)
        final = max((step for step, _ in track.signals), key=lambda step: step.last)
        ends = final.last, turn_of[final.block]
        yield _Life(number, track.queue, first, *ends, known_done, first_turn, is_alone)


def _packed(
    lives: list[_Life], lengths: list[int], turn_count: int, least_turns: int, most: int
) -> list[list[_Life]] | None:
    """Return the tracks of each counter, or None if they take more than `most` counters.

    A track follows another if that costs nothing, or if they lie `least_turns` apart.
    """

    def distance(before: _Life, after: _Life, inferences: int) -> int:
        if before.last - inferences * lengths[before.queue] <= after.known_done:
            return _NEVER
        return after.first_turn + inferences * turn_count - before.last_turn

    by_queue: dict[int, list[list[_Life]]] = defaultdict(list)
    used = 0
    for life in lives:
        # The first track of a counter follows its last, of the inference before.
        choices = [
            (min(distance(tracks[-1], life, 0), distance(life, tracks[0], 1)), tracks)
            for tracks in by_queue[life.queue]
            if tracks[-1].last < life.first and not (life.is_alone or tracks[-1].is_alone)
        ]
        # Of counters that cost the same, the one freed last leaves the better ones to others.
        best = max(choices, key=lambda choice: (choice[0], choice[1][-1].last), default=None)
        if best and best[0] >= least_turns:
            best[1].append(life)
        elif (used := used + 1) > most:
            return None
        else:
            by_queue[life.queue].append([life])
    return [tracks for counters in by_queue.values() for tracks in counters]


def _fitted(
    lives: list[_Life], lengths: list[int], turn_count: int, limit: int
) -> list[list[_Life]]:
    """Return the tracks of each of a core's counters, with the least loss of overlap that fits.

    If nothing fits, they are as few counters as can be.
    """
    least_turns = _NEVER
    while least_turns > 1:
        if counters := _packed(lives, lengths, turn_count, least_turns, limit):
            return counters
        least_turns = min(least_turns * 2 // 3, turn_count)
    return _packed(lives, lengths, turn_count, 1, len(lives)) or []


def share_counters(timeline: Timeline, clocks: Clocks, limit: int) -> None:
    """Put the tracks of each core on at most `limit` counters, or raise DoesNotFit."""
    lives = sorted(_lives(timeline, clocks), key=lambda life: life.first)
    turn_count = 1 + max((life.last_turn for life in lives), default=0)
    by_core = defaultdict(list)
    for life in lives:
        by_core[home_core(timeline.source.queues[life.queue])].append(life)
    fitted = {core: _fitted(x, timeline.lengths, turn_count, limit) for core, x in by_core.items()}
    needed, core = max(((len(counters), core) for core, counters in fitted.items()), default=(0, 0))
    if needed > limit:
        raise DoesNotFit(
            f"core {core} needs {needed} counters, and the chip has {limit} (control.counters)",
            {"control.counters": needed},
        )
    places: dict[int, tuple[int, int]] = {}  # each track's counter, and the level it starts from
    periods: dict[int, int] = {}
    for tracks in (tracks for core in sorted(fitted) for tracks in fitted[core]):
        counter, level = len(periods), 0
        for life in tracks:
            places[life.number] = counter, level
            track = timeline.tracks[life.number]
            level += track.period if life.is_alone else track.top
        periods[counter] = level
    for step in timeline.steps:
        for index, wait in enumerate(step.waits):
            track, (counter, level) = timeline.tracks[wait.counter], places[wait.counter]
            lag = track.lag(span(wait.value, step.counts)[1])
            shift = level - lag * (periods[counter] - track.period)
            step.waits[index] = Wait(counter, plus(wait.value, shift))
        for index, signal in enumerate(step.signals):
            counter, level = places[signal.counter]
            step.signals[index] = Signal(counter, plus(signal.value, level), signal.last)
    timeline.set_periods(periods)
