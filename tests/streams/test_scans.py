"""Loops whose body is planned once."""

import numpy as np
import pytest
from checks import assert_binary_equals_graph
from networks import random_chip
from numpy.testing import assert_array_equal
from onnx import parser
from remembering import assert_verified, each, error, normal, recurrent

import bitline
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.passes.scans import unrolled, with_products_in_steps
from bitline.errors import DoesNotFit

X = normal(4, 9, 1, 8)


def assert_right(program, model, x, most=0.05):
    got = program.run(x, ideal=True)
    for name, wanted in each(model, x).items():
        assert error(got[name], wanted) < most, name
    assert_binary_equals_graph(program, x)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize(
    ("kind", "direction", "chip", "goal"),
    [
        ("LSTM", "forward", "npu-micro", "latency"),
        ("LSTM", "bidirectional", "npu-multi", "throughput"),
        ("LSTM", "reverse", "rram-mesh", "latency"),
        ("LSTM", "forward", "flash-tiny", "energy"),
        ("GRU", "bidirectional", "npu-edge", "memory"),
        ("GRU", "forward", "pcm-64", "throughput"),
        ("RNN", "reverse", "npu-edge", "latency"),
        ("RNN", "bidirectional", "sram-cim", "memory"),
    ],
)
def test_a_recurrent_layer_is_a_scan(kind, direction, chip, goal):
    model = recurrent(9, kind, direction=direction)
    program = bitline.compile(model, chip, calib=X, goal=goal)
    assert len(program._debug.graph.scans) == 1 + (direction == "bidirectional")
    assert_right(program, model, X)
    assert_verified(program, model, X, 3)


@pytest.mark.parametrize("seed", range(10))
def test_a_scan_on_a_random_chip(seed):
    model = recurrent(9, ("LSTM", "GRU", "RNN")[seed % 3], width=10)
    try:
        program = bitline.compile(model, random_chip(seed), calib=X)
    except DoesNotFit:
        pytest.skip("this chip is too small")
    assert_right(program, model, X)


def test_code_does_not_grow_with_the_steps():
    short, long = (bitline.compile(recurrent(steps), "npu-edge") for steps in (20, 2000))
    assert long._binary.code.stored_instructions <= 1.2 * short._binary.code.stored_instructions
    assert long.profile().cycles == pytest.approx(100 * short.profile().cycles, rel=0.4)


def test_the_products_of_the_input_are_outside_the_loop():
    graph = bitline.compile(recurrent(9), "npu-edge")._debug.graph
    macs = {node in graph.scan_of: node.macs for node in graph.nodes if node.macs}
    assert macs == {False: 9 * 8 * 64, True: 16 * 64}


@pytest.mark.parametrize("form", [unrolled, with_products_in_steps])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_other_forms_of_a_scan_have_its_values(form, kind):
    model = recurrent(9, kind, direction="bidirectional")
    graph = bitline.compile(model, "npu-micro", calib=X)._debug.graph
    changed = form(graph)
    assert all(node in changed.scan_of or not changed.scans for node in changed.nodes if node.macs)
    for name, y in evaluate(graph, {"x": X}).items():
        assert_array_equal(evaluate(changed, {"x": X})[name], y)


def test_a_long_sequence_on_a_small_chip_keeps_its_products_in_the_loop():
    model, x = recurrent(400, width=64), normal(2, 400, 1, 8)
    del model.graph.output[0]
    chip = bitline.load_chip("npu-micro", {"memory.shared.size": 65536})
    program = bitline.compile(model, chip, calib=x)
    graph = program._debug.graph
    assert all(node in graph.scan_of for node in graph.nodes if node.macs)
    assert_right(program, model, x)


def onnx_model(text):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')


LOOPS = {
    "scan": """g (float[7, 4] x) => (float[4] last, float[4, 7] all)
        <float[4] first = {1, 0, -1, 2}, float half = {0.5}> {
            last, all = Scan <num_scan_inputs = 1, scan_input_directions = [1],
                scan_output_axes = [1], body = b (float[4] s, float[4] row) => (t, y) {
                    kept = Mul(s, half)
                    t = Add(kept, row)
                    y = Tanh(t)
                }> (first, x)
        }""",
    "counted": """g (float[7, 4] x) => (float[4] last, float[7, 4] all)
        <int64 n = {7}, float[4] first = {0, 0, 0, 0}> {
            last, all = Loop <body = b (int64 i, bool go, float[4] s) => (more, t, y) {
                more = Identity(go)
                row = Gather(x, i)
                sum = Add(s, row)
                t = Sin(sum)
                y = Abs(t)
            }> (n, "", first)
        }""",
    "while": """g (float[7, 4] x) => (float[7, 4] last)
        <bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 five = {5}> {
            n, last = Loop <body = b (int64 i, bool go, int64 k, float[7, 4] s) => (more, l, t) {
                l = Add(k, one)
                more = Less(l, five)
                bent = Tanh(s)
                t = Add(bent, x)
            }> ("", yes, zero, x)
        }""",
    "swapping": """g (float[7, 4] x) => (float[4] a, float[4] b)
        <float[4] p = {1, 2, 3, 4}, float[4] q = {0, -1, 0, 1}> {
            a, b = Scan <num_scan_inputs = 1,
                body = f (float[4] u, float[4] v, float[4] row) => (w, z) {
                    w = Identity(v)
                    z = Sub(row, u)
                }> (p, q, x)
        }""",
}


@pytest.mark.parametrize("chip", ["npu-micro", "npu-multi"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_of_onnx_is_a_scan(name, chip):
    model, x = onnx_model(LOOPS[name]), normal(16, 7, 4)
    program = bitline.compile(model, chip, calib=x)
    assert [scan.steps for scan in program._debug.graph.scans] == [5 if name == "while" else 7]
    assert_right(program, model, x)


def test_a_scan_with_state_around_it():
    model = recurrent(5, "GRU")
    model.graph.node[0].input.extend(["", "first"])
    model.graph.input.append(parser.parse_graph("g (float[1, 1, 16] first) => () {}").input[0])
    x = normal(12, 5, 1, 8)
    program = bitline.compile(model, "npu-micro", calib=x, states={"first": "last"})
    wanted = each(recurrent(60, "GRU"), x.reshape(1, 60, 1, 8))["all"]
    assert error(program.run(x)["all"], wanted) < 0.05
    assert_binary_equals_graph(program, x)


def test_too_many_steps_go_to_the_host():
    (op,) = bitline.compile(recurrent(70_000, inputs=1, width=1), "npu-edge").profile().host_ops
    assert "more than 65536 time steps" in op.reason


def test_noise_differs_from_step_to_step():
    chip = bitline.load_chip("rram-mesh", {"mesh": [2, 2], "matrix.device.read_sigma": 0.05})
    program = bitline.compile(recurrent(40, "RNN"), chip, calib=normal(4, 40, 1, 8))
    steady = np.ones((40, 1, 8), np.float32) / 4
    assert len(np.unique(program.run(steady, ideal=True)["all"][30:], axis=0)) <= 2
    assert len(np.unique(program.run(steady)["all"][30:], axis=0)) == 10
