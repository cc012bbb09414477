"""The shape of a decoder, from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite, pi
from typing import Any

import numpy as np

from bitline._arguments import whole
from bitline.errors import BitlineError

FAMILIES = ("gpt2", "llama")
MATRICES = ("qkv", "out", "up", "down")  # of a layer
MAX_VOCABULARY = 1 << 24  # a token's number must be exact as a float32
_MAX_WIDTH, _MAX_LAYERS = 1 << 17, 1 << 10
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    activation: str
    epsilon: float
    score_gains: tuple[float, ...]  # for each layer
    frequencies: tuple[float, ...]  # of rotary positions; none where positions are learned
    end_tokens: tuple[int, ...]

    @property
    def centres(self) -> bool:
        """LayerNorm does, and RMSNorm does not."""
        return self.family == "gpt2"

    @property
    def gated(self) -> bool:
        return self.family == "llama"

    @property
    def group(self) -> int:
        """The query heads that share one head of keys and values."""
        return self.heads // self.kv_heads

    def shape(self, matrix: str) -> tuple[int, int]:
        """Its outputs and inputs."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_width, self.width),
            "out": (self.width, self.heads * self.head_width),
            "up": (self.hidden * (1 + self.gated), self.width),
            "down": (self.width, self.hidden),
            "head": (self.vocabulary, self.width),
        }[matrix.rpartition(".")[2]]

    @property
    def matrices(self) -> list[str]:
        """In the order of their use."""
        return [*(f"layer{n}.{own}" for n in range(self.layers) for own in MATRICES), "head"]

    @property
    def weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in map(self.shape, self.matrices))


def _count(table: Mapping[str, Any], key: str, usual: int, most: int = _MAX_WIDTH) -> int:
    return whole(f"config.json: {key}", usual if table.get(key) is None else table[key], 1, most)


def _real(table: Mapping[str, Any], key: str, usual: float | None = None) -> float:
    value = usual if table.get(key) is None else table[key]
    if not isinstance(value, int | float) or not 0 < value < 1e30 or not isfinite(value):
        raise BitlineError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def _activation(name: object) -> str:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise BitlineError(
            f"the activation {name!r} is not supported: {', '.join(_ACTIVATIONS)} are"
        )
    return _ACTIVATIONS[name]


def _frequencies(table: Mapping[str, Any], head_width: int) -> tuple[float, ...]:
    given = table.get("rope_parameters") or table.get("rope_scaling") or {}
    if not isinstance(given, dict):
        raise BitlineError(f"config.json: rope_scaling must be a table, not {given!r}")
    rope = {**table, **given}
    kind = given.get("rope_type") or given.get("type") or "default"
    if head_width % 2 or rope.get("partial_rotary_factor") not in (None, 1):
        raise BitlineError("rotary positions must turn all of a head, whose width must be even")
    plain = _real(rope, "rope_theta", 10000) ** -(np.arange(0, head_width, 2) / head_width)
    if kind in ("default", "dynamic"):  # which changes nothing within the model's own context
        return tuple(plain.tolist())
    if kind == "linear":
        return tuple((plain / _real(rope, "factor")).tolist())
    if kind != "llama3":
        raise BitlineError(
            f"rope scaling {kind!r} is not supported: linear, dynamic and llama3 are"
        )
    # Slow waves are stretched and fast ones kept, with a blend between them.
    turns = plain * _real(rope, "original_max_position_embeddings") / (2 * pi)
    kept = np.interp(turns, [_real(rope, f"{end}_freq_factor") for end in ("low", "high")], [0, 1])
    return tuple((plain * (kept + (1 - kept) / _real(rope, "factor"))).tolist())


def _end_tokens(table: Mapping[str, Any]) -> tuple[int, ...]:
    given = table.get("eos_token_id")
    return tuple(n for n in (given if isinstance(given, list) else [given]) if type(n) is int)


def _gpt2(table: Mapping[str, Any]) -> Config:
    width, heads = _count(table, "n_embd", 768), _count(table, "n_head", 12)
    layers = _count(table, "n_layer", 12, _MAX_LAYERS)
    if width % heads:
        raise BitlineError(f"config.json: n_embd, {width}, is no multiple of n_head, {heads}")
    gain = (width // heads) ** -0.5 if table.get("scale_attn_weights", True) else 1.0
    by_layer = bool(table.get("scale_attn_by_inverse_layer_idx"))
    return Config(
        "gpt2",
        _count(table, "vocab_size", 50257, MAX_VOCABULARY),
        _count(table, "n_positions", 1024, 1 << 31),
        *(width, layers, heads, heads, width // heads),
        _count(table, "n_inner", 4 * width),
        _activation(table.get("activation_function", "gelu_new")),
        _real(table, "layer_norm_epsilon", 1e-5),
        tuple(gain / (1 + layer * by_layer) for layer in range(layers)),
        (),
        _end_tokens(table),
    )


def _llama(table: Mapping[str, Any]) -> Config:
    width, heads = _count(table, "hidden_size", 4096), _count(table, "num_attention_heads", 32)
    layers = _count(table, "num_hidden_layers", 32, _MAX_LAYERS)
    kv_heads = _count(table, "num_key_value_heads", heads)
    head_width = _count(table, "head_dim", width // heads)
    if heads % kv_heads:
        raise BitlineError(f"config.json: {heads} heads cannot share {kv_heads} heads of keys")
    return Config(
        "llama",
        _count(table, "vocab_size", 32000, MAX_VOCABULARY),
        _count(table, "max_position_embeddings", 2048, 1 << 31),
        *(width, layers, heads, kv_heads, head_width),
        _count(table, "intermediate_size", 11008),
        _activation(table.get("hidden_act", "silu")),
        _real(table, "rms_norm_eps", 1e-6),
        (head_width**-0.5,) * layers,
        _frequencies(table, head_width),
        _end_tokens(table),
    )


def read_config(table: Mapping[str, Any]) -> Config:
    """Keys that are left out have the defaults of the transformers library."""
    family, classes = table.get("model_type"), table.get("architectures") or []
    if family not in FAMILIES:
        own_code = ", and a model's own code is never run" * ("auto_map" in table)
        raise BitlineError(
            f"the architecture {family!r} is not supported: language models are of the families "
            f"{' and '.join(FAMILIES)}{own_code}. An encoder compiles from ONNX or PyTorch"
        )
    if any(task in str(classes) for task in ("Classification", "QuestionAnswering")):
        raise BitlineError(
            f"the architecture {classes} is not supported: it predicts no next token"
        )
    if table.get("quantization_config"):
        raise BitlineError("this model is already quantized: compile its float original")
    return _gpt2(table) if family == "gpt2" else _llama(table)
