"""The Liberty file, as Yosys, OpenSTA and `macro verify` read it."""

import json
import re
import shutil

import numpy as np
import pytest

from bitline.errors import BitlineError
from bitline.macro import ngspice, tools
from bitline.macro.checks.abstract import abstract
from bitline.macro.checks.drawn import read_layout
from bitline.macro.checks.schematic import read_netlist
from bitline.macro.folder import open_macro

LOAD_PF, PERIOD_NS = 0.05, 10


@pytest.fixture
def sta(unavailable):
    """Gives OpenSTA's reports on a design that joins a macro's pins to the ports a and y."""
    if not shutil.which("sta"):
        unavailable("needs OpenSTA")

    def run(folder, macro, row_pin, column_pin):
        instance = f"{macro.name} m(.{row_pin}(a), .{column_pin}(y));"
        (folder / "top.v").write_text(f"module top(a, y); input a; output y; {instance} endmodule")
        (folder / "top.tcl").write_text(f"""
            read_liberty macro.lib; read_verilog top.v; link_design top
            create_clock -name clk -period {PERIOD_NS}
            set_input_delay 0 -clock clk a; set_output_delay 0 -clock clk y
            set_load {LOAD_PF} y
            report_checks -digits 6 -fields cap
            set_power_activity -global -activity 1; report_power -digits 6
        """)
        printed = tools.run(folder, "sta", "-no_init", "-no_splash", "-exit", "top.tcl")
        assert not re.search("warning|error", printed, re.I), printed
        return printed

    return run


@pytest.mark.parametrize("chip", ["sram-cim", "rram-mesh"])
def test_yosys_finds_the_pins_and_the_area_of_the_lef(built, chip):
    folder, macro = built(chip, 16, 16)
    (folder / "top.v").write_text(f"module top(input a); {macro.name} m(.wl_0(a)); endmodule")
    script = "read_liberty -lib macro.lib; read_verilog top.v; hierarchy -check; write_json a.json"
    printed = tools.run(folder, "yosys", "-p", f"{script}; stat -liberty macro.lib")
    ports = json.loads((folder / "a.json").read_text())["modules"][macro.name]["ports"]
    lef = (folder / "macro.lef").read_text()
    signals = re.findall(r"PIN (\w+)\s+DIRECTION (\w+) ;\s+USE SIGNAL", lef)
    assert {name: port["direction"].upper() for name, port in ports.items()} == dict(signals)
    width, height = map(float, re.search(r"SIZE (\S+) BY (\S+)", lef).groups())
    assert float(re.search(r"Chip area.*: (\S+)", printed)[1]) == pytest.approx(width * height)


def test_opensta_times_a_digital_column_as_ngspice_does(built, sta):
    folder, macro = built("sram-cim", 16, 16)
    printed = sta(folder, macro, "rwl_15", "rbl_15")
    arrival_ns = float(re.search(r"(\S+)\s+data arrival time", printed)[1])
    # All 16 cells hold a 1, and one is read. Each has 1.7 um of wire at 0.2 fF.
    deck = [f"x{n} write {'0' if n else 'in'} vdd 0 out vdd 0 sram" for n in range(16)]
    deck += ["vdd vdd 0 pwl(0 0 0.1n 1.2)", "vwrite write 0 pwl(0 0 1n 1.2 2n 1.2 2.1n 0)"]
    deck += ["vin in 0 pwl(0 0 5n 0 5.01n 1.2)", f"cload out 0 {LOAD_PF + 16 * 0.34e-3}p"]
    deck += ["bcharge vdd out i=v(vdd,out)/1k*(time<4n)", ".options reltol=1e-4", ".tran 10p 7n"]
    saved = ngspice.simulate(macro, read_netlist(macro, folder), deck)
    ns = saved["time"] * 1e9 - 5
    assert arrival_ns == pytest.approx(ns[np.argmax((ns > 0) & (saved["v(out)"] < 0.6))], rel=0.2)


def test_opensta_finds_an_analog_row_s_load_and_power(built, sta):
    folder, macro = built("rram-mesh", 16, 16)
    printed = sta(folder, macro, "sl_0", "bl_15")
    assert "m/bl_15" in printed
    # A cell has 0.8 um of wire at 0.2 fF, and a junction of 0.2 fF at no bias.
    assert 0.16 < float(re.search(r"(\S+) +\S+ +\S+ . a \(in\)", printed)[1]) * 1000 / 16 < 0.36
    joules = 16 * 16 * 0.1**2 * 20e-6 * 7e-9
    watts = float(re.search(r"^Total\s+(\S+)", printed, re.M)[1])
    # Releases of OpenSTA differ on whether an activity counts pulses or their edges.
    assert round(watts * PERIOD_NS * 1e-9 / joules, 3) in (0.5, 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pin (bl_3)", "pin (bl_33)", "lacks pin bl_3"),
        ("pin (wl_0)", "pin (extra) { }\n pin (wl_0)", "has a pin extra"),
        ("area : ", "area : 1", "for area, not"),
        ("capacitance : 0.0", "capacitance : 0.", "for pin wl_0, capacitance"),
        ("direction : input", "direction : output", "output for pin wl_0, direction, not input"),
        (' wl_15"', '"', "15 values for pin far_cell, timing, related_pin, not 16"),
        ('"1ns"', '"1ps"', "1ps for time_unit"),
        ("  }\n}\n", "  }\n", "lacks closing brace"),
    ],
)
def test_verify_finds_a_fault(built, edit, old, new, message):
    folder, macro = built("rram-mesh", 16, 16)
    edit(folder / "macro.lib", old, new)
    check = abstract(macro, read_layout(macro, folder), folder)
    assert not check.ok and message in "\n".join(check.faults)


def test_verify_takes_the_file_as_another_tool_saves_it(built):
    folder, macro = built("rram-mesh", 16, 16)
    text = (folder / "macro.lib").read_text().replace('", "', '", \\\n "')
    text = re.sub(r"pin \((\w+)\) {", r'pin("\1") { /* } */ max_transition : 1;', text)
    (folder / "macro.lib").write_text(text, "utf-8-sig", newline="\r\n")
    assert abstract(macro, read_layout(macro, folder), folder).ok


def test_only_a_folder_of_an_earlier_release_may_lack_the_file(built):
    folder, macro = built("rram-mesh", 16, 16)
    (folder / "macro.lib").unlink()
    with pytest.raises(BitlineError, match=r"macro\.lib"):
        abstract(macro, read_layout(macro, folder), folder)
    manifest = json.loads((folder / "macro.json").read_text())
    del manifest["sha256"]["macro.lib"]
    (folder / "macro.json").write_text(json.dumps(manifest))
    macro = open_macro(folder)
    assert abstract(macro, read_layout(macro, folder), folder).ok
