from enum import StrEnum
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.export.arrays import to_arrays
from bitline.runtime.data import write_arrays


class Target(StrEnum):
    arrays = "arrays"


def command(
    program: options.ProgramFile,
    to: Annotated[Target, typer.Option(help="arrays: each array's cells, in a .npz file.")],
    output: options.Output,
) -> None:
    """Write part of a program in a form for other tools."""
    options.check_output(output, program)
    arrays = to_arrays(bitline.load(program)._binary)
    write_arrays(output, arrays)
    terminal.say(f"Wrote {output} with {len(arrays):,} {to}")
