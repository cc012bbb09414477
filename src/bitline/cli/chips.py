"""`bitline chips`: list the presets, print every key of one chip as TOML, or explain them."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from bitline._base.units import show_bytes
from bitline.cli import options, terminal
from bitline.cli.chips_explain import say_explanation
from bitline.errors import BitlineError
from bitline.hardware.chip import load
from bitline.hardware.chip.complete import built_in_names, preset_names, published_names
from bitline.hardware.chip.keys import describe, flatten
from bitline.hardware.chip.schema import Chip
from bitline.hardware.laws.explain import explain


def _row(chip: Chip) -> list[str]:
    matrix = chip.matrix
    arrays = f"{matrix.arrays} x " if matrix.holds_weights else ""
    return [
        chip.name,
        f"{matrix.kind}, {arrays}{matrix.rows}x{matrix.cols}",
        f"{chip.mesh[0]}x{chip.mesh[1]}",
        show_bytes(chip.memory.shared.size),
        show_bytes(chip.memory.global_.size),
    ]


def _list(heading: str, names: list[str]) -> None:
    rows = (_row(load.load_chip(name)) for name in names)
    terminal.table([heading, "matrix unit", "mesh", "shared", "global"], rows, left=2)


def _say_toml(chip: Chip) -> None:
    """Print a chip file. If all rows are read at once, that must still hold when `rows` changes."""
    reads_all_rows = chip.matrix.rows_at_once == chip.matrix.rows
    for key, value in flatten(describe(chip)):
        line = f"{key} = {json.dumps(value, ensure_ascii=False)}"
        is_all_rows = key == "matrix.rows_at_once" and reads_all_rows
        terminal.say(f"# {line}, which is all rows" if is_all_rows else line)


def _show(chip: Chip, explains: bool, as_json: bool) -> None:
    description = describe(chip)
    if as_json:
        terminal.say_json(description | asdict(explain(chip)) if explains else description)
    elif explains:
        say_explanation(chip, explain(chip))
    else:
        _say_toml(chip)


def command(
    chip: Annotated[str | None, typer.Argument(help="A preset's name or a TOML file.")] = None,
    explains: Annotated[
        bool,
        typer.Option("--explain", help="Give each figure's law, the parts' shares and the peak."),
    ] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema.")] = False,
    settings: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    if schema:
        terminal.say_json(load.json_schema())
    elif chip is not None:
        _show(load.load_chip(chip, options.overrides(settings)), explains, as_json)
    elif settings:
        raise BitlineError("--set needs a chip to change: name one")
    elif explains:
        raise BitlineError("--explain needs a chip: name one")
    elif as_json:
        terminal.say_json({name: describe(load.load_chip(name)) for name in built_in_names()})
    else:
        _list("preset", preset_names())
        terminal.say()
        _list("published", published_names())
