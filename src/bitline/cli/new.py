import json
import os
import shlex
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from bitline._base.arguments import one_of
from bitline._base.files import replacing
from bitline._base.units import show_bytes
from bitline.cli import terminal
from bitline.errors import BitlineError
from bitline.hardware.chip import load

_SCHEMA = "bitline-chip.schema.json"
_KEYS = "clock_mhz mesh memory.shared.size memory.global.bytes_per_cycle matrix.rows matrix.cols"
_KEYS_OF_CELLS = "matrix.arrays matrix.cell_bits matrix.input_bits"
_KEYS_BY_KIND = {
    "systolic": "matrix.weight_slots",
    "digital": _KEYS_OF_CELLS,
    "analog": f"{_KEYS_OF_CELLS} matrix.adc.bits matrix.adc.count matrix.device.programming_sigma",
}

app = typer.Typer(no_args_is_help=True)


def _template(name: str) -> str:
    return (files("bitline.cli") / "data" / name).read_text("utf-8")


def _create(name: Path, text: str) -> Path:
    path = name if name.suffix.lower() == ".toml" else Path(f"{name}.toml")
    if os.path.lexists(path):
        raise BitlineError(f"{path} is there already: choose another name")
    with replacing(path) as file:
        file.write(text.encode())
    terminal.say(f"Wrote {path}")
    return path


def _usual_keys(preset: str) -> Iterator[str]:
    values, meanings = (
        dict(load.flatten(load.describe(load.load_chip(preset)))),
        load.documented_keys(),
    )
    section = ""
    for key in f"{_KEYS} {_KEYS_BY_KIND[values['matrix.kind']]} vector.lanes".split():
        table, _, last = key.rpartition(".")
        if table != section:
            yield f"\n[{(section := table)}]"
        value = show_bytes(values[key]) if last == "size" else values[key]
        yield f"{last} = {json.dumps(value)}  # {meanings[key]}"


@app.command()
def chip(
    name: Annotated[Path, typer.Argument(help="The file, with or without .toml.")],
    preset: Annotated[str, typer.Option("--from", help="The preset to start from.")] = "rram-mesh",
) -> None:
    """A chip file, and the JSON Schema by which editors complete and check it."""
    head = Template(_template("chip.toml")).substitute(
        preset=one_of("preset", preset, load.preset_names())
    )
    path = _create(name, head + "\n".join(_usual_keys(preset)) + "\n")
    with replacing(path.with_name(_SCHEMA)) as file:
        file.write(json.dumps(load.json_schema(), indent=2).encode())
    terminal.say(f"Wrote {path.with_name(_SCHEMA)}\n\nUse it with: --chip {shlex.quote(str(path))}")


@app.command()
def study(name: Annotated[Path, typer.Argument(help="The file, with or without .toml.")]) -> None:
    """A study file for `bitline sweep`."""
    path = _create(name, _template("study.toml"))
    line = shlex.join(["bitline", "sweep", str(path), "-o", "results"])
    terminal.say(f"\nName your model and data in it, and then: {line}")


@app.command()
def op(name: Annotated[Path, typer.Argument(help="The operator's name, and its folder.")]) -> None:
    """An operator: its file, tiling source, kernel and test."""
    from bitline.kernel._project import create

    for path in create(name):
        terminal.say(f"Wrote {path}")
    terminal.say(f"\nTest it with: {shlex.join([sys.executable, str(name / 'test_op.py')])}")
