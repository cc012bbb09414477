"""Choosing remedies against analog errors: the cheapest mix whose estimate is small enough.

Error is given a price, and each set of weights then takes its own cheapest option. Raising the
price gives a ladder of ever dearer choices, each with the least error for its cost.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from bitline._base.types import Array
from bitline.compiler.analog import LayerReport, prices
from bitline.compiler.analog.estimate import Estimate
from bitline.compiler.analog.inputs import Inputs, InputsKey, inputs_key, inputs_of
from bitline.compiler.analog.options import (
    Option,
    Room,
    option,
    options_for,
    pn_gain,
    users_by_weights,
)
from bitline.compiler.analog.passes import Pass, passes_of
from bitline.compiler.analog.remedies import thin_layers, with_remedies
from bitline.compiler.analog.sensitivity import sensitivities
from bitline.compiler.graph.nest import PLAIN
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.resident import capacity
from bitline.compiler.passes.for_core import is_depthwise
from bitline.compiler.plan import work
from bitline.compiler.plan.options import CompileOptions, Remedy
from bitline.compiler.plan.plan import Plan, Stage
from bitline.compiler.quant.statistics import Calibration
from bitline.hardware.chip.schema import Chip

_PRICES = 1.07 ** np.arange(-250, 400)  # of the outputs' variance, in what the plain layers cost
_CROWDINGS = 0.02, 0.5, 4.0, 32.0, 1000.0  # prices of all the chip's arrays, until a choice fits
# A program for an analog chip is to use its arrays. So a layer that suits them leaves only if its
# remedies there would cost more than so many times what the layer does without any.
_LOYALTY = 8
_MOST_CORRECTION = 3  # of the estimates, by a measurement
_HIGH_BIT_SHARE = 0.25  # of a layer's own cost, since its vector unit then has a part in each pass


@dataclass(frozen=True)
class Choice:
    remedies: dict[str, Remedy]  # by the name of a pass
    variance: float  # as estimated, over that of the outputs


@dataclass(frozen=True, eq=False)
class _Offers:
    """These are the options of one set of weights, with an item or a row for each."""

    remedies: list[dict[str, Remedy]]
    variances: Array
    costs: Array
    plain: Array  # the costs without any remedy


class Chooser:
    """This weighs the remedies for an integer graph, before its layers take any other form.

    `part` is the chip without the arrays that narrow weights free, which remedies should leave so.
    """

    def __init__(
        self,
        graph: Graph,
        calibration: Calibration,
        chip: Chip,
        options: CompileOptions,
        part: Chip,
    ) -> None:
        self.graph, self.calibration, self.chip, self.options = graph, calibration, chip, options
        self.part = part
        self._offers: dict[tuple[Room, bool], list[_Offers]] = {}

    @cached_property
    def layers(self) -> list[Node]:
        return work.on_matrix(self.graph, self.chip)

    @cached_property
    def inputs(self) -> dict[InputsKey, Inputs]:
        calibration = self.calibration
        return inputs_of(self.graph, self.layers, calibration.samples, calibration.data is None)

    @cached_property
    def passes(self) -> dict[Node, Pass]:
        return {x.node: x for x in passes_of(self.calibration.graph, self.layers)}

    @cached_property
    def estimates(self) -> dict[Node, Estimate]:
        matrix, passes = self.chip.matrix, list(self.passes.values())
        known = sensitivities(self.calibration, self.graph, passes, self.inputs, matrix)
        return {
            node: Estimate(
                work.matrix_for(node, self.chip),
                node,
                self.inputs[inputs_key(node)],
                sensitivity,
                self.options.switches,
            )
            for node, sensitivity in known.items()
        }

    @cached_property
    def _shares_arrays(self) -> bool:
        """Tell whether arrays are too few for layers to have their own."""
        return not capacity.fits(self.layers, self.chip, share_arrays=False)

    def fits(self, choice: Choice, chip: Chip) -> bool:
        options = replace(self.options, remedies=choice.remedies)
        layers = work.on_matrix(with_remedies(self.graph, self.chip, options), self.chip)
        return not layers or capacity.fits(layers, chip, self._shares_arrays)

    def _digital_sets(self, nodes: Sequence[Node], may_be_digital: bool) -> list[list[Node]]:
        """Return which of the passes that share weights may be digital together.

        A high byte's errors are worth 256 times a low one's, so the highest go first.
        """
        name, switches = nodes[0].name, self.options.switches
        is_free = not switches.keep_on_matrix(name)
        is_cheap = is_free and self.options.goal == "accuracy" and is_depthwise(nodes[0])
        if switches.flag("digital", name) or is_cheap:
            return [list(nodes)]
        if not is_free or not (may_be_digital or is_depthwise(nodes[0]) or name in self._thin):
            return [[]]
        worths = {node: self.passes[node].worth if node in self.passes else 1 for node in nodes}
        levels = sorted(set(worths.values()), reverse=True)
        return [[], *([x for x in nodes if worths[x] >= level] for level in levels)]

    def _weighed(self, node: Node, way: Option, is_needed: bool) -> tuple[float, Array]:
        """Return the variance and the costs of one pass through arrays."""
        steps = self.graph.steps(node)
        costs = prices.on_arrays(node, steps, way, self.chip)
        if not is_needed or node not in self.estimates:
            return 0.0, costs
        estimate, rect = self.estimates[node], way.first
        if way.high_bit:
            digital = prices.on_vector_units(node, steps, self.chip)
            costs = costs * (1 + _HIGH_BIT_SHARE) + estimate.terms(rect, True) * digital
        return estimate.variance(rect, way.high_bit), costs

    @cached_property
    def _thin(self) -> list[str]:
        return thin_layers(self.graph, self.chip, self.options)

    def _digital_costs(self, node: Node, bare: Option) -> Array:
        costs = prices.on_vector_units(node, self.graph.steps(node), self.chip)
        if is_depthwise(node) or node.name in self._thin:
            return costs
        return np.asarray(np.maximum(costs, _LOYALTY * self._weighed(node, bare, False)[1]))

    def _offers_for(self, nodes: Sequence[Node], room: Room, may_be_digital: bool) -> _Offers:
        chip, matrix = self.chip, self.chip.matrix
        seen = [self.inputs[key] for key in dict.fromkeys(map(inputs_key, nodes))]
        ways = options_for(nodes[0], matrix, self.options, pn_gain(matrix, seen), room)
        bare = option(nodes[0], matrix, PLAIN, False)
        is_needed = room == "any" or "replicate" in self.options.switches.enabled
        rows: list[tuple[dict[str, Remedy], float, Array]] = []
        weighed = [{x: self._weighed(x, way, is_needed) for x in nodes} for way in ways]
        for digital in self._digital_sets(nodes, may_be_digital):
            named = {node.name: Remedy(is_digital=True) for node in digital}
            off_arrays = sum((self._digital_costs(x, bare) for x in digital), np.zeros(4))
            if not (analog := [node for node in nodes if node not in digital]):
                rows.append((named, 0.0, off_arrays))
                continue
            for way, figures in zip(ways, weighed):
                costs = off_arrays + prices.of_cells(nodes[0], way, chip, self._shares_arrays)
                remedies = named | {x.name: Remedy(way.spread, way.high_bit) for x in analog}
                variance = sum(figures[node][0] for node in analog)
                rows.append((remedies, variance, sum((figures[x][1] for x in analog), costs)))
        plain = prices.of_cells(nodes[0], bare, chip, self._shares_arrays)
        plain = sum((self._weighed(node, bare, False)[1] for node in nodes), plain)
        choices, variances, all_costs = zip(*rows)
        return _Offers(list(choices), np.nan_to_num(variances), np.array(all_costs), plain)

    def ladder(self, room: Room, may_be_digital: bool, crowding: float) -> list[Choice]:
        """Return ever dearer choices, with all the chip's arrays at the price `crowding`."""
        room = "none" if self.chip.single_issue else room
        if (room, may_be_digital) not in self._offers:
            users = users_by_weights(self.layers, self.options.switches).values()
            offers = [self._offers_for(nodes, room, may_be_digital) for nodes in users]
            self._offers[room, may_be_digital] = offers
        if not (offers := self._offers[room, may_be_digital]):
            return [Choice({}, 0.0)]
        weights = prices.goal_weights(self.options.goal, [x.plain for x in offers], self.chip)
        weights[prices.ROOM] = crowding / (self.chip.cores * self.chip.matrix.arrays)
        picks = [(x.costs @ weights + np.outer(_PRICES, x.variances)).argmin(1) for x in offers]
        return [
            Choice(
                {name: r for x, n in zip(offers, step) for name, r in x.remedies[n].items()},
                float(sum(x.variances[n] for x, n in zip(offers, step))),
            )
            for step in dict.fromkeys(map(tuple, np.transpose(picks).tolist()))
        ]

    def leading_to(self, variance: float, room: Room, may_be_digital: bool) -> list[Choice]:
        """Return ever dearer choices that fit, up to the first that is within `variance`.

        If the arrays cannot hold that one, they end with the best that they can.
        """
        chips = [self.chip] if self.part is self.chip else [self.part, self.chip]
        for chip, crowding in product(chips, _CROWDINGS):
            ladder = self.ladder(room, may_be_digital, crowding)
            ladder = ladder[: 1 + sum(choice.variance > variance for choice in ladder)]
            is_enough = chip is self.chip or ladder[-1].variance <= variance
            if is_enough and self.fits(ladder[-1], chip):
                return ladder
        return ladder[: max(bisect_left(ladder, True, key=lambda x: not self.fits(x, chip)), 1)]

    def _as_planned(self, plan: Plan, correction: float = 1) -> Iterator[tuple[LayerReport, float]]:
        """Yield what each pass has in a Plan, with the estimated variance of its errors."""
        matrix = self.chip.matrix
        stages = defaultdict[str, list[Stage]](list)
        for stage in (stage for group in plan.groups for stage in group):
            stages[stage.layer].append(stage)
        for node, estimate in self.estimates.items():
            if node.name not in stages:
                continue
            stage = stages[node.name][0]
            plain = option(node, matrix, PLAIN, False).first
            before = estimate.distance(correction * estimate.variance(plain, False))
            if not stage.rects:
                yield LayerReport(node.name, 0, False, False, 0, before, 0.0, digital=True), 0.0
                continue
            rect = max(stage.rects, key=lambda x: x.rows)
            variance = estimate.variance(rect, stage.high_bit, _sets(node, stages[node.name]))
            report = LayerReport(
                name=node.name,
                copies=rect.down * rect.across,
                high_bit=estimate.terms(rect, stage.high_bit) > 0,
                pn=rect.signs == 2,
                cells=_area(stages[node.name]) * estimate.matrix.cells_per_weight,
                error_before=before,
                error_after=estimate.distance(correction * variance),
            )
            yield report, variance

    def reports(self, plan: Plan, measured: float | None = None) -> tuple[LayerReport, ...]:
        """Return what each pass has in a Plan, with its estimated error before and after.

        The estimate tells layers apart better than it knows their sum. So it is scaled to the
        `measured` distance of the program's noisy outputs from its ideal ones.
        """
        correction = 1.0
        if measured and (total := self.variance_of(plan)):
            expected = max(estimate.distance(total) for estimate in self.estimates.values())
            correction = (
                float(np.clip(measured / expected, 1 / _MOST_CORRECTION, _MOST_CORRECTION)) ** 2
            )
        planned = {report.name: report for report, _ in self._as_planned(plan, correction)}
        return tuple(planned[node.name] for node in self.layers if node.name in planned)

    def variance_of(self, plan: Plan) -> float:
        return sum(variance for _, variance in self._as_planned(plan))


def _area(stages: Sequence[Stage]) -> int:
    """Return the room that a layer's stages take in arrays, counted in weights."""
    placed = {(stage.core, rect) for stage in stages for rect in stage.rects}
    return sum(rect.height * rect.width for _, rect in placed)


def _sets(node: Node, stages: Sequence[Stage]) -> int:
    """Return how many sets of cells share a layer's points, as strips or side by side."""
    group = len(node.shape) - 1  # the axis after those of the points
    columns = max(stage.box[group + 1][1] for stage in stages)
    return len({stage.box[:group] for stage in stages}) * max(columns // node.inputs[1].shape[1], 1)
