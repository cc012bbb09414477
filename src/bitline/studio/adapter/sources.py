"""The text in which an editor shows the program: a file of the user's, or else the listing."""

import os
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bitline._base.files import read_text
from bitline.errors import BitlineError
from bitline.hardware.isa.assemble import parse
from bitline.hardware.isa.instructions import Code
from bitline.studio.adapter.launch import MAX_SOURCE_BYTES
from bitline.studio.adapter.wire import Message
from bitline.studio.programs import ASSEMBLY_SUFFIXES

LISTING = 1  # the reference by which an editor asks for the listing's text


@dataclass(frozen=True)
class Source:
    described: Message  # as the protocol has it
    lines: list[int]  # of each instruction that does work, from 1


class Sources:
    """`shown` is the last file that was found to hold the program's code, or else the listing."""

    def __init__(self, program: Path, code: Code, listing: list[str], lines: list[int]) -> None:
        self._code = code
        self.text = "\n".join(listing) + "\n"
        self._listing = Source({"name": f"{program.stem}.s", "sourceReference": LISTING}, lines)
        self.shown = self._listing
        for path in map(program.with_suffix, (program.suffix, *ASSEMBLY_SUFFIXES)):
            if path.suffix.lower() in ASSEMBLY_SUFFIXES and self.shown is self._listing:
                with suppress(BitlineError):
                    self.shown = self._file(path)

    def _file(self, path: Path) -> Source:
        text, lines = read_text(path, MAX_SOURCE_BYTES), self._listing.lines
        if text != self.text:
            assembly = parse(text, most_errors=1)
            if assembly.errors or assembly.code != self._code:
                raise BitlineError(
                    f"{path.name} is not the code that runs: launch it as the program"
                )
            lines = assembly.work_lines()
        return Source({"name": path.name, "path": str(path)}, lines)

    def find(self, described: Message) -> Source:
        """Return the source that an editor means, and show the program in it from now on."""
        path = described.get("path", "")
        is_listing = described.get("sourceReference") or path.lower().endswith(".blp")
        if is_listing or not os.path.exists(path):
            return self._listing
        self.shown = self._file(Path(path))
        return self.shown


def step_at(source: Source, line: int) -> int:
    """Return the first instruction that does work, from a line on."""
    if (step := bisect_left(source.lines, line)) == len(source.lines):
        raise BitlineError(f"no instruction does work from line {line} on")
    return step
