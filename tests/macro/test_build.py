import shutil

import numpy as np
import pytest
from PIL import Image

from bitline.macro.checks.connections import layout_against_schematic
from bitline.macro.checks.drawn import read_layout
from bitline.macro.checks.rules import design_rules
from bitline.macro.checks.schematic import read_netlist
from bitline.macro.library import DATA

SMALL = "--chip", "rram-mesh", "--set", "matrix.rows=4", "--set", "matrix.cols=8"


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.parametrize("size", [(16, 16), (64, 32)])
@pytest.mark.parametrize(
    ("chip", "cell"),
    [("sram-cim", "sram"), ("rram-mesh", "rram"), ("pcm-64", "pcm"), ("flash-tiny", "flash")],
)
def test_every_cell_passes_every_check(built, command, chip, cell, size):
    folder, macro = built(chip, *size)
    result = command("verify", folder, "--json")
    assert macro.cell.name == cell
    assert result["ok"] and [check["ok"] for check in result["checks"]] == [True] * 7


def test_one_cell_is_an_array(built, command):
    folder, _ = built("pcm-64", 1, 1, {"differential": False})
    assert "All checks pass" in command("verify", folder)


@pytest.mark.parametrize("seed", range(3))
def test_any_size_matches_its_netlist(built, seed):
    random = np.random.default_rng(seed)
    rows, cols = random.permutation([random.integers(257, 300), random.integers(2, 20)]).tolist()
    folder, macro = built("flash-tiny", rows, cols)
    check = layout_against_schematic(macro, read_layout(macro, folder), read_netlist(macro, folder))
    assert check.ok and check.figures["devices"] == rows * cols


def test_klayout_reads_the_hierarchy_and_the_abstract(built, db):
    folder, macro = built("rram-mesh", 300, 40)
    layout, abstract = db.Layout(), db.Layout()
    layout.read(str(folder / "macro.gds"))
    options = db.LoadLayoutOptions()
    options.lefdef_config.macro_resolution_mode = 1  # the LEF's own shapes, and not FOREIGN's
    abstract.read(str(folder / "macro.lef"), options)
    assert layout.top_cell().hierarchy_levels() == 3
    assert sum(1 for _ in layout.top_cell().begin_shapes_rec(layout.layer(8, 0))) == 300 * 40
    assert abstract.top_cell().dbbox().area() == pytest.approx(layout.top_cell().dbbox().area())
    for own in layout, abstract:
        shapes = (s for layer in own.layer_indexes() for s in own.top_cell().each_shape(layer))
        assert {s.text_string for s in shapes if s.is_text()} == set(macro.pins(macro.size))


def test_the_picture_shows_the_cells(command, tmp_path):
    command("build", *SMALL, "--set", "matrix.cols=16", "-o", tmp_path)
    left = np.asarray(Image.open(tmp_path / "macro.png"))[:800, :800].astype(int)
    elements = (np.abs(left - (255, 179, 0)).max(axis=2) < 50).any(axis=0)
    assert np.count_nonzero(np.diff(elements.astype(int)) == 1) == 16


def test_the_datasheet_follows_the_technology_and_the_cell(command, edit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = command("build", *SMALL, "-o", "a", "--json")
    assert first["wire_ohms"] == pytest.approx(0.06 * 800 / 220, 1e-3)
    assert first["pass_cycles"] == 7 + 8 * 20
    edit(tmp_path / "a/technology.toml", "sheet_ohms = 0.06", "sheet_ohms = 0.6")
    edit(tmp_path / "a/cell.toml", "size_nm = [800, 800]", "size_nm = [800, 1000]")
    for name in "cell.toml", "technology.toml":  # as Windows saves them
        text = (tmp_path / "a" / name).read_text()
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    own = "--cell", "cell.toml", "--technology", "technology.toml"
    second = command("build", *SMALL, *own, "-o", "b", "--json")
    assert second["wire_ohms"] == pytest.approx(0.6 * 1000 / 220, 1e-3)
    assert second["height_um"] - first["height_um"] == pytest.approx(4 * 0.2)
    assert "wire_ohms = 2.727" in (tmp_path / "b/datasheet.md").read_text("utf-8")
    assert command("verify", shutil.move("b", "moved b"), "--json")["ok"]


def test_a_build_repeats_and_names_stay_text(command, tmp_path):
    for name in "ab":
        command("build", *SMALL, "--set", 'name="*/ $x\\n.control"', "-o", tmp_path / name)
    for path in (tmp_path / "a").iterdir():
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes()
    assert "module cim__x_control_4x8 (" in (tmp_path / "a/macro.v").read_text()


def test_a_stricter_technology_fails_the_same_layout(built, edit):
    from bitline.macro.folder import open_macro

    folder, _ = built("rram-mesh", 16, 16)
    for old, new in [
        ("[5, 0], width_nm = 100", "[5, 0], width_nm = 110"),
        ('"oxide", outer = ["m1"], nm = 20', '"oxide", outer = ["m1"], nm = 40'),
        ('["contact", "poly"], nm = 60', '["contact", "poly"], nm = 150'),
        ('["poly", "diff"], nm = 100', '["poly", "diff"], nm = 110'),
    ]:
        edit(folder / "technology.toml", old, new)
    macro = open_macro(folder)
    faults = design_rules(macro, read_layout(macro, folder)).faults
    assert sorted(fault.split(" under")[0] for fault in faults) == [
        "contact to poly spacing",
        "enclosure of oxide by m1",
        "overhang of poly past diff",
        "poly width",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "from a later Bitline"),
        ("read_v", "read_volts", "read_volts: unknown key"),
        ('name = "rram"', 'name = "my cell"', "a name is a small letter"),
        ("rram wl sl bl vss", "rram sl wl bl vss", "needs .subckt rram wl sl bl vss"),
        (".ends", ".ends\n.control", ".control is not one of"),
        ("filament = {", "filaments = {", "needs the parameter filaments"),
        ("oxide = [[", "oxid = [[", "no layer 'oxid': did you mean 'oxide'"),
        ("[170, 80, 410, 720]", "[170, 80, 410, 820]", "within `size_nm`"),
        ('sl = { layer = "m3"', 'sl = { layer = "m1"', "must cross it on another"),
    ],
)
def test_a_bad_cell_is_refused_with_its_cause(command, edit, tmp_path, old, new, message):
    edit(cell := shutil.copy(DATA / "cells/rram.toml", tmp_path / "c.toml"), old, new)
    assert message in command("build", *SMALL, "--cell", cell, "-o", tmp_path / "m", status=2)
    assert not (tmp_path / "m").exists()


def test_what_cannot_be_done_is_refused(built, command, tmp_path, monkeypatch):
    (mine := tmp_path / "macro.v").write_text("mine")
    assert "no part of a macro" in command("build", *SMALL, "-o", tmp_path, status=2)
    assert mine.read_text() == "mine"
    assert "systolic" in command("build", "--chip", "npu-edge", "-o", tmp_path, status=2)
    assert "is digital" in command("build", *SMALL, "--cell", "sram", "-o", tmp_path, status=2)
    in_groups = "--set", "matrix.rows_at_once=2"
    assert "rows_at_once" in command("build", *SMALL, *in_groups, "-o", tmp_path, status=2)
    assert "has no macro.json" in command("verify", tmp_path, status=2)
    folder, _ = built("sram-cim", 16, 16)
    assert "both --program and --input" in command("verify", folder, "--layer", "a", status=2)
    (folder / "macro.gds").write_text("no layout")
    assert "no readable GDS" in command("verify", folder, status=2)
    monkeypatch.setenv("PATH", "")
    assert "apt-get install ngspice iverilog yosys" in command("verify", folder, status=2)
