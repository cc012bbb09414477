"""The ways in which one set of weights may lie in analog arrays, given the user's switches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from bitline.compiler.graph.nest import PLAIN, Spread
from bitline.compiler.graph.nodes import Node
from bitline.compiler.plan import blocks
from bitline.compiler.plan.aim import Aim
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
_MOST_COPIES = 128  # that the compiler chooses by itself
_MOST_ARRAYS = 1 << 13  # for which it considers copies


@dataclass(frozen=True)
class Option:
    spread: Spread
    high_bit: bool
    pieces: tuple[Rect, ...]

    @property
    def copies(self) -> int:
        return self.spread.down * self.spread.across

    @property
    def area(self) -> int:
        """In weights."""
        return sum(piece.height * piece.width for piece in self.pieces)


def option(node: Node, matrix: Matrix, spread: Spread, high_bit: bool) -> Option:
    nest = replace(node.nests[0], spread=spread)
    return Option(spread, high_bit, tuple(blocks.pieces(nest, nest.box, matrix)))


def _downs(node: Node, matrix: Matrix, across: int, signs: int) -> list[int]:
    """Copies down a column that take no more arrays. Their currents would load long wires."""
    tallest = max(p.height for p in option(node, matrix, Spread(1, across, signs), False).pieces)
    return [
        n for n in _COUNTS if n == 1 or (n * tallest <= matrix.rows and not matrix.device.wire_ohms)
    ]


def _free(node: Node, matrix: Matrix, signs: list[int], replicates: bool) -> Spread:
    """What takes no more arrays, cycles or conversions than the least that the switches allow."""
    tallest = max(piece.rows for piece in option(node, matrix, PLAIN, False).pieces)
    own = signs[-1] if 2 * tallest <= matrix.rows and not matrix.dac.signed else signs[0]
    return Spread(_downs(node, matrix, 1, own)[-1] if replicates else 1, 1, own)


def _exactly(node: Node, matrix: Matrix, copies: int, signs: int) -> Spread:
    """With the fewest arrays, and then the most converters to average over."""
    spreads = [
        Spread(copies // across, across, signs)
        for across in range(min(copies, matrix.weights_per_row), 0, -1)
        if copies % across == 0 and copies // across * signs <= matrix.rows
    ]
    if not spreads:
        raise DoesNotFit(f"{copies} copies of a weight of '{node.name}' do not fit in one array")
    return min(spreads, key=lambda spread: len(option(node, matrix, spread, False).pieces))


def _spreads(node: Node, matrix: Matrix, signs: int) -> Iterator[Spread]:
    arrays = len(option(node, matrix, PLAIN, False).pieces)
    for across in _COUNTS:
        if across == 1 or across <= min(matrix.weights_per_row, _MOST_ARRAYS / arrays):
            downs = _downs(node, matrix, across, signs)
            yield from (Spread(n, across, signs) for n in downs if n * across <= _MOST_COPIES)


def options(node: Node, matrix: Matrix, aim: Aim, has_signs: bool, spare: bool) -> list[Option]:
    """Without `spare` cells, a layer gets only what the user asks for by name."""
    careful, copies = aim.goal == "accuracy" and spare, aim.switches.choice("replicate", node.name)
    high_bit, pn = (aim.switches.flag(name, node.name) for name in ("high-bit", "pn"))
    high_bits = [False, True] if high_bit is None and careful else [bool(high_bit)]
    free = spare and aim.goal != "energy"
    signs = [1, 2] if pn is None and free else [2 if pn else 1]
    signs = signs if has_signs and matrix.rows > 1 else [1]
    if not careful:
        signs = [_free(node, matrix, signs, replicates=False).signs]
    if not isinstance(copies, bool | None):
        spreads = [_exactly(node, matrix, copies, own) for own in signs]
    elif copies or (copies is None and careful):
        spreads = [spread for own in signs for spread in _spreads(node, matrix, own)]
        several = [spread for spread in spreads if spread.down * spread.across > 1]
        spreads = several if copies and spare and several else spreads
    else:
        spreads = [_free(node, matrix, [own], copies is None and free) for own in signs]
    return [option(node, matrix, *pair) for pair in product(spreads, high_bits)]
