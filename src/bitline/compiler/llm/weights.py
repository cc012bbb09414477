"""A model's float matrices, in one form for all families.

A norm's gain and bias are folded into the matrix after it, and so is each constant multiplier. The
outputs of `qkv` come group by group: a group's queries, then its key, then its value. Those of a
gated `up` alternate between a gate and its value.
"""

from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.compiler.llm.config import SHARED, TAPS, Layer, MatrixShape
from bitline.compiler.llm.source import ModelFiles
from bitline.compiler.llm.tensor_names import modules
from bitline.errors import BitlineError


@dataclass(frozen=True)
class Dense:
    weights: Array  # [outputs, inputs]
    bias: Array

    def times(self, gain: float) -> "Dense":
        return self if gain == 1 else Dense(self.weights * gain, self.bias * gain)

    def split(self, sizes: list[int]) -> list["Dense"]:
        ends = np.cumsum(sizes)[:-1]
        return [*map(Dense, np.split(self.weights, ends), np.split(self.bias, ends))]

    def __call__(self, x: Array) -> Array:
        y = x.reshape(-1, x.shape[-1]) @ self.weights.T + self.bias
        return np.asarray(y.reshape(*x.shape[:-1], -1))


def module_in(source: ModelFiles, names: list[str]) -> str:
    """Return the first of a module's names that the files have, or else the first of all."""
    return next((name for name in names if source.has(f"{name}.weight")), names[0])


def _stored(
    source: ModelFiles,
    role: str,
    layer: Layer,
    outputs: int,
    inputs: int,
    expert: int | None = None,
) -> Dense:
    """Read one of a layer's matrices, and its bias."""
    config = source.config
    name = module_in(source, modules(config, role, layer, expert))
    shape = (inputs, outputs) if config.transposed else (outputs, inputs)
    weights, bias = source.tensor(f"{name}.weight", shape), np.zeros(outputs, np.float32)
    if role in config.biased:
        bias = source.tensor(f"{name}.bias", (outputs,))
    return Dense(weights.T if config.transposed else weights, bias)


def norm_gain(source: ModelFiles, role: str, where: Layer | bool, size: int) -> Array:
    (name,) = modules(source.config, role, where)
    gain = source.tensor(f"{name}.weight", (size,))
    return gain + 1 if source.config.norm == "rms plus one" else gain


def _after_norm(source: ModelFiles, role: str, where: Layer | bool, dense: Dense) -> Dense:
    """Fold a norm's gain and bias into the matrix that follows it."""
    config, bias = source.config, dense.bias
    if role in config.biased:
        (name,) = modules(config, role, where)
        bias = bias + dense.weights @ source.tensor(f"{name}.bias", (config.width,))
    return Dense(dense.weights * norm_gain(source, role, where, config.width), bias)


def _interleaved(parts: list[Dense], groups: int) -> Dense:
    """Join matrices: each one's outputs are cut into so many groups, which then take turns."""
    inputs = parts[0].weights.shape[1]
    weights = np.concatenate([x.weights.reshape(groups, -1, inputs) for x in parts], axis=1)
    bias = np.concatenate([x.bias.reshape(groups, -1) for x in parts], axis=1)
    return Dense(weights.reshape(-1, inputs), bias.ravel())


def _qkv(source: ModelFiles, layer: Layer) -> Dense:
    """Join a layer's query, key and value matrices. The scores' gain goes into the queries."""
    config = source.config
    sizes = [heads * layer.head_width for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
    if modules(config, "qkv", layer):
        parts = _stored(source, "qkv", layer, sum(sizes), config.width).split(sizes)
    else:
        parts = [_stored(source, role, layer, n, config.width) for role, n in zip("qkv", sizes)]
    gain = 1 if config.has_head_norms else layer.score_gain  # which such a norm would undo
    return _interleaved([parts[0].times(gain), *parts[1:]], layer.kv_heads)


def _from_stack(source: ModelFiles, shape: MatrixShape) -> Dense | None:
    """Return an expert's matrix, if all of its layer's lie in one tensor."""
    layer, role = shape.layer, "experts_gate_up" if shape.kind == "up" else "experts_down"
    assert layer and layer.experts
    names = [name + end for name in modules(source.config, role, layer) for end in (".weight", "")]
    name = next(filter(source.has, names), None)
    if name is None and modules(source.config, "expert_up", layer):
        return None
    sizes = layer.experts.count, shape.outputs, shape.inputs
    weights = source.tensor(name or names[0], sizes, shape.expert)
    return Dense(weights, np.zeros(shape.outputs, np.float32))


def _of_feed_forward(source: ModelFiles, shape: MatrixShape) -> Dense:
    """Read the `up` or the `down` of a layer or of an expert."""
    config, layer, expert = source.config, shape.layer, shape.expert
    assert layer
    prefix = "" if expert is None else "shared_" if expert == SHARED else "expert_"
    fused = _from_stack(source, shape) if prefix == "expert_" else None
    if shape.kind == "down":
        return fused or _stored(source, f"{prefix}down", layer, shape.outputs, shape.inputs, expert)
    if not prefix and modules(config, "gate_up", layer):
        fused = _stored(source, "gate_up", layer, shape.outputs, shape.inputs)
    hidden = shape.outputs // shape.pair
    if fused:
        return _interleaved(fused.split([hidden, hidden]), hidden)
    roles = [f"{prefix}gate", f"{prefix}up"] if config.gated else ["up"]
    return _interleaved(
        [_stored(source, x, layer, hidden, shape.inputs, expert) for x in roles], hidden
    )


def _router(source: ModelFiles, layer: Layer) -> Dense:
    assert layer.experts
    width = source.config.width
    parts = [_stored(source, "router", layer, layer.experts.count, width)]
    if layer.experts.shared_hidden:
        parts.append(_stored(source, "shared_router", layer, 1, width))
    return _interleaved(parts, 1)


def _convolution(source: ModelFiles, shape: MatrixShape) -> Dense:
    """Return a convolution as a matrix, whose inputs are one frame after another."""
    (name,) = modules(source.config, shape.kind, True)
    weights = source.tensor(f"{name}.weight", (shape.outputs, shape.inputs // TAPS, TAPS))
    bias = source.tensor(f"{name}.bias", (shape.outputs,))
    return Dense(weights.swapaxes(1, 2).reshape(shape.outputs, -1), bias)


def _by_token(source: ModelFiles, role: str, other: str) -> Array:
    """Read the embeddings or the head. Tied ones may be stored under the name of either.

    If both are stored, each is used as it is, since transformers then unties them.
    """
    config = source.config
    names = modules(config, role, False) + (modules(config, other, False) if config.tied else [])
    return source.tensor(f"{module_in(source, names)}.weight", (config.vocabulary, config.width))


def embeddings(source: ModelFiles) -> Array:
    config, table = source.config, _by_token(source, "embeddings", "head")
    names = [f"{name}.weight" for name in modules(config, "embeddings", False)]
    for name in [*filter(source.has, names)][1:]:
        if not np.array_equal(source.tensor(name, table.shape), table):
            raise BitlineError(
                f"encoder and decoder must share their embeddings, and '{name}' differs"
            )
    return table if config.embedding_gain == 1 else table * np.float32(config.embedding_gain)


def matrix(source: ModelFiles, name: str) -> Dense:
    """Return one of the matrices that `Config.matrices` names."""
    config = source.config
    shape = config.matrices[name]
    kind, layer, sizes = shape.kind, shape.layer, (shape.outputs, shape.inputs)
    if kind == "head":
        head = Dense(_by_token(source, "head", "embeddings"), np.zeros(shape.outputs, np.float32))
        return _after_norm(source, "norm", False, head).times(config.head_gain)
    if layer is None:
        return _convolution(source, shape)
    match kind:
        case "qkv":
            return _after_norm(source, "attention_norm", layer, _qkv(source, layer))
        case "cross_q":
            queries = _stored(source, kind, layer, *sizes).times(layer.score_gain)
            return _after_norm(source, "cross_norm", layer, queries)
        case "cross_kv":
            half = shape.outputs // 2, shape.inputs
            parts = [_stored(source, role, layer, *half) for role in ("cross_k", "cross_v")]
            return _after_norm(source, "norm", True, _interleaved(parts, layer.kv_heads))
        case "router":
            return _after_norm(source, "mlp_norm", layer, _router(source, layer))
        case "up":
            return _after_norm(source, "mlp_norm", layer, _of_feed_forward(source, shape))
        case "down":
            return _of_feed_forward(source, shape).times(config.branch_gain)
    return _stored(source, kind, layer, *sizes).times(config.branch_gain)
