"""Continuing a text with the likeliest token each time, and timing that on the virtual chip."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineError, BitlineWarning
from bitline.runtime.generation.rules import likeliest
from bitline.runtime.generation.session import language_of, launches, open_session
from bitline.runtime.session import workers
from bitline.sim.analog import Conditions
from bitline.sim.chip import VirtualChip


@dataclass(frozen=True)
class Speed:
    """The simulated speed of generation.

    The last two figures are for the tokens after the first, or for one that would follow it.
    """

    first_token_ms: float
    tokens_per_s: float
    energy_per_token_uj: float


def room_for(chip: VirtualChip, prompt_tokens: int, wanted: int) -> int:
    """Return how many of the wanted tokens fit after a prompt.

    The last one is never fed back, so it takes no room.
    """
    context = language_of(chip.program.binary).context
    if not prompt_tokens:
        raise BitlineError("the prompt is empty")
    if prompt_tokens > context:
        raise BitlineError(
            f"the prompt has {prompt_tokens:,} tokens, and the program's context is {context:,}: "
            "shorten it, or compile with a larger --context"
        )
    if wanted > (room := context - prompt_tokens + 1):
        message = f"after the prompt, the context of {context:,} tokens has room for {room:,} more"
        warnings.warn(message, BitlineWarning, stacklevel=2)
    return min(wanted, room)


def new_tokens(
    chip: VirtualChip, prompt: Array, most: int, conditions: Conditions | None
) -> Iterator[int]:
    """Yield up to `most` tokens that continue the prompt, and stop after an end token."""
    language, text = language_of(chip.program.binary), prompt.tolist()
    rules, tokens = language.rules, prompt[None]
    with workers(1):
        analog = chip.analog(conditions) if conditions else None
        session = open_session(chip, np.zeros(1, int), analog)
        for new in range(most):
            last = [*session.feed(tokens, with_scores=rules is not None)][-1][0, -1]
            token = likeliest(last, text, new, rules, language.end_tokens) if rules else int(last)
            yield token
            if token in language.end_tokens:
                return
            text.append(token)
            tokens = np.array([[token]], prompt.dtype)


def speed(chip: VirtualChip, prompt_tokens: int, new: int) -> Speed:
    """Time a prompt and `new` tokens after it. Each launch is timed with its own parameters."""
    binary = chip.program.binary
    timed = partial(chip.timer.cycles_and_pj, activities=chip.activities)
    with_scores = language_of(binary).rules is not None  # which the host needs to apply them
    first = sum(timed(launch)[0] for launch in launches(binary, 0, prompt_tokens, with_scores))
    last = language_of(binary).context - 1
    positions = range(prompt_tokens, prompt_tokens + max(new - 1, 1))
    costs = [timed((min(at, last), 0, int(with_scores))) for at in positions]
    cycles, energy_pj = np.mean(costs, axis=0).tolist()
    clock = binary.chip.cost
    return Speed(clock.microseconds(first) / 1e3, clock.times_a_second(cycles), energy_pj / 1e6)
