"""AddCustom: z = x + y. Each core takes a stretch of the elements, in `tileNum` tiles."""

from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.kernel._build.builder import Kernel
from bitline.kernel._library.common import ceil_div, field, need, padded, share, tiles

TUNABLE = ("tileNum",)
_SLOTS = 2
_TILE_BYTES = 1024, 8192  # smaller tiles wait on latency, and larger ones overlap less
_LEAST_TILES = 8


def _operands(inputs: Any, outputs: Any) -> list[Any]:
    operands = padded("AddCustom", "input", inputs, 2, 2) + padded(
        "AddCustom", "output", outputs, 1, 1
    )
    shapes = [list(x.shape) for x in operands]
    rank = max(map(len, shapes))
    alike = len({(*[1] * (rank - len(shape)), *shape) for shape in shapes}) == 1
    need(alike, f"AddCustom's operands need one shape, and have {shapes}")
    return operands


def tiling(context: Any) -> dict[str, Any]:
    operands = _operands(context.inputs, context.outputs)
    total = operands[0].size
    item_bytes = max(x.item_bytes for x in operands)
    cores = min(context.cores, ceil_div(total, context.vector_lanes))
    block = ceil_div(total, cores)
    wanted_bytes = min(max(block * item_bytes // _LEAST_TILES, _TILE_BYTES[0]), _TILE_BYTES[1])
    room_bytes = context.shared_bytes // 2 // (len(operands) * _SLOTS)
    tile = max(min(wanted_bytes, room_bytes) // item_bytes, 1)
    return {
        "struct": "uint32_t totalLength; uint32_t tileNum;",
        "data": {"totalLength": total, "tileNum": ceil_div(block, tile)},
        "block_dim": cores,
    }


def kernel(k: Kernel, *operands: Any) -> None:
    x, y, z = (operand.reshape(-1) for operand in _operands(operands[:-1], operands[-1:]))
    total = field(k, "totalLength", z.size)
    length = ceil_div(ceil_div(total, k.cores), field(k, "tileNum"))
    k._trace.expect(4 * total // length)
    for part in tiles(share(k, total), length):
        a, b, c = (
            k.alloc(
                f"{name} tile", "shared", part.stop - part.start, operand.dtype, buffering=_SLOTS
            )
            for name, operand in zip("xyz", (x, y, z))
        )
        k.copy(a, x[part])
        k.copy(b, y[part])
        k.vector("add", c, a, b)
        k.copy(z[part], c)


def reference(x: Array, y: Array, **_: Any) -> Array:
    is_real = "f" in (x.dtype.kind, y.dtype.kind)
    return np.asarray(np.add(x, y, dtype=np.float32 if is_real else np.int64))
