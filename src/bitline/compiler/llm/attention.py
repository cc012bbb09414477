"""Attention for one head of keys and values, over a cache that lasts from launch to launch.

It runs on vector units: with one new token, writing the cache into a matrix unit would take longer
than the products themselves.
"""

from dataclasses import replace

import numpy as np

from bitline.compiler.codegen.builder import ProgramBuilder, Tile, most
from bitline.compiler.llm.config import Config
from bitline.compiler.llm.layout import KvShard, length
from bitline.compiler.llm.products import quantized
from bitline.hardware.isa.operands import Affine, Dim

_MASKED = -1e30  # a score that softmax turns into 0


def first_token_position(offset: int = 0) -> Affine:
    """Return `offset` plus the cache position of this launch's first token."""
    return Affine(offset, launch=(1,))


def _rotate(b: ProgramBuilder, heads: Tile, angles: Tile, width: int) -> None:
    """Apply rotary position embeddings to the heads, in place."""
    halves = {"a": 2, "e": width // 2}
    heads, angles = heads.split("d", **halves), angles.split("d", **halves)
    crossed = b.vec("mul", heads.cut("a", 1, 2, step=-1), angles.at("c", 1))
    b.update(heads, "mad", angles.at("c", 0), crossed)


def _mask(b: ProgramBuilder, scores: Tile, first: int, context: int) -> Tile:
    """Return the causal mask, as a view that takes no memory.

    Every distance back to a key reads one stored 0. The future lies outside that axis, and so reads
    the view's fill.
    """
    zero, sizes = b.constant("shared", scores.core, "float32", "l", (1,), np.zeros(1)), scores.sizes
    dims = Dim(sizes["t"], 0, 1), Dim(sizes["l"], 0, -1)
    axis = {
        "shape": (context + most(sizes["t"]),),
        "strides": (0,),
        "start": (first_token_position(-first),),
    }
    return replace(zero, names="tl").changed(dims=dims, fill=_MASKED, **axis)


def _over_shard(
    b: ProgramBuilder, kv_shard: KvShard, queries: Tile, new: list[Tile], context: int
) -> Tile:
    """Add the new keys and values to one shard of the cache, and attend to that shard.

    The result [t, h, d + 2] is the values' weighted sum, the highest score, and the sum of the
    weights, from which the shards' softmaxes can be merged.
    """
    core, first, size = kv_shard.core, kv_shard.positions[0], length(kv_shard.positions)
    # A shard that the position has not reached has one key, which is masked.
    filled = Affine(1 - first, cap=size, launch=(1, 1), floor=1)
    held = []
    for tile in new:  # the bytes, and their scales
        rest = {name: extent for name, extent in tile.sizes.items() if name != "t"}
        cache = b.state(kv_shard.scope, core, tile.view.dtype, t=size, **rest)
        b.send(cache.cut("t", first_token_position(-first), tile.sizes["t"]).changed(fill=0), tile)
        held.append(b.fetch(cache.cut("t", 0, filled).named("l" + "".join(rest)), core))
    (keys, values), (key_scales, value_scales) = ([x.at("h", n) for n in range(2)] for x in held)
    queries = b.fetch(queries, core)
    sizes, width = queries.sizes, most(queries.sizes["d"])
    result = b.buffer("shared", core, "float32", t=sizes["t"], h=sizes["h"], d=width + 2)
    scores = b.reduce("sum", "thl", queries, keys)
    b.update(scores, "mad", key_scales, _mask(b, scores, first, context))
    b.update(b.update(scores, "sub", b.reduce("max", result.at("d", width), scores)), "exp")
    b.reduce("sum", result.at("d", width + 1), scores)
    b.reduce("sum", result.cut("d", 0, width), b.update(scores, "mul", value_scales), values)
    return result


def attend(
    b: ProgramBuilder,
    config: Config,
    kv_shards: list[KvShard],
    qkv: Tile,
    angles: Tile | None,
    context: int,
) -> Tile:
    """Turn a group's queries, key and value [t, n] into its results [t, n], in the same core."""
    group, width, core = config.group, config.head_width, qkv.core
    heads = qkv.split("n", h=group + 2, d=width)
    if angles:
        _rotate(b, heads.cut("h", 0, group + 1), b.fetch(angles, core), width)
    queries = heads.cut("h", 0, group)
    new = [*quantized(b, heads.cut("h", group, 2))]
    if len(kv_shards) == 1:
        total = _over_shard(b, kv_shards[0], queries, new, context)
    else:
        parts = b.buffer(
            "shared", core, "float32", s=len(kv_shards), t=qkv.sizes["t"], h=group, d=width + 2
        )
        for number, kv_shard in enumerate(kv_shards):
            b.send(parts.at("s", number), _over_shard(b, kv_shard, queries, new, context))
        highest = parts.at("d", width)
        shares = b.update(b.vec("sub", highest, b.reduce("max", "th", highest)), "exp")
        total = b.reduce("sum", "thd", parts, shares, share=0.0)
    mixed = b.buffer("shared", core, "float32", t=qkv.sizes["t"], n=group * width)
    b.vec(
        "div",
        total.cut("d", 0, width),
        total.at("d", width + 1),
        to=mixed.split("n", h=group, d=width),
    )
    return mixed
