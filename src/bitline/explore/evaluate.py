"""Scoring a program's first output against labels, or against the input that it reconstructs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline.data.labels import UnclearLabels
from bitline.data.samples import Samples, as_array
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary

_ROUNDING = 0.02  # by which a row of probabilities may miss a sum of 1


@dataclass(frozen=True)
class Score:
    samples: int
    trials: int
    top1: float | None = None  # None without labels, and for an autoencoder
    top1_std: float | None = None
    mse: float | None = None  # None unless the output has the input's shape
    perplexity: float | None = None
    perplexity_std: float | None = None


def mean_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the standard deviation, which is exactly 0 for equal values."""
    return float(np.mean(values)), float(np.std(np.subtract(values, values[0])))


def reconstructs(binary: Binary) -> bool:
    """Tell whether the first output has the shape of the only input, or is that input flattened."""
    if len(binary.inputs) != 1:
        return False
    given, made = binary.inputs[0].shape, binary.outputs[0].shape
    return made == given or (_is_vector(made) and prod(made) == prod(given))


def _is_vector(shape: Shape) -> bool:
    return sum(length != 1 for length in shape) <= 1 and -1 not in shape


def _are_classes(y: Array, classes: int) -> bool:
    """Tell a classifier with as many classes as features from an autoencoder, by its labels.

    An autoencoder's data has flags such as "anomalous", or a few classes, or the input again.
    """
    if y.dtype.kind not in "biuf" or not y.size:
        return False
    if y.ndim > 1 and prod(y.shape[1:]) == classes > 1:
        rows = y.reshape(len(y), classes)
        return bool(np.mean(np.isclose(rows.sum(axis=1), 1, atol=_ROUNDING)) >= 0.5)
    return bool(y.max() >= classes / 2 - 1)


def _hot_classes(rows: Array) -> Array:
    """Return the class of each one-hot row. A row of probabilities counts if one is the largest."""
    rows = rows.astype(np.float64)
    positive = np.maximum(rows, 0)
    marked = (positive > 0).sum(axis=1)
    has_winner = (rows == rows.max(axis=1, keepdims=True)).sum(axis=1) == 1
    is_clear = has_winner & ((marked == 1) | np.isclose(positive.sum(axis=1), 1, atol=_ROUNDING))
    if not is_clear.all():
        sample = int(np.argmin(is_clear))
        marks = f"{marked[sample]} classes" if marked[sample] > 1 else "no class"
        raise BitlineError(
            f"row {sample} of the labels has {marks}, and top-1 needs exactly one for each sample"
        )
    return np.asarray(rows.argmax(axis=1))


def class_labels(binary: Binary, labels: Any, count: int, limit: int | None) -> Array | None:
    """Return the class of each of `count` samples, from class numbers or one-hot rows.

    An autoencoder has no classes, whatever labels its data has, and gives None.
    """
    output = binary.outputs[0]
    classes = prod(output.shape)
    if reconstructs(binary) and (labels is None or not _is_vector(output.shape)):
        return None
    if labels is None:
        raise BitlineError("the data has no labels: add an array `y`, or labels.csv to a folder")
    if not _is_vector(output.shape):
        raise BitlineError(
            f"top-1 needs a vector of scores, and '{output.name}' has shape {list(output.shape)}"
        )
    if isinstance(labels, UnclearLabels):
        raise BitlineError(labels.message)
    is_text = isinstance(labels, np.ndarray) and labels.dtype.kind == "U"
    y = np.atleast_1d(labels if is_text else as_array(labels, "y"))
    if reconstructs(binary) and not _are_classes(y, classes):
        return None
    if is_text:
        name = next((x for x in y.ravel() if not x.isdigit()), y.ravel()[0])
        raise BitlineError(
            f"labels must be class numbers, such as 0 or 17, one for each sample, and '{name}' is "
            "text"
        )
    y = y[:limit]
    if classes > 1 and len(y) == count and _is_vector(y.shape[1:]) and y[0].size == classes:
        y = _hot_classes(y.reshape(count, classes))
    if y.size != count:
        raise BitlineError(f"the data has {count} samples, and labels of shape {list(y.shape)}")
    y = y.ravel()
    is_index = classes == 1 and output.scale is None and np.dtype(output.dtype).kind in "iu"
    most = np.inf if is_index else max(classes - 1, 1)
    if len(bad := y[~((y >= 0) & (y <= most) & (y == np.floor(y)))]):
        raise BitlineError(f"{bad[0]} is no class: labels are whole numbers from 0 to {most}")
    return y


def _predictions(scores: Array) -> Array:
    """Return the class that each row of scores predicts.

    A lone integer is the class itself. A lone real is a probability, or else a logit.
    """
    if scores.shape[1] > 1:
        return np.asarray(scores.argmax(axis=1))
    if scores.dtype.kind != "f":
        return scores[:, 0]
    return np.asarray(scores[:, 0] > (0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0))


def sample_scores(
    binary: Binary, samples: Samples, labels: Array | None, trials: Sequence[Array]
) -> dict[str, Array]:
    """Return the scores [runs, samples] that apply: `top1`, which is 1 for a hit, and `mse`.

    `trials` holds the real values of the first output, from each run.
    """
    scores = {}
    if labels is not None:
        hits = [_predictions(y.reshape(len(y), -1)) == labels for y in trials]
        scores["top1"] = np.array(hits, np.float64)
    if reconstructs(binary) and (
        labels is None or binary.inputs[0].shape == binary.outputs[0].shape
    ):
        x = samples.values[binary.inputs[0].name].astype(np.float64).reshape(samples.count, -1)
        scores["mse"] = np.array([np.square(y.reshape(x.shape) - x).mean(axis=1) for y in trials])
    return scores


def score(binary: Binary, samples: Samples, labels: Array | None, trials: Sequence[Array]) -> Score:
    """Score several runs, each of which gave the real values of the first output."""
    scores = sample_scores(binary, samples, labels, trials)
    top1 = top1_std = None
    if "top1" in scores:
        top1, top1_std = mean_and_spread(scores["top1"].mean(axis=1).tolist())
    mse = float(scores["mse"].mean()) if "mse" in scores else None
    return Score(samples.count, len(trials), top1, top1_std, mse)
