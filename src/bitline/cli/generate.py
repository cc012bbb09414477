"""`bitline generate`: continue a text with a language model, and time that."""

from dataclasses import asdict
from itertools import chain, tee
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.cli.terminal import figure
from bitline.errors import BitlineError


def command(
    program: options.ProgramFile,
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    tokens: Annotated[int, typer.Option(min=1, help="New tokens, at most.")] = 32,
    ideal: options.Ideal = False,
    seed: options.Seed = 0,
    age: options.Age = None,
    as_json: options.Json = False,
) -> None:
    from bitline.runtime.generation.session import tokenizer_of
    from bitline.runtime.generation.tokens import new_tokens, room_for, speed

    with terminal.progress():
        loaded = bitline.load(program)
        tokenizer = tokenizer_of(loaded._binary)
        chip = loaded._chip
        if loaded._binary.timing_only:
            raise BitlineError(
                "this program was compiled with --timing-only, so it has no weights: "
                "`bitline profile` times it"
            )
        given = tokenizer.encode(prompt, marked=True)
        most = room_for(chip, len(given), tokens)
        conditions = loaded._conditions(None, ideal, seed, age)
        coming = new_tokens(chip, given, most, conditions)
        first = next(coming)  # which loads the program, under the progress bar
    kept, shown = tee(chain([first], coming))
    pieces = []
    terminal.stream("" if as_json else prompt)
    for piece in tokenizer.pieces(given, shown):
        pieces.append(piece)
        terminal.stream("" if as_json else piece)
    new = list(kept)
    timed = speed(chip, len(given), len(new))
    if as_json:
        counts = {"token_ids": new, "prompt_tokens": len(given)}
        terminal.say_json({"text": "".join(pieces)} | counts | asdict(timed))
        return
    terminal.say(
        f"\n\nSimulated: the first token after {figure(timed.first_token_ms)} ms, then "
        f"{figure(timed.tokens_per_s)} tokens a second "
        f"at {figure(timed.energy_per_token_uj)} uJ each"
    )
