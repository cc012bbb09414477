"""`bitline new` writes a first project, chip file, study, operator or plug-in from a template."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated, Any

import typer

from bitline._base.arguments import one_of
from bitline._base.entry_points import Registry
from bitline._base.files import make_folder, replacing
from bitline._base.units import show_bytes
from bitline.cli import terminal
from bitline.errors import BitlineError
from bitline.hardware.analog.models import MODELS
from bitline.hardware.chip import load
from bitline.hardware.chip.complete import built_in_names
from bitline.hardware.chip.keys import describe, documented_keys, flatten

_SCHEMA = "bitline-chip.schema.json"
_KEYS = "clock_mhz mesh memory.shared.size memory.global.bytes_per_cycle matrix.rows matrix.cols"
_KEYS_OF_CELLS = "matrix.arrays matrix.cell_bits matrix.input_bits"
_ANALOG_KEYS = "matrix.adc.bits matrix.adc.count matrix.device.programming_sigma"
# Such a name is valid for a package and an entry point, and needs no quotes in a shell.
_PLUGIN_NAME = re.compile(r"[A-Za-z0-9]+([-_][A-Za-z0-9]+)*")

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
    """Yield the lines that set the keys which users most often change."""
    start = load.load_chip(preset)
    values, meanings = dict(flatten(describe(start))), documented_keys()
    matrix_keys = _KEYS_OF_CELLS if start.matrix.holds_weights else "matrix.weight_slots"
    analog_keys = _ANALOG_KEYS if start.matrix.is_analog else ""
    section = ""
    for key in f"{_KEYS} {matrix_keys} {analog_keys} vector.lanes".split():
        table, _, last = key.rpartition(".")
        if table != section:
            yield f"\n[{(section := table)}]"
        value = show_bytes(values[key]) if last == "size" else values[key]
        yield f"{last} = {json.dumps(value)}  # {meanings[key]}"


def _chip_text(preset: str) -> str:
    head = Template(_template("chip.toml")).substitute(preset=preset)
    return head + "\n".join(_usual_keys(preset)) + "\n"


@app.command()
def project(
    name: Annotated[Path, typer.Argument(help="The project's folder.")],
    kind: Annotated[str, typer.Option("--from", help="vision, audio or language.")] = "vision",
) -> None:
    """Write a folder with a small model, its data and a chip, which builds and runs as it is."""
    from bitline.studio.projects import PROJECTS, create

    preset = PROJECTS[one_of("kind of project", kind, [*PROJECTS])].preset
    schema = json.dumps(load.json_schema(), indent=2)
    for path in create(name, kind, {"chip.toml": _chip_text(preset), _SCHEMA: schema}):
        terminal.say(f"Wrote {path}")
    terminal.say(f"\nBuild and run it with: {shlex.join(['make', '-C', str(name)])}")


@app.command()
def chip(
    name: Annotated[Path, typer.Argument(help="The file, with or without .toml.")],
    preset: Annotated[str, typer.Option("--from", help="The preset to start from.")] = "rram-mesh",
) -> None:
    """Write a chip file, and the JSON Schema by which editors complete and check it."""
    text = _chip_text(one_of("preset", preset, built_in_names()))
    schema = json.dumps(load.json_schema(), indent=2)  # first, since a broken plug-in can fail it
    path = _create(name, text)
    with replacing(path.with_name(_SCHEMA)) as file:
        file.write(schema.encode())
    terminal.say(f"Wrote {path.with_name(_SCHEMA)}\n\nUse it with: --chip {shlex.quote(str(path))}")


@app.command()
def study(name: Annotated[Path, typer.Argument(help="The file, with or without .toml.")]) -> None:
    """Write a study file for `bitline sweep`."""
    path = _create(name, _template("study.toml"))
    line = shlex.join(["bitline", "sweep", str(path), "-o", "results"])
    terminal.say(f"\nName your model and data in it, and then: {line}")


@app.command()
def op(
    name: Annotated[Path, typer.Argument(help="The operator's name, and its folder.")],
    lang: Annotated[str, typer.Option(help="Of its kernel: python or c++.")] = "python",
) -> None:
    """Write an operator: its file, tiling source, kernel and test."""
    from bitline.kernel._project import create

    for path in create(name, lang):
        terminal.say(f"Wrote {path}")
    terminal.say(f"\nTest it with: {shlex.join([sys.executable, str(name / 'test_op.py')])}")


def _create_plugin(folder: Path, kind: str, registry: Registry[Any]) -> None:
    """Write a package that registers the folder's name, and say how to install and test it."""
    name = folder.name
    if not _PLUGIN_NAME.fullmatch(name):
        raise BitlineError(
            f"'{name}' cannot name a plug-in: use ASCII letters and digits, joined by - or _"
        )
    if name in registry.built_in:
        raise BitlineError(f"the {registry.what} '{name}' is built in: choose another name")
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise BitlineError(f"{folder} is there already: choose another name")
    # With this prefix, the module can hide no other, whatever the plug-in is called.
    module = f"bitline_{kind}_{name.lower().replace('-', '_')}"
    words = {"name": name, "kind": kind, "group": registry.group, "module": module}
    templates = {
        folder / "pyproject.toml": "pyproject.toml",
        folder / "src" / module / "__init__.py": f"{kind}.py",
        folder / "tests" / f"test_{module}.py": f"test_{kind}.py",
    }
    for path, template_name in templates.items():
        template = Template(_template(f"plugin/{template_name}.in"))
        make_folder(path.parent)
        with replacing(path) as file:
            file.write(template.substitute(words, class_name=f"My{kind.title()}").encode())
        terminal.say(f"Wrote {path}")
    # pip would take a bare name for a package to download.
    local = os.path.join(os.curdir, folder)
    install = shlex.join([sys.executable, "-m", "pip", "install", "-e", local])
    test = shlex.join([sys.executable, "-m", "pytest", local])
    terminal.say(f"\nInstall it with: {install}\nTest it with: {test}")


@app.command()
def mapper(
    name: Annotated[Path, typer.Argument(help="The mapper's name, and its folder.")],
) -> None:
    """Write a package with a mapping algorithm for `--strategy`, and its test."""
    from bitline.compiler.mappers import STRATEGIES

    _create_plugin(name, "mapper", STRATEGIES)
    terminal.say(f"Use it with: --strategy {name.name}")


@app.command()
def device(
    name: Annotated[Path, typer.Argument(help="The device model's name, and its folder.")],
) -> None:
    """Write a package with a model of an analog memory cell, and its test."""
    _create_plugin(name, "device", MODELS)
    terminal.say(f"Use it with: --set matrix.device.model={name.name}")
