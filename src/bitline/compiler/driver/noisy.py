"""Running a program on noisy chips, to measure its outputs' error and to find where it arises."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import sqrt

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.compiler.analog.trial import planned_age_s
from bitline.compiler.debug import Debug
from bitline.compiler.driver.confine import Compiled
from bitline.compiler.driver.network import Network
from bitline.compiler.driver.windows import as_frames
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.quant.error import Reference, reference_for
from bitline.compiler.quant.sensitivity import sample_work
from bitline.data.samples import Samples
from bitline.hardware.analog.devices import Source, sources_of
from bitline.hardware.chip.schema import Matrix
from bitline.sim.analog import Conditions

Run = Callable[[Samples, Conditions | None], Mapping[str, Array]]  # on an ideal chip for None
Execute = Callable[[Compiled], Run]  # it loads a program's bytes

# Work is counted in multiplications, so that a compile does not depend on the clock.
_WORK, _WORK_OF_ALL_CHIPS = 1e11, 6e9
_LEAST_SAMPLES, _MOST_SAMPLES, _MOST_CHIPS = 4, 512, 3
_MOST_LAYERS_ALONE = 16


@dataclass(frozen=True)
class Exam:
    """An exam is some of the calibration data, with the float model's outputs for it."""

    samples: Samples
    reference: Reference
    chips: Sequence[Conditions]
    judged: Array | None = None  # with `--stream`, the frames that end a window
    work: float = 0  # of one run on one chip

    @property
    def is_dear(self) -> bool:
        """Tell whether even the fewest samples take more work than a measurement should."""
        return self.work > _WORK

    def affords_alone(self, layers: int) -> bool:
        """Tell whether a compile can afford a run for each of so many layers."""
        return layers <= _MOST_LAYERS_ALONE and layers * self.work <= 2 * _WORK

    def outputs(self, got: Mapping[str, Array]) -> Mapping[str, Array]:
        return got if self.judged is None else {name: y[self.judged] for name, y in got.items()}


def _noisy_work(graph: Graph, matrix: Matrix) -> int:
    """Return the work of one sample, whose products are read for each slice and input step."""
    macs = sum(node.macs * graph.steps(node) for node in graph.nodes)
    return max(sample_work(graph) + macs * (matrix.slices * matrix.input_steps - 1), 1)


def _picks(graph: Graph, work: int, total: int) -> tuple[Array, int]:
    """Return the samples that a measurement can afford, and on how many chips."""
    count = min(int(np.clip(_WORK / work, _LEAST_SAMPLES, _MOST_SAMPLES)), total)
    chips = int(np.clip(_WORK_OF_ALL_CHIPS / (work * count), 1, _MOST_CHIPS))
    if graph.states:  # whose frames must stay consecutive, and run slowly since they go one by one
        return np.arange(count), 1
    return np.arange(count) * total // count, chips


def _exam(network: Network, picks: Array, chips: Sequence[Conditions]) -> Exam | None:
    calibration = network.quantized.calibration
    assert calibration.data is not None
    data, wanted = {name: x[picks] for name, x in calibration.data.items()}, calibration.outputs()
    if network.reading.stream_axis is None:
        starts = tuple(x for x in network.quantized.ladder.starts if x < len(picks))
        samples, judged = Samples(data, len(picks), "stacked", starts), None
    else:
        samples = as_frames(data, calibration.graph, network.graph)
        judged = np.array([*samples.starts[1:], samples.count]) - 1
        shapes = {port.name: port.node.shape for port in network.graph.outputs}
        wanted = {
            name: y[:, *(slice(-n, None) for n in shapes[name])] for name, y in wanted.items()
        }
    reference = reference_for(wanted).pick(picks)
    return Exam(samples, reference, chips, judged) if reference.outputs else None


def _sample_count(network: Network) -> int:
    data = network.quantized.calibration.data
    return 0 if data is None else max(map(len, data.values()), default=1)


def whole_exam(network: Network) -> Exam | None:
    """Return an exam on all the data, or None if there is none, or no output to compare."""
    total = _sample_count(network)
    return _exam(network, np.arange(total), ()) if total else None


def exam_for(network: Network, matrix: Matrix) -> Exam | None:
    """Return an exam on as many samples and noisy chips as a compile can afford."""
    if not (total := _sample_count(network)):
        return None
    graph = network.quantized.calibration.graph
    work = _noisy_work(graph, matrix)
    picks, chips = _picks(graph, work, total)
    exam = _exam(network, picks, [Conditions(n, planned_age_s(matrix)) for n in range(chips)])
    return exam and replace(exam, work=work * len(picks))


def remembering(execute: Execute) -> Execute:
    """Return an `execute` that does not load the same program twice in a row."""
    last: list[tuple[Compiled, Run]] = []

    def load(compiled: Compiled) -> Run:
        if not last or last[0][0] is not compiled:
            last[:] = [(compiled, execute(compiled))]
        return last[0][1]

    return load


class Examined:
    """This is a program that is loaded for an exam."""

    def __init__(self, compiled: Compiled, exam: Exam, execute: Execute) -> None:
        self.compiled, self.exam, run = compiled, exam, execute(compiled)
        self._outputs = cache(lambda chip: exam.outputs(run(exam.samples, chip)))

    def _error_on(self, chip: Conditions | None) -> float:
        return self.exam.reference.error(self._outputs(chip))

    def _with_only(self, layer: str, chip: Conditions) -> Conditions:
        binary, blobs = self.compiled
        return replace(chip, layers=frozenset([Debug(blobs, binary).info.layer_names.index(layer)]))

    def distance(self, layer: str | None = None) -> float:
        """Return how far the noisy outputs are from the ideal ones, as `--explain` measures it.

        If a layer is named, it alone errs.
        """
        chips = [self._with_only(layer, x) for x in self.exam.chips] if layer else self.exam.chips
        squares = []
        for name in self.exam.reference.outputs:
            ideal = self._outputs(None)[name].astype(np.float64)
            noisy = np.array([self._outputs(chip)[name] for chip in chips])
            if 0 < (variance := ideal.var(axis=0).mean()) < np.inf:
                squares.append(np.square(noisy - ideal).mean() / variance)
        return sqrt(max(squares, default=0))

    def ideal_error(self) -> float:
        return self._error_on(None)

    def noisy_error(self) -> float:
        """Return the error of the worst output, as a root mean square over the chips."""
        report("Measuring the outputs on noisy chips")
        return sqrt(np.mean(np.square([self._error_on(chip) for chip in self.exam.chips])))

    def worst_of(self, layers: Sequence[str]) -> tuple[str, Source]:
        """Return the layer whose errors alone do most harm, and their worst source."""
        report("Finding the layer that errs most")
        binary, first = self.compiled[0], self.exam.chips[0]
        alone = {x: self._with_only(x, first) for x in layers}
        layer = max(alone, key=lambda name: self._error_on(alone[name]))
        sources: list[Source] = [*sources_of(binary.chip.matrix.device, first.age_s), "converters"]
        chips = {x: replace(alone[layer], sources=frozenset([x])) for x in sources}
        return layer, max(chips, key=lambda source: self._error_on(chips[source]))
