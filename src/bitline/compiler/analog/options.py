"""The ways in which one set of weights may lie in analog arrays, given the user's switches."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from bitline.compiler.analog.fit import driven_power
from bitline.compiler.analog.inputs import Inputs
from bitline.compiler.analog.trial import rounds_away
from bitline.compiler.graph.nest import PLAIN, Replication
from bitline.compiler.graph.nodes import Node
from bitline.compiler.mappers.resident import blocks
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.switches import Switches, by_source_name
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_MOST_COPIES = 128  # that the compiler chooses by itself
_MOST_ARRAYS = 1 << 13  # for which it considers copies
_WORTH_SIGNS = 2  # times less power in the rows; else the spare rows do as much for a second copy
# What a layer may get: any technique; the copies that a switch asks for; what takes no more arrays,
# cycles or conversions; of that, the signs alone; or only what is named exactly.
Room = Literal["any", "asked", "rows", "signs", "none"]


@dataclass(frozen=True)
class Option:
    """One way to lay out a set of weights, with the rectangles that it takes."""

    spread: Replication
    high_bit: bool
    first: Rect  # of those, which is also the largest
    sizes: Counter[tuple[int, int]]  # of them all, by height and width

    @property
    def copies(self) -> int:
        return self.spread.down * self.spread.across

    @property
    def area(self) -> int:
        """The room that it takes in arrays, counted in weights."""
        return sum(height * width * count for (height, width), count in self.sizes.items())


def option(node: Node, matrix: Matrix, spread: Replication, high_bit: bool) -> Option:
    nest = replace(node.nests[0], spread=spread)
    first = next(blocks.each_piece(nest, nest.box, matrix))
    return Option(spread, high_bit, first, blocks.piece_sizes(nest, nest.box, matrix))


def _downs(node: Node, matrix: Matrix, across: int, signs: int, rows: int) -> list[int]:
    """Return the numbers of copies down a column that take no more arrays, and fit in `rows`."""
    tallest = option(node, matrix, Replication(1, across, signs), False).first.height
    return [n for n in _COUNTS if n == 1 or n * tallest <= rows]


def _in_spare_rows(node: Node, matrix: Matrix, signs: int) -> Replication:
    """Return the replication that fills the rows which a layer's arrays have to spare.

    It stops at `rows_at_once`, since more rows would take more conversions.
    """
    tallest = option(node, matrix, PLAIN, False).first.rows
    if rounds_away(matrix, tallest):
        return Replication(1, 1, signs)
    downs = _downs(node, matrix, 1, signs, matrix.rows_summed)
    return Replication(downs[-1], 1, signs)


def _exactly(node: Node, matrix: Matrix, copies: int, signs: int) -> Replication:
    """Arrange so many copies in the fewest arrays, and then over the most converters."""
    spreads = [
        Replication(copies // across, across, signs)
        for across in range(min(copies, matrix.weights_per_row), 0, -1)
        if copies % across == 0 and copies // across * signs <= matrix.rows
    ]
    if not spreads:
        raise DoesNotFit(f"{copies} copies of a weight of '{node.name}' do not fit in one array")
    return min(spreads, key=lambda spread: option(node, matrix, spread, False).sizes.total())


def _spreads(node: Node, matrix: Matrix, signs: int) -> Iterator[Replication]:
    """Yield each replication that the compiler may choose by itself."""
    arrays = option(node, matrix, PLAIN, False).sizes.total()
    for across in _COUNTS:
        if across == 1 or across <= min(matrix.weights_per_row, _MOST_ARRAYS / arrays):
            downs = _downs(node, matrix, across, signs, matrix.rows)
            yield from (Replication(n, across, signs) for n in downs if n * across <= _MOST_COPIES)


def _signs(
    node: Node, matrix: Matrix, options: CompileOptions, pn_gain: float | None, room: Room
) -> list[int]:
    """Return the numbers of rows for each input to consider: 1, or 2 for PN."""
    pn = options.switches.flag("pn", node.name)
    if pn_gain is None or matrix.rows < 2 or pn is False:
        return [1]
    if pn is None and room == "any":
        return [1, 2]
    if pn or room == "none" or options.goal == "energy":
        return [2 if pn else 1]
    tallest = option(node, matrix, PLAIN, False).first.rows
    return [2 if 2 * tallest <= matrix.rows_summed and pn_gain > _WORTH_SIGNS else 1]


def options_for(
    node: Node, matrix: Matrix, options: CompileOptions, pn_gain: float | None, room: Room
) -> list[Option]:
    """Return the options that the user's switches and the room allow a layer.

    `pn_gain` is how many times less power PN would drive, or None if no input is negative.
    """
    matrix = matrix.for_weight_bits(node.weight_bits)
    copies = options.switches.choice("replicate", node.name)
    high_bit = options.switches.flag("high-bit", node.name)
    high_bits = [False, True] if high_bit is None and room == "any" else [bool(high_bit)]
    signs = _signs(node, matrix, options, pn_gain, room)
    if not isinstance(copies, bool | None):
        spreads = [_exactly(node, matrix, copies, sign_rows) for sign_rows in signs]
    elif (copies and room == "asked") or (copies is not False and room == "any"):
        spreads = [spread for sign_rows in signs for spread in _spreads(node, matrix, sign_rows)]
    elif copies is None and room in ("asked", "rows") and options.goal != "energy":
        spreads = [_in_spare_rows(node, matrix, sign_rows) for sign_rows in signs]
    else:
        spreads = [Replication(1, 1, sign_rows) for sign_rows in signs]
    return [option(node, matrix, *pair) for pair in product(spreads, high_bits)]


def pn_gain(matrix: Matrix, seen: Collection[Inputs]) -> float | None:
    """Return how many times less power PN would drive, or None if no input is negative."""
    if not any(inputs.has_signs for inputs in seen):
        return None
    one, two = (sum(driven_power(matrix, inputs, signs) for inputs in seen) for signs in (1, 2))
    return one / max(two, 1)


def users_by_weights(layers: Iterable[Node], switches: Switches) -> dict[Node, list[Node]]:
    """Return the layers that use each set of weights.

    They share its cells too, so one that a switch names comes first, and speaks for all.
    """
    users = defaultdict[Node, list[Node]](list)
    for node in layers:
        users[node.inputs[1]].append(node)
    return {
        weights: sorted(nodes, key=lambda node: not by_source_name(switches.by_layer, node.name))
        for weights, nodes in users.items()
    }
