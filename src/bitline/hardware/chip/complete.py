"""From the keys that a user states to a whole chip: a preset, then defaults, then the laws."""

from functools import cache
from pathlib import Path

from bitline._base.files import read_toml
from bitline.errors import BitlineError
from bitline.hardware.chip.keys import Table, flatten, refuse_unknown, validated
from bitline.hardware.chip.schema import RESISTIVE_CELLS, Chip, Origin, kind_for
from bitline.hardware.laws import derive as laws
from bitline.hardware.laws.fitted import AREA_FACTOR, ARRAY_AREA_FACTOR, ENERGY_FACTOR, Fitted
from bitline.hardware.words.scope import beyond_the_core

_FOLDER = Path(__file__).parent
MODELLED_KEY = "pipeline.modelled"
_KIND, _CELL = "matrix.kind", "matrix.cell"
# A file that extends nothing must say these, since no default for them would mean anything.
_REQUIRED = (_KIND, "matrix.rows", "matrix.cols", "memory.shared.size")
# What a preset says of a read holds for its own kind of cell alone.
_OF_A_READ = "matrix.read_cycles", "matrix.read_volts", "matrix.pulse_ns"
# For the manual's table: the defaults that depend on other keys, apart from those with a law.
IMPLIED = {
    "power_gating": "`false`",
    MODELLED_KEY: "`true` on such a chip",
    "memory.global.kind": "`lpddr4`, or `embedded-flash` if read-only",
    _KIND: "that of `cell`",
    _CELL: "by `kind` and `device.model`",
    "matrix.rows_at_once": "all",
    "uncertainty.energy": f"`{ENERGY_FACTOR}`",
    "uncertainty.area": f"`{AREA_FACTOR}`",
    "uncertainty.array_area": f"`{ARRAY_AREA_FACTOR}`",
    "uncertainty.known": "those given",
}


def _names(folder: str) -> list[str]:
    return sorted(path.stem for path in (_FOLDER / folder).glob("*.toml"))


def preset_names() -> list[str]:
    return _names("presets")


def published_names() -> list[str]:
    """Return the names of the files that describe published chips. Each serves as a preset."""
    return _names("published")


def built_in_names() -> list[str]:
    return preset_names() + published_names()


@cache
def defaults() -> Table:
    return dict(flatten(read_toml(_FOLDER / "defaults.toml")))


@cache
def preset_keys(name: str) -> Table:
    folder = "presets" if name in preset_names() else "published"
    return dict(flatten(read_toml(_FOLDER / folder / f"{name}.toml")))


def with_unit_changed(keys: Table, changes: Table) -> Table:
    """Apply changes. A new kind of matrix unit drops the old cell, and a new cell the old kind."""
    keys = dict(keys)
    if _CELL in changes:
        keys.pop(_KIND, None)
    elif _KIND in changes and kind_for(str(keys.get(_CELL))) != changes[_KIND]:
        keys.pop(_CELL, None)
    return keys | changes


def _usual_cell(keys: Table) -> str:
    if keys[_KIND] == "analog":
        model = keys.get("matrix.device.model")
        return str(model) if model in RESISTIVE_CELLS else "rram"
    return "sram-digital" if keys[_KIND] == "digital" else "none"


def _implied(keys: Table, stated: Table) -> Table:
    """Return the defaults that depend on other keys."""
    # Without a technology, a file's static power is that of a core in use, and no other draws any.
    has_technology = any(key.startswith("technology.") for key in keys)
    is_flash = keys.get("memory.global.read_only") is True
    rows = keys["matrix.rows"]
    return {
        "power_gating": "core_static_mw" in stated and not has_technology,
        "memory.global.kind": "embedded-flash" if is_flash else "lpddr4",
        _CELL: _usual_cell(keys),
        "matrix.rows_at_once": rows if type(rows) is int and 1 <= rows <= 8192 else 1,
        "uncertainty.energy": ENERGY_FACTOR,
        "uncertainty.area": AREA_FACTOR,
        "uncertainty.array_area": ARRAY_AREA_FACTOR,
        "uncertainty.known": [key for key in laws.ENERGY_KEYS + laws.AREA_KEYS if key in stated],
    }


@cache
def _at_design_point(preset: str, fitted: Fitted) -> dict[str, laws.Figure]:
    """Return the figures that a preset states and that follow their laws away from it."""
    outright = {key: x for key, x in preset_keys(preset).items() if key in laws.FOLLOWING_KEYS}
    _, figures = _derived(preset_keys(preset) | {"name": preset}, {}, {}, preset, fitted)
    return {key: figures[key] for key in outright}


def _derived(
    keys: Table, stated: Table, at_preset: dict[str, laws.Figure], source: str, fitted: Fitted
) -> tuple[Table, dict[str, laws.Figure]]:
    """Return every key with its value, and the figures behind those that have a law."""
    given = frozenset(stated) | ({_CELL} & keys.keys())
    if _CELL in keys:
        keys = {_KIND: kind_for(str(keys[_CELL]))} | keys
    if missing := [key for key in _REQUIRED if key not in keys]:
        raise BitlineError(f"{source} lacks {', '.join(missing)}: set them, or `extends` a preset")
    keys = defaults() | _implied(keys, stated) | keys
    # The laws need the other keys checked first. Until then, 1 is a valid stand-in for any figure.
    draft = validated(dict.fromkeys(laws.LAWS, 1) | {MODELLED_KEY: False} | keys, source)
    priced = [*laws.ENERGY_KEYS, *laws.AREA_KEYS]
    refuse_unknown(draft.uncertainty.known, priced, f"{source}: uncertainty.known has the ")
    keys = {MODELLED_KEY: not beyond_the_core(draft)} | keys
    outright = {key: keys[key] for key in laws.LAWS if key in keys}
    figures = laws.derive(draft, outright, given, at_preset, fitted)
    return keys | {key: laws.stored_value(key, x) for key, x in figures.items()}, figures


def _resolved(
    stated: Table, preset: str | None, source: str, fitted: Fitted
) -> tuple[Table, dict[str, laws.Figure]]:
    if preset is None:
        return _derived(stated, stated, {}, source, fitted)
    at_preset = _at_design_point(preset, fitted)
    base = {key: value for key, value in preset_keys(preset).items() if key not in at_preset}
    if _CELL in stated and stated[_CELL] != base.get(_CELL):
        base = {key: value for key, value in base.items() if key not in _OF_A_READ}
    return _derived(with_unit_changed(base, stated), stated, at_preset, source, fitted)


def complete(stated: Table, preset: str | None, source: str, fitted: Fitted | None = None) -> Chip:
    """Return the chip that has the stated keys. Only a fit of the laws passes `fitted`."""
    keys, _ = _resolved(stated, preset, source, fitted or Fitted())
    chip = validated(keys, source)
    chip._origin = Origin(stated, preset)
    return chip


def figures_of(stated: Table, preset: str | None) -> dict[str, laws.Figure]:
    """Return how each figure of a valid chip came about."""
    return _resolved(stated, preset, "the chip", Fitted())[1]
