"""The timing and energy pass. It runs the same events as the values pass, without their data."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.hardware.isa.language import Launches
from bitline.hardware.words.scope import is_timed_as_core
from bitline.sim.activity.stated import Activities
from bitline.sim.decode.events import Events
from bitline.sim.decode.order import check_finished, run_queues
from bitline.sim.decode.tables import Decoded, launched, working_steps
from bitline.sim.timing import resources as r
from bitline.sim.timing.chain import LATENCY, critical_chain
from bitline.sim.timing.core import jobs as j
from bitline.sim.timing.core.timeline import CoreTimeline, Demands
from bitline.sim.timing.costing import Costs, cost, per_vector
from bitline.sim.timing.energy import Bill, Prices
from bitline.sim.timing.overlap import Launched, ends_of, round_cycles
from bitline.sim.timing.single_issue.operations import EventLowering
from bitline.sim.timing.single_issue.timeline import timeline
from bitline.sim.timing.together import Work

_WARM_UP, _MEASURED = 3, 4  # inferences, for the steady state
PARTS = {
    "matrix": "matrix unit",
    "vector": "vector unit",
    "dma": "DMA",
    "rewrite": "rewriting arrays",
    "host": "host link",
    "global": "global memory",
    "shared": "shared memory",
    "register": "register",
    "mesh link": "mesh link",
    "chip link": "chip link",
}


@dataclass(frozen=True)
class LayerTiming:
    start_cycle: int
    end_cycle: int
    matrix_cycles: int  # of the busiest matrix unit that works on it
    limited_by: str


@dataclass(frozen=True)
class Timing:
    cycles: int  # of one inference on an idle chip
    interval_cycles: float  # between back-to-back inferences
    layers: dict[int, LayerTiming]  # by the instructions' tag
    executed: int
    bill: Bill  # which gives the energy at any activity


@dataclass(frozen=True)
class Trace:
    """The times and the work of each event of one inference on an idle chip."""

    start: Array
    stop: Array  # when its queue may go on, which is before its result has arrived
    done: Array
    macs: Array
    scope_bytes: dict[str, Array]


def _run(
    program: Decoded, events: Events, resources: r.Resources, costs: Costs, inferences: int
) -> tuple[Array, Array]:
    """Return when each event of each inference starts, and when it is done."""
    use_start = np.append(resources.use_start, len(resources.names))
    _, start, done, progress = run_queues(
        events, inferences, np.zeros(0, np.int64), costs.table, resources.uses, use_start
    )
    check_finished(program, events, done, progress)
    return start.reshape(inferences, -1), done[:-1].reshape(inferences, -1)


def _limits(
    resources: r.Resources, costs: Costs, steps: Array, layer_events: Array
) -> tuple[str, float]:
    """Return the engine, port or link that these events keep busiest, and for how long."""
    demands: Counter[int] = Counter()
    numbers, inverse = np.unique(steps[layer_events], return_inverse=True)
    totals = np.stack([np.bincount(inverse, column) for column in costs.table[layer_events].T], 1)
    for step, total in zip(numbers.tolist(), totals.tolist()):
        demands[resources.engine[step]] += total[r.CYCLES]
        for resource, column in resources.uses[
            resources.use_start[step] : resources.use_start[step + 1]
        ]:
            demands[resource] += total[column]
    resource, cycles = demands.most_common(1)[0]
    return PARTS[resources.names[resource][0]], cycles


def _layers(
    program: Decoded,
    events: Events,
    resources: r.Resources,
    costs: Costs,
    start: Array,
    done: Array,
) -> dict[int, LayerTiming]:
    """Return each layer's start, end and the resource that limits it, by its tag."""
    tag = np.array([step.instruction.layer for step in program.steps], np.int64)[events.step]
    loads = (program.engines == "load")[events.step]
    order = np.argsort(tag, kind="stable")
    order = order[working_steps(program)[events.step[order]]]
    tags, firsts = np.unique(tag[order], return_index=True)
    layers = {}
    for layer, layer_events in zip(tags.tolist(), np.split(order, firsts[1:])):
        # Loads may run far ahead of their layer, so they do not mark its start.
        working = layer_events if loads[layer_events].all() else layer_events[~loads[layer_events]]
        busy = np.bincount(
            costs.table[layer_events, r.ENGINE], costs.matrix_cycles[layer_events]
        ).max()
        span = int(start[working].min()), int(done[layer_events].max())
        part, cycles = _limits(resources, costs, events.step, layer_events)
        limit = part if 2 * cycles >= span[1] - span[0] else "waiting"
        layers[layer] = LayerTiming(*span, int(busy), limit)
    return layers


def _with_demands(costs: Costs, scopes: Array, demands: Demands) -> Costs:
    """Return the costs with what the core's engines and its port of `shared` really take.

    `scopes` has the level of each operand of each event.
    """
    table, jobs = costs.table.copy(), demands.jobs
    slowest_stage = jobs[:, [j.CYCLES, j.PASS, j.SCATTER]].max(axis=1)
    table[:, r.CYCLES] = demands.by_event(slowest_stage)
    table[:, r.LATENCY] = jobs[demands.first_job[1:] - 1, j.LATENCY]
    is_shared, ports = scopes == SCOPES.index("shared"), table[:, r.PORT : r.MESH]
    first_shared = is_shared & (is_shared.cumsum(axis=1) == 1)
    accesses = demands.by_event(jobs[:, j.SHARED_READS] + jobs[:, j.SHARED_WRITES])
    ports[:] = np.where(is_shared, first_shared * accesses[:, None], ports)
    streams = (costs.matrix_cycles > 0) & (demands.by_event(jobs[:, j.PASS]) == 0)
    matrix_cycles = np.where(streams, table[:, r.CYCLES], costs.matrix_cycles)
    return replace(costs, table=table, matrix_cycles=matrix_cycles)


class Timer:
    """Times launches of one program, each on an idle chip."""

    def __init__(self, program: Decoded, events: Events) -> None:
        self.program, self.events = program, events
        self.prices = Prices(program)
        self._resources, self._passes = r.assign(program), per_vector(program)
        self._core, self._cores_used = self._core_timeline(), program.binary.code.cores_used

    def _core_timeline(self) -> CoreTimeline | None:
        is_core = is_timed_as_core(self.program.binary.chip) and len(self.events.step)
        return CoreTimeline(self.program, self.events) if is_core else None

    def _back_to_back(
        self, parameters: Sequence[int], inferences: int
    ) -> tuple[Costs, Array, Array]:
        """Return the costs, and when each event of each inference starts and is done."""
        program = launched(self.program, parameters)
        events = self.events
        resources = self._resources
        costs = cost(program, events, resources, self._passes)
        if self._core:
            given = costs.scope_bytes["global"], costs.table[:, r.CYCLES]
            demands = self._core.demands(parameters, *given, self._passes["digital_cycles"])
            if times := self._core.times(demands, inferences):
                return _with_demands(costs, resources.scope[events.step], demands), *times
        # If the core met a deadlock, this says where.
        return costs, *_run(program, events, resources, costs, inferences)

    def _steady_cycles(self, parameters: Sequence[int]) -> float:
        """Return the cycles between back-to-back inferences, once the pipeline is full."""
        costs, _, done = self._back_to_back(parameters, _WARM_UP + _MEASURED)
        ends = done.max(axis=1, initial=0)
        # The last inferences of a run meet less contention than those of an endless one.
        mean = float(ends[-1] - ends[_WARM_UP - 1]) / _MEASURED
        return max(
            mean, float(r.loads(self.events.step, self._resources, costs.table).max(initial=1))
        )

    def _once(self, parameters: Sequence[int]) -> tuple[Costs, Array, Array]:
        if not self.program.binary.chip.single_issue:
            costs, (start,), (done,) = self._back_to_back(parameters, 1)
            return costs, start, done
        program = launched(self.program, parameters)
        costs = cost(program, self.events, self._resources, self._passes)
        line = timeline(EventLowering(program, self.events))
        costs.table[:, r.CYCLES] = line.busy_cycles
        return replace(costs, matrix_cycles=line.matrix_cycles), line.start, line.done

    def _bill(self, costs: Costs, cycles: int) -> Bill:
        binary, step, steps = self.program.binary, self.events.step, len(self.program.steps)
        fixed_pj = {part: np.bincount(step, pj, steps) for part, pj in costs.energy_pj.items()}
        static_pj = binary.chip.cost.static_energy(self._cores_used, cycles)
        return Bill(self.prices, costs.multiplied, fixed_pj, static_pj)

    def _costs(self, parameters: Sequence[int], choices: Sequence[int] | None = None) -> Costs:
        program = launched(self.program, parameters)
        return cost(program, self.events, self._resources, self._passes, choices)

    def work(self, parameters: Sequence[int]) -> Work:
        """Return what a launch asks of the chip at the ideal costs, to time it beside others."""
        return Work(self.events, self._resources, self._costs(parameters).table)

    def in_turn(
        self, launches: Sequence[Launched], in_flight: int | None, activities: Activities
    ) -> tuple[int, float]:
        """Return the cycles and the picojoules of launches that follow one another.

        Each needs the result of the one that is `in_flight` before it, or for None, of no other.
        """
        dynamic_pj = 0.0

        def table(launch: Launched) -> Array:
            nonlocal dynamic_pj
            costs = self._costs(*launch)
            dynamic_pj += self._bill(costs, 0).energy(activities).total_pj
            return costs.table

        tables = map(table, launches)
        cycles = int(ends_of(self.program, self.events, self._resources, tables, in_flight)[-1])
        binary = self.program.binary
        return cycles, dynamic_pj + binary.chip.cost.static_energy(self._cores_used, cycles)

    def token_cycles(self, launches: Launches) -> float:
        """Return the cycles for each token, when a language model's texts end their contexts."""
        tables = [self._costs(launch).table for launch in launches.usual()]
        cycles = round_cycles(self.program, self.events, self._resources, tables)
        return cycles / launches.serving.batch

    def cycles(self, parameters: Sequence[int]) -> int:
        return int(self._once(parameters)[2].max(initial=1))

    def cycles_and_pj(self, parameters: Sequence[int], activities: Activities) -> tuple[int, float]:
        costs, _, done = self._once(parameters)
        cycles = int(done.max(initial=1))
        return cycles, self._bill(costs, cycles).energy(activities).total_pj

    def cycles_on(self, chip: Chip, parameters: Sequence[int]) -> int:
        """Return the cycles of the same code on a chip whose units are faster or slower."""
        other = copy(self)
        other.program = replace(self.program, binary=replace(self.program.binary, chip=chip))
        original = self.program.binary.chip
        if (chip.matrix, chip.vector) != (original.matrix, original.vector):
            other._passes = per_vector(other.program)
        other._core = other._core_timeline()
        return other.cycles(parameters)

    def _stop(self, costs: Costs, start: Array, done: Array) -> Array:
        """Return when each event's queue may go on."""
        stop = np.maximum(done - costs.table[:, r.LATENCY], start)
        follows = np.flatnonzero(np.diff(self.events.queue) == 0)
        stop[follows] = np.clip(start[follows + 1], start[follows], stop[follows])
        return np.asarray(stop)

    def trace(self, parameters: Sequence[int]) -> Trace:
        costs, start, done = self._once(parameters)
        return Trace(start, self._stop(costs, start, done), done, costs.macs, costs.scope_bytes)

    def chain_cycles(self, parameters: Sequence[int]) -> dict[str, int]:
        """Return the cycles of one inference, by the part that holds up its critical chain."""
        costs, start, done = self._once(parameters)
        if not done.any():
            return {LATENCY: 1}
        single_issue = self.program.binary.chip.single_issue
        stop = done if single_issue else self._stop(costs, start, done)
        times = start, stop, done
        by_kind = critical_chain(self.events, self._resources, costs.table, times, single_issue)
        return {PARTS.get(kind, kind): cycles for kind, cycles in by_kind.most_common()}

    def timing(self, parameters: Sequence[int]) -> Timing:
        program = launched(self.program, parameters)
        events, resources = self.events, self._resources
        costs, start, done = self._once(parameters)
        cycles = int(done.max(initial=1))
        binary, interval = program.binary, float(cycles)
        if binary.language and binary.language.serving.batch > 1:
            interval = self.token_cycles(binary.launches)
        elif not binary.language and not binary.chip.single_issue:  # a token needs the one before
            interval = self._steady_cycles(parameters)
        layers = _layers(program, events, resources, costs, start, done)
        return Timing(cycles, interval, layers, len(events.step), self._bill(costs, cycles))
