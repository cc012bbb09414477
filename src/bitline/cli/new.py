from pathlib import Path
from typing import Annotated

import typer

from bitline.cli import terminal

app = typer.Typer(no_args_is_help=True)


@app.callback()
def _group() -> None:
    """Start a project from a template."""


@app.command()
def op(name: Annotated[Path, typer.Argument(help="The operator's name, and its folder.")]) -> None:
    """An operator: its file, tiling source, kernel and test."""
    from bitline.kernel._project import create

    for path in create(name):
        terminal.say(f"Wrote {path}")
    terminal.say(f"\nTest it with: python {name / 'test_op.py'}")
