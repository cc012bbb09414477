"""The errors that Bitline raises and the warnings that it gives."""

import difflib
from collections.abc import Iterable, Mapping


class BitlineError(Exception):
    """Something that the user can mend: a bad file, argument, model or chip."""


class DoesNotFit(BitlineError):
    """The model needs more of something than the chip has.

    `wanted` estimates values for the chip's keys that would end this shortage.
    """

    def __init__(self, message: str, wanted: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.wanted = dict(wanted or {})


class Fault(BitlineError):
    """The virtual chip caught a program doing what no chip allows."""


class BitlineWarning(UserWarning):
    """A result that means less than it seems to."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint to end a message about a misspelt name."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word, choices, n=1, cutoff=0.5):
        return f"did you mean '{close[0]}'?"
    return "choose from " + ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
