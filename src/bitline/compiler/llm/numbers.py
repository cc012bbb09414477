"""All that a program holds of its model, and the constants that bring it into the cores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.codegen.builder import ProgramBuilder, Tile
from bitline.compiler.llm import tables, weights
from bitline.compiler.llm.calibration import Quantized
from bitline.compiler.llm.quantize import QuantizedMatrix, to_steps
from bitline.compiler.llm.source import ModelFiles
from bitline.hardware.chip.schema import Scope

_CONSTANTS_SHARE = 1 / 6  # of `shared`; the constants past it are loaded in each launch


@dataclass(frozen=True)
class Numbers:
    matrices: Mapping[str, QuantizedMatrix]
    keys: Mapping[str, Array]  # the smoothing of each attention's queries and keys
    embeddings: Array  # bytes, with a scale for each token
    embedding_scales: Array
    positions: Mapping[bool, Array]  # learned, or by distance, for the encoder and the decoder
    gains: Mapping[str, Array]  # after the norms that are folded into no matrix


def numbers_of(source: ModelFiles, quantized: Quantized, context: int) -> Numbers:
    config, positions, gains = source.config, {}, {}
    steps, scales = to_steps(weights.embeddings(source))
    for is_encoder in [False, True] if config.encoder_layers else [False]:
        length = config.source_length(context) if is_encoder else context
        if config.positioning == "learned":
            positions[is_encoder] = tables.learned_positions(source, is_encoder)[:length]
        elif config.positioning == "relative":
            positions[is_encoder] = tables.distance_biases(source, is_encoder, length)
    for layer in config.layers:
        if config.has_head_norms:
            gains[f"{layer.name}.attention"] = tables.head_gains(source, layer)
        for branch in ("out", "down") if config.has_post_norms else ():
            gains[f"{layer.name}.{branch}"] = tables.branch_gains(source, layer, branch)
    return Numbers(
        quantized.matrices, quantized.keys, steps.astype(np.int8), scales, positions, gains
    )


class Constants:
    """This puts constants where cores can read them. Without `numbers`, they only take room."""

    def __init__(self, b: ProgramBuilder, numbers: Numbers | None) -> None:
        self.b, self.numbers = b, numbers
        self._used_bytes: Counter[int] = Counter()
        self._starts: dict[int, list[int]] = defaultdict(lambda: [0, 0])  # of a core's last blocks
        self._fixed: dict[tuple[int, bytes], Tile] = {}
        self.ahead = min(1, b.chip.contexts - 1)  # a queue in which loads wait for no inputs

    def begin_block(self, core: int) -> None:
        """Note that a core begins a block of work. The next one's loads may go on meanwhile."""
        self._starts[core] = [self._starts[core][-1], len(self.b.instructions)]

    def prefetched(self, source: Tile, core: int, context: int | None = None) -> Tile:
        tile = self.b.fetch(source, core, self.ahead if context is None else context)
        if tile is not source:
            tile.allocation.first_group = self._starts[core][-2]
        return tile

    def in_global(
        self,
        dtype: str,
        names: str,
        shape: Shape,
        values: Callable[[Numbers], Array],
        bits: int = 8,
    ) -> Tile:
        data = values(self.numbers) if self.numbers else None
        return self.b.constant("global", 0, dtype, names, shape, data, bits)

    def floats(
        self,
        core: int,
        names: str,
        shape: Shape,
        values: Callable[[Numbers], Array],
        stays: bool = True,
    ) -> Tile:
        """Return a tile of the model's constants, in a core's own memory."""
        size, data = 4 * prod(shape), values(self.numbers) if self.numbers else None
        room = _CONSTANTS_SHARE * self.b.chip.memory.shared.size - self._used_bytes[core]
        scope: Scope = "shared" if stays and size <= room else "global"
        if scope == "shared":
            self._used_bytes[core] += size
        tile = self.b.constant(scope, core, "float32", names, shape, data)
        return tile if scope == "shared" else self.prefetched(tile, core)

    def fixed(self, core: int, name: str, values: Array | list[float]) -> Tile:
        """Return a few floats that are the same for all models. A core has each list once."""
        data = np.asarray(values, np.float32)
        if (key := (core, data.tobytes())) not in self._fixed:
            self._fixed[key] = self.b.constant("shared", core, "float32", name, data.shape, data)
        return self._fixed[key].named(name)
