"""One read of an array in ngspice, with the capacitance and resistance of its cells and wires.

An active row's gate line rises to the supply through the technology's `driver_ohms`. In an analog
array its source line rises to the read voltage, and the bit lines are held at 0. In a digital one
each cell's stretch of the read line is a node apart, as in the Verilog. It is precharged, and
falls if the bit and the input are 1.

A grid of cells may stand for a larger array, each cell for a block of k by k like itself. A wire
from block to block is then k times as long and carries k times the current, so it gets k squared
times the resistance. Every voltage, and every time, is then that of the whole array.
"""

from dataclasses import dataclass, replace

import numpy as np

from bitline._base.types import Array
from bitline.macro import ngspice
from bitline.macro.design import SETTLED, Macro
from bitline.macro.spice import Netlist

_EDGE = 0.01  # a source's rise time, as a share of a rest
_WRITE_NS = 5  # for each of a digital array's power-up and write
# The default tolerance on charge is more than a cell holds.
_OPTIONS = ".options reltol=1e-4 chgtol=1e-19 trtol=2 method=gear"


@dataclass(frozen=True)
class Read:
    """This is what one read of the whole array gave."""

    energy_pj: float
    settling_ns: float  # of its slowest output
    charging_ns: float  # until the far ends of the gate lines are up, or infinity if they never are


@dataclass(frozen=True)
class Timing:
    pulse_ns: float  # for which the inputs are on
    rest_ns: float  # in which a line has ample time to fall


def _pulses(name: str, volts: float, spans_ns: list[tuple[float, float]], edge_ns: float) -> str:
    points = ["0 0"]
    for start, end in spans_ns:
        corners = (start, 0), (start + edge_ns, volts), (end, volts), (end + edge_ns, 0)
        points += [f"{ns:.12g}n {level}" for ns, level in corners]
    return f"v{name} {name} 0 pwl({' '.join(points)})"


def _wire(macro: Macro, line: str, n: int, cells: int, end: str) -> list[str]:
    """Return the deck of a line that starts at the node `end`, and has a node at each cell."""
    block = macro.cells_on(line) / cells
    ohms = macro.line_ohms(line)
    driver_ohms = macro.technology.driver_ohms if line == macro.gate_line else 0
    first_ohms = block * (driver_ohms + ohms * (block + 1) / 2)
    nodes = [end, *(f"{line}{n}_{k}" for k in range(cells))]
    deck = []
    for k, node in enumerate(nodes[1:]):
        deck.append(f"r{node} {nodes[k]} {node} {ohms * block**2 if k else first_ohms:.9g}")
        deck.append(f"c{node} {node} 0 {macro.wire_ff(line):.9g}f")
    return deck


def _meter(source: str) -> list[str]:
    """Return a deck that gathers a source's charge on 1 pF.

    ngspice integrates it as it does the array, so no charge is lost between its time points.
    """
    node = f"q{source}"
    return [
        f"f{node} {node} 0 v{source} 1",
        f"c{node} {node} 0 1p",
        f"r{node} {node} 0 1e15",
        f".save v({node})",
    ]


def _charge_pc(saved: dict[str, Array], source: str, start_ns: float, end_ns: float) -> float:
    """Return the charge that a metered source gives in a span of time."""
    before, after = np.interp([start_ns, end_ns], saved["time"] * 1e9, saved[f"v(q{source})"])
    return float(after - before)


def _settling_ns(seconds: Array, outputs: Array, start_ns: float, end_ns: float) -> float:
    """Return the time after which all outputs [time, output] stay near their last values."""
    ns = seconds * 1e9 - start_ns
    before = outputs[np.searchsorted(ns, 0) - 1]
    during = (ns >= 0) & (ns <= end_ns - start_ns)
    ns, outputs = ns[during], outputs[during]
    allowed = SETTLED * np.abs(outputs[-1] - before).max()
    errors = np.abs(outputs - outputs[-1]).max(axis=1)
    if not len(late := np.flatnonzero(errors > allowed)):
        return 0.0
    last = late[-1]
    return float(np.interp(allowed, errors[[last + 1, last]], ns[[last + 1, last]]))


def _gate_ends(macro: Macro, on: Array, columns: int) -> list[str]:
    return [f"v({macro.gate_line}{i}_{columns - 1})" for i in np.flatnonzero(on)]


def _charging_ns(macro: Macro, saved: dict[str, Array], ends: list[str], start_ns: float) -> float:
    ns = saved["time"] * 1e9 - start_ns
    up = ns >= 0
    for end in ends:
        up &= saved[end] >= (1 - SETTLED) * macro.cell.supply_v
    return float(ns[up].min(initial=np.inf))


def _analog(macro: Macro, netlist: Netlist, states: Array, on: Array, timing: Timing) -> Read:
    cell = macro.cell
    rows, columns = states.shape
    edge_ns = _EDGE * timing.rest_ns
    span = edge_ns, edge_ns + timing.pulse_ns
    supplies = {"gate": cell.supply_v, "read": cell.read_v}
    deck = [_pulses(name, volts, [span], edge_ns) for name, volts in supplies.items()]
    for i in range(rows):
        deck += _wire(macro, "wl", i, columns, "gate" if on[i] else "0")
        deck += _wire(macro, "sl", i, columns, "read" if on[i] else "0")
    for j in range(columns):
        deck += [f"vsense{j} sense{j} 0 0", f".save i(vsense{j})"]
        deck += _wire(macro, "bl", j, rows, f"sense{j}")
    for (i, j), state in np.ndenumerate(states):
        deck.append(f"x{i}_{j} wl{i}_{j} sl{i}_{j} bl{j}_{i} 0 {cell.name} state={state:.9e}")
    ends = _gate_ends(macro, on, columns)
    deck += [
        *(f".save {end}" for end in ends),
        *_meter("gate"),
        *_meter("read"),
        _OPTIONS,
        f".tran {span[1] / 50:.9g}n {span[1]:.12g}n",
    ]
    saved = ngspice.simulate(macro, netlist, deck)
    pj = sum(volts * _charge_pc(saved, name, *span) for name, volts in supplies.items())
    currents = np.stack([saved[f"i(vsense{j})"] for j in range(columns)], axis=1)
    settling_ns = _settling_ns(saved["time"], currents, *span)
    return Read(pj, settling_ns, _charging_ns(macro, saved, ends, span[0]))


def _digital(macro: Macro, netlist: Netlist, bits: Array, on: Array, timing: Timing) -> Read:
    """The cells are written, and read twice. The first read only charges their inner nodes."""
    volts = macro.cell.supply_v
    rows, columns = bits.shape
    rest_ns, edge_ns = timing.rest_ns, _EDGE * timing.rest_ns
    # A cycle is the inputs' pulse, their fall, the precharge, and a moment with neither.
    cycle_ns = timing.pulse_ns + 2 * rest_ns + 2 * edge_ns
    starts = [3 * _WRITE_NS + rest_ns + n * cycle_ns for n in (1, 2, 3)]
    reads = [(start, start + timing.pulse_ns) for start in starts[:2]]
    precharges = [(start - rest_ns - 2 * edge_ns, start - 2 * edge_ns) for start in starts]
    deck = [
        # The supply rises from 0, where a latch has one operating point and not three.
        f"vdd vdd 0 pwl(0 0 {_WRITE_NS / 10}n {volts})",
        _pulses("write", volts, [(_WRITE_NS, 2 * _WRITE_NS)], _WRITE_NS / 10),
        _pulses("gate", volts, reads, edge_ns),
        _pulses("precharge", 1, precharges, edge_ns),
    ]
    for i in range(rows):
        deck += _wire(macro, "rwl", i, columns, "gate" if on[i] else "0")
    for (i, j), bit in np.ndenumerate(bits):
        product = f"p{i}_{j}"
        bit_lines = "vdd 0" if bit else "0 vdd"
        deck += [
            f"x{i}_{j} write rwl{i}_{j} {bit_lines} {product} vdd 0 {macro.cell.name}",
            f"c{product} {product} 0 {macro.wire_ff('rbl'):.9g}f",
            f"b{product} vdd {product} i=v(precharge)*v(vdd,{product})/1k",
            f".save v({product})",
        ]
    ends = _gate_ends(macro, on, columns)
    deck += [
        *(f".save {end}" for end in ends),
        *_meter("gate"),
        *_meter("dd"),
        _OPTIONS,
        f".tran {starts[2] / 50:.9g}n {starts[2]:.12g}n",
    ]
    saved = ngspice.simulate(macro, netlist, deck)
    pc = _charge_pc(saved, "gate", *reads[1]) + _charge_pc(saved, "dd", *starts[1:])
    products = np.stack([saved[f"v(p{i}_{j})"] for i, j in np.ndindex(rows, columns)], axis=1)
    settling_ns = _settling_ns(saved["time"], products, *reads[1])
    return Read(volts * pc, settling_ns, _charging_ns(macro, saved, ends, reads[1][0]))


def read(macro: Macro, netlist: Netlist, states: Array, on: Array, timing: Timing) -> Read:
    """Simulate a read of the rows that are `on`, in a grid of cells that stands for the array.

    `states` has each analog cell's parameter `state`, or each digital cell's bit.
    """
    simulate = _analog if macro.cell.kind == "analog" else _digital
    grid = simulate(macro, netlist, states, on, timing)
    return replace(grid, energy_pj=grid.energy_pj * macro.size[0] * macro.size[1] / states.size)
