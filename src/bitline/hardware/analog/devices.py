"""What becomes of a cell's conductance. docs/analog.md gives the equations and their sources.

Conductances here are fractions of the largest. A model is evaluated once for each level that a
cell can have, and cells then look their level up.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.polynomial.polynomial import polyval

from bitline._base.types import Array
from bitline._base.units import show_seconds
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Device

Source = Literal["programming", "drift", "read noise", "stuck cells", "wires", "converters"]
DAY_S = 86400.0
YEAR_S = 365 * DAY_S
_DRIFT_START_S = 20.0
_PCM_READ_S = 250e-9
_RRAM_SIGMA_US = {
    1.0: (0.348, 16.03, -43.853, 45.393, -16.815),
    DAY_S: (0.701, 22.086, -50.773, 47.095, -16.458),
    2 * DAY_S: (0.782, 20.274, -43.507, 37.062, -11.934),
}
_FLASH_NA = (  # A and B of each day
    (19.887, 176.31), (25.591, 186.86), (28.728, 193.57),
    (31.043, 198.90), (33.762, 204.77), (34.579, 207.34),
)  # fmt: skip
_FLASH_READ_NA = 12.580, 215.37
_FLASH_NA_PER_US = 100.0  # assumed: cells are read at 0.1 V
_MEASURED_US = {"pcm": 25.0, "rram": 40.0, "flash": 16.0}


@dataclass(frozen=True)
class _Curves:
    """For each measured age and each level."""

    ages_s: Array
    mean: Array
    sigma: Array
    read_sigma: Array

    def at(self, age_s: float) -> list[Array]:
        """Between two measurements, linear in the logarithm of time."""
        place = np.interp(np.log1p(age_s), np.log1p(self.ages_s), np.arange(len(self.ages_s)))
        below, above, share = int(place), int(np.ceil(place)), place % 1
        rows = (self.mean, self.sigma, self.read_sigma)
        return [(1 - share) * row[below] + share * row[above] for row in rows]


def _filled(device: Device) -> float:
    """How much of its measured range a cell uses. A larger cell is that range scaled up."""
    return min(device.g_max_us / _MEASURED_US[device.model], 1)


def _exact(device: Device, target: Array) -> _Curves:
    return _Curves(np.zeros(1), target[None], 0 * target[None], 0 * target[None])


def _pcm(device: Device, target: Array) -> _Curves:
    filled = _filled(device)
    sigma = polyval(target * filled, (0.26348, 1.965, -1.1731)) / (filled * _MEASURED_US["pcm"])
    return _Curves(np.zeros(1), target[None], sigma[None], 0 * target[None])


def _rram(device: Device, target: Array) -> _Curves:
    filled = _filled(device)
    sigma_us = np.array([polyval(target * filled, each) for each in _RRAM_SIGMA_US.values()])
    sigma = sigma_us / (filled * _MEASURED_US["rram"])
    return _Curves(np.array([*_RRAM_SIGMA_US]), target + 0 * sigma, sigma, 0 * sigma)


def _flash(device: Device, target: Array) -> _Curves:
    top_na = _filled(device) * _MEASURED_US["flash"] * _FLASH_NA_PER_US
    *sigma, read = (
        a * -np.expm1(-target * top_na / b) / top_na for a, b in (*_FLASH_NA, _FLASH_READ_NA)
    )
    days = np.ones((len(sigma), 1))
    return _Curves(np.arange(len(sigma)) * DAY_S, target * days, np.array(sigma), read * days)


def _table(device: Device, target: Array) -> _Curves:
    """Below its lowest target, a cell is programmed to that."""
    rows = np.array(sorted(device.table))
    ages_s, firsts = np.unique(rows[:, 0], return_index=True)
    curves = [
        [np.interp(target, own[:, 1], own[:, column]) for column in (2, 3, 4)]
        for own in np.split(rows / device.g_max_us, firsts[1:])
    ]
    return _Curves(ages_s, *np.swapaxes(curves, 0, 1))


_MODELS: dict[str, Callable[[Device, Array], _Curves]] = {
    "generic": _exact,
    "pcm": _pcm,
    "rram": _rram,
    "flash": _flash,
    "table": _table,
}


def oldest_s(device: Device) -> float:
    """The end of the measurements. A power law has none."""
    if device.model in ("generic", "pcm"):
        return np.inf
    return float(_MODELS[device.model](device, np.zeros(1)).ages_s[-1])


def youngest_s(device: Device) -> float:
    """Where a table's measurements start. An age of 0 stands for that."""
    return min((row[0] for row in device.table), default=0.0)


def check_age(device: Device, age_s: float) -> None:
    if 0 < age_s < (youngest := youngest_s(device)):
        raise BitlineError(
            f"the device model '{device.model}' was measured from an age of "
            f"{show_seconds(youngest)} on, so it cannot tell what happens at {show_seconds(age_s)}"
        )
    if age_s > (oldest := oldest_s(device)):
        reach = f"up to an age of {show_seconds(oldest)}" if oldest else "when new alone"
        raise BitlineError(
            f"the device model '{device.model}' was measured {reach}, so it cannot tell what "
            f"happens at {show_seconds(age_s)}"
        )


def sources_of(device: Device, age_s: float) -> list[Source]:
    """The errors that these cells have at this age."""
    curves = _MODELS[device.model](device, target := np.linspace(0, 1, 256))
    (mean, sigma, _), (*_, read_sigma) = curves.at(0), curves.at(age_s)
    ages = device.model == "pcm" or len(curves.ages_s) > 1 or device.drift_exponent
    present: dict[Source, object] = {
        "programming": device.programming_sigma or sigma.any() or (mean != target).any(),
        "drift": age_s and ages,
        "read noise": device.read_sigma or read_sigma.any() or device.model == "pcm",
        "stuck cells": device.stuck_on or device.stuck_off,
        "wires": device.wire_ohms,
    }
    return [source for source, has in present.items() if has]


class Cells:
    """Cells of so many bits at one age, with the errors of `sources` alone."""

    def __init__(self, device: Device, bits: int, age_s: float, sources: Collection[Source]):
        check_age(device, age_s)
        self.device, self.top = device, (1 << bits) - 1
        self.sources = set(sources) & set(sources_of(device, age_s))
        self.age_s = age_s if "drift" in self.sources else 0.0
        self._target = np.arange(self.top + 1) / self.top
        curves = _MODELS[device.model](device, self._target)
        new_mean, new_sigma, _ = curves.at(0)
        mean, sigma, _ = curves.at(self.age_s)
        # A cell keeps its programming error as it ages, and whatever more spread there is adds.
        first = np.hypot(np.minimum(new_sigma, sigma), device.programming_sigma)
        later = np.sqrt(np.maximum(sigma**2 - new_sigma**2, 0))
        if "programming" not in self.sources:
            mean, first = self._target + mean - new_mean, 0 * first
        self._mean, self._sigmas = self._in_levels(mean), [*map(self._in_levels, (first, later))]
        variance = curves.at(age_s)[2] ** 2 + device.read_sigma**2
        if device.model == "pcm":
            variance = variance + 0.0175**2 * self._target / _filled(device)
        # Of one read of a cell at each level.
        self.read_variance = self._in_levels(variance * self.top * ("read noise" in self.sources))

    def _in_levels(self, fractions: Array) -> Array:
        return np.asarray(fractions * self.top, np.float32)

    def conductances(self, levels: Array, key: tuple[int, ...]) -> Array:
        """In levels. Equal keys give the same cells, at any age and with any other errors."""

        def random(purpose: int) -> np.random.Generator:
            return np.random.Generator(np.random.SFC64((purpose, *key)))

        def normal(purpose: int) -> Array:
            return random(purpose).standard_normal(levels.shape, np.float32)

        g = self._mean.take(levels)
        for purpose, sigma in enumerate(self._sigmas):
            if sigma.any():
                g += normal(purpose) * (sigma.take(levels) if np.ptp(sigma) else sigma[0])
        np.maximum(g, 0, out=g)
        if self.age_s and self.device.model == "pcm":
            g = self._drifted_pcm(g, levels, normal(2), normal(3))
        if self.age_s and self.device.drift_exponent:
            g *= np.float32((1 + self.age_s / _DRIFT_START_S) ** -self.device.drift_exponent)
        if "stuck cells" in self.sources:
            chance = random(4).random(levels.shape, np.float32)
            g[chance < self.device.stuck_on] = self.top
            g[chance >= 1 - self.device.stuck_off] = 0
        return np.asarray(g)

    def _drifted_pcm(self, g: Array, levels: Array, z_drift: Array, z_noise: Array) -> Array:
        filled, time_s = _filled(self.device), self.age_s + _DRIFT_START_S
        log = np.log(np.maximum(self._target * filled, 1e-7), dtype=np.float32)
        mean = np.clip(0.0244 - 0.0155 * log, 0.049, 0.1).take(levels)
        spread = np.clip(-0.0059 - 0.0125 * log, 0.008, 0.045).take(levels)
        left = np.exp(np.abs(mean + spread * z_drift) * -float(np.log(time_s / _DRIFT_START_S)))
        q = np.minimum(0.0088 / np.maximum((g * (filled / self.top)) ** 0.65, 0.001), 0.2)
        flicker = float(np.sqrt(np.log((time_s + _PCM_READ_S) / (2 * _PCM_READ_S))))
        return np.asarray(np.maximum(g * left * (1 + q * z_noise * flicker), 0))
