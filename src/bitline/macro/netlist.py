"""The SPICE netlist, in the same blocks as the layout."""

from collections.abc import Iterator
from itertools import product

from bitline.macro.design import Macro, Size, runs

_WORDS_A_LINE = 12


def _statement(words: list[str]) -> str:
    starts = range(0, len(words), _WORDS_A_LINE)
    return "\n+ ".join(" ".join(words[at : at + _WORDS_A_LINE]) for at in starts)


def _block(macro: Macro, name: str, size: Size) -> Iterator[str]:
    yield "\n" + _statement([".subckt", name, *macro.pins(size)])
    for run in runs(size):
        for i, j in product(*map(range, run.counts)):
            row, column = run.row + i * run.size[0], run.column + j * run.size[1]
            pins = macro.pins(run.size, row, column)
            yield _statement([f"Xr{row}c{column}", *pins, macro.block_name(run.size)])
    yield ".ends"


def netlist(macro: Macro) -> str:
    lines = [f"* {macro.name}. An instance's name gives the row and column at which it starts.", ""]
    lines += [macro.technology.models.strip(), "", macro.cell.spice.strip()]
    for size in macro.blocks():
        lines += _block(macro, macro.block_name(size), size)
    return "\n".join([*lines, *_block(macro, macro.name, macro.size), ""])
