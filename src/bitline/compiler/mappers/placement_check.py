"""Checking the form of a placement, so that a mapper's mistake gets a message in its own terms.

The Plan checker judges the rest, such as two layers that take the same cells.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from bitline.compiler.mappers.interface import Cut, Layer, LayerPlacement, MappingProblem, Placement
from bitline.errors import BitlineError, nearest


class WrongPlacement(BitlineError):
    """A mapper has made a placement that no chip could follow."""


def _is_whole(value: Any, depth: int = 0) -> bool:
    """Tell whether this is a whole number, or whole numbers in lists that are nested so deep."""
    if not depth:
        return isinstance(value, Integral)
    is_list = isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return is_list and all(_is_whole(item, depth - 1) for item in value)


def check_cut(problem: MappingProblem, cut: Cut) -> None:
    if not isinstance(cut, Cut):
        raise WrongPlacement(f"`cut` must be a Cut, and not {cut!r:.60}")
    most, arrays = cut.most_arrays, problem.arrays_per_core
    if most is not None and arrays and not (_is_whole(most) and 1 <= most <= arrays):
        raise WrongPlacement(f"the cut has most_arrays = {most!r}, and can have from 1 to {arrays}")


def _check_types(name: str, placed: LayerPlacement) -> None:
    if not isinstance(placed, LayerPlacement):
        raise WrongPlacement(f"layer '{name}' needs a LayerPlacement, and not {placed!r:.60}")
    for field, depth, is_optional, wanted in (
        ("cores", 1, False, "a list of whole numbers"),
        ("copies", 0, False, "a whole number"),
        ("group", 0, True, "a whole number"),
        ("arrays", 2, True, "a list of whole numbers for each block"),
        ("corners", 3, True, "a list of (row, column) for each block"),
    ):
        value = getattr(placed, field)
        if not (_is_whole(value, depth) or (is_optional and value is None)):
            raise WrongPlacement(
                f"`{field}` of layer '{name}' must be {wanted}, and not {value!r:.60}"
            )


def _check_layer(problem: MappingProblem, layer: Layer, placed: LayerPlacement) -> None:
    """Refuse a layer's cores, copies, arrays or corners if they are of the wrong form."""
    name, last_core = layer.name, problem.chip.cores - 1
    if not len(placed.cores) or not all(0 <= core <= last_core for core in placed.cores):
        raise WrongPlacement(
            f"layer '{name}' is placed on the cores {[int(core) for core in placed.cores]}, and "
            f"the chip has the cores 0 to {last_core}"
        )
    if not 1 <= placed.copies <= layer.most_copies:
        raise WrongPlacement(
            f"layer '{name}' has {placed.copies} copies, and can have from 1 to {layer.most_copies}"
        )
    # The blocks of a layer pass sums to each other, so they cannot take turns in one context.
    ((busiest, count),) = Counter(placed.cores).most_common(1)
    if layer.blocks and count > problem.chip.contexts:
        raise WrongPlacement(
            f"layer '{name}' has {count} blocks in core {busiest}, and can have one for each of "
            f"its {problem.chip.contexts} contexts"
        )
    if not layer.blocks and (placed.arrays is not None or placed.corners is not None):
        raise WrongPlacement(f"layer '{name}' uses no arrays, so it takes no `arrays` or `corners`")
    for arrays in () if placed.arrays is None else placed.arrays:
        for array in arrays:
            if not 0 <= array < problem.arrays_per_core:
                raise WrongPlacement(
                    f"layer '{name}' is placed on array {array}, and a core has the arrays 0 to "
                    f"{problem.arrays_per_core - 1}"
                )
    for corners in () if placed.corners is None else placed.corners:
        if any(len(corner) != 2 for corner in corners):
            raise WrongPlacement(f"each corner of layer '{name}' must be a row and a column")


def check_form(problem: MappingProblem, placement: Placement) -> None:
    """Raise WrongPlacement for a wrong type, an unknown layer or a number out of its range."""
    if not isinstance(placement, Placement):
        raise WrongPlacement(f"a mapper must yield Placements, and not {placement!r:.60}")
    if not isinstance(placement.layers, Mapping):
        raise WrongPlacement(f"`layers` must be a dict by name, and not {placement.layers!r:.60}")
    check_cut(problem, placement.cut)
    layers = {layer.name: layer for layer in problem.layers}
    for name, placed in placement.layers.items():
        if not isinstance(name, str):
            raise WrongPlacement(f"the keys of `layers` must be names, and not {name!r:.60}")
        if name not in layers:
            raise WrongPlacement(f"there is no layer '{name}' to place: {nearest(name, layers)}")
        _check_types(name, placed)
        _check_layer(problem, layers[name], placed)
    for layer in problem.layers:
        if layer.blocks and layer.name not in placement.layers:
            raise WrongPlacement(f"layer '{layer.name}' has weights for arrays, and is not placed")
