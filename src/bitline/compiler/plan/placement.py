"""Putting blocks of weights on the arrays of a crossbar chip."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitline.compiler.graph.nest import Box
from bitline.compiler.graph.nodes import Node
from bitline.compiler.plan import blocks
from bitline.compiler.plan.plan import Stage
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.operands import Rect

Space = tuple[int, int, int, int, int]  # array, row, column, rows, columns
Spot = tuple[int, tuple[Rect, ...]]  # a core and its rectangles


@dataclass(frozen=True)
class _Block:
    weights: Node
    box: Box
    pieces: list[Rect]
    continues: bool  # the next block takes its partial sums


def snake(chip: Chip) -> list[int]:
    """The cores in an order in which each is next to the one before."""
    across = chip.mesh[0]
    return sorted(
        range(chip.cores), key=lambda core: (core // across, core * (-1) ** (core // across))
    )


def _fit(pieces: list[Rect], free: list[Space], share: bool) -> tuple[list[Rect], list[Space]]:
    """The pieces in the smallest spaces that hold them, and what is left. No rects if one fails."""
    free, rects = list(free), []
    for piece in pieces:
        fitting = (s for s in free if s[3] >= piece.rows and s[4] >= piece.columns)
        if (space := min(fitting, key=lambda s: s[3] * s[4], default=None)) is None:
            return [], []
        free.remove(space)
        array, row, column, rows, columns = space
        rects.append(replace(piece, array=array, row=row, column=column))
        beside = array, row, column + piece.columns, piece.rows, columns - piece.columns
        below = array, row + piece.rows, column, rows - piece.rows, columns
        free += [rest for rest in (beside, below) if share and rest[3] and rest[4]]
    return rects, free


def _pack(wanted: list[_Block], chip: Chip, share: bool) -> list[Spot] | None:
    """A core for each block if there are enough; else the largest blocks first."""
    matrix, cores = chip.matrix, snake(chip)
    empty = [(array, 0, 0, matrix.rows, matrix.weights_per_row) for array in range(matrix.arrays)]
    if len(wanted) <= len(cores):
        return [(c, tuple(_fit(b.pieces, empty, False)[0])) for c, b in zip(cores, wanted)]
    areas = [sum(piece.rows * piece.columns for piece in block.pieces) for block in wanted]
    free = dict.fromkeys(cores, empty)
    room = dict.fromkeys(cores, matrix.arrays * matrix.rows * matrix.weights_per_row)
    held: Counter[tuple[int, Node]] = Counter()
    spots: dict[int, Spot] = {}
    for number in sorted(range(len(wanted)), key=lambda n: -areas[n]):
        block = wanted[number]
        # Whole arrays go to the emptiest core, to spread the work. Shared ones fill a core up.
        for core in cores if share else sorted(cores, key=lambda c: -len(free[c])):
            if room[core] >= areas[number] and held[core, block.weights] < chip.contexts:
                rects, left = _fit(block.pieces, free[core], share)
                if rects:
                    break
        else:
            return None
        free[core], spots[number] = left, (core, tuple(rects))
        room[core] -= areas[number]
        held[core, block.weights] += 1
    return [spots[number] for number in range(len(wanted))]


def _blocks(layers: Sequence[Node], chip: Chip, arrays: int, tight: bool) -> list[_Block]:
    first_users = {node.inputs[1]: node.nests[0] for node in layers}
    return [
        _Block(weights, box, blocks.pieces(nest, box, chip.matrix), box is not chain[-1])
        for weights, nest in first_users.items()
        for chain in blocks.chains(nest, chip.matrix, arrays, tight)
        for box in chain
    ]


def _too_large(layers: Sequence[Node], chip: Chip) -> DoesNotFit:
    matrix = chip.matrix
    weights = {node.inputs[1]: node.nests[0] for node in layers}
    total = sum(x.size for x in weights)
    have = chip.cores * matrix.arrays
    cut = _blocks(layers, chip, matrix.arrays, tight=True)
    return DoesNotFit(
        f"the model's {total:,} weights need {sum(len(block.pieces) for block in cut):,} arrays of "
        f"{matrix.rows} x {matrix.weights_per_row} weights in {len(cut):,} blocks, each within one "
        f"core; the chip has {have:,} arrays in {chip.cores:,} cores, with room for "
        f"{have * matrix.rows * matrix.weights_per_row:,} weights (mesh, chips, matrix.arrays)"
    )


def place(layers: Sequence[Node], chip: Chip) -> dict[Node, list[Stage]]:
    """The stages of each layer whose weights go on arrays. Layers with equal weights share them."""
    arrays = chip.matrix.arrays
    room = chip.cores * arrays * chip.matrix.rows * chip.matrix.weights_per_row
    if sum(weights.size for weights in {node.inputs[1] for node in layers}) > room:
        raise _too_large(layers, chip)
    smaller = [(-(-arrays // parts), True, True) for parts in (2, 4, 8)]
    tries = (arrays, False, False), (arrays, True, False), (arrays, True, True), *smaller
    for most, tight, share in dict.fromkeys(tries):
        wanted = _blocks(layers, chip, most, tight)
        if (spots := _pack(wanted, chip, share)) is not None:
            break
    else:
        raise _too_large(layers, chip)
    placed: dict[Node, list[tuple[_Block, Spot]]] = {}
    for block, spot in zip(wanted, spots):
        placed.setdefault(block.weights, []).append((block, spot))

    def stages(node: Node) -> list[Stage]:
        rank = len(node.inputs[1].shape)
        points = node.nests[0].box[:-rank]
        return [
            Stage(node.name, 0, core, points + block.box[-rank:], rects=rects, next=after)
            for number, (block, (core, rects)) in enumerate(placed[node.inputs[1]])
            for after in [number + 1 if block.continues else None]
        ]

    return {node: stages(node) for node in layers}
