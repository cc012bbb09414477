"""What is added to a shard's scores: a mask for the keys that a query must not see, or a bias.

Each is a view [t, l] along the distance from a query back to a key, so it needs little memory.
"""

from dataclasses import replace

import numpy as np

from bitline.compiler.codegen.builder import Tile, most
from bitline.compiler.llm.block import MASKED
from bitline.compiler.llm.numbers import Constants
from bitline.hardware.isa.operands import Affine, Dim


def _by_distance(table: Tile, scores: Tile, distance: Affine) -> Tile:
    """Return a table's last axis as [t, l]. `distance` is its place for the first of both."""
    axis, view, sizes = len(table.view.shape) - 1, table.view, scores.sizes
    dims = Dim(sizes["t"], axis, 1), Dim(sizes["l"], axis, -1)
    start = *view.start[:-1], distance
    return replace(table, names="tl").changed(dims=dims, start=start, fill=MASKED)


def causal(constants: Constants, scores: Tile, distance: Affine, window: int) -> Tile:
    """Return the mask of the future, and of what lies before the window.

    Every distance within the window reads one stored 0. The others lie outside that axis, and so
    read the view's fill.
    """
    zero = constants.fixed(scores.core, "l", [0]).changed(shape=(window,), strides=(0,))
    return _by_distance(zero, scores, distance)


def of_ring(constants: Constants, scores: Tile, distance: Affine, window: int, ring: int) -> Tile:
    """Return the same mask for keys that lie in a ring, where distances count round it.

    `distance` is from a key's slot to the query's, and one ring more, so that it is never negative.
    """
    table = constants.fixed(scores.core, "l", np.where(np.arange(ring) < window, 0, MASKED))
    laps = 2 + -(-most(scores.sizes["t"]) // ring)
    return _by_distance(table.changed(shape=(laps * ring,), ring=ring), scores, distance)


def beyond_source(constants: Constants, scores: Tile, last: Affine, length: int) -> Tile:
    """Return [l], which masks the keys after the `last` of a source."""
    zero = constants.fixed(scores.core, "l", [0])
    dims = (Dim(scores.sizes["l"], 0, -1),)
    return zero.changed(shape=(length,), strides=(0,), start=(last,), dims=dims, fill=MASKED)


def biases(constants: Constants, table: Tile, scores: Tile, distance: Affine) -> Tile:
    """Fetch one head's bias for each distance. Those that the table lacks are masked."""
    return constants.b.fetch(_by_distance(table, scores, distance), scores.core)
