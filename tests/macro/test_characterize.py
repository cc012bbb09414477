import json
import math
import re

import numpy as np
import pytest

import bitline

CELL = """
.subckt rram wl sl bl vss state=10 age=0 width=0 filament=0 relax=0 telegraph=0
Rcell sl bl {1e6 / (state * (1 + filament + telegraph) / (1 + age / 3600))}
.ends
"""


def test_the_fit_finds_a_known_cell_s_errors(built, command, edit, tmp_path):
    folder, macro = built("rram-mesh", 16, 16)
    edit(folder / "macro.sp", macro.cell.spice, CELL)
    output = tmp_path / "chip.toml"
    command("characterize", folder, "-o", output, "--samples", 16, "--variation", 0.5)
    device = bitline.load_chip(output).matrix.device
    age, target, *found = np.array([row for row in device.table if row[1]]).T
    mean = target / (1 + age / 3600)
    np.testing.assert_allclose(found, [mean, 0.05 * mean, 0.015 * mean], rtol=1e-3, atol=2e-6)
    assert (device.model, device.programming_sigma, device.read_sigma) == ("table", 0, 0)
    assert device.wire_ohms == macro.wire_ohms


@pytest.mark.long
def test_more_variation_gives_a_model_more_error(built, command, cnn, tmp_path):
    (folder, _), (model, x), errors = built("rram-mesh", 64, 32, {"adc.bits": 16}), cnn, []
    for variation in 1, 8:
        output = tmp_path / f"{variation}.toml"
        command("characterize", folder, "-o", output, "--samples", 16, "--variation", variation)
        program = bitline.compile(model, output, calib=x, disable=["replicate"])
        (got,), (ideal,) = program.run(x, age="1d").values(), program.run(x, ideal=True).values()
        errors.append(np.linalg.norm(got - ideal))
    assert 0 < 2 * errors[0] < errors[1]


@pytest.mark.parametrize(
    ("keys", "words", "message"),
    [
        ({"device.g_max_us": 5000.0}, [], "cannot span matrix.device.g_max_us = 5000"),
        ({}, ["--variation", "nan"], "--variation must be from 0"),
    ],
)
def test_a_refusal_keeps_the_earlier_file(built, command, tmp_path, keys, words, message):
    folder, _ = built("rram-mesh", 16, 16, keys)
    (output := tmp_path / "chip.toml").write_text("mine")
    assert message in command("characterize", folder, "-o", output, *words, status=2)
    assert output.read_text() == "mine"
    assert "is an input" in command("characterize", folder, "-o", folder / "cell.toml", status=2)


def cells_pj(chip):
    """Returns the energy of a whole array's cells in one step."""
    return chip.matrix.rows * chip.matrix.cols * chip.matrix.cell_pj


def test_the_circuit_prices_the_cells_and_the_laws_the_rest(built, command, tmp_path):
    folder, macro = built("rram-mesh", 16, 16, {"cell_pj": 5.0})
    found = command("characterize", folder, "-o", tmp_path / "c.toml", "--samples", 16, "--json")
    chip = bitline.load_chip(tmp_path / "c.toml")
    assert cells_pj(chip) == pytest.approx(found["read_pj"], rel=1e-4)
    assert found["read_pj"] == pytest.approx(found["datasheet"]["read_pj"], rel=0.1)
    assert 0 < found["settling_ns"] < found["read_ns"] == 7
    assert (found["cell_pj"], found["before"]["cell_pj"]) == (chip.matrix.cell_pj, 5)
    changes = {"matrix.adc.bits": 4, "matrix.cols": 32, "matrix.read_cycles": 14}
    changed = bitline.load_chip(tmp_path / "c.toml", changes)
    by_law = bitline.load_chip("rram-mesh", changes | {"matrix.rows": 16}).matrix
    assert changed.matrix.adc.pj == by_law.adc.pj < macro.matrix.adc.pj
    assert changed.matrix.driver_pj == by_law.driver_pj > 0
    more_fj = 0.5 * 0.1**2 * 20 * 7
    assert changed.matrix.cell_pj - chip.matrix.cell_pj == pytest.approx(more_fj / 1000, rel=0.05)


def test_a_digital_chip_keeps_its_adders_however_often_it_is_measured(command, tmp_path):
    size = "--set", "matrix.rows=2", "--set", "matrix.cols=8"
    source, chips = "sram-cim", []
    for name in "ab":
        command("build", "--chip", source, *size, "-o", tmp_path / name)
        source = tmp_path / f"{name}.toml"
        printed = command("characterize", tmp_path / name, "-o", source)
        chips.append(bitline.load_chip(source))
    before = bitline.load_chip("sram-cim", {"matrix.rows": 2, "matrix.cols": 8})
    read_pj = float(re.search(r"read energy, pJ in 1 ns +(\S+)", printed)[1])
    assert chips[0] == chips[1] and "settling time" in printed
    assert 0.9 < (cells_pj(chips[0]) - read_pj) / cells_pj(before) < 1
    assert chips[0].matrix.driver_pj == before.matrix.driver_pj
    assert chips[0].uncertainty == before.uncertainty


def test_a_slow_array_gets_a_longer_read(built, command, edit, tmp_path):
    folder, macro = built("rram-mesh", 16, 16)
    # The datasheet knows nothing of this load: 16 x 1 pF behind 500 ohms, which is a lag of 8 ns.
    edit(folder / "macro.sp", "Maccess", "Cslow wl vss 1p\nMaccess")
    found = command("characterize", folder, "-o", tmp_path / "c.toml", "--samples", 16, "--json")
    cycles = bitline.load_chip(tmp_path / "c.toml").matrix.read_cycles
    assert macro.matrix.read_cycles < 8 < found["settling_ns"] < 8 * 4.7
    assert cycles == found["read_ns"] == math.ceil(found["settling_ns"])


@pytest.mark.parametrize("age", ["no stated keys", "the preset has changed"])
def test_an_older_folder_gives_the_chip_that_it_was_built_for(built, command, tmp_path, age):
    folder, macro = built("rram-mesh", 16, 16)
    manifest = json.loads((folder / "macro.json").read_text())
    manifest["chip"]["mesh"] = [3, 5]
    if age == "no stated keys":
        del manifest["stated"], manifest["chip"]["technology"], manifest["chip"]["uncertainty"]
    (folder / "macro.json").write_text(json.dumps(manifest))
    found = command("characterize", folder, "-o", tmp_path / "c.toml", "--samples", 16, "--json")
    chip = bitline.load_chip(tmp_path / "c.toml")
    assert (chip.mesh, chip.matrix.adc) == ((3, 5), macro.matrix.adc)
    assert cells_pj(chip) == pytest.approx(found["read_pj"], rel=1e-4)
