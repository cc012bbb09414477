"""Attention for one head of keys and values, over a cache that lasts from launch to launch.

It runs on vector units: with one new token, writing the cache into a matrix unit would take longer
than the products themselves.
"""

from dataclasses import replace

import numpy as np

from bitline.compiler.codegen.builder import Builder, Tile, most
from bitline.compiler.llm.config import Config
from bitline.compiler.llm.layout import Stretch, length
from bitline.compiler.llm.products import quantized
from bitline.hardware.isa.operands import Affine, Dim

_MASKED = -1e30


def position(offset: int = 0) -> Affine:
    """Of a launch's first token."""
    return Affine(offset, launch=(1,))


def _rotate(b: Builder, heads: Tile, angles: Tile, width: int) -> None:
    halves = {"a": 2, "e": width // 2}
    heads, angles = heads.split("d", **halves), angles.split("d", **halves)
    crossed = b.vec("mul", heads.cut("a", 1, 2, step=-1), angles.at("c", 1))
    b.update(heads, "mad", angles.at("c", 0), crossed)


def _mask(b: Builder, scores: Tile, first: int, context: int) -> Tile:
    """Every distance back to a key reads one stored 0. The future lies outside that axis."""
    zero, sizes = b.constant("shared", scores.core, "float32", "l", (1,), np.zeros(1)), scores.sizes
    dims = Dim(sizes["t"], 0, 1), Dim(sizes["l"], 0, -1)
    axis = {"shape": (context + most(sizes["t"]),), "strides": (0,), "start": (position(-first),)}
    return replace(zero, names="tl").changed(dims=dims, fill=_MASKED, **axis)


def _over_stretch(
    b: Builder, stretch: Stretch, queries: Tile, new: list[Tile], context: int
) -> Tile:
    """[t, h, d + 2]: the values' weighted sum, the highest score, and the sum of the weights."""
    core, first, size = stretch.core, stretch.positions[0], length(stretch.positions)
    # A stretch that the position has not reached has one key, which is masked.
    filled, held = Affine(1 - first, cap=size, launch=(1, 1), floor=1), []
    for tile in new:  # the bytes, and their scales
        rest = {name: own for name, own in tile.sizes.items() if name != "t"}
        cache = b.state(stretch.scope, core, tile.view.dtype, t=size, **rest)
        b.send(cache.cut("t", position(-first), tile.sizes["t"]).changed(fill=0), tile)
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
    b: Builder,
    config: Config,
    stretches: list[Stretch],
    qkv: Tile,
    angles: Tile | None,
    context: int,
) -> Tile:
    """From a group's queries, key and value [t, n] to its results [t, n], in the same core."""
    group, width, core = config.group, config.head_width, qkv.core
    heads = qkv.split("n", h=group + 2, d=width)
    if angles:
        _rotate(b, heads.cut("h", 0, group + 1), b.fetch(angles, core), width)
    queries, new = heads.cut("h", 0, group), [*quantized(b, heads.cut("h", group, 2))]
    if len(stretches) == 1:
        total = _over_stretch(b, stretches[0], queries, new, context)
    else:
        parts = b.buffer(
            "shared", core, "float32", s=len(stretches), t=qkv.sizes["t"], h=group, d=width + 2
        )
        for number, stretch in enumerate(stretches):
            b.send(parts.at("s", number), _over_stretch(b, stretch, queries, new, context))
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
