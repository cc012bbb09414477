"""Plans that need little `shared`, for chips that stream their weights."""

from collections.abc import Iterator
from contextlib import suppress
from math import ceil

from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers.common import sequential
from bitline.compiler.mappers.common.sequential import fastest_first
from bitline.compiler.mappers.common.split import spread
from bitline.compiler.mappers.common.tile_plan import Tiled
from bitline.compiler.mappers.streamed.rolling import Roller
from bitline.compiler.plan import work
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.plan import Plan
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

_SLOWDOWN = 3.5  # by the cost model: what the goal `memory` will pay, against the goal `latency`
_PRECISION = 1.03  # of the search for the least memory
_LEAST_BYTES = 256
_AMPLE_BYTES = 1 << 26  # so much of `shared` limits no Plan's speed
_GAPS = (1.0, 0.98, 0.94)  # shares of `shared` to plan for; the rest is for gaps between buffers


class _Planner:
    """A planner tries one graph with different amounts of `shared`."""

    def __init__(self, graph: Graph, chip: Chip) -> None:
        self.graph, self.chip = graph, chip
        self.groups = [spread(node, chip, chip.cores) for node in work.layers(graph)]
        self.roller = Roller(graph, chip)

    def within(self, size_bytes: float) -> list[Tiled]:
        fitting = self.roller.within(size_bytes) if self.chip.memory.global_.read_only else []
        with suppress(DoesNotFit):
            fitting += sequential.candidates(self.graph, self.groups, self.chip, size_bytes)
        return fitting

    def least_memory(self) -> Iterator[Plan]:
        """Bisect for the least memory in which some Plan is not much slower than the fastest."""
        low, high = float(_LEAST_BYTES), float(self.chip.memory.shared.size)
        # The measure of speed must not depend on how little memory this chip happens to have.
        fastest = min((tiled.cycles for tiled in self.within(max(high, _AMPLE_BYTES))), default=0)
        kept: list[list[Tiled]] = []
        while high > low * _PRECISION:
            middle = (low * high) ** 0.5
            fast_enough = [
                tiled for tiled in self.within(middle) if tiled.cycles <= _SLOWDOWN * fastest
            ]
            if fast_enough:
                high = middle
                kept.append(fast_enough)
            else:
                low = middle
        for fast_enough in reversed(kept):
            yield from fastest_first(fast_enough)

    def least_rolling_kib(self) -> int | None:
        """Return a larger `shared` in which rolling buffers fit, with room for gaps
        between them.
        """
        low = float(self.chip.memory.shared.size)
        high = sum(need.size_bytes(x) for x, need in self.roller.needs.items()) + low
        least = None
        while high > low * _PRECISION:
            kib = ceil((low * high) ** 0.5 / 1024)
            if self.roller.within(_GAPS[-1] * kib * 1024):
                least, high = kib, (low * high) ** 0.5
            else:
                low = (low * high) ** 0.5
        return least


def plans(graph: Graph, chip: Chip, options: CompileOptions) -> Iterator[Plan]:
    """Yield Plans for the goal first, then ordinary ones, and last those with rolling buffers."""
    planner, size_bytes = _Planner(graph, chip), chip.memory.shared.size
    if options.goal == "memory":
        yield from planner.least_memory()
    failure = None
    try:
        yield from sequential.plans(graph, planner.groups, chip)
    except DoesNotFit as error:
        failure = error
    rolls = False
    for share in _GAPS:
        fitting = planner.roller.within(share * size_bytes)
        rolls |= bool(fitting)
        yield from fastest_first(fitting)
    if failure is None:
        return
    if not rolls and chip.memory.global_.read_only and (kib := planner.least_rolling_kib()):
        raise DoesNotFit(
            f"{failure}; with rolling buffers the model needs about {kib} KiB",
            {"memory.shared.size": kib * 1024},
        )
    raise failure
