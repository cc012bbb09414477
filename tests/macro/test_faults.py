"""Each check can fail, and says where."""

from contextlib import contextmanager

import numpy as np
import pytest

from bitline.macro.checks import circuit, solver
from bitline.macro.checks.abstract import abstract
from bitline.macro.checks.behaviour import verilog_against_chip
from bitline.macro.checks.connections import layout_against_schematic
from bitline.macro.checks.drawn import read_layout
from bitline.macro.checks.patterns import patterns
from bitline.macro.checks.rules import design_rules
from bitline.macro.checks.schematic import read_netlist
from bitline.macro.checks.synthesis import synthesis
from bitline.macro.tools import ToolFailed

PITCH = 800
M1, M2, M3 = (7, 0), (11, 0), (13, 0)


@contextmanager
def drawing(db, folder):
    layout = db.Layout()
    layout.read(str(folder / "macro.gds"))
    yield layout
    layout.write(str(folder / "macro.gds"))


def own_cell(db, layout, x, y):
    """A copy of the leaf cell at this point, which is used nowhere else."""
    cell, point = layout.top_cell(), db.Point(x, y)
    while not cell.is_leaf():
        for array in [i for i in cell.each_inst() if i.is_regular_array()]:
            array.explode()
        instance = next(i for i in cell.each_inst() if i.bbox().contains(point))
        copy = layout.create_cell(f"{instance.cell.name}_edited")
        copy.copy_shapes(instance.cell)
        copy.copy_instances(instance.cell)
        point, instance.cell = instance.trans.inverted() * point, copy
        cell = copy
    return cell


def cut(db, cell, layer, box):
    shapes = cell.shapes(cell.layout().layer(*layer))
    rest = db.Region(shapes) - db.Region(db.Box(*box))
    shapes.clear()
    shapes.insert(rest)


def said(check):
    assert not check.ok
    return "\n".join(check.faults)


def connections(folder, macro):
    return layout_against_schematic(macro, read_layout(macro, folder), read_netlist(macro, folder))


@pytest.fixture
def large(built):
    return built("rram-mesh", 300, 40)


def test_a_short_at_one_place(db, large):
    with drawing(db, large[0]) as layout:
        bridge = db.Box(300, 100, 1100, 220).moved(21 * PITCH, 277 * PITCH)
        layout.top_cell().shapes(layout.layer(*M2)).insert(bridge)
    text = said(connections(*large))
    assert "short in the layout between bl_21, bl_22\n" in text and "row 277, column 21" in text


def test_an_open_at_one_place(db, large):
    with drawing(db, large[0]) as layout:
        cut(db, own_cell(db, layout, 33 * PITCH + 400, 270 * PITCH + 400), M2, (0, 300, 500, 500))
    text = said(connections(*large))
    assert "row 271, column 33: bl_33 reaches this cell in the netlist alone: an open" in text
    assert "29 of 12,000 cells differ, in rows 271 to 299 and column 33" in text


def test_a_spacing_fault_at_one_place(db, large):
    folder, macro = large
    with drawing(db, folder) as layout:  # across the edge between two tiles
        cell = own_cell(db, layout, 20 * PITCH + 400, 112 * PITCH + 400)
        cell.shapes(layout.layer(*M3)).insert(db.Box(100, 50, 400, 200))
    (fault,) = design_rules(macro, read_layout(macro, folder)).faults
    assert fault.startswith("m3 spacing under 100 nm at") and "row 112, column 20" in fault
    assert connections(*large).ok


def test_faults_in_the_leaf_cell(db, built):
    folder, macro = built("sram-cim", 16, 16)
    with drawing(db, folder) as layout:
        cut(db, layout.cell("sram"), M1, (500, 600, 700, 650))
    assert "look in the cell sram itself" in said(connections(folder, macro))
    text = said(design_rules(macro, read_layout(macro, folder)))
    assert "m1 spacing" in text and "in the cell sram itself" in text
    with drawing(db, folder) as layout:
        layout.cell("sram").shapes(layout.layer(*M3)).insert(db.Box(800, 700, 1000, 1000))
    text = said(connections(folder, macro))
    assert "between rwl_0, wl_0" in text and "the cell sram" in text


def test_swapped_labels(db, large):
    folder, macro = large
    with drawing(db, folder) as layout:
        for shape in list(layout.top_cell().shapes(layout.layer(*M2)).each(db.Shapes.STexts)):
            name = shape.text_string
            shape.text_string = {"bl_3": "bl_4", "bl_4": "bl_3"}.get(name, name)
    text = said(connections(*large))
    assert "row 0, column 3: swapped: the layout has bl_4 where the netlist has bl_3" in text
    assert "the LEF has bl_3 on m2" in said(abstract(macro, read_layout(macro, folder), folder))


def test_a_cell_around_the_macro_is_not_passed_over(db, built):
    folder, macro = built("rram-mesh", 16, 16)
    with drawing(db, folder) as layout:
        inner = db.CellInstArray(layout.top_cell().cell_index(), db.Trans())
        layout.create_cell("TOP").insert(inner)
    assert "TOP holds the macro" in said(design_rules(macro, read_layout(macro, folder)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MACRO cim", "MACRO my", "one MACRO, called cim_rram_mesh_16x16"),
        ("ORIGIN 1.300", "ORIGIN 0", "ORIGIN is not the layout's 1.3 1.3"),
        ("SIZE 14", "SIZE 15", "SIZE is not the layout's 14.8 BY 14.8"),
        ("PIN wl_3", "PIN spare", "has a pin spare"),
        ("12.800 12.800", "12.800 12.000", "the cells' m1 open at row 15"),
    ],
)
def test_faults_in_the_abstract(built, edit, old, new, message):
    folder, macro = built("rram-mesh", 16, 16)
    edit(folder / "macro.lef", old, new)
    assert message in said(abstract(macro, read_layout(macro, folder), folder))


def test_a_flattened_layout_passes(db, built):
    folder, macro = built("rram-mesh", 16, 16)
    with drawing(db, folder) as layout:
        layout.top_cell().flatten(True)
    assert connections(folder, macro).ok and design_rules(macro, read_layout(macro, folder)).ok


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Xr5c9 wl_5 sl_5 bl_9", "Xr5c9 wl_5 sl_5 bl_8", "row 5, column 9: swapped"),
        ("Xr5c9 wl_5 sl_5 bl_9", "Xr5c9 wl_5 sl_5 loose", "row 5, column 9: bl_9 reaches"),
        ("Xr5c9 ", "* Xr5c9 ", "row 5, column 9"),
        ("Xr5c9 ", "Rshort bl_2 bl_3 0.1\nXr5c9 ", "element r on bl_2 bl_3 (rshort of"),
        ("w={240n", "w={250n", "only the netlist has nmos 250/100 nm"),
        ("Xelement drain bl", "Xelement other bl", "joined differently"),
        ("bl_3 bl_4", "bl_4 bl_3", "the port bl_4 in the place of bl_3"),
    ],
)
def test_faults_in_the_netlist(built, edit, old, new, message):
    folder, macro = built("rram-mesh", 16, 16)
    edit(folder / "macro.sp", old, new)
    assert message in said(connections(folder, macro))


@pytest.mark.parametrize(
    ("chip", "old", "new"),
    [
        ("rram-mesh", "Maccess drain", "Rleak wl bl 10meg\nMaccess drain"),
        ("sram-cim", "Mbit mid q ", "Mbit mid qb "),
        ("sram-cim", "vto=0.45", "vto=1.15"),
    ],
)
def test_ngspice_sees_a_wrong_circuit(built, edit, chip, old, new):
    folder, macro = built(chip, 16, 16)
    edit(folder / "macro.sp", old, new)
    bits, on = np.eye(3, dtype=int), np.tri(3, dtype=int)
    netlist = read_netlist(macro, folder)
    assert "column" in said(circuit.ngspice_against_solver(macro, netlist, bits, on, (0, 0)))


def test_a_solver_that_ignores_the_wires_fails_both_checks(built, monkeypatch):
    folder, macro = built("pcm-64", 64, 32)
    levels, on = np.random.default_rng(0).integers(128, 256, (32, 32)), np.ones((1, 32))
    monkeypatch.setattr(circuit, "exact", lambda g: g)
    monkeypatch.setattr(solver.wires, "exact", lambda g: g)
    assert "column" in said(solver.whole_array(macro, levels, on))
    netlist = read_netlist(macro, folder)
    assert "column" in said(circuit.ngspice_against_solver(macro, netlist, levels, on, (0, 0)))


@pytest.mark.parametrize(
    ("chip", "old", "new", "message"),
    [
        ("sram-cim", "(level2 & mask3) +", "(level2 & mask3) |", "wrong adder: level 3 of"),
        ("sram-cim", "- (count7_0", "+ (count7_0", "the shifts or the accumulator"),
        ("sram-cim", "write_data[8 +: 8]", "write_data[7 +: 8]", "weight 1 (columns 8 to 15)"),
        ("sram-cim", "READ_CYCLES = 1", "READ_CYCLES = 2", "takes 16 cycles"),
        ("rram-mesh", "- currents[column + 1]", "+ currents[column + 1]", "weight 0 (columns"),
        ("rram-mesh", "2 * rest > size", "rest > size", "wrong sums"),
        ("pcm-64", " && adc[0]", "", "wrong sums"),
        ("pcm-64", "ADC_BITS = 8", "ADC_BITS = 9", "wrong sums"),
    ],
)
def test_faults_in_the_verilog(built, edit, chip, old, new, message):
    folder, macro = built(chip, 16, 16)
    edit(folder / "macro.v", old, new)
    source = (folder / "macro.v").read_text()
    assert message in said(verilog_against_chip(macro, source, patterns(macro.chip, 0), "", ""))


@pytest.mark.parametrize("clip", ["if (adc < low)", "if (adc >= low + (64'sd1 <<< ADC_BITS))"])
def test_the_patterns_reach_both_ends_of_the_adc(built, edit, clip):
    folder, macro = built("rram-mesh", 128, 16)
    edit(folder / "macro.v", clip, "if (0)")
    source = (folder / "macro.v").read_text()
    assert "weight 0" in said(verilog_against_chip(macro, source, patterns(macro.chip, 0), "", ""))


def test_yosys_refuses_two_drivers(built, edit):
    folder, macro = built("sram-cim", 2, 8)
    edit(folder / "macro.v", "  assign ready =", "  assign ready = !write;\n  assign ready =")
    with pytest.raises(ToolFailed, match="yosys failed"):
        synthesis(macro, (folder / "macro.v").read_text())


def test_files_that_tools_refuse_fail_their_checks(built, command, edit):
    folder, _ = built("rram-mesh", 16, 16)
    edit(folder / "macro.sp", "Xr5c9 wl_5 sl_5", "Xr5c9 wl_5")
    edit(folder / "macro.v", "endmodule", "")
    result = command("verify", folder, "--json", status=1)
    failed = [check["faults"][0] for check in result["checks"] if not check["ok"]]
    assert not result["ok"] and "xr5c9" in failed[0] and "iverilog failed" in failed[1]
