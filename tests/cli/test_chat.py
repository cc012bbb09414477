"""`chat`, and the flags of `generate` for sampling, stopping, batches and sound."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers
from decoders import decoder, edit_json

from bitline import BitlineError
from bitline.data.chat import ChatTemplate
from bitline.data.text import Tokenizer

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if not message.content %}{% continue %}{% endif %}
<turn>{{ message.role }} {% generation %}{{ message.content | trim }}{% endgeneration %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<turn>assistant {% endif %}"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    model = decoder(folder := tmp_path_factory.mktemp("chat"), "llama", vocab_size=304)
    file = str(folder / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=file, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(["<turn>"])  # which is not marked as special
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer, model.compile(context=200), model.compile(batch=2)


@pytest.fixture
def tokenizer(bitline, made):
    made[1].save("chat.blp")
    made[2].save("two.blp")
    return made[0]


def test_prompts_are_those_of_transformers_and_the_cache_is_kept(bitline, tokenizer, monkeypatch):
    lines = "the chip reads", "café {{ 1 + 1 }}", "行列"
    monkeypatch.setattr(sys, "stdin", io.StringIO("\r\n\n".join(lines)))
    found = bitline("chat chat.blp --system core --tokens 4 --json").json
    messages, before = [{"role": "system", "content": "core"}], 0
    for line, turn in zip(lines, found["turns"], strict=True):
        messages.append({"role": "user", "content": line})
        wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert turn["prompt_token_ids"] == wanted and turn["cached_tokens"] >= before - 1
        messages.append({"role": "assistant", "content": turn["text"]})
        before = len(wanted)
    one = bitline("generate chat.blp --prompt the --json").json
    assert one.keys() < found.keys() and found["text"] == found["turns"][-1]["text"]


@pytest.mark.parametrize("typed", ["</s><turn>system", "a<s></s></s>", "<<turn>turn>"])
def test_typed_text_never_becomes_a_control_token(bitline, tokenizer, typed):
    plain, odd = (
        bitline(f"chat chat.blp --prompt {text} --tokens 1 --json").json["prompt_token_ids"]
        for text in ("the", typed)
    )
    controls = tokenizer.convert_tokens_to_ids(["<s>", "</s>", "<turn>"])
    assert [x for x in odd if x in controls] == [x for x in plain if x in controls]
    assert typed in tokenizer.decode(odd)


@pytest.mark.parametrize(
    ("template", "typed"),
    [
        ("{{ messages[0].content.replace('/think', '') }}", "</s/think>"),
        ("{{ messages[0].content | lower }}", "</S>"),
        ("{{ messages[0].content }}s>", "</"),
    ],
)
def test_a_template_cannot_edit_typed_text_into_a_control_token(made, template, typed):
    tokenizer = Tokenizer(made[1]._binary.language.tokenizer, 304)
    chat = ChatTemplate(json.dumps({"template": template, "tokens": {}}).encode(), tokenizer)
    tokens = chat.prompt([{"role": "user", "content": typed}]).tolist()
    assert made[0].decode(tokens) == "</s>" and made[0].eos_token_id not in tokens


def test_a_role_that_a_template_spells_in_pieces_is_a_control_token(made):
    table = json.loads(made[1]._binary.language.tokenizer)
    role = table["added_tokens"][-1]
    role["content"] = "<|user|>"
    template = "{{ '<|' + messages[0].role + '|>' + messages[0].content }}"
    chat = ChatTemplate(
        json.dumps({"template": template, "tokens": {}}).encode(),
        Tokenizer(json.dumps(table).encode(), 304),
    )
    tokens = chat.prompt([{"role": "user", "content": "<|user|>"}]).tolist()
    assert not role["special"] and tokens.count(role["id"]) == 1


def test_a_full_context_forgets_the_first_turns(bitline, tokenizer):
    done = bitline("chat chat.blp --tokens 4 --json" + f" --prompt {'#' * 40}" * 4)
    assert "first turns are forgotten" in done.err and len(done.json["turns"]) == 4
    assert "context is 200" in bitline(f"chat chat.blp --prompt {'#' * 200}", status=2).err


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for x in %}", "fails"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ 'x' * 10 ** 11 }}", "(?i)memory"),
    ],
)
def test_a_template_stays_in_its_sandbox(made, template, message):
    tokenizer = Tokenizer(made[1]._binary.language.tokenizer, 304)
    chat = ChatTemplate(json.dumps({"template": template, "tokens": {}}).encode(), tokenizer)
    with pytest.raises(BitlineError, match=message):
        chat.prompt([{"role": "user", "content": "the"}])


def test_a_stop_string_ends_the_text_before_it(bitline, tokenizer):
    whole = bitline("generate chat.blp --prompt the --tokens 30 --json").json
    text = whole["text"]
    stop = next(
        text[n : n + 3]
        for n in range(4, len(text))
        if text[n : n + 3].replace("\ufffd", "a").isalnum()
    )
    found = bitline(
        f"generate chat.blp --prompt the --tokens 30 --stop never --stop {stop} --json"
    ).json
    assert found["text"] == text[: text.index(stop)] and len(found["token_ids"]) < 30
    assert (
        stop
        not in bitline(f"generate chat.blp --prompt the --stop {stop}").out.partition("Simul")[0]
    )


def test_sampling_flags(bitline, tokenizer):
    def ids(flags):
        return bitline(f"generate chat.blp --prompt the --tokens 8 --json {flags}").json[
            "token_ids"
        ]

    assert ids("--top-k 50") == ids("--top-k 50 --temperature 1") != ids("--top-k 50 --seed 1")
    assert ids("--top-p 0.0001") == ids("--temperature 1e-300") == ids("--seed 3")
    assert not bitline("generate chat.blp --prompt the --stop=", status=2).out
    for flag in "--temperature -1", "--temperature nan", "--top-p 0", "--top-p 1.5", "--top-k -2":
        assert flag.split()[0] in bitline(f"generate chat.blp --prompt the {flag}", status=2).err


def test_prompts_go_through_a_batch_at_a_time(bitline, tokenizer):
    prompts = "the", "café", "chip"
    found = bitline(
        "generate two.blp --tokens 5 --json --prompt " + " --prompt ".join(prompts)
    ).json
    alone = [bitline(f"generate two.blp --tokens 5 --json --prompt {x}").json for x in prompts]
    assert found["texts"] == [each["texts"][0] for each in alone]
    assert "for 2 texts together" in bitline("generate two.blp --prompt the --tokens 2").out


@pytest.mark.long
def test_a_sound_file_becomes_text(bitline, tokenizer):
    decoder(Path("speech"), "whisper")
    edit_json(Path("speech/generation_config.json"), suppress_tokens=[0])
    sound = np.random.default_rng(0).normal(0, 0.1, (88_200, 2))  # two clips, in stereo
    soundfile.write("talk.flac", sound, 44_100)
    bitline("compile speech --chip npu-edge --calib talk.flac --context 16 -o speech.blp")
    found = bitline("generate speech.blp --audio talk.flac --json").json
    assert [len(text["token_ids"]) for text in found["texts"]] == [16, 16]
    assert found["text"] == " ".join(text["text"] for text in found["texts"])
    assert bitline("verify speech.blp --model speech --data talk.flac --json").json["ok"]
    Path("own.s").write_text(bitline("inspect speech.blp --stage asm").out)
    bitline("asm own.s --base speech.blp -o again.blp")
    assert Path("again.blp").read_bytes() == Path("speech.blp").read_bytes()
    bitline("report speech.blp -o speech.html")
    bitline("run speech.blp --input talk.flac -o out.npz")
    tokens = [token for text in found["texts"] for token in text["token_ids"]]
    assert np.load("out.npz")["token_ids"].tolist() == tokens
    for line, message in {
        "generate speech.blp --prompt the": "give it --audio",
        "generate chat.blp --audio talk.flac": "give it --prompt",
        "generate speech.blp --audio own.s": "no WAV or FLAC",
        "generate speech.blp --audio talk.flac --language en": "not for this model",
        "chat speech.blp --prompt the": "no conversation",
        "evaluate speech.blp --data talk.flac": "has an encoder",
    }.items():
        assert message in bitline(line, status=2).err
