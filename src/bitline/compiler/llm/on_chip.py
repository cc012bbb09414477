"""The unit that emits a chip's instructions for a model's forward pass.

A value is a tile in the core that keeps the residual stream, or else pieces in the cores that made
them. Pieces are emitted only as they are taken, so each is used up before the next needs its room.

An encoder goes in stages. Wherever a row needs others, one stage leaves its rows in `global`, and
the host runs that stage for the whole source before it begins the next.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bitline._base.progress import report
from bitline.compiler.codegen.builder import ProgramBuilder, Tile, most, moved
from bitline.compiler.llm.block import GELU_CUBIC, GELU_LINEAR
from bitline.compiler.llm.config import FRAMES_A_POSITION, SHARED, STRIDES, TAPS, Layer, Rope
from bitline.compiler.llm.embedding import Embedding
from bitline.compiler.llm.heads import Heads, at_unit_size
from bitline.compiler.llm.layout import DecoderLayout, Job, length
from bitline.compiler.llm.numbers import Constants
from bitline.compiler.llm.products import Broadcast, Piece, WeightProducts
from bitline.compiler.llm.ranking import routed
from bitline.compiler.llm.rows import Rows
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine

TOKENS, SCORES, LIKELIEST, SOURCE = range(4)  # the host's slots
# With a queue of their own, the host's writes need not wait for an earlier launch's results.
WRITING: tuple[int, int, isa.Engine] = 0, 0, "host"
READING: tuple[int, int, isa.Engine] = 0, 1, "host"


@dataclass(frozen=True)
class Pieces:
    width: int
    parts: Iterator[Piece]


Value = Tile | Pieces


def _parts(x: Value) -> Iterator[Piece]:
    return iter([Piece(0, x)]) if isinstance(x, Tile) else x.parts


def _width(x: Value) -> int:
    return most(x.sizes["n"]) if isinstance(x, Tile) else x.width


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


class OnChip:
    """This is a `block.Unit` whose arithmetic is instructions."""

    def __init__(self, job: Job, layout: DecoderLayout, constants: Constants, rows: Rows) -> None:
        self.config, self.layout, self.constants, self.rows = job.config, layout, constants, rows
        self.b, self.products = constants.b, WeightProducts(constants, job.forms)
        self._heads = Heads(job, layout, constants, rows)
        self._embedding = Embedding(job, constants, rows)
        self._homes = dict(zip(job.config.parts, layout.homes))
        self._source_length = job.config.source_length(job.context)
        self._angles: dict[Rope, Tile] = {}
        self._stage = 0
        self._residual: Tile
        self.feeds: dict[str, list[str]] = {}  # the layers that each layer follows

    def _enter(self, layer: str, after: list[str] | None = None) -> None:
        self.feeds.setdefault(layer, [self.b.layer] if after is None else after)
        self.b.layer = layer

    def _next_stage(self) -> None:
        self._stage += 1
        self.rows.enter_stage(self._stage)

    def home(self, matrix: str) -> int:
        return self._homes[self.config.matrices[matrix].part]

    def _gathered(self, x: Value, core: int, each: Callable[[Piece], Tile] | None = None) -> Tile:
        """Collect a value in a core, after any work on each piece where it lies."""
        if isinstance(x, Tile):
            return x
        whole = self.b.buffer("shared", core, "float32", t=self.rows.all, n=x.width)
        for piece in x.parts:
            tile = each(piece) if each else piece.tile
            self.b.send(whole.cut("n", piece.first, length(piece.columns)), tile)
        return whole

    def _source(self, dtype: str, **sizes: int) -> Tile:
        """Take a whole source from the host, in a stage of its own."""
        self._enter("source")
        self._next_stage()
        source = self.b.state("global", 0, dtype, **sizes)
        self.b.emit(WRITING, isa.Write, dst=source.use(), slot=SOURCE)
        return source

    def embed(self, is_encoder: bool) -> None:
        b, config = self.b, self.config
        core = self._homes[(config.encoder_layers if is_encoder else config.layers)[0].name]
        if is_encoder:
            source = self._source("int32", t=self._source_length)
            self._next_stage()
            tokens = b.fetch(self.rows.of_stage(source), core)
        else:
            self._enter("embedding", after=[])
            self.rows.enter_stage(0)
            tokens = b.buffer("shared", core, "int32", t=self.rows.all)
            b.emit(WRITING, isa.Write, dst=tokens.use(), slot=TOKENS)
            self._angles = {rope: self._embedding.angles(rope, core) for rope in config.ropes}
        positions = self._embedding.learned_positions(core, is_encoder)
        self._residual = self._embedding.of_tokens(tokens, positions)

    def frames(self) -> Value:
        count = FRAMES_A_POSITION * self._source_length
        return self._source("float32", t=count, n=self.config.mel_bins)

    def windows(self, matrix: str, x: Value) -> Value:
        b, width, stride = self.b, _width(x), STRIDES[matrix]
        if isinstance(x, Tile):
            frames = x
        else:
            count = FRAMES_A_POSITION * self._source_length
            frames = b.state("global", 0, "float32", t=count, n=width)
            b.send(self.rows.of_stage(frames), self._gathered(x, self.home(matrix)))
        self._next_stage()
        self._enter(matrix)
        taps = b.buffer("shared", self.home(matrix), "float32", t=self.rows.all, n=TAPS * width)
        for tap in range(TAPS):
            first = moved(Affine(tap - TAPS // 2), self.rows.parameter("row"), stride)
            src = frames.cut("t", first, self.rows.all, stride).changed(fill=0.0)
            dst = taps.cut("n", tap * width, width)
            b.emit((taps.core, 0, "load"), isa.Copy, dst=dst.use(), src=src.use())
        return taps

    def start_from(self, x: Value) -> None:
        self._residual = self._gathered(x, self._homes[self.config.encoder_layers[0].name])
        positions = self._embedding.learned_positions(self._residual.core, is_encoder=True)
        assert positions
        self.b.update(self._residual, "add", positions)

    def normalised(self, matrix: str) -> Value:
        b, config = self.b, self.config
        self._enter(matrix)
        x = self._residual = b.fetch(self._residual, self.home(matrix))
        y = b.like(x)
        if config.norm == "layer":
            x = b.vec("mad", b.reduce("sum", "t", x), -1 / config.width, x, to=y)
        return at_unit_size(b, x, config.epsilon, y)

    def product(self, matrix: str, x: Value) -> Value:
        report(
            "Generating code", len(self.feeds), len(self.config.matrices) + len(self.layout.caches)
        )
        smoothed = partial(self.products.smoothed, matrix)
        if isinstance(x, Tile):  # which other matrices may read too
            self._enter(matrix)
            inputs = smoothed(Piece(0, x), self.b.like(x))
        else:
            inputs = self._gathered(x, self.home(matrix), lambda piece: smoothed(piece, piece.tile))
            self._enter(matrix)
        parts = self.products.multiply(matrix, self.layout.slabs[matrix], inputs)
        return Pieces(self.config.matrices[matrix].outputs, parts)

    def activated(self, x: Value, activation: str, gated: bool) -> Value:
        pair = 2 if gated else 1

        def of_piece(piece: Piece) -> Piece:
            count = length(piece.columns) // pair
            y = _activate(self.b, activation, piece.tile.cut("n", 0, count, pair))
            y = self.b.vec("mul", y, piece.tile.cut("n", 1, count, pair)) if gated else y
            return Piece(piece.first // pair, y, piece.stays)

        return Pieces(_width(x) // pair, map(of_piece, _parts(x)))

    def attended(self, layer: Layer, qkv: Value) -> Value:
        b, name, width = self.b, f"{layer.name}.attention", layer.heads * layer.head_width
        groups, home = (
            self._heads.scattered(name, _parts(qkv), layer.group + 2),
            self._residual.core,
        )
        self._enter(name)
        if layer.is_encoder:
            kept = self._heads.keep_source(name, groups)
            stored = b.state("global", 0, "float32", t=self._source_length, n=self.config.width)
            b.send(self.rows.of_stage(stored), self._residual)
            self._next_stage()
            self._residual = b.fetch(self.rows.of_stage(stored), home)
            return Pieces(width, self._heads.over_source(name, kept))
        angles = None
        if layer.rope:  # they go from home to home, as the residual stream does
            angles = self._angles[layer.rope] = b.fetch(self._angles[layer.rope], home)
        return Pieces(width, self._heads.causal(name, groups, angles))

    def memorise(self, layer: Layer, kv: Value) -> None:
        name = f"{layer.name}.cross_attention"
        self._heads.memorise(name, self._heads.scattered(name, _parts(kv), 2))

    def recalled(self, layer: Layer, queries: Value) -> Value:
        name = f"{layer.name}.cross_attention"
        groups = self._heads.scattered(name, _parts(queries), layer.group)
        self._enter(name)
        return Pieces(layer.heads * layer.head_width, self._heads.recalled(name, groups))

    def mixed(
        self, layer: Layer, scores: Value, x: Value, expert: Callable[[str, Value], Value]
    ) -> Value:
        b, experts, home, router = self.b, layer.experts, self._residual.core, self.b.layer
        assert experts
        scores = self._gathered(scores, home)
        shares, is_used = routed(self.constants, experts, scores.cut("n", 0, experts.count))
        flags, ends = Broadcast(b, is_used), []
        total = b.vec("cast", 0.0, to=b.like(self._residual))

        def add(number: int, share: Tile) -> None:
            b.layer = router
            y = self._gathered(expert(layer.expert_name(number), x), home)
            b.vec("mad", y, share, total, to=total)
            ends.append(b.layer)

        if experts.shared_hidden:
            add(SHARED, b.vec("sigmoid", scores.at("n", experts.count)))
        # A profile takes it that a launch's tokens all choose different experts, the first ones.
        stated = experts.chosen * self.rows.serving.texts_at_once
        for number in range(experts.count):
            with b.chosen_by(lambda core: flags.at(core).at("n", number), number < stated):  # noqa: B023
                add(number, shares.at("n", number))
        self._enter(f"{layer.name}.experts", ends)
        return total

    def add(self, layer: Layer, branch: str, y: Value) -> None:
        b, config, name = self.b, self.config, f"{layer.name}.{branch}"
        y = self._gathered(y, self._residual.core)
        if config.has_post_norms:
            gains = self.constants.floats(y.core, "n", (config.width,), lambda x: x.gains[name])
            b.update(at_unit_size(b, y, config.epsilon, y), "mul", gains)
        b.update(self._residual, "add", y)

    def capped(self, scores: Value, cap: float) -> Value:
        def of_piece(piece: Piece) -> Piece:
            squeezed = self.b.update(self.b.update(piece.tile, "mul", 1 / cap), "tanh")
            return piece._replace(tile=self.b.update(squeezed, "mul", cap))

        return Pieces(_width(scores), map(of_piece, _parts(scores)))
