"""ONNX's own node tests against the importer, and the manual's tables of the results.

`python tests/onnx_conformance.py` writes the tables into docs/operators.md.
"""

import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from bitline.compiler.frontend.onnx import read_onnx
from bitline.compiler.frontend.onnx.host import DRAWS
from bitline.compiler.frontend.onnx.registry import OPERATORS
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.host import Host
from bitline.compiler.passes import simplify
from bitline.errors import BitlineError

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
MARK = "<!-- From here on, this page is written by tests/onnx_conformance.py. -->\n"
PLACES = ("chip", "host", "refused")


@dataclass(frozen=True)
class Outcome:
    case: str
    operator: str  # empty for a case of several nodes
    place: str  # one of PLACES, or "wrong"
    reasons: tuple[str, ...] = ()


def host_ops(graph):
    return [op for node in graph.nodes if isinstance(node.op, Host) for op in node.op.ops]


def outputs_of(graph, feed):
    """For one sample, with inputs and outputs in the model's own types."""
    real = {}
    for port in graph.inputs:
        x = np.asarray(feed[port.name])
        real[port.name] = (port.grid.dequantize(x) if port.grid else x)[None]
    values = evaluate(graph, real)
    results = {}
    for port in graph.outputs:
        y = values[port.name][0, ...]
        results[port.name] = (port.grid.quantize(y) if port.grid else y).astype(port.dtype)
    return results


@cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases()


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _with_constants(model, feed):
    """All inputs but the first become weights, as shapes and scales are in real models."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for name, value in list(feed.items())[1:]:
        if isinstance(value, np.ndarray):
            copy.graph.initializer.append(numpy_helper.from_array(value, name))
    return copy


def _agrees(found, expected, case):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    # Sums that cancel keep the rounding of their largest terms, which the cases do not allow for.
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0).item()
    rounding = 2e-3 if expected.dtype == np.float16 else 1e-6
    return np.allclose(found, expected, case.rtol, case.atol + rounding * largest, equal_nan=True)


def run_case(case, constants):
    ports, nodes = case.model.graph, case.model.graph.node
    operator = nodes[0].op_type if len(nodes) == 1 and "expanded" not in case.name else ""
    inputs, expected = ([_array(x) for x in side] for side in case.data_sets[0])
    feed = {port.name: x for port, x in zip(ports.input, inputs)}
    model = _with_constants(case.model, feed) if constants else case.model
    shapes = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)}
    shapes = dict(list(shapes.items())[:1]) if constants else shapes
    try:
        graph = simplify(read_onnx(model, shapes))
        found = list(outputs_of(graph, feed).values())
    except BitlineError as error:
        return Outcome(case.name, operator, "refused", (str(error),))
    reasons = tuple(dict.fromkeys(op.reason for op in host_ops(graph)))
    if DRAWS in reasons:  # only the shapes and the types are defined
        found, expected = ([np.zeros_like(y) for y in side] for side in (found, expected))
    right = len(found) == len(expected) and all(_agrees(*p, case) for p in zip(found, expected))
    return Outcome(case.name, operator, PLACES[bool(reasons)] if right else "wrong", reasons)


@cache
def outcomes(constants):
    return [run_case(case, constants) for case in node_cases()]


def tables():
    lines = [
        f"Results with onnx {onnx.__version__}:",
        "",
        "| Inputs | Cases | Chip | Host | Refused | Wrong |",
        "|---|---|---|---|---|---|",
    ]
    for title, constants in (("All at run time", False), ("All but the first constant", True)):
        counts = Counter(outcome.place for outcome in outcomes(constants))
        cells = " | ".join(str(counts[place]) for place in (*PLACES, "wrong"))
        lines.append(f"| {title} | {counts.total()} | {cells} |")
    by_operator = defaultdict(list)
    for outcome in outcomes(True):
        by_operator[outcome.operator].append(outcome)
    del by_operator[""]
    lines += ["", "## Operators", "", *_operator_rows(by_operator)]
    others = sorted(OPERATORS.keys() - by_operator.keys())
    lines += ["", "These have no node test of their own, and run on the chip:", ""]
    return "\n".join([*lines, ", ".join(f"`{kind}`" for kind in others) + ".", ""])


def _operator_rows(by_operator):
    plain = sorted(k for k, seen in by_operator.items() if {x.place for x in seen} == {"chip"})
    yield "With all inputs but the first constant, every case of these runs on the chip:"
    yield ""
    yield ", ".join(f"`{kind}`" for kind in plain) + "."
    yield ""
    yield "| Operator | Chip | Host | Refused | Why on the host |"
    yield "|---|---|---|---|---|"
    for kind in sorted(by_operator.keys() - plain):
        seen = by_operator[kind]
        counts = " | ".join(str(sum(x.place == place for x in seen)) for place in PLACES)
        reasons = sorted({reason for x in seen if x.place == "host" for reason in x.reasons})
        yield f"| `{kind}` | {counts} | {'; '.join(reasons)} |"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n" + tables())
