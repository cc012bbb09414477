"""The meaning of a decoder, in NumPy, with no cache. Calibration and `verify` use it."""

from collections.abc import Callable

import numpy as np
from scipy.special import erf, expit

from bitline._base.types import Array
from bitline.compiler.llm import weights
from bitline.compiler.llm.config import Config
from bitline.compiler.llm.source import ModelFiles

Apply = Callable[[str, Array], Array]  # a matrix by its name, to inputs [..., inputs]
GELU_LINEAR = 2 * (2 / np.pi) ** 0.5  # x times the sigmoid of a cubic is GELU's tanh form
GELU_CUBIC = 0.044715 * GELU_LINEAR
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": lambda x: x * (erf(x * 0.5**0.5) + 1) / 2,
    "gelu_tanh": lambda x: x * expit(x * (GELU_LINEAR + GELU_CUBIC * x * x)),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * expit(x),
}


def _normalised(config: Config, x: Array) -> Array:
    x = x - x.mean(axis=-1, keepdims=True) if config.centres else x
    return np.asarray(x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + config.epsilon))


def _attended(config: Config, qkv: Array) -> Array:
    """Return causal self-attention's results, given the outputs of the matrix `qkv`."""
    windows, count = qkv.shape[:2]
    heads = qkv.reshape(windows, count, config.kv_heads, -1, config.head_width).transpose(
        0, 2, 3, 1, 4
    )
    turned, values = heads[:, :, :-1], heads[:, :, -1:]
    if config.frequencies:
        cos, sin = weights.rotations(config.frequencies, count).swapaxes(0, 1)
        turned = turned * cos + np.roll(turned, config.head_width // 2, axis=-1) * sin
    scores = turned[:, :, :-1] @ turned[:, :, -1:].swapaxes(3, 4)
    scores += np.triu(np.full((count, count), -np.inf, np.float32), 1)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = powers @ values / powers.sum(axis=-1, keepdims=True)
    return np.asarray(mixed.transpose(0, 3, 1, 2, 4).reshape(windows, count, -1))


def forward(source: ModelFiles, tokens: Array, apply: Apply) -> Array:
    """Return the scores [windows, tokens, vocabulary] for tokens [windows, tokens]."""
    config, x = source.config, weights.embeddings(source)[tokens]
    if not config.frequencies:
        x = x + weights.learned_positions(source, tokens.shape[1])
    for layer in range(config.layers):
        qkv = apply(f"layer{layer}.qkv", _normalised(config, x))
        x = x + apply(f"layer{layer}.out", _attended(config, qkv))
        up, act = apply(f"layer{layer}.up", _normalised(config, x)), _ACTIVATIONS[config.activation]
        x = x + apply(
            f"layer{layer}.down", act(up[..., ::2]) * up[..., 1::2] if config.gated else act(up)
        )
    return apply("head", _normalised(config, x))


def in_floats(source: ModelFiles) -> Apply:
    """Return the function that applies the model's matrices as they are, unquantized."""

    def apply(name: str, x: Array) -> Array:
        dense = weights.matrix(source, name)
        y = x.reshape(-1, x.shape[-1]) @ dense.weights.T + dense.bias
        return np.asarray(y.reshape(*x.shape[:-1], -1))

    return apply
