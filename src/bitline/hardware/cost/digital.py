"""Digital arrays: SRAM cells that hold weights, with adder trees that sum their products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bitline.hardware.cost.matrix import ArraysOfCells

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Area

_ARRAYS_FOR_EACH_WORK_ARRAY = 16  # so that attention takes little of the room for weights


class Digital(ArraysOfCells):
    @property
    def work_arrays(self) -> int:
        matrix = self.matrix
        holds_activations = self.can_rewrite and matrix.weight_bits == 8
        if not holds_activations or matrix.arrays == 1:
            return 0
        return max(matrix.arrays // _ARRAYS_FOR_EACH_WORK_ARRAY, 1)

    def area_um2(self, area: Area) -> dict[str, float]:
        cells = self.matrix.arrays * self.matrix.rows * self.matrix.cols
        return {"cells and adders": cells * area.digital_cell_um2}
