"""Scoring a program's first output against labels, or against the input that it reconstructs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from bitline._types import Array
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary
from bitline.runtime.samples import Samples, as_array


@dataclass(frozen=True)
class Score:
    samples: int
    trials: int
    top1: float | None = None  # None without labels
    top1_std: float | None = None
    mse: float | None = None  # None unless the output has the input's shape
    perplexity: float | None = None
    perplexity_std: float | None = None


def mean_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """Of equal values, the spread is exactly 0."""
    return float(np.mean(values)), float(np.std(np.subtract(values, values[0])))


def reconstructs(binary: Binary) -> bool:
    return len(binary.inputs) == 1 and binary.inputs[0].shape == binary.outputs[0].shape


def class_labels(binary: Binary, labels: Any, count: int, limit: int | None) -> Array | None:
    """The class of each of `count` samples, from class numbers or one-hot rows."""
    output = binary.outputs[0]
    if labels is None and reconstructs(binary):
        return None
    if labels is None:
        raise BitlineError("the data has no labels: add an array `y`, or labels.csv to a folder")
    if sum(length != 1 for length in output.shape) > 1 or -1 in output.shape:
        if reconstructs(binary):
            return None
        raise BitlineError(
            f"top-1 needs a vector of scores, and '{output.name}' has shape {list(output.shape)}"
        )
    if np.asarray(labels).dtype.kind == "U":
        name = next((x for x in np.ravel(labels) if not x.isdigit()), np.ravel(labels)[0])
        raise BitlineError(f"labels must be class numbers, such as 0 or 17, and '{name}' is text")
    classes, y = prod(output.shape), np.atleast_1d(as_array(labels, "y"))[:limit]
    if classes > 1 and y.shape == (count, classes):
        y = y.argmax(axis=1)
    if y.size != count:
        raise BitlineError(f"the data has {count} samples, and labels of shape {list(y.shape)}")
    y = y.ravel()
    is_index = classes == 1 and output.scale is None and np.dtype(output.dtype).kind in "iu"
    most = np.inf if is_index else max(classes - 1, 1)
    if len(bad := y[~((y >= 0) & (y <= most) & (y == np.floor(y)))]):
        raise BitlineError(f"{bad[0]} is no class: labels are whole numbers from 0 to {most}")
    return y


def _predictions(scores: Array) -> Array:
    """A lone integer is the class itself. A lone real is a probability, or else a logit."""
    if scores.shape[1] > 1:
        return np.asarray(scores.argmax(axis=1))
    if scores.dtype.kind != "f":
        return scores[:, 0]
    return np.asarray(scores[:, 0] > (0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0))


def score(binary: Binary, samples: Samples, labels: Array | None, trials: Sequence[Array]) -> Score:
    """`trials` holds the real values of the first output, from each run."""
    top1 = top1_std = mse = None
    if labels is not None:
        hits = [(_predictions(y.reshape(len(y), -1)) == labels).mean() for y in trials]
        top1, top1_std = mean_and_spread(hits)
    if reconstructs(binary):
        x = samples.values[binary.inputs[0].name].astype(np.float64)
        mse = float(np.mean([np.square(y - x).mean() for y in trials]))
    return Score(samples.count, len(trials), top1, top1_std, mse)
