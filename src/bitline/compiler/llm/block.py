"""The forward pass of every family, written once. A unit does the arithmetic.

One unit computes in NumPy, and the other emits a chip's instructions. Each keeps the residual
stream to itself.
"""

from collections.abc import Callable
from functools import partial
from math import pi
from typing import Protocol, TypeVar

from bitline.compiler.llm.config import STRIDES, Config, Layer

Value = TypeVar("Value")
GELU_LINEAR = 2 * (2 / pi) ** 0.5  # GELU's tanh form is x times the sigmoid of a cubic
GELU_CUBIC = 0.044715 * GELU_LINEAR
MASKED = -1e30  # a score that softmax turns into 0


class Unit(Protocol[Value]):
    def embed(self, is_encoder: bool) -> None:
        """Start the residual stream from tokens, with any learned positions."""

    def frames(self) -> Value:
        """Return the frames of a source of sound."""

    def windows(self, matrix: str, x: Value) -> Value:
        """Return the neighbouring frames that each result of a convolution takes, end to end."""

    def start_from(self, x: Value) -> None:
        """Start the encoder's residual stream from these values, with its learned positions."""

    def normalised(self, matrix: str) -> Value:
        """Return the residual stream at unit size, for the matrix that comes next."""

    def product(self, matrix: str, x: Value) -> Value: ...

    def activated(self, x: Value, activation: str, gated: bool) -> Value: ...

    def attended(self, layer: Layer, qkv: Value) -> Value:
        """Return self-attention's results, after any norms and rotations of the heads."""

    def memorise(self, layer: Layer, kv: Value) -> None:
        """Keep the keys and values of the source, for a layer's cross-attention."""

    def recalled(self, layer: Layer, queries: Value) -> Value:
        """Return cross-attention's results."""

    def mixed(
        self, layer: Layer, scores: Value, x: Value, expert: Callable[[str, Value], Value]
    ) -> Value:
        """Return the weighted sum of the experts that the router's scores choose."""

    def add(self, layer: Layer, branch: str, y: Value) -> None:
        """Add a branch's result to the residual stream, after any norm of its own."""

    def capped(self, scores: Value, cap: float) -> Value: ...


def _feed_forward(unit: Unit[Value], config: Config, name: str, x: Value) -> Value:
    hidden = unit.activated(unit.product(f"{name}.up", x), config.activation, config.gated)
    return unit.product(f"{name}.down", hidden)


def run_layer(unit: Unit[Value], config: Config, layer: Layer) -> None:
    def after_norm(kind: str) -> Value:
        return unit.product(f"{layer.name}.{kind}", unit.normalised(f"{layer.name}.{kind}"))

    def add_product(kind: str, x: Value) -> None:
        unit.add(layer, kind, unit.product(f"{layer.name}.{kind}", x))

    add_product("out", unit.attended(layer, after_norm("qkv")))
    if layer.crosses:
        add_product("cross_out", unit.recalled(layer, after_norm("cross_q")))
    if layer.experts:
        x = unit.normalised(f"{layer.name}.router")
        scores = unit.product(f"{layer.name}.router", x)
        unit.add(
            layer, "experts", unit.mixed(layer, scores, x, partial(_feed_forward, unit, config))
        )
    else:
        x = unit.normalised(f"{layer.name}.up")
        unit.add(layer, "down", _feed_forward(unit, config, layer.name, x))


def encode(unit: Unit[Value], config: Config) -> None:
    """Read the source, and leave each layer of the decoder its keys and values."""
    if config.mel_bins:
        x = unit.frames()
        for name in STRIDES:
            x = unit.activated(unit.product(name, unit.windows(name, x)), "gelu", gated=False)
        unit.start_from(x)
    else:
        unit.embed(is_encoder=True)
    for layer in config.encoder_layers:
        run_layer(unit, config, layer)
    memory = unit.normalised(f"{config.layers[0].name}.cross_kv")
    for layer in config.layers:
        unit.memorise(layer, unit.product(f"{layer.name}.cross_kv", memory))


def decode(unit: Unit[Value], config: Config) -> Value:
    """Return the scores of the token that follows each token."""
    unit.embed(is_encoder=False)
    for layer in config.layers:
        run_layer(unit, config, layer)
    scores = unit.product("head", unit.normalised("head"))
    return unit.capped(scores, config.softcap) if config.softcap else scores


def forward(unit: Unit[Value], config: Config) -> Value:
    if config.encoder_layers:
        encode(unit, config)
    return decode(unit, config)
