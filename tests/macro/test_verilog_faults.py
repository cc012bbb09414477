"""`macro verify` fails Verilog with a fault, and passes Verilog that only looks different."""

import random

import pytest
from verilog_mutants import mutants

from bitline.macro.checks.behaviour import verilog_against_chip
from bitline.macro.checks.patterns import patterns
from bitline.macro.checks.protocol import verilog_against_datasheet
from bitline.macro.tools import ToolFailed

SLOW = {"read_cycles": 3, "write_cycles": 3}  # so that every counter counts
SMALL_ADC = {"adc.bits": 4, "adc.count": 4, "adc.cycles": 2}
SAMPLE = 50
# The sampled mutants that no use of the ports can tell from the original.
EQUIVALENT = {
    "sram-cim": {
        "wire [{7>6}:0] mask1 = {4{{1{1'b0}}",  # whose top bit is 0
        "default: planes = {0>1};",  # while nothing is added
        "output reg [PLANES*ROWS-{1>0}:0] products",  # a spare bit
        "ells #(parameter ROWS = {1>0}, ROW_BITS = 1, PLANES =",  # which every instance sets
    },
    "rram-mesh": {
        "dac = ((dac < {0>1} ? -dac : dac) >> (step",  # since -0 is 0
        "reg [CELL_BITS-{1>0}:0] levels [0:ROWS*COLS-",  # a spare bit
        # 63 bits are plenty for these.
        "wire [63:{0>1}] turns = ((ALL_COLUMNS",
        "wire [{63>62}:0] turns = ((ALL_COLUMN",
        "reg signed [{63>62}:0] rest, low;",
        "current, input signed [{63>62}:0] size);",
    },
}


def changed(folder, *edits):
    source = (folder / "macro.v").read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    return source


@pytest.mark.parametrize(
    ("chip", "keys", "old", "new", "message"),
    [
        ("sram-cim", {}, "if (write) stored", "stored", "its sum is"),
        ("sram-cim", {}, "written = write &&", "written =", "ready is 1"),
        ("sram-cim", SLOW, ".write(written)", ".write(write)", "after a write was dropped"),
        ("sram-cim", {}, "compute && !write", "compute", "asked for at once"),
        ("sram-cim", {}, "written = write", "written = write && !compute", "asked for at once"),
        ("sram-cim", {}, "reading = compute && ", "reading = ", "idle cycles"),
        ("sram-cim", {}, "if (add) begin", "begin", "y changes"),
        ("sram-cim", {}, "(reset || !reading", "(!reading", "reset during a product"),
        ("sram-cim", {}, "input [3:0] write_row", "input [4:0] write_row", "has 5 bits"),
        ("rram-mesh", {}, "if (written)", "if (1)", "its sum is"),
        ("rram-mesh", {}, "compute && !write", "compute", "asked for during a product"),
        ("pcm-64", {}, "compute && !write", "compute", "asked for during a product"),
        ("pcm-64", {}, "converted = compute && ", "converted = ", "after a product was dropped"),
        ("rram-mesh", {}, "clk) begin\n    cycle", "clk, posedge reset) begin cycle", "between"),
    ],
)
def test_faults_of_control(built, chip, keys, old, new, message):
    folder, macro = built(chip, 16, 16, keys)
    (fault,) = verilog_against_datasheet(macro, changed(folder, (old, new)), 0).faults
    assert message in fault


@pytest.mark.parametrize("rows", [5, 16, 64])
def test_a_digital_accumulator_passes_with_just_enough_bits_and_fails_with_one_less(built, rows):
    folder, macro = built("sram-cim", rows, 8)
    needed = (128 * 255 * rows - 1).bit_length() + 1  # for -128 times 255 on every row
    for bits in needed, needed - 1:
        narrow = f"output [31:0] out\n);\n  reg signed [{bits - 1}:0] total;\n  assign out = total;"
        source = changed(folder, ("output reg [31:0] total\n);", narrow), (".total(", ".out("))
        assert verilog_against_datasheet(macro, source, 0).ok == (bits == needed)


@pytest.mark.parametrize("chip", ["rram-mesh", "pcm-64", "flash-tiny"])
def test_an_analog_accumulator_that_cannot_hold_the_largest_sum_fails(built, chip):
    folder, macro = built(chip, 16, 16)
    matrix = macro.matrix
    largest = 16 * (2**matrix.dac.bits - 1) * (2 ** (matrix.slices * matrix.cell_bits) - 1)
    source = changed(folder, ("[63:0] totals", f"[{largest.bit_length() - 1}:0] totals"))
    (fault,) = verilog_against_datasheet(macro, source, 0).faults
    assert "with the largest weights and inputs" in fault


def test_the_command_fails_an_ignored_write_enable(built, command, edit):
    folder, _ = built("sram-cim", 16, 16)
    edit(folder / "macro.v", "if (write) stored", "stored")
    assert "Verilog against the datasheet: " in command("verify", folder, status=1)


@pytest.mark.parametrize("seed", range(8))
def test_the_verilog_of_any_chip_passes(built, seed):
    draw = random.Random(seed).randint
    keys = {"cell_bits": draw(1, 8), "input_bits": draw(1, 8)}
    keys |= {"read_cycles": draw(1, 4), "write_cycles": draw(0, 4)}
    if seed % 2:
        keys |= {"differential": seed % 4 == 1, "dac.bits": draw(1, 8), "adc.bits": draw(1, 8)}
        keys |= {"adc.count": draw(1, 4), "adc.cycles": draw(0, 3)}
    folder, macro = built("rram-mesh" if seed % 2 else "sram-cim", draw(1, 9), draw(16, 24), keys)
    assert verilog_against_datasheet(macro, changed(folder), seed).faults == ()


@pytest.mark.long
@pytest.mark.parametrize(("chip", "keys"), [("sram-cim", SLOW), ("rram-mesh", SLOW | SMALL_ADC)])
def test_every_seeded_mutant_fails_unless_it_is_equivalent(built, chip, keys):
    folder, macro = built(chip, 8, 16, keys)
    products = patterns(macro.chip, 0)

    def passes(source):
        try:
            if not verilog_against_datasheet(macro, source, 0).ok:
                return False
            return verilog_against_chip(macro, source, products, "", "").ok
        except ToolFailed:
            return False

    assert passes(changed(folder))
    sample = random.Random(0).sample(list(mutants(changed(folder))), SAMPLE)
    assert {mutant.change for mutant in sample if passes(mutant.source)} == EQUIVALENT[chip]
