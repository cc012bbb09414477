"""Plans that run one layer at a time, with tensors in `shared` for as long as they fit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import wiring
from bitline.compiler.plan.jobs import tiled
from bitline.compiler.plan.plan import Groups, Plan, Stage
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip


@dataclass(frozen=True)
class _Budget:
    tensors: float  # the share of `shared` that whole tensors may take
    tiles: float  # the share of the rest for one layer's tiles; the gaps between buffers need some
    prefetch: bool = False


_BUDGETS = (
    _Budget(0.75, 0.45, prefetch=True),
    _Budget(0.9, 0.9),
    _Budget(0.5, 0.6),
    _Budget(0.25, 0.2),
    _Budget(0.0, 1.0),
)


def _in_contexts(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """Blocks of weights in one core run at once. The parts of a join can take turns."""
    used: Counter[int] = Counter()
    result = []
    for stage in stages:
        result.append(replace(stage, context=used[stage.core]))
        used[stage.core] += bool(stage.rects)
    return tuple(result)


def _plan(graph: Graph, groups: Groups, chip: Chip, budget: _Budget) -> tuple[Plan, float]:
    groups = tuple(tuple(replace(s, prefetch=budget.prefetch) for s in group) for group in groups)
    wanted = wiring.needs(graph, groups)
    remote = wiring.best_in_global(wanted, chip)
    sizes = {
        place: need.size_bytes(place[0])
        for place, need in wanted.items()
        if not place[0].is_constant and place not in remote
    }
    shared_bytes = chip.memory.shared.size
    spilled, live = wiring.spill(wanted, sizes, budget.tensors * shared_bytes, chip)

    def free_bytes(group: int, core: int) -> float:
        first = max(group - budget.prefetch, 0)
        free = shared_bytes - int(live[core][first : group + 1].max(initial=0))
        return min(free, free * budget.tiles)

    plan = wiring.wire(graph, groups, wanted, sizes.keys() - spilled)
    return tiled(graph, plan, chip, free_bytes, pipelined=False)


def plans(graph: Graph, layers: Sequence[Sequence[Stage]], chip: Chip) -> Iterator[Plan]:
    """The fastest first. The later ones leave more room for the gaps between buffers."""
    groups = tuple(map(_in_contexts, layers))
    found = []
    for budget in _BUDGETS:
        try:
            found.append(_plan(graph, groups, chip, budget))
        except DoesNotFit:
            if not found and budget is _BUDGETS[-1]:
                raise
    return (plan for plan, _ in sorted(found, key=lambda pair: pair[1]))
