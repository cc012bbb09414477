"""Dotted keys, and making a chip of a table that has them all."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.measurements import COLUMNS
from bitline.hardware.chip.schema import Chip

Table = dict[str, Any]
TABLE_KEY = "matrix.device.table"


def describe(chip: Chip) -> Table:
    """Return the whole description, nested like the TOML, with sizes in bytes."""
    return chip.model_dump(mode="json", by_alias=True)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@cache
def key_fields(section: type[BaseModel] = Chip, prefix: str = "") -> dict[str, FieldInfo]:
    """Return each dotted key with its field in the schema."""
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            fields |= key_fields(field.annotation, key + ".")
        else:
            fields[key] = field
    return fields


@cache
def documented_keys(section: type[BaseModel] = Chip, prefix: str = "") -> dict[str, str]:
    """Return each dotted key with its description."""
    return {key: field.description or "" for key, field in key_fields(section, prefix).items()}


def refuse_unknown(keys: Iterable[str], known: list[str], where: str = "") -> None:
    for key in keys:
        if key not in known:
            raise BitlineError(f"{where}unknown key '{key}': {nearest_key(key, known)}")


def nearest_key(key: str, known: list[str]) -> str:
    """Suggest a key. A right name in the wrong table beats a similar name in that table."""
    misplaced = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
    misplaced = [other for other in misplaced if other.endswith(f".{key}")] or misplaced
    return nearest(key, misplaced if len(misplaced) == 1 else known)


def validated(keys: Table, source: str) -> Chip:
    nested: Table = {}
    for key, value in keys.items():
        *sections, last = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
        table[last] = value
    try:
        return Chip.model_validate(nested)
    except ValidationError as error:
        problems = dict.fromkeys(_problem(details, keys) for details in error.errors())
        raise BitlineError(f"{source}: {'; '.join(problems)}") from None


def _problem(details: Mapping[str, Any], keys: Table) -> str:
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    if details["type"] == "value_error":
        return f"{key}: {details['ctx']['error']}".removeprefix(": ")
    if key == TABLE_KEY:
        return f"{key}: should be a CSV file, or rows of {', '.join(COLUMNS)}, none negative"
    if key == "mesh":
        return f"mesh = {keys[key]!r}: should be two positive whole numbers, such as [4, 4]"
    if key == "matrix.cell_bits" and details["input"] == 1.5:
        return f"{key} = 1.5: a ternary weight is cell_bits = 1, with differential = true"
    return f"{key} = {details['input']!r}: {details['msg'].removeprefix('Input ')}"
