"""`bitline generate`: continue a text or transcribe a sound, and time that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bitline
from bitline.cli import options, sampling, terminal
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary

if TYPE_CHECKING:  # Numba is slow to import
    from bitline.runtime.generation.tokens import Prompt

_USUAL_TOKENS = 32


def _prompts(
    binary: Binary, texts: Sequence[str], audio: Path | None, spoken: str | None
) -> list[Prompt]:
    from bitline.runtime.generation.session import (
        check_source,
        language_of,
        read_sources,
        tokenizer_of,
    )
    from bitline.runtime.generation.tokens import Prompt, encoder_prompt

    language = language_of(binary)
    encoder, batch = language.serving.encoder, language.serving.batch
    if encoder and encoder.mel:
        if texts or not audio:
            raise BitlineError("this model takes sound: give it --audio FILE, and no --prompt")
        return [encoder_prompt(language, clip, spoken) for clip in read_sources(binary, audio)]
    if audio or spoken is not None or not texts:
        raise BitlineError(
            "this model takes text: give it --prompt TEXT, and no --audio or --language"
        )
    each = [tokenizer_of(binary).encode(text, marked=True) for text in texts]
    each *= batch if len(each) == 1 else 1
    if encoder:
        return [encoder_prompt(language, check_source(binary, tokens)) for tokens in each]
    return [Prompt(tokens.tolist()) for tokens in each]


def command(
    program: options.ProgramFile,
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="The text to continue. Repeatable; a single one fills the whole batch."),
    ] = None,
    audio: Annotated[Path | None, typer.Option(help="A sound file, for a speech model.")] = None,
    language: Annotated[
        str | None, typer.Option(help="The sound's language, such as en. Default: found out.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="New tokens, at most. Default: 32, or with an encoder all that fit."
        ),
    ] = None,
    temperature: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    stops: sampling.Stops = None,
    ideal: options.Ideal = False,
    seed: sampling.Seed = 0,
    age: options.Age = None,
    as_json: options.Json = False,
) -> None:
    from bitline.runtime.generation.replies import Reply, check_stops, replies
    from bitline.runtime.generation.session import language_of, tokenizer_of
    from bitline.runtime.generation.tokens import Generator, room_for

    how, texts = sampling.sampling_of(temperature, top_k, top_p, seed), prompt or []
    check_stops(stops or ())
    with terminal.progress():
        loaded = bitline.load(program)
        binary, model = loaded._binary, language_of(loaded._binary)
        generator = Generator(loaded._chip, loaded._conditions(None, ideal, seed, age), how)
        prompts, tokenizer = _prompts(binary, texts, audio, language), tokenizer_of(binary)
        for each in prompts:  # so that one that is too long is refused before anything is shown
            room_for(model.context, len(each.tokens), None)
    batch, has_encoder = model.serving.batch, bool(model.serving.encoder)
    wanted = tokens or (None if has_encoder else _USUAL_TOKENS)
    echoes = [""] * len(prompts) if has_encoder else texts * (len(prompts) // len(texts))
    terminal.stream("" if as_json else echoes[0])
    made: list[Reply] = []
    for first in range(0, len(prompts), batch):
        show = None if as_json or first else terminal.stream
        made += replies(
            generator, tokenizer, prompts[first : first + batch], wanted, stops or (), show
        )
        if not first:
            speed = generator.speed()
    whole = [echo + reply.text for echo, reply in zip(echoes, made)]
    if as_json:
        fields = sampling.reply_fields(made[0])
        if audio:  # whose clips are one text
            fields["text"] = " ".join(filter(None, whole))
            fields["token_ids"] = [token for reply in made for token in reply.token_ids]
        terminal.say_json(fields | asdict(speed) | {"texts": [*map(sampling.reply_fields, made)]})
        return
    # The copies of a single prompt are shown only where they went different ways.
    for text in [*dict.fromkeys(whole)][1:] if len(texts) == 1 else whole[1:]:
        terminal.stream(f" {text}" if audio else f"\n\n{text}")
    terminal.say(f"\n\n{sampling.speed_text(speed, min(batch, len(prompts)))}")
    if model.chat and not has_encoder and not made[0].text:
        terminal.say(
            "The model ended the text at once. It has a chat template: try `bitline chat`."
        )
