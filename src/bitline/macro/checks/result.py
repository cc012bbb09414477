"""What a check finds."""

from collections.abc import Sequence
from dataclasses import dataclass

_MOST_FAULTS = 12


@dataclass(frozen=True)
class MacroCheck:
    name: str
    ok: bool
    summary: str  # what it looked at
    faults: tuple[str, ...]
    figures: dict[str, float]


def checked(name: str, summary: str, faults: Sequence[str], **figures: float) -> MacroCheck:
    more = [f"and {len(faults) - _MOST_FAULTS:,} more"] if len(faults) > _MOST_FAULTS else []
    return MacroCheck(name, not faults, summary, (*faults[:_MOST_FAULTS], *more), figures)
