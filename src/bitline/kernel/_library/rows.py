"""Operators that work along rows. A row that is longer than a tile is read once for each pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bitline.kernel._build.builder import Kernel
from bitline.kernel._build.tensor import Tensor
from bitline.kernel._library.common import (
    ceil_div,
    even,
    field,
    need,
    share,
    tile_room_bytes,
    tiles,
)

TUNABLE = ("tileRows", "tileCols")
SLOTS = 2
_TILE_ELEMENTS = 4096  # unless one row is longer
_LEAST_TILES = 4  # in a core, so that transfers overlap with work
_LEAST_ELEMENTS = 512
_LEAST_OPERATIONS = 8  # for a tile
_ROW_BYTES = 64  # of a row's statistics, at most


def check_results(name: str, *outputs: Any) -> None:
    """Refuse integer outputs, whose values would turn on the last bit of a float."""
    for x in (output.dtype for output in outputs if output is not None):
        need("float" in x, f"{name}'s results are fractions, so an output cannot be {x}")


def tiling(context: Any, rows: int, cols: int, column_bytes: int = 0) -> dict[str, Any]:
    """Return the tiling of an operator on `rows` rows of `cols` elements.

    `column_bytes` is what the kernel keeps for each column, whatever the rows.
    """
    element_bytes = 8 + SLOTS * (context.inputs[0].item_bytes + context.outputs[0].item_bytes)
    room = tile_room_bytes(context.shared_bytes)
    tile_cols = even(cols, (room - _ROW_BYTES) // (element_bytes + column_bytes))
    fitting = (room - tile_cols * column_bytes) // (tile_cols * element_bytes + _ROW_BYTES)
    cores = min(context.cores, rows)
    core_rows = ceil_div(rows, cores)
    wanted = min(max(core_rows // _LEAST_TILES, _LEAST_ELEMENTS // cols), _TILE_ELEMENTS // cols)
    return {
        "struct": "uint32_t rows, cols, tileRows, tileCols;",
        "data": {
            "rows": rows,
            "cols": cols,
            "tileRows": even(core_rows, min(fitting, wanted)),
            "tileCols": tile_cols,
        },
        "block_dim": cores,
    }


@dataclass(frozen=True)
class RowBand:
    """A band is some rows of the input and of the output, which a core works on together."""

    k: Kernel
    rows: slice
    x: Tensor
    y: Tensor
    parts: list[slice]  # of the columns

    @property
    def fits(self) -> bool:
        return len(self.parts) == 1

    def column(self, name: str) -> Tensor:
        return self.k.alloc(name, "shared", (len(self.x), 1), "float32")

    def load(self, part: slice) -> Tensor:
        """Load some columns of the band as float32."""
        source = self.x[:, part]
        tile = self.k.alloc("x tile", "shared", source.shape, source.dtype, buffering=SLOTS)
        work = self.k.alloc("work", "shared", source.shape, "float32")
        self.k.copy(tile, source)
        self.k.vector("cast", work, tile)
        return work

    def add(self, total: Tensor, terms: Tensor, part: slice) -> None:
        """Add a tile's row sums to `total`. A sum for each tile loses less to rounding."""
        tile_sum = self.column("partial sum") if part.start else total
        self.k.reduce("sum", tile_sum, terms)
        if part.start:
            self.k.vector("add", total, total, tile_sum)

    def store(self, part: slice, fn: str, *args: Tensor | float) -> None:
        target = self.y[:, part]
        tile = self.k.alloc("y tile", "shared", target.shape, target.dtype, buffering=SLOTS)
        self.k.vector(fn, tile, *args)
        self.k.copy(target, tile)


def bands(k: Kernel, x: Tensor, y: Tensor) -> Iterator[RowBand]:
    """Yield this core's bands of tensors [planes, rows, cols]. No band spans two planes."""
    planes, height, width = x.shape
    core_rows = share(k, field(k, "rows", planes * height))
    cols, tile_cols = field(k, "cols", width), field(k, "tileCols")
    count = planes * ceil_div(height, field(k, "tileRows")) * ceil_div(cols, tile_cols)
    k._trace.expect(_LEAST_OPERATIONS * count)
    parts = [*tiles(range(cols), tile_cols)]
    for plane in range(core_rows.start // height, ceil_div(core_rows.stop, height)):
        first = plane * height
        inside = range(max(core_rows.start - first, 0), min(core_rows.stop - first, height))
        for rows in tiles(inside, field(k, "tileRows")):
            yield RowBand(k, rows, x[plane, rows], y[plane, rows], parts)
