"""Sites for a netlist's block RAMs and multipliers on an ECP5-85F.

nextpnr scatters these blocks when nearly all of their sites are taken, which doubles the length of
the wires. So this makes a rough placement of the whole design, and keeps only the blocks' sites.

Cells move by gradient descent. Nets pull them together, and two forces grow against that: logic
repels logic as electric charges do (Lu and others, "ePlace", 2015), and each block is drawn to the
site that the cheapest assignment gives it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, sparse
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

Floats = NDArray[np.float64]
Cells = Mapping[str, Mapping[str, Any]]  # as in Yosys's JSON

_TILES = np.array([126, 96])  # across and down
# Sites come in groups of four, which start at these columns. The clocks take the middle.
_GROUPS = *range(4, 59, 9), *range(69, 115, 9)
SITES = {
    "DP16KD": {
        f"X{x + 2 * n}/Y{y}/EBR{n}": (x + 2 * n, y)
        for y in (22, 46, 70, 82)
        for x in _GROUPS
        for n in range(4)
    },
    "MULT18X18D": {
        f"X{x + n}/Y{y}/MULT18_{n}": (x + n, y)
        for y in (10, 34, 58)
        for x in _GROUPS
        for n in (0, 1, 4, 5)
    },
}
# The room that a cell takes, in LUTs. A flip-flop has a place beside a LUT, but needs wires too.
_LUTS = {"LUT4": 1, "CCU2C": 2, "TRELLIS_DPR16X4": 6, "TRELLIS_FF": 0.3}
_MOST_PINS = 1000  # a larger net, such as the clock, goes everywhere wherever its cells are
# These gave the shortest wires on the board of npu-micro.
_STEPS, _MOMENTUM, _STEP_SIZE, _SITE_PULL = 2500, 0.99, 0.4, 5
_SPREADING = 3e-5, 0.2  # the strength of the two forces, at the first step and at the last
_SMOOTHING_TILES = 6, 1.5  # likewise, the distance within which a net's pull fades


def _nets(cells: Cells) -> sparse.csr_array:
    """Return a row for each net, with a 1 in the column of each cell on it."""
    pins = {
        (bit, number)
        for number, cell in enumerate(cells.values())
        for bits in cell["connections"].values()
        for bit in bits
        if isinstance(bit, int)  # and not a constant
    }
    nets, members = np.array(sorted(pins)).T
    matrix = sparse.csr_array((np.ones(len(pins)), (nets, members)), (nets[-1] + 1, len(cells)))
    sizes = matrix.sum(axis=1)
    return matrix[(sizes > 1) & (sizes <= _MOST_PINS)]


def _pull(nets: sparse.csr_array, places: Floats, smoothing_tiles: float) -> Floats:
    """Each net pulls its outermost cells inwards, which shortens the box around it."""
    outwards = np.exp(np.hstack([places, -places]) / smoothing_tiles)
    shares = outwards * (nets.T @ (1 / (nets @ outwards)))
    return np.asarray(shares[:, 2:] - shares[:, :2])


def _repulsion(places: Floats, luts: Floats) -> Floats:
    """Solve Poisson's equation for the density of logic, and return the field at each cell."""
    tiles = np.ravel_multi_index(places.astype(int).T, _TILES)
    density = np.bincount(tiles, luts, _TILES.prod()).reshape(_TILES)
    across, down = (np.pi * np.arange(count) / count for count in _TILES)
    squares = np.add.outer(across**2, down**2)
    squares[0, 0] = np.inf  # an even density has no field
    potential = fft.idctn(fft.dctn(density) / squares)
    return -np.stack([slope.ravel()[tiles] for slope in np.gradient(potential)], axis=1)


def block_sites(cells: Cells) -> dict[str, str]:
    """Return a site for each block, by its name. There must be enough sites for all."""
    names, kinds = np.array(list(cells)), np.array([cell["type"] for cell in cells.values()])
    blocks = {kind: np.flatnonzero(kinds == kind) for kind in SITES}
    points = {kind: np.array(list(sites.values())) for kind, sites in SITES.items()}
    nets, luts = _nets(cells), np.array([_LUTS.get(kind, 0) for kind in kinds], float)
    pins = np.maximum(nets.sum(axis=0), 1)[:, None]
    places = _TILES / 2 + np.random.default_rng(0).normal(size=(len(cells), 2))
    velocity = np.zeros_like(places)
    chosen = {}
    schedule = np.geomspace(*_SPREADING, _STEPS), np.geomspace(*_SMOOTHING_TILES, _STEPS)
    for spreading, smoothing_tiles in zip(*schedule):
        force = _pull(nets, places, smoothing_tiles)
        force += spreading * luts[:, None] * _repulsion(places, luts)
        for kind, numbers in blocks.items():
            costs = cdist(places[numbers], points[kind], "sqeuclidean")
            _, chosen[kind] = linear_sum_assignment(costs)
            way = points[kind][chosen[kind]] - places[numbers]
            force[numbers] += spreading * _SITE_PULL * pins[numbers] * way
        velocity = _MOMENTUM * velocity + _STEP_SIZE * smoothing_tiles * force / pins
        places = np.clip(places + velocity, 0, _TILES - 0.01)
    return {
        str(name): list(SITES[kind])[site]
        for kind, numbers in blocks.items()
        for name, site in zip(names[numbers], chosen[kind])
    }
