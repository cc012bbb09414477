"""The samples that calibration runs, where the user's are missing or leave something out."""

from collections.abc import Mapping

import numpy as np

from bitline._types import Array
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.nodes import Graph, Node, Port

_MADE_UP_SAMPLES = 2
_STATE_ROUNDS = 8


def made_up(graph: Graph) -> dict[str, Array]:
    random = np.random.default_rng(0)

    def values(node: Node) -> Array:
        shape = (_MADE_UP_SAMPLES, *node.shape)
        if node.grid:
            limits = np.iinfo(node.grid.dtype)
            return node.grid.dequantize(random.integers(limits.min, limits.max, shape))
        if node.dtype == "float32":
            return random.standard_normal(shape, np.float32)
        # Bytes are likely to be pixels, and anything wider an index, for which only 0 is safe.
        count = {"bool": 2, "uint8": 256, "int8": 256}.get(node.dtype, 1)
        return random.integers(0, count, shape).astype(node.dtype)

    return {port.name: values(port.node) for port in graph.inputs}


def states(graph: Graph) -> dict[Port, Port]:
    """Inputs that look like a recurrent state, each with the output that would feed it.

    The first float input is taken for the signal itself.
    """
    free = [port for port in graph.outputs if port.node.dtype == "float32"]
    pairs = {}
    for port in [port for port in graph.inputs if port.node.dtype == "float32"][1:]:
        if twin := next((out for out in free if out.node.shape == port.node.shape), None):
            free.remove(twin)
            pairs[port] = twin
    return pairs


def with_states(graph: Graph, data: Mapping[str, Array]) -> Mapping[str, Array]:
    """The data, with states that are all zeros replaced by what the model makes of the samples.

    Each sample gets the state that the few before it leave, as if they were frames of a stream.
    """
    blank = {a.name: b.name for a, b in states(graph).items() if not data[a.name].any()}
    for _ in range(_STATE_ROUNDS if blank else 0):
        outputs = evaluate(graph, data)
        data = dict(data)
        for name, source in blank.items():
            data[name] = np.roll(np.nan_to_num(outputs[source], posinf=0, neginf=0), 1, axis=0)
    return data
