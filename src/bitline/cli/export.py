from enum import StrEnum
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.export.arrays import to_arrays
from bitline.runtime.data import write_arrays

_TARGETS = (
    "arrays: each array's cells, in a .npz file. "
    "pimsim: instructions for the simulator pimsim-nn, in a .json or .json.gz file."
)


class Target(StrEnum):
    arrays = "arrays"
    pimsim = "pimsim"


def command(
    program: options.ProgramFile,
    to: Annotated[Target, typer.Option(help=_TARGETS)],
    output: options.Output,
) -> None:
    """Write a program, or part of it, in a form for other tools."""
    options.check_output(output, program)
    loaded = bitline.load(program)
    if to is Target.pimsim:
        from bitline.export.pimsim import write_pimsim  # Numba is slow to import

        count = write_pimsim(output, loaded._chip)
        terminal.say(f"Wrote {output} with {count:,} instructions")
        return
    arrays = to_arrays(loaded._binary)
    write_arrays(output, arrays)
    terminal.say(f"Wrote {output} with {len(arrays):,} {to}")
