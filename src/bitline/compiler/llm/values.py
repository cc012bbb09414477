"""Numbers and flags from a model's JSON files, each checked as it is read."""

from collections.abc import Mapping
from typing import Any

from bitline.errors import BitlineError


def positive(key: str, value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < 1e30:
        raise BitlineError(f"config.json: {key} must be a positive number, not {value!r:.60}")
    return float(value)


def flag(key: str, value: object) -> bool:
    if value not in (True, False, None):
        raise BitlineError(f"config.json: {key} must be true or false, not {value!r:.60}")
    return bool(value)


def table(key: str, value: object) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise BitlineError(f"config.json: {key} must be a table, not {value!r:.60}")
    return value or {}
