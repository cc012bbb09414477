"""The Liberty file against what the macro's layout and devices give."""

import math
import re
from collections import Counter
from pathlib import Path

from bitline._base.files import read_text
from bitline.macro.design import Macro
from bitline.macro.folder import LIBERTY
from bitline.macro.frame import frame
from bitline.macro.liberty import liberty
from bitline.macro.library import MAX_FILE_BYTES

_COMMENT = re.compile(r"/\*.*?\*/", re.S)
_STATEMENT = re.compile(r"([^;{}]*)([;{}])")
_WORD = re.compile(r'[^\s,:()"\\]+')
_TOLERANCE = 1e-3  # so that another tool may round the numbers


def _statements(text: str) -> dict[tuple[str, ...], list[str]]:
    """Return the words of each attribute, by the groups that it lies in and its name."""
    found: dict[tuple[str, ...], list[str]] = {}
    seen = Counter[tuple[str, ...]]()
    path: tuple[str, ...] = ()
    for body, mark in _STATEMENT.findall(_COMMENT.sub(" ", text)):
        words = _WORD.findall(body)
        if mark == "}":
            found[*path, "closing brace"] = []
            path = path[:-1]
        elif words:
            name = " ".join(words) if mark == "{" else words[0]
            seen[*path, name] += 1
            name += f" (number {seen[*path, name]})" if seen[*path, name] > 1 else ""
            found[*path, name] = [] if mark == "{" else words[1:]
            path += (name,) if mark == "{" else ()
    return found


def _agree(word: str, wanted: str) -> bool:
    try:
        return math.isclose(float(word), float(wanted), rel_tol=_TOLERANCE)
    except ValueError:
        return word == wanted


def liberty_faults(macro: Macro, folder: Path) -> list[str]:
    """Name what the file lacks or gets wrong, and pins that it adds. Other additions are free."""
    found = _statements(read_text(folder / LIBERTY, MAX_FILE_BYTES))
    expected = _statements(liberty(macro, frame(macro)))
    faults = []
    for path, wanted in expected.items():
        what = ", ".join(path[2:] or path[-1:])
        words = found.get(path)
        if words is None:
            if len(path) == 1 or path[:-1] in found:  # and not again for all that a group holds
                faults.append(f"the Liberty file lacks {what}")
        elif len(words) != len(wanted):
            faults.append(f"the Liberty file has {len(words)} values for {what}, not {len(wanted)}")
        elif wrong := [pair for pair in zip(words, wanted) if not _agree(*pair)]:
            faults.append(f"the Liberty file has {wrong[0][0]} for {what}, not {wrong[0][1]}")
    for path in found:
        if path not in expected and path[-1].startswith(("pin ", "pg_pin ", "bus ")):
            faults.append(f"the Liberty file has a {path[-1]}, and the macro has none")
    return faults
