"""A systolic array: a grid of multipliers, through which tiles of weights stream."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bitline._base.types import Array
from bitline.hardware.cost.activity import STATED, Activity
from bitline.hardware.cost.matrix import MatrixUnit
from bitline.hardware.cost.sizes import Sizes, ceil_div

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Area


class Systolic(MatrixUnit):
    holds_weights = False

    @property
    def result_delay_cycles(self) -> int:
        """With two slots for weights, the skew delays the result and does not hold the array."""
        return self._skew_cycles if self.matrix.weight_slots > 1 else 0

    @property
    def _skew_cycles(self) -> int:
        """The cycles to load a tile, and for the last vector to cross the array."""
        return self.matrix.rows + (self.matrix.rows + self.matrix.cols - 2)

    def peak_macs(self) -> float:
        return self.matrix.rows * self.matrix.cols

    def _tiles(self, groups: Sizes, depth: Sizes, columns: Sizes) -> Array:
        """Return the tiles of weights in a product. Small groups share one, along its diagonal."""
        rows, cols = self.matrix.rows, self.matrix.cols
        together = np.maximum(1, np.minimum(rows // depth, cols // columns))
        each_group = ceil_div(depth, rows) * ceil_div(columns, cols)
        return np.asarray(ceil_div(groups, together) * each_group)

    def streamed_cycles(self, groups: Sizes, vectors: Sizes, depth: Sizes, columns: Sizes) -> Array:
        if self.matrix.weight_slots > 1:  # the next tile loads meanwhile, a row in each cycle
            tile_cycles = np.maximum(vectors, self.matrix.rows)
        else:
            tile_cycles = np.asarray(vectors) + self._skew_cycles
        return np.asarray(self._tiles(groups, depth, columns) * tile_cycles)

    def streamed_energy(self, vectors: Sizes, weights: Sizes, activity: Activity = STATED) -> Array:
        return np.asarray(vectors * weights * self.cell_energy(activity))

    def area_um2(self, area: Area) -> dict[str, float]:
        return {"multipliers": self.matrix.rows * self.matrix.cols * area.mac_um2}
