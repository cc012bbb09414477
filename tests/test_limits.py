"""Each limit of docs/limits.md is refused by name, and damaged files are refused or work."""

import json
import os
from dataclasses import replace

import numpy as np
import onnx
import onnx_cases
import pytest
from mutants import PARSERS
from networks import Network
from onnx import TensorProto, helper
from tflite_cases import CASES

import bitline
from bitline.cli.main import main
from bitline.compiler.debug import Debug
from bitline.compiler.frontend.onnx import read_onnx
from bitline.compiler.frontend.tflite import model as tflite_model
from bitline.compiler.graph.build import MAX_NODES
from bitline.compiler.graph.host import Host
from bitline.compiler.plan.check_arrays import overlap
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack
from bitline.kernel._tiling.operator import read_operator

SEEDS = {"blp": 120, "assembly": 75, "plan": 60, "tflite": 80, "chip": 150, "operator": 200}


def refused(words):
    return pytest.raises(bitline.BitlineError, match=words)


@pytest.mark.long_cases(keep_every=5)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("parser", PARSERS)
def test_a_damaged_file_is_refused_or_works(parser, tmp_path):
    use, refusals = PARSERS[parser](tmp_path), 0
    for seed in range(SEEDS[parser]):
        try:
            use(seed)
        except bitline.BitlineError:
            refusals += 1
    assert SEEDS[parser] / 3 < refusals < SEEDS[parser]


@pytest.mark.parametrize(
    ("name", "limit", "line"),
    [
        ("big.onnx", 2 << 30, "compile big.onnx --chip npu-edge -o out.blp"),
        ("big.tflite", 16 << 30, "compile big.tflite --chip npu-edge -o out.blp"),
        ("big.blp", 16 << 30, "profile big.blp"),
        ("big.toml", 1 << 20, "chips big.toml"),
        ("big.s", 1 << 30, "asm big.s --base m.blp -o out.blp"),
        ("big.json", 256 << 20, "compile m.onnx --chip npu-edge --plan big.json -o out.blp"),
        ("big.json", 4 << 20, "tiling -j big.json --chip-version npu-multi"),
    ],
)
def test_too_large_a_file_is_not_read(
    name, limit, line, cnn, programs, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    programs["npu-edge"].save("m.blp")
    onnx.save(cnn[0], "m.onnx")
    (tmp_path / name).touch()
    os.truncate(name, limit + 1)  # a hole, which takes no room
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert f"the limit is {limit:,}" in " ".join(capsys.readouterr().err.split())


def test_data_that_claims_more_than_any_memory(programs, tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 50,)}
        np.lib.format.write_array_header_1_0(file, header)
    with refused("more than fits in memory"):
        programs["npu-edge"].run(tmp_path / "x.npy")


@pytest.mark.parametrize(
    "text",
    [
        "a" + ".a" * 400_000 + " = 1",
        "[a" + ' . "b"' * 100_000 + "]",
        "a = " + "[" * 101 + "]" * 101,
        "a = " + "[" * 100_000,
        "a = " + ("{a" + ".a" * 50 + " = ") * 40 + "1" + "}" * 40,
    ],
    ids=["key", "table", "array", "unclosed", "both"],
)
def test_toml_that_nests_too_deeply(text, tmp_path):
    (tmp_path / "chip.toml").write_text(text)
    with refused("nests too deeply: the limit is 100"):
        bitline.load_chip(tmp_path / "chip.toml")


def test_json_and_assembly_that_nest_too_deeply(cnn, tmp_path):
    (path := tmp_path / "deep.json").write_text('{"groups": ' + "[" * 100_000)
    with refused("recursion"):
        bitline.compile(cnn[0], "npu-edge", plan=path)
    with refused("recursion"):
        read_operator(path)
    for arguments in ("[" * 100_000, "-" * 100_000 + "1"):
        with refused("line 1.*nest"):
            assemble(f"QUEUE core={arguments}")


def test_too_many_cores():
    assert bitline.load_chip("npu-edge", {"mesh": [256, 256]}).cores == 65_536
    with refused("the limit is 65,536"):
        bitline.load_chip("npu-edge", {"mesh": [256, 256], "chips": 2})


@pytest.mark.parametrize(
    ("counts", "words"), [([4097, 4096], "the limit is 16,777,216"), ([1] * 17, "at most 16 deep")]
)
def test_too_many_rounds_of_loops(counts, words, programs):
    view = "shared.int8(base=0, shape=[1], strides=[1], at=[d0], size=[1])"
    lines = [f"LOOP count={count}" for count in counts] + [f"COPY dst={view}, src={view}"]
    code = assemble("\n".join(["QUEUE engine='load'", *lines, *["END"] * len(counts)]))
    with refused(words):
        bitline.Program(pack(replace(programs["npu-edge"]._binary, code=code), []))


def calling(levels, calls):
    """A model whose each function calls the one before so many times."""
    net, opsets = Network((1, 4)), [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    model = net.model(net.op(f"F{levels}", [net.input], (1, 4), domain="own"))
    model.opset_import.append(opsets[1])
    for level in range(1, levels + 1):
        kind, domain = (f"F{level - 1}", "own") if level > 1 else ("Relu", "")
        body = [helper.make_node(kind, [f"{i}"], [f"{i + 1}"], domain=domain) for i in range(calls)]
        own = helper.make_function("own", f"F{level}", ["0"], [f"{calls}"], body, opsets)
        model.functions.append(own)
    return model


def test_functions_that_nest_too_deeply_or_stand_for_too_many_nodes():
    assert read_onnx(calling(48, 1), {}).outputs[0].node.shape == (1, 4)
    with refused("nest more than 48 deep"):
        read_onnx(calling(49, 1), {})
    with refused(f"limit of {MAX_NODES:,} nodes"):
        read_onnx(calling(40, 2), {})


def test_too_many_nodes(cnn, tmp_path, monkeypatch):
    model = onnx.ModelProto.FromString(cnn[0].SerializeToString())
    model.graph.MergeFromString(b"\x0a\x00" * MAX_NODES)  # so many empty nodes
    with refused(f"limit of {MAX_NODES:,} nodes"):
        read_onnx(model, {})
    (tmp_path / "m.tflite").write_bytes(CASES["classifier-int8"]()[0])
    monkeypatch.setattr(tflite_model, "MAX_NODES", 2)
    with refused("nodes, and the limit is 2"):
        bitline.compile(tmp_path / "m.tflite", "npu-edge")


def test_loops_that_would_unroll_to_too_many_nodes_stay_on_the_host():
    def loop(name, x, inner):
        kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "x": TensorProto.FLOAT}
        ports = [helper.make_tensor_value_info(name + n, k, None) for n, k in kinds.items()]
        y = helper.make_tensor_value_info(inner.output[0], TensorProto.FLOAT, None)
        body = helper.make_graph([inner], name, ports, [ports[1], y])
        return helper.make_node("Loop", ["w0", "", x], [name], name, body=body)

    net = Network((1, 4))
    net.constant(np.int64(2000))
    net.nodes.append(loop("b", "x", loop("a", "bx", helper.make_node("Neg", ["ax"], ["y"]))))
    graph = read_onnx(net.model(("b", (1, 4))), {})
    (host,) = (node.op for node in graph.nodes if isinstance(node.op, Host))
    assert f"over {MAX_NODES:,} nodes" in host.ops[0].reason


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n.Relu(n.input(1, 4, declared=[1 << 20, 1 << 20])),
        lambda n: n.Expand(n.input(1, 1), [1 << 20, 1 << 20]),
        lambda n: n.Add(n.input(1), n.ConstantOfShape([1 << 20, 1 << 20])),
        lambda n: n.Add(n.input(1), n.Range(0.0, 1e12, 1.0)),
        lambda n: n.Reshape(n.input(1), [1] * 33),
    ],
)
def test_too_large_a_tensor(make):
    net = onnx_cases.Net()
    y = helper.make_tensor_value_info(make(net), TensorProto.FLOAT, None)
    graph = helper.make_graph(net.nodes, "large", net.inputs, [y], net.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    with refused("limit of 4,294,967,296 elements|33 axes, and the limit is 32"):
        bitline.compile(model, "npu-edge")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Node", {"inputs": 3}),
        ("Node", {"shape": [1, 2]}),
        ("Node", {"dtype": "conv0"}),
        ("Grid", {"scale": []}),
        ("Expr", {"fn": "mad"}),
        ("Window", {"size": 10**30}),
        ("Graph", {"inputs": []}),
    ],
)
def test_a_stored_graph_that_no_compiler_wrote(kind, fields, programs):
    program = programs["npu-edge"]
    info, plan, text, *rest = program._debug.blobs
    records = json.loads(text)
    [own for name, own in records if name == kind][-1].update(fields)
    with refused("debug section is malformed"):
        Debug([info, plan, json.dumps(records).encode(), *rest], program._binary).graph  # noqa: B018


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"scale": 0.5}, "wrong scale"),
        ({"scale": 0.0, "dtype": "int8"}, "wrong scale"),
        ({"scale": 0.5, "dtype": "int8", "zero": 1 << 70}, "wrong scale"),
        ({"shape": (-1, 3)}, "impossible shape"),
        ({"shape": (1 << 40, 1 << 40)}, "impossible shape"),
    ],
)
def test_a_port_that_no_model_has(fields, words, programs):
    binary = programs["npu-edge"]._binary
    with refused(words):
        bitline.Program(pack(replace(binary, inputs=(replace(binary.inputs[0], **fields),)), []))


@pytest.mark.parametrize(
    ("fields", "words"), [({"dtype": "\ud800"}, "not valid JSON"), ({"shape": [1] * 65}, "most 64")]
)
def test_an_operand_that_no_operator_has(fields, words, tmp_path):
    z = {"name": "z", "dtype": "int8", "shape": [1]} | fields
    (tmp_path / "op.json").write_text(json.dumps({"op_type": "A", "inputs": [], "outputs": [z]}))
    with refused(words):
        read_operator(tmp_path / "op.json")


def test_the_overlap_of_many_stages_is_found_a_few_at_a_time():
    boxes = [((n, n + 1),) for n in range(3000)]
    assert not overlap(boxes) and overlap([*boxes, boxes[-1]]) and overlap(boxes[:1] * 200_000)
