"""ONNX's own node tests."""

import onnx
import pytest
from onnx_cases import CASES
from onnx_conformance import MARK, PAGE, node_cases, outcomes, run_case, tables

from bitline.compiler.frontend.onnx import read_onnx, scope
from bitline.compiler.frontend.onnx.model import OLDEST_OPSET, subgraphs
from bitline.compiler.frontend.onnx.registry import NEWEST_OPSET, OPERATORS, Call

# Attributes that cannot change a result on the chip, by the reason.
HARMLESS = {
    "the shapes or another attribute say the same": "kernel_shape hidden_size spatial batch_axis",
    "the chip computes in float32": "stash_type precision",
    "the host has 8-bit floats and positions of maxima": "saturate round_mode storage_order",
    "only training uses them": "momentum ratio seed",
    "the Scan of opset 8 is left to the host": "directions",
}
# These read their attributes directly, or in no case that runs on the chip.
READ_ANOTHER_WAY = {"Clip", "Constant", "ConstantOfShape", "SequenceEmpty", "SplitToSequence"}


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for inner in subgraphs(node):
            yield from operators(inner)


@pytest.mark.long
@pytest.mark.parametrize("constants", [False, True])
def test_every_case_passes_or_is_refused_by_name(constants):
    seen = outcomes(constants)
    assert [outcome.case for outcome in seen if outcome.place == "wrong"] == []
    assert sum(outcome.place == "chip" for outcome in seen) > len(seen) / 2
    for case, outcome in zip(node_cases(), seen):
        if outcome.place == "refused":
            graph, (message,) = case.model.graph, outcome.reasons
            names = [f"'{port.name}'" for port in (*graph.input, *graph.output)]
            names += operators(graph)
            assert any(name in message for name in names), message
            assert "malformed" not in message


@pytest.mark.long
def test_the_manual_is_current():
    written = PAGE.read_text().partition(MARK)[2].lstrip()
    if f"onnx {onnx.__version__}:" not in written:
        pytest.skip("the manual gives the results of another release of onnx")
    assert written == tables(), "run python tests/onnx_conformance.py"


def test_every_attribute_is_read_or_harmless(monkeypatch):
    """Operators that share a function count as one."""
    on_chip = [case for case, x in zip(node_cases(), outcomes(True)) if x.place == "chip"]
    read, functions, lowered = set(), [], scope._lowered

    def noting_function(entry, call):
        functions.append(entry.function)
        try:
            return lowered(entry, call)
        finally:
            functions.pop()

    def noting_name(method):
        def noted(call, name, *rest):
            read.add((functions[-1], name))
            return method(call, name, *rest)

        return noted

    monkeypatch.setattr(scope, "_lowered", noting_function)
    monkeypatch.setattr(Call, "attribute", noting_name(Call.attribute))
    monkeypatch.setattr(Call, "listed", noting_name(Call.listed))
    by_attributes = {
        (node.op_type, *(a.name for a in node.attribute)): case
        for case in on_chip
        for node in case.model.graph.node
        if len(case.model.graph.node) == 1 and node.op_type in OPERATORS
    }
    for case in by_attributes.values():
        run_case(case, constants=True)
    for build in CASES.values():
        model, feed = build()
        read_onnx(model, {}, feed)
    harmless = " ".join(HARMLESS.values()).split()
    unread = {
        (kind, name)
        for kind in OPERATORS.keys() - READ_ANOTHER_WAY
        for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1)
        if onnx.defs.has(kind, opset)
        for name in onnx.defs.get_schema(kind, opset).attributes
        if name not in harmless and (OPERATORS[kind].function, name) not in read
    }
    assert unread == set()
