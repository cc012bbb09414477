"""`bitline asm`: assemble code, with the chip and constants of another program."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import bitline
from bitline._base.files import read_text
from bitline.cli import options, terminal
from bitline.data.array_files import read_arrays
from bitline.errors import BitlineError
from bitline.export.arrays import with_arrays
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack

_MAX_SOURCE_BYTES = 1 << 30


def command(
    source: Annotated[Path, typer.Argument(help="Assembly, as from `inspect --stage asm`.")],
    base: Annotated[Path, typer.Option(help="The program that gives all but the code.")],
    output: options.Output,
    arrays: Annotated[
        Path | None, typer.Option(help="New array images, as from `export --to arrays`.")
    ] = None,
) -> None:
    options.check_output(output, source, base, arrays)
    with terminal.progress():
        old = bitline.load(base)
        text = read_text(source, _MAX_SOURCE_BYTES)
        binary = with_arrays(old._binary, read_arrays(arrays)) if arrays else old._binary
        try:
            if not (code := assemble(text)).queues:
                raise BitlineError("it holds no code")
            flow = binary.flow if code == binary.code else ()  # other code may compute otherwise
            program = bitline.Program(pack(replace(binary, code=code, flow=flow), old._debug.blobs))
        except BitlineError as error:
            raise BitlineError(f"{source}: {error}") from None
        program.save(output)
    terminal.say(f"Wrote {output} with {code.stored_instructions:,} instructions")
