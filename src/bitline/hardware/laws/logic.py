"""Multipliers, the vector unit's lanes, a core's control, and leakage."""

from math import log2

from bitline.hardware.chip.schema import RESISTIVE_CELLS
from bitline.hardware.laws import core_logic
from bitline.hardware.laws import technology as tech
from bitline.hardware.laws.design import ASSUMED, ZIGZAG, Design, Estimate, Law

_HOROWITZ = "Horowitz, ISSCC 2014"
_SCALED = "at 45 nm and 0.9 V, x (V/0.9)^2 x (node/45)^1.2"
_INT32_ADD_PJ, _INT8_MULTIPLY_PJ = 0.1, 0.2
_CONTROL_GATES = 80_000  # assumed: queues, address generators, the DMA engine and a router
_LOGIC_MW_PER_MM2, _LEAKAGE_NM = 13.0, 40  # Aladdin's
_SRAM_MW_PER_MIB = {False: 0.1, True: 200.0}  # CACTI 7's at 32 nm, by whether the SRAM is fast


def _arithmetic_pj(design: Design, pj_at_45_nm: float) -> float:
    scale = (design.node_nm / 45) ** tech.GATE_EXPONENT * (design.volts / 0.9) ** 2
    return float(pj_at_45_nm * scale)


def _registers_pj(design: Design, bits: float) -> float:
    """Half of the bits change in a cycle."""
    return tech.logic_pj(design, bits * tech.FLIP_FLOP.ff / 2)


def _sum_bits(design: Design) -> float:
    """Return the width of the partial sums in a systolic array."""
    return 8 + design.matrix.weight_bits + log2(design.matrix.rows)


def mac_energy(design: Design) -> Estimate:
    multiply_pj = _INT8_MULTIPLY_PJ * design.matrix.weight_bits / 8
    add_pj = _INT32_ADD_PJ * _sum_bits(design) / 32
    return Estimate(
        _arithmetic_pj(design, multiply_pj + add_pj) + _registers_pj(design, 8 + _sum_bits(design)),
        f"0.2 pJ to multiply bytes and 0.1 to add 32 bits {_SCALED}; and two registers",
        _HOROWITZ,
    )


def _multiplier_um2(bits: int, by_bits: int) -> float:
    return bits * by_bits * (tech.NAND.um2 + tech.FULL_ADDER.um2)


def mac_area(design: Design) -> Estimate:
    matrix, sum_bits = design.matrix, _sum_bits(design)
    register_bits = 8 + matrix.weight_slots * matrix.weight_bits + sum_bits
    um2 = (
        _multiplier_um2(8, matrix.weight_bits)
        + sum_bits * tech.FULL_ADDER.um2
        + register_bits * tech.FLIP_FLOP.um2
    )
    law = "a multiplier, an adder, and registers for the input, the weights and the sum"
    return Estimate(tech.at_node_um2(design, um2), law, f"gates of {ZIGZAG}")


def lane_energy(design: Design) -> Estimate:
    return Estimate(
        _arithmetic_pj(design, _INT32_ADD_PJ) + _registers_pj(design, 3 * 32),
        f"0.1 pJ to add 32 bits {_SCALED}; and three registers",
        _HOROWITZ,
    )


def _further_energy(pj_at_45_nm: float) -> Law:
    def law(design: Design) -> Estimate:
        if "vector.pj_per_op" in design.given:
            return Estimate(0.0, "a given vector.pj_per_op holds for every function", ASSUMED)
        return Estimate(
            _arithmetic_pj(design, pj_at_45_nm), f"{pj_at_45_nm} pJ {_SCALED}", _HOROWITZ
        )

    return law


multiply_energy = _further_energy(3.1)
float_add_energy = _further_energy(0.9)
float_multiply_energy = _further_energy(3.7)


def lane_area(design: Design) -> Estimate:
    """A shifter of 64 bits has six rows of multiplexers, of two gates each."""
    shifter_um2 = 64 * 6 * 2 * tech.NAND.um2
    adder_um2 = 64 * tech.FULL_ADDER.um2
    um2 = _multiplier_um2(32, 32) + adder_um2 + shifter_um2 + 3 * 32 * tech.FLIP_FLOP.um2
    law = "a 32-bit multiplier, an adder, a shifter and three registers"
    if design.chip.control.is_finite:
        um2 = core_logic.lanes_um2(design.chip) / design.chip.vector.lanes
        law = "the mean of the narrow and the wide lanes, with their operands, rounding and clip"
    if design.chip.vector.floats:
        um2 += _multiplier_um2(24, 24) + adder_um2 + 2 * shifter_um2
        law += "; and those of floats"
    return Estimate(tech.at_node_um2(design, um2), law, f"gates of {ZIGZAG}")


def core_area(design: Design) -> Estimate:
    if design.chip.control.is_finite:
        blocks = core_logic.control_blocks_um2(design.chip)
        um2 = tech.at_node_um2(design, sum(blocks.values()))
        return Estimate(um2, f"a count of its {', '.join(blocks)}", f"gates of {ZIGZAG}")
    um2 = tech.at_node_um2(design, _CONTROL_GATES * tech.NAND.um2)
    return Estimate(um2, f"{_CONTROL_GATES:,} gates", ASSUMED)


def leakage(design: Design) -> Estimate:
    """Converters and drivers are off between reads, and resistive cells need no power.

    A gate that is older than the source's is larger, and leaks no more for that.
    """
    chip, figures, matrix = design.chip, design.figures, design.matrix
    logic_um2 = figures["area.core_um2"] + chip.vector.lanes * figures["area.lane_um2"]
    sram_bytes = float(chip.memory.shared.size + chip.memory.register_.size)
    sram_bytes += chip.control.code_size
    if chip.memory.global_.kind == "sram":
        sram_bytes += chip.memory.global_.size / chip.cores
    if not matrix.holds_weights:
        logic_um2 += matrix.rows * matrix.cols * figures["area.mac_um2"]
    elif matrix.cell not in RESISTIVE_CELLS:
        cells = matrix.arrays * matrix.rows * matrix.cols
        cell_bytes = cells * matrix.cell_bits / 8
        sram_bytes += cell_bytes
        if not matrix.is_analog:  # all that is not SRAM is multipliers and adders
            sram_um2 = cell_bytes * figures["area.sram_um2_per_byte"]
            logic_um2 += max(cells * figures["area.digital_cell_um2"] - sram_um2, 0)
    logic_mm2 = logic_um2 / 1e6 * min(_LEAKAGE_NM / design.node_nm, 1) ** 2
    sram_mw_per_mib = _SRAM_MW_PER_MIB[chip.technology.fast_sram]
    milliwatts = logic_mm2 * _LOGIC_MW_PER_MM2 + sram_bytes / 2**20 * sram_mw_per_mib
    return Estimate(
        milliwatts * design.volts / 0.9,
        f"(13 mW for each mm2 of logic + {sram_mw_per_mib:g} mW for each MiB of SRAM) x V/0.9",
        "Aladdin; CACTI 7",
    )
