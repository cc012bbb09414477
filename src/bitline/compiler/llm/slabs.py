"""Cutting a decoder's matrices into blocks, and giving those their cores and arrays."""

from collections.abc import Iterator, Sequence
from itertools import cycle, product
from math import ceil, lcm, prod

from bitline.compiler.llm.config import Config
from bitline.compiler.llm.layout import Block, Range, Slab, length
from bitline.compiler.mappers.common.split import cut
from bitline.compiler.mappers.resident.packing import snake
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import MAX_CORES, Chip
from bitline.hardware.isa.binary import image_bytes

Slabs = dict[str, list[Slab]]
SUMS_SHARE = 0.75  # of `register`
_TILE_SHARE = 1 / 8  # of `shared`, for a tile of a systolic array's weights
_STAGING_SHARE = 1 / 8  # of the first chip's cores, for the weights that stream


def _most_columns(chip: Chip, tokens: int) -> int:
    return max(int(SUMS_SHARE * chip.memory["register"].size) // (4 * tokens), 2)


def _even(columns: int, left: int) -> int:
    """A gate and its value stay together."""
    return left if columns >= left else columns - columns % 2


def _input_parts(inputs: int, chip: Chip, arrays: int) -> list[Range]:
    """Tall blocks would leave many of a core's arrays over."""
    rows = chip.matrix.rows
    return cut(inputs, ceil(inputs / (max(arrays // 4, 1) * rows)), rows)


class _Cursor:
    """The next free array, along a run of cores."""

    def __init__(self, cores: Sequence[int], chip: Chip, tokens: int) -> None:
        self.cores, self.chip, self.most = cores, chip, _most_columns(chip, tokens)
        self.place = self.array = 0

    def skip_to(self, place: int) -> None:
        if place > self.place:
            self.place, self.array = place, 0

    def _slab(self, first: int, stop: int, parts: list[Range]) -> Slab | None:
        matrix, blocks = self.chip.matrix, []
        talls = [ceil(length(part) / matrix.rows) for part in parts]
        if self.array + max(talls) * ceil(2 / matrix.weights_per_row) > matrix.arrays:
            self.skip_to(self.place + 1)
        # The blocks of one slab are equally wide, so only a lone one can fit itself to a gap.
        room = matrix.arrays - self.array if len(parts) == 1 else matrix.arrays
        whole = max(self.most // matrix.weights_per_row, 1)
        most = min(min(room // max(talls), whole) * matrix.weights_per_row, self.most)
        if not (columns := _even(most, stop - first)):
            raise DoesNotFit("a language model needs room for two weights side by side in a core")
        for part, tall in zip(parts, talls):
            arrays = tall * ceil(columns / matrix.weights_per_row)
            self.skip_to(self.place + (self.array + arrays > matrix.arrays))
            if self.place >= len(self.cores):
                return None
            blocks.append(Block(self.cores[self.place], self.array, part, False))
            self.array += arrays
        return Slab((first, first + columns), tuple(blocks))

    def take(self, outputs: Range, inputs: int) -> list[Slab]:
        """For as many of these outputs as there is room for."""
        parts, (first, stop) = _input_parts(inputs, self.chip, self.chip.matrix.arrays), outputs
        found = []
        while first < stop and (slab := self._slab(first, stop, parts)):
            found.append(slab)
            first = slab.outputs[1]
        return found


def _end(slabs: list[Slab], start: int = 0) -> int:
    return slabs[-1].outputs[1] if slabs else start


def _in_turn(config: Config, chip: Chip, tokens: int, chips: int, spread: bool) -> Slabs | None:
    cursor = _Cursor(snake(chip)[: chips * chip.cores_per_chip], chip, tokens)
    found, done, total = {}, 0, config.weights
    for name in config.matrices:
        if spread and name.endswith("qkv"):
            cursor.skip_to(chips * done // total * chip.cores_per_chip)
        outputs, inputs = config.shape(name)
        found[name], done = cursor.take((0, outputs), inputs), done + outputs * inputs
        if _end(found[name]) < outputs:
            return None
    return found


def by_layer(config: Config, chip: Chip, tokens: int, chips: int) -> Slabs | None:
    """Layers follow one another along so many chips, evenly if there is room for the gaps."""
    return _in_turn(config, chip, tokens, chips, True) or _in_turn(
        config, chip, tokens, chips, False
    )


def within_layers(config: Config, chip: Chip, tokens: int, chips: int) -> Slabs | None:
    """Each of so many chips has a share of the outputs of every matrix."""
    cores, each = snake(chip), chip.cores_per_chip
    cursors = [_Cursor(cores[n * each : (n + 1) * each], chip, tokens) for n in range(chips)]
    found: Slabs = {}
    for name in config.matrices:
        (outputs, inputs), found[name] = config.shape(name), []
        for cursor, own in zip(cursors, cut(outputs, chips, lcm(2, chip.matrix.weights_per_row))):
            found[name] += cursor.take(own, inputs)
            if _end(found[name]) < own[1]:
                return None
    return found


def least_chips(config: Config, chip: Chip, tokens: int) -> int | None:
    """That hold all the weights; None if that is past the limit on cores."""
    cursor = _Cursor(range(MAX_CORES), chip, tokens)
    for outputs, inputs in map(config.shape, config.matrices):
        if _end(cursor.take((0, outputs), inputs)) < outputs:
            return None
    return cursor.place // chip.cores_per_chip + 1


def _streamed(
    outputs: Range, parts: list[Range], columns: int, slots: Iterator[tuple[int, int]]
) -> Iterator[Slab]:
    for first in range(*outputs, columns):
        blocks = tuple(Block(*next(slots), part, True) for part in parts)
        yield Slab((first, min(first + columns, outputs[1])), blocks)


def partly_streamed(config: Config, chip: Chip, tokens: int) -> Slabs:
    """The first weights stay. The rest pass through the two halves of a few cores in turn."""
    matrix, cores = chip.matrix, snake(chip)
    rate = image_bytes(matrix) / int(matrix.cost.rewrite_cycles(matrix.rows))
    wanted = max(
        _STAGING_SHARE * chip.cores_per_chip, chip.memory.global_.cost.bytes_in(2.0) / rate
    )
    staging, half = min(ceil(wanted), chip.cores_per_chip), max(matrix.arrays // 2, 1)
    starts = range(0, matrix.arrays - half + 1, half)
    slots = cycle((core, array) for array, core in product(starts, cores[:staging]))
    cursor, found = _Cursor(cores[staging:], chip, tokens), {}
    for name in config.matrices:
        outputs, inputs = config.shape(name)
        found[name], parts = cursor.take((0, outputs), inputs), _input_parts(inputs, chip, half)
        wide = half // ceil(max(map(length, parts)) / matrix.rows)
        whole = max(cursor.most // matrix.weights_per_row, 1)
        columns = _even(min(min(wide, whole) * matrix.weights_per_row, cursor.most), outputs)
        if not columns:
            raise DoesNotFit("a language model needs room for two weights side by side in a core")
        found[name] += _streamed((_end(found[name]), outputs), parts, columns, slots)
    return found


def all_streamed(config: Config, chip: Chip, tokens: int) -> Slabs:
    """For systolic arrays. Only the first chip has `global`, so others would only add a link."""
    unit, cores = lcm(2, chip.matrix.cols), chip.cores_per_chip
    size = max(int(_TILE_SHARE * chip.memory.shared.size), 2 * unit)
    slots, found = cycle((core, 0) for core in range(cores)), {}
    for name in config.matrices:
        outputs, inputs = shape = config.shape(name)
        parts = cut(inputs, ceil(inputs * unit / size), 2)
        share = min(size, ceil(prod(shape) / len(parts) / cores)) // max(map(length, parts))
        columns = _even(min(max(share // unit, 1) * unit, _most_columns(chip, tokens)), outputs)
        found[name] = [*_streamed((0, outputs), parts, columns, slots)]
    return found
