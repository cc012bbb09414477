"""Cutting a decoder's matrices into blocks, and giving those their cores and arrays."""

from collections.abc import Iterator, Sequence
from itertools import cycle, product
from math import ceil, lcm

from bitline.compiler.llm.config import MatrixShape
from bitline.compiler.llm.forms import Form
from bitline.compiler.llm.layout import Job, Range, WeightBlock, WeightShard, length
from bitline.compiler.mappers.common.split import cut
from bitline.compiler.mappers.resident.packing import snake
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import MAX_CORES, Chip
from bitline.hardware.isa.binary import image_bytes

WeightShards = dict[str, list[WeightShard]]
Slots = Iterator[tuple[int, int]]  # a core and an array, for each block that streams
SUMS_SHARE = 0.75  # of `register`
TILE_SHARE = 1 / 8  # of `shared`, for a tile of weights that stream through it
_LEAST_BLOCK_WIDTH = 4  # in arrays, so that a block is at most a quarter of a core high
_STAGING_SHARE = 1 / 8  # of the first chip's cores, for the weights that stream


def _most_columns(chip: Chip, form: Form, tokens: int) -> int:
    """Return the most outputs of a block whose int32 sums fit in `register`."""
    return max(int(SUMS_SHARE * chip.memory["register"].size) // (4 * tokens * form.passes), 2)


def _taken(shape: MatrixShape, columns: int, left: int) -> int:
    """Return how many of the `left` outputs to take. A gate and its value stay together."""
    if not (taken := left if columns >= left else columns - columns % shape.pair):
        raise DoesNotFit(f"'{shape.name}' needs room for two weights side by side in a core")
    return taken


def _per_array(job: Job, shape: MatrixShape) -> tuple[int, int]:
    form = job.forms[shape.name]
    rows, width = form.per_array(job.chip.matrix)
    if not width:
        raise DoesNotFit(
            f"{form.copies} copies of a weight of '{shape.name}' do not fit in one array"
        )
    return rows, width


def _input_parts(inputs: int, rows: int, arrays: int) -> list[Range]:
    """Cut a matrix's inputs into parts, since tall blocks would leave many arrays over."""
    return cut(inputs, ceil(inputs / (max(arrays // _LEAST_BLOCK_WIDTH, 1) * rows)), rows)


class _Cursor:
    """Hands out arrays in order, along a run of cores."""

    def __init__(self, cores: Sequence[int], job: Job, tokens: int) -> None:
        self.cores, self.job, self.tokens = cores, job, tokens
        self.place = self.array = 0

    def skip_to(self, place: int) -> None:
        if place > self.place:
            self.place, self.array = place, 0

    def _shard(self, shape: MatrixShape, outputs: Range, parts: list[Range]) -> WeightShard | None:
        """Place as wide a shard of these outputs as fits. None if the cores run out."""
        chip, (rows, width), blocks = self.job.chip, _per_array(self.job, shape), []
        talls, count = [ceil(length(part) / rows) for part in parts], chip.matrix.arrays
        if self.array + max(talls) * ceil(shape.pair / width) > count:
            self.skip_to(self.place + 1)
        # The blocks of one shard are equally wide, so only a lone one can fit itself to a gap.
        room = count - self.array if len(parts) == 1 else count
        most = _most_columns(chip, self.job.forms[shape.name], self.tokens)
        fitting = min(room // max(talls), max(most // width, 1)) * width
        columns = _taken(shape, min(fitting, most), length(outputs))
        for part, tall in zip(parts, talls):
            arrays = tall * ceil(columns / width)
            if self.array + arrays > count:
                self.skip_to(self.place + 1)
            if self.place >= len(self.cores):
                return None
            blocks.append(WeightBlock(self.cores[self.place], self.array, part, False))
            self.array += arrays
        return WeightShard((outputs[0], outputs[0] + columns), tuple(blocks))

    def take(self, shape: MatrixShape, outputs: Range) -> list[WeightShard]:
        """Place shards for as many of these outputs as there is room for."""
        chip = self.job.chip
        if self.job.forms[shape.name].is_digital:
            return _in_tiles(self.job, shape, outputs, self.tokens, _first_chip(chip))
        parts = _input_parts(shape.inputs, _per_array(self.job, shape)[0], chip.matrix.arrays)
        first, stop = outputs
        placed = []
        while first < stop and (shard := self._shard(shape, (first, stop), parts)):
            placed.append(shard)
            first = shard.outputs[1]
        return placed


def _end(shards: list[WeightShard]) -> int:
    return shards[-1].outputs[1] if shards else 0


def _in_turn(job: Job, tokens: int, chips: int, spread: bool) -> WeightShards | None:
    """Place the matrices one after another, or return None if they do not fit.

    With `spread`, each layer skips ahead to the chip that an even share would put it on.
    """
    chip, placed = job.chip, {}
    cursor = _Cursor(snake(chip)[: chips * chip.cores_per_chip], job, tokens)
    done, total = 0, job.config.weights
    for name, shape in job.config.matrices.items():
        if spread and shape.kind == "qkv":
            cursor.skip_to(chips * done // total * chip.cores_per_chip)
        placed[name] = cursor.take(shape, (0, shape.outputs))
        done += shape.weights
        if _end(placed[name]) < shape.outputs:
            return None
    return placed


def by_layer(job: Job, tokens: int, chips: int) -> WeightShards | None:
    """Place layer after layer along so many chips, evenly if there is room for the gaps."""
    return _in_turn(job, tokens, chips, spread=True) or _in_turn(job, tokens, chips, spread=False)


def within_layers(job: Job, tokens: int, chips: int) -> WeightShards | None:
    """Give each of so many chips a share of the outputs of every matrix."""
    cores, per_chip = snake(job.chip), job.chip.cores_per_chip
    cursors = [_Cursor(cores[n * per_chip : (n + 1) * per_chip], job, tokens) for n in range(chips)]
    placed: WeightShards = {}
    for name, shape in job.config.matrices.items():
        placed[name] = []
        unit = lcm(shape.pair, _per_array(job, shape)[1])
        for cursor, span in zip(cursors, cut(shape.outputs, chips, unit)):
            placed[name] += cursor.take(shape, span)
            if _end(placed[name]) < span[1]:
                return None
    return placed


def least_chips(job: Job, tokens: int) -> int | None:
    """Return the fewest chips that hold all weights, or None if that passes the limit on cores."""
    cursor = _Cursor(range(MAX_CORES), job, tokens)
    for shape in job.config.matrices.values():
        if _end(cursor.take(shape, (0, shape.outputs))) < shape.outputs:
            return None
    return cursor.place // job.chip.cores_per_chip + 1


def _streamed(outputs: Range, parts: list[Range], columns: int, slots: Slots) -> list[WeightShard]:
    return [
        WeightShard(
            (first, min(first + columns, outputs[1])),
            tuple(WeightBlock(*next(slots), part, True) for part in parts),
        )
        for first in range(*outputs, columns)
    ]


def partly_streamed(job: Job, tokens: int, chips: int) -> WeightShards:
    """Keep the first weights in the arrays of so many chips, and stream the rest via a few cores.

    The two halves of each such core take turns.
    """
    chip, matrix = job.chip, job.chip.matrix
    cores = snake(chip)[: chips * chip.cores_per_chip]
    rate = image_bytes(matrix) / int(matrix.cost.rewrite_cycles(matrix.rows))
    wanted = max(
        _STAGING_SHARE * chip.cores_per_chip, chip.memory.global_.cost.bytes_in(2.0) / rate
    )
    staging, half = min(ceil(wanted), chip.cores_per_chip), max(matrix.arrays // 2, 1)
    starts = range(0, matrix.arrays - half + 1, half)
    slots = cycle((core, array) for array, core in product(starts, cores[:staging]))
    cursor = _Cursor(cores[staging:], job, tokens)
    placed = {}
    for name, shape in job.config.matrices.items():
        placed[name] = cursor.take(shape, (0, shape.outputs))
        (rows, width), most = _per_array(job, shape), _most_columns(chip, job.forms[name], tokens)
        parts = _input_parts(shape.inputs, rows, half)
        wide = min(half // ceil(max(map(length, parts)) / rows), max(most // width, 1))
        columns = _taken(shape, min(wide * width, most), shape.outputs)
        placed[name] += _streamed((_end(placed[name]), shape.outputs), parts, columns, slots)
    return placed


def _first_chip(chip: Chip) -> Slots:
    """Only that chip has `global`, so others would only add a link."""
    return cycle((core, 0) for core in range(chip.cores_per_chip))


def _in_tiles(
    job: Job, shape: MatrixShape, outputs: Range, tokens: int, slots: Slots
) -> list[WeightShard]:
    """Cut a matrix into tiles that stream through `shared`."""
    chip, form = job.chip, job.forms[shape.name]
    unit = 2 if form.is_digital else lcm(2, chip.matrix.cols)
    size = max(int(TILE_SHARE * chip.memory.shared.size), 2 * unit)
    parts = cut(shape.inputs, ceil(shape.inputs * unit / size), 2)
    of_a_core = ceil(shape.weights / len(parts) / chip.cores_per_chip)
    share = min(size, of_a_core) // max(map(length, parts))
    most = _most_columns(chip, form, tokens)
    columns = min(max(share // unit, 1) * unit, most // unit * unit or most)
    return _streamed(outputs, parts, _taken(shape, columns, length(outputs)), slots)


def all_streamed(job: Job, tokens: int) -> WeightShards:
    """Stream all weights through the first chip's systolic arrays."""
    slots, shapes = _first_chip(job.chip), job.config.matrices.values()
    return {x.name: _in_tiles(job, x, (0, x.outputs), tokens, slots) for x in shapes}
