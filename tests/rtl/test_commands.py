"""`--on rtl` and `bitline rtl` as a user meets them, and what they refuse."""

import json

import numpy as np
import pytest
from core_programs import SMALL

import bitline
from bitline.cli.main import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        printed = capsys.readouterr()
        assert exit.value.code == status, printed
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run


def save(cnn, chip, **keys):
    model, x = cnn
    program = bitline.compile(model, bitline.load_chip(chip, keys), calib=x)
    program.save("model.blp")
    np.savez("data.npz", x=x[:3], y=np.arange(3))
    return program


def test_run_evaluate_and_compare(command, cnn, small_chip):
    program = save(cnn, small_chip)
    ran = command("run model.blp --input data.npz -o out.npz --on rtl --json")
    np.testing.assert_equal(dict(np.load("out.npz")), program.run(cnn[1][:3]))
    scored = command("evaluate model.blp --data data.npz --on rtl --json")
    assert scored["top1"] == command("evaluate model.blp --data data.npz --json")["top1"]
    both = command("rtl compare model.blp --input data.npz --json")
    assert (both["ok"], both["samples"]) == (True, 3)
    assert both["rtl_cycles"] == ran["cycles"] == scored["cycles"]
    assert both["model_cycles"] == program.profile().cycles


@pytest.mark.long
def test_a_waveform_has_the_cycles_of_the_first_sample(command, cnn, small_chip, tmp_path):
    save(cnn, small_chip)
    ran = command("run model.blp --input data.npz -o out.npz --on rtl --waves w.vcd --json")
    text = (tmp_path / "w.vcd").read_text()
    assert " wait_met " in text
    assert text.count("\n#") / 2 == pytest.approx(ran["cycles"], abs=10)


@pytest.mark.long
def test_the_verilog_names_no_path_of_its_machine(command, tmp_path):
    keys = " ".join(f"--set {key}={json.dumps(value)}" for key, value in SMALL.items())
    built = command(f"rtl build --chip npu-micro {keys} -o core --json")
    assert built == {"top": "bitline_core", "files": ["core.v", "sram.v"]}
    text = (tmp_path / "core/core.v").read_text()
    assert "module bitline_core(" in text
    assert ".py" not in text


@pytest.mark.parametrize(
    ("chip", "message"),
    [
        ("npu-edge", "vector.floats = false"),
        ("npu-micro --set mesh=[2,1]", "it has 2 cores, and the limit is one"),
        ("npu-micro --set vector.lanes=256", "vector.lanes is 256, and the limit is 128"),
        ("npu-micro --set control.loop_depth=300", "loop_depth is 300, and the limit is 64"),
        ("npu-micro --set control.code_size=4", "must hold at least 4 words"),
        ("flash-tiny --set matrix.rows_at_once=64", "matrix.rows_at_once"),
    ],
)
def test_a_chip_beyond_the_core_is_refused_with_its_limit(command, tmp_path, chip, message):
    assert message in command(f"rtl build --chip {chip} -o core", status=2)
    assert not (tmp_path / "core").exists()


@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [
        ("npu-edge", "--on rtl", "npu-edge is beyond the Verilog core"),
        ("flash-tiny", "--on rtl", "so give --ideal"),
        ("npu-micro", "--waves w.vcd", "it needs --on rtl or board"),
        ("npu-micro", "--on rtl --order random", "--order is for the virtual chip"),
        ("npu-micro", "--on rtl --waves data.npz", "data.npz"),
    ],
)
def test_a_run_that_hardware_cannot_do_is_refused(command, cnn, chip, options, message):
    save(cnn, chip)
    assert message in command(f"run model.blp --input data.npz -o out.npz {options}", status=2)
