"""Sizes, which are a number or an array of numbers."""

from typing import TypeVar

import numpy as np

from bitline._base.types import Array

Sizes = Array | int
Amount = TypeVar("Amount", float, Array)  # a function of one gives the same type back


def ceil_div(a: Sizes, b: Sizes | float) -> Array:
    return np.asarray(np.ceil(np.asarray(a) / b), np.int64)
