"""The families of language models. Each is a table, from which `settings` describes a model.

A setting has the name of Llama's key for it, where there is one. A tensor has a role, such as "q".
Its name has {n} for the layer and {e} for the expert, and | between the names that it may have.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Table = Mapping[str, Any]
LayerRule = Callable[[Table, int], bool]  # of the settings and a layer's number

# The value of each setting in a family that has no key for it, and does not fix it.
SETTINGS: Table = {
    "norm": "rms",
    "positioning": "rotary",
    "gated": True,
    "transposed": False,
    "wrapper": "model.",
    "attention_bias": False,
    "key_bias": True,  # if the queries and values have one
    "mlp_bias": False,
    "rms_norm_eps": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "scales_embeddings": False,  # by the root of the width
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "scale_decoder_outputs": False,
    "partial_rotary_factor": 1.0,
    "rope_types": {},  # that have another meaning in this family
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "use_sliding_window": False,
}


@dataclass(frozen=True)
class Family:
    """A family says which keys of config.json it reads, and what its tensors are called."""

    keys: Table  # with their defaults. A default of None follows from other settings
    tensors: Mapping[str, str]
    renamed: Mapping[str, str] = field(default_factory=dict)  # the setting that a key gives
    aliases: Mapping[str, str] = field(default_factory=dict)  # these win over the key they name
    fixed: Table = field(default_factory=dict)
    harmless: str = ""  # keys that change no score
    off: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # as in `config_keys.Keys`
    has_window: LayerRule = lambda settings, number: False  # unless `layer_types` says
    encoder_tensors: Mapping[str, str] = field(default_factory=dict)

    def but(self, keys: Table, **changes: Any) -> "Family":
        """Return a family with further keys. Tables are added to, and None removes a tensor."""
        for name, value in changes.items():
            if isinstance(old := getattr(self, name), Mapping):
                changes[name] = {k: x for k, x in {**old, **value}.items() if x is not None}
        return replace(self, keys={**self.keys, **keys}, **changes)


_ROTARY = Family(
    keys={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "rope_theta": 10000.0,
        "rope_parameters": None,
        "rope_scaling": None,
        "original_max_position_embeddings": None,
    },
    tensors={
        "embeddings": "embed_tokens",
        "norm": "norm",
        "head": "lm_head",
        "layer": "layers.{n}.",
        "attention_norm": "input_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
)
_SILU = _ROTARY.but({"hidden_act": "silu"})
_HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}

LLAMA = _SILU.but({"attention_bias": False, "mlp_bias": False})

MISTRAL = _SILU.but(
    {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "layer_types": None,
    },
    has_window=lambda settings, number: True,
)

QWEN2 = _SILU.but(
    {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    },
    fixed={"qkv_bias": True},
    off={"use_mrope": (False,)},
    has_window=lambda s, number: s["use_sliding_window"] and number >= s["max_window_layers"],
)

QWEN3 = QWEN2.but(
    {"head_dim": 128, "attention_bias": False}, fixed={"qkv_bias": None}, tensors=_HEAD_NORMS
)

GEMMA3 = _ROTARY.but(
    {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "final_logit_softcapping": None,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "layer_types": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    renamed={"hidden_activation": "hidden_act"},
    fixed={"norm": "rms plus one", "scales_embeddings": True},
    tensors={
        **_HEAD_NORMS,
        "out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "down_norm": "post_feedforward_layernorm",
    },
    harmless="attn_logit_softcapping _sliding_window_pattern hidden_act",
    off={"use_bidirectional_attention": (False,)},
    has_window=lambda settings, number: (number + 1) % settings["sliding_window_pattern"] != 0,
)

PHI3 = _SILU.but(
    {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
    },
    fixed={"rope_types": {"su": "longrope", "yarn": "longrope"}},
    tensors={
        **dict.fromkeys(("q", "k", "v", "gate", "up")),
        "qkv": "self_attn.qkv_proj",
        "gate_up": "mlp.gate_up_proj",
    },
    harmless="resid_pdrop embd_pdrop full_attn_mod interpolate_factor lm_head_bias",
    has_window=lambda settings, number: True,
)

GRANITE = LLAMA.but(
    {
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }
)

SMOLLM3 = LLAMA.but(
    {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
    },
    harmless="max_window_layers",
    has_window=lambda s, number: s["use_sliding_window"] and not s["no_rope_layers"][number],
)

# A layer's experts are stored one by one, or all in two tensors.
_STACKED = {"experts_gate_up": "mlp.experts.gate_up_proj", "experts_down": "mlp.experts.down_proj"}
_OF_ROUTERS = "output_router_logits router_aux_loss_coef router_jitter_noise"

MIXTRAL = _SILU.but(
    {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    aliases={"num_experts": "num_local_experts"},
    tensors={
        **_STACKED,
        "router": "block_sparse_moe.gate|mlp.gate",
        "expert_gate": "block_sparse_moe.experts.{e}.w1",
        "expert_up": "block_sparse_moe.experts.{e}.w3",
        "expert_down": "block_sparse_moe.experts.{e}.w2",
    },
    harmless=_OF_ROUTERS,
    has_window=lambda settings, number: True,
)

QWEN2_MOE = QWEN2.but(
    {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    renamed={"num_experts": "num_local_experts"},
    tensors={
        **_STACKED,
        "router": "mlp.gate",
        "shared_router": "mlp.shared_expert_gate",
        **{f"expert_{x}": f"mlp.experts.{{e}}.{x}_proj" for x in ("gate", "up", "down")},
        **{f"shared_{x}": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    },
    harmless=_OF_ROUTERS,
    has_window=lambda s, n: s["use_sliding_window"] and n % 2 == 0 and n < s["max_window_layers"],
)

GRANITE_MOE = GRANITE.but(
    {"num_local_experts": 8, "num_experts_per_tok": 2},
    tensors={
        "router": "block_sparse_moe.router.layer|block_sparse_moe.router",
        "experts_gate_up": "block_sparse_moe.input_linear|block_sparse_moe.experts.gate_up_proj",
        "experts_down": "block_sparse_moe.output_linear|block_sparse_moe.experts.down_proj",
    },
    harmless=_OF_ROUTERS,
)

_GPT2_SIZES = {
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
}
GPT2 = Family(
    keys={
        "vocab_size": 50257,
        "n_embd": 768,
        "n_head": 12,
        "n_layer": 12,
        "n_positions": 1024,
        "n_inner": None,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
    },
    renamed={
        **_GPT2_SIZES,
        "n_inner": "intermediate_size",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
    },
    aliases={setting: key for key, setting in _GPT2_SIZES.items()},
    fixed={
        "norm": "layer",
        "positioning": "learned",
        "gated": False,
        "transposed": True,
        "wrapper": "transformer.",
        "attention_bias": True,
        "mlp_bias": True,
        "tokenizer_class": "GPT2Tokenizer",
    },
    tensors={
        "embeddings": "wte",
        "positions": "wpe",
        "norm": "ln_f",
        "head": "lm_head",
        "layer": "h.{n}.",
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    harmless="attn_pdrop embd_pdrop resid_pdrop reorder_and_upcast_attn n_ctx summary_type "
    "summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout n_special "
    "predict_special_tokens",
)
