"""`bitline chips`: list the presets, or print every key of one chip as TOML."""

import json
from typing import Annotated

import typer

from bitline._base.units import show_bytes
from bitline.cli import options, terminal
from bitline.errors import BitlineError
from bitline.hardware.chip import load
from bitline.hardware.chip.complete import preset_names
from bitline.hardware.chip.keys import describe, flatten
from bitline.hardware.chip.schema import Chip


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


def command(
    chip: Annotated[str | None, typer.Argument(help="A preset's name or a TOML file.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema.")] = False,
    settings: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    if schema:
        terminal.say_json(load.json_schema())
    elif chip is not None:
        description = describe(load.load_chip(chip, options.overrides(settings)))
        if as_json:
            terminal.say_json(description)
        else:
            for key, value in flatten(description):
                terminal.say(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    elif settings:
        raise BitlineError("--set needs a chip to change: name one")
    elif as_json:
        terminal.say_json({name: describe(load.load_chip(name)) for name in preset_names()})
    else:
        rows = (_row(load.load_chip(name)) for name in preset_names())
        terminal.table(["preset", "matrix unit", "mesh", "shared", "global"], rows, left=2)
