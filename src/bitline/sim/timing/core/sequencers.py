"""Sequencers in the timeline. Each reads the phrases of its queues, a word in a cycle."""

from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.words.pipeline import SIGNALS_AHEAD, TURN_CYCLES
from bitline.sim.decode.tables import CAP, FIRST_LOOP, OFFSET
from bitline.sim.native import kernel
from bitline.sim.timing.core import phrases as p
from bitline.sim.timing.core.engines import HOST, NEVER, Engines

_AWAKE, _FINISHED = -1, -2  # in the place of the counter that a queue sleeps on
_JOB, _COUNTER, _VALUE, _SINCE = range(4)  # the columns of a signal that is held


class Queues(NamedTuple):
    phrase: Array
    rounds: Array
    counts: Array  # of the loops that it is in
    inference: Array
    job: Array  # its next, counted within an inference
    first_job: Array
    awaited: Array


class Sequencers(NamedTuple):
    acts: Array  # when its phrase's last word runs, or it picks a queue
    queue: Array  # that it runs, or last ran
    is_active: Array
    had_turn: Array
    last_job: Array
    signals: Array  # in a ring
    pushed: Array
    raised: Array
    raises_from: Array  # it raises one in a cycle
    counters: Array


def new_queues(phrases: p.Phrases, first_jobs: Array) -> Queues:
    count, depth = len(phrases.first), phrases.affines.shape[1] - FIRST_LOOP
    rounds, counts = np.zeros((2, count, depth), np.int64)
    inference, awaited = np.zeros(count, np.int64), np.full(count, _AWAKE)
    return Queues(
        phrases.first.copy(), rounds, counts, inference, first_jobs.copy(), first_jobs, awaited
    )


def new_sequencers(phrases: p.Phrases, count: int) -> Sequencers:
    arrays = {name: np.zeros(count, np.int64) for name in Sequencers._fields}
    arrays |= {"acts": np.ones(count), "queue": np.full(count, -1), "raises_from": np.zeros(count)}
    signals = np.zeros((count, SIGNALS_AHEAD, _SINCE + 1), np.int64)
    return Sequencers(**arrays | {"signals": signals, "counters": phrases.counters.copy()})


@kernel
def _next_awake(phrases: p.Phrases, queues: Queues, sequencer: int, after: int) -> int:
    """Return a sequencer's next queue that is awake, going round, or -1."""
    count = len(queues.awaited)
    for place in range(after + 1, after + 1 + count):
        if (
            phrases.sequencer[place % count] == sequencer
            and queues.awaited[place % count] == _AWAKE
        ):
            return place % count
    return -1


@kernel
def _value(phrases: p.Phrases, queues: Queues, queue: int, phrase: Array) -> int:
    affine = phrases.affines[phrase[p.VALUE]]
    value = affine[OFFSET]
    for loop in range(queues.rounds.shape[1]):
        value += affine[FIRST_LOOP + loop] * queues.rounds[queue, loop]
    return int(min(value, affine[CAP]) + queues.inference[queue] * phrase[p.PERIOD])


@kernel
def _is_signalled(queues: Queues, queue: int, last: int) -> bool:
    for loop in range(queues.rounds.shape[1]):
        if last >> loop & 1 and queues.rounds[queue, loop] + 1 < queues.counts[queue, loop]:
            return False
    return True


@kernel
def nudge(state: Sequencers, sequencer: int, time: float) -> None:
    """Let a sequencer that stands still look again."""
    if state.acts[sequencer] == NEVER:
        state.acts[sequencer] = time


@kernel
def _held_until(
    phrases: p.Phrases,
    queues: Queues,
    state: Sequencers,
    engines: Engines,
    sequencer: int,
    now: float,
) -> float:
    """Return `now` if the phrase can end, or else when to look again. Its queue may be left."""
    queue = state.queue[sequencer]
    phrase = phrases.table[queues.phrase[queue]]
    kind, leaves = phrase[p.KIND], False
    if kind == p.WAIT and state.counters[phrase[p.TARGET]] < _value(phrases, queues, queue, phrase):
        queues.awaited[queue], leaves = phrase[p.TARGET], True
    if kind == p.BODY and state.had_turn[sequencer]:
        leaves = _next_awake(phrases, queues, sequencer, queue) != queue
    if leaves:
        state.is_active[sequencer] = 0
        return now + 1
    if kind == p.BODY and engines.pending[sequencer] >= 0:
        return NEVER
    if kind == p.BODY and sequencer == HOST:  # the host asks for a turn once its last has ended
        is_busy = engines.served[HOST] < engines.taken[HOST]
        return NEVER if is_busy else max(now, float(engines.drained[HOST]) + TURN_CYCLES)
    is_full = state.pushed[sequencer] - state.raised[sequencer] == SIGNALS_AHEAD
    return NEVER if kind == p.SIGNAL and is_full else now


@kernel
def _follow(queues: Queues, queue: int, phrase: Array, inferences: int) -> int:
    """Move a queue past a phrase, and return the cycles that a jump loses."""
    kind, loop = phrase[p.KIND], phrase[p.TARGET]
    queues.phrase[queue] += 1
    if kind == p.LOOP:
        queues.rounds[queue, loop], queues.counts[queue, loop] = 0, phrase[p.VALUE]
    elif kind == p.END and queues.rounds[queue, loop] + 1 < queues.counts[queue, loop]:
        queues.rounds[queue, loop] += 1
        queues.phrase[queue] = phrase[p.VALUE]
        return 1
    elif kind == p.FINISH:
        queues.inference[queue] += 1
        queues.phrase[queue], queues.job[queue] = phrase[p.VALUE], queues.first_job[queue]
        return 1
    elif kind == p.LAUNCH and queues.inference[queue] == inferences:
        queues.awaited[queue] = _FINISHED
    return 0


@kernel
def act(
    phrases: p.Phrases,
    queues: Queues,
    state: Sequencers,
    engines: Engines,
    sequencer: int,
    now: float,
    sizes: tuple[int, int],
) -> None:
    """Pick a queue, or end a phrase. `sizes` are the inferences, and the jobs of each."""
    queue, lost = state.queue[sequencer], 1
    if not state.is_active[sequencer]:
        queue = _next_awake(phrases, queues, sequencer, queue)
        if queue < 0:
            state.acts[sequencer] = NEVER
            return
        state.queue[sequencer], state.is_active[sequencer], state.had_turn[sequencer] = queue, 1, 0
    else:
        state.acts[sequencer] = _held_until(phrases, queues, state, engines, sequencer, now)
        if state.acts[sequencer] > now:
            return
        phrase = phrases.table[queues.phrase[queue]]
        if phrase[p.KIND] == p.START:
            job = queues.inference[queue] * sizes[1] + queues.job[queue]
            engines.pending[sequencer], engines.pending_since[sequencer] = job, now + 1
            state.last_job[sequencer], state.had_turn[sequencer] = job, 1
            queues.job[queue] += 1
        elif phrase[p.KIND] == p.SIGNAL and _is_signalled(queues, queue, phrase[p.LAST]):
            held = state.signals[sequencer, state.pushed[sequencer] % SIGNALS_AHEAD]
            held[_JOB], held[_COUNTER] = state.last_job[sequencer], phrase[p.TARGET]
            held[_VALUE], held[_SINCE] = _value(phrases, queues, queue, phrase), now + 1
            state.pushed[sequencer] += 1
        lost = _follow(queues, queue, phrase, sizes[0])
        if queues.awaited[queue] == _FINISHED:
            state.is_active[sequencer], state.acts[sequencer] = 0, now + 1
            return
    state.acts[sequencer] = now + lost + phrases.table[queues.phrase[queue], p.WORDS]


@kernel
def raise_time(state: Sequencers, sequencer: int, done: Array) -> float:
    """Return when the oldest signal that a sequencer holds shows in its counter."""
    if state.pushed[sequencer] == state.raised[sequencer]:
        return NEVER
    held = state.signals[sequencer, state.raised[sequencer] % SIGNALS_AHEAD]
    return float(max(done[held[_JOB]], held[_SINCE], state.raises_from[sequencer]) + 1)


@kernel
def raise_counter(
    phrases: p.Phrases, queues: Queues, state: Sequencers, sequencer: int, now: float
) -> None:
    """Raise a counter, and wake each queue that sleeps on it, whatever value it waits for."""
    held = state.signals[sequencer, state.raised[sequencer] % SIGNALS_AHEAD]
    state.counters[held[_COUNTER]] = max(state.counters[held[_COUNTER]], held[_VALUE])
    state.raised[sequencer] += 1
    state.raises_from[sequencer] = now
    nudge(state, sequencer, now)
    for queue in range(len(queues.awaited)):
        if queues.awaited[queue] == held[_COUNTER]:
            queues.awaited[queue] = _AWAKE
            nudge(state, phrases.sequencer[queue], now + 1)
