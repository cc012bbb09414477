"""ONNX's own node tests."""

import onnx
import pytest
from onnx_conformance import MARK, PAGE, node_cases, outcomes, tables

from bitline.compiler.frontend.onnx.model import subgraphs


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for inner in subgraphs(node):
            yield from operators(inner)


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


def test_the_manual_is_current():
    written = PAGE.read_text().partition(MARK)[2].lstrip()
    if f"onnx {onnx.__version__}:" not in written:
        pytest.skip("the manual gives the results of another release of onnx")
    assert written == tables(), "run python tests/onnx_conformance.py"
