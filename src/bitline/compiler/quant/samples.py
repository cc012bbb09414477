"""The samples that calibration runs, where the user's are missing or leave something out."""

from collections.abc import Mapping

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.nodes import Graph, Node, Port
from bitline.errors import BitlineError

_MADE_UP_SAMPLES = 2
_STATE_ROUNDS = 8
_MOST_COLOURS = 4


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


def silence(graph: Graph, data: Mapping[str, Array]) -> dict[str, Array]:
    """Return one sample whose real inputs are all zero. Its other inputs are the first sample's."""
    first = {port.name: data[port.name][:1] for port in graph.inputs}
    return {name: np.zeros_like(x) if x.dtype.kind == "f" else x for name, x in first.items()}


def with_extra(data: Mapping[str, Array], extra: Mapping[str, Array] | None) -> Mapping[str, Array]:
    if extra is None:
        return data
    return {name: np.concatenate([data[name], x]) for name, x in extra.items()}


def refuse_constant(graph: Graph, data: Mapping[str, Array]) -> None:
    """Refuse data that shows nothing of the ranges that real inputs will have.

    An input beside the signal, such as a mask, a state or a sample rate, may well be constant.
    """
    free = [port for port in graph.inputs if port.fixed is None and data[port.name].size > 1]
    blank = [port for port in free if is_blank(data[port.name])]
    if blank and (blank == free or (blank[0] is free[0] and _is_signal(blank[0], data))):
        name = blank[0].name
        values = np.unique(data[name][0])
        found = f"is {values[0]:g} everywhere" if len(values) == 1 else "is one blank image"
        raise BitlineError(
            f"the calibration data for '{name}' {found}, which shows nothing of the ranges that "
            "real inputs have: give samples like those that the model will meet, or --calib random"
        )


def _is_signal(port: Port, data: Mapping[str, Array]) -> bool:
    """A float input that is 1 everywhere is taken for a mask."""
    return port.node.dtype == "float32" and not (data[port.name] == 1).all()


def is_blank(samples: Array) -> bool:
    """Tell whether all values are equal, or are so in each colour of one repeated image."""
    if samples.size <= 1 or samples.min() == samples.max():
        return samples.size > 1
    image = np.squeeze(samples[0])
    if image.ndim != 3 or min(image.shape[0], image.shape[-1]) > _MOST_COLOURS:
        return False
    by_colour = image if image.shape[0] <= _MOST_COLOURS else np.moveaxis(image, -1, 0)
    is_flat = (by_colour == by_colour[:, :1, :1]).all()
    return bool(is_flat and (samples == samples[0]).all())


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
