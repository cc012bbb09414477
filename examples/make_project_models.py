"""Make the audio and language models that `bitline new project` starts from.

python examples/make_project_models.py src/bitline/studio/data
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import tokenizers
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from bitline.studio import samples

CONTEXT = 64
STEPS, BATCH = 400, 16


def keypad_model() -> onnx.ModelProto:
    """Return a filter bank for the keypad's tones. A key's score is the sum of its two tones."""
    tones_hz = np.array([*samples.ROW_TONES_HZ, *samples.COLUMN_TONES_HZ])
    angles = 2 * np.pi * np.outer(np.arange(samples.FRAME), tones_hz) / samples.RATE_HZ
    window = np.hanning(samples.FRAME)[:, None] * 4 / samples.FRAME
    keys = np.zeros((len(tones_hz), len(samples.KEYS)))
    for key in range(len(samples.KEYS)):
        row, column = divmod(key, len(samples.COLUMN_TONES_HZ))
        keys[[row, len(samples.ROW_TONES_HZ) + column], key] = 1
    # Four phases, rectified and added, give 1 to 1.4 times a tone's amplitude at any phase of it.
    phases = [window * np.cos(angles + quarter * np.pi / 2) for quarter in range(4)]
    weights = {"filters": np.hstack(phases), "keys": np.vstack([keys] * len(phases))}
    nodes = [
        helper.make_node("MatMul", ["sound", "filters"], ["tones"], name="filter_bank"),
        helper.make_node("Relu", ["tones"], ["levels"], name="rectify"),
        helper.make_node("MatMul", ["levels", "keys"], ["scores"], name="keypad"),
    ]
    graph = helper.make_graph(
        nodes,
        "keypad",
        [helper.make_tensor_value_info("sound", TensorProto.FLOAT, [1, samples.FRAME])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [1, len(samples.KEYS)])],
        [numpy_helper.from_array(x.astype(np.float32), name) for name, x in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def train_storyteller(folder: Path) -> None:
    """Train a GPT-2 of two layers on made-up sentences, and save it as the hub would have it."""
    text = samples.story(sentences=4000, seed=100)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], 400, show_progress=False, special_tokens=["<end>"])
    tokens = torch.tensor(tokenizer.encode(text).ids)
    config = {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": CONTEXT}
    config |= {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config, **no_dropout))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.015, total_steps=STEPS)
    for _ in range(STEPS):
        batch = tokens[torch.randint(len(tokens) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT)]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"perplexity {loss.exp().item():.2f}")
    folder.mkdir(exist_ok=True)
    weights = {name: x.half().numpy() for name, x in model.transformer.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(
        json.dumps({"model_type": "gpt2"} | config, indent=2) + "\n"
    )


if __name__ == "__main__":
    onnx.save(keypad_model(), Path(sys.argv[1]) / "keypad.onnx")
    train_storyteller(Path(sys.argv[1]) / "storyteller")
