"""The critical chain: the events that held up the end of an inference, each the next.

The walk goes back from the last event to whichever let it start: one that it waited for, the one
before it in its queue, or the one that had its engine. Each cycle on the way is charged to a part.
"""

from collections import Counter

import numpy as np

from bitline._base.types import Array
from bitline.sim.decode.events import Events
from bitline.sim.timing import resources as r

LATENCY = "latency"  # of links, memories and pipelines, and a sequencer's time between instructions
_NONE = -1


def _before_on(keys: Array, start: Array) -> Array:
    """Return for each event the one with the same key that started just before it."""
    order = np.lexsort((start, keys))
    before = np.full(len(keys), _NONE)
    follows = np.flatnonzero(np.diff(keys[order]) == 0)
    before[order[follows + 1]] = order[follows]
    return before


def _latest_wait(events: Events, done: Array) -> Array:
    """Return for each event the last to be done of those that it waits for."""
    waiters = np.repeat(np.arange(len(done)), np.diff(events.wait_start))
    in_this_inference = events.wait_lag == 0
    waiters, awaited = waiters[in_this_inference], events.wait_event[in_this_inference]
    order = np.lexsort((done[awaited], waiters))
    is_last = np.diff(waiters[order], append=_NONE) != 0
    latest = np.full(len(done), _NONE)
    latest[waiters[order[is_last]]] = awaited[order[is_last]]
    return latest


def _done_just_then(start: Array, done: Array) -> Array:
    """Return for each event one that is done in the very cycle in which it starts."""
    order = np.argsort(done, kind="stable")
    found = order[np.minimum(np.searchsorted(done[order], start), len(done) - 1)]
    return np.where(done[found] == start, found, _NONE)


def _causes(
    events: Events, engines: Array, times: tuple[Array, Array, Array], single_issue: bool
) -> tuple[Array, Array]:
    """Return for each event the one that let it start, and when that was."""
    start, stop, done = times
    candidates = [
        (_latest_wait(events, done), done),
        (_before_on(events.queue, start), stop),
        (_before_on(engines, start), stop),
    ]
    if single_issue:  # a core's engines take turns, and a transfer holds up both its cores
        candidates.append((_done_just_then(start, done), done))
    causes = np.stack([cause for cause, _ in candidates])
    ends = np.stack([np.minimum(end[cause], start) for cause, end in candidates])
    ends[(causes == _NONE) | (start[causes] >= start)] = _NONE
    latest = ends.argmax(axis=0), np.arange(len(start))
    return np.where(ends[latest] == _NONE, _NONE, causes[latest]), np.maximum(ends[latest], 0)


def critical_chain(
    events: Events,
    resources: r.Resources,
    costs: Array,
    times: tuple[Array, Array, Array],
    single_issue: bool,
) -> Counter[str]:
    """Return the cycles of the chain by the kind of resource, which add up to the inference's.

    `times` has when each event starts, when it lets go of its engine, and when it is done.
    """
    start, stop, done = times
    causes, since = _causes(events, costs[:, r.ENGINE], times, single_issue)
    chain, ends = [int(done.argmax())], [int(done.max())]
    while (cause := int(causes[chain[-1]])) != _NONE:
        ends.append(int(since[chain[-1]]))
        chain.append(cause)
    busy = np.minimum(stop[chain], ends) - start[chain]
    cycles = Counter({LATENCY: ends[0] - int(busy.sum())})

    loads = r.loads(events.step, resources, costs)
    steps = events.step[chain]
    order = np.argsort(steps, kind="stable")
    numbers, firsts = np.unique(steps[order], return_index=True)
    for step, members in zip(numbers.tolist(), np.split(order, firsts[1:])):
        demands, spent = costs[np.take(chain, members)].sum(axis=0), int(busy[members].sum())
        engine = resources.engine[step]
        uses = resources.uses[resources.use_start[step] : resources.use_start[step + 1]].tolist()
        needs = Counter[int]()
        for resource, column in uses:
            needs[resource] += int(demands[column])
        if resources.names[engine][0] != "dma" or not needs:  # DMA goes at its ports' pace
            needs = Counter({engine: int(demands[r.CYCLES]), **needs})
        slowest = max(needs, key=needs.__getitem__)
        alone = min(spent, max(needs[slowest], int(demands[r.CYCLES])))
        # What an event takes beyond that, it waits for its turn at a port or a link.
        crowded = max((resource for resource, _ in uses), key=loads.__getitem__, default=engine)
        cycles[resources.names[slowest][0]] += alone
        cycles[resources.names[crowded][0]] += spent - alone
    return +cycles
