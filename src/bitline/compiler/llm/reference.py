"""The unit that computes a model in NumPy, with no cache. Calibration and `verify` use it.

Values are [streams, windows, tokens, width]. Streams are runs of the same texts, which a subclass
may give different errors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import erf, expit, softmax

from bitline._base.types import Array
from bitline.compiler.llm import block, tables, weights
from bitline.compiler.llm.block import GELU_CUBIC, GELU_LINEAR, MASKED
from bitline.compiler.llm.config import SHARED, STRIDES, TAPS, Layer
from bitline.compiler.llm.rope import rotations
from bitline.compiler.llm.source import ModelFiles

_LEAST_TOKENS = 32  # that each expert meets, chosen or not, so that it can be calibrated
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * (erf(x * 0.5**0.5) + 1) / 2,
    "gelu_tanh": lambda x: x * expit(x * (GELU_LINEAR + GELU_CUBIC * x * x)),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
}


@dataclass(frozen=True)
class Texts:
    tokens: Array  # [windows, tokens]
    sources: Array | None = (
        None  # for each window, the encoder's tokens or its frames [frames, bins]
    )

    def first(self, windows: int, tokens: int | None = None) -> "Texts":
        sources = None if self.sources is None else self.sources[:windows]
        return Texts(self.tokens[:windows, :tokens], sources)


def _by_head(layer: Layer, x: Array) -> Array:
    """Return [streams, windows, groups, heads of a group, tokens, head]."""
    return np.moveaxis(x.reshape(*x.shape[:3], layer.kv_heads, -1, layer.head_width), 2, 4)


def _mixed_values(queries: Array, keys: Array, values: Array, added: Array | float) -> Array:
    mixed = np.empty(queries.shape, np.float32)
    for text in np.ndindex(queries.shape[:2]):  # one at a time, since the scores are large
        scores = queries[text] @ keys[text].swapaxes(2, 3)
        scores += added
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed[text] = scores @ values[text] / scores.sum(axis=-1, keepdims=True)
    return np.moveaxis(mixed, 4, 2).reshape(*queries.shape[:2], queries.shape[4], -1)


class Floats:
    """This is a `block.Unit` that applies the model's matrices as they are."""

    def __init__(self, source: ModelFiles, texts: Texts, streams: int = 1) -> None:
        self.source, self.config, self.texts, self.streams = source, source.config, texts, streams
        self.residual = np.zeros(0, np.float32)
        self._memory: dict[Layer, Array] = {}

    def run(self) -> Array:
        return block.forward(self, self.config)

    def product(self, matrix: str, x: Array) -> Array:
        return weights.matrix(self.source, matrix)(x)

    def meet(self, attention: str, layer: Layer, queries: Array, keys: Array) -> None:
        """A subclass may look here at the queries and keys that are about to be multiplied."""

    @cached_property
    def _embeddings(self) -> Array:
        return weights.embeddings(self.source)

    def _start(self, x: Array, is_encoder: bool) -> None:
        if self.config.positioning == "learned":
            x = x + tables.learned_positions(self.source, is_encoder)[: x.shape[-2]]
        self.residual = np.broadcast_to(x, (self.streams, *x.shape[-3:]))

    def embed(self, is_encoder: bool) -> None:
        tokens = self.texts.sources if is_encoder else self.texts.tokens
        self._start(self._embeddings[tokens], is_encoder)

    def frames(self) -> Array:
        assert self.texts.sources is not None
        return np.broadcast_to(self.texts.sources, (self.streams, *self.texts.sources.shape))

    def windows(self, matrix: str, x: Array) -> Array:
        count, padded = x.shape[2], np.pad(x, ((0, 0), (0, 0), (1, 1), (0, 0)))
        taps = [padded[:, :, tap : tap + count : STRIDES[matrix]] for tap in range(TAPS)]
        return np.concatenate(taps, axis=-1)

    def start_from(self, x: Array) -> None:
        self._start(x, is_encoder=True)

    def _at_unit_size(self, x: Array) -> Array:
        return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + self.config.epsilon))

    def normalised(self, matrix: str) -> Array:
        x = self.residual
        return self._at_unit_size(
            x - x.mean(-1, keepdims=True) if self.config.norm == "layer" else x
        )

    def activated(self, x: Array, activation: str, gated: bool) -> Array:
        function = _ACTIVATIONS[activation]
        return function(x[..., ::2]) * x[..., 1::2] if gated else function(x)

    def _added_to_scores(self, layer: Layer, count: int) -> Array:
        distances = np.subtract.outer(np.arange(count), np.arange(count))
        is_seen = layer.is_encoder | (distances >= 0) & (distances < (layer.window or count))
        added = np.where(is_seen, np.float32(0), np.float32(MASKED))
        if self.config.positioning != "relative":
            return added
        biases = tables.distance_biases(self.source, layer.is_encoder, count)
        places = distances + count - 1 if layer.is_encoder else np.maximum(distances, 0)
        return np.asarray(added + biases[:, None, places])

    def attended(self, layer: Layer, qkv: Array) -> Array:
        heads, count = _by_head(layer, qkv), qkv.shape[2]
        turned, values = heads[:, :, :, :-1].copy(), heads[:, :, :, -1:]
        if self.config.has_head_norms:
            turned = self._at_unit_size(turned) * tables.head_gains(self.source, layer)[:, None]
        if rope := layer.rope:
            cos, sin = rotations(rope, count, count > rope.long_from).swapaxes(0, 1)
            part = turned[..., : cos.shape[1]]
            part[:] = part * cos + np.roll(part, len(rope.frequencies), axis=-1) * sin
        queries, keys = turned[:, :, :, :-1], turned[:, :, :, -1:]
        self.meet(f"{layer.name}.attention", layer, queries, keys)
        return _mixed_values(queries, keys, values, self._added_to_scores(layer, count))

    def memorise(self, layer: Layer, kv: Array) -> None:
        self._memory[layer] = _by_head(layer, kv)

    def recalled(self, layer: Layer, queries: Array) -> Array:
        keys, values = np.split(self._memory[layer], 2, axis=3)
        queries = _by_head(layer, queries)
        self.meet(f"{layer.name}.cross_attention", layer, queries, keys)
        return _mixed_values(queries, keys, values, 0.0)

    def mixed(
        self, layer: Layer, scores: Array, x: Array, expert: Callable[[str, Array], Array]
    ) -> Array:
        experts = layer.experts
        assert experts
        chances = softmax(scores[..., : experts.count], axis=-1)
        places = np.argsort(np.argsort(-scores[..., : experts.count], kind="stable"))
        shares = chances * (places < experts.chosen)
        if experts.renormalises:
            shares /= shares.sum(axis=-1, keepdims=True)
        total = np.zeros(x.shape, np.float32)
        if experts.shared_hidden:
            total += expit(scores[..., -1:]) * expert(layer.expert_name(SHARED), x)
        for number in range(experts.count):
            is_met = (places[..., number] < experts.chosen).any(axis=0)
            is_met.ravel()[: max(_LEAST_TOKENS - int(is_met.sum()), 0)] = True
            y = expert(layer.expert_name(number), x[:, is_met][:, None])[:, 0]
            total[:, is_met] += shares[..., number][:, is_met, None] * y
        return total

    def add(self, layer: Layer, branch: str, y: Array) -> None:
        if self.config.has_post_norms:
            y = self._at_unit_size(y) * tables.branch_gains(self.source, layer, branch)
        self.residual = self.residual + y

    def capped(self, scores: Array, cap: float) -> Array:
        return np.asarray(cap * np.tanh(scores / cap))


def float_scores(source: ModelFiles, texts: Texts) -> Array:
    """Return the model's scores, as [windows, tokens, vocabulary]."""
    return np.asarray(Floats(source, texts).run()[0])


def centred_error(got: Array, wanted: Array) -> float:
    """Return the error of scores about each token's mean, which a softmax ignores."""
    got, wanted = (y - y.mean(axis=-1, keepdims=True) for y in (got, wanted))
    return float(np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) + 1e-30))
