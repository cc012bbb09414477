"""What a program was compiled for, as the pages state it."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bitline.hardware.chip.keys import describe, flatten

if TYPE_CHECKING:
    from bitline._program import Program

_MOST_CHARACTERS = 80  # of a value, since a device's table of measurements has thousands


@dataclass(frozen=True)
class Facts:
    chip_keys: dict[str, str]  # all of the chip's, with their values as text
    goal: str = ""  # empty if the program does not record how it was compiled
    preset: str = ""  # that the chip starts from
    overrides: tuple[tuple[str, str], ...] = ()  # what a chip file and --set state beyond that


def _text(value: Any) -> str:
    text = f"{value:.12g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def facts_of(program: "Program") -> Facts:
    keys = {key: _text(value) for key, value in flatten(describe(program._binary.chip))}
    info = program._debug.optional_facts
    overrides = tuple((key, keys.get(key, "a table")) for key in info.overrides)
    return Facts(keys, info.goal, info.preset, overrides)
