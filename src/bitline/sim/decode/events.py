"""One inference with its loops unrolled, and each wait traced to the signal that ends it.

A counter has one writer and only rises, so that signal is the same whatever the order of engines.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.errors import Fault
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Signal, Wait
from bitline.sim.decode.tables import CAP, FIRST_LOOP, OFFSET, AffineTable, Decoded

NEVER = -(1 << 40)  # the lag of a wait that no signal ends


class Events(NamedTuple):
    """The events of one inference, numbered queue by queue.

    With E events in all, event e of inference n is also known as n * E + e.
    """

    step: Array
    rounds: Array  # of each loop around it
    queue: Array
    queue_start: Array  # the first event of each queue, and then E
    wait_start: Array  # the first wait of each event, and then their number
    wait_event: Array  # the event whose signal ends it
    wait_lag: Array  # how many inferences earlier that event is
    wait_counter: Array
    wait_value: Array


def _ranges(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Lay ranges end to end, and return each element's range and its value."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) + (starts - np.cumsum(lengths) + lengths)[owner]


def _positions(queue: isa.Queue, depth: int) -> tuple[list[tuple[int, list[int]]], int]:
    """Return each step's first place and loop periods in the unrolled queue, and its length."""
    placed: list[tuple[int, list[int]]] = []
    loops: list[tuple[int, int, int]] = []
    length = 0
    for step in queue.body:
        if isinstance(step, isa.Loop):
            loops.append((step.count, length, len(placed)))
        elif isinstance(step, isa.End):
            count, start, first = loops.pop()
            for _, periods in placed[first:]:
                periods[len(loops)] = length - start
            length = start + count * (length - start)
        else:
            placed.append((length, [0] * depth))
            length += 1
    return placed, length


class _Unrolled(NamedTuple):
    """Events listed step by step, where those of a step are next to each other."""

    first: Array
    total: Array
    counts: Array
    rounds: Array
    event: Array


def unroll(program: Decoded) -> Events:
    """Unroll every loop into events, and find the signal that ends each wait."""
    depth = program.tables.affines.shape[1] - FIRST_LOOP
    queue_start, starts, periods = [0], [], []
    for queue in program.binary.code.queues:
        placed, length = _positions(queue, depth)
        starts += [queue_start[-1] + start for start, _ in placed]
        periods += [period for _, period in placed]
        queue_start.append(queue_start[-1] + length)
    padded = [step.counts + (1,) * (depth - len(step.counts)) for step in program.steps]
    counts = np.array(padded, np.int64).reshape(-1, depth)
    total = np.array([prod(step.counts) for step in program.steps], np.int64)
    step, rest = _ranges(np.zeros_like(total), total)
    index = np.empty((len(step), depth), np.int64)
    for loop in reversed(range(depth)):
        rest, index[:, loop] = np.divmod(rest, counts[step, loop])
    offsets = np.einsum("ij,ij->i", index, np.array(periods, np.int64).reshape(-1, depth)[step])
    event = np.array(starts, np.int64)[step] + offsets
    unrolled = _Unrolled(np.cumsum(total) - total, total, counts, index, event)
    waiter, *waits = _resolve(program, unrolled)
    by_event, by_waiter = np.argsort(event), np.argsort(waiter, kind="stable")
    return Events(
        step[by_event],
        index[by_event],
        np.repeat(np.arange(len(queue_start) - 1), np.diff(queue_start)),
        np.array(queue_start),
        np.searchsorted(waiter[by_waiter], np.arange(len(event) + 1)),
        *(column[by_waiter] for column in waits),
    )


def _instances(syncs: list[tuple[int, Wait | Signal]], unrolled: _Unrolled) -> list[Array]:
    """Return the sync, event, counter and value of each time that a wait or a signal acts."""
    depth = unrolled.rounds.shape[1]
    affines = AffineTable(depth)
    rows = [(step, sync.counter, affines.add(sync.value)) for step, sync in syncs]
    step, counter, affine = np.array(rows, np.int64).reshape(-1, 3).T
    table = affines.array()[affine]
    last = np.zeros((len(syncs), depth), bool)
    for row, (_, sync) in zip(last, syncs):
        row[list(getattr(sync, "last", ()))] = True
    # A wait that no loop changes need only be met the first time.
    is_wait = np.array([isinstance(sync, Wait) for _, sync in syncs], bool)
    once = is_wait & ~table[:, FIRST_LOOP:].any(axis=1)
    owner, place = _ranges(unrolled.first[step], np.where(once, 1, unrolled.total[step]))
    acts = np.ones(len(owner), bool)
    value = table[owner, OFFSET]
    for loop in range(depth):
        index = unrolled.rounds[place, loop]
        value += table[owner, FIRST_LOOP + loop] * index
        acts &= ~last[owner, loop] | (index == unrolled.counts[step[owner], loop] - 1)
    value = np.minimum(value, table[owner, CAP])
    return [column[acts] for column in (owner, unrolled.event[place], counter[owner], value)]


def _resolve(program: Decoded, unrolled: _Unrolled) -> list[Array]:
    """Trace waits to signals.

    Returns the waiting events, and then the columns of Events that describe a wait.
    """
    steps = list(enumerate(step.instruction for step in program.steps))
    counters = program.binary.code.counters
    period, start = np.array([(c.period, c.start) for c in counters], np.int64).reshape(-1, 2).T
    _, event, counter, value = _instances([(i, s) for i, x in steps for s in x.signals], unrolled)
    if len(over := np.flatnonzero(value > (period + start)[counter])):
        raise Fault(f"c{counter[over[0]]} rises by more than its period in one inference")
    # With the counters' ranges laid end to end, one search serves them all.
    floor = np.cumsum(period + 1) - (period + 1) - start
    order = np.lexsort((event, counter))
    level = np.maximum.accumulate((np.maximum(value, start[counter]) + floor[counter])[order])
    top = start - 1
    np.maximum.at(top, counter, np.maximum(value, start[counter]))
    signaller = np.append(event[order], 0)

    wait, waiter, counter, value = _instances([(i, w) for i, x in steps for w in x.waits], unrolled)
    lag = (top[counter] - value) // period[counter]
    reached = np.maximum(value + lag * period[counter], start[counter])
    source = signaller[np.searchsorted(level, reached + floor[counter])]
    lag[top[counter] < start[counter]] = NEVER
    fresh = np.ones(len(wait), bool)
    fresh[1:] = (wait[1:] != wait[:-1]) | (source[1:] != source[:-1]) | (lag[1:] != lag[:-1])
    return [column[fresh] for column in (waiter, source, lag, counter, value)]
