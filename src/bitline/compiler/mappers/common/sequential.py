"""Plans that run one layer at a time, with tensors in `shared` for as long as they fit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers.common import wiring
from bitline.compiler.mappers.common.prefetch import with_early_loads
from bitline.compiler.mappers.common.tile_plan import Tiled, tiled
from bitline.compiler.plan.plan import Groups, Plan, Stage
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip


@dataclass(frozen=True)
class _Budget:
    tensors: float  # the share of `shared` that whole tensors may take
    tiles: float  # the share of the rest for one layer's tiles; the gaps between buffers need some
    prefetch: int = 0


# These are tuned guesses. All are tried, and the cost model ranks the Plans that fit.
_BUDGETS = (
    _Budget(0.75, 0.45, prefetch=1),
    _Budget(0.9, 0.9),
    _Budget(0.5, 0.6),
    _Budget(0.25, 0.2),
    _Budget(0.0, 1.0),
)
_EARLY_BUDGET, _USABLE_SHARE = _Budget(0.75, 0.45), 0.97  # the rest is for gaps between buffers


def _in_contexts(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Give each block of weights in a core a context, so that they run at once.

    The parts of a join share one, and take turns.
    """
    used: Counter[int] = Counter()
    result = []
    for stage in stages:
        result.append(replace(stage, context=stage.context + used[stage.core]))
        if stage.rects:
            used[stage.core] += 1
    return tuple(result)


def _tiled(
    graph: Graph, groups: Groups, chip: Chip, size_bytes: float, budget: _Budget
) -> tuple[Tiled, dict[int, Array]]:
    """Return the Plan for one budget, and the bytes of its tensors in each core and group."""
    groups = tuple(tuple(replace(s, prefetch=budget.prefetch) for s in group) for group in groups)
    wanted = wiring.needs(graph, groups)
    remote = wiring.best_in_global(wanted, chip)
    sizes = {
        place: need.size_bytes(place[0])
        for place, need in wanted.items()
        if not place[0].is_constant and place not in remote
    }
    spilled, live = wiring.spill(wanted, sizes, budget.tensors * size_bytes, chip)

    def free_bytes(group: int, core: int) -> float:
        first = max(group - budget.prefetch, 0)
        free = size_bytes - int(live[core][first : group + 1].max(initial=0))
        return min(free, free * budget.tiles)

    plan = wiring.wire(graph, groups, wanted, sizes.keys() - spilled)
    return tiled(graph, plan, chip, free_bytes), live


def loading_early(graph: Graph, layers: Sequence[Sequence[Stage]], chip: Chip) -> Plan:
    """Return a Plan whose weights stream in while earlier layers run, or raise DoesNotFit."""
    groups, size_bytes = tuple(map(_in_contexts, layers)), chip.memory.shared.size
    plain, live = _tiled(graph, groups, chip, size_bytes, _EARLY_BUDGET)
    cores = {stage.core for group in groups for stage in group}
    usable = _USABLE_SHARE * size_bytes
    room = {core: usable - np.pad(live[core], (0, len(groups)))[: len(groups)] for core in cores}
    spare_cycles = [max(choice.busy_cycles for choice in choices) for choices in plain.choices]
    return with_early_loads(graph, plain, spare_cycles, room, chip)


def candidates(
    graph: Graph, layers: Sequence[Sequence[Stage]], chip: Chip, size_bytes: float
) -> list[Tiled]:
    """Return Plans that fit in so much of `shared`. `layers` has the stages of each group."""
    groups = tuple(map(_in_contexts, layers))
    fitting: list[Tiled] = []
    for budget in _BUDGETS:
        try:
            fitting.append(_tiled(graph, groups, chip, size_bytes, budget)[0])
        except DoesNotFit:
            if not fitting and budget is _BUDGETS[-1]:
                raise
    return fitting


def fastest_first(tiled_plans: list[Tiled]) -> Iterator[Plan]:
    return (
        candidate.plan for candidate in sorted(tiled_plans, key=lambda candidate: candidate.cycles)
    )


def plans(graph: Graph, layers: Sequence[Sequence[Stage]], chip: Chip) -> Iterator[Plan]:
    return fastest_first(candidates(graph, layers, chip, chip.memory.shared.size))
