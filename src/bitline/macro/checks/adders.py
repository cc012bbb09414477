"""Finding the wrong adder of a digital macro whose sums are wrong."""

import numpy as np

from bitline.macro.checks.icarus import simulate
from bitline.macro.design import Macro
from bitline.macro.folder import VERILOG
from bitline.macro.templates import render
from bitline.macro.tools import ToolFailed

_PATTERNS = 32


def wrong_adder(macro: Macro, source: str) -> list[str]:
    """Run the adder tree alone, and name the first of its levels that miscounts."""
    rows = macro.matrix.rows
    module = f"{macro.name}_adder_tree"
    levels = max((rows - 1).bit_length(), 1)
    ones = (
        np.random.default_rng(0).random((_PATTERNS, rows)) < np.linspace(0, 1, _PATTERNS)[:, None]
    )
    words = ["".join("1" if bit else "0" for bit in row[::-1].tolist()) for row in ones]
    try:
        lines = simulate(source, render("tree.v", module=module, words=words, levels=levels))
    except ToolFailed:  # the tree was rewritten, so its levels cannot be looked into
        return []
    for level in range(1, levels + 1):
        span = 1 << level
        for first in range(0, rows, span):
            got = [line[level - 1][::-1][first : first + span][::-1] for line in lines]
            if got != [f"{count:0{span}b}" for count in ones[:, first : first + span].sum(axis=1)]:
                start = source.find(f"level{level} =", source.find(f"module {module}"))
                line = ""
                if start >= 0:
                    line = f" ({VERILOG}, line {source.count(chr(10), 0, start) + 1})"
                return [
                    f"wrong adder: level {level} of {module}{line} miscounts rows {first} to "
                    f"{min(first + span, rows) - 1}"
                ]
    return [
        f"the levels of {module} are right, so look at the cells, the shifts or the accumulator"
    ]
