"""A decoder's float weights, in one form for both families.

A norm's gain and bias are folded into the matrix after it. The outputs of `qkv` come group by
group: a group's queries, already scaled, then its key, then its value. Those of a gated `up`
alternate between a gate and its value.
"""

from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.compiler.llm.source import ModelFiles
from bitline.compiler.llm.tensor_names import is_expected


@dataclass(frozen=True)
class Dense:
    weights: Array  # [outputs, inputs]
    bias: Array


def _stored(source: ModelFiles, name: str, outputs: int, inputs: int) -> Dense:
    """Read a matrix and its bias from the files. GPT-2 keeps its matrices transposed."""
    is_transposed = source.config.family == "gpt2" and name.startswith("h.")
    shape = (inputs, outputs) if is_transposed else (outputs, inputs)
    weights = source.tensor(f"{name}.weight", shape)
    has_bias = is_expected(source.config, f"{name}.bias")
    bias = source.tensor(f"{name}.bias", (outputs,)) if has_bias else np.zeros(outputs, np.float32)
    return Dense(weights.T if is_transposed else weights, bias)


def _after_norm(source: ModelFiles, norm: str, dense: Dense) -> Dense:
    """Fold a norm's gain and bias into the matrix that follows it."""
    shape, bias = (source.config.width,), dense.bias
    if source.config.centres:
        bias = bias + dense.weights @ source.tensor(f"{norm}.bias", shape)
    return Dense(dense.weights * source.tensor(f"{norm}.weight", shape), bias)


def _interleaved(parts: list[Dense], groups: int) -> Dense:
    """Join matrices: each one's outputs are cut into so many groups, which then take turns."""
    inputs = parts[0].weights.shape[1]
    weights = np.concatenate([x.weights.reshape(groups, -1, inputs) for x in parts], axis=1)
    bias = np.concatenate([x.bias.reshape(groups, -1) for x in parts], axis=1)
    return Dense(weights.reshape(-1, inputs), bias.ravel())


def _qkv(source: ModelFiles, layer: int) -> Dense:
    """Join a layer's query, key and value matrices, with the scores' gain in the queries."""
    config = source.config
    if config.family == "gpt2":
        joined = _stored(source, f"h.{layer}.attn.c_attn", *config.shape("qkv"))
        parts = [*map(Dense, np.split(joined.weights, 3), np.split(joined.bias, 3))]
    else:
        parts = [
            _stored(
                source,
                f"layers.{layer}.self_attn.{name}_proj",
                heads * config.head_width,
                config.width,
            )
            for name, heads in zip("qkv", (config.heads, config.kv_heads, config.kv_heads))
        ]
    gain = config.score_gains[layer]
    queries = Dense(parts[0].weights * gain, parts[0].bias * gain)
    return _interleaved([queries, *parts[1:]], config.kv_heads)


def _by_token(source: ModelFiles, is_head: bool) -> Dense:
    """Read the embeddings or the head. Tied ones may be stored under the name of either.

    If both are stored, each is used as it is, since transformers then unties them.
    """
    table = "wte" if source.config.family == "gpt2" else "embed_tokens"
    name, other = ("lm_head", table) if is_head else (table, "lm_head")
    if source.config.tied and not source.has(f"{name}.weight") and source.has(f"{other}.weight"):
        name = other
    return _stored(source, name, *source.config.shape("head"))


def embeddings(source: ModelFiles) -> Array:
    return _by_token(source, is_head=False).weights


def learned_positions(source: ModelFiles, context: int) -> Array:
    return source.tensor("wpe.weight", (source.config.positions, source.config.width))[:context]


def rotations(frequencies: tuple[float, ...], context: int) -> Array:
    """Return [context, 2, head]: the factors of a head, and of it with its halves swapped."""
    angles = np.outer(np.arange(context), frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])], axis=1).astype(np.float32)


def matrix(source: ModelFiles, name: str) -> Dense:
    """Return one of the matrices that `Config.matrices` names."""
    config, is_gpt2 = source.config, source.config.family == "gpt2"
    if name == "head":
        return _after_norm(source, "ln_f" if is_gpt2 else "norm", _by_token(source, is_head=True))
    layer, kind = name.removeprefix("layer").split(".")
    block = f"h.{layer}" if is_gpt2 else f"layers.{layer}"
    if kind in ("out", "down"):
        ends = ("attn.c_proj", "mlp.c_proj") if is_gpt2 else ("self_attn.o_proj", "mlp.down_proj")
        module = ends[0] if kind == "out" else ends[1]
        return _stored(source, f"{block}.{module}", *config.shape(kind))
    norms = ("ln_1", "ln_2") if is_gpt2 else ("input_layernorm", "post_attention_layernorm")
    if kind == "qkv":
        dense = _qkv(source, int(layer))
    else:
        names = ["c_fc"] if is_gpt2 else ["gate_proj", "up_proj"]
        parts = [
            _stored(source, f"{block}.mlp.{part}", config.hidden, config.width) for part in names
        ]
        dense = _interleaved(parts, config.hidden)
    norm = norms[0] if kind == "qkv" else norms[1]
    return _after_norm(source, f"{block}.{norm}", dense)
