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

VOCABULARY, CONTEXT = 300, 40
_WORDS = "the a chip core array weight holds reads writes token café naïve 行列 of in and . , \n"
_SHAPES = {
    "gpt2": {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 256},
    "llama": {
        "hidden_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "intermediate_size": 88,
        "max_position_embeddings": 256,
    },
}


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
        with torch.no_grad():
            return self.module(torch.as_tensor(ids)).logits.numpy()

    def compile(self, chip="sram-cim", settings=None, **options):
        options = {"calib": tokens(256, seed=1), "context": CONTEXT} | options
        return bitline.compile(self.folder, bitline.load_chip(chip, settings or {}), **options)

    def error(self, program, ids, **options):
        """Of the program's scores, about each token's mean."""
        got, wanted = program.run(ids, **options)["logits"], self.logits(ids)
        got, wanted = (y - y.mean(axis=-1, keepdims=True) for y in (got, wanted))
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def decoder(folder, family, dtype=torch.float32, shard_bytes=1 << 30, **changes):
    """Its weights are large enough that positions, attention, gains and biases all matter."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    usual = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, **_SHAPES[family]}
    config = transformers.AutoConfig.for_model(family, **usual | changes)
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, value in module.named_parameters():
        is_gain = value.ndim == 1 and name.endswith("weight")
        spread = 0.2 if value.ndim == 1 else config.hidden_size**-0.5
        value.data = torch.normal(float(is_gain), spread, value.shape).to(dtype)
    module.save_pretrained(folder, max_shard_size=shard_bytes)
    _tokenizer().save(str(folder / "tokenizer.json"))
    return Decoder(folder, module.float())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
