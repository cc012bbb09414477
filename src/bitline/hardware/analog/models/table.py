"""The model that interpolates a user's measurements, which `matrix.device.table` holds."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.analog.device_model import DeviceKeys, DeviceModel
from bitline.hardware.analog.models.measured import at_age
from bitline.hardware.chip.measurements import COLUMNS
from bitline.hardware.chip.schema import Device


class Table(DeviceModel):
    """Below the lowest measured target, a cell is programmed to that target."""

    def __init__(self, device: Device, keys: DeviceKeys) -> None:
        super().__init__(device, keys)
        rows = np.array(sorted(device.table))
        ages_s, first_rows = np.unique(rows[:, COLUMNS.index("age_s")], return_index=True)
        self._ages_s: list[float] = ages_s.tolist()
        self._rows_by_age = np.split(rows / device.g_max_us, first_rows[1:])
        self.youngest_s, self.oldest_s = self._ages_s[0], self._ages_s[-1]

    def _interpolate(self, column: str, target: Array, age_s: float) -> Array:
        targets, figures = COLUMNS.index("target_us"), COLUMNS.index(column)
        by_age = [np.interp(target, x[:, targets], x[:, figures]) for x in self._rows_by_age]
        return at_age(self._ages_s, by_age, age_s)

    def mean(self, target: Array, age_s: float) -> Array:
        return self._interpolate("mean_us", target, age_s)

    def sigma(self, target: Array, age_s: float) -> Array:
        return self._interpolate("sigma_us", target, age_s)

    def read_sigma(self, target: Array, age_s: float) -> Array:
        return self._interpolate("read_sigma_us", target, age_s)
