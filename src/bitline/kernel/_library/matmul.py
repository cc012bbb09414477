"""MatmulCustom: c = a @ b + bias. The cores share out tiles of c, which add up in `register`."""

from itertools import product
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline.kernel._build.builder import BYTES, Kernel
from bitline.kernel._library import common
from bitline.kernel._library.common import ceil_div, even, field, need, share, tiles

TUNABLE = ("baseM", "baseN", "baseK")
_NAME, _SLOTS = "MatmulCustom", 2
_SIDES = [1 << n for n in range(13)]
_LATENCY_CYCLES = 64  # for each tile, so that the fewer win where nothing else decides
_TILE_ELEMENTS = 1 << 15  # of a and b together, past which a longer tile only delays the start


def _flips(attrs: dict[str, Any]) -> list[bool]:
    names = "transpose_a", "transpose_b"
    common.known_attrs(_NAME, attrs, names)
    return [bool(attrs.get(name)) for name in names]


def _sizes(inputs: Any, outputs: Any, attrs: dict[str, Any]) -> tuple[Shape, int, int, int]:
    """Check the operands, and return the batch's shape, and M, N and K."""
    a, b, bias = common.padded(_NAME, "input", inputs, 2, 3)
    (c,) = common.padded(_NAME, "output", outputs, 1, 1)
    problem = f"{_NAME} cannot multiply {list(a.shape)} by {list(b.shape)} into {list(c.shape)}"
    need(min(len(x.shape) for x in (a, b, c)) >= 2, f"{problem}: each needs two axes or more")
    flip_a, flip_b = _flips(attrs)
    m, depth = reversed(a.shape[-2:]) if flip_a else a.shape[-2:]
    rows, n = reversed(b.shape[-2:]) if flip_b else b.shape[-2:]
    batch = c.shape[:-2]
    spread = all(
        len(x.shape) <= len(c.shape)
        and all(p in (1, q) for p, q in zip(x.shape[-3::-1], batch[::-1]))
        for x in (a, b)
    )
    need(spread and depth == rows and c.shape[-2:] == (m, n), problem)
    need(bias is None or bias.size == n, f"{_NAME}'s bias needs {n} elements")
    return batch, m, n, depth


def _sum_type(a: Any, b: Any, c: Any) -> str:
    if "float" in a.dtype + b.dtype:
        return "float32"
    return "int32" if {a.dtype, b.dtype} <= {*BYTES} or c.dtype == "int32" else "int64"


def tiling(context: Any) -> dict[str, Any]:
    """Return the tile sizes that fit in memory and have the fewest estimated cycles."""
    batch, m, n, depth = _sizes(context.inputs, context.outputs, context.attrs)
    a, b = context.inputs[:2]
    c = context.outputs[0]
    # A float16 operand also needs a copy in float32.
    a_bytes, b_bytes = (_SLOTS * x.item_bytes + (4 if x.dtype == "float16" else 0) for x in (a, b))
    sum_bytes = _SLOTS * np.dtype(_sum_type(a, b, c)).itemsize
    candidates = []
    for rows, cols in sorted({(even(m, p), even(n, q)) for p, q in product(_SIDES, _SIDES)}):
        room = common.tile_room_bytes(context.shared_bytes) - _SLOTS * cols * (
            rows * c.item_bytes + 8
        )
        longest = min(room // (rows * a_bytes + cols * b_bytes), _TILE_ELEMENTS // (rows + cols))
        fits = longest > 0 and rows * cols * sum_bytes <= context.register_bytes
        if longest > context.matrix_rows:
            longest -= longest % context.matrix_rows
        step = min(max(longest, 1), depth)
        count = prod(batch) * ceil_div(m, rows) * ceil_div(n, cols)
        cores = min(context.cores, count)
        work = ceil_div(rows * cols * step, context.vector_lanes)
        if {a.dtype, b.dtype} <= {*BYTES}:
            folds = ceil_div(step, context.matrix_rows) * ceil_div(cols, context.matrix_cols)
            work = folds * max(rows, context.matrix_rows)
        rate = context.global_bytes_per_cycle
        bursts = rows * -(-step * a.item_bytes // rate) + step * -(-cols * b.item_bytes // rate)
        tile_cycles = max(work, cores * bursts) * depth / step + _LATENCY_CYCLES * ceil_div(
            depth, step
        )
        cycles = ceil_div(count, cores) * tile_cycles + min(work, cores * bursts)
        candidates.append((not fits, cycles if fits else rows * cols, cores, rows, cols, step))
    _, _, cores, *base = min(candidates)
    return {
        "struct": "uint32_t M, N, K, baseM, baseN, baseK;",
        "data": dict(zip(("M", "N", "K", *TUNABLE), (m, n, depth, *base))),
        "block_dim": cores,
    }


def kernel(k: Kernel, *operands: Any) -> None:
    """Compute this core's tiles of the product, and add the bias to each."""
    batch, *sizes = _sizes(operands[:-1], operands[-1:], k.attrs)
    m, n, depth = (field(k, name, most) for name, most in zip("MNK", sizes))
    base_m, base_n, base_k = (field(k, name) for name in TUNABLE)
    a, b, c = operands[0], operands[1], operands[-1]
    bias = operands[2] if len(operands) > 3 else None
    flip_a, flip_b = _flips(k.attrs)

    def fetched(name: str, x: Any, index: Shape, rows: slice, cols: slice, flip: bool) -> Any:
        source = x._broadcast((*batch, *x.shape[-2:]))[
            (*index, *((cols, rows) if flip else (rows, cols)))
        ]
        tile = k.alloc(f"{name} tile", "shared", source.shape, source.dtype, buffering=_SLOTS)
        k.copy(tile, source)
        return tile.T if flip else tile

    grid = *batch, ceil_div(m, base_m), ceil_div(n, base_n)
    k._trace.expect(3 * prod(grid) * ceil_div(depth, base_k))
    for number in share(k, prod(grid)):
        *index, i, j = map(int, np.unravel_index(number, grid))
        rows = slice(i * base_m, min((i + 1) * base_m, m))
        cols = slice(j * base_n, min((j + 1) * base_n, n))
        out = c[(*index, rows, cols)]
        sums = k.alloc("sums", "register", out.shape, _sum_type(a, b, c), buffering=_SLOTS)
        for part in tiles(range(depth), base_k):
            left = fetched("a", a, tuple(index), rows, part, flip_a)
            right = fetched("b", b, tuple(index), part, cols, flip_b)
            k.matmul(sums, left, right, accumulate=part.start > 0)
        result = sums
        if bias is not None or sums.dtype != c.dtype:
            result = k.alloc("c tile", "shared", out.shape, c.dtype, buffering=_SLOTS)
        if bias is not None:
            row = k.alloc("bias tile", "shared", out.shape[1], bias.dtype, buffering=_SLOTS)
            k.copy(row, bias.reshape(-1)[cols])
            k.vector("add", result, sums, row)
        elif result is not sums:
            k.vector("cast", result, sums)
        k.copy(out, result)


def reference(a: Array, b: Array, bias: Array | None = None, **attrs: Any) -> Array:
    is_real = "f" in (a.dtype.kind, b.dtype.kind)
    # float64 holds sums of bytes' products exactly, and is much faster than int64.
    wide = np.float64 if is_real or a.itemsize == b.itemsize == 1 else np.int64
    left, right = (x.astype(wide) for x in (a, b))
    left, right = (x.swapaxes(-1, -2) if f else x for x, f in zip((left, right), _flips(attrs)))
    total = (left @ right).astype(np.float64 if is_real else np.int64)
    return np.asarray(total if bias is None else total + bias.ravel())
