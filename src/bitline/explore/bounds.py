"""The fewest cycles in which any schedule could do the work that a program's instructions do."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from math import ceil

import numpy as np

from bitline.explore.critical_path import LayerWork, critical_path_cycles
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.workload import (
    Products,
    cache_bytes_read,
    host_tensors,
    products,
    vector_elements,
)
from bitline.hardware.words.scope import is_timed_as_core

CRITICAL_PATH = "critical path"
_ON_CRITICAL_PATH = ["matrix unit", "vector unit", "host link", "latency"]
_ROUNDING = 1e-9  # of sums of shares, which must not tip a bound over a whole number


@dataclass(frozen=True)
class Bounds:
    demands_cycles: dict[str, int]  # of one inference, which takes no less than any of them
    interval_cycles: int  # between back-to-back inferences, or a language model's tokens

    @property
    def set_by(self) -> str:
        return max(self.demands_cycles, key=self.demands_cycles.__getitem__)

    @property
    def cycles(self) -> int:
        return self.demands_cycles[self.set_by]


def model_weights(binary: Binary, work: Products) -> float:
    """Return an instruction's part of the model's weights, of which it may hold a copy."""
    assert isinstance(work.step, isa.Matmul)
    reuse = binary.usual_count if binary.language else work.step.reuse  # once for each token
    return work.counted / reuse if reuse else 0


def model_bytes(binary: Binary, work: Products) -> float:
    """Return the bytes that those weights take when they are packed."""
    assert isinstance(work.step, isa.Matmul)
    bits = min(work.step.weight_bits, binary.chip.matrix.weight_bits)
    return model_weights(binary, work) * bits / 8


def _weight_bits(on_matrix: list[Products]) -> list[int]:
    return [work.step.weight_bits for work in on_matrix if isinstance(work.step, isa.Matmul)]


def _suits_either_unit(binary: Binary, step: isa.Matmul | isa.Reduce) -> bool:
    """Tell whether either unit could do a product, as with two activations and work arrays."""
    if isinstance(step, isa.Matmul):
        return bool(binary.chip.matrix.work_arrays) and not step.rects
    is_moved = step.layer < len(binary.flow) and binary.flow[step.layer].suits_either_unit
    return is_moved or bool(binary.chip.matrix.work_arrays)


def _least_pass_cycles(chip: Chip, weight_bits: int) -> int:
    """Return the cycles from the first input of the smallest product to its sum."""
    unit = chip.matrix.for_weight_bits(weight_bits).cost
    if chip.matrix.holds_weights:
        return int(unit.pass_cycles(1, 1))
    if is_timed_as_core(chip):  # which loads no more weights than it needs
        return chip.matrix.rows + chip.matrix.cols
    return int(unit.streamed_cycles(1, 1, 1, 1)) + unit.result_delay_cycles


def _layer_work(binary: Binary, tied: list[Products]) -> dict[int, LayerWork]:
    """Return the least cycles of each layer by its tag, given the products that need their unit."""
    chip, link = binary.chip, binary.chip.host_link.cost
    matrix_macs, vector_macs, written, read = (defaultdict[int, float](float) for _ in range(4))
    for work in tied:
        macs = matrix_macs if isinstance(work.step, isa.Matmul) else vector_macs
        macs[work.step.layer] += work.counted
    for step, size_bytes in host_tensors(binary):
        (written if isinstance(step, isa.Write) else read)[step.layer] += size_bytes
    # A schedule may add vector work, such as partial sums. The flow says what the model needs.
    executed = vector_elements(binary)
    needed = Counter({tag: layer.vector_operations for tag, layer in enumerate(binary.flow)})
    bits = {x.step.layer: x.step.weight_bits for x in tied if isinstance(x.step, isa.Matmul)}
    peak_macs = cache(lambda n: chip.cores * chip.matrix.for_weight_bits(n).cost.peak_macs())
    pass_cycles = cache(lambda n: _least_pass_cycles(chip, n))

    def layer_work(tag: int) -> LayerWork:
        elements = vector_macs[tag] + min(needed[tag], executed[tag])
        vector_delay = chip.vector.cost.whole_cycles(1) if elements else 0
        return LayerWork(
            matrix_macs[tag] / peak_macs(bits.get(tag, 8)),
            chip.vector.cost.least_cycles(elements / chip.cores),
            link.cycles(written[tag]),
            link.cycles(read[tag]),
            pass_cycles(bits[tag]) if matrix_macs[tag] and not vector_macs[tag] else 0,
            link.delay_cycles(1) if written[tag] else vector_delay,
        )

    return {tag: layer_work(tag) for tag in {*needed, *matrix_macs, *vector_macs, *written, *read}}


def _global_cycles(binary: Binary, on_matrix: list[Products]) -> float:
    """Return the cycles for the weights that stay in no core, a KV cache, inputs and outputs."""
    chip, matrix = binary.chip, binary.chip.matrix
    staying_bytes: float = sum(len(x.data) for x in binary.constants if x.scope == "shared")
    if binary.language:  # whose constants there are no weights
        staying_bytes = 0
    if matrix.holds_weights:  # likewise
        widths = {min(bits, matrix.weight_bits) for bits in _weight_bits(on_matrix)}
        row_bits = max((n * matrix.for_weight_bits(n).weights_per_row for n in widths), default=0)
        staying_bytes = chip.cores * matrix.arrays * matrix.rows * row_bits / 8
    size_bytes = max(sum(model_bytes(binary, work) for work in on_matrix) - staying_bytes, 0)
    if not chip.memory.global_.read_only:
        size_bytes += sum(size for _, size in host_tensors(binary))
    if binary.language:
        size_bytes += cache_bytes_read(binary)
    return chip.memory.global_.cost.cycles(size_bytes)


def _whole(cycles: float) -> int:
    return ceil(cycles * (1 - _ROUNDING))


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
    widths, width_of = np.unique(_weight_bits(on_matrix), return_inverse=True)
    units = [matrix.for_weight_bits(bits) for bits in widths.tolist()]
    to_hold = weights / np.take([matrix.rows * x.weights_per_row for x in units], width_of)
    array_cycles = macs * matrix.arrays / np.take([x.cost.peak_macs() for x in units], width_of)

    def is_enough(interval: int) -> bool:
        arrays = np.maximum(to_hold, array_cycles / interval).sum()
        return bool(arrays * (1 - _ROUNDING) <= chip.cores * matrix.arrays)

    return bisect_left(range(1 << 62), True, lo=max(least_cycles, 1), key=is_enough)


def bounds(binary: Binary) -> Bounds:
    """Return what no schedule of the program's work can beat on its chip."""
    tied = [work for work in products(binary) if not _suits_either_unit(binary, work.step)]
    on_matrix = [work for work in tied if isinstance(work.step, isa.Matmul)]
    layers = _layer_work(binary, tied)
    of_resources = {
        "matrix unit": _whole(sum(x.matrix_cycles for x in layers.values())),
        "vector unit": _whole(sum(x.vector_cycles for x in layers.values())),
        "global memory": _whole(_global_cycles(binary, on_matrix)),
        "host link": _whole(sum(x.writing_cycles + x.reading_cycles for x in layers.values())),
    }
    in_order = [layers[tag] for tag in range(len(binary.flow))]
    demands = of_resources | {CRITICAL_PATH: _whole(critical_path_cycles(binary.flow, in_order))}
    if binary.language:  # whose launches overlap only if they serve different texts
        of_a_round = max(demands.values()) / binary.language.serving.batch
        return Bounds(
            demands, int(max(of_a_round, max(of_resources.values()) / binary.usual_count))
        )
    interval = max(of_resources.values())
    if _each_array_keeps_one_layer(binary, on_matrix):
        interval = _least_interval(binary, on_matrix, interval)
    return Bounds(demands, interval)


def above_bound(bound: Bounds, chain_cycles: Mapping[str, int]) -> dict[str, int]:
    """Return what is left of the critical chain's cycles by part, once the bound is taken out.

    It is taken from the parts whose demand sets it, and as far as those lack it, from all.
    """
    left, due = Counter(chain_cycles), bound.cycles
    is_path = bound.set_by == CRITICAL_PATH
    for parts in _ON_CRITICAL_PATH if is_path else [bound.set_by], list(left):
        total = sum(left[part] for part in parts)
        taken = min(due, total)
        due -= taken
        for part in (part for part in parts if left[part]):  # in proportion, and in whole cycles
            share = taken * left[part] // total
            taken, total = taken - share, total - left[part]
            left[part] -= share
    return dict((+left).most_common())
