"""What work costs on a chip that is timed as the Verilog core, for the compiler's choices.

These follow the walks of `hardware/words`, but need only sizes, so that a search can ask for
thousands of tiles at once. The timing pass does not use them: it goes through the words.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.sizes import Sizes, ceil_div
from bitline.hardware.words.pipeline import VECTOR_LATENCY_CYCLES
from bitline.hardware.words.scope import is_timed_as_core
from bitline.hardware.words.shape import CoreShape, core_shape

# A sequencer reads a word in a cycle, and an instruction in loops has about so many. That is
# hidden while its engine is busy, but not after a wait.
PRODUCT_WORDS, RESCALE_WORDS, OTHER_WORDS = 55, 45, 20
_SUM_BYTES = 4
_HANDOVER_CYCLES = 3  # between one vector's inputs and the next one's, on arrays of cells


class ProductTile(NamedTuple):
    """The sizes of a product, and which of its elements are adjacent in memory."""

    groups: Sizes
    vectors: Sizes
    depth: Sizes
    columns: Sizes
    run: Sizes  # so many inputs of a vector lie side by side
    has_weight_runs: bool  # and so do their weights
    has_adjacent_groups: bool  # one input of each group lies side by side, as in a depthwise layer
    has_adjacent_diagonals: bool  # and so does one weight of each


@dataclass(frozen=True)
class CoreCosts:
    chip: Chip
    shape: CoreShape

    @property
    def sum_width(self) -> int:
        """The most sums that the matrix unit writes in a cycle."""
        return min(self.chip.matrix.weights_per_row, self.shape.register_bytes // _SUM_BYTES)

    @property
    def lanes(self) -> int:
        """The most bytes that the vector unit takes from `shared` in a beat."""
        return min(self.shape.lanes, self.shape.shared_bytes)

    @property
    def _rows(self) -> int:
        return min(self.chip.matrix.rows, self.shape.shared_bytes)

    @property
    def handover_cycles(self) -> int:
        """The cycles that one tile of sums spends on neither unit, in decoding and in pipelines."""
        matrix = self.chip.matrix
        skew = 0 if matrix.holds_weights else matrix.rows + matrix.cols
        return PRODUCT_WORDS + skew + RESCALE_WORDS

    def tile_vectors(self, columns: int) -> int:
        """Return the most vectors in a tile of so many columns, if `register` is to hold two."""
        return max(self.chip.memory.register_.size // (2 * _SUM_BYTES * columns), 1)

    def systolic_beats(self, tile: ProductTile) -> Array:
        """Return the beats of a product, in the best of the orders that the core has.

        Each tile of weights takes a beat for each column, and then one for each vector. A
        diagonal whose weights lie side by side takes one beat in all.
        """
        groups, vectors, depth, columns = tile[:4]
        streaming = ceil_div(columns, self.sum_width) * vectors
        runs = groups * (depth // tile.run) * ceil_div(tile.run, self._rows)
        beats = (runs if tile.has_weight_runs else groups * depth) * columns + runs * streaming
        if not tile.has_adjacent_groups:
            return np.asarray(beats)
        diagonals = ceil_div(groups, min(self._rows, self.sum_width))
        loads = diagonals if tile.has_adjacent_diagonals else groups
        diagonal = depth * (loads + diagonals * vectors)
        return np.asarray(np.where(np.equal(columns, 1), np.minimum(beats, diagonal), beats))

    def gather_beats(self, tile: ProductTile) -> Array:
        """Return the accesses of `shared` that bring one vector to arrays of cells."""
        runs = tile.groups * (tile.depth // tile.run)
        return np.asarray(runs * ceil_div(tile.run, self.shape.shared_bytes))

    def array_cycles(self, tile: ProductTile, pass_cycles: Sizes) -> Array:
        """Return the cycles of a product on arrays, whose three steps overlap for its vectors."""
        scatter = ceil_div(_SUM_BYTES * tile.groups * tile.columns, self.shape.register_bytes)
        slowest = np.maximum(np.maximum(self.gather_beats(tile), scatter), pass_cycles)
        return np.asarray(tile.vectors * (slowest + _HANDOVER_CYCLES))

    def vector_beats(self, rows: Sizes, run: Sizes) -> Array:
        """Return the beats of one operation on rows of so many adjacent elements."""
        return np.asarray(rows * ceil_div(run, self.lanes))

    def channel_beats(self, channels: Sizes, item_bytes: int) -> Array:
        """Return the accesses that bring a number for each channel, which the lanes then keep."""
        whole, rest = np.divmod(channels, self.lanes)
        each, last = (ceil_div(n * item_bytes, self.shape.shared_bytes) for n in (self.lanes, rest))
        return np.asarray(whole * each + last)

    def vector_cycles(self, beats: Sizes) -> Array:
        """Return the cycles from one operation of so many beats to the next."""
        return np.asarray(np.maximum(beats + VECTOR_LATENCY_CYCLES + 1, OTHER_WORDS))

    def transfer_beats(self, rows: Sizes, run_bytes: Sizes) -> Array:
        return np.asarray(rows * ceil_div(run_bytes, self.shape.beat_bytes))

    def load_cycles(self, beats: Sizes) -> Array:
        """Return the least cycles of a load from `global`, which has only so many beats ahead."""
        round_trip = self.chip.memory.global_.latency_cycles + 2
        return np.asarray(np.maximum(beats * round_trip / self.shape.beats_ahead, OTHER_WORDS))

    def streamed_layer_cycles(self, layer: ProductTile) -> float:
        """Estimate a whole product and its rescaling, in tiles of which `register` holds two."""
        outputs = int(layer.groups * layer.columns)
        width = min(outputs, self.sum_width)
        strips = int(ceil_div(layer.vectors, self.tile_vectors(width)))
        strip = layer._replace(vectors=ceil_div(layer.vectors, strips))
        busy = self.systolic_beats(strip) + self.vector_beats(strip.vectors, outputs)
        handovers = ceil_div(outputs, width) * self.handover_cycles
        return float(strips * max(busy, (busy + handovers) / 2))


@lru_cache(maxsize=16)
def _core_costs(chip: Chip) -> CoreCosts | None:
    return CoreCosts(chip, core_shape(chip)) if is_timed_as_core(chip) else None


def core_costs(chip: Chip) -> CoreCosts | None:
    """Return the costs of a chip that is timed as the core, and None for any other."""
    # Searches ask this very often, and most chips are told apart faster than they are hashed.
    return None if chip.vector.floats else _core_costs(chip)
