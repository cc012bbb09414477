"""The figures that `bitline models` shows, from each model's binary for each preset.

    python benchmarks/zoo.py [--workloads FOLDER] [--only MODEL ...] [--chip PRESET ...] [--again]

Each result goes into src/bitline/zoo/data/figures.json at once, and pairs that are there already
are left out unless `--again` is given, so a run can be stopped and resumed. Programs are calibrated
and verified as `models get` does it. Exits with 1 if a check fails, or if an image classifier is
over 2 points below float on a digital chip.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime

import bitline
from bitline.cli.answers import transcribed
from bitline.compiler.frontend.zoo import inputs
from bitline.compiler.frontend.zoo.recipes import PREFIX, Recipe, all_recipes, recipe_named
from bitline.data.loading import load_samples
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Port
from bitline.runtime.generation.replies import replies
from bitline.runtime.generation.rules import Sampling
from bitline.runtime.generation.session import tokenizer_of
from bitline.runtime.generation.tokens import Generator, encoder_prompt
from bitline.zoo.figures import PRESETS, Measured, Refused, read_figures, score_text, write_figures
from bitline.zoo.programs import FailedCheck, refusal, verified

WORKLOADS = Path(__file__).resolve().parents[2] / "shared" / "workloads"
MOST_POINTS_LOST = 2
AGE = "1d"  # of analog cells, which is what `compile` plans for
WINDOWS, ANSWER_TOKENS = 2, 24
Score = tuple[str, float, float | None, int]  # the metric, the score, float's score, the samples


def age_for(program: bitline.Program) -> str | None:
    return AGE if program._binary.chip.matrix.is_analog else None


@cache
def float_top1(name: str, port: Port, photos: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = inputs.network_of(recipe_named(name)).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    samples, labels = load_samples([port], inputs.data_for(PREFIX + name, photos))
    classes = [session.run(None, {port.name: x})[0].argmax() for x in samples.values[port.name]]
    return float(np.mean(np.array(classes) == labels))


def top1(program: bitline.Program, recipe: Recipe, data: Path) -> Score:
    photos = data / "imagenet" / "test"
    found = program.evaluate(photos, age=age_for(program), threads=1)
    in_floats = float_top1(recipe.name, program._binary.inputs[0], photos)
    return "top1", found.score, in_floats, found.samples


@cache
def float_perplexity(name: str, context: int, text: Path) -> float:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = tokenizer.encode(text.read_text("utf-8"), add_special_tokens=False, verbose=False)
    windows = torch.tensor(ids[: WINDOWS * context]).reshape(WINDOWS, context)
    with torch.no_grad():
        return float(model(windows, labels=windows).loss.exp())


def perplexity(program: bitline.Program, recipe: Recipe, data: Path) -> Score:
    text = data / "wikitext2" / "test.txt"
    found = program.evaluate(text, limit=WINDOWS, age=age_for(program), threads=1)
    in_floats = float_perplexity(recipe.weights, recipe.context, text)
    return "perplexity", found.score, in_floats, WINDOWS * recipe.context


@cache
def float_words(name: str, recording: Path) -> list[str]:
    import soundfile
    import transformers

    sound, rate_hz = soundfile.read(recording, dtype="float32")
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    frames = processor(sound, sampling_rate=rate_hz, return_tensors="pt").input_features
    return processor.batch_decode(model.generate(frames), skip_special_tokens=True)[0].split()


def words(program: bitline.Program, recipe: Recipe, data: Path) -> Score:
    """Score a transcript against float's. A word that is added counts as one that is wrong."""
    recording = data / "speech" / "test.wav"
    conditions = program._conditions(None, False, 0, age_for(program))
    wanted = float_words(recipe.weights, recording)
    got = transcribed(program, recording, conditions)[0].split()
    changes = SequenceMatcher(None, wanted, got, autojunk=False).get_opcodes()
    wrong = sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
    return "words", max(1 - wrong / len(wanted), 0), None, len(wanted)


@cache
def float_answers(name: str) -> dict[str, str]:
    import transformers
    from generation import QUESTIONS

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, found = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), {}
    for asked in QUESTIONS:
        new = model.generate(**tokenizer(asked, return_tensors="pt"), max_new_tokens=ANSWER_TOKENS)
        found[asked] = tokenizer.decode(new[0], skip_special_tokens=True).strip()
    return found


def answers(program: bitline.Program, recipe: Recipe, _: Path) -> Score:
    conditions = program._conditions(None, False, 0, age_for(program))
    generator = Generator(program._chip, conditions, Sampling())
    tokenizer, wanted, alike = tokenizer_of(program._binary), float_answers(recipe.weights), 0
    for asked, answer in wanted.items():
        prompt = encoder_prompt(program._binary.language, tokenizer.encode(asked, marked=True))
        (reply,) = replies(generator, tokenizer, [prompt], ANSWER_TOKENS, ())
        alike += reply.text.strip() == answer
    return "answers", alike / len(wanted), None, len(wanted)


SCORES: dict[str, Callable[[bitline.Program, Recipe, Path], Score]] = {
    "image classification": top1,
    "speech recognition": words,
    "text generation": perplexity,
    "chat": perplexity,
    "text to text": answers,
}


def measure(recipe: Recipe, chip: Chip, data: Path, keep: Path | None) -> Measured | Refused:
    if reason := refusal(recipe, chip):
        return Refused(reason)
    try:
        program = verified(recipe, chip)
    except DoesNotFit as error:
        return Refused(str(error))
    if keep:
        program.save(keep / f"{recipe.name}-{chip.name}.blp")
    profile = program.profile()
    score = SCORES[recipe.task](program, recipe, data)
    return Measured(*score, profile.cycles, profile.energy_uj)


def is_too_far_off(found: Measured | Refused, chip: Chip) -> bool:
    if isinstance(found, Refused) or found.metric != "top1" or chip.matrix.is_analog:
        return False
    return round(100 * (found.float_score - found.score), 6) > MOST_POINTS_LOST


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", type=Path, default=WORKLOADS)
    parser.add_argument("--only", nargs="+", choices=all_recipes(), default=all_recipes())
    parser.add_argument("--chip", nargs="+", choices=PRESETS, default=PRESETS)
    parser.add_argument("--again", action="store_true", help="measure what is known too")
    parser.add_argument("--refusals", action="store_true", help="find only what does not fit")
    parser.add_argument("--keep", type=Path, help="a folder for the programs")
    options, missed = parser.parse_args(), []
    warnings.simplefilter("ignore", bitline.BitlineWarning)
    for preset, name in ((preset, name) for preset in options.chip for name in options.only):
        recipe, chip, start = recipe_named(name), bitline.load_chip(preset), time.process_time()
        found = None if options.again else read_figures().get(name, {}).get(preset)
        try:
            if found is None and options.refusals:
                found = Refused(reason) if (reason := refusal(recipe, chip)) else None
            elif found is None:
                found = measure(recipe, chip, options.workloads / "data", options.keep)
        except FailedCheck as error:
            print(error, flush=True)
            missed.append(f"{name} on {preset}")
        if found is None:
            continue
        figures = read_figures()
        figures.setdefault(name, {})[preset] = found
        write_figures(figures)
        text = found.reason if isinstance(found, Refused) else score_text(found)
        print(f"{name} on {preset}: {text} ({time.process_time() - start:.0f} s)", flush=True)
        if is_too_far_off(found, chip):
            missed.append(f"{name} on {preset}")
    if missed:
        print("Missed:", ", ".join(missed))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
