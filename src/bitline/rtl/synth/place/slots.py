"""A slot for each LUT and flip-flop, near its rough place."""

from collections.abc import Hashable

import numpy as np
from scipy import ndimage

from bitline.errors import BitlineError
from bitline.rtl.synth.place.netlist import Cells, Floats, Netlist, Nets
from bitline.rtl.synth.place.part import FLIP_FLOP, LUT, SITES, SLOTS, TILES, WIRE_COSTS, slot_name
from bitline.rtl.synth.place.spread import spread
from bitline.rtl.synth.place.timing import Timing

Tile = tuple[int, int]

_ROUNDS, _REACH = 240, 2  # of moves, and the tiles that one may go along an axis
_MOVING = 0.25  # the share of nodes that move in a round. Each assumes that the others stay
_CROWDING = 0.35  # the cost of a LUT, in tiles of wire, for each that its tile has above the plan
_NOISE = 0.6, 0.05  # in the same unit, in the first round and in the last


def _around(reach: int) -> list[Tile]:
    steps = range(-reach, reach + 1)
    return [(x, y) for x in steps for y in steps]


class _Tiles:
    """The slots that are taken, and the rules by which flip-flops may share a tile."""

    def __init__(self, netlist: Netlist) -> None:
        self._controls, self._is_lut = netlist.controls, (netlist.kinds == LUT).tolist()
        tiles = list(np.ndindex(*TILES))
        self._luts = {tile: [False] * SLOTS for tile in tiles}
        self._enables: dict[tuple[int, ...], list[Hashable]] = {x: [None] * SLOTS for x in tiles}
        self._resets: dict[Tile, Hashable] = {}
        self.slots: dict[int, tuple[Tile, int]] = {}
        self.lut_counts = np.zeros(TILES)

    def free_slot(self, node: int, tile: Tile) -> int | None:
        if tile not in self._luts:
            return None
        luts, enables, controls = self._luts[tile], self._enables[tile], self._controls[node]
        free = [n for n in range(SLOTS) if not (self._is_lut[node] and luts[n])]
        if controls is None:  # so leave the slots that could take a flip-flop too
            return min(free, key=lambda n: enables[n] is None, default=None)
        if any(enables) and self._resets[tile] != controls.of_tile:
            return None
        free = [n for n in free if not enables[n] and enables[n ^ 1] in (None, controls.of_slice)]
        return min(free, key=lambda n: (enables[n ^ 1] is None, not luts[n]), default=None)

    def _mark(self, node: int, is_taken: bool) -> None:
        tile, slot = self.slots[node]
        if self._is_lut[node]:
            self._luts[tile][slot] = is_taken
            self.lut_counts[tile] += 1 if is_taken else -1
        if controls := self._controls[node]:
            self._enables[tile][slot] = controls.of_slice if is_taken else None
            self._resets[tile] = controls.of_tile

    def put(self, node: int, tile: Tile, slot: int) -> None:
        if node in self.slots:
            self._mark(node, False)
        self.slots[node] = tile, slot
        self._mark(node, True)


def _fill(netlist: Netlist, places: Floats) -> _Tiles:
    """Put each node in the nearest tile that can take it. Those with most rules go first."""
    tiles, is_alone = _Tiles(netlist), netlist.sizes[netlist.body_of] == 1
    nearest = np.rint(places).astype(int).tolist()
    for node in np.flatnonzero(~is_alone).tolist():
        tiles.put(node, tuple(nearest[node]), int(netlist.ranks[node]) % SLOTS)
    steps = sorted(_around(TILES.max()), key=lambda step: step[0] ** 2 + step[1] ** 2)
    nodes = np.flatnonzero(is_alone & np.isin(netlist.kinds, [LUT, FLIP_FLOP])).tolist()
    for node in sorted(nodes, key=lambda x: (not netlist.controls[x], netlist.kinds[x] != LUT)):
        x, y = nearest[node]
        for across, down in steps:
            if (slot := tiles.free_slot(node, (x + across, y + down))) is not None:
                tiles.put(node, (x + across, y + down), slot)
                break
        else:
            raise BitlineError("the board does not fit: no tile has room for one of its cells")
    return tiles


def _step_costs(nets: Nets, along: Floats) -> Floats:
    """Return the wire that each node needs on one axis, after each step within reach."""
    nodes, starts, sizes = nets.pins.indices, nets.pins.indptr[:-1], np.diff(nets.pins.indptr)
    weights, steps = np.repeat(nets.weights, sizes), range(-_REACH, _REACH + 1)
    costs = np.zeros((len(along), len(steps)))
    for sign in 1, -1:
        points = sign * along[nodes]
        edge = np.repeat(np.maximum.reduceat(points, starts), sizes)
        is_only = (points == edge) & np.repeat(np.add.reduceat(points == edge, starts) == 1, sizes)
        others = np.repeat(np.maximum.reduceat(np.where(is_only, -np.inf, points), starts), sizes)
        beyond = points - np.where(is_only, others, edge)
        for n, step in enumerate(steps):
            costs[:, n] += np.bincount(
                nodes, weights * np.maximum(beyond + sign * step, 0), len(along)
            )
    return costs


def _improve(netlist: Netlist, timing: Timing, tiles: _Tiles, places: Floats) -> None:
    """Move single nodes to shorten their wires, but keep the room that was planned for those."""
    is_lut, random = netlist.kinds == LUT, np.random.default_rng(0)
    plan = ndimage.gaussian_filter(tiles.lut_counts, 1.5)
    for node, (tile, _) in tiles.slots.items():
        places[node] = tile
    movable = np.array([x for x in tiles.slots if netlist.sizes[netlist.body_of[x]] == 1])
    steps = np.array(_around(_REACH))
    stay = len(steps) // 2
    for noise in np.geomspace(*_NOISE, _ROUNDS):
        nets = netlist.nets.joined(timing.urgent_nets(places))
        nodes = movable[random.random(len(movable)) < _MOVING]
        across, down = (
            x * _step_costs(nets, along)[nodes] for x, along in zip(WIRE_COSTS, places.T)
        )
        costs = (across[:, :, None] + down[:, None, :]).reshape(len(nodes), len(steps))
        targets = np.clip(places[nodes, None].astype(int) + steps, 0, TILES - 1)
        others = tiles.lut_counts[targets[..., 0], targets[..., 1]]
        others[:, stay] -= 1
        crowding = _CROWDING * (others - plan[targets[..., 0], targets[..., 1]])
        costs += np.where(is_lut[nodes, None], np.where(others < SLOTS, crowding, np.inf), 0)
        costs -= noise * random.gumbel(size=costs.shape)
        for n in random.permutation(np.flatnonzero(costs.argmin(axis=1) != stay)):
            node = int(nodes[n])
            for choice in costs[n].argsort():
                if choice == stay:
                    break
                tile = tuple(targets[n, choice].tolist())
                if (slot := tiles.free_slot(node, tile)) is not None:
                    tiles.put(node, tile, slot)
                    places[node] = tile
                    break


def cell_sites(cells: Cells) -> dict[str, str]:
    """Return nextpnr's name of a site for each cell that it has packed, but for pins and clocks."""
    netlist = Netlist(cells)
    timing = Timing(netlist)
    places = spread(netlist, timing)
    tiles = _fill(netlist, places)
    _improve(netlist, timing, tiles, places)
    names = {kind: {place: name for name, place in sites.items()} for kind, sites in SITES.items()}

    def site(kind: str, node: int) -> str:
        if kind in names:
            return names[kind][tuple(places[node])]
        tile, slot = tiles.slots[node]
        return slot_name(kind, *tile, slot)

    return {name: site(cells[name]["type"], node) for name, node in netlist.node_of.items()}
