from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import bitline
from bitline._units import show_bytes
from bitline.cli import options, terminal
from bitline.export.arrays import to_arrays
from bitline.runtime.data import write_arrays

_TARGETS = (
    "arrays: each array's cells, in a .npz file. "
    "pimsim: instructions for the simulator pimsim-nn, in a .json or .json.gz file. "
    "c: the image and a C99 loader, in a folder, or in a .c file with its header beside it."
)


class Target(StrEnum):
    arrays = "arrays"
    pimsim = "pimsim"
    c = "c"


def _firmware(program: Path, output: Path) -> None:
    from bitline.export.firmware import files_for, write_firmware

    source, header = files_for(output, program.stem)
    if source.parent.is_dir():
        options.check_outputs([source, header], program)
    loaded = bitline.load(program)
    host_nodes = [op.node for op in loaded._debug.facts.host_ops]
    prefix, size = write_firmware(source, header, loaded._chip, host_nodes)
    terminal.say(f"Wrote {source} and {header}, with an image of {show_bytes(size)}")
    terminal.say(f"Call {prefix}_load once, and then {prefix}_run for each sample")


def command(
    program: options.ProgramFile,
    to: Annotated[Target, typer.Option(help=_TARGETS)],
    output: options.Output,
) -> None:
    """Write a program, or part of it, in a form for other tools."""
    if to is Target.c:
        with terminal.progress():
            return _firmware(program, output)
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
