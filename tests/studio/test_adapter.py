"""The debug adapter."""

import re

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import bitline


def first(lines, start):
    """Return the number, from 1, of the first line with an instruction."""
    return next(n for n, line in enumerate(lines, 1) if line.lstrip().startswith(start))


def two_products(a, b):
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["h"], name="first"),
        helper.make_node("Relu", ["h"], ["r"], name="relu"),
        helper.make_node("MatMul", ["r", "b"], ["y"], name="second"),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 8]) for name in "xy")
    weights = [numpy_helper.from_array(a, "a"), numpy_helper.from_array(b, "b")]
    graph = helper.make_graph(nodes, "two", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def test_a_breakpoint_on_a_layer_shows_the_right_values(debugging, tmp_path):
    a, b, x = np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32)
    program = bitline.compile(two_products(a, b), "npu-edge", calib=x)
    program.save(tmp_path / "two.blp")
    np.save(tmp_path / "x.npy", x)
    wishes = [{"name": "second"}, {"name": "secnod"}]
    debugging.request("setFunctionBreakpoints", breakpoints=wishes)  # before the launch
    debugging.request("launch", program="two.blp", input="x.npy", sample=3, cwd=str(tmp_path))
    good, bad = (debugging.event("breakpoint")["breakpoint"] for _ in wishes)
    assert good["verified"] and not bad["verified"] and "did you mean 'second'" in bad["message"]

    stop = debugging.go("configurationDone")
    assert (
        stop["hitBreakpointIds"] == [good["id"]] and "MATMUL of 'second'" in debugging.frame["name"]
    )
    threads = {x["id"]: x["name"] for x in debugging.request("threads")["threads"]}
    assert "matrix" in threads[stop["threadId"]]
    listing = debugging.request("source", **debugging.frame["source"])["content"].splitlines()
    assert "MATMUL" in listing[debugging.frame["line"] - 1]
    buffers = debugging.scope("Buffers")
    held, grid = (
        np.array(debugging.array(buffers["first"])),
        program._debug.graph.by_name["first"].grid,
    )
    wanted = np.maximum(x[3:4] @ a, 0)
    np.testing.assert_allclose(grid.dequantize(held), wanted, atol=0.02 * wanted.max())
    assert np.isnan(debugging.array(buffers["second"])).all()
    assert debugging.array(debugging.scope("Instruction")["x"]) == held[0].tolist()
    (row,) = debugging.children(buffers["first"]).values()
    assert [*debugging.children(row, start=2, count=2)] == ["[2]", "[3]"]
    assert "all as expected" in debugging.request("evaluate", expression="check first")["result"]

    watch = debugging.request("dataBreakpointInfo", name="second")
    debugging.request("setDataBreakpoints", breakpoints=[{"dataId": watch["dataId"]}])
    assert debugging.go("continue", threadId=1)["reason"] == "data breakpoint"
    debugging.go("stepOut", threadId=debugging.frame["id"])
    outputs = np.float32(debugging.array(debugging.scope("Outputs")["y"]))
    np.testing.assert_array_equal(outputs, program.run(x[3:4])["y"])
    debugging.request("continue", threadId=1)
    assert debugging.event("exited") == {"exitCode": 0}


def test_lines_steps_and_counters_in_a_file_of_the_user_s(debugging, tmp_path, built):
    lines = ["# Two more lines,", "# so that the listing's would be wrong.", *built["rram-mesh"]]
    (path := tmp_path / "mine.s").write_text("\n".join(lines))
    (other := tmp_path / "other.s").write_text("\n".join(built["npu-edge"]))
    assert 'lacks "input"' in debugging.response("launch", program="a.blp")["message"]
    assert "no such file" in debugging.response("launch", program="a.blp", input="b")["message"]
    assert not debugging.response("stepBack")["success"]
    launch = {"program": "rram-mesh.blp", "input": "data.npz", "ideal": True, "stopOnEntry": True}
    debugging.request("launch", cwd=str(tmp_path), **launch)

    def breaks(file, *numbers):
        wishes = [{"line": number} for number in numbers]
        return debugging.request("setBreakpoints", source={"path": str(file)}, breakpoints=wishes)[
            "breakpoints"
        ]

    line = first(lines, "MATMUL")
    assert not breaks(other, line)[0]["verified"]
    assert [x.get("line") for x in breaks(path, line - 1, 10**6)] == [line, None]
    assert debugging.go("configurationDone")["reason"] == "entry"
    assert {x["value"] for x in debugging.scope("Counters").values()} == {"0"}
    thread = debugging.go("continue", threadId=1)["threadId"]
    assert (debugging.frame["source"]["path"], debugging.frame["line"]) == (str(path), line)
    breaks(path)

    counter, value = re.search(
        r"signals=\[(c\d+)\((.*?)(, last=.*?)?\)[],]", lines[line - 1]
    ).group(1, 2)
    assert debugging.scope("Counters")[counter]["value"] == "0"
    assert debugging.go("next", threadId=thread)["threadId"] == thread
    signalled = eval(value, {"i0": 0, "i1": 0})
    assert debugging.request("evaluate", expression=counter)["result"] == str(signalled)

    def instructions_done():
        text = debugging.request("evaluate", expression="layers", context="repl")["result"]
        return sum(map(int, re.findall(r": (\d+) of", text)))

    before = instructions_done()
    assert debugging.go("stepIn", threadId=thread)["reason"] == "step"
    assert instructions_done() == before + 1


@pytest.mark.parametrize(("wait", "words"), [("", "unwritten"), (r"waits=[\2 >= 1], ", "deadlock")])
def test_a_fault_is_a_stop_at_its_line(debugging, tmp_path, built, wait, words):
    lines = built["npu-edge"]
    line = first(lines, "READ")
    lines[line - 1] = re.sub(r"waits=\[[^]]*\], (?=(signals=\[(c\d+)))", wait, lines[line - 1])
    (tmp_path / "bad.s").write_text("\n".join(lines))
    debugging.request("launch", program="bad.s", input="data.npz", cwd=str(tmp_path))
    stop = debugging.go("configurationDone")
    assert stop["reason"] == "exception" and words in stop["text"]
    assert (debugging.frame["source"]["name"], debugging.frame["line"]) == ("bad.s", line)
    assert (
        debugging.request("exceptionInfo", threadId=stop["threadId"])["description"] == stop["text"]
    )
    assert debugging.scope("Counters")
    debugging.request("continue", threadId=stop["threadId"])
    assert debugging.event("exited") == {"exitCode": 2}


def test_what_the_adapter_lacks_is_refused_and_not_advertised(debugging, tmp_path, built):
    assert not re.search("Condition|LogPoints|StepBack", " ".join(debugging.capabilities))
    debugging.request("launch", program="npu-edge.blp", input="data.npz", cwd=str(tmp_path))
    line = first(built["npu-edge"], "MATMUL")
    extras = {"condition": "c0 > 99", "hitCondition": "5", "logMessage": "here"}
    wishes = [{"line": line, key: text} for key, text in extras.items()]
    answer = debugging.request("setBreakpoints", source={"sourceReference": 1}, breakpoints=wishes)
    refused = [not x["verified"] and "not set" in x["message"] for x in answer["breakpoints"]]
    assert refused == [True] * 3

    debugging.request("configurationDone")
    assert "cannot be paused" in debugging.response("pause", threadId=1)["message"]
    assert debugging.event("stopped", "exited") == {"exitCode": 0}
    for command in "continue", "next", "stepIn", "stepOut":
        assert "has ended" in debugging.response(command, threadId=1)["message"]
    assert not [x for x in debugging.unread if x.get("event") in ("stopped", "exited")]
