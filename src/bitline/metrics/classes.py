"""Classifiers: their labels, and the share of samples whose class is among the k best."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline.data.truth import numeric
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary, Port
from bitline.metrics.measures import NAMES, Measure
from bitline.metrics.task import (
    Against,
    Judge,
    Outputs,
    Part,
    Tally,
    Task,
    Verdict,
    mean_verdict,
    rows_of,
    usual_threshold,
)

_ROUNDING = 0.02  # by which a row of probabilities may miss a sum of 1
NO_LABELS = "labels: add an array `y`, or labels.csv to a folder, or give --labels"


def reconstructs(binary: Binary, output: Port) -> bool:
    """Tell whether an output has the shape of the only input, or is that input flattened."""
    if len(binary.inputs) != 1:
        return False
    given, made = binary.inputs[0].shape, output.shape
    return made == given or (is_vector(made) and prod(made) == prod(given))


def is_vector(shape: Shape) -> bool:
    return sum(length != 1 for length in shape) <= 1 and -1 not in shape


def are_classes(y: Array, classes: int) -> bool:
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


def class_labels(output: Port, labels: Any, count: int) -> Array:
    """Return the class of each of `count` samples, from class numbers or one-hot rows."""
    classes = prod(output.shape)
    y = numeric(labels)
    if classes > 1 and len(y) == count and is_vector(y.shape[1:]) and y[0].size == classes:
        y = _hot_classes(y.reshape(count, classes))
    if y.size != count:
        raise BitlineError(f"the data has {count} samples, and labels of shape {list(y.shape)}")
    y = y.ravel()
    is_index = classes == 1 and output.scale is None and np.dtype(output.dtype).kind in "iu"
    most = np.inf if is_index else max(classes - 1, 1)
    if len(bad := y[~((y >= 0) & (y <= most) & (y == np.floor(y)))]):
        raise BitlineError(f"{bad[0]} is no class: labels are whole numbers from 0 to {most}")
    return y


def predictions(scores: Array) -> Array:
    """Return the class that each row of scores predicts.

    A lone integer is the class itself. A lone real is a probability, or else a logit.
    """
    if scores.shape[1] > 1:
        return np.asarray(scores.argmax(axis=1))
    if scores.dtype.kind != "f":
        return scores[:, 0]
    return np.asarray(scores[:, 0] > usual_threshold(scores))


def _hits(name: str, k: int, classes: Array, part: Part) -> Array:
    scores, labels = rows_of(part.outputs, name), part.of(classes)
    if k == 1:
        hits = predictions(scores) == labels
    else:
        # Quantized scores often tie. As in scikit-learn, the higher class then comes first.
        best = np.argsort(scores, axis=1, kind="stable")[:, -k:]
        hits = (best == labels[:, None]).any(axis=1)
    return np.asarray(hits, np.float64)


def _verdict(name: str, k: int, classes: Array, outputs: Outputs) -> Verdict:
    return mean_verdict([_hits(name, k, classes, Part(0, {}, outputs))])


def top_k_judge(task: Task, measure: Measure) -> Judge:
    """Return the judge of top-k. Without labels, the right class is the float model's best."""
    port, k, labels = task.port, measure.top_k, task.truth.per_sample()
    assert k is not None
    if not is_vector(port.shape):
        raise BitlineError(
            f"{measure.title} needs a vector of scores, and '{port.name}' has shape "
            f"{list(port.shape)}: choose a --metric that suits it, from {NAMES}"
        )
    if k > 1 and k >= prod(port.shape):
        raise BitlineError(
            f"{measure.title} needs more than {k} classes, and '{port.name}' has {prod(port.shape)}"
        )
    if labels is None:
        classes = predictions(rows_of(task.float_outputs(NO_LABELS), port.name))
    else:
        classes = class_labels(port, labels, task.samples.count)
    verdict = partial(_verdict, port.name, k, classes)
    # Whether a lone score is a probability or a logit shows only in all the samples.
    is_by_sample = prod(port.shape) > 1
    tally = Tally(partial(_hits, port.name, k, classes), mean_verdict) if is_by_sample else None
    against: Against = "float model" if labels is None else "labels"
    return Judge(measure, against, (port.name,), verdict, tally)
