"""Cutting a decoder's matrices into blocks, and giving those their cores and arrays."""

from collections.abc import Iterator, Sequence
from itertools import cycle, product
from math import ceil, lcm, prod

from bitline.compiler.llm.config import Config
from bitline.compiler.llm.layout import Range, WeightBlock, WeightShard, length
from bitline.compiler.mappers.common.split import cut
from bitline.compiler.mappers.resident.packing import snake
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import MAX_CORES, Chip
from bitline.hardware.isa.binary import image_bytes

WeightShards = dict[str, list[WeightShard]]
SUMS_SHARE = 0.75  # of `register`
TILE_SHARE = 1 / 8  # of `shared`, for a tile of a systolic array's weights
_LEAST_BLOCK_WIDTH = 4  # in arrays, so that a block is at most a quarter of a core high
_STAGING_SHARE = 1 / 8  # of the first chip's cores, for the weights that stream


def _most_columns(chip: Chip, tokens: int) -> int:
    """Return the most outputs of a block whose int32 sums fit in `register`."""
    return max(int(SUMS_SHARE * chip.memory["register"].size) // (4 * tokens), 2)


def _even(columns: int, left: int) -> int:
    """Return how many of the `left` outputs to take. A gate and its value stay together."""
    return left if columns >= left else columns - columns % 2


def _input_parts(inputs: int, chip: Chip, arrays: int) -> list[Range]:
    """Cut a matrix's inputs into parts, since tall blocks would leave many arrays over."""
    rows = chip.matrix.rows
    return cut(inputs, ceil(inputs / (max(arrays // _LEAST_BLOCK_WIDTH, 1) * rows)), rows)


class _Cursor:
    """Hands out arrays in order, along a run of cores."""

    def __init__(self, cores: Sequence[int], chip: Chip, tokens: int) -> None:
        self.cores, self.chip, self.most = cores, chip, _most_columns(chip, tokens)
        self.place = self.array = 0

    def skip_to(self, place: int) -> None:
        if place > self.place:
            self.place, self.array = place, 0

    def _shard(self, first: int, stop: int, parts: list[Range]) -> WeightShard | None:
        """Place as wide a shard as fits, from the output `first` on. None if the cores run out."""
        matrix, blocks = self.chip.matrix, []
        talls = [ceil(length(part) / matrix.rows) for part in parts]
        if self.array + max(talls) * ceil(2 / matrix.weights_per_row) > matrix.arrays:
            self.skip_to(self.place + 1)
        # The blocks of one shard are equally wide, so only a lone one can fit itself to a gap.
        room = matrix.arrays - self.array if len(parts) == 1 else matrix.arrays
        whole = max(self.most // matrix.weights_per_row, 1)
        most = min(min(room // max(talls), whole) * matrix.weights_per_row, self.most)
        if not (columns := _even(most, stop - first)):
            raise DoesNotFit("a language model needs room for two weights side by side in a core")
        for part, tall in zip(parts, talls):
            arrays = tall * ceil(columns / matrix.weights_per_row)
            if self.array + arrays > matrix.arrays:
                self.skip_to(self.place + 1)
            if self.place >= len(self.cores):
                return None
            blocks.append(WeightBlock(self.cores[self.place], self.array, part, False))
            self.array += arrays
        return WeightShard((first, first + columns), tuple(blocks))

    def take(self, outputs: Range, inputs: int) -> list[WeightShard]:
        """Place shards for as many of these outputs as there is room for."""
        parts = _input_parts(inputs, self.chip, self.chip.matrix.arrays)
        first, stop = outputs
        placed = []
        while first < stop and (shard := self._shard(first, stop, parts)):
            placed.append(shard)
            first = shard.outputs[1]
        return placed


def _end(shards: list[WeightShard], start: int = 0) -> int:
    return shards[-1].outputs[1] if shards else start


def _in_turn(
    config: Config, chip: Chip, tokens: int, chips: int, spread: bool
) -> WeightShards | None:
    """Place the matrices one after another, or return None if they do not fit.

    With `spread`, each layer skips ahead to the chip that an even share would put it on.
    """
    cursor = _Cursor(snake(chip)[: chips * chip.cores_per_chip], chip, tokens)
    placed = {}
    done, total = 0, config.weights
    for name in config.matrices:
        if spread and name.endswith("qkv"):
            cursor.skip_to(chips * done // total * chip.cores_per_chip)
        outputs, inputs = config.shape(name)
        placed[name] = cursor.take((0, outputs), inputs)
        done += outputs * inputs
        if _end(placed[name]) < outputs:
            return None
    return placed


def by_layer(config: Config, chip: Chip, tokens: int, chips: int) -> WeightShards | None:
    """Place layer after layer along so many chips, evenly if there is room for the gaps."""
    evenly = _in_turn(config, chip, tokens, chips, spread=True)
    return evenly or _in_turn(config, chip, tokens, chips, spread=False)


def within_layers(config: Config, chip: Chip, tokens: int, chips: int) -> WeightShards | None:
    """Give each of so many chips a share of the outputs of every matrix."""
    cores, per_chip = snake(chip), chip.cores_per_chip
    cursors = [
        _Cursor(cores[n * per_chip : (n + 1) * per_chip], chip, tokens) for n in range(chips)
    ]
    placed: WeightShards = {}
    for name in config.matrices:
        outputs, inputs = config.shape(name)
        placed[name] = []
        for cursor, span in zip(cursors, cut(outputs, chips, lcm(2, chip.matrix.weights_per_row))):
            placed[name] += cursor.take(span, inputs)
            if _end(placed[name]) < span[1]:
                return None
    return placed


def least_chips(config: Config, chip: Chip, tokens: int) -> int | None:
    """Return the fewest chips that hold all weights, or None if that passes the limit on cores."""
    cursor = _Cursor(range(MAX_CORES), chip, tokens)
    for outputs, inputs in map(config.shape, config.matrices):
        if _end(cursor.take((0, outputs), inputs)) < outputs:
            return None
    return cursor.place // chip.cores_per_chip + 1


def _streamed(
    outputs: Range, parts: list[Range], columns: int, slots: Iterator[tuple[int, int]]
) -> Iterator[WeightShard]:
    for first in range(*outputs, columns):
        blocks = tuple(WeightBlock(*next(slots), part, True) for part in parts)
        yield WeightShard((first, min(first + columns, outputs[1])), blocks)


def partly_streamed(config: Config, chip: Chip, tokens: int) -> WeightShards:
    """Keep the first weights in arrays, and stream the rest through a few cores.

    The two halves of each such core take turns.
    """
    matrix, cores = chip.matrix, snake(chip)
    rate = image_bytes(matrix) / int(matrix.cost.rewrite_cycles(matrix.rows))
    wanted = max(
        _STAGING_SHARE * chip.cores_per_chip, chip.memory.global_.cost.bytes_in(2.0) / rate
    )
    staging, half = min(ceil(wanted), chip.cores_per_chip), max(matrix.arrays // 2, 1)
    starts = range(0, matrix.arrays - half + 1, half)
    slots = cycle((core, array) for array, core in product(starts, cores[:staging]))
    cursor = _Cursor(cores[staging:], chip, tokens)
    placed = {}
    for name in config.matrices:
        outputs, inputs = config.shape(name)
        placed[name] = cursor.take((0, outputs), inputs)
        parts = _input_parts(inputs, chip, half)
        wide = half // ceil(max(map(length, parts)) / matrix.rows)
        whole = max(cursor.most // matrix.weights_per_row, 1)
        columns = _even(min(min(wide, whole) * matrix.weights_per_row, cursor.most), outputs)
        if not columns:
            raise DoesNotFit("a language model needs room for two weights side by side in a core")
        placed[name] += _streamed((_end(placed[name]), outputs), parts, columns, slots)
    return placed


def all_streamed(config: Config, chip: Chip, tokens: int) -> WeightShards:
    """Stream all weights through the first chip's systolic arrays.

    Only that chip has `global`, so others would only add a link.
    """
    unit, cores = lcm(2, chip.matrix.cols), chip.cores_per_chip
    size = max(int(TILE_SHARE * chip.memory.shared.size), 2 * unit)
    slots = cycle((core, 0) for core in range(cores))
    placed = {}
    for name in config.matrices:
        outputs, inputs = shape = config.shape(name)
        parts = cut(inputs, ceil(inputs * unit / size), 2)
        share = min(size, ceil(prod(shape) / len(parts) / cores)) // max(map(length, parts))
        columns = _even(min(max(share // unit, 1) * unit, _most_columns(chip, tokens)), outputs)
        placed[name] = [*_streamed((0, outputs), parts, columns, slots)]
    return placed
