"""Resistive memory, with the figures of Wan 2022."""

from numpy.polynomial.polynomial import polyval

from bitline._base.types import Array
from bitline.hardware.analog.device_model import DAY_S, DeviceModel
from bitline.hardware.analog.models.measured import at_age, share_of_range

_MEASURED_US = 40.0
# For each age in seconds, a polynomial in the target, lowest power first.
_SIGMA_US = {
    1.0: (0.348, 16.03, -43.853, 45.393, -16.815),
    DAY_S: (0.701, 22.086, -50.773, 47.095, -16.458),
    2 * DAY_S: (0.782, 20.274, -43.507, 37.062, -11.934),
}


class Rram(DeviceModel):
    oldest_s = max(_SIGMA_US)

    def sigma(self, target: Array, age_s: float) -> Array:
        used = share_of_range(self.device, _MEASURED_US)
        sigmas = [polyval(target * used, fit) / (used * _MEASURED_US) for fit in _SIGMA_US.values()]
        return at_age(list(_SIGMA_US), sigmas, age_s)
