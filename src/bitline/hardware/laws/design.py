"""What a law is given, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bitline.hardware.chip.schema import Chip, Matrix
from bitline.hardware.laws.fitted import Fitted

ASSUMED = "assumed"
ZIGZAG = "ZigZag-IMC (KU Leuven)"
SILICON = "fitted to measured chips"


@dataclass(frozen=True)
class Design:
    """A chip whose figures are being derived. Those that come later mean nothing yet."""

    chip: Chip
    figures: Mapping[str, float]  # so far, by key, and not rounded
    given: frozenset[str]  # the keys that the user states, which leaves out a preset's
    fitted: Fitted

    @property
    def matrix(self) -> Matrix:
        return self.chip.matrix

    @property
    def node_nm(self) -> float:
        return self.chip.technology.node_nm

    @property
    def volts(self) -> float:
        return self.figures["technology.volts"]


@dataclass(frozen=True)
class Estimate:
    value: float
    law: str
    source: str
    outside: tuple[str, ...] = ()  # how the design leaves the range that the law was fitted on
    # What a preset's own figure grows in proportion to, where that is not `value`.
    basis: float | None = None


Law = Callable[[Design], Estimate]


def beyond(name: str, value: float, span: tuple[float, float], unit: str = "") -> tuple[str, ...]:
    """Return a remark if a value is outside a law's range, and else none."""
    low, high = span
    if low <= value <= high:
        return ()
    return (f"{name} is {value:g}{unit}, and the law was fitted from {low:g} to {high:g}{unit}",)
