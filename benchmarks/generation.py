"""Chat, speech, T5, batches, experts and analog chips, with real models where there are any.

    python benchmarks/generation.py [--workloads FOLDER] [--only chat|speech|t5|serving|analog ...]

The models come from the Hugging Face hub, and their float results from transformers. Exits with 1
if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path

import soundfile
import torch
import transformers
from llm import CONTEXT, DISTILGPT2, PROMPT, SMOLLM2, WINDOWS, figures, in_floats
from speed import Row, show

WORKLOADS = Path(__file__).resolve().parents[2] / "shared" / "workloads"
WHISPER, FLAN_T5 = "openai/whisper-tiny", "google/flan-t5-small"
TURNS = "What is the capital of France?", "And of Italy?", "Which of the two is larger?"
QUESTIONS = (
    "What is the capital of France?",
    "Translate to German: The house is wonderful.",
    "Translate English to French: I like green apples.",
    "Answer the question: what color is the sky?",
    "Is this review positive or negative? The film was a waste of time.",
    "What is the opposite of hot?",
    "Summarize: The dog ran to the park, played with a ball, and then went home to sleep.",
    "Who wrote Romeo and Juliet?",
    "Which is larger, an elephant or a mouse?",
    "Complete the sentence: The sun rises in the",
    "What do bees make?",
    "Translate to Spanish: Good morning, my friend.",
    "How many legs does a spider have?",
    "Premise: A man eats. Hypothesis: A man sleeps. Does the premise entail the hypothesis?",
    "What language is spoken in Brazil?",
    "Fix the grammar: She go to school every day.",
    "Name a fruit that is yellow.",
    "What is the topic of this text? The team won the final match by three goals.",
    "Answer yes or no: can fish swim?",
    "What season comes after winter?",
)
# One layer of a small Mixtral has the proportions of the large ones.
EXPERTS = {
    "model_type": "mixtral",
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 4000,
}


def repeated(flag: str, values: tuple[str, ...]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def chat(data: Path, path: Path) -> Iterator[Row]:
    flags = "--chip", "npu-edge", "--context", 256, "--calib", data / "wikitext2/calib.txt"
    figures("compile", f"hf:{SMOLLM2}", *flags, "-o", path)
    turns = figures("chat", path, *repeated("--prompt", TURNS), "--tokens", 24)["turns"]
    tokenizer, messages, alike = transformers.AutoTokenizer.from_pretrained(SMOLLM2), [], 0
    for asked, turn in zip(TURNS, turns):
        messages.append({"role": "user", "content": asked})
        wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        alike += wanted == turn["prompt_token_ids"]
        messages.append({"role": "assistant", "content": turn["text"]})
    yield "names Paris", "Paris" in turns[0]["text"], ">=", 1, turns[0]["text"]
    cached = [turn["cached_tokens"] for turn in turns]
    yield "prompts as in transformers", alike, ">=", len(TURNS), f"tokens from the cache: {cached}"


def speech(data: Path, path: Path) -> Iterator[Row]:
    sound, rate_hz = soundfile.read(test := data / "speech/test.wav", dtype="float32")
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    frames = processor(sound, sampling_rate=rate_hz, return_tensors="pt").input_features
    wanted = processor.batch_decode(model.generate(frames), skip_special_tokens=True)[0].split()
    flags = "--chip", "npu-edge", "--calib", data / "speech/calib.wav"
    error = figures("compile", f"hf:{WHISPER}", *flags, "-o", path)["output_error"]
    found = figures("generate", path, "--audio", test)
    changes = SequenceMatcher(None, wanted, found["text"].split(), autojunk=False).get_opcodes()
    wrong = sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
    yield (
        "% of float's words",
        100 * wrong / len(wanted),
        "<=",
        5,
        f"{len(wanted)} words; {error=:.3f}",
    )
    first = f"the first token takes {found['first_token_ms']:.1f} ms"
    yield "cycles a token", figures("profile", path)["cycles"], "<=", 11_300_000 // 2, first


def t5(data: Path, path: Path) -> Iterator[Row]:
    flags = "--chip", "npu-edge", "--context", CONTEXT, "--calib", data / "wikitext2/calib.txt"
    error = figures("compile", f"hf:{FLAN_T5}", *flags, "-o", path)["output_error"]
    texts = figures("generate", path, *repeated("--prompt", QUESTIONS), "--tokens", 24)["texts"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN_T5)
    model, alike = transformers.T5ForConditionalGeneration.from_pretrained(FLAN_T5), 0
    for asked, got in zip(QUESTIONS, texts):
        new = model.generate(**tokenizer(asked, return_tensors="pt"), max_new_tokens=24)
        alike += tokenizer.decode(new[0], skip_special_tokens=True).strip() == got["text"].strip()
    yield "float's answers", alike, ">=", 18, f"of {len(QUESTIONS)}; {error=:.3f}"


def serving(_: Path, path: Path) -> Iterator[Row]:
    def profile(model: object, *flags: object) -> dict:
        figures("compile", model, "--chip", "npu-edge", "--timing-only", *flags, "-o", path)
        return figures("profile", path)

    one, eight = (profile(f"hf:{SMOLLM2}", "--context", CONTEXT, "--batch", n) for n in (1, 8))
    rates = [x["throughput_per_s"] for x in (one, eight)]
    yield (
        "batch of 8 / one",
        rates[1] / rates[0],
        ">=",
        6,
        f"{rates[1]:.0f} and {rates[0]:.1f} a second",
    )
    long = profile(f"hf:{SMOLLM2}", "--context", 8192)
    yield (
        "8,192 / bound",
        long["cycles"] / long["bound_cycles"],
        "<=",
        1.1,
        f"{long['cycles']:,} cycles",
    )
    cycles, config = [], path.with_name("config.json")
    for chosen in 2, 8:
        config.write_text(json.dumps(EXPERTS | {"num_experts_per_tok": chosen}))
        cycles.append(profile(config, "--context", CONTEXT)["cycles"])
    yield "2 of 8 experts / all", cycles[0] / cycles[1], "<=", 0.4, f"{cycles[0]:,} cycles"


def analog(data: Path, path: Path) -> Iterator[Row]:
    wanted, _ = in_floats(DISTILGPT2, test := data / "wikitext2/test.txt")
    text = "--context", CONTEXT, "--calib", data / "wikitext2/calib.txt"
    print("  chip       chips  perplexity  tokens/s  uJ a token")
    rises = {}
    for chip, chips in ("npu-multi", 1), ("sram-cim", 3), ("pcm-64", 20), ("pcm-64", 60):
        figures(
            "compile",
            f"hf:{DISTILGPT2}",
            "--chip",
            chip,
            "--set",
            f"chips={chips}",
            *text,
            "-o",
            path,
        )
        aged = ("--age", "1d") if chip == "pcm-64" else ()
        trials = ("--trials", 3, *aged) if aged else ()
        got = figures("evaluate", path, "--data", test, "--limit", WINDOWS, *trials)["perplexity"]
        found = figures("generate", path, "--prompt", PROMPT, *aged)
        rates = f"{found['tokens_per_s']:10,.0f}{found['energy_per_token_uj']:12,.0f}"
        print(f"  {chip:11}{chips:5}{got:12.2f}{rates}", flush=True)
        rises[chip, chips] = 100 * (got / wanted - 1)
    yield "pcm-64, % above float", rises["pcm-64", 60], "<=", 15, f"float has {wanted:.2f}"


def main() -> int:
    parts = {"chat": chat, "speech": speech, "t5": t5, "serving": serving, "analog": analog}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", type=Path, default=WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        given = options.workloads / "data", Path(scratch, "model.blp")
        met = [show(name, parts[name](*given)) for name in options.only]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
