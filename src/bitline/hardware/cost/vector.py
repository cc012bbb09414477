"""The vector unit, which does one operation on all its lanes at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bitline._base.types import Array
from bitline.hardware.cost.sizes import Amount, Sizes, ceil_div

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Vector

# The multiplications and additions that a function takes beyond what any operation does. These
# are assumed: a quotient or a root takes two or three rounds of Newton's method, and the others
# a reduction of the range and a polynomial, with a quotient or an exponential where they need one.
ARITHMETIC = {
    "mul": (1, 0),
    "mad": (1, 1),
    "div": (5, 2),
    "rem": (6, 3),
    "sqrt": (7, 2),
    "exp": (8, 7),
    "log": (9, 9),
    "sin": (8, 7),
    "cos": (8, 7),
    "sigmoid": (13, 10),
    "tanh": (14, 11),
    "atan": (14, 11),
    "pow": (18, 16),
    "erf": (20, 15),
}
_ONE_ADDITION = (0, 1)  # which stands for comparing, rounding and converting too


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

    def energy(self, elements: Amount, function: str = "add", floats: bool = False) -> Amount:
        """Return the picojoules of one function on so many elements."""
        vector = self.vector
        products, sums = ARITHMETIC.get(function, _ONE_ADDITION)
        if floats:
            further_pj = products * vector.float_multiply_pj + sums * vector.float_add_pj
        else:
            further_pj = products * vector.multiply_pj
        return elements * (vector.pj_per_op + further_pj)
