"""Every key that a language model's configuration may have. Any other key is refused by name."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from bitline.compiler.llm.families import Family
from bitline.errors import BitlineError


@dataclass(frozen=True)
class Keys:
    used: frozenset[str]
    harmless: frozenset[str]  # whatever their value, the scores and the tokens stay the same
    # Features that Bitline lacks, each with the values besides null that turn it off.
    off: Mapping[str, tuple[Any, ...]]

    def __or__(self, other: "Keys") -> "Keys":
        """Return the keys of both. One that is used is neither harmless nor off."""
        used = self.used | other.used
        off = {key: x for key, x in {**self.off, **other.off}.items() if key not in used}
        return Keys(used, (self.harmless | other.harmless) - used, off)


def names(*groups: str) -> frozenset[str]:
    return frozenset(name for group in groups for name in group.split())


# Of generation_config.json. Older versions of transformers write them into config.json.
GENERATION = Keys(
    used=names(
        "eos_token_id repetition_penalty no_repeat_ngram_size suppress_tokens",
        "min_length min_new_tokens begin_suppress_tokens",
    ),
    harmless=names(
        # `generate` has flags of its own for sampling and for the number of tokens.
        "do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff",
        "max_length max_new_tokens max_time num_return_sequences",
        # These tune a beam search, which `num_beams` turns on.
        "early_stopping length_penalty num_beam_groups diversity_penalty low_memory",
        # These change how fast transformers gets its result, or what it returns beside it.
        "use_cache cache_implementation cache_config max_cache_len return_legacy_cache",
        "compile_config disable_compile continuous_batching_config prefill_chunk_size use_mtp",
        "is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type",
        "assistant_confidence_threshold assistant_early_exit assistant_lookbehind",
        "target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size",
        "output_attentions output_hidden_states output_scores output_logits",
        "return_dict_in_generate renormalize_logits remove_invalid_values",
        # The tokenizer marks the start of a text, and nothing is padded.
        "bos_token_id pad_token_id decoder_start_token_id",
        "transformers_version _from_model_config _commit_hash",
    ),
    off={
        "num_beams": (1,),
        "penalty_alpha": (0,),
        "guidance_scale": (1,),
        "token_healing": (False,),
        "encoder_repetition_penalty": (1,),
        "encoder_no_repeat_ngram_size": (0,),
        **dict.fromkeys(
            names(
                "bad_words_ids force_words_ids forced_decoder_ids",
                "sequence_bias constraints stop_strings generation_kwargs",
            ),
            ([], {}),
        ),
        **dict.fromkeys(
            names(
                "forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty",
                "watermarking_config dola_layers assistant_ensemble_weight",
            ),
            (),
        ),
    },
)

# What a model that takes sound has there too. `encoder_prompt` makes its first tokens from them.
OF_SOUND = Keys(
    used=names(
        "forced_decoder_ids is_multilingual lang_to_id task_to_id language task",
        "no_timestamps_token_id",
    ),
    # These are for timestamps, which are never asked for, and for transformers' long recordings.
    harmless=names(
        "alignment_heads max_initial_timestamp_index return_timestamps prev_sot_token_id",
        "condition_on_prev_tokens compression_ratio_threshold logprob_threshold",
        "no_speech_threshold use_scan",
    ),
    off={},
)

_ANY_FAMILY = GENERATION | Keys(
    used=names("model_type architectures auto_map tokenizer_class"),
    harmless=names(
        # Where the model came from, and hints for other programs.
        "_name_or_path name_or_path task_specific_params finetuning_task prefix sep_token_id",
        "unk_token_id transformers.js_config unsloth_version unsloth_fixed is_llama_config",
        "max_sequence_length",
        # Training, and heads for other tasks.
        "initializer_range gradient_checkpointing tf_legacy_loss classifier_dropout",
        "id2label label2id num_labels _num_labels problem_type attention_dropout pretraining_tp",
        # How transformers does the same arithmetic, and in what precision.
        "dtype torch_dtype use_bfloat16 torchscript xla_device chunk_size_feed_forward",
        "attn_implementation _attn_implementation _attn_implementation_internal",
        "_attn_implementation_autoset _flash_attn_2_enabled experts_implementation",
        "return_dict output_past is_decoder tie_encoder_decoder cross_attention_hidden_size",
        # A family that does not read these ignores them, and a bias without a use is refused.
        "attention_bias mlp_bias",
    ),
    off={
        "is_causal": (True,),
        "is_encoder_decoder": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "quantization_config": ({},),
        "sliding_window": (),
        "transformers_weights": (),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
        "bias": (False,),
    },
)


def keys_of(family: Family) -> Keys:
    """Return the keys of a family's config.json."""
    own = Keys(frozenset({*family.keys, *family.aliases}), names(family.harmless), family.off)
    return _ANY_FAMILY | OF_SOUND | own if "num_mel_bins" in family.keys else _ANY_FAMILY | own


def check_keys(table: Mapping[str, Any], keys: Keys, where: str) -> None:
    """Refuse the keys that might change the model's results in a way that Bitline would miss."""
    if unknown := table.keys() - keys.used - keys.harmless - keys.off.keys():
        raise BitlineError(
            f"{where} has {listed(unknown)}, whose effect on the model Bitline does not know. "
            "If there is none, compile a copy of the model's folder without that"
        )
    for key, neutral in keys.off.items():
        if (value := table.get(key)) is not None and value not in neutral:
            raise BitlineError(f"{where}: {key} = {json.dumps(value)[:80]} is not supported")


def listed(names: Collection[str], most: int = 6) -> str:
    """Return the first of the names in quotes, for a message."""
    shown = ", ".join(f"'{name}'" for name in sorted(names)[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
