"""Samples that calibration data often lacks, and that a model will meet all the same.

They count for the ranges, and the search for precision keeps them right where the chip can. They do
not count for the error that is reported, which is that of the user's data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.nodes import Graph
from bitline.errors import BitlineError

Samples = Mapping[str, Array]
QUIETER = (0.1, 0.01)  # 20 dB and 40 dB down


@dataclass(frozen=True)
class Edges:
    quiet: Samples | None = None  # silence, and perhaps a sample at lower levels
    masked: Samples | None = None  # a sample of which a part is masked

    @property
    def samples(self) -> Samples | None:
        given = [x for x in (self.quiet, self.masked) if x is not None]
        return joined(given) if given else None


def joined(parts: Sequence[Samples]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _is_mask(samples: Array) -> bool:
    """Tell whether an input is ones, or one truth value, as a mask is that hides nothing."""
    is_constant = samples[0].size > 1 and samples.min() == samples.max()
    return bool(is_constant and (samples.dtype == bool or samples.max() == 1))


def at_level(data: Samples, gain: float) -> dict[str, Array]:
    """Return the first sample with its real inputs times `gain`. A gain of 0 gives silence."""
    sample = {name: x[:1] for name, x in data.items()}
    for name, x in data.items():
        if x.dtype.kind == "f" and not _is_mask(x):
            sample[name] = np.nan_to_num(x[:1]) * np.float32(gain)  # a mask may hold -inf
    return sample


def half_masked(data: Samples) -> dict[str, Array] | None:
    """Return the first sample with the second half of each idle mask set, if there is one."""
    sample = {name: x[:1].copy() for name, x in data.items()}
    masks = [sample[name] for name, x in data.items() if _is_mask(x)]
    if not masks or len(masks) == len(sample):
        return None
    for mask in masks:
        axis = max(axis for axis, length in enumerate(mask.shape) if length > 1)
        along = np.moveaxis(mask, axis, 0)  # a view
        along[len(along) // 2 :] = not mask.flat[0]
    return sample


def where_defined(graph: Graph, samples: Sequence[Samples | None]) -> Samples | None:
    """Return those of the samples for which the float model runs and gives no NaN or infinity."""

    def is_defined(sample: Samples) -> bool:
        try:
            outputs = evaluate(graph, sample).values()
        except BitlineError:  # an input that looked like a mask was none
            return False
        return all(y.dtype == object or np.isfinite(y).all() for y in outputs)

    kept = [sample for sample in samples if sample is not None and is_defined(sample)]
    return joined(kept) if kept else None
