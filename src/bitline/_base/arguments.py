"""Checks of the arguments that users pass."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from bitline.errors import BitlineError, nearest

Name = TypeVar("Name", bound=str)


def whole(name: str, value: Any, least: int, most: int) -> int:
    """Return the argument as an int, or refuse it unless it is a whole number in the range."""
    try:
        if least <= operator.index(value) <= most:
            return operator.index(value)
    except TypeError:
        pass
    raise BitlineError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def one_of(what: str, name: str, known: Sequence[Name]) -> Name:
    """Return `name` if it is known, or refuse it and suggest the nearest that is."""
    if name not in known:
        raise BitlineError(f"unknown {what} '{name}': {nearest(str(name), known)}")
    return known[known.index(name)]
