"""The text that follows each prompt, which ends before any stop string."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitline.data.text import Tokenizer
from bitline.errors import BitlineError
from bitline.runtime.generation.tokens import Generator, Prompt


@dataclass
class Reply:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)


def check_stops(stops: Sequence[str]) -> None:
    if not all(stops):
        raise BitlineError("a stop string cannot be empty")


def _settled(text: str, stops: Sequence[str]) -> tuple[int, bool]:
    """Return how much of a text is sure to stay, and whether a stop string ends it there."""
    if found := [place for stop in stops if (place := text.find(stop)) >= 0]:
        return min(found), True
    begun = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return len(text) - max(begun, default=0), False


def replies(
    generator: Generator,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    wanted: int | None,
    stops: Sequence[str],
    show: Callable[[str], None] | None = None,
) -> list[Reply]:
    """Continue at most a batch of prompts. `show` gets the first one's text as it comes."""
    made, stopped, shown = [Reply() for _ in prompts], set[int](), 0
    starts = (np.array([token for token in prompt.tokens if token >= 0]) for prompt in prompts)
    decodings = [*map(tokenizer.decoding, starts)]

    def add(number: int, piece: str, is_last: bool) -> None:
        nonlocal shown
        reply = made[number]
        reply.text += piece
        if prompts[number].source is not None:  # whose first token has a space before it
            reply.text = reply.text.lstrip()
        length, stops_here = _settled(reply.text, stops)
        if stops_here:
            reply.text = reply.text[:length]
            stopped.add(number)
            generator.end(number)
        if show and not number:
            end = len(reply.text) if is_last else length
            show(reply.text[shown:end])
            shown = end

    for number, token in generator.continued(prompts, wanted):
        made[number].token_ids.append(token)
        add(number, decodings[number].add(token), is_last=False)
    for number, reply in enumerate(made):
        reply.prompt_token_ids = generator.prompt_of(number)
        if number not in stopped:
            add(number, decodings[number].rest(), is_last=True)
    return made
