"""When each event starts and is done, on a core with sequencers, pipelines and ports."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.hardware.words.program import encode
from bitline.hardware.words.shape import core_shape
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import Decoded
from bitline.sim.native import entry
from bitline.sim.timing.core import engines as e
from bitline.sim.timing.core import jobs as j
from bitline.sim.timing.core import sequencers as s
from bitline.sim.timing.core.phrases import Phrases, phrases_of

_RAISES, _ENDS, _TAKES, _ACTS = range(4)  # what can happen next. At one time, they go in this order


@entry
def _play(
    phrases: Phrases,
    jobs: Array,
    state: tuple[s.Queues, s.Sequencers, e.Engines],
    inferences: int,
    beats_ahead: int,
    start: Array,
    done: Array,
) -> None:
    """Fill in when each job of each inference is taken and done, until nothing more happens."""
    queues, sequencers, engines = state
    now = 0.0
    while True:
        soonest, what, who = e.NEVER, _ACTS, 0
        for unit in range(len(engines.rate)):
            times = (
                s.raise_time(sequencers, unit, done),
                e.work_ends(engines, unit, now),
                e.take_time(engines, jobs, unit, beats_ahead),
                sequencers.acts[unit],
            )
            for kind in range(len(times)):
                if (times[kind], kind) < (soonest, what):
                    soonest, what, who = times[kind], kind, unit
        if soonest >= e.NEVER:
            return
        soonest, was_working, begins = max(soonest, now), e.is_working(engines, who, now), False
        for unit in range(len(engines.rate)):
            if e.is_working(engines, unit, now):
                engines.left[unit] -= engines.rate[unit] * (soonest - now)
            else:
                begins |= e.is_working(engines, unit, soonest)
        now = soonest
        if what == _RAISES:
            s.raise_counter(phrases, queues, sequencers, who, now)
        elif what == _TAKES:
            start[engines.pending[who]] = now
            e.take(engines, jobs, who, now)
            s.nudge(sequencers, who, now + 1)
        elif what == _ACTS:
            s.act(phrases, queues, sequencers, engines, who, now, (inferences, len(jobs)))
        elif was_working:
            e.end_work(engines, jobs, who, now, done)
            s.nudge(sequencers, who, now)
        if begins or what == _ENDS:
            e.share_ports(engines, jobs, now)


@dataclass(frozen=True)
class Demands:
    """The jobs of one inference, in the order of its events."""

    jobs: Array
    first_job: Array  # of each event, and then their number

    def by_event(self, amounts: Array) -> Array:
        """Add up an amount that each job has, or has for each of its vectors."""
        totals = np.cumsum(np.append(0, amounts * np.maximum(self.jobs[:, j.VECTORS], 1)))
        return np.rint(np.diff(totals[self.first_job])).astype(np.int64)


class CoreTimeline:
    def __init__(self, program: Decoded, events: Events) -> None:
        binary, queues = program.binary, encode(program.binary)
        self._chip, self._shape, self._events = binary.chip, core_shape(binary.chip), events
        self._steps = [step for queue in queues for step in queue.steps]
        self._phrases = phrases_of(queues, binary.code.counters, events.rounds.shape[1])
        self._first_events = events.queue_start[:-1][np.diff(events.queue_start) > 0]

    def demands(
        self, parameters: Sequence[int], global_bytes: Array, ideal_cycles: Array, digital: Array
    ) -> Demands:
        """Count each job's work. The first two arrays are by event.

        `digital` has, for each step, the cycles that a vector's digital terms take.
        """
        events = self._events
        starts = np.array([len(step.starts) for step in self._steps], np.int64)
        first_job = np.append(0, np.cumsum(starts[events.step]))
        jobs = np.zeros((first_job[-1], j.COLUMNS))
        by_step = np.argsort(events.step, kind="stable")
        bounds = np.searchsorted(events.step[by_step], np.arange(1, len(self._steps)))
        for step, members, further in zip(self._steps, np.split(by_step, bounds), digital):
            given = events.rounds[members], parameters, global_bytes[members], ideal_cycles[members]
            runs = j.Executions(self._chip, self._shape, *given)
            for place, (walk, _) in enumerate(step.starts):
                share = further / len(step.starts)
                jobs[first_job[members] + place] = j.jobs_of(runs, step.instruction, walk, share)
        return Demands(jobs, first_job)

    def times(self, demands: Demands, inferences: int) -> tuple[Array, Array] | None:
        """Return when each event of each inference starts and is done, or None for a deadlock."""
        jobs, first_job, count = demands.jobs, demands.first_job, len(self._shape.sequencers)
        start, done = np.full((2, inferences * len(jobs)), e.NEVER)
        state = (
            s.new_queues(self._phrases, first_job[self._first_events]),
            s.new_sequencers(self._phrases, count),
            e.new_engines(count),
        )
        _play(self._phrases, jobs, state, inferences, self._shape.beats_ahead, start, done)
        if (done >= e.NEVER).any():
            return None
        start, done = (np.rint(x).astype(np.int64).reshape(inferences, -1) for x in (start, done))
        return start[:, first_job[:-1]], done[:, first_job[1:] - 1]
