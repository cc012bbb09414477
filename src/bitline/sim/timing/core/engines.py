"""Engines in the timeline. Each works off its jobs, at the pace that the ports leave it.

Time is not stepped by cycles. Between two events, an engine's share of a port is taken as even.
"""

from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.sim.native import kernel
from bitline.sim.timing.core import jobs as j

HOST, DMA, VECTOR, MATRIX = range(4)  # the sequencers, of which the matrix unit may have more
NEVER = 1e18
BACKLOG = 64  # jobs, of which no engine has so many under way
_NOTHING_LEFT = 1e-6
_SETTLING_ROUNDS = 3  # the vector and the matrix unit each slow the other


class Engines(NamedTuple):
    """Each array has an item for each engine. Jobs are numbered through all inferences."""

    pending: Array  # the job whose fields are ready, or -1
    pending_since: Array
    backlog: Array  # the jobs that it has taken, in a ring
    taken: Array  # how many so far
    served: Array
    left: Array  # the cycles of work that its oldest job still has
    vectors_left: Array
    begins: Array  # when that work can begin
    rate: Array
    free: Array  # when it could take a job after the last beat of the one before
    drained: Array  # when all its jobs so far are done
    arrays_free: Array
    scatter_free: Array


def new_engines(count: int) -> Engines:
    arrays = {name: np.zeros(count) for name in Engines._fields}
    arrays |= {name: np.zeros(count, np.int64) for name in ("taken", "served")}
    arrays |= {"pending": np.full(count, -1), "backlog": np.zeros((count, BACKLOG), np.int64)}
    return Engines(**arrays)


@kernel
def _oldest(engines: Engines, jobs: Array, engine: int) -> int:
    return int(engines.backlog[engine, engines.served[engine] % BACKLOG] % len(jobs))


@kernel
def is_working(engines: Engines, engine: int, now: float) -> bool:
    return bool(engines.served[engine] < engines.taken[engine] and engines.begins[engine] <= now)


@kernel
def _share(engines: Engines, jobs: Array, engine: int, now: float, column: int) -> float:
    """Return the part of the time for which an engine would use a port, if nothing held it up."""
    if not is_working(engines, engine, now):
        return 0.0
    job = jobs[_oldest(engines, jobs, engine)]
    return float(job[column] / job[j.CYCLES])


@kernel
def _slowed(share: float, room: float) -> float:
    """Return the rate of an engine that stands still whenever it is refused a port."""
    return 1.0 if share == 0 else max(room, 0.0) / max(room * (1 - share) + share, _NOTHING_LEFT)


@kernel
def share_ports(engines: Engines, jobs: Array, now: float) -> None:
    """Set each engine's rate. They get `shared` in the order of the hardware's priorities."""
    rate, count = engines.rate, len(engines.rate)
    far = _share(engines, jobs, HOST, now, j.GLOBAL) + _share(engines, jobs, DMA, now, j.GLOBAL)
    # All writes go before all reads, so a transfer that reads `shared` waits for the vector unit.
    reads = _share(engines, jobs, DMA, now, j.SHARED_READS) > 0
    summing = 0.0  # the share of the accumulators' write port that the matrix unit takes
    for _ in range(_SETTLING_ROUNDS):
        room, summed = 1.0, 0.0
        for place in range(count):
            engine = DMA + VECTOR - place if reads and DMA <= place <= VECTOR else place
            share = _share(engines, jobs, engine, now, j.SHARED_READS)
            share += _share(engines, jobs, engine, now, j.SHARED_WRITES)
            writes = _share(engines, jobs, engine, now, j.REGISTER_WRITES)
            if engine < VECTOR:  # its queue of beats evens out its waits
                rate[engine] = min(1.0, room / share) if share else 1.0
                if _share(engines, jobs, engine, now, j.GLOBAL):
                    rate[engine] = min(rate[engine], 1 / max(far, 1.0))
            else:
                rate[engine] = _slowed(share, room)
            if engine < MATRIX:
                rate[engine] = min(rate[engine], _slowed(writes, 1 - summing))
            else:
                summed += writes * rate[engine]
            room = max(room - share * rate[engine], 0.0)
        if not _share(engines, jobs, VECTOR, now, j.REGISTER_WRITES):
            return
        summing = max(summed, summing)


@kernel
def work_ends(engines: Engines, engine: int, now: float) -> float:
    """Return when an engine next begins to work, or else ends its work at its present rate."""
    if engines.served[engine] == engines.taken[engine]:
        return NEVER
    if engines.begins[engine] > now:
        return float(engines.begins[engine])
    if engines.left[engine] <= _NOTHING_LEFT:
        return now
    rate = engines.rate[engine]
    return now + float(engines.left[engine] / rate) if rate > _NOTHING_LEFT else NEVER


@kernel
def take_time(engines: Engines, jobs: Array, engine: int, beats_ahead: int) -> float:
    """Return when an engine can take its pending job, as far as that is known yet."""
    if engines.pending[engine] < 0:
        return NEVER
    since, taken = engines.pending_since[engine], engines.taken[engine]
    follows = jobs[engines.pending[engine] % len(jobs), j.FOLLOWS]
    if taken:
        before = jobs[engines.backlog[engine, (taken - 1) % BACKLOG] % len(jobs)]
        follows = min(follows, before[j.FOLLOWS])
    if follows == j.AFTER_ASKING and taken - engines.served[engine] < BACKLOG - 1:
        asked = 0.0
        for place in range(engines.served[engine], taken):
            asked += jobs[engines.backlog[engine, place % BACKLOG] % len(jobs), j.BEATS]
        return float(since) if asked <= beats_ahead else NEVER
    if engines.served[engine] < taken:
        return NEVER
    ready = engines.drained[engine] if follows == j.AFTER_DONE else engines.free[engine]
    return float(max(since, ready))


@kernel
def _begin(engines: Engines, jobs: Array, engine: int, time: float) -> None:
    job = jobs[_oldest(engines, jobs, engine)]
    engines.left[engine], engines.begins[engine] = job[j.CYCLES], time
    engines.vectors_left[engine] = job[j.VECTORS]


@kernel
def take(engines: Engines, jobs: Array, engine: int, now: float) -> None:
    engines.backlog[engine, engines.taken[engine] % BACKLOG] = engines.pending[engine]
    engines.pending[engine] = -1
    engines.taken[engine] += 1
    if engines.taken[engine] == engines.served[engine] + 1:
        _begin(engines, jobs, engine, now + 1)


@kernel
def end_work(engines: Engines, jobs: Array, engine: int, now: float, done: Array) -> None:
    """End the oldest job, or on arrays the gathering of one of its vectors."""
    job = jobs[_oldest(engines, jobs, engine)]
    free, result = now, now + job[j.LATENCY]
    if job[j.VECTORS]:
        free = max(now + 1, engines.arrays_free[engine]) + 1
        engines.arrays_free[engine] = max(free + job[j.PASS], engines.scatter_free[engine])
        engines.scatter_free[engine] = engines.arrays_free[engine] + job[j.SCATTER] + 1
        result = engines.scatter_free[engine] + 1
        engines.vectors_left[engine] -= 1
        if engines.vectors_left[engine]:
            engines.left[engine], engines.begins[engine] = job[j.CYCLES], free
            return
    engines.free[engine], engines.drained[engine] = free, max(result, engines.drained[engine])
    done[engines.backlog[engine, engines.served[engine] % BACKLOG]] = engines.drained[engine]
    engines.served[engine] += 1
    if engines.served[engine] < engines.taken[engine]:
        _begin(engines, jobs, engine, now)
