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
