"""Bitline's own search for chips that hold their weights: which design, and on which cores."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from math import inf
from operator import attrgetter
from typing import Literal

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.interface import Mapper, MappingProblem, Placement
from bitline.compiler.mappers.resident import flow, pipelined
from bitline.compiler.mappers.resident.copies import strips
from bitline.compiler.mappers.resident.designs import Designs, designs, sharing_designs
from bitline.compiler.mappers.resident.flow import Forms
from bitline.compiler.mappers.resident.pipelined import Style
from bitline.compiler.mappers.resident.replication import then_without_copies
from bitline.compiler.mappers.resident.seating import Seating, seatings
from bitline.compiler.mappers.resident.seats import on_mesh
from bitline.compiler.plan import work
from bitline.compiler.plan.plan import Plan, Stage
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

Figure = Literal["cycles", "interval_cycles", "energy_pj"]
_FIGURES: dict[str, Figure] = {
    "latency": "cycles",
    "throughput": "interval_cycles",
    "energy": "energy_pj",
}
# Twice the arrays must gain 2%, and twice the stages 3%. A smaller gain may be the model's error,
# and ignoring it gives all chips that are large enough the same design.
_ARRAY_THRIFT, _STAGE_THRIFT = 0.025, 0.045
# For each figure, so many designs are seated, and so many layers in all.
_SEATED_DESIGNS, _SEATED_LAYERS = (3, 12), 400
_SIZES_AN_OCTAVE, _SEATED_OF_A_SIZE = 3, 2  # a design's size is its number of stages
_RETREAT = 0.985  # of what a design fills, after it found too few cores
_FREE_REFUSALS = 10  # after so many, each retreat is one step longer than the last
_RIVAL = 1.08  # the model may be wrong about two seatings whose figures lie so close
_SMALL_RIVAL, _FEW_STAGES = 1.25, 32  # it errs more on small designs, which are quick to time
_NOTICEABLE = 1.01  # a larger design than thrift allows is a rival if it gains so much
_SMALLER = 0.8  # a rival with so few of the stages waits less for links, which the model leaves out
_RIVALS_STAGES = 400  # in all, which bounds the time that it takes to judge them
# The model leaves out that stages take turns at too few contexts, so the estimate sees more rivals.
_EFFORT_WITH_TURNS = 4


class Search(Mapper):
    """This places one copy of each weight. Faster designs say more than a Placement can."""

    takes_multi_point = True

    def placements(self, problem: MappingProblem) -> Iterator[Placement]:
        for candidate in then_without_copies([], problem):
            yield Placement(candidate.layers, candidate.cut, may_move_cores=True)


def _merit(figure: Array | float, arrays: Array | int, stages: Array | int) -> Array:
    return np.asarray(figure * np.maximum(arrays, 1) ** _ARRAY_THRIFT * stages**_STAGE_THRIFT)


def _merit_of(seating: Seating, figure: Figure) -> float:
    return float(_merit(getattr(seating, figure), seating.arrays, seating.stages))


def _promising(
    found: Designs, figure: Figure, chip: Chip, seated: Callable[[int], list[Seating]]
) -> Iterator[Seating]:
    """Seat the designs that promise most, until no other can beat the best.

    A design keeps less of its promise the more stages share a core, so all sizes get their turn.
    """
    cores = chip.cores
    bounds = {
        "cycles": found.cycles,
        "interval_cycles": found.interval_cycles,
        "energy_pj": found.active_pj + chip.cost.static_energy(1, 1) * found.cycles,
    }
    promise = _merit(bounds[figure], found.arrays, found.stages)
    size = np.floor(np.log2(found.stages) * _SIZES_AN_OCTAVE)
    is_open = found.arrays <= cores * chip.matrix.arrays
    is_open &= found.stages <= max(
        cores * chip.contexts, found.stages[is_open].min(initial=1 << 30)
    )
    of_arrays = (found.arrays + found.gaps / 2) / chip.matrix.arrays
    fill = np.maximum(of_arrays, found.stages / chip.contexts)  # in cores
    needs = np.stack([found.arrays, found.gaps, found.stages])
    most_seated = np.clip(_SEATED_LAYERS // len(found.picks), *_SEATED_DESIGNS)
    least, tried, refused = inf, Counter[float](), 0
    for design in np.argsort(promise, kind="stable").tolist():
        if promise[design] >= least or tried.total() >= most_seated:
            return
        if not is_open[design] or tried[size[design]] == _SEATED_OF_A_SIZE:
            continue
        if ways := seated(design):
            yield from ways
            least = min(least, *(_merit_of(seating, figure) for seating in ways))
            tried[size[design]] += 1
            continue
        refused += 1
        if refused <= _FREE_REFUSALS:  # a design with fewer gaps or fewer stages may yet fit
            is_open &= (needs < _RETREAT * needs[:, [design]]).any(axis=0)
        else:
            is_open &= fill < _RETREAT ** (refused - _FREE_REFUSALS) * fill[design]


def pool(graph: Graph, chip: Chip, forms: Forms) -> list[Seating]:
    """Return the seatings among which every goal chooses. Layers may take the other `forms`.

    Since all goals see the same, none has a better one for another's figure.
    """
    chip = work.for_weights(graph, chip)
    layers = flow.layers_of(graph, chip, forms)
    if not layers:
        return []
    families = [*filter(None, (designs(graph, layers, chip), sharing_designs(graph, layers, chip)))]
    ways: list[Seating] = []
    for found in families:
        seated = cache(partial(seatings, graph, layers, found, chip))
        for figure in _FIGURES.values():
            ways += _promising(found, figure, chip, seated)
    return list(dict.fromkeys(ways))


def rivals(ways: Sequence[Seating], goal: str, effort: int = 1) -> list[Seating]:
    """Return the best seating for the goal, and then those that may really be better.

    Those are the choices of other goals, of fewer stages, and of a search without thrift,
    where the model puts them close.
    """
    if not ways:
        return []
    wanted = _FIGURES.get(goal, "cycles")
    best, *rest = sorted(ways, key=partial(_merit_of, figure=wanted))
    others = [min(ways, key=partial(_merit_of, figure=x)) for x in _FIGURES.values()]
    others += islice((x for x in rest if x.stages < _SMALLER * best.stages), 1)
    figure = attrgetter(wanted)
    margin = _SMALL_RIVAL if best.stages <= _FEW_STAGES else _RIVAL
    others += [x for x in [min(ways, key=figure)] if _NOTICEABLE * figure(x) < figure(best)]
    close = sorted((x for x in others if figure(x) <= margin * figure(best)), key=figure)
    chosen = list(dict.fromkeys([best, *close]))[: max(_RIVALS_STAGES // best.stages, 1)]
    return list(dict.fromkeys([*chosen, *rest]))[: max(len(chosen), effort)]


def stages_of(seating: Seating, chip: Chip) -> dict[Node, list[Stage]]:
    """Return every layer's stages, not yet tiled."""
    cores = on_mesh(np.concatenate(seating.seats), chip)
    taken = dict.fromkeys(cores, 0)  # arrays
    stages: dict[Node, list[Stage]] = {}
    for place, (member, seats) in enumerate(zip(seating.members, seating.seats)):
        node, owner, shares = member.layer.node, member.layer.owner, member.split.shares
        rank = len(node.nests[0].axes("row")) if member.split.arrays else 0
        nests = [node.nests[share.part] for share in shares]
        boxes = [
            strips(nest, nest.box[:rank] + share.box[rank:], member.copies)
            for nest, share in zip(nests, shares)
        ]
        pieces = [member.split.pieces(nest, share) for nest, share in zip(nests, shares)]
        stages[node] = []
        for number, seat in enumerate(seats.tolist()):
            copy, block = divmod(number, len(shares))
            if seating.shared and place in seating.shared.rects:
                rects = seating.shared.rects[place][number]
            elif owner is node:
                rects = tuple(replace(x, array=i) for i, x in enumerate(pieces[block], taken[seat]))
                taken[seat] += len(rects)
            else:
                rects = stages[owner][number].rects
            share, after = shares[block], number + 1 if shares[block].continues else None
            stages[node].append(
                Stage(
                    node.name, share.part, cores[seat], boxes[block][copy], rects=rects, next=after
                )
            )
    return stages


def offers(
    graphs: Sequence[Graph], chip: Chip, goal: str, effort: int
) -> Iterator[tuple[Graph, Plan]]:
    """Yield the Plans that are worth timing, each with the variant of the graph that it is for."""
    graph_of = {seating: graph for graph in graphs for seating in pool(graph, chip, {})}
    style = Style(has_margin=True, moves_cores=True)
    if any(seating.stages > chip.cores * chip.contexts for seating in graph_of):
        effort = max(effort, _EFFORT_WITH_TURNS)
    for seating in rivals(list(graph_of), goal, effort):
        graph = graph_of[seating]
        with suppress(DoesNotFit):
            yield graph, pipelined.plan(graph, stages_of(seating, chip), chip, style, ())
