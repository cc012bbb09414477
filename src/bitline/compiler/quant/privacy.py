"""When calibration has seen too little for a figure about each channel to go into a program.

The mean or the range of a few vectors is much like one of them, and would give that one away.
"""

from collections.abc import Mapping
from hashlib import sha256
from math import prod

import numpy as np

from bitline._base.types import Array, Shape

ENOUGH_TO_HIDE_AMONG = 32  # different vectors
# A corrected bias holds only the inputs' mean, and only as the weights' rounding errors weigh it.
ENOUGH_FOR_A_BIAS = 16


def distinct(rows: Array) -> Array:
    """Return the rows without their repeats, which add nothing to hide a sample among."""
    return np.stack(list({row.tobytes(): row for row in rows}.values()))


def count_distinct(samples: Mapping[str, Array]) -> int:
    """Return how many samples differ in at least one of their inputs."""
    digests = ([sha256(row.tobytes()).digest() for row in rows] for rows in samples.values())
    return len(set(zip(*digests)))


def is_scarce(sample_count: int, shape: Shape, enough: int = ENOUGH_TO_HIDE_AMONG) -> bool:
    """Tell whether a tensor, whose last axis is its channels, has too few vectors in all."""
    return sample_count * prod(shape[:-1]) < enough
