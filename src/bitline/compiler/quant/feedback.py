"""Rounding weights so that their errors cancel on inputs like those of calibration.

A layer's inputs are far from independent, so the error of one weight can largely be made up by
those that are rounded after it. It is the idea of GPTQ (Frantar et al.) and costs the chip nothing.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.window import slide

_BLOCK = 288  # weights of an output that make up for each other; the work grows with it
_PANEL = 32  # weights rounded between two matrix products
_ROWS = 2048  # windows sampled for each layer, over all the samples
_DAMPING = 0.01  # of the mean variance, for inputs that calibration left quiet


@dataclass(frozen=True, eq=False)
class Moments:
    """Sums over windows of a Contract's input, each window cut into blocks of whole channels."""

    count: int
    sums: Array  # [blocks, length]
    products: Array  # [blocks, length, length]

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count, self.sums + other.sums, self.products + other.products
        )


def block_length(weights: Shape) -> int:
    """Return how many weights make up for each other, or 0 if one channel has too many taps."""
    taps, inputs = prod(weights[2:-1]), weights[-1]
    most = _BLOCK if taps * inputs > 4 * _BLOCK else 2 * _BLOCK  # a narrow layer can afford more
    return taps * max((n for n in range(1, most // taps + 1) if inputs % n == 0), default=0)


def moments(op: Contract, weights: Shape, x: Array, share: float, seed: int) -> Moments:
    """Return sums over some windows of the input `x`, which holds `share` of all the samples."""
    windows = slide(x, x.ndim - len(op.windows) - 1, op.windows, op.fill)
    points = windows.shape[: x.ndim - 1]
    count = min(prod(points), int(_ROWS * share) + 1)
    picks = np.random.default_rng(seed).choice(prod(points), count, replace=False)
    rows = windows[np.unravel_index(np.sort(picks), points)]
    rows = np.ascontiguousarray(rows.reshape(count, -1, block_length(weights)).swapaxes(0, 1))
    with np.errstate(all="ignore"):
        return Moments(count, rows.sum(1), rows.swapaxes(1, 2) @ rows)


def round_with_feedback(steps: Array, seen: Moments, shares: Array, limit: int = 127) -> Array:
    """Return bytes near `steps`, which are real and have a Contract's layout of weights.

    The weights meet inputs whose channels have been divided by `shares`.
    """
    by_channel = np.moveaxis(steps, -1, 2)
    groups, outputs, length = *steps.shape[:2], seen.sums.shape[1]
    wanted = by_channel.reshape(groups, outputs, -1).swapaxes(1, 2).reshape(-1, length, outputs)
    gains = np.broadcast_to(1 / shares, groups * steps.shape[-1]).repeat(prod(steps.shape[2:-1]))
    whole = _rounded(
        np.ascontiguousarray(wanted), _feedback(seen, gains.reshape(-1, length)), limit
    )
    whole = whole.reshape(groups, -1, outputs).swapaxes(1, 2).reshape(by_channel.shape)
    return np.ascontiguousarray(np.moveaxis(whole, 2, -1))


def _feedback(seen: Moments, gains: Array) -> Array:
    """Return at [block, j, i] how much of weight i's error the later weight j should take on.

    `gains` scales each input as the weights meet it. Factoring the reversed covariance avoids
    inverting it.
    """
    length = gains.shape[1]
    mean = seen.sums.astype(np.float64) / seen.count
    # The bias makes up for the mean, so only the spread about it counts.
    covariance = seen.products / seen.count - mean[:, :, None] * mean[:, None, :]
    covariance *= gains[:, :, None] * gains[:, None, :]
    diagonal = np.einsum("bii->bi", covariance)
    noise = 1e-4 * np.sum((mean * gains) ** 2, 1, keepdims=True) + 1e-30  # of float32 sums
    # Few windows show likenesses that are only chance, and the damping grows to hide them.
    doubt = length / seen.count
    diagonal += np.abs(diagonal).mean(1, keepdims=True) * (_DAMPING + doubt / 4) + noise
    upper = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    unit = upper / np.einsum("bii->bi", upper)[:, None, :]
    return np.ascontiguousarray(unit.swapaxes(1, 2), np.float32)


def _rounded(wanted: Array, feedback: Array, limit: int) -> Array:
    whole, errors = np.empty(wanted.shape, np.int8), np.empty_like(wanted)
    for start in range(0, wanted.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        aims = wanted[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for j in range(start, start + aims.shape[1]):
            owed = feedback[:, j : j + 1, start:j] @ errors[:, start:j]
            whole[:, j] = np.rint(aims[:, j - start] + owed[:, 0]).clip(-limit, limit)
            errors[:, j] = wanted[:, j] - whole[:, j]
    return whole
