"""`bitline debug`: step through one inference, and look at memory and queues."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

import bitline
from bitline._base.arguments import one_of
from bitline._base.files import read_text
from bitline.cli import options, terminal
from bitline.errors import BitlineError

if TYPE_CHECKING:
    from bitline.debugger.commands import Debugger

_PROMPT = "(bitline) "
_MAX_SCRIPT_BYTES = 1 << 20


def _say(debugger: "Debugger", line: str) -> None:
    from bitline.debugger.listing import AssemblyLine

    for text in debugger.execute(line):
        if isinstance(text, AssemblyLine):
            print(text.margin + terminal.assembly(text.line))
        else:
            terminal.say(text)


def _typed() -> Iterator[str]:
    """Yield the lines that the user types, until the input ends."""
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` a history
    while True:
        try:
            yield input(_PROMPT)
        except KeyboardInterrupt:
            print()
        except EOFError:
            return print()


def _interact(debugger: "Debugger") -> None:
    terminal.say("Type `help` for the commands.")
    for line in _typed():
        try:
            _say(debugger, line)
        except BitlineError as error:
            terminal.complain("error", error)
        if debugger.is_over:
            return


def _follow(debugger: "Debugger", source: object, lines: Any) -> None:
    """Run a script's commands, and stop at the first error."""
    for number, line in enumerate(lines, 1):
        if (line := line.strip().removeprefix("\ufeff")) and not line.startswith("#"):
            terminal.say(_PROMPT + line)
        try:
            _say(debugger, line)
        except BitlineError as error:
            raise BitlineError(f"{source}, line {number}: {error}") from None
        if debugger.is_over:
            return


def open_debugger(
    program: "bitline.Program",
    data: Path,
    sample: int,
    ideal: bool,
    seed: int,
    age: str | None,
    order: str,
    resize: str | None,
    mean: str | None,
    std: str | None,
) -> "Debugger":
    """Return a debugger at the start of one sample, given the flags of `bitline debug`."""
    from bitline.debugger.commands import Debugger
    from bitline.debugger.stepper import Stepper, earlier_frames, first_launch
    from bitline.sim.decode.order import Order

    samples = None
    if not program._binary.language:
        samples = program._samples(options.data(data, resize, mean, std), sample + 1)[0]
    inputs, parameters = first_launch(program._binary, samples or data, sample)
    conditions = program._conditions(samples, ideal, seed, age)
    engine_order = one_of("order", order, get_args(Order))
    earlier = earlier_frames(program._binary, samples, sample)
    stepper = Stepper(
        program._chip, inputs, parameters, sample, conditions, engine_order, seed, earlier
    )
    return Debugger(stepper, program._debug)


def command(
    program: options.ProgramFile,
    data: Annotated[Path, typer.Option("--input", help=options.DATA_OR_TEXT_HELP)],
    script: Annotated[
        Path | None, typer.Option(help="A file of commands, in place of standard input.")
    ] = None,
    sample: Annotated[int, typer.Option(min=0, help="Which sample of the data, from 0.")] = 0,
    ideal: options.Ideal = False,
    seed: options.Seed = 0,
    age: options.Age = None,
    order: options.Order = "producers",
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    lines = read_text(script, _MAX_SCRIPT_BYTES).splitlines() if script else sys.stdin
    with terminal.progress():
        debugger = open_debugger(
            bitline.load(program), data, sample, ideal, seed, age, order, resize, mean, std
        )
    if fault := debugger.control.stepper.fault:
        terminal.complain("warning", f"`run` refuses this program: {fault}")
    _say(debugger, "where")
    if script or not sys.stdin.isatty():
        _follow(debugger, script or "standard input", lines)
    else:
        _interact(debugger)
