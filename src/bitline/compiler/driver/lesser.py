"""Lesser chips. What suits one of them is tried on the given chip too, so more never hurts."""

from collections.abc import Iterator
from math import ceil

from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import work
from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.core import core_costs

_MORE_ARRAYS = 1.2


def with_fewer_chips(chip: Chip) -> Iterator[Chip]:
    """Yield the first chip of a chain alone, then the first two, four and so on, and last all."""
    counts = {1 << power for power in range(chip.chips.bit_length())} - {chip.chips}
    yield from (chip.model_copy(update={"chips": count}) for count in sorted(counts))
    yield chip


def with_fewer_cores(chip: Chip) -> Iterator[Chip]:
    """Yield a chip, and then copies whose cores are ever smaller powers of two, in one row."""
    yield chip
    for power in reversed(range((chip.cores - 1).bit_length())):
        yield chip.model_copy(update={"chips": 1, "mesh": (1 << power, 1)})


def without_freed_arrays(graph: Graph, chip: Chip, goal: str) -> Iterator[Chip]:
    """Yield the chip without the share of its arrays that narrow weights free, then with more.

    Whoever asks for fewer bits wants fewer cells, and a search would spend those on copies. The
    steps are small, since remedies against analog errors may need only a few arrays more.
    """
    matrix, held = chip.matrix, {node.inputs[1] for node in work.on_matrix(graph, chip)}
    slices = sum(x.size * matrix.for_weight_bits(x.bits).slices for x in held)
    whole_slices = sum(x.size for x in held) * matrix.slices
    arrays = max(round(matrix.arrays * slices / whole_slices), 1) if held else matrix.arrays
    while arrays < matrix.arrays and goal not in ("throughput", "accuracy"):
        yield chip.model_copy(update={"matrix": matrix.model_copy(update={"arrays": arrays})})
        arrays = ceil(arrays * _MORE_ARRAYS)
    yield chip


def with_fewer_columns(chip: Chip) -> Iterator[Chip]:
    """Yield a systolic chip, and then copies with half the columns, until its array is square.

    Tiles and shares go by the array's width, which on a wide array is too coarse for thin layers.
    """
    yield chip
    matrix = chip.matrix
    while matrix.cols >= 2 * matrix.rows and not core_costs(chip):
        matrix = matrix.model_copy(update={"cols": matrix.cols // 2})
        yield chip.model_copy(update={"matrix": matrix})
