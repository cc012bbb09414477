"""All that the laws take from measured chips. `benchmarks/silicon.py` prints these numbers."""

from dataclasses import dataclass
from math import exp, log, sqrt


@dataclass(frozen=True)
class Fitted:
    """One constant for the energy of each family of cells. Nothing else is fitted."""

    digital_switching: float = 0.46  # the share of a digital array's gates that switch in a step
    charge_ff: float = 1.5  # for each bit of a cell, with its share of the lines
    current_ff: float = 5.2  # likewise
    resistive_fj: float = 18.5  # that word lines and sensing take for one cell and one pulse


# With each chip left out of its own fit, four chips in five are within these factors.
ENERGY_FACTOR = 3.4
DENSITY_FACTOR = 21.0  # for TOPS/mm2
COMPARISON_FACTOR = 1.8  # for the ratio of the energies at two operating points of one chip
# TOPS/mm2 holds the errors of an area and of a time, taken to be independent and equally large.
ARRAY_AREA_FACTOR = float(round(DENSITY_FACTOR ** sqrt(1 / 2)))
ARRAY_TIME_FACTOR = exp(sqrt(log(DENSITY_FACTOR) ** 2 - log(ARRAY_AREA_FACTOR) ** 2))
AREA_FACTOR = 2.0  # assumed: counts of gates leave out wiring and the room between them


@dataclass(frozen=True)
class Span:
    """The least and the most that the measured chips of a family have."""

    node_nm: tuple[float, float]
    volts: tuple[float, float]
    rows_at_once: tuple[float, float]


_RESISTIVE = Span((14, 180), (0.75, 4.2), (32, 784))
SPANS = {
    "sram-digital": Span((4, 65), (0.6, 1.0), (8, 256)),
    "sram-charge": Span((7, 65), (0.6, 1.2), (64, 4608)),
    "sram-current": Span((22, 65), (0.45, 1.0), (64, 512)),
    "rram": _RESISTIVE,
    "pcm": _RESISTIVE,
    "mram": _RESISTIVE,
    "flash": _RESISTIVE,
}
ADC_BITS = (1, 12)
