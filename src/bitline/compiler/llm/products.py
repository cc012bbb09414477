"""A decoder's products with its weights: bytes go out to the blocks, and floats come back."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.analog.fit import fit_block
from bitline.compiler.analog.inputs import Inputs, describe_inputs
from bitline.compiler.codegen.builder import ProgramBuilder, Tile, most
from bitline.compiler.codegen.images import with_signs
from bitline.compiler.codegen.pending import CELLS, Allocation
from bitline.compiler.llm.forms import Form, Forms
from bitline.compiler.llm.layout import Range, WeightBlock, WeightShard, length
from bitline.compiler.llm.numbers import Constants, Numbers
from bitline.compiler.llm.quantize import LOW_BYTE_STEPS, mixed_channels
from bitline.compiler.quant.smoothing import TINY
from bitline.hardware.chip.cells import to_cells
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import image_bytes, pack_image
from bitline.hardware.isa.operands import Affine, Rect
from bitline.hardware.isa.settings import Settings

_FAN_OUT = 3  # cores that fetch their inputs from one
_FITTED_TOKENS = 32


class Piece(NamedTuple):
    """A piece is some columns [t, n] of a value, in the core that computed them."""

    first: int
    tile: Tile
    stays: bool = True  # the core's weights do, so it has few enough constants to keep them too

    @property
    def columns(self) -> Range:
        return self.first, self.first + most(self.tile.sizes["n"])


def quantized(b: ProgramBuilder, x: Tile, passes: int = 1) -> tuple[Tile, Tile]:
    """Quantize a tile to int8, and return it with a scale for each run along the last dim.

    With two passes, a dim p before the last has the high bytes and then the low ones.
    """
    high, low = (b.reduce(fn, x.names[:-1], x) for fn in ("max", "min"))
    scale = b.update(b.update(high, "max", b.update(low, "neg")), "mad", 1 / 127, TINY)
    inverse = b.vec("div", 1.0, scale)
    if passes == 1:
        return b.to_bytes(x, inverse), scale
    *outer, last = x.sizes.items()
    steps = b.buffer("shared", x.core, "int8", **dict([*outer, ("p", Affine(2)), last]))
    rest = b.update(b.vec("mul", x, inverse), "sub", b.to_bytes(x, inverse, steps.at("p", 0)))
    b.to_bytes(rest, float(LOW_BYTE_STEPS), steps.at("p", 1))
    return steps, scale


def joined_passes(b: ProgramBuilder, sums: Tile) -> Tile:
    """Return the sums of `quantized`'s bytes, with those of any low bytes added in, in place."""
    if "p" not in sums.names:
        return sums
    high, low = sums.at("p", 0), sums.at("p", 1)
    return b.vec("mad", low, 1 / LOW_BYTE_STEPS, high, to=high.changed(dtype="float32"))


class Broadcast:
    """Spreads a tile from core to core along a tree, which crosses each chip link once."""

    def __init__(self, b: ProgramBuilder, tile: Tile) -> None:
        self.b, self.held = b, {tile.core: tile}
        self.by_chip = {tile.core // b.chip.cores_per_chip: [tile]}

    def at(self, core: int) -> Tile:
        if core not in self.held:
            chip = core // self.b.chip.cores_per_chip
            if holders := self.by_chip.get(chip):
                source = holders[(len(holders) - 1) // _FAN_OUT]
            else:
                source = self.by_chip[min(self.by_chip, key=lambda other: abs(other - chip))][0]
            self.held[core] = self.b.fetch(source, core)
            self.by_chip.setdefault(chip, []).append(self.held[core])
        return self.held[core]


@cache
def _rects(per_array: Range, copies: int, signs: int, first: int, shape: Range) -> tuple[Rect, ...]:
    """Cut a block [inputs, outputs] into rectangles that fill an array each, from `first` on."""
    (rows, width), (inputs, outputs) = per_array, shape
    corners = ((k, n) for n in range(0, outputs, width) for k in range(0, inputs, rows))
    return tuple(
        Rect(array, 0, 0, min(rows, inputs - k), min(width, outputs - n), k, n, 1, copies, signs)
        for array, (k, n) in enumerate(corners, first)
    )


def _image(matrix: Matrix, rect: Rect, weights: Array) -> bytes:
    levels = np.zeros((matrix.rows, matrix.cols), np.uint8)
    cells = np.tile(to_cells(matrix, with_signs(weights, rect)), (1, rect.across))
    levels[: len(cells), : cells.shape[1]] = cells
    return pack_image(matrix, levels)


class WeightProducts:
    """Emits the products with a decoder's weights."""

    def __init__(self, constants: Constants, forms: Forms) -> None:
        self.b, self.constants, self.forms = constants.b, constants, forms
        self._seen: dict[str, Inputs] = {}
        self.images: dict[tuple[int, int], bytes] = {}
        self.settings: list[Settings] = []

    def smoothed(self, matrix: str, piece: Piece, to: Tile) -> Tile:
        """Apply a matrix's smoothing to some of its inputs."""
        part, shape = slice(*piece.columns), (2, length(piece.columns))

        def values(numbers: Numbers) -> Array:
            made = numbers.matrices[matrix]
            return np.stack([made.gains[part], made.shifts[part]])

        smoothing = self.constants.floats(to.core, "cn", shape, values, piece.stays)
        return self.b.vec("mad", piece.tile, smoothing.at("c", 0), smoothing.at("c", 1), to=to)

    def _rotated(self, x: Tile) -> Tile:
        """Do as `quantize.rotated` does. Each pass interleaves its halves' sums and differences."""
        b, half = self.b, most(x.sizes["n"]) // 2
        for _ in range(mixed_channels(most(x.sizes["n"])).bit_length() - 1):
            halves, x = x.split("n", a=2, j=half), b.like(x)
            signs, pairs = self.constants.fixed(x.core, "a", [1, -1]), x.split("n", j=half, a=2)
            b.vec("mad", halves.at("a", 1), signs, halves.at("a", 0), to=pairs.ordered("taj"))
        return x

    def _inputs(self, name: str, numbers: Numbers) -> Inputs:
        """Return what a matrix meets. Its inputs are centred, so the text counts as one sample."""
        if name not in self._seen:
            vectors = numbers.matrices[name].seen[:, None]  # as one group
            mean = vectors.mean(axis=0, keepdims=True)
            self._seen[name] = describe_inputs(vectors, mean, len(vectors), 0)
        return self._seen[name]

    def _on_arrays(self, name: str, block: WeightBlock, outputs: Range) -> dict[str, object]:
        """Put a block's weights into arrays, at load or by SETW, and return its MATMUL's fields."""
        b, form, inputs = self.b, self.forms[name], length(block.inputs)
        matrix, shape = b.chip.matrix.for_weight_bits(form.bits), (inputs, length(outputs))
        rects = _rects(form.per_array(b.chip.matrix), form.copies, form.signs, block.array, shape)
        fields: dict[str, object] = {"w": None, "rects": rects}
        images: list[bytes] = []
        if numbers := self.constants.numbers:
            weights = numbers.matrices[name].weights[slice(*outputs), slice(*block.inputs)].T
            held = [weights[r.input :, r.output :][: r.rows, : r.columns] for r in rects]
            if matrix.is_analog:
                seen = self._inputs(name, numbers).of_block(((0, 1), outputs, block.inputs))
                # Cells that are written in each launch get new errors, after any trim at load.
                how = replace(form.treatment, trim=form.treatment.trim and not block.streamed)
                fitted = fit_block(matrix, rects, held, inputs, seen, how, _FITTED_TOKENS)
                held = list(fitted.weights)
                fields["settings"] = len(self.settings)
                self.settings.append(fitted.settings)
            images = [_image(matrix, rect, piece) for rect, piece in zip(rects, held)]
        if not block.streamed:
            self.images |= {(block.core, r.array): image for r, image in zip(rects, images)}
            return fields
        size = (len(rects) * image_bytes(matrix),)
        data = np.frombuffer(b"".join(images), np.uint8)
        source = self.constants.in_global("uint8", "n", size, lambda _: data)
        cells = Allocation(name, CELLS, block.core, "uint8", (len(rects),), address=block.array)
        b.allocations.append(cells)
        queue = block.core, self.constants.ahead, "load"
        b.emit(queue, isa.Setw, cells, array=block.array, src=source.use())  # type: ignore[arg-type]
        return fields | {"cells": cells}

    def _tile_of_weights(self, name: str, block: WeightBlock, outputs: Range) -> Tile:
        """Fetch weights into `shared`. Those of fewer bits travel packed, and DMA widens them."""
        part, shape = (
            (slice(*outputs), slice(*block.inputs)),
            (length(outputs), length(block.inputs)),
        )
        stored = self.constants.in_global(
            "int8", "nk", shape, lambda x: x.matrices[name].weights[part], self.forms[name].bits
        )
        return self.constants.prefetched(stored, block.core)

    def _sums(self, name: str, block: WeightBlock, outputs: Range, x: Tile) -> Tile:
        """Emit one block's product, and return its int32 sums."""
        b, core, form = self.b, block.core, self.forms[name]
        self.constants.begin_block(core)
        sums = b.buffer("register", core, "int32", **x.sizes | {"n": length(outputs)})
        if form.is_digital:
            weights = self._tile_of_weights(name, block, outputs)
            return b.reduce(
                "sum", sums, x.named(x.names.replace("n", "k")), weights, 1 / form.passes
            )
        if b.chip.matrix.holds_weights:
            fields = self._on_arrays(name, block, outputs)
        else:
            fields = {"w": self._tile_of_weights(name, block, outputs).use()}
        fields |= {"dst": sums.use(), "x": x.use(), "groups": 0, "depth": 1}
        fields |= {"share": 1 / form.passes, "weight_bits": _own_bits(form, b.chip.matrix)}
        b.emit((core, 0, "matrix"), isa.Matmul, **fields)  # type: ignore[arg-type]
        return sums

    def _common(self, name: str, x: Tile) -> Tile:
        """Return the part that all outputs of each token share."""
        shape = (most(x.sizes["n"]),)
        row = self.constants.floats(
            x.core, "n", shape, lambda y: np.asarray(y.matrices[name].common)
        )
        return self.b.reduce("sum", "t", x, row, share=0.0)

    def multiply(self, name: str, shards: list[WeightShard], x: Tile) -> Iterator[Piece]:
        """Multiply smoothed inputs x[t, n], and yield each shard's floats in its last core."""
        b, form = self.b, self.forms[name]
        common = Broadcast(b, self._common(name, x)) if form.has_common else None
        steps, scale = quantized(b, self._rotated(x) if form.rotates else x, form.passes)
        parts, scales = dict[Range, Broadcast](), Broadcast(b, scale)
        for shard in shards:
            last = shard.blocks[-1]
            partial_sums = []
            for block in shard.blocks:
                if block.inputs not in parts:
                    inputs = steps.cut("n", block.inputs[0], length(block.inputs))
                    parts[block.inputs] = Broadcast(b, inputs)
                sums = self._sums(name, block, shard.outputs, parts[block.inputs].at(block.core))
                if block is not last:  # `register` is wanted for the core's next block
                    partial_sums.append(b.like(sums, last.core))
                    b.send(partial_sums[-1], sums)
            for earlier in partial_sums:
                b.update(sums, "add", earlier)

            def values(numbers: Numbers, part: slice = slice(*shard.outputs)) -> Array:
                made = numbers.matrices[name]
                return np.stack([made.scales[part], made.bias[part]])

            shape, sums = (2, length(shard.outputs)), joined_passes(b, sums)
            columns = self.constants.floats(last.core, "cn", shape, values, not last.streamed)
            y = b.vec("mul", sums, columns.at("c", 0), to=sums.changed(dtype="float32"))
            b.update(y, "mad", scales.at(last.core), columns.at("c", 1))
            if common:
                b.update(y, "add", common.at(last.core))
            yield Piece(shard.outputs[0], y, not last.streamed)


def _own_bits(form: Form, matrix: Matrix) -> int:
    """Return the bits that a MATMUL states. 8 stands for all that the chip has."""
    return form.bits if form.bits < matrix.weight_bits else 8
