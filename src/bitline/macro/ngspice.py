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
    """The saved vectors of the deck's one analysis, with the netlist's own cell."""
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
    """Of lone cells with these parameters, which broadcast, at the read voltage."""
    cell, arrays, found = macro.cell, np.broadcast_arrays(*cells.values()), list[float]()
    values = np.stack(arrays, axis=-1).reshape(-1, len(cells))
    for first in range(0, len(values), _CELLS_A_RUN):
        report("Simulating cells in ngspice", first, len(values))
        part = values[first : first + _CELLS_A_RUN]
        deck = [f"vwl wl 0 {cell.supply_v}", f"vsl sl 0 {cell.read_v}", ".op"]
        for n, own in enumerate(part):
            settings = " ".join(f"{name}={value:.9e}" for name, value in zip(cells, own))
            deck += [f"x{n} wl sl b{n} 0 {cell.name} {settings}", f"v{n} b{n} 0 0"]
        currents = simulate(macro, netlist, deck)
        found += [currents[f"i(v{n})"][0] for n in range(len(part))]
    return np.asarray(np.reshape(found, arrays[0].shape) / cell.read_v * 1e6)


@dataclass(frozen=True)
class Programmed:
    states: Array
    reached_us: Array  # the targets, but for those below what the cell can be


def program(macro: Macro, netlist: Netlist, targets_us: Array) -> Programmed:
    """A sweep of a nominal cell gives each target's state, and a second one refines it."""
    assert macro.cell.state_range
    low, high = macro.cell.state_range
    states = low + (high - low) * np.linspace(0, 1, _SWEEP) ** 3
    found = conductances_us(macro, netlist, {"state": states})
    if not found.min() < targets_us.max() <= found.max():
        raise tools.ToolFailed(
            f"over its state_range the cell {macro.cell.name} conducts {found.min():.4g} to "
            f"{found.max():.4g} uS, so it cannot span matrix.device.g_max_us = {targets_us.max():g}"
        )
    reached = np.maximum(targets_us, found.min())

    def nearest() -> Array:
        order = np.argsort(found, kind="stable")
        return np.asarray(np.interp(reached, found[order], states[order]))

    more = nearest()
    states, found = (
        np.r_[states, more],
        np.r_[found, conductances_us(macro, netlist, {"state": more})],
    )
    return Programmed(nearest(), reached)
