"""How busy the data keep a matrix unit, on which its energy depends."""

from dataclasses import dataclass

from bitline._base.types import Array

# A chip's energies are stated for inputs and cells that are both halfway up their ranges.
STATED_DRIVE = 0.5
STATED_LEVEL = 0.5


@dataclass(frozen=True)
class Activity:
    """Two means, each from 0 to 1. Energy is linear in both.

    In a digital unit, a drive is the share of an input's bits that switch.
    """

    inputs: Array | float  # the drive of a row in a step
    products: Array | float  # over the cells in use, that drive times the cell's level


STATED = Activity(STATED_DRIVE, STATED_DRIVE * STATED_LEVEL)
