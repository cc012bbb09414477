import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from decoders import Decoder, decoder, edit_json, text, tokens
from scipy.special import log_softmax

COMPILE = "compile model --chip sram-cim --context 40"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    model = decoder(tmp_path_factory.mktemp("llama"), "llama")
    return model, model.compile()


@pytest.fixture
def model(bitline, made):
    """Adds the folder `model`, its program lm.blp, and text.txt."""
    made[1].save("lm.blp")
    Path("text.txt").write_bytes(text(200).encode())
    return Decoder(Path(shutil.copytree(made[0].folder, "model")), made[0].module)


@pytest.fixture
def tokenizer(model):
    return tokenizers.Tokenizer.from_file("model/tokenizer.json")


def test_a_program_generates_without_its_model(bitline, model, tokenizer):
    assert "KV cache of 40 tokens" in bitline(f"{COMPILE} --calib text.txt -o own.blp").out
    shutil.rmtree("model")
    found = bitline("generate own.blp --prompt café --tokens 9 --json").json
    assert len(found["token_ids"]) == 9
    assert found["text"] == tokenizer.decode(found["token_ids"])
    assert min(found[key] for key in ("first_token_ms", "tokens_per_s", "energy_per_token_uj")) > 0
    ids = tokenizer.encode("café").ids + found["token_ids"]
    scores = model.logits([ids[:-1]])[0, -9:]
    assert (scores.max(axis=1) - scores[range(9), found["token_ids"]]).max() < 0.15
    shown = bitline("generate own.blp --prompt café --tokens 9").out
    assert shown.startswith("café") and "tokens a second" in shown


@pytest.mark.parametrize("count", range(1, 9))
def test_text_may_end_within_a_character(bitline, model, tokenizer, count):
    found = bitline(f"generate lm.blp --prompt the --tokens {count} --json").json
    assert found["text"] == tokenizer.decode(found["token_ids"])


def test_generation_stops_at_the_end_token(bitline, model):
    ids = bitline("generate lm.blp --prompt the --tokens 8 --json").json["token_ids"]
    edit_json(Path("model/generation_config.json"), eos_token_id=[299, ids[3]])
    np.save("calib.npy", tokens(256, seed=1))
    bitline(f"{COMPILE} --calib calib.npy -o own.blp")
    found = bitline("generate own.blp --prompt the --tokens 8 --json").json
    assert found["token_ids"] == ids[: ids.index(ids[3]) + 1]


def test_a_prompt_at_and_beyond_the_context(bitline, model):
    full = bitline(f"generate lm.blp --prompt {'#' * 38} --tokens 5 --json")
    assert len(full.json["token_ids"]) == 3 and "room for 3 more" in full.err
    assert len(bitline(f"generate lm.blp --prompt {'#' * 40} --json").json["token_ids"]) == 1
    beyond = bitline(f"generate lm.blp --prompt {'#' * 41}", status=2)
    assert "has 41 tokens, and the program's context is 40" in beyond.err and not beyond.out


def test_text_cannot_steer_the_terminal(bitline, model):
    line = "generate lm.blp --prompt \x1b[2J\r\x9b --tokens 30"
    assert not bitline(f"{line} --json").json["text"].isprintable()
    assert all(c.isprintable() or c in "\n\t" for c in bitline(line).out)


def test_a_terminal_that_lacks_a_character(bitline, model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    bitline("generate lm.blp --prompt 行列")
    assert raw.getvalue().startswith(rb"\u884c\u5217")


def test_perplexity_is_that_of_transformers(bitline, model, tokenizer):
    windows = np.reshape(tokenizer.encode(text(200)).ids[:120], (3, 40))
    chances = log_softmax(model.logits(windows)[:, :-1], axis=2)
    wanted = np.exp(-np.take_along_axis(chances, windows[:, 1:, None], axis=2).mean())
    found = bitline("evaluate lm.blp --data text.txt --limit 3 --json").json
    assert found["samples"] == 3 and found["perplexity"] == pytest.approx(wanted, rel=0.01)
    Path("WINDOWS.TXT").write_bytes(text(200).replace("\n", "\r\n").encode("utf-8-sig"))
    assert bitline("evaluate lm.blp --data WINDOWS.TXT --limit 3 --threads 2 --json").json == found
    assert "on 3 windows" in bitline("evaluate lm.blp --data text.txt --limit 3").out


def test_run_takes_text_or_tokens(bitline, model, tokenizer):
    Path("short.txt").write_text("the chip reads a token")
    np.savez("ids.npz", input_ids=[tokenizer.encode("the chip reads a token").ids] * 2)
    bitline("run lm.blp --input short.txt -o text.npz")
    bitline("run lm.blp --input ids.npz -o both.npz --order random")
    np.testing.assert_array_equal(np.load("both.npz")["logits"][1], np.load("text.npz")["logits"])


def test_verify_tells_its_model_from_another(bitline, model):
    line = "verify lm.blp --model model --data text.txt --json"
    assert [check["ok"] for check in bitline(line).json["checks"]] == [True] * 3
    model.module.save_pretrained("other")
    edit_json(Path("other/config.json"), hidden_act="relu")
    checks = bitline(line.replace(" model", " other"), status=1).json["checks"]
    assert [check["ok"] for check in checks] == [False, True, True]


@pytest.mark.parametrize("flags", ["", " --timing-only", " --set mesh=1,1 --set matrix.arrays=4"])
def test_assembly_round_trips(bitline, model, flags):
    bitline(f"{COMPILE} -o own.blp{flags}")
    Path("own.s").write_text(bitline("inspect own.blp --stage asm").out)
    bitline("asm own.s --base own.blp -o again.blp")
    assert Path("again.blp").read_bytes() == Path("own.blp").read_bytes()


def test_inspect_and_profile(bitline, model):
    assert "'layer1.up': [176, 48]" in bitline("inspect lm.blp").out
    assert json.loads(bitline("inspect lm.blp --stage plan").out)["context"] == 40
    found = bitline("profile lm.blp --json").json
    assert not found["host_ops"] and found["macs"] == found["macs_on_chip"]
    assert {"embedding", "layer1.attention", "head"} < {x["name"] for x in found["layers"]}
    assert "one token, the last of a context of 40" in bitline("profile lm.blp").out


def test_a_configuration_alone_compiles_for_timing(bitline, model):
    shutil.move("model/config.json", "7b.json")
    done = bitline("compile 7b.json --chip sram-cim --context 40 --timing-only -o bare.blp")
    assert not done.err
    bare, whole = (bitline(f"profile {name}.blp --json").json for name in ("bare", "lm"))
    assert [x.pop("activity")["weights"] for x in (bare, whole)] == ["stated", "stored"]
    for figures in bare, whole:  # the cells' energy alone depends on the weights
        del figures["energy_uj"], figures["energy_range_uj"], figures["energy_by_part_uj"]["matrix"]
        for layer in figures["layers"]:
            del layer["energy_uj"]
    assert bare == whole
    for line in (
        "generate bare.blp --prompt the",
        "run bare.blp --input text.txt -o out.npz",
        "evaluate bare.blp --data text.txt",
        "verify bare.blp --model model --data text.txt",
        "export bare.blp --to arrays -o out.npz",
    ):
        assert "--timing-only" in bitline(line, status=2).err


def test_without_calibration_text_there_is_a_warning(bitline, model):
    assert "random tokens" in bitline(f"{COMPILE} -o own.blp").err
    assert "random tokens" in bitline("evaluate own.blp --data text.txt --limit 1").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate npu-edge.blp --prompt the", "no language model"),
        ("evaluate npu-edge.blp --data text.txt", "only a language model takes text"),
        ("compile m.onnx --chip npu-edge --calib text.txt -o x.blp", "only a language model"),
        ("compile m.onnx --chip npu-edge --context 8 -o x.blp", "for a language model"),
        ("compile some/model --chip sram-cim --context 8 -o x.blp", "hf:some/model"),
        ("compile some/model --chip sram-cim -o x.blp", "hf:some/model"),
        ("compile https://huggingface.co/a/b/tree/main --chip sram-cim -o x.blp", "write hf:a/b"),
        ("compile model/model.safetensors --chip sram-cim -o x.blp", "its folder"),
        (f"{COMPILE} --calib missing.txt -o x.blp", "no such file"),
        (f"{COMPILE} -o model/model.safetensors", "is an input"),
        ("generate lm.blp --prompt=", "empty"),
        ("generate lm.blp --prompt \udcff", "cannot take this text"),
        ("run lm.blp --input text.txt -o out.npz", "context is 40 tokens"),
        ("evaluate lm.blp --data empty.txt", "two tokens or more"),
        ("evaluate lm.blp --data wide.txt", "UTF-8"),
        ("evaluate lm.blp --data data.npz", "tokens come as"),
        ("verify lm.blp --model m.onnx --data text.txt", "is none"),
        ("verify npu-edge.blp --model model --data data.npz", "language model"),
        ("export lm.blp --to pimsim -o out.json", "parameters of a launch"),
    ],
)
def test_mistakes_get_a_clear_message(bitline, model, line, message):
    Path("empty.txt").touch()
    Path("wide.txt").write_text("the chip", encoding="utf-16")
    assert message in bitline(line, status=2).err
