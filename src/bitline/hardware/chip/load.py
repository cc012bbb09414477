"""Chips from presets, files and overrides."""

import os
import re
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.files import PathLike, read_toml
from bitline.errors import BitlineError, nearest
from bitline.hardware.analog.checked_model import KEY_PREFIX, keys_class, read_keys
from bitline.hardware.analog.models import MODELS
from bitline.hardware.chip.complete import MODELLED_KEY, built_in_names, complete, with_unit_changed
from bitline.hardware.chip.keys import (
    TABLE_KEY,
    Table,
    describe,
    documented_keys,
    flatten,
    refuse_unknown,
)
from bitline.hardware.chip.measurements import read_measurements
from bitline.hardware.chip.schema import Chip, Device, Origin

_MAX_EXTENDS = 16
_MODEL = "matrix.device.model"


def load_chip(chip: Chip | PathLike, overrides: Mapping[str, Any] | None = None) -> Chip:
    """Load a preset by name or a TOML file, with `overrides` such as {"matrix.adc.bits": 6}.

    Each energy, area and conversion time that is not given follows from the component laws.
    """
    if not isinstance(overrides or {}, Mapping):
        raise BitlineError("overrides are a dict such as {'matrix.adc.bits': 6}")
    if isinstance(chip, Chip) and not overrides:
        return chip
    if isinstance(chip, Chip):
        source, keys = chip.name, stated_keys(chip)
    elif isinstance(chip, str) or hasattr(chip, "__fspath__"):
        source, keys = str(chip), _read_chain(str(chip))
    else:
        raise BitlineError(f"a chip is a preset's name or a path, not {type(chip).__name__}")
    preset = keys.pop("extends", None)
    changes = {
        key: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for key, value in flatten(overrides or {})
    }
    keys = _overlaid(keys, changes)
    if isinstance(table := keys.get(TABLE_KEY), str | os.PathLike):
        keys[TABLE_KEY] = read_measurements(table)  # a program must hold the figures, not a path
    # A program's chip serves for timing and ideal runs even where its plug-in is missing.
    if not isinstance(chip, Chip) or any(key.startswith(KEY_PREFIX) for key in changes):
        keys = _with_checked_plugin_keys(keys, source)
    return _completed(keys, preset, source)


def stated_keys(chip: Chip) -> Table:
    """Return the keys of a chip file that makes this chip, with `extends` if it has a preset.

    They leave out what was derived. A program's chip holds plain numbers, so it states them all.
    """
    origin = chip._origin
    if origin.stated is not None:
        return ({"extends": origin.preset} if origin.preset else {}) | dict(origin.stated)
    keys = dict(flatten(describe(chip)))
    if chip.matrix.rows_at_once == chip.matrix.rows:  # which means all, however many they become
        del keys["matrix.rows_at_once"]
    return keys


def from_stated_keys(stated: Table) -> Chip:
    """Undo `stated_keys`. As with a description, no plug-in is loaded."""
    keys = dict(stated)
    if (preset := keys.pop("extends", None)) not in (None, *built_in_names()):
        raise BitlineError(f"the stored chip extends {preset!r}, which is no preset")
    return _completed(keys, preset, "the stored chip")


def from_description(table: Table) -> Chip:
    """Undo `describe`. Keys that a stored description predates take their defaults.

    No plug-in is loaded here. Its keys are checked when its model is used.
    """
    # Nothing says that an older description's figures were measured, so they keep their ranges.
    # Its program was tiled and timed without the core's pipelines, and keeps its cycles.
    keys: Table = {"uncertainty.known": [], MODELLED_KEY: False} | dict(flatten(table))
    chip = _completed(keys, None, "the stored chip")
    chip._origin = Origin()
    return chip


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


def _read(path: Path) -> Table:
    keys = dict(flatten(read_toml(path)))
    if isinstance(keys.get(TABLE_KEY), str):
        keys[TABLE_KEY] = path.parent / keys[TABLE_KEY]
    return keys


def _find(name: str, folder: Path) -> Path:
    if re.search(r"[./\\]", name) or (len(name) < 256 and (folder / name).is_file()):
        return folder / name
    choice = nearest(name, built_in_names())
    raise BitlineError(f"there is no preset or chip file '{name}': {choice}")


def _read_chain(name: str) -> Table:
    """Read a file and all the files that it extends. A preset at their end stays as `extends`."""
    if name in built_in_names():
        return {"extends": name, "name": name}
    path = _find(name, Path())
    files = [{"name": path.stem} | _read(path)]
    for _ in range(_MAX_EXTENDS):
        parent = files[-1].get("extends")
        if parent is None or parent in built_in_names():
            return reduce(_overlaid, reversed(files))
        if not isinstance(parent, str):
            raise BitlineError(f"{path}: 'extends' takes the name of a preset or a file, in quotes")
        del files[-1]["extends"]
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
    return with_unit_changed(keys, changes)


def _with_checked_plugin_keys(keys: Table, source: str) -> Table:
    """Check the keys of a plug-in's device model. Add its defaults, so that programs store them."""
    if (plugin := _plugin_name(keys)) is None:
        return keys
    try:
        added = [KEY_PREFIX + name for name in keys_class(plugin).model_fields]
        refuse_unknown(keys, [*documented_keys(), *added])
        given = {key.removeprefix(KEY_PREFIX): keys[key] for key in added if key in keys}
        values = read_keys(plugin, given).model_dump(mode="json")
    except BitlineError as error:
        raise BitlineError(f"{source}: {error}") from error
    # The schema's order is kept, so that equal chips are stored as equal bytes.
    others = {key: value for key, value in keys.items() if key not in added}
    return others | {KEY_PREFIX + name: value for name, value in values.items()}


def _completed(keys: Table, preset: str | None, source: str) -> Chip:
    added = [key for key in keys if may_be_plugin_key(key)] if _plugin_name(keys) else []
    hints = [] if "extends" in keys else ["extends"]  # a file's own has been taken out by now
    refuse_unknown(keys, [*documented_keys(), *added, *hints], f"{source}: ")
    return complete(keys, preset, source)
