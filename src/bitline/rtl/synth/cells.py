"""A design in a library's cells: Yosys maps it, and OpenSTA finds its delays and its power."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from bitline._base.progress import report
from bitline.hardware.chip.schema import Chip
from bitline.macro.tools import failure, run
from bitline.rtl.generate import CORE, MACRO, SRAM, write_files
from bitline.rtl.synth.liberty import Library
from bitline.rtl.synth.modules import merged

DATA = Path(__file__).parent / "data"
ACTIVITY = 0.1  # assumed: the share of cycles in which a net changes
BLACK_BOX = "black_box"  # the name of each instance that is not counted
_RESULTS = "netlist.v", "longest_path.txt", "yosys.log"
# Modules are mapped one by one, which is quick and keeps each block's cells apart.
_MAP = """
opt_expr; opt_merge; opt_muxtree; opt_reduce; opt -fast; wreduce; alumacc; opt_clean
memory_collect; memory_map; opt -fast
techmap; opt_expr; opt_clean; dfflibmap -liberty cells.lib
abc -liberty cells.lib -constr pins.txt -script +strash;&get,-n;&nf;&put;topo;buffer,-p
setundef -zero; splitnets; opt_clean -purge; stat -liberty cells.lib
write_verilog -noattr -noexpr -simple-lhs netlist.v
"""


@dataclass
class Instance:
    """The cells that lie directly in one instance of a module."""

    area_um2: float = 0
    delay_ns: float = 0  # of the longest path to one of its flip-flops
    power_mw: float = 0


def _boxed_macro(verilog: str) -> str:
    """Return a module with an analog macro's ports, and a black box behind them."""
    header = verilog[verilog.index("\nmodule ") : verilog.index("\n);\n")]
    inputs = "{write, write_row, write_data, compute, x_signed, x, first_weight, weights}"
    box = f"bitline_black_box #($bits({inputs}), $bits(y) + 1) {BLACK_BOX}"
    return (
        f"{header.replace('output reg', 'output')}\n);\n"
        f"  {box} (.clk(clk), .inputs({inputs}), .outputs({{ready, y}}));\nendmodule\n"
    )


def with_black_boxes(chip: Chip, files: Mapping[str, str]) -> dict[str, str]:
    """Return a core's Verilog, with black boxes for its SRAM and its analog macros."""
    boxed = {CORE: merged(files[CORE])[0], SRAM: (DATA / "black_boxes.v").read_text("utf-8")}
    if chip.matrix.is_analog:
        boxed[MACRO] = _boxed_macro(files[MACRO])
    return {**files, **boxed}


def reading(names: Iterable[str], top: str) -> str:
    """Return the commands by which Yosys reads a design, and refuses it if it has a latch."""
    return (
        f"read_verilog -defer {' '.join(names)}; hierarchy -check -top {top}; proc\n"
        "select -assert-none t:$dlatch t:$adlatch t:$dlatchsr t:$sr\n"
    )


def _instances(printed: str, library: Library) -> dict[str, Instance]:
    instances = defaultdict[str, Instance](Instance)
    for path, cell, count in re.findall(r"^cells /(\S*) (\S+) (\d+)$", printed, re.MULTILINE):
        instances[path].area_um2 += int(count) * library.cell_um2.get(cell, 0)
    for path, ns in re.findall(r"^ns /(\S*) (\S+)$", printed, re.MULTILINE):
        instances[path].delay_ns = float(ns)
    for path, watts in re.findall(r"^watts /(\S*) (\S+)$", printed, re.MULTILINE):
        instances[path].power_mw = 1000 * float(watts)
    return dict(instances)


def map_to_cells(
    files: Mapping[str, str], top: str, library: Library, folder: Path
) -> tuple[float, dict[str, Instance]]:
    """Return the shortest period in ns, and each instance by its path. Power is at that period."""
    settings = f"set top {top}\nset activity {ACTIVITY}\n"
    scripts = {"map.ys": reading(files, top) + _MAP}
    # ABC buffers a flip-flop's output, or a module's input, only if it is told what drives it.
    scripts["pins.txt"] = f"set_driving_cell {library.smallest_gate}\nset_load 0\n"
    scripts["measure.tcl"] = settings + (DATA / "measure.tcl").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_files({**files, **scripts}, work)
        (work / "cells.lib").symlink_to(library.path)  # so that no script need quote a path
        report("Synthesizing with Yosys")
        run(work, "yosys", "-q", "-l", "yosys.log", "map.ys", is_long=True)
        report("Timing with OpenSTA")
        printed = run(work, "sta", "-no_init", "-no_splash", "-exit", "measure.tcl", is_long=True)
        period = re.search(r"^period (\S+)$", printed, re.MULTILINE)
        if not period or re.search(r"^Error", printed, re.MULTILINE):  # its status is 0 even so
            raise failure("sta", printed)
        write_files({x: (work / x).read_text("utf-8", "replace") for x in _RESULTS}, folder)
    return float(period[1]), _instances(printed, library)
