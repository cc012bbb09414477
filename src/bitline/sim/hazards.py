"""The fault checks that need a run: stray accesses, reads of unwritten memory, and races.

Addresses do not depend on data, so one run without data checks every input, and since it tests
whether accesses are ordered and not how they fell, it checks every order of engines too.

Every instruction is taken to run, whatever its conditions. One that is skipped still waits and
signals, so no choice can add a race. What it would write may be read only under its conditions.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.errors import Fault
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Segment, State
from bitline.hardware.isa.validate import views
from bitline.sim.decode.events import Events
from bitline.sim.decode.order import schedule
from bitline.sim.decode.tables import (
    ARENA,
    BASE,
    DST,
    FLAG,
    GUARD,
    IMMEDIATE,
    ITEM,
    KEEP,
    PARENT,
    WORKING,
    Decoded,
    Tables,
    launched,
)
from bitline.sim.decode.walk import COUNT, OUTSIDE, RUNS, STRAYED, STRIDE, affine, run_list, walk
from bitline.sim.moves import equal_at_least, fill_with
from bitline.sim.native import allocating_kernel, entry, kernel, pointer, widest_vectors

_MAX_INFERENCES = 8  # bounds the time of the check
_KNOWN_SLOTS = 1 << 16
_FINE, _FULL, _STRAY, _UNWRITTEN, _SKIPPED, _RACE = range(6)
# Each byte has a state: its last writer and the reads since. Bytes with one history share one.
# Its guard is the one under which it is sure to be written.
_WRITER, _READER, _EARLIER, _STAMP, _NEXT, _GUARD = range(6)
_BLANK, _LOADED = range(2)  # the states of a byte before any event
_STATES_USED, _FLOWS_USED = range(2)  # the items of _Shadow.used
_PAIR, _FOLLOWED = range(2)  # the columns of _Shadow.known
_PRECEDES, _SEARCHED = range(2)  # the columns of _Shadow.reached
_HASH_FACTOR = 40503  # 2**16 over the golden ratio, which spreads pairs over the slots


class _Shadow(NamedTuple):
    """What the check remembers of each byte of memory, and of the order of events."""

    cells: Array  # the state of each byte of the working arena
    states: Array
    flows: Array  # pairs of a view, and a step that wrote what it read
    used: Array  # rows of states, and of flows
    time: Array  # each event's place in the order
    known: Array  # a cache: a pair of queues, and the last event of one that the other follows
    reached: Array  # for each queue: the last event known to precede, and the last one searched
    guards: Array  # of each step
    parents: Array  # of each guard
    in_state: Array  # whether each view looks into state, which an earlier launch may have written


@kernel
def _remember(known: Array, pair: int, number: int) -> None:
    """Note in the cache that one queue of a pair follows the other's event `number`."""
    slot = pair * _HASH_FACTOR % _KNOWN_SLOTS
    if known[slot, _PAIR] == pair:
        number = max(known[slot, _FOLLOWED], number)
    known[slot, _FOLLOWED] = number
    known[slot, _PAIR] = pair


@allocating_kernel
def _follows(events: Events, shadow: _Shadow, later: int, earlier: int) -> bool:
    """Return whether queue order and waits put one event after the other."""
    count, reached = len(events.step), shadow.reached
    later_queue, earlier_queue = events.queue[later % count], events.queue[earlier % count]
    pair = later_queue * len(reached) + earlier_queue
    slot = pair * _HASH_FACTOR % _KNOWN_SLOTS
    is_cached = shadow.known[slot, _PAIR] == pair and shadow.known[slot, _FOLLOWED] >= earlier
    if later_queue == earlier_queue or is_cached:
        return True
    reached[:] = -1
    reached[later_queue, _PRECEDES] = later
    pending = [later_queue]
    while pending and reached[earlier_queue, _PRECEDES] < earlier:
        queue = pending.pop()
        number, searched = reached[queue, _PRECEDES], reached[queue, _SEARCHED]
        reached[queue, _SEARCHED] = number
        while number > searched and shadow.time[number] > shadow.time[earlier]:
            inference, event = divmod(number, count)
            for wait in range(events.wait_start[event], events.wait_start[event + 1]):
                source = (inference - events.wait_lag[wait]) * count + events.wait_event[wait]
                signaller = events.queue[events.wait_event[wait]]
                if source > reached[signaller, _PRECEDES]:
                    reached[signaller, _PRECEDES] = source
                    pending.append(signaller)
            if event == events.queue_start[queue]:
                number += events.queue_start[queue + 1] - event - count
            number -= 1
    _remember(shadow.known, pair, reached[earlier_queue, _PRECEDES])
    return bool(reached[earlier_queue, _PRECEDES] >= earlier)


@kernel
def _implies(shadow: _Shadow, guard: int, other: int) -> bool:
    """Return whether one guard has all the conditions of another, and so holds only with it."""
    while guard > other:
        guard = shadow.parents[guard]
    return guard == other


@kernel
def _advance(
    events: Events, shadow: _Shadow, old: int, number: int, view: int, writes: bool
) -> tuple[int, int]:
    """Judge an access to bytes in a state.

    Returns a verdict, with their new state or the event that the access races.
    """
    states, used, count = shadow.states, shadow.used, len(events.step)
    if max(used[_STATES_USED], used[_FLOWS_USED]) >= len(states):
        return _FULL, 0
    if old == _BLANK and not writes:
        return _UNWRITTEN, 0
    writer, reader = states[old, _WRITER], states[old, _READER]
    guard = shadow.guards[events.step[number % count]]
    if not writes and not _implies(shadow, guard, states[old, _GUARD]):
        return _SKIPPED, writer
    is_ordered = writer < 0 or (writes and reader >= 0)  # then by the readers, which follow it
    if not is_ordered and not _follows(events, shadow, number, writer):
        return _RACE, writer
    # An instruction that reads what it overwrites only updates it, and may well be skipped. The
    # earlier writer's bytes then show through.
    is_update = writes and guard > 0 and reader == number
    if writer >= 0 and (is_update or not writes):
        shadow.flows[used[_FLOWS_USED], 0] = view
        shadow.flows[used[_FLOWS_USED], 1] = events.step[writer % count]
        used[_FLOWS_USED] += 1
    state = old
    while writes and states[state, _READER] >= 0:
        if not _follows(events, shadow, number, states[state, _READER]):
            return _RACE, states[state, _READER]
        state = states[state, _EARLIER]
    if reader >= 0 and events.queue[reader % count] == events.queue[number % count]:
        state = states[old, _EARLIER]  # a queue's last read stands for its earlier ones
    new = used[_STATES_USED]
    used[_STATES_USED] += 1
    states[new, _WRITER], states[new, _READER] = (number, -1) if writes else (writer, number)
    states[new, _EARLIER] = state
    is_kept = not writes or is_update or shadow.in_state[view]
    states[new, _GUARD] = states[old, _GUARD] if is_kept else guard
    return _FINE, new


@kernel
def _touch(
    events: Events, shadow: _Shadow, runs: int, item: int, number: int, view: int, stamp: int
) -> tuple[int, int, int]:
    """Check and record an access, which is a write if its `stamp` is negative."""
    widest_vectors()
    listing, states = pointer(runs, np.int64), shadow.states
    first_new, written = shadow.used[_STATES_USED], -1
    dense = listing[STRIDE] == item
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        if listing[run] == OUTSIDE:
            continue
        length = listing[run + 1] * item if dense else item
        for piece in range(1 if dense else listing[run + 1]):
            offset = listing[run] + piece * listing[STRIDE]
            done = 0
            while done < length:
                cells = pointer(shadow.cells.ctypes.data + 4 * (offset + done), np.int32)
                old = cells[0]
                alike = equal_at_least(length - done, cells, old)
                while done + alike < length and cells[alike] == old:
                    alike += 1
                if old < first_new:
                    if states[old, _STAMP] != stamp:
                        verdict, new = _advance(events, shadow, old, number, view, stamp < 0)
                        if verdict != _FINE:
                            return verdict, new, offset + done
                        if stamp < 0:  # a write leaves all its bytes with one history
                            is_alike = (
                                written >= 0 and states[written, _GUARD] == states[new, _GUARD]
                            )
                            new = written = written if is_alike else new
                        states[old, _STAMP], states[old, _NEXT] = stamp, new
                    fill_with(alike, cells, states[old, _NEXT])
                done += alike
    return _FINE, 0, 0


@entry
def _check(
    tables: Tables, events: Events, order: Array, shadow: _Shadow, runs: int
) -> tuple[int, int, int, int]:
    """Walk all accesses in order.

    Returns a verdict, the event at fault, the event that it races, and the byte.
    """
    count, stamp = len(events.step), 0
    for number in order:
        inference, event = divmod(number, count)
        step, index = events.step[event], events.rounds[event]
        for wait in range(events.wait_start[event], events.wait_start[event + 1]):
            source = events.wait_event[wait]
            pair = events.queue[event] * len(shadow.reached) + events.queue[source]
            _remember(shadow.known, pair, (inference - events.wait_lag[wait]) * count + source)
        keeps = affine(tables, tables.steps[step, KEEP], index) > 0
        for column in range(DST if keeps else DST + 1, FLAG + 2):  # the reads, and then the write
            view = tables.steps[step, DST if column > FLAG else column]
            if view < 0 or tables.views[view, ARENA] == IMMEDIATE:
                continue
            walk(tables, view, index, inference, 0, True, runs)
            if pointer(runs, np.int64)[STRAYED]:
                return _STRAY, number, 0, 0
            if tables.views[view, ARENA] == WORKING:
                stamp += 1
                signed = -stamp if column > FLAG else stamp
                item = tables.views[view, ITEM]
                verdict, other, offset = _touch(events, shadow, runs, item, number, view, signed)
                if verdict != _FINE:
                    return verdict, number, other, offset
    return _FINE, 0, 0, 0


@dataclass(frozen=True)
class Sharing:
    """What is the same for all samples of a batch, and so is computed and kept just once."""

    steps: Array
    views: Array
    feeds: dict[int, list[int]]  # for each step, those that read what it wrote


def _inferences_to_check(program: Decoded) -> int:
    """Return enough inferences for every ring to wrap from one inference into another."""
    rings = (view for step in program.steps for view in views(step.instruction) if view.ring)
    laps = max((-(-view.ring // view.shape[view.ring_axis]) for view in rings), default=1)
    return min(1 + laps, _MAX_INFERENCES)


def _new_shadow(program: Decoded, order: Array, capacity: int) -> _Shadow:
    cells = np.zeros(program.layout.working.size_bytes, np.int32)
    loaded: tuple[Segment | State, ...] = *program.binary.constants, *program.binary.state
    for part in loaded:
        if place := program.layout.working.place(part):
            cells[place] = _LOADED
    states = np.zeros((capacity, _GUARD + 1), np.int64)
    states[[_BLANK, _LOADED], :_EARLIER] = -1
    return _Shadow(
        cells,
        states,
        np.empty((capacity, 2), np.int64),
        np.array([2, 0]),
        np.argsort(order),
        np.full((_KNOWN_SLOTS, 2), -1),
        np.empty((len(program.binary.code.queues), 2), np.int64),
        program.tables.steps[:, GUARD].copy(),
        program.tables.guards[:, PARENT].copy(),
        _in_state(program),
    )


def check(program: Decoded, events: Events) -> Sharing:
    """Raises the program's first fault. A launch's parameters are tried at both their ends."""
    order = schedule(program, events, _inferences_to_check(program), "consumers", 0)
    flows = _flows(program, events, order)
    if limits := program.binary.code.launch:
        last = launched(program, [limit - 1 for limit in limits])
        flows = np.vstack([flows, _flows(last, events, order)])
    pairs = np.unique(flows[:, 0] * len(program.steps) + flows[:, 1])
    return _sharing(program, *np.divmod(pairs, max(len(program.steps), 1)))


def _flows(program: Decoded, events: Events, order: Array) -> Array:
    """Raise the first fault, or return pairs of a view and a step that wrote what it read."""
    runs = run_list(program.largest_view)
    verdict, capacity = _FULL, 4 * len(order) + 1024
    while verdict == _FULL:
        capacity *= 4
        shadow = _new_shadow(program, order, capacity)
        verdict, number, other, offset = _check(
            program.tables, events, order, shadow, runs.ctypes.data
        )

    def name(number: int) -> str:
        inference, event = divmod(number, len(events.step))
        step = program.steps[events.step[event]]
        rounds = "".join(
            f", i{i}={n}" for i, n in enumerate(events.rounds[event, : len(step.counts)])
        )
        return f"{step} in inference {inference}{rounds}"

    if verdict == _STRAY:
        raise Fault(f"access out of range: {name(number)} leaves the shape of a view with no fill")
    if verdict != _FINE:
        byte = program.layout.working.describe(offset)
        if verdict == _UNWRITTEN:
            raise Fault(f"read of unwritten memory: {name(number)} reads {byte}")
        if verdict == _SKIPPED:
            raise Fault(
                f"read of unwritten memory: {name(number)} reads {byte}, and may run when "
                f"{name(other)}, which writes it, is skipped"
            )
        raise Fault(f"race on {byte}: no wait puts {name(number)} after {name(other)}")
    return shadow.flows[: shadow.used[_FLOWS_USED]]


def _in_state(program: Decoded) -> Array:
    """Return whether each view looks into state."""
    places = (program.layout.working.place(state) for state in program.binary.state)
    bounds = [(place.start, place.stop) for place in places if place]
    spans = np.array(bounds, np.int64).reshape(-1, 2)
    views = program.tables.views
    begun, ended = (np.searchsorted(np.sort(ends), views[:, BASE], "right") for ends in spans.T)
    return np.asarray((views[:, ARENA] == WORKING) & (begun > ended))


def _sharing(program: Decoded, view: Array, writer: Array) -> Sharing:
    """Find what samples share.

    Data varies with the sample if it comes, by any path, from the host or from state.

    State may have been written by a launch with any parameters, which the check does not see.
    """
    operands = program.tables.steps[:, DST:]
    owner = np.nonzero(operands >= 0)[0]  # views are numbered step by step
    readers = defaultdict(list)
    for source, reader in zip(writer.tolist(), owner[view].tolist()):
        readers[source].append(reader)
    varies = np.array([isinstance(step.instruction, isa.Write) for step in program.steps], bool)
    view_varies = _in_state(program)
    varies[owner[view_varies]] = True
    pending, feeds = np.flatnonzero(varies).tolist(), dict(readers)
    while pending:
        for reader in readers.pop(pending.pop(), []):
            varies[reader] = True
            pending.append(reader)
    view_varies[view[varies[writer]]] = True
    # Shared data that is read together with a sample's own must be written for every sample.
    written = operands[:, 0] >= 0
    is_guarded = program.tables.steps[owner[view], GUARD] > 0  # so that samples may take turns
    while True:
        view_varies[operands[written & varies, 0]] = True
        view_varies[view[is_guarded & varies[writer]]] = True
        if varies[mixed := writer[view_varies[view]]].all():
            return Sharing(~varies, ~view_varies, feeds)
        varies[mixed] = True
