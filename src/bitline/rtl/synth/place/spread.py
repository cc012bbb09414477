"""Rough places for all logic, and final ones for blocks, carry chains and small RAMs.

Bodies move by gradient descent. Nets pull them together, and two forces grow against that: logic
repels logic as electric charges do (Lu and others, "ePlace", 2015), and each block is drawn to the
site that the cheapest assignment gives it. Logic swells where wires are dense, so the part's spare
slots go where the router needs them.
"""

import numpy as np
from scipy import fft, ndimage, sparse
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bitline.errors import BitlineError
from bitline.rtl.synth.place.netlist import Floats, Integers, Netlist, Nets
from bitline.rtl.synth.place.part import LUT, SITES, SLOTS, TILES, WIRE_COSTS
from bitline.rtl.synth.place.timing import Timing

# These were tuned on the board of npu-micro.
_STEPS, _STEP_SIZE, _SITE_PULL = 4000, 0.4, 5
_FRICTION = 0.003, 0.015  # at the first step and at the last
_SPREADING = 5e-5, 1.0  # likewise, the strength of the two forces
_SMOOTHING_TILES = 6, 0.5  # and the distance within which a net's pull fades
_REVIEW_STEPS = 20  # between two looks at the wires and the paths
_FIRST_REVIEW, _BLOCKS_SETTLE, _CHAINS_SETTLE = 0.35, 0.8, 0.92  # as shares of the steps
_LEAST_ROOM, _MOST_ROOM, _FLIP_FLOP_ROOM = 1.1, 2.2, 1.4  # that a LUT takes, in slots
_PIN_TILES = 0.7  # of wire on each axis, by which a net reaches a pin
_EASY_WIRES = 40  # in a tile, along one axis. Where there are more, logic swells
_SWELLING = 0.15

_BINS = np.array([192, 128])  # finer than the tiles, and quick to transform
_BINS_IN_A_TILE = _BINS / TILES
_WAVES = np.add.outer(*((np.pi * np.arange(n) / tiles) ** 2 for n, tiles in zip(_BINS, TILES)))
# An even density has no field. The blur gives each charge about the size of a tile.
_RESPONSE = np.exp(-0.2 * _WAVES) / np.where(_WAVES > 0, _WAVES, np.inf)


def _pull(nets: Nets, places: Floats, smoothing_tiles: float) -> Floats:
    """Each net pulls its outermost nodes inwards, which shortens the box around it."""
    outwards = np.exp(places / smoothing_tiles)
    outwards = np.hstack([outwards, 1 / outwards])
    shares = outwards * (nets.pins.T @ (nets.weights[:, None] / (nets.pins @ outwards)))
    return np.asarray(WIRE_COSTS * (shares[:, 2:] - shares[:, :2]))


def _repulsion(bins: Integers, room: Floats) -> Floats:
    """Solve Poisson's equation for the density of logic, and return the force on each node."""
    density = np.bincount(bins, room, _BINS.prod()).reshape(_BINS) * _BINS_IN_A_TILE.prod()
    # The spare slots fill the gaps, so that logic spreads no further than it must.
    gaps = np.maximum(SLOTS - ndimage.uniform_filter(density, 3), 0)
    density += gaps * max(SLOTS * density.size - density.sum(), 0) / max(gaps.sum(), 1)
    potential = fft.idctn(fft.dctn(density) * _RESPONSE)
    slopes = np.gradient(potential, *1 / _BINS_IN_A_TILE)
    return np.stack([-room * slope.ravel()[bins] for slope in slopes], axis=1)


def wires(nets: Nets, places: Floats) -> Floats:
    """Estimate the wires that cross each tile on its busier axis. A net spreads over its box."""
    low, high = nets.boxes(places)
    (left, top), (right, bottom) = np.rint(low).astype(int).T, np.rint(high).astype(int).T + 1
    lengths = nets.weights[:, None] * (high - low) + _PIN_TILES * np.diff(nets.pins.indptr)[:, None]
    lengths *= np.sqrt(WIRE_COSTS)
    shares = lengths / ((right - left) * (bottom - top))[:, None]
    corners = np.zeros((*TILES + 2, 2))
    for x, y, sign in (left, top, 1), (right, top, -1), (left, bottom, -1), (right, bottom, 1):
        np.add.at(corners, (x, y), sign * shares)
    busier = corners.cumsum(axis=0).cumsum(axis=1)[: TILES[0], : TILES[1]].max(axis=2)
    return np.asarray(ndimage.gaussian_filter(busier, 2))  # a wire can go a little out of its way


def _swollen(swelling: Floats, crowding: Floats, is_lut: Floats) -> Floats:
    """Give more room where wires are dense, as far as the part has any."""
    swelling = swelling * (np.maximum(crowding, 1) / _EASY_WIRES) ** _SWELLING
    for _ in range(10):
        swelling = np.clip(swelling, _LEAST_ROOM, _MOST_ROOM)
        swelling *= min(SLOTS * TILES.prod() / max(swelling @ is_lut, 1), 1)
    return swelling


def _nearest(places: Floats, points: Floats | Integers) -> Integers:
    """Return a different point for each place."""
    return np.asarray(linear_sum_assignment(cdist(places, points, "sqeuclidean"))[1])


def _whole_tiles(places: Floats, sizes: Integers) -> Floats:
    """Give each carry chain and small RAM a run of tiles. The longest choose first."""
    widths, is_free = -(-sizes // SLOTS), np.ones(TILES, bool)
    places = places.copy()
    for body in np.argsort(-widths, kind="stable"):
        runs = np.lib.stride_tricks.sliding_window_view(is_free, widths[body], axis=0)
        points = np.argwhere(runs.all(axis=2))
        if len(points) < (1 if widths[body] > 1 else (widths == 1).sum()):
            raise BitlineError("the board does not fit: its carry chains need too many tiles")
        if widths[body] == 1:
            places[widths == 1] = points[_nearest(places[widths == 1], points)]
            break
        x, y = places[body] = points[((points - places[body]) ** 2).sum(axis=1).argmin()]
        is_free[x : x + widths[body], y] = False
    return places


def spread(netlist: Netlist, timing: Timing) -> Floats:
    """Return the place of each node. There must be enough sites for all blocks."""
    body_of, sizes, nets = netlist.body_of, netlist.sizes, netlist.nets
    members = sparse.csr_array((np.ones(len(body_of)), (body_of, np.arange(len(body_of)))))
    is_lut = (netlist.kinds == LUT).astype(float)
    flip_flops = np.flatnonzero([controls is not None for controls in netlist.controls])
    blocks = {kind: body_of[netlist.kinds == kind] for kind in SITES}
    points = {kind: np.array(list(sites.values())) for kind, sites in SITES.items()}
    limits = TILES - 0.51 - np.outer((sizes - 1) // SLOTS, [1, 0])
    bodies = np.minimum(TILES / 2 + np.random.default_rng(0).normal(size=limits.shape), limits)
    velocity, is_free = np.zeros_like(bodies), np.ones((len(bodies), 1))
    swelling = np.full(len(body_of), _LEAST_ROOM)
    ranges = _SPREADING, _SMOOTHING_TILES, _FRICTION
    schedule = (np.geomspace(first, last, _STEPS) for first, last in ranges)
    for step, (spreading, smoothing_tiles, friction) in enumerate(zip(*schedule)):
        places = bodies.take(body_of, axis=0) + netlist.offsets
        if step % _REVIEW_STEPS == 0:
            if step >= _FIRST_REVIEW * _STEPS:
                nets = netlist.nets.joined(timing.urgent_nets(places))
                crowding = wires(netlist.nets, places)[tuple(np.rint(places).astype(int).T)]
                swelling = _swollen(swelling, crowding, is_lut)
            pins = (members @ np.maximum(nets.weights @ nets.pins, 2))[:, None]
        across, down = ((places + 0.5) * _BINS_IN_A_TILE).astype(int).T
        bins = across * _BINS[1] + down
        push = _repulsion(bins, swelling * is_lut)
        push[flip_flops] += _repulsion(bins[flip_flops], _FLIP_FLOP_ROOM * swelling[flip_flops])
        force = members @ (_pull(nets, places, smoothing_tiles) + spreading * push)
        for kind, numbers in blocks.items():
            if step <= _BLOCKS_SETTLE * _STEPS:
                sites = points[kind][_nearest(bodies[numbers], points[kind])]
                force[numbers] += spreading * _SITE_PULL * pins[numbers] * (sites - bodies[numbers])
            if step == int(_BLOCKS_SETTLE * _STEPS):
                bodies[numbers], is_free[numbers] = sites, 0
        if step == int(_CHAINS_SETTLE * _STEPS):
            bodies[sizes > 1] = _whole_tiles(bodies[sizes > 1], sizes[sizes > 1])
            is_free[sizes > 1] = 0
        mass = pins / smoothing_tiles + SLOTS * spreading * sizes[:, None]
        velocity = is_free * ((1 - friction) * velocity + _STEP_SIZE * force / mass)
        bodies = np.clip(bodies + velocity, -0.49, limits)
    return np.asarray(bodies[body_of] + netlist.offsets)
