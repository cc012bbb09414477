"""The vector unit, which does one operation on all its lanes at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bitline._base.types import Array
from bitline.hardware.cost.sizes import Amount, Sizes, ceil_div

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Vector


@dataclass(frozen=True)
class VectorUnit:
    """Its three methods for cycles are one formula, and must change together."""

    vector: Vector

    def cycles(self, elements: Sizes) -> Array:
        """Return the cycles of one operation on so many elements."""
        return ceil_div(elements, self.vector.lanes) * self.vector.cycles

    def whole_cycles(self, elements: int) -> int:
        """Return `cycles` for one size, without NumPy, for loops over many events."""
        return -(-elements // self.vector.lanes) * self.vector.cycles

    def least_cycles(self, elements: float) -> float:
        """Return the cycles that so many elements take if no lane is ever idle."""
        return elements * self.vector.cycles / self.vector.lanes

    def energy(self, elements: Amount) -> Amount:
        """Return the picojoules of one operation on so many elements."""
        return elements * self.vector.pj_per_op
