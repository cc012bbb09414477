"""The `bitline` command. Only the subcommand that is called is imported, so help comes at once."""

import errno
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from bitline._base.collector import collect_rarely
from bitline._base.outputs import one_command
from bitline.cli.streams import guarded_streams
from bitline.errors import BitlineError, BitlineWarning

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_INTERRUPTED = 130  # the status that a shell gives a program which Ctrl-C ended

# Each is a module of this package, with a function `command` or a group `app`.
COMMANDS = {
    "demo": "Compile a digit classifier for two chips, and compare them.",
    "chips": "List the presets, or print every key of one chip as TOML.",
    "new": "Start a project, a chip file, a study, an operator or a plug-in.",
    "models": "List the library's models, get one as a program, or build a folder of them.",
    "compile": "Compile a model for a chip.",
    "finetune": "Train a model against a chip's errors, and compile it.",
    "run": "Run a program on the virtual chip, and write its outputs.",
    "generate": "Continue a text or transcribe a sound with a language model, and time that.",
    "chat": "Talk with a language model, through its own chat template.",
    "evaluate": "Score a program on data, against labels or its float model.",
    "verify": "Compare a program with its source model, layer by layer.",
    "profile": "Time one inference, and count its energy and memory.",
    "report": "Write a page that shows how a program does, or compares two.",
    "inspect": "Print a program's integer graph, its Plan or its assembly.",
    "debug": "Step through one inference, and look at memory and queues.",
    "lsp": "Serve an editor's checks, completion and hover, as a language server.",
    "dap": "Serve an editor's debugger, as a debug adapter.",
    "asm": "Assemble code, with the chip and constants of another program.",
    "export": "Write a program, or part of it, in a form for other tools.",
    "sweep": "Compile and run a model for a grid of chips and options.",
    "tiling": "Run an operator's tiling function, and write its results.",
    "kernel": "Run an operator's kernel with a tiling, check it and time it.",
    "macro": "Build, verify and characterize the circuit of an array.",
    "rtl": "Build a core as Verilog, compare it with the virtual chip, and synthesize it.",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"bitline {version('bitline')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile networks for compute-in-memory and NPU chips, and run them on a virtual chip."""


def _application(arguments: Sequence[str]) -> typer.Typer:
    """Return the command line, in which only the subcommand that is called is real."""
    called = next((word for word in arguments if not word.startswith("-")), None)
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if called else None,  # Rich is slow to import
        context_settings={"max_content_width": 100},
    )
    for name, summary in COMMANDS.items():
        module = import_module(f"bitline.cli.{name}") if name == called else None
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name, help=summary)  # type: ignore[union-attr]
        else:
            run = getattr(module, "command", lambda: None)
            app.command(name, help=summary, short_help=summary)(run)
    return app


def _complain(kind: str, text: object) -> None:
    from bitline.cli.terminal import complain

    complain(kind, text)


def _is_interrupt(error: BaseException) -> bool:
    """Tell whether Ctrl-C caused an error. A library that is being imported wraps it in another."""
    cause = error.__cause__ or error.__context__
    return isinstance(error, KeyboardInterrupt) or (cause is not None and _is_interrupt(cause))


def _explained(error: BaseException) -> str | None:
    """Return the message for an error that the user can mend, and None for a bug of ours."""
    if isinstance(error, BitlineError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"this computer has too little memory for that: {error}"
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return f"cannot write a temporary file or a cache: {error}"
    return None


def main(arguments: list[str] | None = None) -> None:
    collect_rarely()
    with guarded_streams(), warnings.catch_warnings(), one_command():
        warnings.simplefilter("default", BitlineWarning)
        warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
        try:
            app = _application(sys.argv[1:] if arguments is None else arguments)
            app(arguments, prog_name="bitline")
        except (Exception, KeyboardInterrupt) as error:
            if _is_interrupt(error):
                sys.exit(_INTERRUPTED)
            if (message := _explained(error)) is None:
                error.add_note("Bitline did not expect this error: please report it as a bug.")
                raise
            _complain("error", message)
            sys.exit(2)
