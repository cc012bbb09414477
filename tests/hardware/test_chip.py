import re

import numpy as np
import pytest

import bitline
from bitline.hardware.chip.cells import to_cells, to_weights
from bitline.hardware.chip.complete import preset_names
from bitline.hardware.chip.keys import describe
from bitline.hardware.chip.load import from_description


@pytest.mark.parametrize("name", preset_names())
def test_a_description_gives_the_same_chip(name):
    chip = bitline.load_chip(name)
    assert from_description(describe(chip)) == chip


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_extends_a_preset(tmp_path, newline, encoding):
    lines = (
        'extends = "rram-mesh"',
        "[memory.shared]",
        'size = "1.5 MiB"',
        "[matrix.adc]",
        "bits = 6",
    )
    (tmp_path / "mine.toml").write_bytes(newline.join(lines).encode(encoding))
    chip = bitline.load_chip(tmp_path / "mine.toml", {"matrix.rows": np.int64(64)})
    assert (chip.name, chip.memory.shared.size, chip.mesh) == ("mine", 3 << 19, (12, 12))
    assert (chip.matrix.adc.bits, chip.matrix.rows, chip.matrix.cols) == (6, 64, 128)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"matrix.adc.bit": 6}, "did you mean 'matrix.adc.bits'?"),
        ({"cell_bits": 2}, "did you mean 'matrix.cell_bits'?"),
        ({"matrix.rows": 0}, "matrix.rows = 0"),
        ({"matrix.rows": "many"}, "matrix.rows = 'many'"),
        ({"matrix.cols": 4}, "a weight takes 8 cells"),
        ({"memory.shared.size": "128 KB"}, "write '128 KiB'"),
        ({"mesh": [1000, 1000]}, "the limit is 65,536"),
        ({"clock_mhz": float("nan")}, "clock_mhz"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(bitline.BitlineError, match=re.escape(message)):
        bitline.load_chip("rram-mesh", keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mesh = [", "not valid TOML"),
        ('extends = "mine.toml"', "circle"),
        ('extends = "rram_mesh"', "did you mean 'rram-mesh'"),
        ('extend = "rram-mesh"', "did you mean 'extends'"),
        ("chips = 2", "lacks matrix.kind"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(bitline.BitlineError, match=message):
        bitline.load_chip(tmp_path / "mine.toml")


@pytest.mark.parametrize("cell_bits", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "paired"), [("analog", True), ("analog", False), ("digital", False)]
)
def test_cells_hold_every_weight(cell_bits, kind, paired):
    keys = {"matrix.cell_bits": cell_bits, "matrix.kind": kind, "matrix.differential": paired}
    matrix = bitline.load_chip("rram-mesh", keys).matrix
    weights = np.arange(-128, 128).astype(np.int8).reshape(16, 16)
    cells = to_cells(matrix, weights)
    assert cells.max() < 1 << cell_bits
    assert np.array_equal(to_weights(matrix, cells), weights)
