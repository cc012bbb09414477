"""Attention for one head of keys and values, over a cache that lasts from launch to launch.

It runs on vector units: with one new token, writing the cache into a matrix unit would take longer
than the products themselves. Only an encoder of sound has queries enough for a systolic array.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bitline.compiler.codegen.builder import ProgramBuilder, Size, Tile, affine, most
from bitline.compiler.llm.layout import KvShard, length
from bitline.compiler.llm.numbers import Constants
from bitline.compiler.llm.products import joined_passes, quantized
from bitline.compiler.llm.rows import added
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine

# It gives what is to be added to a shard's scores, given those and the shard's first position.
Masks = Callable[[Tile, int], list[Tile]]


@dataclass(frozen=True)
class Cache:
    """This is one head's keys and values: for each shard, their bytes and their scales.

    Their dim h has the key, and then the value. Their dim s has the texts that share the buffers.
    """

    shards: Sequence[KvShard]
    tiles: Sequence[tuple[Tile, Tile]]

    def of_text(self, text: Size) -> "Cache":
        return Cache(self.shards, [(x.at("s", text), y.at("s", text)) for x, y in self.tiles])


def new_cache(b: ProgramBuilder, kv_shards: Sequence[KvShard], width: int, texts: int = 1) -> Cache:
    def state(kv_shard: KvShard, dtype: str, **last: int) -> Tile:
        positions = length(kv_shard.positions)
        return b.state(kv_shard.scope, kv_shard.core, dtype, s=texts, t=positions, h=2, **last)

    return Cache(kv_shards, [(state(x, "int8", d=width), state(x, "float32")) for x in kv_shards])


def append(b: ProgramBuilder, cache: Cache, new: Sequence[Tile], position: Affine) -> None:
    """Write bytes and scales from a position on. Each shard takes those that fall within it."""
    for kv_shard, tiles in zip(cache.shards, cache.tiles):
        start = added(position, -kv_shard.positions[0])
        for held, tile in zip(tiles, new):
            b.send(held.cut("t", start, tile.sizes["t"]).changed(fill=0), tile)


def rotate(b: ProgramBuilder, heads: Tile, angles: Tile) -> None:
    """Apply rotary position embeddings to the heads, in place."""
    halves = {"a": 2, "e": most(angles.sizes["d"]) // 2}
    heads, angles = heads.split("d", **halves), angles.split("d", **halves)
    crossed = b.vec("mul", heads.cut("a", 1, 2, step=-1), angles.at("c", 1))
    b.update(heads, "mad", angles.at("c", 0), crossed)


def _on_matrix(b: ProgramBuilder, x: Tile, w: Tile, share: float) -> Tile:
    """Return the int32 products of x[..., k] and w[n, k]."""
    *outer, _ = x.sizes.items()
    sums = b.buffer("register", x.core, "int32", **dict([*outer, next(iter(w.sizes.items()))]))
    fields = {"dst": sums.use(), "x": x.use(), "w": w.use(), "groups": 0, "depth": 1}
    b.emit((x.core, 0, "matrix"), isa.Matmul, None, share=share, **fields)
    return sums


def _over_shard(
    b: ProgramBuilder, queries: Sequence[Tile], held: Sequence[Tile], masks: Masks, first: int
) -> Tile:
    """Attend to one shard. The queries are floats, or for the matrix unit bytes with their scales.

    The result [t, h, d + 2] is the values' weighted sum, the highest score, and the sum of the
    weights, from which the shards' softmaxes can be merged.
    """
    (keys, values), (key_scales, value_scales) = ([x.at("h", n) for n in range(2)] for x in held)
    sizes, width, in_bytes = queries[0].sizes, most(keys.sizes["d"]), len(queries) > 1
    result = b.buffer("shared", keys.core, "float32", t=sizes["t"], h=sizes["h"], d=width + 2)
    if in_bytes:
        scores = b.vec("mul", _on_matrix(b, queries[0], keys, 1.0), queries[1], dtype="float32")
    else:
        scores = b.reduce("sum", "thl", queries[0], keys)
    terms = masks(scores, first)
    b.update(scores, "mad", key_scales, terms[0] if terms else 0.0)
    for term in terms[1:]:
        b.update(scores, "add", term)
    b.update(b.update(scores, "sub", b.reduce("max", result.at("d", width), scores)), "exp")
    b.reduce("sum", result.at("d", width + 1), scores)
    b.update(scores, "mul", value_scales)
    if in_bytes:  # two of them, since many small weights together may outweigh the largest
        steps, scale = quantized(b, scores, passes=2)
        sums = joined_passes(b, _on_matrix(b, steps, values.ordered("dl"), 0.5))
        b.vec("mul", sums, scale, to=result.cut("d", 0, width))
    else:
        b.reduce("sum", result.cut("d", 0, width), scores, values)
    return result


def attend(
    constants: Constants, cache: Cache, queries: Tile, filled: Size, masks: Masks, on_matrix: bool
) -> tuple[Tile, Tile]:
    """Attend to the first positions of a cache, with queries [t, h, d].

    Returns the values' weighted sum, and the sum of the weights, both in the queries' core.
    """
    b, core, sizes = constants.b, queries.core, queries.sizes
    given, width = quantized(b, queries) if on_matrix else (queries,), most(sizes["d"])

    def over_shard(kv_shard: KvShard, tiles: Sequence[Tile]) -> Tile:
        first, size = kv_shard.positions[0], length(kv_shard.positions)
        # A shard that the text has not reached has one key, which is masked.
        count = replace(added(filled, -first), cap=size, floor=1) if affine(filled).varies else size
        constants.begin_block(kv_shard.core)
        parts = (x.cut("t", 0, count).named(x.names.replace("t", "l")) for x in tiles)
        held = [constants.prefetched(x, kv_shard.core, context=0) for x in parts]
        return _over_shard(b, [b.fetch(x, kv_shard.core) for x in given], held, masks, first)

    if len(cache.shards) == 1:
        total = b.fetch(over_shard(cache.shards[0], cache.tiles[0]), core)
    else:
        count = len(cache.shards)
        parts = b.buffer(
            "shared", core, "float32", s=count, t=sizes["t"], h=sizes["h"], d=width + 2
        )
        for number, shard in enumerate(zip(cache.shards, cache.tiles)):
            b.send(parts.at("s", number), over_shard(*shard))
        highest = parts.at("d", width)
        shares = b.update(b.vec("sub", highest, b.reduce("max", "th", highest)), "exp")
        total = b.reduce("sum", "thd", parts, shares, share=0.0)
    return total.cut("d", 0, width), total.at("d", width + 1)
