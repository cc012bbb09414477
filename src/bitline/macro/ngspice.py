"""Running ngspice, and programming analog cells as write-verify would."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.macro import tools
from bitline.macro.design import Macro
from bitline.macro.spice import Netlist

_CELLS_A_RUN = 200  # ngspice's time to read a deck grows faster than its length
_SWEEP = 100
_VARIABLE = re.compile(r"^\t\d+\t(\S+)", re.M)


def simulate(macro: Macro, netlist: Netlist, deck: Sequence[str]) -> dict[str, Array]:
    """Run a deck's one analysis on the netlist's cell, and return the saved vectors."""
    lines = ["bench", *netlist.defining(macro.cell.name), ".options reltol=1e-6", *deck, ".end", ""]
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "bench.cir").write_text("\n".join(lines), "utf-8")
        printed = tools.run(folder, "ngspice", "-n", "-b", "-r", "bench.raw", "bench.cir")
        raw = (folder / "bench.raw").read_bytes() if (folder / "bench.raw").exists() else b""
    header, _, data = raw.partition(b"Binary:\n")
    if not data or "aborted" in printed:
        raise tools.failure("ngspice", printed)
    names = _VARIABLE.findall(header.decode(errors="replace"))
    return dict(zip(names, np.frombuffer(data, np.float64).reshape(-1, len(names)).T))


def conductances_us(macro: Macro, netlist: Netlist, cells: Mapping[str, Array]) -> Array:
    """Return the conductances at the read voltage of lone cells, whose parameters broadcast."""
    cell = macro.cell
    arrays = np.broadcast_arrays(*cells.values())
    amperes: list[float] = []
    values = np.stack(arrays, axis=-1).reshape(-1, len(cells))
    for first in range(0, len(values), _CELLS_A_RUN):
        report("Simulating cells in ngspice", first, len(values))
        part = values[first : first + _CELLS_A_RUN]
        deck = [f"vwl wl 0 {cell.supply_v}", f"vsl sl 0 {cell.read_v}", ".op"]
        for n, parameters in enumerate(part):
            settings = " ".join(f"{name}={value:.9e}" for name, value in zip(cells, parameters))
            deck += [f"x{n} wl sl b{n} 0 {cell.name} {settings}", f"v{n} b{n} 0 0"]
        currents = simulate(macro, netlist, deck)
        amperes += [currents[f"i(v{n})"][0] for n in range(len(part))]
    return np.asarray(np.reshape(amperes, arrays[0].shape) / cell.read_v * 1e6)


@dataclass(frozen=True)
class Programmed:
    states: Array
    reached_us: Array  # the targets, but for those below what the cell can be


def program(macro: Macro, netlist: Netlist, targets_us: Array) -> Programmed:
    """Find the state that gives each target, by a sweep of a nominal cell and a finer one."""
    assert macro.cell.state_range
    low, high = macro.cell.state_range
    states = low + (high - low) * np.linspace(0, 1, _SWEEP) ** 3
    swept_us = conductances_us(macro, netlist, {"state": states})
    if not swept_us.min() < targets_us.max() <= swept_us.max():
        raise tools.ToolFailed(
            f"over its state_range the cell {macro.cell.name} conducts {swept_us.min():.4g} to "
            f"{swept_us.max():.4g} uS, so it cannot span "
            f"matrix.device.g_max_us = {targets_us.max():g}"
        )
    reached = np.maximum(targets_us, swept_us.min())

    def nearest() -> Array:
        order = np.argsort(swept_us, kind="stable")
        return np.asarray(np.interp(reached, swept_us[order], states[order]))

    more = nearest()
    states = np.r_[states, more]
    swept_us = np.r_[swept_us, conductances_us(macro, netlist, {"state": more})]
    return Programmed(nearest(), reached)
