"""What `run` says in words: the labels of photos, and the transcript of a recording."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import bitline
from bitline._base.types import Array
from bitline.cli import terminal
from bitline.data.card import Guess, best_guesses
from bitline.data.folders import IMAGES, listing
from bitline.data.loading import Folder
from bitline.sim.analog import Conditions

_GUESSES = 5
_SAMPLES_SHOWN = 20  # where all the scores go to a file too

Labelled = list[tuple[str, list[Guess]]]  # each sample's name, and its likeliest classes


def hears(program: bitline.Program, data: Path) -> bool:
    """Tell whether this is a speech model, and the data sound and not its features."""
    language = program._binary.language
    encoder = language.serving.encoder if language else None
    return bool(encoder and encoder.mel) and data.suffix.lower() not in (".npy", ".npz")


def transcribed(
    program: bitline.Program, sound: Path, conditions: Conditions | None
) -> tuple[str, Array]:
    """Return the text and the tokens that `generate --audio` gives with its default flags."""
    from bitline.runtime.generation.replies import replies
    from bitline.runtime.generation.rules import Sampling
    from bitline.runtime.generation.session import language_of, read_sources, tokenizer_of
    from bitline.runtime.generation.tokens import Generator, encoder_prompt

    binary, language = program._binary, language_of(program._binary)
    prompts = [encoder_prompt(language, clip) for clip in read_sources(binary, sound)]
    generator, tokenizer = Generator(program._chip, conditions, Sampling()), tokenizer_of(binary)
    batch = language.serving.batch
    made = [
        reply
        for first in range(0, len(prompts), batch)
        for reply in replies(generator, tokenizer, prompts[first : first + batch], None, ())
    ]
    tokens = np.array([token for reply in made for token in reply.token_ids], np.int32)
    return " ".join(reply.text for reply in made if reply.text), tokens


def labelled(program: bitline.Program, data: Any, outputs: dict[str, Array]) -> Labelled:
    """Return the likeliest classes of each sample, or nothing if the program names none."""
    if not program.labels:
        return []
    guesses = best_guesses(program.labels, next(iter(outputs.values())), _GUESSES)
    if not isinstance(data, Folder):
        return [(f"sample {number}", each) for number, each in enumerate(guesses)]
    with warnings.catch_warnings(action="ignore"):  # which the run has given already
        paths, _ = listing(data.path, IMAGES)
    return list(zip(map(str, paths), guesses))


def labels_json(samples: Labelled) -> list[dict[str, Any]]:
    return [
        {"sample": name, "label": guesses[0].label, "top": [*map(asdict, guesses)]}
        for name, guesses in samples
    ]


def say_labels(samples: Labelled, is_saved: bool) -> None:
    """Print several classes for a lone sample, and otherwise the likeliest of each."""
    if len(samples) == 1:
        for guess in samples[0][1]:
            terminal.say(f"{guess.probability:6.1%}  {guess.label}")
        return
    shown = samples[:_SAMPLES_SHOWN] if is_saved else samples
    rows = ([name, f"{best.probability:6.1%}", best.label] for name, (best, *_) in shown)
    terminal.table(["", "", ""], rows, left=3)
    if len(shown) < len(samples):
        terminal.say(f"--json has all {len(samples):,}.")
