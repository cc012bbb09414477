"""The ADCs at the foot of an array, and the DACs and drivers of its rows."""

from bitline.hardware.chip.schema import RESISTIVE_CELLS
from bitline.hardware.laws import technology as tech
from bitline.hardware.laws.cells import outside_measured, pulses
from bitline.hardware.laws.design import ASSUMED, SILICON, ZIGZAG, Design, Estimate, beyond
from bitline.hardware.laws.fitted import ADC_BITS

# ZigZag-IMC's figures, at 28 nm.
_DECISION_FF = 100.0  # of a SAR converter, for each bit
_NOISE_FF = 0.001  # times 4 ** bits, since each bit needs a quarter of the thermal noise
_DECISION_NS, _SETTLING_NS_A_ROW = 0.64, 0.00653
_AREA_GROWTH = 2 * 10**-0.0369  # for each bit
_AREA_UM2 = 10**1.206 * _AREA_GROWTH**8  # at 8 bits
_DAC_FF_A_BIT = 50.0
_LINE_FF = 0.35  # for each cell

_COMPARISON_FF = 30.0  # assumed: the comparator's part of a decision, without the SAR's DAC
# From a fit to the 110 SAR converters of up to 10.5 effective bits in Murmann's survey (2025).
_RATE_EXPONENT = 0.24
_GIVEN_CELL = "a given matrix.cell_pj includes the drivers"


def _decisions(design: Design) -> tuple[int, str]:
    """Return the decisions that a conversion makes one after another, and their formula."""
    adc = design.matrix.adc
    return {
        "sar": (adc.bits, "bits"),
        "flash": (1, "1"),
        "ramp": ((1 << adc.bits) - 1, "(2^bits - 1)"),
    }[adc.kind]


def _conversion_ns(design: Design) -> float:
    """A ramp is compared with a level that has settled once. A SAR settles for each decision."""
    decisions, _ = _decisions(design)
    settlings = decisions if design.matrix.adc.kind == "sar" else 1
    at_28_nm = decisions * _DECISION_NS + settlings * _SETTLING_NS_A_ROW * design.matrix.rows_summed
    return at_28_nm * design.node_nm / tech.REFERENCE_NM


def _outside(design: Design) -> tuple[str, ...]:
    return beyond("matrix.adc.bits", design.matrix.adc.bits, ADC_BITS)


def adc_cycles(design: Design) -> Estimate:
    decisions, formula = _decisions(design)
    is_sar = design.matrix.adc.kind == "sar"
    time = "bits x (0.64 + 0.00653 rows)" if is_sar else f"({formula} x 0.64 + 0.00653 rows)"
    return Estimate(
        _conversion_ns(design) / design.chip.cost.nanoseconds(1),
        f"{time} ns x node/28",
        ZIGZAG if is_sar else f"{ASSUMED}, from the SAR of {ZIGZAG}",
        _outside(design),
        basis=decisions,
    )


def adc_energy(design: Design) -> Estimate:
    adc = design.matrix.adc
    if adc.kind == "sar":
        ff, formula, source = adc.bits * _DECISION_FF, "100 bits", ZIGZAG
    else:  # every level is compared, at once or in turn
        ff = _DECISION_FF + ((1 << adc.bits) - 2) * _COMPARISON_FF
        formula, source = "100 + 30 (2^bits - 2)", f"{ASSUMED}, from the SAR of {ZIGZAG}"
    # No converter gains by being slower than its law, and a cycle count of 0 means "hidden".
    taken_ns = design.chip.cost.nanoseconds(design.figures["matrix.adc.cycles"])
    haste = max(_conversion_ns(design) / taken_ns, 1) if taken_ns else 1
    return Estimate(
        tech.macro_pj(design, ff + _NOISE_FF * 4**adc.bits) * haste**_RATE_EXPONENT,
        f"({formula} + 0.001 x 4^bits) fF x V^2 x (node/28)^0.55 x (rate/usual rate)^0.24",
        f"{source}; the rate from Murmann's survey",
        _outside(design),
    )


def adc_area(design: Design) -> Estimate:
    comparators = 2.0 if design.matrix.adc.kind == "flash" else 1.0  # assumed
    return Estimate(
        tech.at_node_um2(design, _AREA_UM2 * comparators),
        f"{_AREA_UM2 * comparators:,.0f} um2 x (node/28)^2",
        ZIGZAG,
        _outside(design),
    )


def adc_area_growth(design: Design) -> Estimate:
    if "area.adc_um2" in design.given:
        return Estimate(2.0, "each bit doubles a given area.adc_um2", ASSUMED)
    return Estimate(_AREA_GROWTH, "2 x 10^-0.0369", ZIGZAG)


def driver_energy(design: Design) -> Estimate:
    """A driver charges its whole row, however few of the columns are in use."""
    matrix = design.matrix
    if "matrix.cell_pj" in design.given:
        return Estimate(0.0, _GIVEN_CELL, ASSUMED)
    latches_ff = matrix.input_bits * tech.FLIP_FLOP.ff
    if matrix.cell in RESISTIVE_CELLS:
        # These run from rails of their own, so the measured chips show no gain from the node.
        columns = matrix.cols // 2 if matrix.paired else matrix.cols
        lines_pj = design.fitted.resistive_fj * columns * pulses(matrix) / 1e3
        return Estimate(
            lines_pj + tech.macro_pj(design, latches_ff),
            f"{design.fitted.resistive_fj:g} fJ x columns x pulses, and a latch for each input bit",
            SILICON,
            outside_measured(design),
        )
    has_dac = matrix.is_analog and matrix.input_bits > 1
    dac_ff = _DAC_FF_A_BIT * matrix.input_bits if has_dac else 0.0
    lines = 1 if matrix.is_analog else matrix.input_bits
    lines_ff = lines * matrix.cols * _LINE_FF / 2  # a line is high in half of the steps
    return Estimate(
        tech.macro_pj(design, latches_ff + dac_ff + lines_ff),
        "(latches + 50 fF for each bit of a DAC + half of 0.35 fF a cell) x V^2 x (node/28)^0.55",
        ZIGZAG,
    )


def driver_share(design: Design) -> Estimate:
    return Estimate(
        0.4, "a macro takes 3.36 pJ at zero output and 7.80 at full scale", "Dong 2020, in CiMLoop"
    )


def driver_area(design: Design) -> Estimate:
    um2 = tech.FLIP_FLOP.um2 + 4 * tech.NAND.um2
    return Estimate(
        tech.at_node_um2(design, um2), "a latch, and a buffer of four gates", f"gates of {ZIGZAG}"
    )


def driver_area_growth(design: Design) -> Estimate:
    if "area.dac_um2" in design.given:
        return Estimate(2.0, "each bit doubles a given area.dac_um2", ASSUMED)
    return Estimate(8 ** (1 / 7), "eight bits take eight times the area of one", ASSUMED)
