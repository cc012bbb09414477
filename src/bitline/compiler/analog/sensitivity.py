"""How much of an error in each pass's arrays reaches the model's outputs, to first order.

A backward pass from random signs at the outputs gives the gradient at each sum. It is weighed
together with the inputs of that same sum, since a model may care most where its inputs are faint.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitline._base.progress import track
from bitline._base.types import Array
from bitline.compiler.analog.fit import fit_dac
from bitline.compiler.analog.inputs import Inputs, InputsKey, inputs_key, patches
from bitline.compiler.analog.outlets import ends_in_probabilities, gradient_sizes
from bitline.compiler.analog.passes import Pass
from bitline.compiler.graph.evaluate import trace
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.quant.groups import keeps_format
from bitline.compiler.quant.sensitivity import backwards, sample_parts, with_later_frames
from bitline.compiler.quant.statistics import Calibration
from bitline.hardware.analog import converters
from bitline.hardware.chip.schema import Matrix

_WORK = 8e9  # multiplications in all, which sets how many samples a large model gets
_MOST_SAMPLES, _MOST_FRAMES = 128, 512
_CHUNKS = 8  # of the samples, whose sums are squared apart so that the estimate scatters less
_OCTAVES = 40  # of the power that drives an array


def _histograms() -> dict[int, Array]:
    return {signs: np.zeros((2, _OCTAVES)) for signs in (1, 2)}


@dataclass
class Sensitivity:
    """Shares of the outputs' variance, for errors as large as each column's largest weight."""

    cells: float = 0  # for an error in each cell, less what a trim's gain and offset remove
    cells_apart: float = 0  # likewise, if each point of an image had cells of its own
    offsets: float = 0  # for an offset of each column, as from one step of one input
    gains: float = 0  # for an error of 100% in each column's gain
    trimmed_gains: float = 0  # for those that a trim makes of such errors in its readings
    # For errors that differ with each read, by the rows that an input has. Each holds, for each
    # octave of the power that drives the array, the share and the share times that power.
    reads: dict[int, Array] = field(default_factory=_histograms)
    later_rounding: float = 0  # what rounding to bytes adds from this layer on
    saturates: bool = False  # the outputs are probabilities, and so can be only so far off


def powers_by_input(matrix: Matrix, seen: Inputs, signs: int) -> Array:
    """Return the power that each byte drives in all steps. Negative ones index from the end."""
    drive = fit_dac(matrix, seen, signs, amplify=False)
    values = np.arange(256).astype(seen.vectors.dtype)[:, None]
    steps = converters.input_steps(matrix, drive.codes(matrix, values))
    worths = 4.0 ** (matrix.input_bits * np.arange(len(steps)))
    return np.asarray(worths @ np.square(steps).sum(axis=2) / drive.gain**2, np.float32)


class _Gatherer:
    """This adds up one pass's Sensitivity, chunk by chunk."""

    def __init__(self, one: Pass, seen: Inputs, matrix: Matrix) -> None:
        self.node, self.total = one.node, Sensitivity()
        groups, columns = one.node.inputs[1].shape[:2]
        weights = one.node.inputs[1].data.reshape(groups, columns, -1).astype(np.float32)
        largest = np.maximum(np.abs(weights).max(axis=2), 1)
        self.units = one.units.reshape(groups, columns) * largest
        self.weights = weights / largest[..., None]
        self.powers = {signs: powers_by_input(matrix, seen, signs) for signs in (1, 2)}
        known = seen.probes.reshape(len(seen.probes), groups, -1).swapaxes(0, 1).astype(np.float32)
        self.mean = known.mean(axis=1, keepdims=True)
        self.known = known - self.mean  # [groups, probes, depth]

    def add(self, x: Array, gradient: Array) -> None:
        """Take the inputs of some samples, and the gradient at the layer's real results."""
        total, (groups, columns, depth) = self.total, self.weights.shape
        rows = patches(self.node, x).reshape(-1, groups, depth).swapaxes(0, 1)
        g = (gradient.reshape(-1, groups, columns) * self.units).transpose(1, 2, 0)
        centred = rows - self.mean
        at_cells = g @ centred  # [groups, columns, depth]
        along = np.einsum("gck,gck->gc", at_cells, self.weights)
        read = self.weights @ self.known.swapaxes(1, 2)  # what the trim expects of each probe
        power = np.maximum(np.square(read).sum(axis=2), 1e-3)
        at_cells -= (read * (along / power)[..., None]) @ self.known
        total.cells += float(np.vdot(at_cells, at_cells))
        total.offsets += float(np.square(g.sum(axis=2)).sum())
        total.gains += float(np.square(along).sum())
        total.trimmed_gains += float((np.square(along) / power).sum())
        shares = np.square(g).sum(axis=1).ravel()
        total.cells_apart += float(shares @ np.einsum("gpk,gpk->gp", centred, centred).ravel())
        for signs, table in self.powers.items():
            driven = table.take(rows).sum(axis=2).ravel()
            octaves = np.log2(1 + driven).astype(int).clip(0, _OCTAVES - 1)
            for row, values in zip(total.reads[signs], (shares, shares * driven)):
                row += np.bincount(octaves, values, _OCTAVES)


def _parts(graph: Graph, samples: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Return samples in parts that fit memory. A stream's frames stay consecutive."""
    if not graph.states:
        return sample_parts(graph, samples, _MOST_SAMPLES, _WORK)
    count = sum(map(_count, sample_parts(graph, samples, _MOST_FRAMES, _WORK)))
    return sample_parts(graph, {name: x[:count] for name, x in samples.items()}, count, _WORK)


def _count(part: Mapping[str, Array]) -> int:
    return max(map(len, part.values()))


def _signs(shape: tuple[int, ...], size: Array | float, random: np.random.Generator) -> Array:
    return np.asarray(random.choice(np.asarray([-1, 1], np.float32), shape) * size, np.float32)


def _squares(x: Array, samples: int) -> Array:
    """Return each sample's sum of squares. In a scan, a sample has a row for each step."""
    return np.asarray(np.square(x).reshape(samples, -1).sum(axis=1, dtype=np.float64))


def _rounding(node: Node, integer: Graph, gradient: Array, samples: int) -> Array:
    """Return what rounding a node to its bytes adds to the outputs, for each sample."""
    twin = integer.by_name.get(node.name)
    if twin is None or twin.grid is None or twin.dtype != "int8" or keeps_format(node):
        return np.zeros(samples)
    steps = np.asarray(twin.grid.scale, np.float32).squeeze()
    return _squares(gradient * steps, samples) / 12


def _stirred(rounding: Array, gradient: Array) -> float:
    """Return as much of the later rounding as a layer's errors can turn the other way.

    They cannot in a sample where they hardly reach the outputs, as at the flat ends of a sigmoid.
    """
    reach = _squares(gradient, len(rounding))
    return float(np.sqrt(rounding * reach).sum() ** 2 / (reach.sum() or 1))


def _gradients(
    graph: Graph, values: Mapping[Node, Array], sizes: Mapping[Node, Array], seed: int
) -> Iterator[tuple[Node, Array]]:
    """Yield the gradient at each node before its clamp, the last node first."""
    random = np.random.default_rng(seed)
    pending = {node: _signs(values[node].shape, size, random) for node, size in sizes.items()}
    for node, g in backwards(graph, values, with_later_frames(graph, values, pending)):
        passed = (values[node] > node.clamp[0]) & (values[node] < node.clamp[1])
        yield node, np.nan_to_num(g * passed, posinf=0, neginf=0)


def sensitivities(
    calibration: Calibration,
    integer: Graph,
    passes: Sequence[Pass],
    inputs: Mapping[InputsKey, Inputs],
    matrix: Matrix,
) -> dict[Node, Sensitivity]:
    """Return the Sensitivity of each pass, by its node.

    A layer that no gradient reaches, as before a host segment, is judged by its own results.
    """
    if calibration.data is None:  # made-up samples give no means and variances by themselves
        calibration = Calibration(calibration.graph, calibration.samples)
    graph = calibration.graph
    gatherers: dict[Node, list[_Gatherer]] = {}
    saturates = ends_in_probabilities(calibration)
    for one in passes:
        gatherer = _Gatherer(one, inputs[inputs_key(one.node)], matrix)
        gatherer.total.saturates = saturates
        gatherers.setdefault(one.layer, []).append(gatherer)
    read = {one.node.inputs[0] for one in passes}
    parts = _parts(graph, calibration.samples) if graph.inputs else []
    samples = sum(map(_count, parts))
    chunks = max(_CHUNKS // max(len(parts), 1), 1)

    def gather(layer: Node, g: Array, bytes_in: Mapping[Node, Array], rounding: float) -> None:
        for gatherer in gatherers[layer]:
            gatherer.total.later_rounding += rounding
            x = bytes_in[gatherer.node.inputs[0]]
            for rows in np.array_split(np.arange(len(x)), min(chunks, len(x))):
                gatherer.add(x[rows], g[rows])

    for seed, part in enumerate(track("Measuring each layer's sensitivity", parts)):
        with np.errstate(all="ignore"):
            values = dict(trace(graph, part))
            bytes_in = {node: x for node, x in trace(integer, part) if node in read}
            unreached, rounding = dict.fromkeys(gatherers), np.zeros(1)
            sizes = gradient_sizes(calibration, values, samples)
            for node, g in _gradients(graph, values, sizes, seed):
                rounding = rounding + _rounding(node, integer, g, len(g) // graph.steps(node))
                if node in gatherers and g.any():
                    del unreached[node]
                    gather(node, g, bytes_in, _stirred(rounding, g))
            for node in unreached:
                y = np.nan_to_num(values[node], posinf=0, neginf=0)
                size = (float(y.var() or 1) * y.size * len(parts)) ** -0.5
                gather(node, _signs(y.shape, size, np.random.default_rng(seed)), bytes_in, 0.0)
    return {x.node: x.total for its in gatherers.values() for x in its}
