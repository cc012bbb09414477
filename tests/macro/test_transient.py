"""The transients against hand calculation, and a grid of cells against the whole array."""

import math

import pytest

from bitline.macro import estimate, measure, spice
from bitline.macro.checks.schematic import read_netlist
from bitline.macro.devices import capacitances_ff
from bitline.macro.folder import open_macro

# Its output follows its word line at once, and it is a resistor once that line is up.
LINEAR_CELL = """
.subckt rram wl sl bl vss state=10 age=0 width=0 filament=0 relax=0 telegraph=0
Cgate wl vss 2f
Bcell sl bl i={state * 1u * v(sl, bl) * v(wl) / 2.5}
.ends
"""


@pytest.mark.parametrize(("read_ns", "ohms"), [(7, 500), (10**9, 2000)])
def test_a_linear_cell_gives_what_a_hand_calculation_does(built, edit, read_ns, ohms):
    folder, _ = built("rram-mesh", 16, 16, {"read_cycles": read_ns})
    edit(folder / "technology.toml", "format = 1", f"format = 1\ndriver_ohms = {ohms}")
    macro = open_macro(folder)
    edit(folder / "macro.sp", macro.cell.spice, LINEAR_CELL)
    found = measure.measure(macro, read_netlist(macro, folder))
    line_ff = 2 + 0.8 * 0.2
    assert found.line_ff == pytest.approx(line_ff, rel=0.01)
    assert found.settling_ns == pytest.approx(ohms * 16 * line_ff * 1e-6 * math.log(100), rel=0.05)
    cell_fj = line_ff * 2.5**2 + 0.1**2 * 20 * read_ns
    assert found.energy_pj == pytest.approx(8 * 16 * cell_fj / 1000, rel=0.01)


@pytest.mark.parametrize(("chip", "rows", "cols"), [("rram-mesh", 12, 12), ("sram-cim", 4, 8)])
def test_a_grid_stands_for_the_whole_array(built, edit, monkeypatch, chip, rows, cols):
    """The wires are as bad as those of an array 30 times as long, and the grid is coarser."""
    folder, _ = built(chip, rows, cols)
    for _ in "m2", "m3":
        edit(folder / "technology.toml", "sheet_ohms = 0.06", "sheet_ohms = 54")
    macro = open_macro(folder)
    netlist = read_netlist(macro, folder)
    monkeypatch.setattr(measure, "_SIDE", 4)
    grid = measure.measure(macro, netlist)
    monkeypatch.setattr(measure, "_SIDE", 16)
    whole = measure.measure(macro, netlist)
    assert grid.energy_pj == pytest.approx(whole.energy_pj, rel=0.01)
    assert grid.settling_ns == pytest.approx(whole.settling_ns, rel=0.1)


@pytest.mark.parametrize(
    ("chip", "rows", "cols"),
    [
        ("rram-mesh", 128, 128),
        ("pcm-64", 256, 512),
        ("flash-tiny", 512, 1024),
        ("sram-cim", 256, 256),
    ],
)
def test_the_datasheet_foretells_a_full_array(built, chip, rows, cols):
    _, macro = built(chip, rows, cols)
    found = measure.measure(macro, spice.parse(macro.technology.models + macro.cell.spice))
    assert estimate.read_pj(macro, found.pulse_ns) == pytest.approx(found.energy_pj, rel=0.1)
    assert estimate.switched_ff(macro) == pytest.approx(found.line_ff, rel=0.1)
    assert 0.5 < estimate.settling_ns(macro) / found.settling_ns < 2


def test_capacitors_overlaps_and_parallel_devices_load_their_line(built, edit):
    folder, macro = built("rram-mesh", 16, 16)
    before = capacitances_ff(macro)["wl"]
    edit(folder / "cell.toml", "l=100n", "l=100n m=2\nCextra wl 0 {2 * 0.5f}")
    edit(folder / "technology.toml", "level=1 vto=0.45", "(cgso = 1n, level=1 vto=0.45")
    edit(folder / "technology.toml", "cbs=0.2f", "cbs=0.2f)")
    assert capacitances_ff(open_macro(folder))["wl"] == pytest.approx(2 * (before + 0.24) + 1)
