"""Mapping onto analog arrays: each layer gets its remedy, and what costs nothing more."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bitline.compiler.analog.fit import Treatment, fitter
from bitline.compiler.analog.inputs import inputs_key, inputs_of
from bitline.compiler.analog.options import (
    Option,
    Room,
    option,
    options_for,
    pn_gain,
    users_by_weights,
)
from bitline.compiler.analog.remedies import remedy_for
from bitline.compiler.codegen import Generated
from bitline.compiler.codegen.images import Fit
from bitline.compiler.graph.nest import PLAIN, Replication
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.resident import capacity
from bitline.compiler.plan import work
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.plan import Plan, Stage
from bitline.compiler.quant.statistics import Calibration
from bitline.compiler.tuning import best
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip, Matrix
from bitline.hardware.isa.operands import Rect

Chosen = dict[Node, Option]  # by the node of the weights


@dataclass(frozen=True)
class Mapped:
    graph: Graph
    plan: Plan
    generated: Generated
    notes: tuple[str, ...] = ()


def idle_choices(chip: Chip, options: CompileOptions) -> tuple[str, ...]:
    """Return a note on the analog options that were given for a chip that is not analog."""
    idle = [name for name in options.switches.enabled if name != "multi-point"]
    if options.goal == "accuracy":
        idle.append("the goal accuracy")
    if not idle:
        return ()
    return (f"{chip.name} has no analog errors, so nothing comes of {', '.join(idle)}",)


class _Mapper:
    """This knows the inputs of a graph's layers, and from them what each may get for nothing."""

    def __init__(
        self, graph: Graph, calibration: Calibration, chip: Chip, options: CompileOptions
    ) -> None:
        self.graph, self.chip, self.options = graph, chip, options
        layers, samples = work.on_matrix(graph, chip), calibration.frames or calibration.samples
        self.inputs = inputs_of(graph, layers, samples, calibration.data is None)
        self.users = users_by_weights(layers, options.switches)

    def _offer(self, nodes: list[Node], room: Room) -> Option:
        node, matrix = nodes[0], self.chip.matrix
        seen = [self.inputs[key] for key in dict.fromkeys(map(inputs_key, nodes))]
        (offer,) = options_for(node, matrix, self.options, pn_gain(matrix, seen), room)
        high_bit = offer.high_bit or remedy_for(node.name, self.options).high_bit
        planned = node.nests[0].spread
        return option(node, matrix, offer.spread if planned == PLAIN else planned, high_bit)

    def offers(self, room: Room) -> Chosen:
        return {weights: self._offer(nodes, room) for weights, nodes in self.users.items()}

    def fit(self, chosen: Chosen) -> Fit:
        treatments = {}
        for weights, choice in chosen.items():
            name, switches = self.users[weights][0].name, self.options.switches
            amplify, trim = (bool(switches.flag(x, name, True)) for x in ("amplify", "trim"))
            treatments[weights] = Treatment(amplify, choice.high_bit, trim)
        return fitter(self.chip.matrix, self.inputs, treatments)

    def spread(self, chosen: Chosen) -> Graph:
        """Return the graph with the chosen replication on each layer."""
        spreads = {node: chosen[w].spread for w, nodes in self.users.items() for node in nodes}

        def change(old: Node, node: Node) -> Node:
            plain = spreads.get(old, PLAIN) == PLAIN
            return node if plain else replace(node, op=replace(node.op, spread=spreads[old]))  # type: ignore[call-arg]

        return self.graph.rebuild(change)

    def noted(self, plan: Plan, chosen: Chosen) -> Plan:
        """Return the Plan with a mark on each stage that has `high-bit`."""
        marked = {x.name for w, nodes in self.users.items() for x in nodes if chosen[w].high_bit}
        groups = (
            tuple(replace(x, high_bit=True) if x.layer in marked else x for x in group)
            for group in plan.groups
        )
        return replace(plan, groups=tuple(groups))

    def _costs_nothing(self, chosen: Chosen) -> bool:
        """Return whether a choice fits.

        Rows to spare are free where each rectangle has an array to itself.
        """
        arrays = sum(choice.sizes.total() for choice in chosen.values())
        if 2 * arrays <= self.chip.cores * self.chip.matrix.arrays:
            return True
        return capacity.fits(work.on_matrix(self.spread(chosen), self.chip), self.chip, True)

    def candidates(self) -> Iterator[Chosen]:
        """Yield choices, the best first. The last is tried even if it seems not to fit."""
        rooms: tuple[Room, ...] = () if self.chip.single_issue else ("rows", "signs")
        yield from filter(self._costs_nothing, map(self.offers, rooms))
        yield self.offers("none")


def _heights(plan: Plan, graph: Graph, matrix: Matrix) -> dict[Node, int]:
    """Return how many times over each set of weights has its rows, down to the next rectangle."""
    placed = defaultdict[tuple[int, int], list[tuple[Rect, Node]]](list)
    for stage in (stage for group in plan.groups for stage in group):
        node = graph.by_name[stage.layer]
        slices = matrix.for_weight_bits(node.weight_bits).slices
        for rect in stage.rects:  # whose columns count slices here, since layers differ in those
            sliced = replace(rect, column=rect.column * slices, columns=rect.columns * slices)
            placed[stage.core, rect.array].append((sliced, node.inputs[1]))
    heights: dict[Node, int] = {}
    rows = matrix.rows
    for pairs in placed.values():
        for rect, weights in pairs:
            under = (x for x, _ in pairs if -x.width < x.column - rect.column < rect.width)
            floor = min((x.row for x in under if x.row > rect.row), default=rows)
            heights[weights] = min(heights.get(weights, rows), (floor - rect.row) // rect.rows)
    return heights


def onto_spare_rows(
    graph: Graph, plan: Plan, calibration: Calibration, chip: Chip, options: CompileOptions
) -> tuple[Graph, Plan, Fit]:
    """Give each layer of a Plan that has no copies what its spare rows allow, and fit it."""
    mapper = _Mapper(graph, calibration, chip, options)
    heights, chosen = _heights(plan, graph, chip.matrix), mapper.offers("rows")
    for weights, offer in chosen.items():
        signs = min(offer.spread.signs, heights[weights])
        down = min(offer.spread.down, heights[weights] // signs)
        chosen[weights] = replace(offer, spread=Replication(down, offer.spread.across, signs))

    def filled(stage: Stage) -> Stage:
        if not stage.rects:
            return stage
        spread = chosen[graph.by_name[stage.layer].inputs[1]].spread
        if spread == PLAIN:
            return stage
        rects = (replace(rect, down=spread.down, signs=spread.signs) for rect in stage.rects)
        return replace(stage, rects=tuple(rects))

    plan = replace(plan, groups=tuple(tuple(map(filled, group)) for group in plan.groups))
    return mapper.spread(chosen), mapper.noted(plan, chosen), mapper.fit(chosen)


def map_onto_analog(
    graph: Graph, calibration: Calibration, chip: Chip, options: CompileOptions
) -> Mapped:
    """Map and generate a graph, with as many of the free techniques as fit the chip."""
    if chip.single_issue and {"replicate", "high-bit", "pn"} & {*options.switches.enabled}:
        raise BitlineError("replicate, high-bit and pn are not modelled on single-issue cores")
    mapper, tried = _Mapper(graph, calibration, chip, options), []
    for chosen in mapper.candidates():
        if chosen in tried:
            continue
        tried.append(chosen)
        spread = mapper.spread(chosen)
        try:
            plan, generated = best(spread, chip, options, mapper.fit(chosen))
            return Mapped(spread, mapper.noted(plan, chosen), generated)
        except DoesNotFit as error:
            failure = error
    raise failure
