"""Completing a mapper's placement into a Plan: its stages first, and then tiles and buffers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from bitline.compiler.graph.nodes import Node
from bitline.compiler.mappers.common import sequential
from bitline.compiler.mappers.common.split import spread
from bitline.compiler.mappers.interface import LayerPlacement, MappingProblem, Placement
from bitline.compiler.mappers.placement_check import WrongPlacement, check_form
from bitline.compiler.mappers.resident import copies, pipelined
from bitline.compiler.mappers.resident.packing import Block, Spot
from bitline.compiler.mappers.resident.pipelined import Style
from bitline.compiler.mappers.resident.weights import WeightBlocks, copied, stages_of
from bitline.compiler.plan import work
from bitline.compiler.plan.check import problems
from bitline.compiler.plan.plan import Plan, Stage
from bitline.errors import DoesNotFit

# From the fastest to the one that needs the least memory.
_STYLES = (Style(), Style(slack="overlapped"), Style(share=0.4, slack="overlapped"))
Stages = dict[Node, list[Stage]]


def complete(problem: MappingProblem, placement: Placement) -> Plan:
    """Return the Plan for a placement, once the checker has accepted it.

    Raises BitlineError, with the cause, if the placement is wrong or its buffers do not fit.
    """
    plan = next(completions(problem, [placement]))
    if wrong := problems(problem.graph, plan, problem.chip):
        raise WrongPlacement(f"the placement is wrong: {wrong[0]}")
    return plan


def completions(problem: MappingProblem, placements: Iterable[Placement]) -> Iterator[Plan]:
    """Yield a Plan for each placement, and then for the last one Plans that need less memory."""
    graph, chip = problem.graph, problem.chip
    first_style, *other_styles = _STYLES[1:] if problem.goal == "memory" else _STYLES
    last = None

    def as_pipeline(placement: Placement, stages: Stages, style: Style) -> Iterator[Plan]:
        has_groups = any(layer.group is not None for layer in placement.layers.values())
        if chip.matrix.holds_weights or has_groups:
            style = replace(
                style,
                barriers=placement.waits_for_whole_inputs,
                moves_cores=placement.may_move_cores,
            )
            with suppress(DoesNotFit):
                yield pipelined.plan(graph, stages, chip, style, _group_starts(problem, placement))

    for placement in placements:
        last = placement, _stages(problem, placement)
        yield from as_pipeline(*last, first_style)
        if not chip.matrix.holds_weights:
            with suppress(DoesNotFit):
                yield sequential.loading_early(graph, list(last[1].values()), chip)
            with suppress(DoesNotFit):
                yield next(sequential.plans(graph, list(last[1].values()), chip))
    if last is not None:
        for style in other_styles:
            yield from as_pipeline(*last, style)
        yield from sequential.plans(graph, list(last[1].values()), chip)


def _group_starts(problem: MappingProblem, placement: Placement) -> set[str]:
    """Return the names of the layers at which a new group begins."""
    placed = (x.name for x in problem.layers if x.name in placement.layers)
    groups = [
        (name, group) for name in placed if (group := placement.layers[name].group) is not None
    ]
    for (before, earlier), (name, group) in pairwise(groups):
        if group < earlier:
            raise WrongPlacement(
                f"layer '{name}' is in group {group}, and follows '{before}' in group {earlier}: "
                "groups must rise in the order of the layers"
            )
    return {name for (_, earlier), (name, group) in pairwise(groups) if group > earlier}


def _stages(problem: MappingProblem, placement: Placement) -> Stages:
    """Return every layer's stages for a placement, not yet tiled."""
    check_form(problem, placement)
    graph, chip = problem.graph, problem.chip
    stages, interval_cycles = _on_arrays(problem, placement)
    for node in work.layers(graph):
        if node not in stages and (placed := placement.layers.get(node.name)):
            stages[node] = _shared_out(problem, node, [int(core) for core in placed.cores])
        elif not chip.matrix.holds_weights:
            stages[node] = spread(node, chip, chip.cores)
    return pipelined.beside_arrays(graph, stages, interval_cycles, chip)


def _shared_out(problem: MappingProblem, node: Node, cores: Sequence[int]) -> list[Stage]:
    """Share a layer without arrays among these cores.

    Beside arrays, all cores work on the same row at once. Elsewhere the cheapest cut is used.
    """
    if not problem.chip.matrix.holds_weights:
        stages = spread(node, problem.chip, len(cores))
        return [replace(stage, core=cores[stage.core]) for stage in stages]
    return [
        Stage(node.name, part, core, box)
        for part, nest in enumerate(node.nests)
        for core, box in zip(cores, copies.strips(nest, nest.box, len(cores)))
    ]


def _on_arrays(problem: MappingProblem, placement: Placement) -> tuple[Stages, float]:
    """Return the stages of the layers on arrays, and the cycles of the slowest of them."""
    chip = work.for_weights(problem.graph, problem.chip)
    layers = work.on_matrix(problem.graph, chip)
    weights = WeightBlocks.of(layers, chip, placement.cut)
    free = _free_arrays(problem, placement)
    spots: dict[Node, list[tuple[Block, Spot]]] = {}
    for name, one_copy in weights.blocks.items():
        blocks = copied(one_copy, int(placement.layers[name].copies))
        block_spots = _spots(name, blocks, placement.layers[name], free)
        spots[one_copy[0].layer.inputs[1]] = list(zip(blocks, block_spots))
    counts = {name: placement.layers[name].copies for name in weights.blocks}
    stages = {node: stages_of(node, spots[node.inputs[1]]) for node in layers}
    return stages, copies.interval(weights.demands, counts)


def _free_arrays(problem: MappingProblem, placement: Placement) -> dict[int, list[int]]:
    """Return for each core the arrays that the placement does not name."""
    named = defaultdict[int, set[int]](set)
    for placed in placement.layers.values():
        for core, arrays in zip(placed.cores, () if placed.arrays is None else placed.arrays):
            named[core].update(arrays)
    cores = {core for placed in placement.layers.values() for core in placed.cores}
    numbers = range(problem.arrays_per_core)
    return {core: [array for array in numbers if array not in named[core]] for core in cores}


def _spots(
    name: str, blocks: Sequence[Block], placed: LayerPlacement, free: dict[int, list[int]]
) -> Iterator[Spot]:
    """Yield the core and the rectangles of each block. Arrays that it takes leave `free`."""
    for what, given in (
        ("cores", placed.cores),
        ("arrays", placed.arrays),
        ("corners", placed.corners),
    ):
        if given is not None and len(given) != len(blocks):
            raise WrongPlacement(
                f"layer '{name}' has {len(blocks)} blocks in its {placed.copies} copies, and its "
                f"`{what}` has {len(given)} items: it needs one for each block"
            )
    for number, (block, core) in enumerate(zip(blocks, placed.cores)):
        count = len(block.pieces)
        if placed.arrays is None:
            arrays, free[core] = free[core][:count], free[core][count:]
        else:
            arrays = list(placed.arrays[number])
        corners = [(0, 0)] * count if placed.corners is None else placed.corners[number]
        needs = f"a block of layer '{name}' needs {count} arrays"
        if len(arrays) != count and placed.arrays is None:
            raise WrongPlacement(f"{needs}, and core {core} has {len(arrays)} left")
        if len(arrays) != count:
            raise WrongPlacement(f"{needs}, and `arrays` gives it {len(arrays)}")
        if len(corners) != count:
            raise WrongPlacement(f"{needs}, and `corners` gives it {len(corners)}")
        rects = (
            replace(piece, array=int(array), row=int(row), column=int(column))
            for piece, array, (row, column) in zip(block.pieces, arrays, corners)
        )
        yield int(core), tuple(rects)
