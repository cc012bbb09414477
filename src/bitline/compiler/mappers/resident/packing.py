"""Fitting blocks of weights into the arrays of cores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import NamedTuple

from bitline.compiler.graph.nest import Box
from bitline.compiler.graph.nodes import Node
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.operands import Rect

Spot = tuple[int, tuple[Rect, ...]]  # a core and its rectangles


class Space(NamedTuple):
    """A space is a free rectangle of weights in one array."""

    array: int
    row: int
    column: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Block:
    """A block is a part of a layer's weights that lies in one core."""

    layer: Node  # the first that has these weights
    box: Box
    pieces: tuple[Rect, ...]
    continues: bool  # the next block takes its partial sums
    side_cycles: float  # that its inputs and sums take of its core's other units

    @cached_property
    def area(self) -> int:
        return sum(piece.height * piece.width for piece in self.pieces)


@dataclass(frozen=True)
class Rules:
    """Rules limit which blocks may share a core or an array."""

    largest_first: bool = False  # else in the order of the model, which keeps neighbours close
    share_arrays: bool = False
    one_layer_a_core: bool = False
    most_blocks: float = inf  # in a core
    most_side_cycles: float = inf


def snake(chip: Chip) -> list[int]:
    """Return the cores in an order in which each is next to the one before."""
    across = chip.mesh[0]
    return sorted(
        range(chip.cores), key=lambda core: (core // across, core * (-1) ** (core // across))
    )


def _fit(pieces: Sequence[Rect], free: list[Space], share: bool) -> tuple[list[Space], list[Space]]:
    """Return the smallest space that holds each piece, and what is left. No spaces if one fails."""
    if not share:
        return free[: len(pieces)], free[len(pieces) :]
    free, taken = list(free), []
    for piece in pieces:
        fitting = (s for s in free if s.rows >= piece.height and s.columns >= piece.width)
        if (space := min(fitting, key=lambda s: s.rows * s.columns, default=None)) is None:
            return [], []
        free.remove(space)
        array, row, column, rows, columns = space
        taken.append(space)
        beside = Space(array, row, column + piece.width, piece.height, columns - piece.width)
        below = Space(array, row + piece.height, column, rows - piece.height, columns)
        free += [rest for rest in (beside, below) if rest.rows and rest.columns]
    return taken, free


def pack(blocks: Sequence[Block], chip: Chip, rules: Rules) -> list[Spot] | None:
    """Put each block in the first core that has room for it. Return None if one finds none."""
    matrix, cores = chip.matrix, snake(chip)
    empty = [Space(n, 0, 0, matrix.rows, matrix.weights_per_row) for n in range(matrix.arrays)]
    free = dict.fromkeys(cores, empty)
    room = dict.fromkeys(cores, matrix.arrays * matrix.rows * matrix.weights_per_row)
    side = dict.fromkeys(cores, 0.0)
    held: Counter[int] = Counter()
    of_layer: Counter[tuple[int, Node]] = Counter()
    spots: dict[int, tuple[int, list[Space]]] = {}
    numbers = range(len(blocks))
    for number in (
        sorted(numbers, key=lambda n: -blocks[n].area) if rules.largest_first else numbers
    ):
        block, area = blocks[number], blocks[number].area
        for core in cores:
            fits = (
                room[core] >= area if rules.share_arrays else len(free[core]) >= len(block.pieces)
            )
            if fits and held[core]:
                siblings = of_layer[core, block.layer]
                fits = siblings < chip.contexts and held[core] < rules.most_blocks
                fits &= side[core] + block.side_cycles <= rules.most_side_cycles
                fits &= siblings > 0 or not rules.one_layer_a_core
            taken, left = _fit(block.pieces, free[core], rules.share_arrays) if fits else ([], [])
            if taken:
                break
        else:
            return None
        free[core], spots[number] = left, (core, taken)
        room[core] -= area
        side[core] += block.side_cycles
        held[core] += 1
        of_layer[core, block.layer] += 1
    return [
        (
            core,
            tuple(
                Rect(*at[:3], p.rows, p.columns, p.input, p.output, p.down, p.across, p.signs)
                for p, at in zip(block.pieces, taken)
            ),
        )
        for block, (core, taken) in zip(blocks, map(spots.__getitem__, numbers))
    ]
