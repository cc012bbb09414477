"""What nextpnr has packed, as arrays: the things to place, and the nets between them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bitline.rtl.synth.place.part import FLIP_FLOP, LUT, RAM_WRITER, SITES, SLOTS

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Cells = Mapping[str, Mapping[str, Any]]  # as in the JSON of Yosys and nextpnr

_MOST_PINS = 1000  # a larger net, such as the clock, goes everywhere wherever its cells are
_PART_OF_SMALL_RAM = re.compile(r"(.*)\$(DPRAM_COMB|RAMW_BLOCK)(\d)")
_WRITER_SLOT = 4  # a small RAM has its bits in a tile's first slots, and its write port next


@dataclass(frozen=True)
class Controls:
    """What a flip-flop must have in common with the others in its tile, and in its slice."""

    of_tile: Hashable
    of_slice: Hashable


@dataclass(frozen=True)
class Nets:
    pins: sparse.csr_array  # a row for each net, with a 1 in the column of each node on it
    weights: Floats

    def joined(self, other: "Nets") -> "Nets":
        pins = sparse.vstack([self.pins, other.pins], format="csr")
        return Nets(pins, np.concatenate([self.weights, other.weights]))

    def boxes(self, places: Floats) -> tuple[Floats, Floats]:
        points, starts = places[self.pins.indices], self.pins.indptr[:-1]
        return np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)


def _controls(cell: Mapping[str, Any]) -> Controls:
    def signals(*ports: str) -> Hashable:
        return tuple(tuple(cell["connections"].get(port, ())) for port in ports)

    option = cell["parameters"].get
    of_tile = signals("CLK", "LSR"), option("CLKMUX"), option("LSRMUX"), option("SRMODE") == "ASYNC"
    return Controls(of_tile, (signals("CE"), option("CEMUX"), option("GSR")))


class Netlist:
    """A node is a block, or what one slot holds: a LUT, a flip-flop, or a pair of them.

    A body is the nodes that move as one. Those of a carry chain or a small RAM fill adjacent slots
    from the start of a tile, and any other body is one node.
    """

    def __init__(self, cells: Cells) -> None:
        kinds = LUT, FLIP_FLOP, RAM_WRITER, *SITES  # nextpnr places the pins and clock buffers
        self.cells = {name: cell for name, cell in cells.items() if cell["type"] in kinds}
        self.drivers = {bit: (name, port) for name, port, bit in self.pins("output")}
        bodies = self._bodies()
        leaders = [name for body in bodies for name in body]
        self.node_of = {name: node for node, name in enumerate(leaders)}
        self.controls: list[Controls | None] = [None] * len(leaders)
        for name, cell in self.cells.items():
            if cell["type"] == RAM_WRITER:
                self.node_of[name] = self.node_of[name.removesuffix("SLICE") + "BLOCK0"]
            elif cell["type"] == FLIP_FLOP:
                self.node_of[name] = self.node_of[self._driver(name, "DI") or name]
                self.controls[self.node_of[name]] = _controls(cell)
        self.kinds = np.array([self.cells[name]["type"] for name in leaders])
        self.sizes = np.array([len(body) for body in bodies])
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.body_of = np.repeat(np.arange(len(bodies)), self.sizes)
        self.ranks = np.arange(len(leaders)) - self.firsts[self.body_of]
        self.offsets = np.outer(self.ranks // SLOTS, [1.0, 0.0])
        self.nets = self._nets()

    def pins(self, direction: str) -> Iterator[tuple[str, str, int]]:
        for name, cell in self.cells.items():
            for port, bits in cell["connections"].items():
                if bits and cell["port_directions"][port] == direction:
                    yield name, port, bits[0]

    def _driver(self, name: str, port: str) -> str | None:
        bits = self.cells[name]["connections"].get(port)
        return self.drivers[bits[0]][0] if bits and bits[0] in self.drivers else None

    def _bodies(self) -> list[list[str]]:
        following = {self._driver(name, "FCI"): name for name in self.cells}
        small_rams: dict[str, dict[int, str]] = defaultdict(dict)
        bodies = []
        for name, cell in self.cells.items():
            if part := _PART_OF_SMALL_RAM.fullmatch(name):
                small_rams[part[1]][int(part[3]) + _WRITER_SLOT * (part[2] == "RAMW_BLOCK")] = name
            elif cell["type"] != RAM_WRITER and not any(
                self._driver(name, x) for x in ("FCI", "DI")
            ):
                bodies.append(chain := [name])
                while chain[-1] in following:
                    chain.append(following[chain[-1]])
        return bodies + [[ram[slot] for slot in sorted(ram)] for ram in small_rams.values()]

    def _nets(self) -> Nets:
        nodes = defaultdict(set)
        for name, _, bit in (*self.pins("input"), *self.pins("output")):
            nodes[bit].add(self.node_of[name])
        body_of = self.body_of.tolist()
        nets = [
            sorted(net)
            for bit, net in nodes.items()
            if bit in self.drivers and len(net) <= _MOST_PINS and len({body_of[x] for x in net}) > 1
        ]
        sizes = np.array([len(net) for net in nets])
        rows = np.ones(sizes.sum()), np.concatenate(nets), np.cumsum([0, *sizes])
        # A tree through many pins is longer than half the way around their box.
        lengths = np.maximum(1, 0.25 + 0.38 * np.sqrt(sizes))
        return Nets(sparse.csr_array(rows, (len(nets), len(body_of))), lengths)
