"""Tiny random language models, as the transformers library saves and evaluates them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

import bitline
from bitline.runtime.generation.rules import Sampling
from bitline.runtime.generation.session import open_session
from bitline.runtime.generation.tokens import Generator, Prompt

VOCABULARY, CONTEXT = 300, 40
_WORDS = "the a chip core array weight holds reads writes token café naïve 行列 of in and . , \n"
_ROTARY = {
    "hidden_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 88,
    "max_position_embeddings": 256,
    "pad_token_id": None,
}
_EXPERTS = {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, "num_experts": 6}
_SHAPES = {
    "gpt2": {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 256},
    "qwen3": _ROTARY | {"head_dim": 16},
    "gemma3_text": _ROTARY | {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 7},
    "qwen2_moe": _ROTARY | _EXPERTS | {"num_experts_per_tok": 2},
    "t5": {"d_model": 48, "d_kv": 16, "d_ff": 88, "num_heads": 2, "num_layers": 2}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    | {"decoder_start_token_id": 1},
    "whisper": {"d_model": 48, "num_mel_bins": 8, "max_source_positions": 75, "pad_token_id": 0}
    | {"encoder_layers": 2, "encoder_attention_heads": 3, "encoder_ffn_dim": 64}
    | {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 88}
    | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
}
_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS.split(" "), k=words))


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=shape)


def _tokenizer():
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator([text(500)], VOCABULARY, show_progress=False, special_tokens=["<s>"])
    return made


@dataclass(frozen=True)
class Decoder:
    folder: Path
    module: torch.nn.Module

    def logits(self, ids):
        """For tokens, or for a dict of all that a model with an encoder takes."""
        given = ids if isinstance(ids, dict) else {"input_ids": ids}
        with torch.no_grad():
            return self.module(**{k: torch.as_tensor(x) for k, x in given.items()}).logits.numpy()

    def compile(self, chip="sram-cim", settings=None, **options):
        options = {"calib": tokens(256, seed=1), "context": CONTEXT} | options
        return bitline.compile(self.folder, bitline.load_chip(chip, settings or {}), **options)

    def error(self, program, ids, **options):
        """Of the program's scores, about each token's mean."""
        got, wanted = program.run(ids, **options)["logits"], self.logits(ids)
        got, wanted = (y - y.mean(axis=-1, keepdims=True) for y in (got, wanted))
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def assert_gives_the_scores(model, program, limit=0.05):
    """Many tokens at a time, in each order of engines, and singly from the cache."""
    ids = tokens(2, program._binary.language.context)
    assert model.error(program, ids, ideal=True) < limit
    first, *others = (
        program.run(ids, ideal=True, order=order)["logits"]
        for order in ("consumers", "producers", "random")
    )
    session = open_session(program._chip, np.arange(2), None)
    singly = [y for x in ids.T for y in session.feed(x[:, None], True, length=ids.shape[1])]
    for other in *others, np.concatenate(singly, axis=1):
        np.testing.assert_array_equal(other, first)
    likeliest = open_session(program._chip, np.arange(2), None).feed(ids, with_scores=False)
    np.testing.assert_array_equal(np.hstack([*likeliest]), first.argmax(axis=2))


def generator(program, **sampling):
    return Generator(program._chip, None, Sampling(**sampling))


def continued(generator, prompts, most):
    """The new tokens of each prompt."""
    prompts = [x if isinstance(x, Prompt) else Prompt(list(x)) for x in prompts]
    made = list(generator.continued(prompts, most))
    return [[token for number, token in made if number == n] for n in range(len(prompts))]


def new_tokens(program, prompt, most):
    return continued(generator(program), [prompt], most)[0]


def decoder(folder, family, dtype=torch.float32, shard_bytes=1 << 30, **changes):
    """Its weights are large enough that positions, attention, gains and biases all matter."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    usual = {
        "vocab_size": VOCABULARY,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **_SHAPES.get(family, _ROTARY),
    }
    config = transformers.AutoConfig.for_model(family, **usual | changes)
    module = (
        getattr(transformers, _CLASSES.get(family, "AutoModelForCausalLM"))
        .from_config(config)
        .eval()
    )
    for name, value in module.named_parameters():
        is_gain = value.ndim == 1 and name.endswith("weight") and family != "gemma3_text"
        spread = 0.2 if value.ndim == 1 else config.hidden_size**-0.5
        if family == "t5":  # whose scores are not scaled, and whose biases must matter too
            spread *= 0.25 if name.endswith("q.weight") else 8 if "relative" in name else 1
        value.data = torch.normal(float(is_gain), spread, value.shape).to(dtype)
    module.save_pretrained(folder, max_shard_size=shard_bytes)
    _tokenizer().save(str(folder / "tokenizer.json"))
    return Decoder(folder, module.float())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
