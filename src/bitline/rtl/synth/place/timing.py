"""An estimate of a placement's longest paths, and the pull that shortens them."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from bitline.rtl.synth.place.netlist import Floats, Integers, Netlist, Nets
from bitline.rtl.synth.place.part import FLIP_FLOP, LUT, MULTIPLIER, RAM

# Nanoseconds in the slowest grade, near to those of nextpnr.
_FROM_CLOCK = {FLIP_FLOP: 0.52, RAM: 5.8}
_LUT, _INTO_CARRY, _ALONG_CARRY, _OUT_OF_CARRY, _MULTIPLIER, _SETUP = (
    0.24,
    0.43,
    0.035,
    0.45,
    3.9,
    0.2,
)
_WIRE, _EACH_TILE, _SHORT_TILES = 0.48, 0.083, 5  # the first few tiles on an axis count twice
_INSIDE_A_TILE = "FCI", "DI", "WD", "WAD0", "WAD1", "WAD2", "WAD3"
_CLOCKS = "CLK", "CLKA", "CLKB", "WCK"
# Connections on paths within this share of the longest gain weight, which then fades.
_NEAR, _GAIN, _FADING, _LEAST_WEIGHT = 0.12, 0.25, 0.97, 0.05


def _ways(kind: str, mode: str, port: str) -> Iterator[tuple[bool, float]]:
    """Yield the delay from an input to a cell's output, or else to its carry or what it stores."""
    if kind == MULTIPLIER:
        yield True, _MULTIPLIER
    elif kind != LUT or port.startswith("W"):
        yield False, _SETUP
    else:
        yield True, _OUT_OF_CARRY if port == "FCI" else _LUT
        if mode == "CCU2":
            yield False, _ALONG_CARRY if port == "FCI" else _INTO_CARRY


def _levels(sources: Integers, targets: Integers, count: int) -> list[Integers]:
    """Group the edges of a graph, so that each comes after all that lead to it."""
    waiting, left, levels = np.bincount(targets, minlength=count), np.arange(len(sources)), []
    while (is_ready := waiting[sources[left]] == 0).any():
        levels.append(left[is_ready])
        left = left[~is_ready]
        np.subtract.at(waiting, targets[levels[-1]], 1)
    return levels


class Timing:
    """Each cell has two points in a graph: its output, and its carry or what it stores."""

    def __init__(self, netlist: Netlist) -> None:
        cells, node_of = netlist.cells, netlist.node_of
        point = {name: 2 * number for number, name in enumerate(cells)}
        edges, delays = [], []
        for name, port, bit in netlist.pins("input"):
            if bit in netlist.drivers and port not in _CLOCKS:
                (driver, output), cell = netlist.drivers[bit], cells[name]
                source = point[driver] + (output == "FCO")
                is_wire = port not in _INSIDE_A_TILE
                for is_output, ns in _ways(cell["type"], cell["parameters"].get("MODE"), port):
                    ends = node_of[driver], node_of[name] if is_wire else node_of[driver]
                    edges.append((source, point[name] + (not is_output), *ends))
                    delays.append(ns + _WIRE * is_wire)
        table = np.array(edges)
        self._sources, self._targets, self._nodes = table[:, 0], table[:, 1], table[:, 2:]
        self._delays = np.array(delays)
        self._starts = np.zeros(2 * len(cells))
        self._starts[::2] = [_FROM_CLOCK.get(cell["type"], 0) for cell in cells.values()]
        self._levels = _levels(self._sources, self._targets, len(self._starts))
        self._can_shrink = np.not_equal(*netlist.body_of[self._nodes].T)
        self._weights = np.zeros(len(edges))

    def paths_ns(self, places: Floats) -> Floats:
        """Return the longest path through each edge."""
        tiles = abs(places[self._nodes[:, 0]] - places[self._nodes[:, 1]])
        delays = self._delays + _EACH_TILE * (tiles + np.minimum(tiles, _SHORT_TILES)).sum(axis=1)
        sources, targets = self._sources, self._targets
        before, after = self._starts.copy(), np.zeros_like(self._starts)
        for edges in self._levels:
            np.maximum.at(before, targets[edges], before[sources[edges]] + delays[edges])
        for edges in reversed(self._levels):
            np.maximum.at(after, sources[edges], after[targets[edges]] + delays[edges])
        return np.asarray(before[sources] + delays + after[targets])

    def urgent_nets(self, places: Floats) -> Nets:
        """Return a net of two pins for each connection that has lately been on a long path."""
        paths = self.paths_ns(places)
        urgency = np.maximum(1 - (1 - paths / paths.max()) / _NEAR, 0)
        self._weights = _FADING * self._weights + _GAIN * urgency**3 * self._can_shrink
        urgent = self._weights > _LEAST_WEIGHT
        nodes = self._nodes[urgent].ravel()
        rows = np.ones(len(nodes)), nodes, np.arange(0, len(nodes) + 1, 2)
        return Nets(sparse.csr_array(rows, (urgent.sum(), len(places))), self._weights[urgent])
