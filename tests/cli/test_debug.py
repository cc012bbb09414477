import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import chain


@pytest.fixture
def debug(bitline):
    def run(*commands, program="npu-edge.blp", flags="", status=0):
        Path("script").write_text("\ufeff" + "\r\n".join(commands), "utf-8")
        return bitline(f"debug {program} --input data.npz --script script {flags}".strip(), status)

    return run


def numbers(text):
    return np.array(re.findall(r"-?[\d.]+(?:e[-+]\d+)?", text.rpartition("\n[")[2]), float)


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
@pytest.mark.parametrize("order", ["producers", "consumers"])
def test_each_layer_is_as_the_graph_has_it(debug, programs, chip, order):
    names = programs[chip]._debug.info.layer_names
    commands = [f"{verb} {name}" for name in names for verb in ("finish", "check")]
    shown = debug(*commands, program=f"{chip}.blp", flags=f"--ideal --order {order}").out
    assert shown.count("all as expected") >= len(names) - 2 and "differ" not in shown


def test_the_outputs_are_those_of_run(debug, programs, cnn):
    ((name, y),) = programs["rram-mesh"].run(cnn[1][:3], seed=4).items()
    layer, flags = programs["rram-mesh"]._debug.info.layer_names[-1], "--sample 2 --seed 4"
    shown = debug(
        "continue", "outputs", f"print {layer} real", program="rram-mesh.blp", flags=flags
    )
    assert numbers(shown.out) == pytest.approx(y[2], rel=1e-4)
    assert f"'{name}': [[" in shown.out


def test_a_ring_shows_only_the_rows_that_it_holds(bitline, debug):
    net, y = chain((1, 2, 40, 4), layers=2, channels=2)
    onnx.save(net.model(y), "tall.onnx")
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(2, 2, 40, 4)))
    flags = "--chip sram-cim --set mesh=2,1 --goal memory --disable multi-point"
    bitline(f"compile tall.onnx {flags} --calib data.npz -o tall.blp")
    listed = debug("buffers", program="tall.blp").out.splitlines()
    ring = next(x for x in listed if "a ring of" in x and "work" not in x and "'x'" not in x)
    name, kept = ring.split()[0], int(re.search(r"ring of (\d+)", ring)[1])
    watch = f"watch {name} [0, 0]"
    shown = debug(watch, "c", "c", f"check {name}", program="tall.blp").out
    assert f"holds {kept * 4 * 2} of 320 values, all as expected" in shown


def test_a_breakpoint_on_a_line_stops_in_each_round(bitline, debug):
    lines = bitline("inspect rram-mesh.blp --stage asm").out.splitlines()
    line = next(n for n, text in enumerate(lines, 1) if text.startswith("    MATMUL"))
    shown = debug(f"b {line}", "c", "c", "delete 1", "c", program="rram-mesh.blp").out
    rounds = re.findall(rf"next: line {line}, MATMUL of .*, i\d=(\d+) of \d+, on", shown)
    assert rounds == ["0", "1"] and "the inference is done" in shown


def test_a_breakpoint_on_the_first_layer_is_not_passed(debug):
    assert debug("break x", "continue").out.count("breakpoint 1") == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("contniue", "did you mean 'continue'"),
        ("break", "write break LAYER"),
        ("break 1", "line 1 is no instruction"),
        ("break nothing", "no layer 'nothing'"),
        ("print x [9]", "outside the shape"),
        ("print x [::2]", "an index is like"),
        ("print .w", "has the operands .dst"),
        ("watch shared 5 0", "the chip has 1 cores"),
        ("step many", "a whole number"),
        ("delete 3", "no breakpoint 3"),
        ("print 'x", "not closed"),
    ],
)
def test_a_script_stops_at_its_first_error(debug, command, message):
    result = debug("# a comment", command, "continue", status=2)
    assert "script, line 2: " in result.err and message in result.err
    assert "is done" not in result.out
