"""Operators that work along rows. A row that is longer than a tile is read once for each pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bitline.kernel._build.builder import Kernel
from bitline.kernel._build.tensor import Tensor
from bitline.kernel._library.common import ceil_div, even, field, need, share, tiles

TUNABLE = ("tileRows", "tileCols")
SLOTS = 2
_TILE_ELEMENTS = 4096  # unless one row is longer
_LEAST_TILES = 4  # in a core, so that transfers overlap with work
_LEAST_ELEMENTS = 512
_LEAST_OPERATIONS = 8  # for a tile
_ROW_BYTES = 64  # of a row's statistics, at most


def check_results(name: str, *outputs: Any) -> None:
    """As integers, results would turn on the last bit of a float."""
    for x in (own.dtype for own in outputs if own is not None):
        need("float" in x, f"{name}'s results are fractions, so an output cannot be {x}")


def tiling(context: Any, rows: int, cols: int, column_bytes: int = 0) -> dict[str, Any]:
    """`column_bytes` is what the kernel keeps for each column, whatever the rows."""
    element_bytes = 8 + SLOTS * (context.inputs[0].item_bytes + context.outputs[0].item_bytes)
    room = context.shared_bytes * 3 // 4
    tile_cols = even(cols, (room - _ROW_BYTES) // (element_bytes + column_bytes))
    fitting = (room - tile_cols * column_bytes) // (tile_cols * element_bytes + _ROW_BYTES)
    cores = min(context.cores, rows)
    own = ceil_div(rows, cores)
    wanted = min(max(own // _LEAST_TILES, _LEAST_ELEMENTS // cols), _TILE_ELEMENTS // cols)
    return {
        "struct": "uint32_t rows, cols, tileRows, tileCols;",
        "data": {
            "rows": rows,
            "cols": cols,
            "tileRows": even(own, min(fitting, wanted)),
            "tileCols": tile_cols,
        },
        "block_dim": cores,
    }


@dataclass(frozen=True)
class Band:
    """Some rows of the input and of the output."""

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
        """As float32."""
        own = self.x[:, part]
        tile = self.k.alloc("x tile", "shared", own.shape, own.dtype, buffering=SLOTS)
        work = self.k.alloc("work", "shared", own.shape, "float32")
        self.k.copy(tile, own)
        self.k.vector("cast", work, tile)
        return work

    def add(self, total: Tensor, terms: Tensor, part: slice) -> None:
        """Each tile has a sum of its own, which loses less to rounding than one long sum."""
        own = self.column("partial sum") if part.start else total
        self.k.reduce("sum", own, terms)
        if part.start:
            self.k.vector("add", total, total, own)

    def store(self, part: slice, fn: str, *args: Tensor | float) -> None:
        own = self.y[:, part]
        tile = self.k.alloc("y tile", "shared", own.shape, own.dtype, buffering=SLOTS)
        self.k.vector(fn, tile, *args)
        self.k.copy(own, tile)


def bands(k: Kernel, x: Tensor, y: Tensor) -> Iterator[Band]:
    """This core's, of tensors [planes, rows, cols]. No band spans two planes."""
    planes, height, width = x.shape
    own = share(k, field(k, "rows", planes * height))
    cols, tile_cols = field(k, "cols", width), field(k, "tileCols")
    count = planes * ceil_div(height, field(k, "tileRows")) * ceil_div(cols, tile_cols)
    k._trace.expect(_LEAST_OPERATIONS * count)
    parts = [*tiles(range(cols), tile_cols)]
    for plane in range(own.start // height, ceil_div(own.stop, height)):
        first = plane * height
        inside = range(max(own.start - first, 0), min(own.stop - first, height))
        for rows in tiles(inside, field(k, "tileRows")):
            yield Band(k, rows, x[plane, rows], y[plane, rows], parts)
