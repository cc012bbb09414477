"""Chips from presets, files and overrides."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from bitline._base.files import PathLike, read_toml
from bitline.errors import BitlineError, nearest
from bitline.hardware.analog.checked_model import KEY_PREFIX, keys_class, read_keys
from bitline.hardware.analog.models import MODELS
from bitline.hardware.chip.measurements import COLUMNS, read_measurements
from bitline.hardware.chip.schema import Chip, Device

Table = dict[str, Any]

_FOLDER = Path(__file__).parent
_MAX_EXTENDS = 16
_MODEL, _TABLE = "matrix.device.model", "matrix.device.table"
# A file that extends nothing must say these, since no default for them would mean anything.
_REQUIRED = ("matrix.kind", "matrix.rows", "matrix.cols", "memory.shared.size")


def preset_names() -> list[str]:
    return sorted(path.stem for path in (_FOLDER / "presets").glob("*.toml"))


def load_chip(chip: Chip | PathLike, overrides: Mapping[str, Any] | None = None) -> Chip:
    """Load a preset by name or a TOML file, with `overrides` such as {"matrix.adc.bits": 6}."""
    if isinstance(chip, Chip):
        source, keys = chip.name, dict(flatten(describe(chip)))
    elif isinstance(chip, str) or hasattr(chip, "__fspath__"):
        source, keys = str(chip), _read_chain(str(chip))
    else:
        raise BitlineError(f"a chip is a preset's name or a path, not {type(chip).__name__}")
    if not isinstance(overrides or {}, Mapping):
        raise BitlineError("overrides are a dict such as {'matrix.adc.bits': 6}")
    changes = {
        key: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for key, value in flatten(overrides or {})
    }
    keys = _overlaid(keys, changes)
    if isinstance(table := keys.get(_TABLE), str | os.PathLike):
        keys[_TABLE] = read_measurements(table)  # a program must hold the figures, and not a path
    # A program's chip serves for timing and ideal runs even where its plug-in is missing.
    if not isinstance(chip, Chip) or any(key.startswith(KEY_PREFIX) for key in changes):
        keys = _with_checked_plugin_keys(keys, source)
    return _validated(keys, source)


def describe(chip: Chip) -> Table:
    """Return the whole description, nested like the TOML, with sizes in bytes."""
    return chip.model_dump(mode="json", by_alias=True)


def from_description(table: Table) -> Chip:
    """Undo `describe`. Keys that a stored description predates take their defaults.

    No plug-in is loaded here. Its keys are checked when its model is used.
    """
    return _validated(dict(flatten(table)), "the stored chip")


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def documented_keys(section: type[BaseModel] = Chip, prefix: str = "") -> dict[str, str]:
    """Return each dotted key with its description."""
    keys: dict[str, str] = {}
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys |= documented_keys(field.annotation, key + ".")
        else:
            keys[key] = field.description or ""
    return keys


def json_schema() -> Table:
    """Return the schema for editors. No key is required, because a file may extend another."""
    schema = Chip.model_json_schema()
    device, models = schema["$defs"]["Device"], MODELS.names()
    device["additionalProperties"], device["properties"]["model"]["enum"] = False, models
    for name in models:
        added = keys_class(name).model_json_schema()
        device["properties"] |= added["properties"]
        schema["$defs"] |= added.get("$defs", {})
    for section in (schema, *schema["$defs"].values()):
        section.pop("required", None)
    extends = {"type": "string", "description": "A preset or a chip file to start from."}
    schema["properties"] = {"extends": extends, **schema["properties"]}
    return schema


@cache
def defaults() -> Table:
    return _read(_FOLDER / "defaults.toml")


def _read(path: Path) -> Table:
    keys = dict(flatten(read_toml(path)))
    if isinstance(keys.get(_TABLE), str):
        keys[_TABLE] = path.parent / keys[_TABLE]
    return keys


def _find(name: str, folder: Path) -> Path:
    if name in preset_names():
        return _FOLDER / "presets" / f"{name}.toml"
    if re.search(r"[./\\]", name) or (len(name) < 256 and (folder / name).is_file()):
        return folder / name
    raise BitlineError(f"there is no preset or chip file '{name}': {nearest(name, preset_names())}")


def _read_chain(name: str) -> Table:
    """Read a file and all that it extends."""
    path = _find(name, Path())
    files = [{"name": path.stem} | _read(path)]
    for _ in range(_MAX_EXTENDS):
        if "extends" not in files[-1]:
            return reduce(_overlaid, reversed(files))
        if not isinstance(parent := files[-1].pop("extends"), str):
            raise BitlineError(f"{path}: 'extends' takes the name of a preset or a file, in quotes")
        path = _find(parent, path.parent)
        files.append(_read(path))
    raise BitlineError(f"{name}: 'extends' goes round in a circle, or over {_MAX_EXTENDS} deep")


def may_be_plugin_key(key: str) -> bool:
    """Tell whether a key is one that only a plug-in's device model could have."""
    name = key.removeprefix(KEY_PREFIX)
    return key.startswith(KEY_PREFIX) and "." not in name and name not in Device.model_fields


def _plugin_name(keys: Table) -> str | None:
    """Return the name of the device model, unless that is built in."""
    model = keys.get(_MODEL)
    return model if isinstance(model, str) and model not in MODELS.built_in else None


def _overlaid(keys: Table, changes: Table) -> Table:
    """Apply changes. If they replace a plug-in's device model, its keys go with it."""
    plugin = _plugin_name(keys)
    if plugin is not None and changes.get(_MODEL, plugin) != plugin:
        keys = {key: value for key, value in keys.items() if not may_be_plugin_key(key)}
    return keys | changes


def _with_checked_plugin_keys(keys: Table, source: str) -> Table:
    """Check the keys of a plug-in's device model. Add its defaults, so that programs store them."""
    if (plugin := _plugin_name(keys)) is None:
        return keys
    try:
        added = [KEY_PREFIX + name for name in keys_class(plugin).model_fields]
        _refuse_unknown(keys, [*documented_keys(), *added])
        given = {key.removeprefix(KEY_PREFIX): keys[key] for key in added if key in keys}
        values = read_keys(plugin, given).model_dump(mode="json")
    except BitlineError as error:
        raise BitlineError(f"{source}: {error}") from error
    # The schema's order is kept, so that equal chips are stored as equal bytes.
    others = {key: value for key, value in keys.items() if key not in added}
    return others | {KEY_PREFIX + name: value for name, value in values.items()}


def _refuse_unknown(keys: Iterable[str], known: list[str], where: str = "") -> None:
    for key in keys:
        if key not in known:
            raise BitlineError(f"{where}unknown key '{key}': {nearest_key(key, known)}")


def nearest_key(key: str, known: list[str]) -> str:
    """Suggest a key. A right name in the wrong table beats a similar name in that table."""
    misplaced = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
    misplaced = [other for other in misplaced if other.endswith(f".{key}")] or misplaced
    return nearest(key, misplaced if len(misplaced) == 1 else known)


def _validated(keys: Table, source: str) -> Chip:
    added = [key for key in keys if may_be_plugin_key(key)] if _plugin_name(keys) else []
    _refuse_unknown(keys, [*documented_keys(), *added], f"{source}: ")
    if missing := [key for key in _REQUIRED if key not in keys]:
        raise BitlineError(f"{source} lacks {', '.join(missing)}: set them, or `extends` a preset")
    nested: Table = {}
    for key, value in (defaults() | keys).items():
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
    if key == _TABLE:
        return f"{key}: should be a CSV file, or rows of {', '.join(COLUMNS)}, none negative"
    if key == "mesh":
        return f"mesh = {keys[key]!r}: should be two positive whole numbers, such as [4, 4]"
    return f"{key} = {details['input']!r}: {details['msg'].removeprefix('Input ')}"
