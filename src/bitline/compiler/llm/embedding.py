"""How a launch's tokens and their positions get into a core."""

import numpy as np

from bitline._base.types import Array
from bitline.compiler.codegen.builder import Tile, moved
from bitline.compiler.llm.config import Rope
from bitline.compiler.llm.layout import Job
from bitline.compiler.llm.numbers import Constants, Numbers
from bitline.compiler.llm.rope import rotations
from bitline.compiler.llm.rows import Rows
from bitline.hardware.isa import instructions as isa


class Embedding:
    def __init__(self, job: Job, constants: Constants, rows: Rows) -> None:
        self.job, self.b, self.constants, self.rows = job, constants.b, constants, rows
        size, width = job.config.vocabulary, job.config.width
        self._steps = constants.in_global("int8", "vn", (size, width), lambda x: x.embeddings)
        self._scales = constants.in_global("float32", "vn", (size, 1), lambda x: x.embedding_scales)

    def of_tokens(self, tokens: Tile, positions: Tile | None) -> Tile:
        b = self.b

        def looked_up(table: Tile) -> Tile:
            sizes = {"t": self.rows.all, "n": table.sizes["n"]}
            tile = b.buffer("shared", tokens.core, table.view.dtype, **sizes)
            operands = {"dst": tile.use(), "src": table.use(), "indices": tokens.use()}
            b.emit((tokens.core, 0, "load"), isa.Gather, None, **operands)
            return tile

        steps, scales = looked_up(self._steps), looked_up(self._scales).at("n", 0)
        if positions:
            return b.vec("mad", steps, scales, positions, dtype="float32")
        return b.vec("mul", steps, scales, dtype="float32")

    def _at_positions(self, table: Tile, core: int, has_long_half: bool = False) -> Tile:
        """Fetch each token's row of a table. An idle text's is overwritten by the next text's."""
        b, rows = self.b, self.rows
        tile = b.buffer("shared", core, "float32", **table.sizes | {"t": rows.all})
        for text in rows.texts:
            first, dst = rows.parameter("position", text), rows.of_text(tile, text)
            if has_long_half:
                first = moved(first, rows.parameter("long", text), self.job.context)
            src = table.cut("t", first, dst.sizes["t"]).changed(fill=0.0)
            b.emit((core, 0, "load"), isa.Copy, dst=dst.use(), src=src.use())
        return tile

    def learned_positions(self, core: int, is_encoder: bool) -> Tile | None:
        config, context = self.job.config, self.job.context
        if config.positioning != "learned":
            return None
        shape = config.source_length(context) if is_encoder else context, config.width
        table = self.constants.in_global("float32", "tn", shape, lambda x: x.positions[is_encoder])
        if is_encoder:
            return self.b.fetch(self.rows.of_stage(table), core)
        return self._at_positions(table, core)

    def angles(self, rope: Rope, core: int) -> Tile:
        """Return the rotations of the tokens. Those for a long text follow the others' table."""
        context, has_long = self.job.context, bool(self.rows.serving.long_from)

        def values(_: Numbers) -> Array:
            return np.vstack([rotations(rope, context, bool(n)) for n in range(1 + has_long)])

        shape = context * (1 + has_long), 2, 2 * len(rope.frequencies)
        table = self.constants.in_global("float32", "tcd", shape, values)
        return self._at_positions(table, core, has_long)
