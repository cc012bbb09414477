"""Mapping a model's weights onto a crossbar chip: blocks, copies of them, and their cores."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Node
from bitline.compiler.mappers.resident import blocks, copies
from bitline.compiler.mappers.resident.copies import Demand
from bitline.compiler.mappers.resident.packing import Block, Rules, Spot, pack
from bitline.compiler.plan.aim import Aim
from bitline.compiler.plan.plan import Stage
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import MAX_CORES, Chip

_MAX_BLOCKS = 512  # copies beyond this many blocks buy little, and swell the code
_TILTS = (0.0, 0.5, 1.0)
_RETREAT = 0.96  # of the arrays, each time that the blocks do not pack
# Bytes through the port of `shared` for each sum. A result is a byte that is written, and that is
# read and written again on its way to its readers. So is a partial sum, which has four bytes.
_RESULT_BYTES = 3
_PARTIAL_SUM_BYTES = 3 * 4
_VECTOR_OPERATIONS = 2  # for each sum: adding to it, and rescaling it


@dataclass(frozen=True)
class Placed:
    stages: dict[Node, list[Stage]]
    interval_cycles: float  # of the slowest layer
    latency_cycles: float  # by the cost model


def layer_blocks(node: Node, chip: Chip, arrays: int, tight: bool) -> list[Block]:
    """One copy of a layer's weights, in blocks of at most so many arrays."""
    nest, found = node.nests[0], []
    for chain in blocks.chains(nest, chip.matrix, arrays, tight, chip.cores):
        for box in chain:
            sizes = box_shape(box)
            inputs = prod(sizes[axis] for axis in nest.axes("row", "group", "depth"))
            sums = prod(sizes[axis] for axis in nest.axes("row", "group", "column"))
            sum_bytes = _RESULT_BYTES if len(chain) == 1 else _PARTIAL_SUM_BYTES
            port = chip.memory.shared.cost.cycles(inputs + sums * sum_bytes)
            side = max(port, _VECTOR_OPERATIONS * float(chip.vector.cost.cycles(sums)))
            pieces = tuple(blocks.pieces(nest, box, chip.matrix))
            found.append(Block(node, box, pieces, box is not chain[-1], side))
    return found


def _owners(layers: Sequence[Node]) -> list[Node]:
    """The first layer that has each set of weights."""
    return list({node.inputs[1]: node for node in reversed(layers)}.values())[::-1]


def _demand(own: list[Block], chip: Chip, shared: bool) -> Demand:
    nest = own[0].layer.nests[0]
    widest = max(piece.width for block in own for piece in block.pieces)
    side = max(block.side_cycles for block in own) / prod(nest.shape[a] for a in nest.axes("row"))
    cycles = max(float(chip.matrix.cost.pass_cycles(widest)), side)
    return Demand.of(nest, sum(len(block.pieces) for block in own), len(own), cycles, shared)


def copied(own: list[Block], count: int) -> list[Block]:
    nest = own[0].layer.nests[0]
    boxes = zip(*(copies.strips(nest, block.box, count) for block in own))
    return [
        replace(block, box=box, side_cycles=block.side_cycles / count)
        for strip in boxes
        for block, box in zip(own, strip)
    ]


def stages_of(node: Node, placed: Sequence[tuple[Block, Spot]]) -> list[Stage]:
    """A layer that shares another's weights has points of its own."""
    rank, stages = len(node.inputs[1].shape), []
    for number, (block, (core, rects)) in enumerate(placed):
        box = block.box if block.layer is node else node.nests[0].box[:-rank] + block.box[-rank:]
        after = number + 1 if block.continues else None
        stages.append(Stage(node.name, 0, core, box, rects=rects, next=after))
    return stages


class _Mapper:
    """Mappings for one way of cutting the layers into blocks."""

    def __init__(self, layers: Sequence[Node], chip: Chip, arrays: int, tight: bool) -> None:
        self.layers, self.chip = layers, chip
        uses = Counter(node.inputs[1] for node in layers)
        self.blocks = {
            node.name: layer_blocks(node, chip, arrays, tight) for node in _owners(layers)
        }
        self.demands = {
            name: _demand(own, chip, shared=uses[own[0].layer.inputs[1]] > 1)
            for name, own in self.blocks.items()
        }

    def arrays(self, counts: Mapping[str, int]) -> int:
        return sum(each.arrays * counts[name] for name, each in self.demands.items())

    def packed(self, counts: Mapping[str, int], tries: Sequence[Rules]) -> Placed | None:
        wanted = [block for name, own in self.blocks.items() for block in copied(own, counts[name])]
        spots = next(
            (found for rules in tries if (found := pack(wanted, self.chip, rules)) is not None),
            None,
        )
        if spots is None:
            return None
        placed: dict[Node, list[tuple[Block, Spot]]] = defaultdict(list)
        for block, spot in zip(wanted, spots):
            placed[block.layer.inputs[1]].append((block, spot))
        stages = {node: stages_of(node, placed[node.inputs[1]]) for node in self.layers}
        return Placed(
            stages, copies.interval(self.demands, counts), copies.latency(self.demands, counts)
        )

    def without_copies(self, share_arrays: bool) -> Placed | None:
        counts = dict.fromkeys(self.demands, 1)
        if share_arrays:
            return self.packed(counts, [Rules(largest_first=True, share_arrays=True)])
        return self.packed(counts, [*self._rules(counts, False), Rules(largest_first=True)])

    def _rules(self, counts: Mapping[str, int], puma: bool) -> list[Rules]:
        """A core keeps a context for other layers, and time for its transfers."""
        interval, most = copies.interval(self.demands, counts), max(self.chip.contexts - 1, 1)
        if puma:
            return [Rules(one_layer_a_core=True, most_blocks=most, most_side_cycles=interval)]
        return [
            Rules(largest_first, most_blocks=most, most_side_cycles=share * interval)
            for share in (0.5, 1)
            for largest_first in (False, True)
        ]

    def with_copies(self, tilt: float, floor_cycles: float, puma: bool) -> Placed | None:
        chip = self.chip
        most_blocks = min(_MAX_BLOCKS, chip.cores * max(chip.contexts // 2, 1))
        budget = chip.cores * chip.matrix.arrays
        steps = list(copies.grow(self.demands, budget, most_blocks, floor_cycles, tilt))
        if not tilt:  # the last copies are wasted if they leave the slowest layer as it was
            ends = {copies.interval(self.demands, counts): counts for counts in reversed(steps)}
            steps = [
                steps[0],
                *(counts for counts in reversed(ends.values()) if counts is not steps[0]),
            ]
        for counts in reversed(steps[1:]):
            if self.arrays(counts) <= budget:
                if placed := self.packed(counts, self._rules(counts, puma)):
                    return placed
                budget = int(self.arrays(counts) * _RETREAT)
        return None


def _without_copies(layers: Sequence[Node], chip: Chip) -> Placed | None:
    """From the loosest packing to the tightest."""
    arrays = chip.matrix.arrays
    room = chip.cores * arrays * chip.matrix.rows * chip.matrix.weights_per_row
    if sum(node.inputs[1].size for node in _owners(layers)) > room:
        return None
    smaller = [(-(-arrays // parts), True, True) for parts in (2, 4, 8)]
    tries = (arrays, False, False), (arrays, True, False), (arrays, True, True), *smaller
    found = (
        _Mapper(layers, chip, most, tight).without_copies(share)
        for most, tight, share in dict.fromkeys(tries)
    )
    return next(filter(None, found), None)


def fits(layers: Sequence[Node], chip: Chip, share_arrays: bool) -> bool:
    if share_arrays:
        return _without_copies(layers, chip) is not None
    mappers = (_Mapper(layers, chip, chip.matrix.arrays, tight) for tight in (False, True))
    return any(mapper.without_copies(share_arrays=False) for mapper in mappers)


def too_large(layers: Sequence[Node], chip: Chip) -> DoesNotFit:
    matrix, owners = chip.matrix, _owners(layers)
    mapper = _Mapper(layers, chip, matrix.arrays, tight=True)
    needed, have = mapper.arrays(dict.fromkeys(mapper.demands, 1)), chip.cores * matrix.arrays
    chips, advice = max(chip.chips + 1, -(-needed * chip.chips // have)), ""
    wanted = {"matrix.arrays": max(-(-needed // chip.cores), matrix.arrays + 1)}
    # Single-issue chips cannot be chained.
    most_cores = 0 if chip.single_issue else min(MAX_CORES, 2 * needed + chip.cores)
    while not advice and chips * chip.cores_per_chip <= most_cores:
        larger = _Mapper(
            layers, chip.model_copy(update={"chips": chips}), matrix.arrays, tight=True
        )
        if larger.without_copies(share_arrays=False):
            advice, wanted = f", and {chips} such chips would hold them", {"chips": chips}
        chips += 1 + chips // 16
    weights = sum(node.inputs[1].size for node in owners)
    return DoesNotFit(
        f"the model's {weights:,} weights need {needed:,} arrays of {matrix.rows} x "
        f"{matrix.weights_per_row} weights, in blocks that each lie in one core; the chip has "
        f"{have:,} arrays in {chip.cores:,} cores{advice}",
        wanted,
    )


def placements(
    layers: Sequence[Node], chip: Chip, aim: Aim, floor_cycles: float
) -> Iterator[Placed]:
    """The best first, and last the one without copies. None at all if the weights do not fit.

    No layer gets copies that would make it faster than `floor_cycles`.
    """
    if (plain := _without_copies(layers, chip)) is None:
        return
    puma = aim.strategy == "puma"
    tilts = () if aim.goal == "memory" else _TILTS[:1] if puma else _TILTS
    mappers = [_Mapper(layers, chip, chip.matrix.arrays, tight) for tight in (False, True)]
    found = [m.with_copies(tilt, floor_cycles, puma) for tilt in tilts for m in mappers]
    by_interval = aim.goal == "throughput" or puma
    yield from sorted(
        filter(None, found), key=lambda p: (p.interval_cycles * by_interval, p.latency_cycles)
    )
    yield plain
