"""A digital macro's Verilog through Yosys."""

import re
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from bitline._base.progress import report
from bitline.macro import tools
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.design import Macro
from bitline.macro.folder import VERILOG

NAME = "synthesis"
_GATE = re.compile(r"^\s+(?:(\$_\w+)\s+(\d+)|(\d+)\s+(\$_\w+))$", re.M)  # by Yosys's version


def synthesis(macro: Macro, source: str) -> MacroCheck:
    """Synthesize the Verilog, and check that it has the storage for every bit.

    Each module is mapped to gates once, so the time does not grow with the columns.
    """
    report("Synthesizing in Yosys")
    script = (
        f"read_verilog {VERILOG}; synth -noabc -top {macro.name}; check -assert; "
        f"tee -o gates.txt stat -top {macro.name}"
    )
    with TemporaryDirectory() as name:
        (Path(name) / VERILOG).write_text(source, "utf-8")
        tools.run(Path(name), "yosys", "-q", "-p", script)
        totals = (Path(name) / "gates.txt").read_text("utf-8").rpartition("===")[2]
    gates = Counter({a or d: int(b or c) for a, b, c, d in _GATE.findall(totals)})
    flip_flops, latches = (sum(n for g, n in gates.items() if k in g) for k in ("DFF", "LATCH"))
    matrix = macro.matrix
    bits = matrix.rows * matrix.weights_per_row * matrix.weight_bits
    faults = []
    if flip_flops + latches < bits:
        faults.append(f"{flip_flops + latches:,} flip-flops and latches cannot hold {bits:,} bits")
    summary = (
        f"{gates.total():,} gates in Yosys, with {flip_flops:,} flip-flops and {latches} latches"
    )
    return checked(
        NAME, summary, faults, gates=gates.total(), flip_flops=flip_flops, latches=latches
    )
