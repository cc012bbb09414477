"""Each extra does its work. These tests need no framework, so `make versions` can run them."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from bitline.cli.main import main

WORDS = ["<unk>", "the", "chip", "reads", "a", "row"]
WIDTH, POSITIONS = 16, 32


def test_every_requirement_has_a_floor():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = [project["dependencies"], *(extras[name] for name in extras.keys() - {"dev"})]
    assert [x for requirements in listed for x in requirements if ">=" not in x] == []


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("line", ["", "new", "compile", "chips --jsn", "export p --to pdf -o q"])
def test_a_wrong_command_line_gets_its_usage(line):
    words = [sys.executable, "-m", "bitline", *line.split()]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert "Usage" in done.stdout + done.stderr and "Traceback" not in done.stderr


def save_counting_model(folder):
    """Save a GPT-2 that follows each of WORDS with the next. Its one layer adds nothing."""
    from ml_dtypes import bfloat16

    embeddings = np.eye(len(WORDS), WIDTH)
    tensors = {"wte.weight": embeddings, "wpe.weight": np.zeros((POSITIONS, WIDTH))}
    for name in "h.0.ln_1", "h.0.ln_2", "ln_f":
        tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, size in sizes.items():
        weight = np.random.default_rng(0).normal(0, 0.001, np.multiply(size, WIDTH))
        tensors |= {f"h.0.{name}.weight": weight, f"h.0.{name}.bias": np.zeros(weight.shape[1])}
    tensors["lm_head.weight"] = np.roll(embeddings, 1, axis=0)
    save_file({k: x.astype(bfloat16) for k, x in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "gpt2",
        "n_embd": WIDTH,
        "n_head": 1,
        "n_layer": 1,
        "n_positions": POSITIONS,
        "vocab_size": len(WORDS),
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": WORDS[0]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_a_language_model_compiles_and_generates(tmp_path, monkeypatch, capsys):
    def run(line):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        out, err = capsys.readouterr()
        assert exit.value.code == 0, err
        return json.loads(out)

    monkeypatch.chdir(tmp_path)
    save_counting_model(tmp_path)
    Path("text.txt").write_text("the chip reads a row " * 20)
    run("compile config.json --chip npu-edge --calib text.txt -o lm.blp --json")
    assert run("generate lm.blp --prompt the --tokens 3 --json")["text"] == " chip reads a"
