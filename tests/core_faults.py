"""Faults planted in a core's Verilog. One build has them all, and each has a switch."""

import os
import re
from contextlib import contextmanager
from unittest.mock import patch

SWITCH = "PLANTED_FAULT"
# The module, the signal, and its faulty value in terms of the right one.
FAULTS = {
    # The vector unit no longer waits for the program's counters, whose numbers are below 64.
    "a dropped wait": ("vector_sequencer", "wait_met", "({}) | (word[11:4] < 64)"),
    "a wrong rounding": ("vector.lane1", "round_up", "({}) & 1'b0"),
    "a stuck address bit": ("matrix", "matrix_read_address", "({}) | 4"),
}
FIRST_TO_DIFFER = dict(zip(FAULTS, ("RESCALE", "RESCALE", "MATMUL")))  # in a convolution


def with_faults(files):
    text = files["core.v"]
    for number, (module, signal, faulty) in enumerate(FAULTS.values()):
        start = text.index(f"module \\bitline_core.{module} (")
        line = re.compile(rf"  assign {signal} = (.*);").search(text, start)
        assert "endmodule" not in text[start : line.start()]
        switch = f'getenv(\\"{SWITCH}{number}\\") != nullptr'
        planted = (
            f'  reg is_faulty;\n  initial is_faulty = $c1("{switch}");\n'
            f"  assign {signal} = is_faulty ? ({faulty.format(line[1])}) : ({line[1]});"
        )
        text = text[: line.start()] + planted + text[line.end() :]
    return files | {"core.v": text}


@contextmanager
def switched_on(fault):
    with patch.dict(os.environ, {f"{SWITCH}{list(FAULTS).index(fault)}": "1"}):
        yield
