"""Small float graphs, and how far their integer graphs are from them."""

import numpy as np

from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.nodes import Graph, Port, with_unique_names
from bitline.compiler.graph.window import Window
from bitline.compiler.passes import simplify
from bitline.compiler.quant import quantize
from bitline.compiler.quant.check import violations

b = Builder("layer")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def graph_of(inputs, *outputs, simplified=True):
    graph = Graph(
        tuple(Port(x.name, x, x.dtype) for x in inputs),
        tuple(Port(f"y{i}", y, y.dtype) for i, y in enumerate(outputs)),
    )
    return simplify(graph) if simplified else with_unique_names(graph)


def source(name, *shape, dtype="float32", grid=None):
    return Builder(name).input(shape, dtype, grid)


def dense(name, x, outputs, gain=1.0, bias=0.3):
    inputs, layer = x.shape[-1], Builder(name)
    weights = normal(1, outputs, inputs, seed=len(name)) * gain / np.sqrt(inputs)
    return layer.contract(x, layer.constant(weights), layer.constant(normal(outputs) * bias))


def conv(name, x, outputs, groups=1, gains=1.0, stride=1):
    """3x3, padded. `gains` scales each output channel."""
    inputs, layer = x.shape[-1] // groups, Builder(name)
    weights = normal(outputs, 3, 3, inputs, seed=len(name)) / np.sqrt(9 * inputs)
    weights = (weights * np.reshape(gains, (-1, 1, 1, 1))).reshape(groups, -1, 3, 3, inputs)
    bias = layer.constant(normal(outputs) * 0.3 * gains)
    return layer.contract(x, layer.constant(weights), bias, [Window(3, stride, 1, 1, 1)] * 2)


def relu(x):
    return Builder(f"{x.name}.relu").clamp(x, 0, np.inf)


def products(graph):
    return [node for node in graph.nodes if isinstance(node.op, Contract | Product)]


def on_matrix_unit(graph):
    return all(x.dtype == "int8" for node in products(graph) for x in node.inputs[:2])


def lowered(graph, data, floats, **options):
    result = quantize(graph, data, floats=floats, **options)
    assert violations(result.graph, floats) == []
    return result


def errors(graph, data, floats, test=None, **options):
    """For each output, the root mean square of its error over that of its value."""
    integer = lowered(graph, data, floats, **options).graph
    wanted, got = (evaluate(g, test or data) for g in (graph, integer))
    return [
        np.linalg.norm(got[name].astype(float) - y) / max(np.linalg.norm(y.astype(float)), 1e-30)
        for name, y in wanted.items()
    ]
