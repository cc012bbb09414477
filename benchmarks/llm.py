"""Real language models on sram-cim: perplexity, speed over 1 to 8 chips, and a 7B configuration.

    python benchmarks/llm.py [--texts FOLDER] [--only perplexity|chips|7b ...]

The models come from the Hugging Face hub, and their float perplexity from transformers. The folder
holds WikiText-2 as calib.txt and test.txt. Exits with 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from speed import Row, command, show

import bitline
from bitline.hardware.isa.instructions import Setw

TEXTS = Path(__file__).resolve().parents[2] / "shared" / "workloads" / "data" / "wikitext2"
DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FOUR_BITS = {DISTILGPT2: 4, SMOLLM2: 12}  # percent of perplexity that they may cost
CONTEXT, WINDOWS = 128, 8
PROMPT, TOKENS = "The history of the city begins in the", 32
LLAMA_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}


def figures(*arguments: object) -> dict:
    words = [sys.executable, "-m", "bitline", *map(str, arguments), "--json"]
    done = subprocess.run(words, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"failed: {' '.join(words)}\n{done.stderr.decode()}")
    return json.loads(done.stdout)


def compiled(name: str, texts: Path, path: Path, *flags: object) -> tuple[float, float]:
    options = "--chip", "sram-cim", "--context", CONTEXT, "--calib", texts / "calib.txt"
    return command("compile", f"hf:{name}", *options, "-o", path, *flags)


def generated(path: Path) -> dict:
    return figures("generate", path, "--prompt", PROMPT, "--tokens", TOKENS)


def in_floats(name: str, text: Path) -> tuple[float, list[int]]:
    """The perplexity, and the prompt's tokens."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = tokenizer.encode(text.read_text("utf-8"), add_special_tokens=False, verbose=False)
    windows = torch.tensor(ids[: WINDOWS * CONTEXT]).reshape(WINDOWS, CONTEXT)
    with torch.no_grad():
        return float(model(windows, labels=windows).loss.exp()), tokenizer.encode(PROMPT)


def accuracy(name: str, texts: Path, folder: Path) -> Iterator[Row]:
    path, data = folder / "model.blp", ("--data", texts / "test.txt", "--limit", WINDOWS)
    wanted, prompt = in_floats(name, texts / "test.txt")
    compiled(name, texts, path)
    got = figures("evaluate", path, *data)["perplexity"]
    yield (
        "perplexity, % off float",
        100 * abs(got / wanted - 1),
        "<=",
        3,
        f"{got:.2f} against {wanted:.2f}",
    )
    new = generated(path)["token_ids"]
    scores = bitline.load(path).run(np.array(prompt + new[:-1]))["logits"]
    differing = np.count_nonzero(scores[-len(new) :].argmax(axis=1) != new)
    yield "tokens the cache changes", differing, "<=", 0, f"of {len(new)}"
    compiled(name, texts, path, "--weight-bits", 4)
    four = figures("evaluate", path, *data)["perplexity"]
    yield "4 bits, % above float", 100 * (four / wanted - 1), "<=", FOUR_BITS[name], f"{four:.2f}"


def rewrites(path: Path) -> int:
    """The instructions that load weights from `global`."""
    queues = bitline.load(path)._binary.code.queues
    return sum(isinstance(step, Setw) for queue in queues for step in queue.body)


def over_chips(texts: Path, folder: Path) -> Iterator[Row]:
    paths, rates, costs = {n: folder / f"{n}.blp" for n in range(1, 9)}, {}, {}
    print("  chips  cores  SETWs  first token, ms  tokens/s  uJ a token")
    for chips, path in paths.items():
        own = compiled(DISTILGPT2, texts, path, "--set", f"chips={chips}")
        start, found = time.perf_counter(), generated(path)
        costs[chips] = *own, len(found["token_ids"]) / (time.perf_counter() - start)
        rates[chips], cores = found["tokens_per_s"], bitline.load(path).profile().cores_used
        print(
            f"  {chips:5}{cores:7}{rewrites(path):7}{found['first_token_ms']:17.3f}"
            f"{rates[chips]:10,.0f}{found['energy_per_token_uj']:12,.0f}",
            flush=True,
        )
    seconds, gigabytes, wall_rates = zip(*costs.values())
    yield "compile, s", max(seconds), "<=", 90, "the most of the eight"
    yield "compile, GB", max(gigabytes), "<=", 4, "likewise"
    yield "tokens a wall second", min(wall_rates), ">=", 2, "the least, with start-up and loading"
    yield "SETWs on 4 chips", rewrites(paths[4]), "<=", 0, f"{rewrites(paths[1])} on one"
    yield "4 chips / 1 chip", rates[4] / rates[1], ">=", 10, "in simulated tokens a second"


def seven_billion(folder: Path) -> Iterator[Row]:
    config, path = folder / "config.json", folder / "7b.blp"
    config.write_text(json.dumps(LLAMA_7B))
    flags = "--chip", "sram-cim", "--set", "chips=256", "--timing-only"
    seconds, gigabytes = zip(
        command("compile", config, *flags, "-o", path), command("profile", path)
    )
    yield "compile and profile, s", sum(seconds), "<=", 300, f"{seconds[0]:.0f} s to compile"
    yield "compile and profile, GB", max(gigabytes), "<=", 8, ""
    yield "SETWs", rewrites(path), "<=", 0, ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parts = ["perplexity", "chips", "7b"]
    parser.add_argument("--texts", type=Path, default=TEXTS)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder, texts = Path(scratch), options.texts
        # A child's peak memory counts its parent's, so the float models are loaded last.
        if "chips" in options.only:
            met.append(show(f"{DISTILGPT2} over chips", over_chips(texts, folder)))
        if "7b" in options.only:
            met.append(show("Llama 7B on 256 chips, timing only", seven_billion(folder)))
        if "perplexity" in options.only:
            met += [show(name, accuracy(name, texts, folder)) for name in (DISTILGPT2, SMOLLM2)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
