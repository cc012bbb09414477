"""A grid as a space to search: how near the values of each key lie to one another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.sweep.ranges import parser_of

Place = tuple[int, ...]  # a point of a grid, as a position along each axis


@dataclass(frozen=True)
class Axis:
    values: Sequence[Any]  # from the least to the most, if they have an order
    coordinates: Array  # [values, dimensions], each from -0.5 to 0.5
    is_ordered: bool


def _magnitude(key: str, value: Any) -> float | None:
    """Return what orders a number, a size, an age or a mesh, or None for any other value."""
    if key == "mesh" and all(type(length) is int for length in value):
        return prod(value) if value else None
    if isinstance(value, str):
        try:
            return parser_of(key)(value)
        except ValueError:
            return None
    return value if isinstance(value, int | float) else None


def _axis(key: str, values: Sequence[Any]) -> Axis:
    sizes = (_magnitude(key, value) for value in values)
    magnitudes = [size for size in sizes if size is not None]
    if len(magnitudes) < len(values):
        # Each value gets a dimension, and any two lie as far apart as the ends of an ordered axis.
        return Axis(values, (np.eye(len(values)) - 0.5) / np.sqrt(2), is_ordered=False)
    order = sorted(range(len(values)), key=magnitudes.__getitem__)
    # Whoever wrote the values spaced them as they matter, so their ranks serve as a scale.
    ranks = np.linspace(-0.5, 0.5, len(values))[:, None]
    return Axis([values[n] for n in order], ranks, is_ordered=True)


def axes_of(grid: Mapping[str, Sequence[Any]]) -> list[Axis]:
    return [_axis(key, values) for key, values in grid.items()]
