"""The reference meaning of a graph, in NumPy.

Every array here has a leading axis of samples, which is 1 long for a constant.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.arithmetic import compute
from bitline.compiler.graph.custom import Custom
from bitline.compiler.graph.host import Host, Result
from bitline.compiler.graph.nodes import NO_CLAMP, Graph, Node
from bitline.compiler.graph.op import Input, Map
from bitline.data.host import run_segment, stack_samples

_CHUNK_ELEMENTS = 1 << 22  # of the largest tensor; a convolution's patches are some ten times it


def _aligned(value: Array, rank: int) -> Array:
    """Return with axes of length 1 after the samples, so that the rest line up with the
    output's.
    """
    return value.reshape(len(value), *(1,) * (rank + 1 - value.ndim), *value.shape[1:])


def _evaluate_host(op: Host, inputs: Sequence[Array]) -> Array:
    """Run a host segment. The result holds, for each sample, the list of its outputs."""
    results = np.empty(max((len(x) for x in inputs), default=1), object)
    for sample in range(len(results)):
        arguments = [x[sample % len(x), ...] for x in inputs]
        results[sample] = (
            op.run(arguments) if isinstance(op, Custom) else run_segment(op.model, arguments)
        )
    return results


def evaluate_node(node: Node, inputs: Sequence[Array]) -> Array:
    """Return a node's value, given the values of its inputs."""
    if isinstance(node.op, Host):
        return _evaluate_host(node.op, [real_value(*pair) for pair in zip(node.inputs, inputs)])
    if isinstance(node.op, Result):
        # The host converts to and from the grids of integer nodes, as it does for ports.
        dtype = "float32" if node.grid else node.dtype
        value = stack_samples([outputs[node.op.index].astype(dtype) for outputs in inputs[0]])
        return value if -1 in node.shape else input_value(node, value)
    if node.is_constant:
        return node.data[None].astype(node.dtype, copy=False)
    with np.errstate(all="ignore"):
        result = None if isinstance(node.op, Map) else node.op.evaluate(inputs)
    if node.epilogue is not None:
        result = compute(node.epilogue, [_aligned(x, len(node.shape)) for x in inputs], result)
    assert result is not None
    return _finish(node, np.broadcast_to(result, (len(result), *node.shape)))


def _finish(node: Node, value: Array) -> Array:
    """Apply the node's clamp, its rounding and its type to a computed value."""
    if node.clamp != NO_CLAMP:
        value = np.clip(value, *node.clamp)
    if node.grid and node.dtype == "float32":
        value = node.grid.dequantize(node.grid.quantize(value))
    return value.astype(node.dtype, copy=False)


def input_value(node: Node, real: Array) -> Array:
    """Return what an input node holds for these real values, quantizing them if need be."""
    return (
        node.grid.quantize(real) if node.grid and node.dtype != "float32" else _finish(node, real)
    )


def real_value(node: Node, value: Array) -> Array:
    """Return the real numbers that a node's value stands for."""
    if not node.grid or node.dtype == "float32":
        return value
    return replace(node.grid, axis=node.grid.axis + 1).dequantize(value)  # past the samples


def trace(graph: Graph, inputs: Mapping[str, Array]) -> Iterator[tuple[Node, Array]]:
    """Return each node with its value, given real inputs. A value is dropped after its last use."""
    values = {port.node: input_value(port.node, inputs[port.name]) for port in graph.inputs}
    for node in graph.nodes:
        if not isinstance(node.op, Input):
            values[node] = evaluate_node(node, [values[source] for source in node.inputs])
        yield node, values[node]
        for source in set(node.inputs):
            if graph.users[source][-1] is node:
                del values[source]


def chunks(graph: Graph, inputs: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Return the samples, cut into parts small enough to evaluate at once."""
    largest = max((node.size for node in graph.nodes if not node.is_constant), default=1)
    step = max(1, _CHUNK_ELEMENTS // max(largest, 1))
    count = max((len(x) for x in inputs.values()), default=1)
    return [{k: x[i : i + step] for k, x in inputs.items()} for i in range(0, count, step)]


def evaluate(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return the real values of the outputs, for real inputs by port name."""
    parts: dict[str, list[Array]] = {port.name: [] for port in graph.outputs}
    for chunk in chunks(graph, inputs):
        count = max((len(x) for x in chunk.values()), default=1)
        values = {node: value for node, value in trace(graph, chunk) if node in graph.results}
        for port in graph.outputs:
            value = real_value(port.node, values[port.node])
            parts[port.name] += [value[sample % len(value)] for sample in range(count)]
    return {name: stack_samples([np.asarray(x) for x in part]) for name, part in parts.items()}
