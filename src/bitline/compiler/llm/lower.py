"""A decoder's one program, which serves a prompt's tokens several at a time and new ones singly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bitline._base.collector import collector_paused
from bitline._base.progress import track
from bitline._base.types import Array
from bitline.compiler.codegen.builder import ProgramBuilder, Tile
from bitline.compiler.llm.attention import attend, first_token_position
from bitline.compiler.llm.config import Config
from bitline.compiler.llm.layout import DecoderLayout, length
from bitline.compiler.llm.products import WeightProducts
from bitline.compiler.llm.quantize import QuantizedMatrix
from bitline.compiler.llm.reference import GELU_CUBIC, GELU_LINEAR
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.flow import Feed, LayerFlow
from bitline.hardware.isa.operands import Affine

_HOST: tuple[int, int, isa.Engine] = 0, 0, "host"
_TOKENS, _SCORES, _LIKELIEST = range(3)  # the host's slots


@dataclass(frozen=True)
class Numbers:
    """All that a program holds of its model."""

    matrices: Mapping[str, QuantizedMatrix]
    embeddings: Array  # bytes, with a scale for each token
    embedding_scales: Array
    positions: Array  # what is added at each, or the rotations


def _if_wanted(size: int) -> Affine:
    """Return `size` if the launch asks for scores, and else 1, so that they need not travel."""
    return Affine(0, cap=size, launch=(0, 0, size), floor=1)


def _activate(b: ProgramBuilder, name: str, x: Tile) -> Tile:
    if name == "relu":
        return b.update(x, "max", 0.0)
    if name == "gelu":
        gate = b.update(b.update(b.vec("mul", x, 0.5**0.5), "erf"), "mad", 0.5, 0.5)
    elif name == "gelu_tanh":
        cubic = b.update(b.update(b.vec("mul", x, x), "mad", GELU_CUBIC, GELU_LINEAR), "mul", x)
        gate = b.update(cubic, "sigmoid")
    else:
        gate = b.vec("sigmoid", x)
    return b.update(x, "mul", gate)


class _Decoder:
    """Emits the instructions of a decoder, part by part."""

    def __init__(
        self, config: Config, chip: Chip, layout: DecoderLayout, numbers: Numbers | None, trim: bool
    ) -> None:
        self.config, self.layout, self.numbers = config, layout, numbers
        self.b = ProgramBuilder(chip)
        self.products = WeightProducts(self.b, numbers.matrices if numbers else None, trim)
        self.tokens = Affine(1, cap=layout.tokens, launch=(0, 1))

    def _floats(self, core: int, size: int) -> Tile:
        return self.b.buffer("shared", core, "float32", t=self.tokens, n=size)

    def embed(self) -> tuple[Tile, Tile | None]:
        """Return the residual stream, and the tokens' rotations if the model has those."""
        b, config, numbers = self.b, self.config, self.numbers
        core = self.layout.homes[0]
        b.layer = "embedding"
        context = self.layout.context
        tokens = b.buffer("shared", core, "int32", t=self.tokens)
        b.emit(_HOST, isa.Write, dst=tokens.use(), slot=_TOKENS)

        def rows(dtype: str, width: int, data: Array | None) -> Tile:
            table = b.constant("global", 0, dtype, "vn", (config.vocabulary, width), data)
            tile = b.buffer("shared", core, dtype, t=self.tokens, n=width)
            b.emit(
                (core, 0, "load"), isa.Gather, dst=tile.use(), src=table.use(), indices=tokens.use()
            )
            return tile

        names, shape = (
            ("tcd", (2, config.head_width)) if config.frequencies else ("tn", (config.width,))
        )
        data = numbers.positions if numbers else None
        table = b.constant("global", 0, "float32", names, (context, *shape), data)
        positions = b.fetch(
            table.cut("t", first_token_position(), self.tokens).changed(fill=0.0), core
        )
        steps = rows("int8", config.width, numbers.embeddings if numbers else None)
        scales = rows("float32", 1, numbers.embedding_scales if numbers else None).at("n", 0)
        if config.frequencies:
            return b.vec("mul", steps, scales, dtype="float32"), positions
        return b.vec("mad", steps, scales, positions, dtype="float32"), None

    def _normalised(self, x: Tile, matrix: str) -> Tile:
        """Normalise the residual stream, and smooth it for the matrix that comes next."""
        b, config = self.b, self.config
        b.layer = matrix
        y = self._floats(x.core, config.width)
        if config.centres:
            x = b.vec("mad", b.reduce("sum", "t", x), -1 / config.width, x, to=y)
        squares = b.reduce("sum", "t", x, x, share=0.0)
        spread = b.update(b.update(squares, "mad", 1 / config.width, config.epsilon), "sqrt")
        return self.products.smooth(b.vec("div", x, spread, to=y), matrix, (0, config.width))

    def _add_product(self, x: Tile, matrix: str, inputs: Tile) -> None:
        """Add a matrix's product with `inputs` to the residual stream `x`."""
        b = self.b
        b.layer = matrix
        added = self._floats(x.core, self.config.width)
        for shard, y in self.products.multiply(matrix, self.layout.slabs[matrix], inputs):
            b.send(added.cut("n", shard.outputs[0], length(shard.outputs)), y)
        b.update(x, "add", added)

    def attention(self, layer: int, x: Tile, angles: Tile | None) -> None:
        """Emit a layer's attention, and add its result to the residual stream `x`."""
        b, config, name = self.b, self.config, f"layer{layer}"
        normalised = self._normalised(x, f"{name}.qkv")
        caches = self.layout.caches[layer]
        qkv_width = (config.group + 2) * config.head_width  # queries, a key and a value
        out_width = config.group * config.head_width
        groups = [self._floats(kv_shards[0].core, qkv_width) for kv_shards in caches]
        for shard, y in self.products.multiply(b.layer, self.layout.slabs[b.layer], normalised):
            first, stop = shard.outputs
            for head in range(first // qkv_width, -(-stop // qkv_width)):
                low, high = max(first, head * qkv_width), min(stop, (head + 1) * qkv_width)
                part = groups[head].cut("n", low - head * qkv_width, high - low)
                b.send(part, y.cut("n", low - first, high - low))
        b.layer = f"{name}.attention"
        joined = self._floats(x.core, config.kv_heads * out_width)
        for head, (qkv, kv_shards) in enumerate(zip(groups, caches)):
            attended = attend(b, config, kv_shards, qkv, angles, self.layout.context)
            self.products.smooth(
                attended, f"{name}.out", (head * out_width, (head + 1) * out_width)
            )
            b.send(joined.cut("n", head * out_width, out_width), attended)
        self._add_product(x, f"{name}.out", joined)

    def feed_forward(self, layer: int, x: Tile) -> None:
        """Emit a layer's feed-forward network, and add its result to the residual stream `x`."""
        b, config, down = self.b, self.config, f"layer{layer}.down"
        normalised = self._normalised(x, f"layer{layer}.up")
        pair = 2 if config.gated else 1  # outputs for each hidden value
        hidden = self._floats(x.core, config.hidden)
        for shard, y in self.products.multiply(b.layer, self.layout.slabs[b.layer], normalised):
            first, count = shard.outputs[0] // pair, length(shard.outputs) // pair
            activated = _activate(b, config.activation, y.cut("n", 0, count, pair))
            if config.gated:
                activated = b.vec("mul", activated, y.cut("n", 1, count, pair))
            self.products.smooth(
                activated, down, (first, first + count), not shard.blocks[-1].streamed
            )
            b.send(hidden.cut("n", first, count), activated)
        self._add_product(x, down, hidden)

    def _best(self, scores: Tile, ranks: Tile) -> Tile:
        """Return [t, 2]: the highest score, and the highest rank among those that have it."""
        b = self.b
        best = b.buffer("shared", scores.core, "float32", t=self.tokens, c=2)
        reaches = b.vec("le", b.reduce("max", best.at("c", 0), scores), scores, dtype="bool")
        b.reduce("max", best.at("c", 1), reaches, ranks)
        return best

    def head(self, x: Tile) -> None:
        """Emit the output layer.

        Each core finds its own likeliest token, so that the scores need not travel.
        """
        b, size, shards = self.b, self.config.vocabulary, self.layout.slabs["head"]
        normalised = self._normalised(x, "head")
        scores = b.buffer("global", 0, "float32", t=self.tokens, n=size)
        bests = b.buffer("shared", x.core, "float32", n=len(shards), t=self.tokens, c=2)
        for number, (shard, y) in enumerate(self.products.multiply("head", shards, normalised)):
            first, stop = shard.outputs
            count = length(shard.outputs)
            order = size - 1 - np.arange(first, stop)  # so that the first of equals wins
            stays = not shard.blocks[-1].streamed
            ranks = self.products.floats(y.core, "n", (count,), "head", lambda _: order, stays)  # noqa: B023
            b.send(scores.cut("n", first, _if_wanted(count)), y.cut("n", 0, _if_wanted(count)))
            b.send(bests.at("n", number), self._best(y, ranks))
        rank = self._best(bests.at("c", 0), bests.at("c", 1)).at("c", 1)
        likeliest = b.vec("sub", float(size - 1), rank, dtype="int32")
        # In this order, both cross the chips at once.
        b.emit(_HOST, isa.Read, src=likeliest.use(), slot=_LIKELIEST)
        b.emit(_HOST, isa.Read, src=scores.cut("n", 0, _if_wanted(size)).use(), slot=_SCORES)


def _flow(config: Config, layout: DecoderLayout, names: tuple[str, ...]) -> tuple[LayerFlow, ...]:
    """Return the layers as a chain. The vector unit scales each sum, and raises e to each score."""
    flow = [LayerFlow()]  # the embedding
    for before, name in enumerate(names[1:]):
        if name in layout.slabs:
            sums = max(shard.outputs[1] for shard in layout.slabs[name])
            flow.append(LayerFlow((Feed(before, "all"),), sums))
        else:
            scores = config.kv_heads * config.group * layout.context
            flow.append(LayerFlow((Feed(before, "some"),), scores))
    return tuple(flow)


@collector_paused()
def lower(
    config: Config, chip: Chip, layout: DecoderLayout, numbers: Numbers | None, trim: bool = True
) -> tuple[Binary, tuple[str, ...]]:
    """Return the binary and its layers' names. Raises DoesNotFit if its buffers find no room."""
    decoder = _Decoder(config, chip, layout, numbers, trim)
    b = decoder.b
    x, angles = decoder.embed()
    for layer in track("Generating code", range(config.layers)):
        b.layer = f"layer{layer}.qkv"
        home = layout.homes[layer]
        x = b.fetch(x, home)
        angles = b.fetch(angles, home) if angles else None
        decoder.attention(layer, x, angles)
        decoder.feed_forward(layer, x)
    b.layer = "head"
    decoder.head(b.fetch(x, layout.homes[-1]))
    code, constants, state = b.finish((layout.context, layout.tokens, 2))
    inputs = (Port("input_ids", (layout.tokens,), "int32", _TOKENS),)
    outputs = (
        Port("logits", (layout.tokens, config.vocabulary), "float32", _SCORES),
        Port("next_ids", (layout.tokens,), "int32", _LIKELIEST),
    )
    images, settings = decoder.products.images, tuple(decoder.products.settings)
    contents = {"state": state, "settings": settings, "timing_only": numbers is None}
    binary = Binary(chip, code, inputs, outputs, constants, images, **contents)  # type: ignore[arg-type]
    return replace(binary, flow=_flow(config, layout, b.layer_names)), b.layer_names
