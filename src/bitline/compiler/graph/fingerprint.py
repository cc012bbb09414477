"""A few numbers for each layer's constants, by which `verify` can tell that a model has changed."""

import numpy as np

from bitline.compiler.graph.nodes import Graph

Fingerprints = dict[str, tuple[float, ...]]
_BUCKETS = 4


def fingerprints(graph: Graph) -> Fingerprints:
    """Return sums of each layer's constants, taken with seeded random signs.

    Unlike a digest, they hardly move when the last bits of floats do.
    """
    by_layer = {}
    for node in graph.nodes:
        sums: list[float] = []
        for x in (x for x in node.inputs if x.is_constant and x.size):
            values = np.nan_to_num(np.ravel(x.data).astype(np.float32), posinf=0, neginf=0)
            signs = np.random.default_rng(0).integers(2, size=x.size, dtype=np.int8) * 2 - 1
            parts = np.array_split(values * signs, _BUCKETS)
            sums += [float(part.sum(dtype=np.float64)) for part in parts]
        if sums:
            by_layer[node.name] = tuple(sums)
    return by_layer
