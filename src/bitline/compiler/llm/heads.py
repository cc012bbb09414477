"""A layer's heads on the chip: their norms and rotations, and each kind of attention."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from bitline.compiler.codegen.builder import ProgramBuilder, Size, Tile, most
from bitline.compiler.llm import masks
from bitline.compiler.llm.attention import Cache, Masks, append, attend, new_cache, rotate
from bitline.compiler.llm.caches import attends_on_matrix
from bitline.compiler.llm.config import Attention, Layer
from bitline.compiler.llm.layout import DecoderLayout, Job
from bitline.compiler.llm.numbers import Constants
from bitline.compiler.llm.products import Piece, quantized
from bitline.compiler.llm.rows import Rows, added
from bitline.hardware.isa.operands import Affine


def at_unit_size(b: ProgramBuilder, x: Tile, epsilon: float, to: Tile) -> Tile:
    """Divide each run along the last dim by its root mean square."""
    squares = b.reduce("sum", x.names[:-1], x, x, share=0.0)
    mean = b.update(squares, "mad", 1 / most(x.sizes[x.names[-1]]), epsilon)
    return b.vec("div", x, b.update(mean, "sqrt"), to=to)


class Heads:
    """Each head of keys has a core, which prepares its group's queries and collects results."""

    def __init__(self, job: Job, layout: DecoderLayout, constants: Constants, rows: Rows) -> None:
        self.job, self.layout, self.constants, self.rows = job, layout, constants, rows
        self.b, self.config = constants.b, job.config
        self._attentions = {x.name: x for x in job.config.attentions}
        self._shards = dict(zip(self._attentions, layout.caches))
        self._memories: dict[Layer, list[Cache]] = {}
        self._biases: dict[bool, Tile] = {}
        self._source_length = job.config.source_length(job.context)

    def scattered(self, name: str, pieces: Iterable[Piece], heads: int) -> list[Tile]:
        """Send a product's outputs to their groups' cores, as [t, h, d] with so many heads."""
        b, width = self.b, self._attentions[name].layer.head_width
        size, cores = heads * width, (own[0].core for own in self._shards[name])
        groups = [b.buffer("shared", core, "float32", t=self.rows.all, n=size) for core in cores]
        for piece in pieces:
            first, stop = piece.columns
            for group in range(first // size, -(-stop // size)):
                low, high = max(first, group * size), min(stop, (group + 1) * size)
                part = groups[group].cut("n", low - group * size, high - low)
                b.send(part, piece.tile.cut("n", low - first, high - low))
        return [group.split("n", h=heads, d=width) for group in groups]

    def _smooth(self, name: str, group: int, heads: Tile, first: int) -> None:
        """Smooth a group's queries, or its key, or both, in place. `first` is the first's place."""
        count, width = most(heads.sizes["h"]), most(heads.sizes["d"])
        smoothing = self.constants.floats(
            heads.core,
            "chd",
            (2, count, width),
            lambda x: x.keys[name][group, :, first:][:, :count],
        )
        self.b.update(heads, "mad", smoothing.at("c", 0), smoothing.at("c", 1))

    def _prepared(
        self, name: str, group: int, heads: Tile, angles: Tile | None
    ) -> tuple[Tile, Tile]:
        """Make a group's queries and key ready in place. Returns its key and value in bytes."""
        b, layer = self.b, self._attentions[name].layer
        turned = heads.cut("h", 0, layer.group + 1)
        if self.config.has_head_norms:
            shape = layer.group + 1, layer.head_width
            gains = self.constants.floats(heads.core, "hd", shape, lambda x: x.gains[name])
            b.update(at_unit_size(b, turned, self.config.epsilon, turned), "mul", gains)
        if angles:
            rotate(b, turned, b.fetch(angles, heads.core))
        self._smooth(name, group, turned, 0)
        return quantized(b, heads.cut("h", layer.group, 2))

    def _bias(self, layer: Layer, head: int, scores: Tile, distance: Affine) -> Tile:
        if (side := layer.is_encoder) not in self._biases:
            shape = layer.heads, 2 * self._source_length - 1 if side else self.job.context
            table = self.constants.in_global("float32", "hl", shape, lambda x: x.positions[side])
            self._biases[side] = table
        return masks.biases(self.constants, self._biases[side].at("h", head), scores, distance)

    def _causal(self, layer: Layer, group: int, text: int, scores: Tile, first: int) -> list[Tile]:
        distance = added(self.rows.parameter("position", text), -first)
        whole = self.job.context + self.layout.tokens
        if layer.window and (ring := self.layout.ring):
            in_ring = added(self.rows.parameter("slot", text), ring - first)
            window = masks.of_ring(self.constants, scores, in_ring, layer.window, ring)
            if not first:
                return [window]
            # A shard that the text has not reached would count as lying behind it, round the ring.
            return [window, masks.causal(self.constants, scores, distance, whole)]
        if self.config.positioning == "relative":
            return [self._bias(layer, group, scores, distance)]
        return [masks.causal(self.constants, scores, distance, layer.window or whole)]

    def _of_source(self, last: Affine, scores: Tile, first: int) -> list[Tile]:
        """Return the mask of a shard that a short source may not reach. Sound fills all of them."""
        if not first or self.config.mel_bins:
            return []
        return [
            masks.beyond_source(self.constants, scores, added(last, -first), self._source_length)
        ]

    def _source_size(self, last: Affine) -> Size:
        return self._source_length if self.config.mel_bins else added(last, 1)

    def _for_each_text(
        self, queries: Tile, of_text: Callable[[int, Tile], tuple[Tile, Tile]]
    ) -> Tile:
        """Return a group's results [t, n], given what attends with one text's queries."""
        b, rows = self.b, self.rows
        heads = {name: most(queries.sizes[name]) for name in "hd"}
        mixed = b.buffer("shared", queries.core, "float32", t=rows.all, n=heads["h"] * heads["d"])
        by_head = mixed.split("n", **heads)
        if len(rows.texts) == 1:
            b.vec("div", *of_text(0, queries), to=by_head)
            return mixed
        b.vec("cast", 0.0, to=mixed)  # which each text updates, so that any may be skipped
        for text in rows.texts:
            with rows.only_for(text):
                total, weight = of_text(text, rows.of_text(queries, text))
                b.update(rows.of_text(by_head, text), "add", b.update(total, "div", weight))
        return mixed

    def _with_new_keys(
        self, attention: Attention, group: int, new: tuple[Tile, Tile], text: int, queries: Tile
    ) -> tuple[Tile, Tile]:
        """Add a text's new keys and values to its cache, and attend to that."""
        b, rows, layer = self.b, self.rows, attention.layer
        cache = new_cache(b, self._shards[attention.name][group], layer.head_width).of_text(0)
        position, own = rows.parameter("position", text), [rows.of_text(x, text) for x in new]
        if layer.window and self.layout.ring:  # whose end the tokens may pass
            for laps in range(2):
                append(b, cache, own, added(rows.parameter("slot", text), -laps * self.layout.ring))
        else:
            append(b, cache, own, position)
        masked = partial(self._causal, layer, group, text)
        return attend(
            self.constants, cache, queries, added(position, rows.count(text)), masked, False
        )

    def causal(self, name: str, groups: list[Tile], angles: Tile | None) -> Iterator[Piece]:
        attention = self._attentions[name]
        layer = attention.layer
        for group, heads in enumerate(groups):
            new = self._prepared(name, group, heads, angles)
            of_text = partial(self._with_new_keys, attention, group, new)
            mixed = self._for_each_text(heads.cut("h", 0, layer.group), of_text)
            yield Piece(group * layer.group * layer.head_width, mixed)

    def keep_source(self, name: str, groups: list[Tile]) -> list[tuple[Cache, Tile]]:
        """Keep an encoder's keys, values and queries, until all of the source has its own."""
        b, layer, kept = self.b, self._attentions[name].layer, []
        for group, heads in enumerate(groups):
            cache = new_cache(b, self._shards[name][group], layer.head_width).of_text(0)
            append(b, cache, self._prepared(name, group, heads, None), self.rows.parameter("row"))
            sizes = {"t": self._source_length, "h": layer.group, "d": layer.head_width}
            queries = self.rows.of_stage(b.state("global", 0, "float32", **sizes))
            b.send(queries, heads.cut("h", 0, layer.group))
            kept.append((cache, queries))
        return kept

    def over_source(self, name: str, kept: list[tuple[Cache, Tile]]) -> Iterator[Piece]:
        """Attend within a source, in the stage after the one that kept its keys."""
        b, attention, last = self.b, self._attentions[name], self.rows.parameter("last_source")
        layer = attention.layer
        on_matrix = attends_on_matrix(self.job, attention, self.layout.tokens)

        def masked(group: int, scores: Tile, first: int) -> list[Tile]:
            terms = self._of_source(last, scores, first)
            if self.config.positioning == "relative":
                distance = added(self.rows.parameter("row"), self._source_length - 1 - first)
                terms.append(self._bias(layer, group, scores, distance))
            return terms

        for group, (cache, stored) in enumerate(kept):
            queries, size = b.fetch(stored, cache.shards[0].core), self._source_size(last)
            result = attend(self.constants, cache, queries, size, partial(masked, group), on_matrix)
            mixed = b.buffer("shared", queries.core, "float32", t=self.rows.all, n=layer.head_width)
            b.vec("div", *result, to=mixed.split("n", h=1, d=layer.head_width))
            yield Piece(group * layer.head_width, mixed)

    def memorise(self, name: str, groups: list[Tile]) -> None:
        """Write the source's keys and values into the cache of the text that it belongs to."""
        b, rows, layer = self.b, self.rows, self._attentions[name].layer
        caches = self._memories[layer] = []
        for group, heads in enumerate(groups):
            self._smooth(name, group, heads.cut("h", 0, 1), layer.group)
            caches.append(
                new_cache(b, self._shards[name][group], layer.head_width, len(rows.texts))
            )
            own = caches[-1].of_text(rows.parameter("text"))
            append(b, own, quantized(b, heads), rows.parameter("row"))

    def recalled(self, name: str, groups: list[Tile]) -> Iterator[Piece]:
        layer = self._attentions[name].layer

        def of_text(cache: Cache, text: int, queries: Tile) -> tuple[Tile, Tile]:
            last = self.rows.parameter("last_heard", text)
            masked: Masks = partial(self._of_source, last)
            size = self._source_size(last)
            return attend(self.constants, cache.of_text(text), queries, size, masked, False)

        for group, (queries, cache) in enumerate(zip(groups, self._memories[layer])):
            self._smooth(name, group, queries, 0)
            mixed = self._for_each_text(queries, partial(of_text, cache))
            yield Piece(group * layer.group * layer.head_width, mixed)
