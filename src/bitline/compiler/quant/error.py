"""The error of a program's outputs, which `--max-error` bounds.

An output's error is the norm of its difference from the float model's, over the norm of the float
output about its mean. Here both norms are taken for one sample, as root mean squares over the
samples, so that a few samples can stand in for many.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.compiler.quant.fixed import INFINITE

# An output that varies by less than this share of its size is constant but for float32's rounding.
_CONSTANT = 1e-6


@dataclass(frozen=True)
class Reference:
    """The float model's outputs by name, each with a leading axis of samples."""

    outputs: Mapping[str, Array]
    spreads: Mapping[str, float]  # the mean squared norm of a sample about the output's mean

    def pick(self, samples: Array) -> "Reference":
        """Return the reference for some of the samples, with the spreads of them all."""
        return Reference({name: y[samples] for name, y in self.outputs.items()}, self.spreads)

    def squared_errors(self, got: Mapping[str, Array]) -> dict[str, Array]:
        """Return the square of each sample's error, for each output."""
        return {
            name: _squared_distances(got[name], wanted) / self.spreads[name]
            for name, wanted in self.outputs.items()
        }

    def errors(self, got: Mapping[str, Array], weights: Array | None = None) -> dict[str, float]:
        """Return each output's error. `weights` says how many samples each one stands for."""
        errors = {}
        for name, squares in self.squared_errors(got).items():
            errors[name] = float(np.sqrt(np.average(squares, weights=weights)))
            if (wanted := self.outputs[name]).dtype.kind != "f":
                # Class 9 in place of class 1 is one wrong answer, and no worse than class 2.
                wrong = (got[name] != wanted).reshape(len(wanted), -1).mean(axis=1)
                errors[name] = min(errors[name], float(np.average(wrong, weights=weights)))
        return errors

    def error(self, got: Mapping[str, Array], weights: Array | None = None) -> float:
        """Return the error of the worst output."""
        return max(self.errors(got, weights).values(), default=0.0)


def reference_for(outputs: Mapping[str, Array]) -> Reference:
    """Return the reference for these outputs, less those that are empty or vary in shape."""
    kept = {name: _without_masks(y) for name, y in outputs.items() if y.dtype != object and y.size}
    return Reference(kept, {name: _spread(y) for name, y in kept.items()})


def is_usual(values: Array) -> Array:
    """Tell which values are not NaN, and neither infinity nor a mask that stands for it."""
    return np.asarray(np.abs(values, dtype=np.float64) < INFINITE)


def _without_masks(y: Array) -> Array:
    """Put NaN, which is not compared, in place of a mask's number, which would hide all else."""
    is_mask = np.isfinite(y) & ~is_usual(y)
    if len(np.unique(y[is_mask])) != 1:  # several huge numbers are results, and no mask
        return y
    return np.where(is_mask, np.float32(np.nan), y)


def _spread(wanted: Array) -> float:
    usual = wanted[np.isfinite(wanted)].astype(np.float64)
    if not usual.any():
        return float(wanted[0].size)  # so the error is the root mean square of the difference
    about_mean, about_zero = np.square(usual - usual.mean()).sum(), np.square(usual).sum()
    is_constant = about_mean <= _CONSTANT**2 * about_zero
    return float(about_zero if is_constant else about_mean) / len(wanted)


def _squared_distances(got: Array, wanted: Array) -> Array:
    with np.errstate(invalid="ignore"):
        apart = np.where(np.isfinite(wanted), got.astype(np.float64) - wanted, 0)
    squares = np.square(apart).reshape(len(wanted), -1).sum(axis=1)
    return np.where(np.isnan(squares), np.inf, squares)
