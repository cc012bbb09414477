"""The `bitline` command."""

import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from bitline.cli import (
    asm,
    chips,
    compile,
    demo,
    evaluate,
    export,
    generate,
    inspect,
    kernel,
    new,
    profile,
    run,
    tiling,
    verify,
)
from bitline.cli.terminal import complain
from bitline.errors import BitlineError, BitlineWarning

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for module in demo, chips, compile, run, generate, evaluate, verify, profile, inspect, asm, export:
    app.command(module.__name__.rpartition(".")[2])(module.command)
app.command("tiling")(tiling.command)
app.command("kernel")(kernel.command)
app.add_typer(new.app, name="new")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"bitline {version('bitline')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile networks for compute-in-memory and NPU chips, and run them on a virtual chip."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a generated character
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", BitlineWarning)
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            app(arguments, prog_name="bitline")
        except BitlineError as error:
            complain("error", error)
            sys.exit(2)
        except MemoryError as error:
            complain("error", f"this computer has too little memory for that: {error}")
            sys.exit(2)
