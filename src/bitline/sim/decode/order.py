"""Orders in which the engines may run a program's events. A right program gives one result."""

import heapq
from typing import Literal, get_args

import numpy as np

from bitline._base.types import Array
from bitline.errors import Fault
from bitline.hardware.isa.instructions import Engine
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import Decoded
from bitline.sim.native import entry, kernel

Order = Literal["producers", "consumers", "random"]
_SHOWN_WAITS = 6
# The first columns of an event's costs.
ENGINE, CYCLES, LATENCY = range(3)


@kernel
def head(events: Events, queue: int, progress: int) -> tuple[int, int]:
    """Return the inference and the event that come after `progress` events of a queue."""
    first = events.queue_start[queue]
    inference, place = divmod(progress, events.queue_start[queue + 1] - first)
    return inference, first + place


@kernel
def ready_time(events: Events, done: Array, inference: int, event: int) -> tuple[int, int]:
    """Return when an event's waits end, and -1; or an open wait, and the event that it needs.

    `done` is each event's time, or -1 so far. Its last item stands for those that never happen.
    """
    time = 0
    for wait in range(events.wait_start[event], events.wait_start[event + 1]):
        earlier = inference - events.wait_lag[wait]
        if earlier >= 0:
            needed = min(earlier, len(done)) * len(events.step) + events.wait_event[wait]
            needed = min(needed, len(done) - 1)
            if done[needed] < 0:
                return wait, needed
            time = max(time, done[needed])
    return time, -1


def run_queues(
    events: Events, inferences: int, priority: Array, costs: Array, uses: Array, use_start: Array
) -> tuple[Array, Array, Array, Array]:
    """Run all queues until they finish or block. This is the timing pass's event loop too.

    With a `priority` for each event of each inference, the ready event with the least goes next.
    Without, the earliest does. A row of `costs` is an event's engine, its cycles, its latency, and
    then the cycles that it demands of others; `uses` lists each step's (resource, column of costs).
    Inferences that differ have rows of their own, one inference after another.
    Returns the events in order, each one's start and end, and each queue's progress.
    """
    total = len(events.step) * inferences
    order, start = np.empty(total, np.int64), np.zeros(total, np.int64)
    done = np.full(total + 1, -1, np.int64)
    progress = np.zeros(len(events.queue_start) - 1, np.int64)
    results = order, start, done, progress
    finished = _event_loop(events, inferences, priority, costs, uses, use_start, results)
    return order[:finished], start, done, progress


@entry
def _event_loop(
    events: Events,
    inferences: int,
    priority: Array,
    costs: Array,
    uses: Array,
    use_start: Array,
    results: tuple[Array, Array, Array, Array],
) -> int:
    """Fill in the results of `run_queues`, and return how many events finished."""
    order, start, done, progress = results
    count, queues = len(events.step), len(progress)
    sleepers, next_sleeper = np.full(len(done), -1), np.full(queues, -1)
    queue_free, queue_done = np.zeros((2, queues), np.int64)
    free = np.zeros(use_start[-1], np.int64)
    woken = list(range(queues))
    heap = [(0, 0, 0) for _ in range(0)]  # empty, with a type that Numba can infer
    finished = 0
    while True:
        while woken:
            queue = woken.pop()
            length = events.queue_start[queue + 1] - events.queue_start[queue]
            if progress[queue] < inferences * length:
                inference, event = head(events, queue, progress[queue])
                time, needed = ready_time(events, done, inference, event)
                if needed >= 0:
                    next_sleeper[queue], sleepers[needed] = sleepers[needed], queue
                elif len(priority):
                    heapq.heappush(heap, (priority[inference * count + event], 0, queue))
                else:
                    time = max(time, queue_free[queue])
                    heapq.heappush(heap, (time, time, queue))
        if not heap:
            return finished
        time, since, queue = heapq.heappop(heap)
        inference, event = head(events, queue, progress[queue])
        number = inference * count + event
        if not len(priority):
            row = number % len(costs)
            engine, step = costs[row, ENGINE], events.step[event]
            if free[engine] > time:  # whoever has waited longest gets the engine
                heapq.heappush(heap, (free[engine], since, queue))
                continue
            end = time + costs[row, CYCLES]
            for use in range(use_start[step], use_start[step + 1]):
                resource, column = uses[use, 0], uses[use, 1]
                free[resource] = max(free[resource], time) + costs[row, column]
                end = max(end, free[resource])
            start[number], free[engine], queue_free[queue] = time, end, end
            queue_done[queue] = max(queue_done[queue], end + costs[row, LATENCY])
        done[number], order[finished] = queue_done[queue], number
        finished += 1
        progress[queue] += 1
        woken.append(queue)
        sleeper = sleepers[number]
        while sleeper >= 0:
            woken.append(sleeper)
            sleeper = next_sleeper[sleeper]


def check_finished(program: Decoded, events: Events, done: Array, progress: Array) -> None:
    """Raises the deadlock that left events undone, starting from the waits that cause it."""
    if (done[:-1] >= 0).all():
        return
    inferences = len(done[:-1]) // len(events.step)
    blocked: dict[int, tuple[str, int]] = {}
    for queue in np.flatnonzero(progress < inferences * np.diff(events.queue_start)).tolist():
        inference, event = head(events, queue, progress[queue])
        wait, needed = ready_time(events, done, inference, event)
        text = (
            f"{program.steps[events.step[event]]} waits in inference {inference} for "
            f"c{events.wait_counter[wait]} >= {events.wait_value[wait]}"
        )
        if needed == len(done) - 1:
            raise Fault(f"deadlock: {text}, which no signal reaches")
        blocked[queue] = text, events.queue[events.wait_event[wait]]
    chain = [next(iter(blocked))]
    while (queue := blocked[chain[-1]][1]) not in chain:
        chain.append(queue)
    circle = [blocked[member][0] for member in chain[chain.index(queue) :]]
    lines = ["deadlock, in a circle of waits:", *circle[:_SHOWN_WAITS]]
    if len(circle) > _SHOWN_WAITS:
        lines.append(f"and {len(circle) - _SHOWN_WAITS} more")
    raise Fault("\n  ".join(lines))


def priorities(program: Decoded, events: Events, inferences: int, order: Order, seed: int) -> Array:
    """Return each event's priority, which lets producers or consumers run ahead where they may."""
    if order == "random":
        random = np.random.default_rng(seed)
        # Slow queues as well as slow events: an even shuffle keeps all queues in step.
        pace = random.integers(1, 1 << 20, len(events.queue_start)) ** 2
        return random.integers(0, np.tile(pace[events.queue], inferences))
    engines = get_args(Engine)
    places = [
        step.instruction.layer * len(engines) + engines.index(step.queue.engine)
        for step in program.steps
    ]
    priority = np.tile(np.array(places, np.int64)[events.step], inferences)
    return priority if order == "producers" else -priority


def by_priority(events: Events, inferences: int, priority: Array) -> tuple[Array, Array, Array]:
    """Return the events in order up to any deadlock, and the arguments of `check_finished`."""
    none = np.zeros((0, 0), np.int64)
    ordered, _, done, progress = run_queues(
        events, inferences, priority, none, none, np.zeros(1, np.int64)
    )
    return ordered, done, progress


def schedule(program: Decoded, events: Events, inferences: int, order: Order, seed: int) -> Array:
    """Return all events of back-to-back inferences in order, or raise their deadlock."""
    priority = priorities(program, events, inferences, order, seed)
    ordered, done, progress = by_priority(events, inferences, priority)
    check_finished(program, events, done, progress)
    return ordered
