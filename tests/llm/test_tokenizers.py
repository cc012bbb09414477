"""A model's tokenizer, from each set of files that it may come in, against transformers."""

import json

import pytest
import tokenizers
import transformers
from decoders import text

from bitline import BitlineError
from bitline.compiler.llm.source import open_source
from bitline.data.text import Tokenizer

TEXT = "the<|endoftext|> chip <s>café  <user> core<pad>行列 <mask> of<extra> " + text(10)
FLAGS = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": False}


def sidecars(size):
    """Sets of files that add tokens to a vocabulary of this size."""
    numbered = {
        "0": {"content": "<s>", **FLAGS, "special": True},
        str(size): {"content": "<user>", **FLAGS, "normalized": True, "special": False},
        str(size + 1): {"content": "<mask>", **FLAGS, "lstrip": True, "special": True},
    }
    return {
        "none": {},
        "older": {
            "added_tokens.json": {"<pad>": size + 1, "<user>": size},
            "special_tokens_map.json": {
                "bos_token": {"content": "<s>", **FLAGS, "rstrip": True},
                "pad_token": "<pad>",
                "additional_special_tokens": ["<extra>"],
            },
        },
        "newer": {
            "tokenizer_config.json": {"added_tokens_decoder": numbered, "pad_token": "<pad>"},
            "added_tokens.json": {"<extra>": size},
        },
        "marked": {
            "tokenizer_config.json": {
                "bos_token": {"__type": "AddedToken", "content": "<s>", **FLAGS},
                "add_bos_token": True,
                "add_eos_token": True,
                "add_prefix_space": True,
                "extra_special_tokens": ["<user>"],
            }
        },
    }


def rewrite(folder, files, whole):
    """The vocabulary gains GPT-2's end token. Gives the tokenizer that Bitline reads."""
    table = json.loads((path := folder / "tokenizer.json").read_text())
    vocabulary = table["model"]["vocab"]
    vocabulary["<|endoftext|>"] = len(vocabulary)
    path.write_text(json.dumps(table))
    if not whole:
        tokenizers.Tokenizer.from_file(str(path)).model.save(str(folder))
        path.unlink()
    for name, content in files(len(vocabulary)).items():
        (folder / name).write_text(json.dumps(content))
    return Tokenizer(open_source(folder, with_weights=True).tokenizer, 1000)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("files", sidecars(0))
def test_added_and_special_tokens(copy, files, whole):
    ours = rewrite(copy.folder, lambda size: sidecars(size)[files], whole)
    theirs = transformers.AutoTokenizer.from_pretrained(copy.folder)
    for marked in (False, True):
        ids = ours.encode(TEXT, marked)
        assert ids.tolist() == theirs.encode(TEXT, add_special_tokens=marked)
    decoding = ours.decoding(ids[:0])
    shown = "".join(map(decoding.add, ids.tolist())) + decoding.rest()
    assert shown == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"}, "Qwen2Tokenizer"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": 1}}, "malformed: added_tokens"),
        ("added_tokens.json", {"<user>": 900}, "'<user>' has the number 900"),
    ],
)
def test_what_cannot_be_followed_is_refused(copy, name, content, message):
    with pytest.raises(BitlineError, match=message):
        rewrite(copy.folder, lambda _: {name: content}, whole=False)


def test_a_call_that_the_library_lacks_is_not_blamed_on_the_file(copy, monkeypatch):
    monkeypatch.setattr(tokenizers, "Tokenizer", object)
    with pytest.raises(AttributeError):
        Tokenizer((copy.folder / "tokenizer.json").read_bytes(), 300).encode("the", False)
