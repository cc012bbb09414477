"""What the models that are fitted to measurements share."""

from collections.abc import Sequence

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import Device


def share_of_range(device: Device, measured_us: float) -> float:
    """Return how much of the measured range a cell uses. A larger cell is that range scaled up."""
    return min(device.g_max_us / measured_us, 1)


def at_age(ages_s: Sequence[float], figures: Sequence[Array], age_s: float) -> Array:
    """Interpolate between the figures of the measured ages, linearly in the logarithm of time."""
    place = np.interp(np.log1p(age_s), np.log1p(ages_s), np.arange(len(ages_s)))
    below, above, share = int(place), int(np.ceil(place)), place % 1
    return np.asarray((1 - share) * figures[below] + share * figures[above])
