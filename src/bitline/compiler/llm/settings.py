"""From a config.json and its family's table to the description of a model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import sqrt
from typing import Any

from bitline._base.arguments import whole
from bitline.compiler.llm import encoder_families, families, values
from bitline.compiler.llm.config import MAX_VOCABULARY, Config, Experts, Layer, Rope
from bitline.compiler.llm.config_keys import check_keys, keys_of
from bitline.compiler.llm.families import SETTINGS, Family
from bitline.compiler.llm.rope import read_rope
from bitline.errors import BitlineError

FAMILIES = {
    "gpt2": families.GPT2,
    "llama": families.LLAMA,
    "mistral": families.MISTRAL,
    "qwen2": families.QWEN2,
    "qwen3": families.QWEN3,
    "gemma3_text": families.GEMMA3,
    "phi3": families.PHI3,
    "granite": families.GRANITE,
    "smollm3": families.SMOLLM3,
    "mixtral": families.MIXTRAL,
    "qwen2_moe": families.QWEN2_MOE,
    "granitemoe": families.GRANITE_MOE,
    "t5": encoder_families.T5,
    "whisper": encoder_families.WHISPER,
}
_MAX_WIDTH, _MAX_LAYERS, _MAX_EXPERTS, _MAX_POSITIONS = 1 << 17, 1 << 10, 1 << 8, 1 << 31
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# For these, null does not stand for the default: it turns the window off, or gives each head keys.
_NULLABLE = "sliding_window", "num_key_value_heads"
_LAYER_TYPES = "full_attention", "sliding_attention"


class _Settings(dict[str, Any]):
    """These are a model's settings, which are checked as they are read."""

    def __init__(self, table: Mapping[str, Any], family: Family) -> None:
        super().__init__({**SETTINGS, **family.fixed})
        aliased = {key: table[alias] for alias, key in family.aliases.items() if alias in table}
        self._keys = {family.renamed.get(key, key): key for key in family.keys}
        for name, key in self._keys.items():
            usual = family.keys[key]
            value = aliased.get(key, table.get(key, usual))
            if isinstance(usual, bool):
                value = values.flag(key, value)
            self[name] = usual if value is None and key not in _NULLABLE else value

    def _or(self, name: str, usual: object) -> tuple[str, Any]:
        return self._keys.get(name, name), usual if self.get(name) is None else self[name]

    def count(
        self, name: str, usual: int | None = None, most: int = _MAX_WIDTH, least: int = 1
    ) -> int:
        key, value = self._or(name, usual)
        return whole(f"config.json: {key}", value, least, most)

    def real(self, name: str, usual: float | None = None) -> float:
        return values.positive(*self._or(name, usual))

    def flag(self, name: str, usual: bool = False) -> bool:
        return values.flag(*self._or(name, usual))

    def for_each_layer(self, name: str, layers: int, choices: tuple[object, ...]) -> list[Any]:
        given = self[name]
        is_list = isinstance(given, list) and len(given) >= layers
        if not is_list or any(item not in choices for item in given):
            either = " or ".join(map(repr, choices))
            raise BitlineError(f"config.json: {name} must give each of {layers} layers {either}")
        return list(given)


def _activation(s: _Settings) -> tuple[str, bool]:
    """Return the activation, and whether it is a gate's. T5 says both in one word."""
    word = str(s.get("feed_forward_proj", ""))
    usual = "gelu_new" if word == "gated-gelu" else word.removeprefix("gated-")
    name = s["hidden_act"] or usual
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise BitlineError(
            f"the activation {name!r:.60} is not supported: {', '.join(_ACTIVATIONS)} are"
        )
    return _ACTIVATIONS[name], s.flag("gated", word.startswith("gated-"))


def _head_width(s: _Settings, heads: int) -> int:
    width = s.count("hidden_size")
    if "head_dim" not in s and width % heads:
        raise BitlineError(f"config.json: the width, {width}, is no multiple of {heads} heads")
    return s.count("head_dim", width // heads)


def _score_gain(s: _Settings, head_width: int, number: int) -> float:
    usual = s.real("query_pre_attn_scalar", head_width) ** -0.5 if s["scale_attn_weights"] else 1.0
    gain = s.real("attention_multiplier", usual)
    return gain / (1 + number) if s["scale_attn_by_inverse_layer_idx"] else gain


def _rope(s: _Settings, family: Family, head_width: int, is_sliding: bool) -> Rope:
    scaling, given = (values.table(key, s[key]) for key in ("rope_scaling", "rope_parameters"))
    # Where a file has both tables, transformers takes the older one, and nothing from the other.
    table, theta = scaling or given, s["rope_theta"]
    if "rope_local_base_freq" in s:  # each type of layer then has a table of its own
        if others := given.keys() - set(_LAYER_TYPES):
            raise BitlineError(
                f"config.json: rope_parameters has '{min(others)}', and no layer type"
            )
        table = values.table("rope_parameters", given.get(_LAYER_TYPES[is_sliding]))
        table = table if is_sliding else {**table, **scaling}
        theta = s["rope_local_base_freq"] if is_sliding else theta
    return read_rope(table, s, theta, head_width, "partial_rotary_factor" in family.keys)


def _experts(s: _Settings, number: int) -> Experts | None:
    count = s.count("num_local_experts", 0, _MAX_EXPERTS, least=0)
    if not isinstance(dense := s.get("mlp_only_layers") or [], list):
        raise BitlineError("config.json: mlp_only_layers must be a list of layers' numbers")
    if not count or number in dense or (number + 1) % s.count("decoder_sparse_step"):
        return None
    return Experts(
        count,
        s.count("num_experts_per_tok", most=count),
        s.count("moe_intermediate_size", s["intermediate_size"]),
        s["norm_topk_prob"],
        s.count("shared_expert_intermediate_size", 0, least=0),
    )


def _layers(s: _Settings, family: Family) -> Iterator[Layer]:
    """Yield the decoder's layers."""
    count = s.count("num_hidden_layers", s.get("encoder_layers"), _MAX_LAYERS)
    heads = s.count("num_attention_heads")
    kv_heads, head_width = s.count("num_key_value_heads", heads), _head_width(s, heads)
    if heads % kv_heads:
        raise BitlineError(f"config.json: {heads} heads cannot share {kv_heads} heads of keys")
    # These are checked here, since a family's rule for windows reads them as they are.
    s.count("max_window_layers", 0, least=0)
    s.count("sliding_window_pattern", 1)
    if s.get("no_rope_layers") is None:  # in which 1 means that the layer does rotate
        interval = s.count("no_rope_layer_interval", count + 1)
        s["no_rope_layers"] = [(number + 1) % interval != 0 for number in range(count)]
    rotates = s.for_each_layer("no_rope_layers", count, (0, 1))
    if s.get("layer_types") is None:
        has_size = s.get("sliding_window") is not None
        s["layer_types"] = [
            _LAYER_TYPES[has_size and family.has_window(s, n)] for n in range(count)
        ]
    types = s.for_each_layer("layer_types", count, _LAYER_TYPES)
    for number in range(count):
        is_sliding = types[number] == "sliding_attention"
        has_rope = s["positioning"] == "rotary" and rotates[number]
        yield Layer(
            number,
            False,
            *(heads, kv_heads, head_width),
            _score_gain(s, head_width, number),
            s.count("intermediate_size", 4 * s["hidden_size"]),
            _rope(s, family, head_width, is_sliding) if has_rope else None,
            s.count("sliding_window", most=_MAX_POSITIONS) if is_sliding else None,
            _experts(s, number),
            crosses=bool(family.encoder_tensors),
        )


def _encoder_layers(s: _Settings, like: Layer) -> Iterator[Layer]:
    heads = s.count("encoder_attention_heads", like.heads)
    head_width, hidden = _head_width(s, heads), s.count("encoder_ffn_dim", like.hidden)
    first = Layer(0, True, heads, heads, head_width, _score_gain(s, head_width, 0), hidden)
    for number in range(s.count("encoder_layers", most=_MAX_LAYERS)):
        yield replace(first, number=number)


def _biased(s: _Settings) -> frozenset[str]:
    has_qkv = s.flag("qkv_bias", s["attention_bias"])
    roles = {
        "q v qkv cross_q cross_v": has_qkv,
        "k cross_k": has_qkv and s["key_bias"],
        "out cross_out": s["attention_bias"],
        "gate up gate_up down": s["mlp_bias"],
        "norm attention_norm cross_norm mlp_norm": s["norm"] == "layer",
        "conv1 conv2": True,
    }
    return frozenset(role for group, has in roles.items() if has for role in group.split())


def _described(name: str, s: _Settings, family: Family) -> Config:
    width, positions = (
        s.count("hidden_size"),
        s.count("max_position_embeddings", most=_MAX_POSITIONS),
    )
    layers, (activation, gated) = tuple(_layers(s, family)), _activation(s)
    is_scaled = s.flag("scale_decoder_outputs", s.get("ties_with_scaling", False))
    has_softcap = s.get("final_logit_softcapping") is not None
    buckets = s.count("relative_attention_num_buckets", 32, least=4)
    return Config(
        family=name,
        vocabulary=s.count("vocab_size", most=MAX_VOCABULARY),
        positions=positions,
        width=width,
        layers=layers,
        encoder_layers=tuple(_encoder_layers(s, layers[0])) if family.encoder_tensors else (),
        activation=activation,
        gated=gated,
        epsilon=s.real("rms_norm_eps"),
        norm=s["norm"],
        positioning=s["positioning"],
        buckets=(buckets, s.count("relative_attention_max_distance", 128, least=buckets // 2 + 1)),
        tied=s["tie_word_embeddings"],
        biased=_biased(s),
        embedding_gain=sqrt(width) if s["scales_embeddings"] else s.real("embedding_multiplier"),
        branch_gain=s.real("residual_multiplier"),
        head_gain=(width**-0.5 if is_scaled else 1) / s.real("logits_scaling"),
        softcap=s.real("final_logit_softcapping") if has_softcap else None,
        mel_bins=s.count("num_mel_bins") if "num_mel_bins" in s else 0,
        source_positions=s.count("max_source_positions") if "num_mel_bins" in s else 0,
        tensors=family.tensors,
        encoder_tensors=family.encoder_tensors,
        transposed=s["transposed"],
        wrapper=s["wrapper"],
    )


def read_config(table: Mapping[str, Any]) -> Config:
    """Check and read a config.json.

    Keys that are left out have the defaults of the transformers library.
    """
    name, classes = table.get("model_type"), table.get("architectures") or []
    if not isinstance(name, str) or name not in FAMILIES:
        remark = ", and a model's own code is never run" if "auto_map" in table else ""
        raise BitlineError(
            f"the architecture {name!r:.60} is not supported: language models are of the families "
            f"{', '.join(FAMILIES)}{remark}. An encoder compiles from ONNX or PyTorch"
        )
    if any(
        task in str(classes) for task in ("Classification", "QuestionAnswering", "EncoderModel")
    ):
        raise BitlineError(
            f"the architecture {classes} is not supported: it predicts no next token"
        )
    if table.get("quantization_config"):
        raise BitlineError(
            "config.json has a quantization_config, so this model is already quantized: compile "
            "its float original"
        )
    family = FAMILIES[name]
    config = _described(name, _Settings(table, family), family)
    check_keys(table, keys_of(family), "config.json")
    return config
