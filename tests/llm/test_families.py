"""Each family, and each option that changes the forward pass, against the transformers library."""

import numpy as np
import pytest
from decoders import CONTEXT, assert_gives_the_scores, decoder, edit_json, new_tokens, tokens

from bitline.compiler.llm import reference
from bitline.compiler.llm.source import open_source

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 64}
FACTORS = {"short_factor": [1, 1.5, 2, 1, 3, 2], "long_factor": [2, 5, 3, 8, 4, 9]}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
}
GEMMA_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 30.0},
    FULL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0},
}
CASES = {
    "qwen2": ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),
    "qwen2 with a late window": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen2 with layer types": ("qwen2", WINDOW | {"layer_types": [SLIDING, FULL]}),
    "qwen3": ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "yarn tuned": (
        "llama",
        {"rope_parameters": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}},
    ),
    "yarn with mscale": (
        "llama",
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "mistral": ("mistral", {"sliding_window": 6, "head_dim": 8}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "a window of one": ("mistral", {"sliding_window": 1}),
    "a window near the context": ("mistral", {"sliding_window": 33}),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 6}),
    "gemma3 with caps": (
        "gemma3_text",
        {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.5}
        | {"layer_types": [FULL, SLIDING], "rope_parameters": GEMMA_ROPES},
    ),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 7}),
    "phi3, still short": ("phi3", {TRAINED: 64, "rope_parameters": {"type": "su"} | FACTORS}),
    "phi3, now long": ("phi3", {TRAINED: 16, "rope_parameters": {"type": "yarn"} | FACTORS}),
    "granite": ("granite", GRANITE | {"mlp_bias": True, "attention_bias": True}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3 with a window": ("smollm3", WINDOW | {"no_rope_layers": [0, 1]}),
    "mixtral": ("mixtral", {"sliding_window": 6}),
    "qwen2_moe": ("qwen2_moe", WINDOW),
    "qwen2_moe renormalised": ("qwen2_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen2_moe, partly dense": ("qwen2_moe", {"decoder_sparse_step": 2, "qkv_bias": False}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
}


def assert_floats_agree(model):
    source, ids = open_source(model.folder, with_weights=True), tokens(2, CONTEXT)
    got = reference.float_scores(source, reference.Texts(ids))
    np.testing.assert_allclose(got, model.logits(ids), atol=3e-4)


@pytest.mark.parametrize("case", CASES)
def test_scores_are_those_of_transformers(tmp_path, case):
    family, changes = CASES[case]
    model = decoder(tmp_path, family, **changes)
    assert_floats_agree(model)
    program, ids = model.compile(), tokens(2, CONTEXT)
    # Where two experts all but tie, rounding may choose the other, and that token is far off.
    assert_gives_the_scores(model, program, limit=0.12 if case == "mixtral" else 0.06)
    if case == "mixtral":
        got, wanted = program.run(ids)["logits"], model.logits(ids)
        by_token = np.linalg.norm(got - wanted, axis=2) / np.linalg.norm(wanted, axis=2)
        assert np.quantile(by_token, 0.9) < 0.06


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "granitemoe"])
def test_experts_as_transformers_holds_them_in_memory(tmp_path, family):
    model = decoder(tmp_path, family)
    before = (tmp_path / "model.safetensors").read_bytes()
    model.module.save_pretrained(tmp_path, save_original_format=False)
    assert (tmp_path / "model.safetensors").read_bytes() != before
    assert_floats_agree(model)


def test_gemma_in_the_older_spelling(tmp_path):
    changes = {"layer_types": [SLIDING, FULL], "rope_parameters": GEMMA_ROPES}
    model = decoder(tmp_path, "gemma3_text", **changes)
    older = {"rope_theta": 900, "rope_local_base_freq": 30, "sliding_window_pattern": 2}
    older["rope_scaling"] = {"rope_type": "linear", "factor": 3}
    edit_json(tmp_path / "config.json", **dict.fromkeys(changes), **older)
    assert_floats_agree(model)


@pytest.mark.parametrize("chip", ["npu-edge", "sram-cim"])
def test_the_cache_of_a_window_is_a_ring(tmp_path, chip):
    """Memories are so small that a ring has several shards."""
    model, small = decoder(tmp_path, "mistral", sliding_window=70), {"memory.shared.size": 8192}
    short, long = (model.compile(chip, small, context=context) for context in (128, 256))
    sizes = [[state.size_bytes for state in x._binary.state] for x in (short, long)]
    assert sizes[0] == sizes[1] and len(sizes[0]) > 8
    assert short.profile().cycles == long.profile().cycles
    assert_gives_the_scores(model, long)


def test_a_text_that_grows_long_is_fed_again_with_the_other_rotations(tmp_path):
    family, changes = CASES["phi3, now long"]
    program, prompt = decoder(tmp_path, family, eos_token_id=None, **changes).compile(), tokens(12)
    text = [*prompt, *new_tokens(program, prompt, 10)]
    for place in range(12, 22):
        assert program.run(text[:place])["logits"][-1].argmax() == text[place]
