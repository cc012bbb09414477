"""The families that have an encoder, as tables like those of `families`."""

from bitline.compiler.llm.families import Family


def _t5_stack(stack: str, mlp: int) -> dict[str, str]:
    return {
        "embeddings": "shared|encoder.embed_tokens|decoder.embed_tokens",
        "buckets": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        "norm": f"{stack}.final_layer_norm",
        "layer": f"{stack}.block.{{n}}.layer.",
        "attention_norm": "0.layer_norm",
        **{role: f"0.SelfAttention.{role[0]}" for role in ("q", "k", "v", "out")},
        "mlp_norm": f"{mlp}.layer_norm",
        "gate": f"{mlp}.DenseReluDense.wi_0",
        "up": f"{mlp}.DenseReluDense.wi_1|{mlp}.DenseReluDense.wi",
        "down": f"{mlp}.DenseReluDense.wo",
    }


T5 = Family(
    keys={
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_decoder_layers": None,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "dense_act_fn": None,
        "is_gated_act": None,
        "tie_word_embeddings": True,
        "scale_decoder_outputs": None,
    },
    renamed={
        "d_model": "hidden_size",
        "d_kv": "head_dim",
        "d_ff": "intermediate_size",
        "num_layers": "encoder_layers",
        "num_decoder_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "layer_norm_epsilon": "rms_norm_eps",
        "dense_act_fn": "hidden_act",
        "is_gated_act": "gated",
        "tie_word_embeddings": "ties_with_scaling",
    },
    aliases={
        "hidden_size": "d_model",
        "head_dim": "d_kv",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    },
    fixed={
        "positioning": "relative",
        "max_position_embeddings": 1 << 31,
        "scale_attn_weights": False,
        "tie_word_embeddings": True,
    },
    tensors={
        **_t5_stack("decoder", 2),
        "head": "lm_head",
        "cross_norm": "1.layer_norm",
        **{f"cross_{role}": f"1.EncDecAttention.{role[0]}" for role in ("q", "k", "v", "out")},
    },
    encoder_tensors=_t5_stack("encoder", 1),
    harmless="dropout_rate initializer_factor n_positions",
    off={"is_encoder_decoder": (True,)},
)


def _whisper_stack(stack: str) -> dict[str, str]:
    return {
        "positions": f"{stack}.embed_positions",
        "norm": f"{stack}.layer_norm",
        "layer": f"{stack}.layers.{{n}}.",
        "attention_norm": "self_attn_layer_norm",
        **{role: f"self_attn.{role}_proj" for role in ("q", "k", "v", "out")},
        "mlp_norm": "final_layer_norm",
        "up": "fc1",
        "down": "fc2",
    }


WHISPER = Family(
    keys={
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        "encoder_layers": 4,
        "encoder_attention_heads": 6,
        "encoder_ffn_dim": 1536,
        "decoder_layers": 4,
        "decoder_attention_heads": 6,
        "decoder_ffn_dim": 1536,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "activation_function": "gelu",
        "tie_word_embeddings": True,
    },
    renamed={
        "d_model": "hidden_size",
        "decoder_layers": "num_hidden_layers",
        "decoder_attention_heads": "num_attention_heads",
        "decoder_ffn_dim": "intermediate_size",
        "max_target_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
    },
    aliases={
        "hidden_size": "d_model",
        "num_hidden_layers": "encoder_layers",
        "num_attention_heads": "encoder_attention_heads",
        "num_key_value_heads": "encoder_attention_heads",
    },
    fixed={
        "norm": "layer",
        "positioning": "learned",
        "gated": False,
        "attention_bias": True,
        "key_bias": False,
        "mlp_bias": True,
    },
    tensors={
        **_whisper_stack("decoder"),
        "embeddings": "decoder.embed_tokens",
        "head": "proj_out",
        "cross_norm": "encoder_attn_layer_norm",
        **{f"cross_{role}": f"encoder_attn.{role}_proj" for role in ("q", "k", "v", "out")},
    },
    encoder_tensors={
        **_whisper_stack("encoder"),
        "conv1": "encoder.conv1",
        "conv2": "encoder.conv2",
    },
    harmless="dropout activation_dropout encoder_layerdrop decoder_layerdrop init_std "
    "use_weighted_layer_sum classifier_proj_size apply_spec_augment mask_time_prob "
    "mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length "
    "mask_feature_min_masks median_filter_width",
    off={"is_encoder_decoder": (True,), "scale_embedding": (False,)},
)
