"""A decoder's float weights, in one form for both families.

A norm's gain and bias are folded into the matrix after it. The outputs of `qkv` come group by
group: a group's queries, already scaled, then its key, then its value. Those of a gated `up`
alternate between a gate and its value.
"""

from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.compiler.llm.source import Source
from bitline.compiler.llm.tensor_names import is_expected


@dataclass(frozen=True)
class Dense:
    weights: Array  # [outputs, inputs]
    bias: Array


def _stored(source: Source, name: str, outputs: int, inputs: int) -> Dense:
    """GPT-2 keeps its matrices transposed."""
    flip = -1 if source.config.family == "gpt2" and name.startswith("h.") else 1
    weights = source.tensor(f"{name}.weight", (outputs, inputs)[::flip])
    has_bias = is_expected(source.config, f"{name}.bias")
    bias = source.tensor(f"{name}.bias", (outputs,)) if has_bias else np.zeros(outputs, np.float32)
    return Dense(weights.T if flip < 0 else weights, bias)


def _after_norm(source: Source, norm: str, dense: Dense) -> Dense:
    shape, bias = (source.config.width,), dense.bias
    if source.config.centres:
        bias = bias + dense.weights @ source.tensor(f"{norm}.bias", shape)
    return Dense(dense.weights * source.tensor(f"{norm}.weight", shape), bias)


def _interleaved(parts: list[Dense], groups: int) -> Dense:
    """Each part's outputs are cut into so many groups, which then take turns."""
    inputs = parts[0].weights.shape[1]
    weights = np.concatenate([x.weights.reshape(groups, -1, inputs) for x in parts], axis=1)
    bias = np.concatenate([x.bias.reshape(groups, -1) for x in parts], axis=1)
    return Dense(weights.reshape(-1, inputs), bias.ravel())


def _qkv(source: Source, layer: int) -> Dense:
    c = source.config
    if c.family == "gpt2":
        joined = _stored(source, f"h.{layer}.attn.c_attn", *c.shape("qkv"))
        parts = [*map(Dense, np.split(joined.weights, 3), np.split(joined.bias, 3))]
    else:
        parts = [
            _stored(source, f"layers.{layer}.self_attn.{name}_proj", heads * c.head_width, c.width)
            for name, heads in zip("qkv", (c.heads, c.kv_heads, c.kv_heads))
        ]
    gain = c.score_gains[layer]
    queries = Dense(parts[0].weights * gain, parts[0].bias * gain)
    return _interleaved([queries, *parts[1:]], c.kv_heads)


def _by_token(source: Source, is_head: bool) -> Dense:
    """Tied embeddings and head may be stored under the name of either.

    If both are stored, each is used as it is, since transformers then unties them.
    """
    table = "wte" if source.config.family == "gpt2" else "embed_tokens"
    name, other = ("lm_head", table) if is_head else (table, "lm_head")
    if source.config.tied and not source.has(f"{name}.weight") and source.has(f"{other}.weight"):
        name = other
    return _stored(source, name, *source.config.shape("head"))


def embeddings(source: Source) -> Array:
    return _by_token(source, is_head=False).weights


def learned_positions(source: Source, context: int) -> Array:
    return source.tensor("wpe.weight", (source.config.positions, source.config.width))[:context]


def rotations(frequencies: tuple[float, ...], context: int) -> Array:
    """[context, 2, head]: the factors of a head, and of that head with its halves swapped."""
    angles = np.outer(np.arange(context), frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])], axis=1).astype(np.float32)


def matrix(source: Source, name: str) -> Dense:
    c, is_gpt2 = source.config, source.config.family == "gpt2"
    if name == "head":
        return _after_norm(source, "ln_f" if is_gpt2 else "norm", _by_token(source, is_head=True))
    layer, kind = name.removeprefix("layer").split(".")
    block = f"h.{layer}" if is_gpt2 else f"layers.{layer}"
    if kind in ("out", "down"):
        ends = ("attn.c_proj", "mlp.c_proj") if is_gpt2 else ("self_attn.o_proj", "mlp.down_proj")
        return _stored(source, f"{block}.{ends[kind == 'down']}", *c.shape(kind))
    norms = ("ln_1", "ln_2") if is_gpt2 else ("input_layernorm", "post_attention_layernorm")
    if kind == "qkv":
        dense = _qkv(source, int(layer))
    else:
        names = ["c_fc"] if is_gpt2 else ["gate_proj", "up_proj"]
        parts = [_stored(source, f"{block}.mlp.{own}", c.hidden, c.width) for own in names]
        dense = _interleaved(parts, c.hidden)
    return _after_norm(source, f"{block}.{norms[kind == 'up']}", dense)
