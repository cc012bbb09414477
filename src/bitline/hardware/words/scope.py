"""The chips that the Verilog core can be, and that are timed as it runs."""

from collections.abc import Iterator

from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import stored_bits
from bitline.hardware.words.shape import cell_address, core_shape

OFFSET_BITS = 28  # of an address within one region of the core's bus
MOST_LANES, MOST_MULTIPLIERS, MOST_CELLS = 128, 64 * 64, 1 << 23
_MOST_AXES, _MOST_LOOPS, _MOST_COUNTERS = 16, 64, 4096


def _problems(chip: Chip) -> Iterator[str]:
    matrix, shape = chip.matrix, core_shape(chip)
    cells = matrix.rows * matrix.cols
    if chip.cores > 1:
        yield f"it has {chip.cores} cores, and the limit is one (mesh = [1, 1], chips = 1)"
    if chip.vector.floats:
        yield "its vector unit has floats, and the core's has none (vector.floats = false)"
    if chip.single_issue:
        yield "it has single_issue, and the core's engines all run at once"
    if chip.vector.cycles > 1:
        yield "the core's lanes take an operation in every cycle (vector.cycles = 1)"
    amounts = [
        ("vector.lanes", chip.vector.lanes, MOST_LANES),
        ("control.view_axes", shape.dims, _MOST_AXES),
        ("control.loop_depth", shape.loops, _MOST_LOOPS),
        ("control.counters", shape.counters, _MOST_COUNTERS),
        ("memory.shared.size", chip.memory.shared.size, 1 << OFFSET_BITS),
        ("memory.register.size", chip.memory.register_.size, 1 << OFFSET_BITS),
        ("control.code_size", shape.code_size_bytes, 1 << OFFSET_BITS - 4),
    ]
    if not matrix.holds_weights:
        amounts.append(("matrix.rows times matrix.cols", cells, MOST_MULTIPLIERS))
    else:
        amounts.append(("the number of cells in its arrays", matrix.arrays * cells, MOST_CELLS))
        amounts.append(
            ("their addresses' reach", cell_address(matrix, matrix.arrays, 0), 1 << OFFSET_BITS)
        )
        if matrix.rows_summed < matrix.rows:
            yield "a macro reads all its rows at once (matrix.rows_at_once = matrix.rows)"
        if matrix.cols * stored_bits(matrix) % 8:
            yield "a row of cells must be whole bytes (matrix.cols times matrix.cell_bits)"
    for what, amount, limit in amounts:
        if amount > limit:
            yield f"{what} is {amount:,}, and the limit is {limit:,}"


def beyond_the_core(chip: Chip) -> list[str]:
    """Return each limit of the core that a chip exceeds, in words."""
    return list(_problems(chip))


def is_timed_as_core(chip: Chip) -> bool:
    return chip.pipeline.modelled and not beyond_the_core(chip)
