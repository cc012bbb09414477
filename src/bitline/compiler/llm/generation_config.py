"""What a model's files say about choosing tokens and about stopping."""

from collections.abc import Mapping
from typing import Any

from bitline._base.arguments import whole
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import TokenRules

_MAX_COUNT = 1 << 31


def token_numbers(table: Mapping[str, Any], key: str, where: str) -> tuple[int, ...]:
    """Return the token or the list of tokens under a key, or none if it is absent."""
    given = table.get(key)
    numbers = [] if given is None else given if isinstance(given, list) else [given]
    if not all(type(number) is int for number in numbers):
        raise BitlineError(f"{where}: {key} must hold tokens' numbers, not {given!r}")
    return tuple(numbers)


def token_rules(table: Mapping[str, Any], where: str) -> TokenRules | None:
    """Return the rules that change which token is the likeliest, if there are any."""

    def count(key: str) -> int:
        return whole(f"{where}: {key}", table.get(key) or 0, 0, _MAX_COUNT)

    penalty = 1 if table.get("repetition_penalty") is None else table["repetition_penalty"]
    if not isinstance(penalty, int | float) or not 0 < penalty < _MAX_COUNT:
        raise BitlineError(
            f"{where}: repetition_penalty must be a positive number, not {penalty!r}"
        )
    rules = TokenRules(
        repetition_penalty=float(penalty),
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        suppress_tokens=token_numbers(table, "suppress_tokens", where),
        # In transformers, this one gives way to `min_new_tokens`.
        min_length=count("min_length") if table.get("min_new_tokens") is None else 0,
        min_new_tokens=count("min_new_tokens"),
    )
    return None if rules == TokenRules() else rules
