"""40 nm SONOS flash, with the figures of Agrawal 2022."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.device_model import DAY_S, DeviceModel
from bitline.hardware.analog.models.measured import at_age, share_of_range

_MEASURED_US = 16.0
_NA_PER_US = 100.0  # assumed: cells are read at 0.1 V
# A deviation is A (1 - exp(-current / B)). These are A and B in nA, for each age in seconds.
_SIGMA_NA = {
    0.0: (19.887, 176.31),
    DAY_S: (25.591, 186.86),
    2 * DAY_S: (28.728, 193.57),
    3 * DAY_S: (31.043, 198.90),
    4 * DAY_S: (33.762, 204.77),
    5 * DAY_S: (34.579, 207.34),
}
_READ_SIGMA_NA = 12.580, 215.37


class Flash(DeviceModel):
    oldest_s = max(_SIGMA_NA)
    macro_cell = "flash"

    def _deviation(self, target: Array, a_na: float, b_na: float) -> Array:
        top_na = share_of_range(self.device, _MEASURED_US) * _MEASURED_US * _NA_PER_US
        return np.asarray(a_na * -np.expm1(-target * top_na / b_na) / top_na)

    def sigma(self, target: Array, age_s: float) -> Array:
        sigmas = [self._deviation(target, *fit) for fit in _SIGMA_NA.values()]
        return at_age(list(_SIGMA_NA), sigmas, age_s)

    def read_sigma(self, target: Array, age_s: float) -> Array:
        return self._deviation(target, *_READ_SIGMA_NA)
