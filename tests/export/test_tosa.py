"""The TOSA export, compiled and run by IREE."""

from dataclasses import replace
from fractions import Fraction
from importlib.util import find_spec
from itertools import product
from math import floor
from pathlib import Path

import numpy as np
import onnx_cases
import pytest
import tflite_cases
from networks import Network, random_network, random_options
from numpy.testing import assert_allclose, assert_array_equal
from remembering import delay_line, normal, only, recurrent, with_state

import bitline
from bitline.cli.main import main
from bitline.compiler.graph.arithmetic import ROUNDINGS
from bitline.compiler.graph.expr import arg, call
from bitline.compiler.graph.nodes import Graph, Node, Port, QuantParams
from bitline.compiler.graph.op import Input, Map
from bitline.compiler.quant.affine import constant
from bitline.explore.layer_values import layer_values
from bitline.export.tosa import to_tosa, write_tosa
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.language import Language
from bitline.runtime.scaling import quantized

FLAGS = ["--iree-llvmcpu-target-cpu=generic", "--mlir-disable-threading", "--verify=false"]


@pytest.fixture(scope="module")
def iree(unavailable):
    """Compiles a module, and gives a function from arrays to a list of arrays."""
    if not find_spec("iree"):
        unavailable("needs iree-base-compiler and iree-base-runtime")
    from iree import compiler, runtime

    def compiled(text, backend="vmvx"):
        flags = [*FLAGS, "--iree-opt-const-eval=false"]
        code = compiler.compile_str(text, target_backends=[backend], extra_args=flags)
        function = runtime.load_vm_flatbuffer(code, driver="local-sync").main

        def run(*arrays):
            results = function(*arrays)
            results = results if isinstance(results, tuple) else [results]
            return [np.array(y.to_host()) for y in results]

        return run

    return compiled


def export(capsys, line, status=0):
    with pytest.raises(SystemExit) as exit:
        main(["export", *line.split()])
    assert exit.value.code == status
    return "".join(capsys.readouterr())


def graph_of(x, *outputs):
    return Graph((Port("x", x, x.dtype),), tuple(Port(y.name, y, y.dtype) for y in outputs))


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize(
    ("model", "data", "chip", "scores", "backend"),
    [
        ("resnet8_cifar10_int8.tflite", "cifar10", "npu-edge", "model/dense/MatMul", "vmvx"),
        ("dscnn_kws_float.onnx", "kws", "rram-mesh", "fc11", "llvm-cpu"),
    ],
)
def test_a_real_model_equals_the_binary_up_to_its_softmax(
    model, data, chip, scores, backend, workloads, iree
):
    x = np.load(workloads / "data" / data / "calib.npz")["x"][:8]
    program = bitline.compile(workloads / "models/mlperf_tiny" / model, chip, calib=x)
    graph, x = program._debug.graph, x[:2].astype(program._binary.inputs[0].dtype)
    seen, _ = layer_values(
        program._chip, program._debug, program._samples(x)[0].values, 2, "random"
    )
    module = to_tosa(graph, [scores])
    run = iree(module.text, backend)
    assert module.wide_layers == ()
    assert_array_equal([run(sample[None])[0] for sample in x], seen[graph.by_name[scores]].values)


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("seed", [6, 16, 24, 28])  # each takes IREE a second or two
def test_a_random_network_equals_the_binary(seed, iree):
    model, x = random_network(seed)
    chip = bitline.load_chip(("npu-micro", "rram-mesh", "npu-edge")[seed % 3])
    program = bitline.compile(model, chip, calib=x, **random_options(seed, chip))
    graph = program._debug.graph
    run, has_floats = iree(to_tosa(graph).text), any(n.dtype == "float32" for n in graph.nodes)
    for sample in 1.5 * x:  # beyond the calibrated ranges too
        for got, wanted in zip(run(sample), program.run(sample, ideal=True).values(), strict=True):
            assert_allclose(got, wanted, rtol=1e-5 * has_floats, strict=True)


def test_a_depthwise_layer_on_the_vector_unit_equals_the_binary(iree):
    net = Network((1, 6, 7, 5))
    model, x = net.model(net.conv(net.input, 6, (3, 2), group=6)), net.samples(2)
    program = bitline.compile(model, "flash-tiny", calib=x)
    assert not program._binary.images
    (got,) = iree(to_tosa(program._debug.graph).text)(x[0])
    assert_array_equal(got, *program.run(x[0]).values())


def by_fractions(fn, product, shift):
    if fn == "rescale_twice":
        first = by_fractions("rescale_up", product, min(shift, 31))
        return by_fractions("rescale_away", first, max(shift - 31, 0))
    exact, half = Fraction(product, 2**shift), Fraction(1, 2)
    if fn == "rescale_even":
        return round(exact)
    return -floor(half - exact) if fn == "rescale_away" and exact < 0 else floor(exact + half)


def test_every_rounding_is_exact_at_ties_and_at_the_ends(iree):
    factors = [(1, 1), (3, 2), (5, 0), (2**30, 36), (1552512760, 36), (3 << 29, 31), (7, 32)]
    samples = [*range(-70, 70), *(sign << n for n in range(6, 31) for sign in (1, -1, 3, -3))]
    samples = np.clip(samples, -(2**31), 2**31 - 1).astype(np.int32)
    x = Node("x", Input(), (), (len(samples), len(factors)), "int32")
    inputs = x, *(constant("", own) for own in np.array(factors, np.int32).T)
    q, m, s = (arg(i, "int32") for i in range(3))
    # The second range is too wide for tosa.rescale.
    cases = list(product(ROUNDINGS, [(3, -100, 120, "int8"), (0, -(2**31), 2**31 - 1, "int32")]))
    outputs = [
        Node(dtype, Map(), inputs, x.shape, dtype, call(fn, q, 0, m, s, *ends, dtype=dtype))
        for fn, (*ends, dtype) in cases
    ]
    module = to_tosa(graph_of(x, *outputs))
    assert module.wide_layers == ("int32",)
    results = iree(module.text)(np.repeat(samples[:, None], len(factors), 1))
    for got, (fn, (zero, low, high, _)) in zip(results, cases, strict=True):
        wanted = [[by_fractions(fn, int(v) * a, b) + zero for a, b in factors] for v in samples]
        assert_array_equal(got, np.clip(wanted, low, high), fn)


def test_a_float_input_is_quantized_as_the_host_does_next_to_every_tie(iree):
    grid = QuantParams((0.0371,), (-7,), "int8")
    ties = ((np.arange(-140, 140) + 0.5) * 0.0371).astype(np.float32)
    near = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
    reals = np.append(near, np.float32([0, 1e30, -1e30]))
    x = Node("x", Input(), (), reals.shape, "int8", grid=grid)
    module = to_tosa(Graph((Port("x", x, "float32"),), ()), ["x"])
    assert_array_equal(iree(module.text)(reals)[0], quantized(reals, "int8", 0.0371, -7))


def test_unsigned_ports_and_a_transposed_convolution(iree, tmp_path):
    data, sample = tflite_cases.CASES["transposed-uint8"]()
    (tmp_path / "m.tflite").write_bytes(data)
    program = bitline.compile(tmp_path / "m.tflite", "npu-micro")
    (got,) = iree(to_tosa(program._debug.graph).text)(*sample.values())
    assert_array_equal(got.view(np.uint8), *program.run(sample).values())


def test_the_command_keeps_names_as_text(iree, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, name = Network((1, 4)), 'a"\\\n层'
    model, x = net.model(net.dense(net.input, 3)), net.samples(4)
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    program = bitline.compile(model, "npu-edge", calib=x)
    program.save("m.blp")
    assert "takes x: float32[1, 4]" in export(capsys, "m.blp --to tosa -o m.mlir")
    text = Path("m.mlir").read_text("ascii")
    assert r'loc("a\22\5C\0A\E5\B1\82")' in text
    assert_array_equal(iree(text)(x[0])[0], program.run(x[0])[name])


def test_what_has_no_form_is_refused_by_name_and_writes_nothing(
    programs, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, sample = onnx_cases.CASES[min(onnx_cases.ON_HOST)]()
    hosted = bitline.compile(model, "npu-edge", calib=sample)
    hosted.save("host.blp")
    programs["npu-edge"].save("m.blp")
    Path("bare.blp").write_bytes(pack(programs["npu-edge"]._binary, []))
    Path("out.mlir").write_text("earlier")
    for line, words in {
        "host.blp --to tosa": f"on the host: '{hosted.profile().host_ops[0].node}'",
        "bare.blp --to tosa": "no integer graph",
        "m.blp --to tosa --until conv9": "no layer 'conv9': did you mean",
        "m.blp --to arrays --until conv0": "--until is for --to tosa",
    }.items():
        assert words in " ".join(export(capsys, f"{line} -o out.mlir", 2).split())
    language = replace(hosted._binary, language=Language(8, (), b""))
    with pytest.raises(bitline.BitlineError, match="language model"):
        write_tosa("out.mlir", language, hosted._debug)
    x = Node("x", Input(), (), (4,))
    with pytest.raises(bitline.BitlineError, match="'y' computes 'atan'"):
        to_tosa(graph_of(x, Node("y", Map(), (x,), (4,), epilogue=call("atan", arg(0)))))
    assert Path("out.mlir").read_text() == "earlier" and len(list(tmp_path.iterdir())) == 4


def test_a_scan_is_written_out(iree):
    x = normal(2, 4, 1, 8)
    program = bitline.compile(recurrent(4, "RNN"), "npu-micro", calib=x)
    got = iree(to_tosa(program._debug.graph).text)(x[0])
    for y, wanted in zip(got, program.run(x[0]).values(), strict=True):
        assert_array_equal(y, wanted)


def test_a_state_is_an_input_and_an_output(iree):
    frames = normal(8, 1, 4, 1, 1)
    program = with_state(delay_line(), "npu-micro", frames)
    (tie,) = program._debug.graph.states
    run = iree(to_tosa(program._debug.graph).text)
    state = tie.node.grid.quantize(tie.initial)
    for frame, wanted in zip(frames, only(program.run(frames))):
        y, state = run(frame, state)
        assert_array_equal(y, wanted)
