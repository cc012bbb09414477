"""How far an output is from a signal: the mean squared error, and signal-to-noise ratios.

A ratio takes all the samples as one signal, so that a silent frame cannot outweigh the others.
"""

from functools import partial

import numpy as np

from bitline._base.types import Array
from bitline.data.samples import Samples
from bitline.errors import BitlineError
from bitline.metrics.classes import reconstructs
from bitline.metrics.measures import Measure
from bitline.metrics.task import (
    Against,
    Judge,
    Outputs,
    Part,
    Tally,
    Task,
    Undefined,
    Verdict,
    mean_verdict,
    rows_of,
)

_LEAST_RATIO = 1e-15  # of two powers, which is 150 dB and about the rounding of float32
_NO_SIGNAL = "clean signal: add an array `y` of the output's shape, or give --labels"


def _decibels(signal: Array, noise: Array) -> float:
    """Return the ratio of two powers. It is finite, since JSON and charts have no infinity."""
    powers = float(np.square(signal).sum()), float(np.square(noise).sum())
    ratio = powers[0] / max(powers[1], _LEAST_RATIO * powers[0]) if powers[0] else 0
    return float(10 * np.log10(max(ratio, _LEAST_RATIO)))


def _snr(clean: Array, made: Array, kept: Array) -> float:
    clean, made = clean[kept].astype(np.float64), made[kept]
    if not clean.any():
        raise Undefined("the clean signal is all zeros, so it has no ratio to the noise")
    return _decibels(clean, made - clean)


def _scale_invariant_snr(clean: Array, made: Array, kept: Array) -> float:
    """Return the ratio after the means are removed, and the clean signal is scaled to fit best."""
    clean, made = clean[kept].astype(np.float64), made[kept].astype(np.float64)
    if not np.ptp(clean):
        raise Undefined("the clean signal is constant, so it has no ratio to the noise")
    clean, made = clean - clean.mean(), made - made.mean()
    fitted = clean * (np.vdot(clean, made) / np.vdot(clean, clean))
    return _decibels(fitted, made - fitted)


_RATIOS = {"snr": _snr, "si_snr": _scale_invariant_snr}


def _squared_errors(name: str, clean: Array, outputs: Outputs) -> Array:
    made = rows_of(outputs, name)
    return np.asarray(np.square(made - clean.reshape(made.shape).astype(np.float64)).mean(axis=1))


def _verdict(name: str, key: str, clean: Array, outputs: Outputs) -> Verdict:
    if key == "mse":
        return mean_verdict([_squared_errors(name, clean, outputs)])
    made = rows_of(outputs, name)
    of_part = partial(_RATIOS[key], clean.reshape(made.shape), made)
    return Verdict(of_part(np.ones(len(made), bool)), of_part=of_part)


def _judge(task: Task, measure: Measure, against: Against, clean: Array) -> Judge:
    name = task.port.name
    return Judge(measure, against, (name,), partial(_verdict, name, measure.key, clean))


def _input_verdict(name: str, key: str, source: str, samples: Samples, outputs: Outputs) -> Verdict:
    return _verdict(name, key, samples.values[source], outputs)


def _input_errors(name: str, source: str, part: Part) -> Array:
    return _squared_errors(name, part.inputs[source], part.outputs)


def reconstruction_judge(task: Task, measure: Measure) -> Judge:
    """Return a judge that compares an autoencoder's output with its input."""
    name, source = task.port.name, task.binary.inputs[0].name
    verdict = partial(_input_verdict, name, measure.key, source, task.samples)
    tally = Tally(partial(_input_errors, name, source), mean_verdict)
    return Judge(measure, "input", (name,), verdict, tally if measure.key == "mse" else None)


def agreement_judge(task: Task, measure: Measure) -> Judge:
    """Return a judge that takes the float model's output for the signal."""
    floats = rows_of(task.float_outputs(_NO_SIGNAL), task.port.name)
    return _judge(task, measure, "float model", floats)


def signal_judge(task: Task, measure: Measure) -> Judge:
    """Return a judge against the clean signal, or else the float model, or else the input."""
    if (clean := task.truth.signal(task.port)) is not None:
        if not np.isfinite(clean).all():
            raise BitlineError("the clean signal has values that are NaN or infinite")
        return _judge(task, measure, "labels", clean)
    if task.floats is None and reconstructs(task.binary, task.port):
        return reconstruction_judge(task, measure)
    return agreement_judge(task, measure)
