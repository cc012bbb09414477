"""The samples that are held back from training, and the scores of programs on them."""

from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline._program import Program
from bitline.compiler.codegen.host import signature
from bitline.compiler.driver.network import calibration_samples
from bitline.compiler.driver.windows import as_frames
from bitline.compiler.graph.evaluate import evaluate, with_states
from bitline.compiler.quant.error import reference_for
from bitline.data.loading import load_samples
from bitline.data.samples import Samples
from bitline.errors import BitlineError
from bitline.sim.analog import Conditions
from bitline.training.start import Start

_ONE_IN, _MOST_HELD = 10, 512
_CHIPS = 3
_FIRST_SEED = 1000  # so that these are other chips than those which compiling and users try
_LEAST_AGREEMENT = 0.5  # below this, labels are taken to mean something else than the outputs


@dataclass(frozen=True)
class Score:
    """A score is a binary's, on the held-back samples, as the mean over a few chips."""

    output_error: float  # against the float model that training began with
    top1: float | None  # if the data has classes

    def is_better_than(self, other: "Score") -> bool:
        return (self.top1 or 0, -self.output_error) > (other.top1 or 0, -other.output_error)


def read_data(start: Start, data: Any) -> tuple[Samples, Any]:
    """Return the samples and their labels. With `--stream`, the samples are whole windows."""
    data = start.program._opened(data)
    if start.request.reading.stream_axis is not None:
        return calibration_samples(data, start.graph, start.network.graph), None
    return load_samples([signature(port) for port in start.graph.inputs], data)


class Holdout:
    """Frames of a stream are held back from its end, and other samples at random."""

    def __init__(self, start: Start, samples: Samples, labels: Any, age_s: float) -> None:
        if samples.count < _ONE_IN:
            raise BitlineError(
                f"the data has {samples.count} samples, and it takes {_ONE_IN} to hold one back"
            )
        self._start, self._age_s, self.samples = start, age_s, samples
        count = min(samples.count // _ONE_IN, _MOST_HELD)
        # Neighbouring frames are alike, so a random one would hardly be new.
        is_stream = start.program._binary.is_stream or samples.frame_s is not None
        order = np.arange(samples.count)
        order = order if is_stream else np.random.default_rng(0).permutation(order)
        self.used, self.held = np.sort(order[:-count]), np.sort(order[-count:])
        later = (x - int(self.held[0]) for x in samples.starts if is_stream and x > self.held[0])
        values = {name: x[self.held] for name, x in samples.values.items()}
        self._held = Samples(values, count, "stacked", (0, *later))
        report("Running the float model")
        self._floats = evaluate(start.graph, with_states(start.graph, values, self._held.starts))
        self.classes = self._as_classes(labels)

    def _as_classes(self, labels: Any) -> Array | None:
        """Return the labels, if each is a class that the model's one output has a score for."""
        graph = self._start.graph
        shape = graph.outputs[0].node.shape
        if graph.states or len(graph.outputs) > 1 or not 1 < prod(shape) == max(shape, default=0):
            return None
        if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu":
            return None
        if labels.size != self.samples.count or not 0 <= labels.min() <= labels.max() < prod(shape):
            return None
        classes = labels.ravel()
        return classes if self._top1(self._floats, classes) >= _LEAST_AGREEMENT else None

    def _top1(self, outputs: dict[str, Array], classes: Array) -> float:
        (scores,) = outputs.values()
        return float((scores.reshape(len(scores), -1).argmax(axis=1) == classes[self.held]).mean())

    @property
    def float_top1(self) -> float | None:
        return None if self.classes is None else self._top1(self._floats, self.classes)

    def runs(self, most_frames: int) -> tuple[Array, int]:
        """Return the samples at which a run of frames for training may start, and its length."""
        if not self._start.graph.states:
            return self.used, 1
        end = len(self.used)
        streams = list(pairwise([*(x for x in self.samples.starts if x < end), end]))
        frames = min(most_frames, max(stop - first for first, stop in streams))
        return np.concatenate([np.arange(a, b - frames + 1) for a, b in streams]), frames

    def _outputs(self, program: Program, chip: Conditions | None, threads: int) -> dict[str, Array]:
        start = self._start
        if start.request.reading.stream_axis is None:
            return program._run(self._held, chip, threads)
        frames = as_frames(self._held.values, start.graph, start.network.graph)
        lasts = np.array([*frames.starts[1:], frames.count]) - 1
        return {name: y[lasts] for name, y in program._run(frames, chip, threads).items()}

    def score(self, program: Program, threads: int, is_ideal: bool = False) -> Score:
        report("Scoring the program on held-back samples")
        wanted = self._floats
        if self._start.request.reading.stream_axis is not None:  # which gives only the newest rows
            newest = {x.name: [slice(-n, None) for n in x.shape] for x in program._binary.outputs}
            wanted = {name: y[:, *newest[name]] for name, y in wanted.items()}
        reference = reference_for(wanted)
        chips = [Conditions(_FIRST_SEED + n, self._age_s) for n in range(_CHIPS)]
        is_noisy = program._binary.chip.matrix.is_analog and not is_ideal
        runs = [self._outputs(program, chip, threads) for chip in (chips if is_noisy else [None])]
        error = float(np.sqrt(np.mean([reference.error(got) ** 2 for got in runs])))
        if self.classes is None:
            return Score(error, None)
        return Score(error, float(np.mean([self._top1(got, self.classes) for got in runs])))
