"""Chip files."""

import json
from dataclasses import replace
from functools import cache

from bitline._base.units import show_bytes
from bitline.hardware.analog.models import MODELS
from bitline.hardware.chip.complete import built_in_names
from bitline.hardware.chip.keys import describe, flatten, key_fields
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import Chip
from bitline.hardware.laws.explain import Explained, explain
from bitline.studio.language.blame import judged
from bitline.studio.language.keys import Key, Keys, tables_of, values_of
from bitline.studio.language.statements import Sheet
from bitline.studio.language.text import Problem

_LONGEST_VALUE = 80  # characters


@cache
def declared_keys() -> dict[str, Key]:
    keys: dict[str, Key] = {}
    for key, field in key_fields().items():
        values = MODELS.names() if key == "matrix.device.model" else values_of(field.annotation)
        keys[key] = Key(field.description or "", values)
    return keys


def _origin(figure: Explained) -> str:
    law = f"{figure.law} [{figure.source}]"
    return {
        "law": f"Derived: {law}",
        "scaled": f"The preset's, scaled by: {law}",
        "preset": f"The preset's. The law would derive {figure.by_law:.4g}: {law}",
        "given": f"Given. The law would derive {figure.by_law:.4g}: {law}",
    }[figure.origin]


def _shown(key: str, value: object) -> str:
    if key.endswith(".size") and isinstance(value, int):
        return show_bytes(value)
    return f"{value:.4g}" if isinstance(value, float) and value < 1000 else json.dumps(value)


def keys_of_chip(chip: Chip | None) -> dict[str, Key]:
    """Return every key, with the value that a chip has for it."""
    if chip is None:
        return dict(declared_keys())
    values = dict(flatten(describe(chip)))
    origins = {figure.key: _origin(figure) for figure in explain(chip).figures}
    return {
        key: Key(
            x.meaning, x.values, _shown(key, values[key])[:_LONGEST_VALUE], origins.get(key, "")
        )
        for key, x in declared_keys().items()
    }


def keys(sheet: Sheet, _table: str) -> Keys:
    extends = Key("A preset or a chip file to start from.", built_in_names())
    return {"extends": extends} | keys_of_chip(judged(sheet, load_chip).result)


def problems(sheet: Sheet) -> list[Problem]:
    """Return a chip file's errors. All the keys of an unknown table give one, at its heading."""
    tables = tables_of(declared_keys())
    headings = {x.name: x.span for x in sheet.statements if x.is_heading and x.name not in tables}
    found: list[Problem] = []
    for problem in judged(sheet, load_chip).problems:
        heading = headings.get(sheet.table_at(problem.span.line + 1))
        if heading is None or not problem.message.startswith("unknown key"):
            found.append(problem)
        elif all(x.span != heading for x in found):
            found.append(replace(problem, span=heading))
    return found
