"""A program's card: which model of the library it is, and the names of its classes.

It is the last blob of the debug section. No other blob refers to it, so a program may have none.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import TypeAdapter

from bitline._base.stored import stored_as, stored_fields
from bitline._base.types import Array
from bitline.errors import BitlineError

_MARK = b"bitline model card\n"


@stored_as("card")
@dataclass(frozen=True)
class Card:
    model: str  # its name in the library
    weights: str  # their name on Hugging Face
    licence: str
    labels: tuple[str, ...] = ()  # one for each score of the first output


@dataclass(frozen=True)
class Guess:
    label: str
    index: int
    probability: float


def card_blob(card: Card) -> bytes:
    return _MARK + json.dumps(stored_fields(card)).encode()


def card_in(blobs: Sequence[bytes]) -> Card | None:
    """Return the card of a debug section, if it has one."""
    if not blobs or not blobs[-1].startswith(_MARK):
        return None
    try:
        return TypeAdapter(Card).validate_json(blobs[-1].removeprefix(_MARK))
    except ValueError:
        raise BitlineError("the program's card is malformed") from None


def best_guesses(labels: Sequence[str], logits: Array, count: int) -> list[list[Guess]]:
    """Return the likeliest classes for each sample, by the softmax of its scores."""
    if logits.shape[-1:] != (len(labels),):
        raise BitlineError(
            f"the program's card has {len(labels)} labels, and its output has shape "
            f"{list(logits.shape)}"
        )
    scores = logits.reshape(-1, len(labels)).astype(np.float64)
    chances = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    return [
        [Guess(labels[n], int(n), float(row[n])) for n in np.argsort(-row, kind="stable")[:count]]
        for row in chances
    ]
