"""The shape of a decoder, from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite, pi
from typing import Any

import numpy as np

from bitline._base.arguments import whole
from bitline.compiler.llm.config_keys import FAMILIES, GPT2_ALIASES, ROPE, check_keys
from bitline.errors import BitlineError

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
    tied: bool  # the head may share the embeddings' weights
    attention_bias: bool
    mlp_bias: bool

    @property
    def centres(self) -> bool:
        """Whether the norm subtracts the mean. LayerNorm does, and RMSNorm does not."""
        return self.family == "gpt2"

    @property
    def gated(self) -> bool:
        return self.family == "llama"

    @property
    def group(self) -> int:
        """The number of query heads that share one head of keys and values."""
        return self.heads // self.kv_heads

    def shape(self, matrix: str) -> tuple[int, int]:
        """Return the outputs and the inputs of a matrix, given its name."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_width, self.width),
            "out": (self.width, self.heads * self.head_width),
            "up": (2 * self.hidden if self.gated else self.hidden, self.width),
            "down": (self.width, self.hidden),
            "head": (self.vocabulary, self.width),
        }[matrix.rpartition(".")[2]]

    @property
    def matrices(self) -> list[str]:
        """The names of all matrices, in the order of their use."""
        in_layers = [f"layer{n}.{kind}" for n in range(self.layers) for kind in MATRICES]
        return [*in_layers, "head"]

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


def _flag(table: Mapping[str, Any], key: str, usual: bool) -> bool:
    value = table.get(key, usual)
    if value not in (True, False, None):
        raise BitlineError(f"config.json: {key} must be true or false, not {value!r}")
    return bool(value)


def _frequencies(table: Mapping[str, Any], head_width: int, positions: int) -> tuple[float, ...]:
    """Return the frequencies of rotary positions, with the model's rope scaling applied."""
    # Where a file has both tables, transformers takes the older one, and nothing from the other.
    key = "rope_scaling" if table.get("rope_scaling") else "rope_parameters"
    given = table.get(key) or {}
    if not isinstance(given, dict):
        raise BitlineError(f"config.json: {key} must be a table, not {given!r}")
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "linear", "dynamic", "llama3"):
        raise BitlineError(
            f"rope scaling {kind!r} is not supported: linear, dynamic and llama3 are"
        )
    check_keys(given, ROPE, f"config.json: {key}")
    if head_width % 2:
        raise BitlineError("rotary positions must turn all of a head, whose width must be even")
    theta = _real(given, "rope_theta", _real(table, "rope_theta", 10000))
    plain = theta ** -(np.arange(0, head_width, 2) / head_width)
    if kind in ("default", "dynamic"):  # which changes nothing within the model's own context
        return tuple(plain.tolist())
    if kind == "linear":
        return tuple((plain / _real(given, "factor")).tolist())
    # Slow waves are stretched and fast ones kept, with a blend between them.
    trained = "original_max_position_embeddings"
    turns = plain * _real(table, trained, _real(given, trained, positions)) / (2 * pi)
    low, high = _real(given, "low_freq_factor"), _real(given, "high_freq_factor")
    if low > high:
        raise BitlineError("config.json: low_freq_factor must not be above high_freq_factor")
    kept = np.interp(turns, [low, high], [0, 1])
    return tuple((plain * (kept + (1 - kept) / _real(given, "factor"))).tolist())


def _gpt2(given: Mapping[str, Any]) -> Config:
    """Read a GPT-2 configuration, with the defaults that transformers gives missing keys."""
    table = {
        **given,
        **{key: given[alias] for alias, key in GPT2_ALIASES.items() if alias in given},
    }
    width, heads = _count(table, "n_embd", 768), _count(table, "n_head", 12)
    layers = _count(table, "n_layer", 12, _MAX_LAYERS)
    if width % heads:
        raise BitlineError(f"config.json: n_embd, {width}, is no multiple of n_head, {heads}")
    gain = (width // heads) ** -0.5 if _flag(table, "scale_attn_weights", True) else 1.0
    by_layer = _flag(table, "scale_attn_by_inverse_layer_idx", False)
    return Config(
        "gpt2",
        _count(table, "vocab_size", 50257, MAX_VOCABULARY),
        _count(table, "n_positions", 1024, 1 << 31),
        *(width, layers, heads, heads, width // heads),
        _count(table, "n_inner", 4 * width),
        _activation(table.get("activation_function", "gelu_new")),
        _real(table, "layer_norm_epsilon", 1e-5),
        tuple(gain / (1 + layer) if by_layer else gain for layer in range(layers)),
        (),
        tied=_flag(table, "tie_word_embeddings", True),
        attention_bias=True,
        mlp_bias=True,
    )


def _llama(table: Mapping[str, Any]) -> Config:
    """Read a Llama configuration, with the defaults that transformers gives missing keys."""
    width, heads = _count(table, "hidden_size", 4096), _count(table, "num_attention_heads", 32)
    layers = _count(table, "num_hidden_layers", 32, _MAX_LAYERS)
    kv_heads = _count(table, "num_key_value_heads", heads)
    head_width = _count(table, "head_dim", width // heads)
    positions = _count(table, "max_position_embeddings", 2048, 1 << 31)
    if heads % kv_heads:
        raise BitlineError(f"config.json: {heads} heads cannot share {kv_heads} heads of keys")
    return Config(
        "llama",
        _count(table, "vocab_size", 32000, MAX_VOCABULARY),
        positions,
        *(width, layers, heads, kv_heads, head_width),
        _count(table, "intermediate_size", 11008),
        _activation(table.get("hidden_act", "silu")),
        _real(table, "rms_norm_eps", 1e-6),
        (head_width**-0.5,) * layers,
        _frequencies(table, head_width, positions),
        tied=_flag(table, "tie_word_embeddings", False),
        attention_bias=_flag(table, "attention_bias", False),
        mlp_bias=_flag(table, "mlp_bias", False),
    )


def read_config(table: Mapping[str, Any]) -> Config:
    """Check and read a config.json.

    Keys that are left out have the defaults of the transformers library.
    """
    family, classes = table.get("model_type"), table.get("architectures") or []
    if not isinstance(family, str) or family not in FAMILIES:
        remark = ", and a model's own code is never run" if "auto_map" in table else ""
        raise BitlineError(
            f"the architecture {family!r} is not supported: language models are of the families "
            f"{' and '.join(FAMILIES)}{remark}. An encoder compiles from ONNX or PyTorch"
        )
    if any(task in str(classes) for task in ("Classification", "QuestionAnswering")):
        raise BitlineError(
            f"the architecture {classes} is not supported: it predicts no next token"
        )
    if table.get("quantization_config"):
        raise BitlineError(
            "config.json has a quantization_config, so this model is already quantized: compile "
            "its float original"
        )
    config = _gpt2(table) if family == "gpt2" else _llama(table)
    check_keys(table, FAMILIES[family], "config.json")
    return config
