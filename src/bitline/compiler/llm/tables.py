"""A model's float constants besides its matrices: positions, and gains that cannot be folded."""

from math import log

import numpy as np

from bitline._base.types import Array
from bitline.compiler.llm.config import Config, Layer
from bitline.compiler.llm.source import ModelFiles
from bitline.compiler.llm.tensor_names import modules
from bitline.compiler.llm.weights import norm_gain


def learned_positions(source: ModelFiles, is_encoder: bool) -> Array:
    config = source.config
    (name,) = modules(config, "positions", is_encoder)
    count = config.source_positions if is_encoder else config.positions
    return source.tensor(f"{name}.weight", (count, config.width))


def _buckets(config: Config, distances: Array, is_encoder: bool) -> Array:
    """Return the bucket of each distance from a query back to a key.

    Near distances have one each, and far ones share them by the logarithm. An encoder has half of
    its buckets for the keys that lie ahead.
    """
    count, farthest = config.buckets
    count //= 2 if is_encoder else 1
    exact, sizes = count // 2, np.abs(distances)
    # In float32, as transformers has it, since some distances lie on the edge of two buckets.
    ratios = np.maximum(sizes, exact).astype(np.float32) / np.float32(exact)
    shares = np.log(ratios.astype(np.float64)).astype(np.float32) / np.float32(
        log(farthest / exact)
    )
    far = np.minimum(exact + (shares * np.float32(count - exact)).astype(int), count - 1)
    return np.asarray(np.where(sizes < exact, sizes, far) + count * (distances < 0))


def distance_biases(source: ModelFiles, is_encoder: bool, length: int) -> Array:
    """Return [heads, distances], which is added to the scores.

    A decoder's distances start at 0, and an encoder's at 1 - `length`.
    """
    config = source.config
    (name,) = modules(config, "buckets", is_encoder)
    heads = (config.encoder_layers if is_encoder else config.layers)[0].heads
    table = source.tensor(f"{name}.weight", (config.buckets[0], heads))
    distances = np.arange(1 - length if is_encoder else 0, length)
    return np.ascontiguousarray(table[_buckets(config, distances, is_encoder)].T)


def head_gains(source: ModelFiles, layer: Layer) -> Array:
    """Return [group + 1, head]: what multiplies a group's normalised queries, and its key."""
    queries, key = (norm_gain(source, x, layer, layer.head_width) for x in ("q_norm", "k_norm"))
    return np.stack([*[queries * np.float32(layer.score_gain)] * layer.group, key])


def branch_gains(source: ModelFiles, layer: Layer, branch: str) -> Array:
    """Return what multiplies the normalised result of `out` or `down`."""
    return norm_gain(source, f"{branch}_norm", layer, source.config.width)
