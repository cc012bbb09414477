"""Choosing among Plans: those that the cost model likes best are timed on the virtual chip."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from math import inf

from bitline._base.progress import report
from bitline.compiler.codegen import Generated, generate
from bitline.compiler.codegen.images import Fit
from bitline.compiler.estimate import estimate
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers import STRATEGIES, plans
from bitline.compiler.plan.check import problems
from bitline.compiler.plan.options import CompileOptions, Goal
from bitline.compiler.plan.plan import Plan
from bitline.errors import BitlineError, DoesNotFit, Fault
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.validate import peak_bytes, validate

_ENERGY_EFFORT = 4  # at least: the cost model counts cycles, and only the virtual chip energy
_PROBLEMS_SHOWN = 10
_MOST_RIVALS = 3  # that are timed, unless `effort` asks for more
_ESTIMATE_ERROR = 1.08  # a Plan that is estimated at so many times the best may yet be better


class WrongPlan(BitlineError):
    """A given Plan failed the checker, whose findings are this error's arguments."""

    @property
    def faults(self) -> int:
        return len(self.args)

    def __str__(self) -> str:
        lines = ["the Plan is wrong:", *self.args[:_PROBLEMS_SHOWN]]
        if self.faults > _PROBLEMS_SHOWN:
            lines.append(f"and {self.faults - _PROBLEMS_SHOWN} more")
        return "\n  ".join(lines)


def effort(options: CompileOptions) -> int:
    return max(options.effort, _ENERGY_EFFORT if options.goal == "energy" else 1)


def _fewer_contexts(plan: Plan, chip: Chip, refusal: DoesNotFit) -> int:
    """Return the contexts to plan for, if a Plan has more queues than control can serve, or 0.

    Each queue needs a counter, and surplus waits may need a spare queue.
    """
    used = 1 + max((stage.context for group in plan.groups for stage in group), default=0)
    used = min(used, chip.contexts)
    if needed := refusal.wanted.get("control.counters"):
        return min(max(used * chip.control.counters // needed, 1), used - 1)
    return used - 1 if "control.waits" in refusal.wanted else 0


def _fitting(
    graph: Graph, chip: Chip, options: CompileOptions, fit: Fit | None, contexts: int
) -> Iterator[tuple[Plan, Generated]]:
    """Yield each Plan for so many contexts that fits, with its code, or raise DoesNotFit."""
    planned = chip if contexts == chip.contexts else chip.model_copy(update={"contexts": contexts})
    fewer = 0  # the contexts of a second search, which is made once
    failure = None
    seen = set()
    fitted = False
    try:
        for plan in plans(graph, planned, options):
            if plan in seen:
                continue
            seen.add(plan)
            if wrong := problems(graph, plan, chip):
                if options.strategy not in STRATEGIES.built_in:
                    raise BitlineError(
                        f"the strategy '{options.strategy}' placed wrongly: {wrong[0]}"
                    )
                raise AssertionError(f"the planner made a bad plan: {wrong[0]}")
            report("Generating code")
            try:
                generated = generate(graph, plan, chip, fit)
            except DoesNotFit as error:
                failure = error
                if not fewer and (fewer := _fewer_contexts(plan, planned, error)):
                    with suppress(DoesNotFit):
                        yield from _fitting(graph, chip, options, fit, fewer)
                        return
                continue
            fitted = True
            yield plan, generated
    except DoesNotFit as error:
        failure = error
    if not fitted:
        assert failure is not None
        raise failure


def score(generated: Generated, goal: Goal) -> tuple[float, int]:
    """Time a program, and return its figure for the goal and then its cycles. Less is better."""
    from bitline.sim.chip import VirtualChip

    chip = VirtualChip(generated.binary)
    if goal == "throughput":
        return chip.timing.interval_cycles, chip.timing.cycles
    if goal == "energy":  # which alone needs the levels in the arrays
        cycles, energy_pj = chip.timer.cycles_and_pj((), chip.activities)
        return energy_pj, cycles
    cycles = chip.timer.cycles(())
    return peak_bytes(generated.binary)["shared"] if goal == "memory" else cycles, cycles


def estimated(graph: Graph, plan: Plan, chip: Chip, goal: Goal) -> tuple[float, float]:
    """Return what `score` would, by the estimate. It says nothing of memory, and gives cycles."""
    figures = estimate(graph, plan, chip)
    by_goal = {"throughput": figures.interval_cycles, "energy": figures.energy_pj}
    return by_goal.get(goal, figures.cycles), figures.cycles


def best_of(
    offers: Iterable[tuple[Graph, Plan]],
    chip: Chip,
    options: CompileOptions,
    fit: Fit | None = None,
) -> tuple[Graph, Plan, Generated] | None:
    """Return the best of some Plans, with its graph and its code, or None if none fits the chip.

    The estimate ranks them, and the timing pass judges those that it cannot tell apart.
    """
    scored = [(estimated(*offer, chip, options.goal), offer) for offer in dict.fromkeys(offers)]
    fitting: list[tuple[Graph, Plan, Generated]] = []
    limit = inf
    for (figure, _), (graph, plan) in sorted(scored, key=lambda pair: pair[0]):
        is_rival = figure <= limit and len(fitting) < _MOST_RIVALS
        if figure == inf or not (is_rival or len(fitting) < options.effort):
            break
        if wrong := problems(graph, plan, chip):
            raise AssertionError(f"the planner made a bad plan: {wrong[0]}")
        report("Generating code")
        with suppress(DoesNotFit):
            fitting.append((graph, plan, generate(graph, plan, chip, fit)))
            limit = min(limit, figure * _ESTIMATE_ERROR)
    if len(fitting) < 2:
        return next(iter(fitting), None)
    return min(fitting, key=lambda candidate: score(candidate[2], options.goal))


def _as_given(graph: Graph, plan: Plan, chip: Chip, fit: Fit | None) -> Generated:
    """Check and compile a user's Plan.

    What the checker cannot see, such as a ring that is too small, faults on the virtual chip.
    """
    from bitline.sim.chip import VirtualChip

    if wrong := problems(graph, plan, chip):
        raise WrongPlan(*wrong)
    generated = generate(graph, plan, chip, fit)
    try:
        validate(generated.binary)
        VirtualChip(generated.binary).checked  # noqa: B018
    except Fault as fault:
        raise BitlineError(
            f"the Plan cannot run, most likely because a ring keeps too few rows or two "
            f"stages that must run at once share a context: {fault}"
        ) from None
    return generated


def best(
    graph: Graph, chip: Chip, options: CompileOptions, fit: Fit | None = None
) -> tuple[Plan, Generated]:
    """Return the user's Plan, or else the best of as many as the effort allows, with its code."""
    if options.plan:
        return options.plan, _as_given(graph, options.plan, chip, fit)
    report("Planning")
    fitting = islice(_fitting(graph, chip, options, fit, chip.contexts), effort(options))
    if effort(options) == 1:
        return next(fitting)
    return min(fitting, key=lambda pair: score(pair[1], options.goal))
