"""The fewest cycles in which any schedule could do the work that a program's instructions do."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from math import ceil

import numpy as np

from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.workload import Products, host_link_bytes, products

_ROUNDING = 1e-9  # of sums of shares, which must not tip a bound over a whole number


@dataclass(frozen=True)
class Bounds:
    cycles: int  # of one inference
    interval_cycles: int  # between back-to-back inferences


def model_weights(binary: Binary, work: Products) -> float:
    """Return an instruction's part of the model's weights, of which it may hold a copy."""
    assert isinstance(work.step, isa.Matmul)
    reuse = 1 if binary.language else work.step.reuse  # one token meets each weight once
    return work.counted / reuse if reuse else 0


def _suits_either_unit(binary: Binary, step: isa.Matmul | isa.Reduce) -> bool:
    """Tell whether either unit could do a product, as with two activations and work arrays."""
    return bool(binary.chip.matrix.work_arrays) and not (
        isinstance(step, isa.Matmul) and step.rects
    )


def _least_cycles(binary: Binary, on_matrix: list[Products], on_vector: list[Products]) -> int:
    """Return the cycles that the busiest resource needs: a kind of unit, `global` or the link."""
    chip, matrix = binary.chip, binary.chip.matrix
    link_bytes = host_link_bytes(binary)
    held = 0
    if matrix.holds_weights:
        held = chip.cores * matrix.arrays * matrix.rows * matrix.weights_per_row
    streamed = max(sum(model_weights(binary, work) for work in on_matrix) - held, 0)
    global_bytes = streamed * matrix.weight_bits / 8
    global_bytes += 0 if chip.memory.global_.read_only else link_bytes
    matrix_macs, vector_macs = (sum(x.counted for x in unit) for unit in (on_matrix, on_vector))
    demands = (
        matrix_macs / (chip.cores * matrix.cost.peak_macs()),
        chip.vector.cost.least_cycles(vector_macs / chip.cores),
        chip.memory.global_.cost.cycles(global_bytes),
        chip.host_link.cost.cycles(link_bytes),
    )
    return ceil(max(demands) * (1 - _ROUNDING))


def _each_array_keeps_one_layer(binary: Binary, on_matrix: list[Products]) -> bool:
    """Tell whether every array in use holds the weights of one layer, and is never rewritten.

    Layers that share their weights, and so read the same rectangles, count as one.
    """
    if any(isinstance(step, isa.Setw) for queue in binary.code.queues for step in queue.body):
        return False
    corners = defaultdict[tuple[int, int, int], set[tuple[int, int]]](set)
    for work in on_matrix:
        assert isinstance(work.step, isa.Matmul)
        for rect in work.step.rects:
            corners[work.core, rect.array, work.step.layer].add((rect.row, rect.column))
    contents = {(core, array, frozenset(used)) for (core, array, _), used in corners.items()}
    return 0 < len(contents) == binary.code.arrays_used


def _least_interval(binary: Binary, on_matrix: list[Products], least_cycles: int) -> int:
    """Return the shortest interval between inferences for which the chip has arrays enough.

    A layer needs arrays enough to hold its weights, and enough to do its work in an interval.
    """
    chip, matrix = binary.chip, binary.chip.matrix
    weights, macs = np.array([(model_weights(binary, work), work.counted) for work in on_matrix]).T
    to_hold = weights / (matrix.rows * matrix.weights_per_row)
    array_cycles = macs * matrix.arrays / matrix.cost.peak_macs()

    def is_enough(interval: int) -> bool:
        arrays = np.maximum(to_hold, array_cycles / interval).sum()
        return bool(arrays * (1 - _ROUNDING) <= chip.cores * matrix.arrays)

    return bisect_left(range(1 << 62), True, lo=max(least_cycles, 1), key=is_enough)


def bounds(binary: Binary) -> Bounds:
    """Return what no schedule of the program's work can beat on its chip."""
    tied = [work for work in products(binary) if not _suits_either_unit(binary, work.step)]
    on_matrix = [work for work in tied if isinstance(work.step, isa.Matmul)]
    on_vector = [work for work in tied if isinstance(work.step, isa.Reduce)]
    cycles = _least_cycles(binary, on_matrix, on_vector)
    # A language model's tokens do not overlap, so its arrays cannot work as a pipeline.
    if binary.language or not _each_array_keeps_one_layer(binary, on_matrix):
        return Bounds(cycles, cycles)
    return Bounds(cycles, _least_interval(binary, on_matrix, cycles))
