"""Launches with parameters of their own, which overlap as far as the program's waits allow.

An engine takes a launch's parameters when it begins that launch, so the first chip of a chain may
be several launches ahead of the last.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa.instructions import Read, Write
from bitline.sim.decode.events import Events
from bitline.sim.decode.order import check_finished, run_queues
from bitline.sim.decode.tables import OPCODE, Decoded
from bitline.sim.timing.resources import Resources

_MOST_EVENTS = 1 << 22  # that are timed at once; the chips fall idle between such stretches
_ROUNDS = 3  # of which the first fills the chain, and the last drains it


class Launched(NamedTuple):
    parameters: Sequence[int]
    choices: Sequence[int] | None = None  # as the chip made them, or None for the stated ones


def _paced(program: Decoded, events: Events, lag: int) -> Events:
    """Let the host's first WRITE wait for the last READ of the launch that is `lag` earlier."""
    opcodes = program.tables.steps[events.step, OPCODE]
    writes, reads = (np.flatnonzero(opcodes == kind.opcode) for kind in (Write, Read))
    if not len(writes) or not len(reads):
        return events
    place, starts = events.wait_start[writes[0]], events.wait_start.copy()
    starts[writes[0] + 1 :] += 1
    return events._replace(
        wait_start=starts,
        wait_event=np.insert(events.wait_event, place, reads[-1]),
        wait_lag=np.insert(events.wait_lag, place, lag),
        wait_counter=np.insert(events.wait_counter, place, 0),
        wait_value=np.insert(events.wait_value, place, 0),
    )


def _ends(program: Decoded, events: Events, resources: Resources, tables: list[Array]) -> Array:
    use_start = np.append(resources.use_start, len(resources.names))
    _, _, done, progress = run_queues(
        events, len(tables), np.zeros(0, np.int64), np.vstack(tables), resources.uses, use_start
    )
    check_finished(program, events, done, progress)
    return np.asarray(done[:-1].reshape(len(tables), -1).max(axis=1, initial=1))


def ends_of(
    program: Decoded,
    events: Events,
    resources: Resources,
    tables: Iterable[Array],
    in_flight: int | None,
) -> Array:
    """Return the cycle at which each launch ends, given the table of its events' costs.

    A launch needs the result of the one that is `in_flight` before it. With 1, the chip is idle
    when it begins.
    """
    at_once = 1 if in_flight == 1 else max(_MOST_EVENTS // max(len(events.step), 1), in_flight or 1)
    events = _paced(program, events, in_flight) if in_flight else events
    coming, ends = iter(tables), [np.zeros(1, np.int64)]
    while stretch := list(islice(coming, at_once)):
        ends.append(ends[-1][-1] + _ends(program, events, resources, stretch))
    return np.concatenate(ends)[1:]


def round_cycles(
    program: Decoded, events: Events, resources: Resources, tables: list[Array]
) -> float:
    """Return the cycles of one round, in which each launch needs its own of the round before."""
    count = len(tables)
    if count == 1:
        return float(_ends(program, events, resources, tables)[0])
    ends = _ends(program, _paced(program, events, count), resources, tables * _ROUNDS)
    return float(ends[2 * count - 1] - ends[count - 1])
