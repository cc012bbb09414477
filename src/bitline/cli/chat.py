"""`bitline chat`: talk with a language model, through its own chat template."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

import bitline
from bitline.cli import options, sampling, terminal
from bitline.errors import BitlineError

_USUAL_TOKENS = 256


def _typed_lines() -> Iterator[str]:
    """Yield the lines of standard input that are not blank, with a prompt on a terminal."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise BitlineError(f"standard input is not {error.encoding} text") from None
        if not line:
            return
        if line.strip():
            yield line.removeprefix("\ufeff").rstrip("\r\n")


def command(
    program: options.ProgramFile,
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            help="What to say. Repeatable, for several turns. Default: each line of input."
        ),
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="The system message, in place of the template's own.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=1, help=f"New tokens of an answer, at most. Default: {_USUAL_TOKENS}."),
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
    from bitline.runtime.generation.chat import Conversation
    from bitline.runtime.generation.replies import check_stops
    from bitline.runtime.generation.session import language_of
    from bitline.runtime.generation.tokens import Generator

    how = sampling.sampling_of(temperature, top_k, top_p, seed)
    check_stops(stops or ())
    with terminal.progress():
        loaded = bitline.load(program)
        if language_of(loaded._binary).serving.encoder:
            raise BitlineError(
                "a model with an encoder holds no conversation: use `bitline generate`"
            )
        generator = Generator(loaded._chip, loaded._conditions(None, ideal, seed, age), how)
        conversation = Conversation(generator, system, usual_tokens=_USUAL_TOKENS)
    turns, texts = [], []
    for text in prompt or _typed_lines():
        try:
            reply = conversation.answer(
                text, tokens, stops or (), None if as_json else terminal.stream
            )
        except BitlineError as error:
            if prompt or not sys.stdin.isatty():
                raise
            terminal.complain("error", error)  # the conversation goes on without that line
            continue
        speed = generator.speed()
        cached = len(reply.prompt_token_ids) - generator.fed_tokens
        texts = [sampling.reply_fields(reply)]
        turns.append(texts[0] | {"cached_tokens": cached} | asdict(speed))
        if not as_json:
            terminal.say(f"\n\n{sampling.speed_text(speed)}\n")
    if not turns and not sys.stdin.isatty():
        raise BitlineError(
            "there is nothing to answer: give --prompt TEXT, or lines on standard input"
        )
    if as_json:
        terminal.say_json((turns[-1] if turns else {}) | {"texts": texts, "turns": turns})
