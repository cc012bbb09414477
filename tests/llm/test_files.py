"""No part of a language model's files is ignored: it is used, harmless, or refused by name."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from decoders import Decoder, decoder, edit_json, new_tokens, tokens
from safetensors.numpy import load_file, save_file

import bitline
from bitline import BitlineError, BitlineWarning
from bitline.compiler.llm import reference, rope
from bitline.compiler.llm.config_keys import GENERATION, keys_of
from bitline.compiler.llm.settings import FAMILIES as TABLES
from bitline.compiler.llm.settings import read_config
from bitline.compiler.llm.source import open_source
from bitline.explore.verify_language import verify_language

FAMILIES = {name: keys_of(family) for name, family in TABLES.items()}
IDS = tokens(1, 24)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Another value for each key that sizes the model or changes its arithmetic.
CHANGES = {
    "gpt2": {
        **dict.fromkeys(("n_embd", "hidden_size"), 24),
        **dict.fromkeys(("n_head", "num_attention_heads"), 6),
        **dict.fromkeys(("n_layer", "num_hidden_layers"), 1),
        **dict.fromkeys(("n_positions", "max_position_embeddings"), 128),
        "n_inner": 40,
        "vocab_size": 200,
        "activation_function": "relu",
        "layer_norm_epsilon": 0.1,
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
    },
    "llama": {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 6,
        "vocab_size": 200,
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 16,
        "hidden_act": "relu",
        "rms_norm_eps": 0.1,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_theta": 50.0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
}
RULES = {
    "repetition_penalty": 1.7,
    "no_repeat_ngram_size": 2,
    "suppress_tokens": list(range(1, 300, 2)),
    "min_length": 14,
    "min_new_tokens": 9,
    "begin_suppress_tokens": list(range(1, 299)),
}
OF_TRANSFORMERS_4 = {
    "_name_or_path": "some/model",
    "_attn_implementation_autoset": True,
    "torch_dtype": "float32",
    "torchscript": False,
    "use_bfloat16": False,
    "tf_legacy_loss": False,
    "pruned_heads": {},
    "is_decoder": False,
    "cross_attention_hidden_size": None,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "finetuning_task": None,
    "tokenizer_class": None,
    "prefix": None,
    "sep_token_id": None,
    "decoder_start_token_id": None,
    "task_specific_params": {"text-generation": {"do_sample": True, "max_length": 50}},
    "gradient_checkpointing": False,
    "num_beams": 1,
    "min_length": 0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": None,
}
OF_PUBLISHED_MODELS = {
    "gpt2": {"n_ctx": 256, "_num_labels": 1, "output_past": True, "n_special": 0},
    "llama": {
        "is_llama_config": True,
        "rope_interleaved": False,
        "rope_scaling": None,
        "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
    },
}


@pytest.fixture
def mine(model, tmp_path):
    """A copy of either family's model, to change."""
    return Decoder(shutil.copytree(model.folder, tmp_path / "mine"), model.module)


@pytest.fixture
def llama(models, tmp_path):
    return shutil.copytree(models["llama"].folder, tmp_path / "llama")


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def our_scores(folder):
    source = open_source(folder, with_weights=True)
    return reference.float_scores(source, reference.Texts(IDS))


def assert_read_as_transformers_does(folder):
    wanted = Decoder(folder, loaded(folder)).logits(IDS)
    np.testing.assert_allclose(our_scores(folder), wanted, atol=2e-4)


def edit_weights(folder, **changes):
    path = folder / "model.safetensors"
    weights = load_file(path) | changes
    save_file({k: x for k, x in weights.items() if x is not None}, path, {"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_of_transformers_is_used_harmless_or_refused(family):
    made = transformers.AutoConfig.for_model(family)
    fields = {field.name for field in dataclasses.fields(made)}
    generation = transformers.GenerationConfig().to_dict().keys()
    for keys, theirs in (
        (FAMILIES[made.model_type], fields | made.to_dict().keys() | made.attribute_map.keys()),
        (GENERATION, generation),
    ):
        ours = [*keys.used, *keys.harmless, *keys.off]
        assert len(ours) == len(set(ours)) and theirs <= set(ours)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_key_has_the_default_of_transformers(family):
    whole = transformers.AutoConfig.for_model(family).to_dict()
    assert read_config({"model_type": family}) == read_config(whole)


@pytest.mark.parametrize("family", CHANGES)
def test_each_used_key_changes_what_is_read(models, family):
    table = json.loads((models[family].folder / "config.json").read_text())
    table |= {"rope_parameters": LLAMA3} if family == "llama" else {}
    for key, value in CHANGES[family].items():
        assert read_config(table | {key: value}) != read_config(table), key
    tested_apart = {"model_type", "architectures", "auto_map", "tokenizer_class", "eos_token_id"}
    assert FAMILIES[family].used == CHANGES[family].keys() | RULES.keys() | tested_apart


def test_harmless_keys_leave_the_scores_of_transformers_as_they_are(mine):
    table = json.loads((mine.folder / "config.json").read_text())
    harmless = FAMILIES[table["model_type"]].harmless
    usual = transformers.GenerationConfig._get_default_generation_params()
    usual |= mine.module.config.to_dict() | OF_TRANSFORMERS_4
    changes = {key: not x for key, x in usual.items() if key in harmless and isinstance(x, bool)}
    changes |= {key: 0.5 for key, x in usual.items() if key in harmless and isinstance(x, float)}
    changes |= dict.fromkeys(harmless - usual.keys() - GENERATION.harmless, 3)
    names = [key for key in changes if "implementation" in key or "dtype" in key]
    changes = {key: x for key, x in changes.items() if key not in (*names, "return_dict")}
    changes |= {"attn_implementation": "eager", "output_attentions": False, "pad_token_id": 5}
    edit_json(mine.folder / "config.json", **changes)
    np.testing.assert_allclose(
        Decoder(None, loaded(mine.folder)).logits(IDS), mine.logits(IDS), atol=1e-5
    )
    assert_read_as_transformers_does(mine.folder)


def test_other_keys_are_refused_by_name(mine):
    family = mine.module.config.model_type
    for name, keys in (("config.json", FAMILIES[family]), ("generation_config.json", GENERATION)):
        before = (path := mine.folder / name).read_text()
        for key in (*keys.off, "qk_layernorm", "logit_scale"):
            edit_json(path, **{key: 3})
            with pytest.raises(BitlineError, match=key):
                open_source(mine.folder, with_weights=False)
            path.write_text(before)


def test_the_keys_of_older_and_published_models_are_accepted(mine):
    family = mine.module.config.model_type
    edit_json(mine.folder / "config.json", **OF_TRANSFORMERS_4, **OF_PUBLISHED_MODELS[family])
    (mine.folder / "generation_config.json").unlink()
    assert_read_as_transformers_does(mine.folder)
    assert open_source(mine.folder, with_weights=False).rules is None


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": LLAMA3, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}, "rope_theta": 50.0},
        {
            "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64},
            "original_max_position_embeddings": 16,
        },
        {"rope_theta": 50.0},
    ],
)
def test_rotary_settings_given_twice(llama, changes):
    edit_json(llama / "config.json", **changes)
    assert_read_as_transformers_does(llama)


@pytest.mark.parametrize("key", ["partial_rotary_factor", "attention_factor"])
def test_other_rotary_settings_are_refused(llama, key):
    edit_json(llama / "config.json", rope_parameters={"rope_type": "default", key: 0.5})
    with pytest.raises(BitlineError, match=key):
        our_scores(llama)


def test_gpt2_takes_the_names_of_other_families(copy):
    edit_json(copy.folder / "config.json", num_attention_heads=6)
    assert_read_as_transformers_does(copy.folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.2.input_layernorm.weight",
        "model.norm.bias",
        "lm_head.bias",
        "norm.weight",
    ],
)
def test_an_unused_tensor_is_refused(llama, name):
    edit_weights(llama, **{name: np.ones(48, np.float32)})
    with pytest.raises(BitlineError, match=name):
        bitline.compile(llama, "sram-cim", calib=tokens(64))


def test_a_missing_bias_is_refused(copy):
    edit_weights(copy.folder, **{"transformer.h.1.mlp.c_fc.bias": None})
    with pytest.raises(BitlineError, match=r"lack 'h\.1\.mlp\.c_fc\.bias'"):
        our_scores(copy.folder)


def test_saved_buffers_are_harmless(copy, llama):
    mask = np.tri(256, dtype=np.float32)[None, None]
    edit_weights(copy.folder, **{"transformer.h.0.attn.bias": mask})
    edit_weights(copy.folder, **{"transformer.h.0.attn.masked_bias": np.array(-1e4)})
    edit_weights(llama, **{"model.layers.1.self_attn.rotary_emb.inv_freq": np.ones(6)})
    assert_read_as_transformers_does(copy.folder)
    assert_read_as_transformers_does(llama)


@pytest.mark.parametrize("gain", [1, -2])
def test_a_tied_head_that_is_stored_too(copy, gain):
    table = load_file(copy.folder / "model.safetensors")["transformer.wte.weight"]
    edit_weights(copy.folder, **{"lm_head.weight": table * gain})
    assert_read_as_transformers_does(copy.folder)


def test_one_file_comes_before_the_shards_of_an_earlier_save(llama, tmp_path):
    earlier = decoder(tmp_path / "earlier", "llama", dtype=torch.bfloat16, shard_bytes=40_000)
    for path in earlier.folder.glob("model*"):
        shutil.copy(path, llama)
    assert_read_as_transformers_does(llama)
    (llama / "model.safetensors").unlink()
    assert_read_as_transformers_does(llama)
    (shard := min(llama.glob("model-*"))).unlink()
    with pytest.raises(BitlineError, match=f"has no {shard.name}"):
        our_scores(llama)


def test_an_adapter_is_refused(llama):
    (llama / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(BitlineError, match=r"adapter_config\.json"):
        our_scores(llama)


@pytest.mark.parametrize(
    ("generation", "ends"), [({"eos_token_id": [4, 9]}, (4, 9)), ({}, ()), (None, (7,))]
)
def test_end_tokens_come_from_the_file_that_transformers_takes(llama, generation, ends):
    edit_json(llama / "config.json", eos_token_id=7)
    path = llama / "generation_config.json"
    path.unlink() if generation is None else path.write_text(json.dumps(generation))
    theirs = loaded(llama).generation_config.eos_token_id
    assert open_source(llama, False).end_tokens == ends == tuple(np.ravel(theirs or []))


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize("key", RULES)
def test_rules_for_the_next_token_are_followed(copy, tmp_path, key):
    """Transformers chooses from the program's own scores, so that rounding decides no tie."""
    prompt = tokens(4)
    plain = new_tokens(copy.compile(), prompt, 16)
    ends = [plain[2]] if key.startswith("min") else None
    edit_json(copy.folder / "generation_config.json", eos_token_id=ends, **{key: RULES[key]})
    copy.compile().save(tmp_path / "rules.blp")
    program, module = bitline.load(tmp_path / "rules.blp"), loaded(copy.folder)

    def on_the_chip(_module, _args, given, output):
        output.logits = torch.as_tensor(program.run(given["input_ids"].numpy())["logits"])

    module.register_forward_hook(on_the_chip, with_kwargs=True)
    text = module.generate(torch.as_tensor(prompt[None]), max_new_tokens=16, use_cache=False)
    got = new_tokens(program, prompt, 16)
    assert got == text[0, 4:].tolist() and got != plain[: len(got)]


def test_verify_finds_a_fault_in_our_reading(llama, monkeypatch):
    monkeypatch.setitem(rope._KINDS, "default", (lambda x: rope.Rope(tuple(1.02 * x.plain)), ""))
    program = bitline.compile(llama, "sram-cim", calib=tokens(256), context=24)
    check = verify_language(program._chip, program._debug, str(llama), IDS)[0]
    assert not check.ok and check.first_difference == "floats against transformers"
    monkeypatch.setitem(sys.modules, "transformers", None)  # as if it were not installed
    assert verify_language(program._chip, program._debug, str(llama), IDS)[0].ok


def test_verify_says_if_transformers_fails(copy, monkeypatch):
    def fail(*_, **__):
        raise ImportError("tokenizers is too new")

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "from_pretrained", fail)
    with pytest.warns(BitlineWarning, match="not compared with transformers.*too new"):
        program = copy.compile()
        assert verify_language(program._chip, program._debug, str(copy.folder), IDS)[0].ok
