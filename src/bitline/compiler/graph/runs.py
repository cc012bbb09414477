"""Which elements of a product's tile are adjacent in memory, so that one access brings them."""

from collections.abc import Sequence
from math import prod

import numpy as np

from bitline.compiler.graph.nest import Index, Nest, Role
from bitline.hardware.cost.core import ProductTile
from bitline.hardware.cost.sizes import Sizes


def _steps_by_one(nest: Nest, indices: Sequence[Index], role: Role) -> int | None:
    """Return an axis with this role that moves the last of these indices an element at a time."""
    terms = indices[-1].terms if indices else ()
    return next((axis for axis, step in terms if step == 1 and nest.roles[axis] == role), None)


def product_tile(nest: Nest, sizes: Sequence[Sizes]) -> ProductTile:
    """Describe a tile of a product. Its sizes may be arrays, for many tiles at once."""
    roles: tuple[Role, ...] = "group", "row", "depth", "column"
    groups, vectors, depth, columns = (prod(sizes[a] for a in nest.axes(x)) for x in roles)
    x, weights = (operand.indices for operand in nest.operands[:2])
    channel, tap = _steps_by_one(nest, x, "depth"), _steps_by_one(nest, x[:-1], "depth")
    run: Sizes = 1 if channel is None else sizes[channel]
    if tap is not None:  # a run of all channels goes on into the next pixel
        run = np.where(np.equal(run, x[-1].extent(nest.shape)), run * sizes[tap], run)
    return ProductTile(
        groups,
        vectors,
        depth,
        columns,
        run,
        has_weight_runs=_steps_by_one(nest, weights, "depth") is not None,
        has_adjacent_groups=_steps_by_one(nest, x, "group") is not None,
        has_adjacent_diagonals=_steps_by_one(nest, weights, "group") is not None,
    )
