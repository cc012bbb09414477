"""What one inference multiplies and moves, counted from a program's instructions."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from math import prod

import numpy as np

from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Dim


@dataclass(frozen=True)
class Products:
    """The multiply-accumulates of one instruction, over all the rounds of its loops."""

    core: int
    step: isa.Matmul | isa.Reduce
    executed: int

    @property
    def counted(self) -> float:
        """The MACs that the model itself has, without those that only this mapping adds."""
        return self.executed * self.step.share


@lru_cache(maxsize=4096)
def _elements(dims: tuple[Dim, ...], counts: tuple[int, ...], launch: tuple[int, ...]) -> int:
    """Return the elements of a view with these dims, summed over loops of these counts."""
    resizing = sorted({loop for dim in dims for loop, step in enumerate(dim.size.steps) if step})
    rounds = np.ix_(*(np.arange(counts[loop]) for loop in resizing))

    def sizes(size: Affine) -> np.ndarray:
        steps = dict(enumerate(size.steps))
        moved = sum(steps.get(loop, 0) * index for loop, index in zip(resizing, rounds))
        return np.asarray(np.clip(size.base(launch) + moved, 0, size.cap))

    repeats = prod(count for loop, count in enumerate(counts) if loop not in resizing)
    return repeats * int(np.sum(prod(sizes(dim.size) for dim in dims)))


def _of_matmul(step: isa.Matmul, counts: tuple[int, ...], launch: tuple[int, ...]) -> int:
    products = _elements((*step.x.dims, step.dst.dims[-1]), counts, launch)
    if not step.rects:
        return products
    # Rectangles hold zeros between their groups, and need not cover the operands.
    vectors = _elements(step.x.dims[: len(step.x.dims) - step.groups - step.depth], counts, launch)
    return min(products, vectors * sum(rect.rows * rect.columns for rect in step.rects))


def _sums_products(step: isa.Instruction) -> bool:
    return isinstance(step, isa.Reduce) and step.times is not None and step.fn == "sum"


def _running(binary: Binary, queue: isa.Queue) -> Iterator[tuple[isa.Instruction, tuple[int, ...]]]:
    """Yield a queue's instructions that work in the usual launch, with their loops' counts."""
    launch, choices = binary.usual_launch, binary.code.choices
    return ((step, counts) for step, counts in queue.nested() if step.runs(launch, choices))


def products(binary: Binary) -> Iterator[Products]:
    """Yield each instruction that multiplies and accumulates."""
    launch = binary.usual_launch
    for queue in binary.code.queues:
        for step, counts in _running(binary, queue):
            if isinstance(step, isa.Matmul):
                yield Products(queue.core, step, _of_matmul(step, counts, launch))
            elif isinstance(step, isa.Reduce) and _sums_products(step):
                yield Products(queue.core, step, _elements(step.src.dims, counts, launch))


def macs_on_chip(binary: Binary) -> int:
    """Return the multiply-accumulates of the matrix and vector units, as the model counts them."""
    return round(sum(product.counted for product in products(binary)))


def has_fewer_slices(binary: Binary, step: isa.Instruction) -> bool:
    """Tell whether an instruction reads weights that take fewer cells than the chip's own."""
    matrix = binary.chip.matrix
    return isinstance(step, isa.Matmul) and matrix.for_weight_bits(step.weight_bits) is not matrix


def cells_used(binary: Binary) -> int:
    """Count the cells under the program's rectangles, with their copies. Each counts once."""
    matrix, used = binary.chip.matrix, defaultdict[tuple[int, int], set[tuple[int, ...]]](set)
    for queue in binary.code.queues:
        for step in (step for step in queue.body if isinstance(step, isa.Matmul)):
            cells = matrix.for_weight_bits(step.weight_bits).cells_per_weight
            for rect in step.rects:
                area = rect.row, rect.height, rect.column * cells, rect.width * cells
                used[queue.core, rect.array].add(area)

    @cache  # most arrays are laid out alike
    def covered(areas: frozenset[tuple[int, ...]]) -> int:
        is_used = np.zeros((matrix.rows, matrix.cols), bool)
        for row, height, column, width in areas:
            is_used[row : row + height, column : column + width] = True
        return int(np.count_nonzero(is_used))

    return sum(covered(frozenset(areas)) for areas in used.values())


def host_steps(binary: Binary) -> Iterator[tuple[isa.Instruction, int]]:
    """Yield each instruction of the host, with the number of times that it runs."""
    for queue in binary.code.queues:
        if queue.engine == "host":
            yield from ((step, prod(counts)) for step, counts in _running(binary, queue))


def vector_elements(binary: Binary) -> Counter[int]:
    """Return the elements that each layer's vector instructions take, but for sums of products."""
    elements = Counter[int]()
    for queue in binary.code.queues:
        for step, counts in _running(binary, queue) if queue.engine == "vector" else ():
            view = step.src if isinstance(step, isa.Reduce) else step.writes
            if view and not _sums_products(step):
                elements[step.layer] += _elements(view.dims, counts, binary.usual_launch)
    return elements


def host_tensors(binary: Binary) -> list[tuple[isa.Write | isa.Read, int]]:
    """Return each tensor that passes to or from the host once, with its bytes."""
    tensors: dict[tuple[type, int], tuple[isa.Write | isa.Read, int]] = {}
    for step, _ in host_steps(binary):
        if isinstance(step, isa.Write | isa.Read):
            view = step.dst if isinstance(step, isa.Write) else step.src
            size = _elements(view.dims, (), binary.usual_launch)
            tensors[type(step), step.slot] = step, size * ITEM_BYTES[view.dtype]
    return list(tensors.values())


def cache_bytes_read(binary: Binary) -> int:
    """Return the bytes that the usual launch copies out of state in `global`."""
    spans = sorted(
        (x.address, x.address + x.size_bytes) for x in binary.state if x.scope == "global"
    )
    ends, total = [end for span in spans for end in span], 0
    for queue in binary.code.queues if ends else ():
        for step, counts in _running(binary, queue):
            if not isinstance(step, isa.Copy) or step.src.scope != "global":
                continue
            if bisect(ends, step.src.base) % 2:  # it lies after a start, and before its end
                size = _elements(step.src.dims, counts, binary.usual_launch)
                total += size * ITEM_BYTES[step.src.dtype]
    return total
