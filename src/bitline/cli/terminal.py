"""Output. Results go to standard output; progress, warnings and errors go to standard error."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from bitline._base.progress import watching
from bitline._base.units import show_figure

_QUIET_SECONDS = 2  # between lines of progress in a log


def plain(text: object) -> str:
    """Escape control characters, so that names from users' files cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    print(plain(text))


def stream(text: str) -> None:
    """Print part of a line at once."""
    print("\t".join(map(plain, text.split("\t"))), end="", flush=True)


def complain(kind: str, text: object) -> None:
    print(f"{kind}: {plain(text)}", file=sys.stderr)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say_counts(counts: Mapping[str, int]) -> None:
    """Say the cycles that hardware counted, if any ran."""
    counters = {"cycles": "The core", "host_cycles": "The host"}
    for name, cycles in counts.items():
        say(f"{counters[name]} counted {cycles:,} cycles for the first sample.")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print a table. The first `left` columns hold names, and the others figures."""
    grid = Table(box=None, pad_edge=False, show_header=any(headings))
    for place, heading in enumerate(headings):
        side = "left" if place < left else "right"
        grid.add_column(Text(plain(heading)), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


figure = show_figure


def in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def assembly(text: str) -> str:
    """Highlight assembly if it goes to a terminal. The disassembler has escaped its names."""
    if not in_colour():
        return text
    from pygments import highlight
    from pygments.formatters import TerminalFormatter

    from bitline.hardware.isa.lexer import AssemblyLexer

    lexer = AssemblyLexer(stripnl=False, ensurenl=False)
    return str(highlight(text, lexer, TerminalFormatter()))


@contextmanager
def progress() -> Iterator[None]:
    """Show progress as a bar on a terminal, and otherwise as a line now and then."""
    last_line = ""
    last_time = time.monotonic()

    def log(step: str, done: int, total: int) -> None:
        nonlocal last_line, last_time
        line = step[:1].upper() + step[1:] + (f": {done} of {total}" if total else "")
        if line != last_line and time.monotonic() - last_time > _QUIET_SECONDS:
            last_line = line
            last_time = time.monotonic()
            print(line, file=sys.stderr)

    def draw(step: str, done: int, total: int) -> None:
        bar.tasks[0].total = total or None
        bar.update(task, description=step[:1].upper() + step[1:], completed=done)

    if not sys.stderr.isatty():
        with watching(log):
            yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("Starting", total=None)
    with bar, watching(draw):
        yield
