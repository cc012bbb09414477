"""The cells of an array: what it takes to read one and to write one, and its area."""

from math import log2, sqrt

from bitline.hardware.chip.schema import RESISTIVE_CELLS, Matrix
from bitline.hardware.cost.activity import STATED_DRIVE, STATED_LEVEL
from bitline.hardware.laws import logic, memories
from bitline.hardware.laws import technology as tech
from bitline.hardware.laws.design import ASSUMED, SILICON, ZIGZAG, Design, Estimate, beyond
from bitline.hardware.laws.fitted import SPANS

_LINE_FF = 0.35  # ZigZag-IMC's, for one cell at 28 nm
# The rest are assumed. A cell with many levels is written by some ten pulses, each then read.
_READ_VOLTS = {"flash": 0.1, "mram": 0.1}
_USUAL_READ_VOLTS = 0.2
_WRITE_PJ = {"rram": 20.0, "pcm": 300.0, "mram": 1.0, "flash": 500.0}
_SQUARED_FEATURES = {"rram": 60, "pcm": 60, "mram": 70, "flash": 40}  # with the access transistor
_READ_NS = 10.0  # for each pulse through resistive cells, and for a step in SRAM at 28 nm
_ANALOG_SRAM_CELLS = 2  # its transistors and capacitor take the room of so many plain cells


def pulses(matrix: Matrix) -> float:
    """Return the pulses that apply one step of an input. A sign only chooses their polarity."""
    sign_bits = 1 / matrix.input_steps if matrix.dac.signed else 0
    return max(min(matrix.input_bits, matrix.dac.bits) - sign_bits, 1)


def outside_measured(design: Design) -> tuple[str, ...]:
    """Say how a design differs from all measured chips with its family of cells."""
    span = SPANS[design.matrix.cell]
    return (
        *beyond("the node", design.node_nm, span.node_nm, " nm"),
        *beyond("the supply", design.volts, span.volts, " V"),
        *beyond("matrix.rows_at_once", design.matrix.rows_at_once, span.rows_at_once),
    )


def read_volts(design: Design) -> Estimate:
    volts = _READ_VOLTS.get(design.matrix.cell, _USUAL_READ_VOLTS)
    return Estimate(volts, "low enough to leave the cell's state alone", ASSUMED)


def line_capacitance(design: Design) -> Estimate:
    ff = _LINE_FF * (design.node_nm / tech.REFERENCE_NM) ** tech.MACRO_EXPONENT
    return Estimate(ff, "0.35 fF x (node/28)^0.55", ZIGZAG)


def read_cycles(design: Design) -> Estimate:
    matrix = design.matrix
    if "matrix.cell" not in design.given or not matrix.holds_weights:
        return Estimate(1, "one cycle, unless the file names its cell", ASSUMED)
    cycle_ns = design.chip.cost.nanoseconds(1)
    if matrix.cell in RESISTIVE_CELLS:
        ns = _READ_NS * pulses(matrix)
        return Estimate(ns / cycle_ns, f"{_READ_NS:g} ns a pulse", ASSUMED)
    ns = _READ_NS * design.node_nm / tech.REFERENCE_NM
    return Estimate(ns / cycle_ns, f"{_READ_NS:g} ns x node/28", ASSUMED)


def pulse_time(design: Design) -> Estimate:
    read_ns = design.chip.cost.nanoseconds(design.figures["matrix.read_cycles"])
    return Estimate(read_ns / pulses(design.matrix), "the pulses fill the time of a read", ASSUMED)


def _resistive_pj(design: Design) -> tuple[float, float]:
    """Return what a step charges into a cell's lines, and what flows through the cell."""
    figures, matrix = design.figures, design.matrix
    lines_fj = figures["matrix.line_ff"] * design.volts**2 * pulses(matrix)
    read_ns = figures["matrix.pulse_ns"] * pulses(matrix)
    microsiemens = STATED_LEVEL * matrix.device.g_max_us
    flow_fj = figures["matrix.read_volts"] ** 2 * microsiemens * read_ns
    return STATED_DRIVE * lines_fj / 1e3, STATED_DRIVE * flow_fj / 1e3


def _digital_gates(matrix: Matrix, gate_figure: str) -> float:
    """Return the capacitance or the area of the logic that serves one cell while it is read.

    A tree that adds N words of w bits has about N (w + 1) full adders, and ends in an accumulator.
    """
    nand, adder, flip_flop = (
        getattr(gate, gate_figure) for gate in (tech.NAND, tech.FULL_ADDER, tech.FLIP_FLOP)
    )
    bits = matrix.cell_bits
    products = matrix.input_bits * (bits * nand + (bits + 1) * adder)
    accumulator = (8 + bits + log2(matrix.rows_summed)) * (adder + flip_flop)
    return float(products + accumulator / matrix.rows_summed)


def multiplier_share(matrix: Matrix) -> float:
    """Return the share of a digital cell's energy that its multipliers take, beside the adders."""
    return matrix.input_bits * matrix.cell_bits * tech.NAND.ff / _digital_gates(matrix, "ff")


def cell_energy(design: Design) -> Estimate:
    matrix, fitted = design.matrix, design.fitted
    if not matrix.holds_weights:
        return logic.mac_energy(design)
    if matrix.cell in RESISTIVE_CELLS:
        law = "drive x pulses x (line_ff x V^2 + read_volts^2 x conductance x pulse_ns)"
        return Estimate(sum(_resistive_pj(design)), law, "Ohm's law, checked with ngspice")
    if matrix.cell == "sram-digital":
        ff = fitted.digital_switching * _digital_gates(matrix, "ff")
        law = f"{fitted.digital_switching:g} x (multipliers + adder tree + accumulator)"
    else:
        bit_ff = fitted.charge_ff if matrix.cell == "sram-charge" else fitted.current_ff
        ff = bit_ff * matrix.cell_bits * sqrt(min(matrix.input_bits, matrix.dac.bits))
        law = f"{bit_ff:g} fF x cell bits x sqrt(input bits)"
    return Estimate(
        tech.macro_pj(design, ff),
        f"{law} x V^2 x (node/28)^0.55",
        SILICON,
        outside_measured(design),
    )


def input_share(design: Design) -> Estimate:
    if design.matrix.cell in RESISTIVE_CELLS:
        return Estimate(1.0, "a row that is not driven draws nothing", "Ohm's law")
    if design.matrix.is_analog:
        law = "a macro takes 3.36 pJ at zero output and 7.80 at full scale"
        return Estimate(0.4, law, "Dong 2020, in CiMLoop")
    return Estimate(0.8, "clocks and registers take the rest", ASSUMED)


def weight_share(design: Design) -> Estimate:
    if "matrix.cell_pj" in design.given:
        return Estimate(0.0, "a given matrix.cell_pj holds for any weights", ASSUMED)
    if design.matrix.cell in RESISTIVE_CELLS:
        lines_pj, flow_pj = _resistive_pj(design)
        share = flow_pj / (lines_pj + flow_pj) if flow_pj else 0.0
        return Estimate(share, "the cell's current, beside its lines", "Ohm's law")
    return Estimate(0.8, "inputs reach the multipliers whatever the weight", ASSUMED)


def write_energy(design: Design) -> Estimate:
    matrix = design.matrix
    if matrix.cell in RESISTIVE_CELLS:
        return Estimate(_WRITE_PJ[matrix.cell], f"pulses that program {matrix.cell}", ASSUMED)
    size_bytes = matrix.rows * matrix.cols * matrix.cell_bits / 8
    return Estimate(
        memories.sram_write_pj(design, size_bytes) * matrix.cell_bits / 8,
        "writing SRAM of an array's size",
        memories.CACTI,
    )


def _sram_cell_um2(design: Design) -> float:
    return memories.sram_um2_per_byte(design) * design.matrix.cell_bits / 8


def analog_cell_area(design: Design) -> Estimate:
    cell = design.matrix.cell
    if cell in RESISTIVE_CELLS:
        features = _SQUARED_FEATURES[cell]
        return Estimate(features * (design.node_nm / 1e3) ** 2, f"{features} x node^2", ASSUMED)
    um2 = _ANALOG_SRAM_CELLS * _sram_cell_um2(design)
    return Estimate(um2, "twice the area of SRAM, for each bit", ASSUMED)


def digital_cell_area(design: Design) -> Estimate:
    """Rows that are not read at once share their multipliers and adders."""
    matrix = design.matrix
    gates_um2 = _digital_gates(matrix, "um2") * matrix.rows_summed / matrix.rows
    return Estimate(
        _sram_cell_um2(design) + tech.at_node_um2(design, gates_um2),
        "SRAM, and the multipliers, adder tree and accumulator of the rows read at once",
        f"gates of {ZIGZAG}",
    )
