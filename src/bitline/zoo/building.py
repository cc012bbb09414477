"""Precompiling a static folder of programs, which any web server can serve."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bitline._base.files import make_folder, replacing
from bitline._base.version import exact_version
from bitline.compiler.frontend.zoo.recipes import Recipe
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.zoo import index
from bitline.zoo.fetching import entries_at, intact_bytes
from bitline.zoo.programs import FailedCheck, refusal, verified

_DIGITS = 12  # of a program's checksum, in its file's name


@dataclass(frozen=True)
class Outcome:
    model: str
    chip: str
    status: Literal["built", "kept", "does not fit", "failed"]
    detail: str  # the file, or the reason


def _is_current(folder: Path, entry: index.Entry) -> bool:
    try:
        return entry.bitline == exact_version() and bool(intact_bytes(str(folder), entry))
    except BitlineError:
        return False


def _stored(folder: Path, recipe: Recipe, chip: Chip) -> index.Entry:
    """Compile a program into the folder. Its name follows its bytes, so no cache goes stale."""
    program = verified(recipe, chip)
    data, plain_name = program._data, re.sub(r"[^A-Za-z0-9._-]", "_", chip.name)[:64]
    sha256 = index.digest(data)
    file = f"{recipe.name}-{plain_name}-{sha256[:_DIGITS]}.blp"
    program.save(folder / file)
    identity = recipe.name, chip.name, index.chip_digest(chip)
    return index.Entry(*identity, file, len(data), sha256, exact_version())


def build(folder: Path, recipes: Sequence[Recipe], chips: Sequence[Chip]) -> Iterator[Outcome]:
    """Add each model for each chip to a folder, and yield what became of it.

    The index is written after each program, so a build that is stopped leaves a folder that works,
    and the next one goes on from there.
    """
    entries = entries_at(str(folder)) if (folder / index.NAME).exists() else []
    by_pair = {(entry.model, entry.chip_sha256): entry for entry in entries}
    make_folder(folder)
    for recipe, chip in ((recipe, chip) for recipe in recipes for chip in chips):
        pair = recipe.name, index.chip_digest(chip)
        if (old := by_pair.get(pair)) and _is_current(folder, old):
            yield Outcome(recipe.name, chip.name, "kept", old.file)
            continue
        try:
            if reason := refusal(recipe, chip):
                raise DoesNotFit(reason)
            new = by_pair[pair] = _stored(folder, recipe, chip)
        except (DoesNotFit, FailedCheck) as error:
            fits = not isinstance(error, DoesNotFit)
            yield Outcome(recipe.name, chip.name, "failed" if fits else "does not fit", str(error))
            continue
        with replacing(folder / index.NAME) as file:
            file.write(index.index_bytes([*by_pair.values()]))
        if old and all(entry.file != old.file for entry in by_pair.values()):
            (folder / old.file).unlink(missing_ok=True)
        yield Outcome(recipe.name, chip.name, "built", new.file)
