"""The weights that array images hold, gathered into panels and packed for the product."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.errors import Fault
from bitline.hardware.chip.cells import to_weights
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.binary import image_bytes, unpack_image
from bitline.hardware.isa.instructions import Matmul, Setw
from bitline.hardware.isa.operands import Rect
from bitline.hardware.isa.settings import Settings
from bitline.hardware.isa.validate import arrays_written
from bitline.sim.decode.tables import Decoded
from bitline.sim.native import aligned_zeros
from bitline.sim.values.dots import Weight
from bitline.sim.values.product import packed

# The columns of Panels.table. WEIGHTS is where the panel's packed weights start.
INPUT, ROWS, OUTPUT, COLUMNS, WEIGHTS = range(5)
Images = dict[int, dict[int, bytes]]  # by step and array


class Panels(NamedTuple):
    ranges: Array  # for each step, its first panel and the one after its last
    table: Array
    weights: Array  # packed into words


def _bounds(rects: list[Rect]) -> tuple[int, int, int, int]:
    """Return the first input, the rows, the first output and the columns that `rects` span."""
    first, left = min(r.input for r in rects), min(r.output for r in rects)
    rows = max(r.input + r.rows for r in rects) - first
    return first, rows, left, max(r.output + r.columns for r in rects) - left


def _grouped(parts: list[tuple[Rect, Array]]) -> list[list[tuple[Rect, Array]]]:
    """Put all parts into one panel, unless that would be mostly zeros, as for a depthwise layer."""
    _, rows, _, columns = _bounds([rect for rect, _ in parts])
    if 2 * sum(weights.size for _, weights in parts) > rows * columns:
        return [parts]
    groups = defaultdict(list)
    for rect, weights in parts:
        groups[rect.output, rect.columns].append((rect, weights))
    return list(groups.values())


def images_read(program: Decoded, constants: Array, feeds: Mapping[int, list[int]]) -> Images:
    """Return the images that each MATMUL's arrays got, at load or from SETW."""
    chip, images = program.binary.chip, defaultdict[int, dict[int, bytes]](dict)
    size = image_bytes(chip.matrix)
    for number, step in enumerate(program.steps):
        for rect in getattr(step.instruction, "rects", ()):
            if loaded := program.binary.images.get((step.queue.core, rect.array)):
                images[number][rect.array] = loaded
        if isinstance(step.instruction, Setw):
            is_constant, offset = program.layout.locate(step.instruction.src)
            if not is_constant:
                raise Fault(f"{step} must take its images from the program's constants")
            for place, array in enumerate(arrays_written(chip, step.instruction)):
                image = constants[offset + place * size :][:size].tobytes()
                for reader in feeds.get(number, []):
                    if images[reader].setdefault(array, image) != image:
                        raise Fault(f"{program.steps[reader]} meets two images in array {array}")
    return dict(images)


def held_weights(matrix: Matrix, image: bytes) -> Array:
    cells = unpack_image(matrix, image)[:, : matrix.weights_per_row * matrix.cells_per_weight]
    return to_weights(matrix, cells)


def rect_weights(held: Array, rect: Rect, gains: Array | None) -> Array:
    """Return a rectangle's [rows, columns]: the whole numbers nearest to the mean of its copies."""
    part = held[rect.row :, rect.column :][: rect.height, : rect.width]
    if part.shape != (rect.rows, rect.columns):
        shape = rect.down, rect.signs, rect.rows, rect.across, rect.columns
        signs = part.reshape(shape).mean(axis=(0, 3))
        part = np.rint(signs[0] if rect.signs == 1 else (signs[0] - signs[1]) / 2)
    return part if gains is None else np.rint(part / gains.astype(np.float32))


def column_spans(rects: tuple[Rect, ...]) -> list[slice]:
    """Return where each rectangle's columns are in the MATMUL's settings."""
    ends = np.cumsum([rect.columns for rect in rects]).tolist()
    return [slice(end - rect.columns, end) for rect, end in zip(rects, ends)]


def _panels(
    parts: list[tuple[Rect, Array]], settings: Settings | None
) -> Iterator[tuple[int, int, Array]]:
    """Yield each panel's first input and output, and its weights [columns, rows]."""
    terms = settings.digital_terms if settings else np.zeros((0, 3), int)
    for group in _grouped(parts):
        first, rows, left, columns = _bounds([rect for rect, _ in group])
        panel = np.zeros((columns, rows), np.float32)
        for r, weights in group:
            panel[r.output - left :, r.input - first :][: r.columns, : r.rows] += weights.T
        if len(terms):
            term_rows, term_columns, term_values = terms.T
            places = np.stack([term_columns - left, term_rows - first], axis=1)
            inside = ((places >= 0) & (places < panel.shape)).all(axis=1)
            np.add.at(panel, tuple(places[inside].T), term_values[inside])
            terms = terms[~inside]
        yield first, left, panel
    for row, column, weight in terms.tolist():
        yield row, column, np.full((1, 1), weight, np.float32)


def as_factors(panel: Array) -> Iterator[Array]:
    """Yield panels that the product can take, and that add up to this one. Most need only one."""
    limits = np.iinfo(Weight)
    while panel.min() < limits.min or panel.max() > limits.max:
        yield (part := panel.clip(limits.min, limits.max))
        panel = panel - part
    yield panel


def read_panels(program: Decoded, images: Images) -> Panels:
    """Build the panels of all MATMULs on arrays. Copies of a block of weights share theirs."""
    binary = program.binary

    @lru_cache(maxsize=256)
    def held(image: bytes, bits: int) -> Array:
        return held_weights(binary.chip.matrix.for_weight_bits(bits), image)

    ranges = np.zeros((len(program.steps), 2), np.int64)
    known: dict[Hashable, tuple[int, int]] = {}
    table: list[tuple[int, ...]] = []
    weights, used = [np.zeros(0, np.int32)], 0
    for number, by_array in images.items():
        step = program.steps[number].instruction
        assert isinstance(step, Matmul)
        places = ((by_array[r.array], *[*vars(r).values()][1:]) for r in step.rects)
        key = step.settings, step.weight_bits, *places
        if key not in known:
            settings = None if step.settings is None else binary.settings[step.settings]
            gains = (
                settings.column_gains[s] if settings else None for s in column_spans(step.rects)
            )
            parts = [
                (r, rect_weights(held(by_array[r.array], step.weight_bits), r, g))
                for r, g in zip(step.rects, gains)
            ]
            start = len(table)
            for first, left, panel in _panels(parts, settings):
                columns, rows = panel.shape
                if not np.abs(panel).max() < 1 << 15:
                    raise Fault(f"{program.steps[number]} has a weight of more than 16 bits")
                for factors in as_factors(panel):
                    table.append((first, rows, left, columns, used))
                    weights.append(packed(factors))
                    used += len(weights[-1])
            known[key] = start, len(table)
        ranges[number] = known[key]
    joined = np.concatenate(weights, out=aligned_zeros((used,), np.int32))
    return Panels(ranges, np.array(table, np.int64).reshape(-1, 5), joined)
