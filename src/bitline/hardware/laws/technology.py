"""Gates, and how they change with the node and the supply."""

from dataclasses import dataclass

import numpy as np

from bitline.hardware.laws.design import ASSUMED, Design, Estimate

REFERENCE_NM = 28
GATE_EXPONENT = 1.2  # of the node; Stillmaker and Baas 2017
MACRO_EXPONENT = 0.55  # measured macros gain less from a node than gates do
_NOMINAL_VOLTS = {7: 0.75, 22: 0.8, 28: 0.9, 45: 1.0, 65: 1.1, 90: 1.2, 130: 1.5, 180: 1.8}


@dataclass(frozen=True)
class Gate:
    """The capacitance that a gate switches, and its area, at 28 nm."""

    ff: float
    um2: float


# These three are ZigZag-IMC's.
NAND = Gate(0.7, 0.614)
FULL_ADDER = Gate(4.2, 4.8)
FLIP_FLOP = Gate(2.1, 3.7)


def nominal_volts(node_nm: float) -> float:
    nodes, volts = np.log([*_NOMINAL_VOLTS.items()]).T
    return round(float(np.exp(np.interp(np.log(node_nm), nodes, volts))), 3)


def supply(design: Design) -> Estimate:
    return Estimate(nominal_volts(design.node_nm), "the usual supply at the node", ASSUMED)


def logic_pj(design: Design, ff: float) -> float:
    """Return the energy to switch logic that has so many femtofarads at 28 nm."""
    return float(ff * (design.node_nm / REFERENCE_NM) ** GATE_EXPONENT * design.volts**2 / 1e3)


def macro_pj(design: Design, ff: float) -> float:
    """Return the energy to switch a part of an array that has so many femtofarads at 28 nm."""
    return float(ff * (design.node_nm / REFERENCE_NM) ** MACRO_EXPONENT * design.volts**2 / 1e3)


def at_node_um2(design: Design, um2: float) -> float:
    """Return the area of what takes so many square microns at 28 nm."""
    return um2 * (design.node_nm / REFERENCE_NM) ** 2
