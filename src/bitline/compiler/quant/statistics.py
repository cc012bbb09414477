"""What calibration sees of each tensor, gathered in one pass over the samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bitline._base.cores import usable_cores
from bitline._base.progress import track
from bitline._base.threads import side_by_side
from bitline._base.types import Array
from bitline.compiler.graph.abridged import abridged_trace
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.evaluate import chunks, evaluate, trace, with_states
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.quant.edges import Edges
from bitline.compiler.quant.feedback import Moments, block_length, moments
from bitline.compiler.quant.fixed import INFINITE
from bitline.compiler.quant.groups import is_sum, keeps_format, pools_channels, probes
from bitline.compiler.quant.privacy import ENOUGH_TO_HIDE_AMONG, count_distinct, is_scarce
from bitline.compiler.quant.samples import made_up, with_likely_states

# A bin is a float's sign, exponent and first four fraction bits, so no range is needed beforehand.
_BIN_SHIFT = 19
_BINS = 1 << (32 - _BIN_SHIFT)
with np.errstate(invalid="ignore"):
    _CENTRES = (
        ((np.arange(_BINS, dtype=np.uint32) << _BIN_SHIFT) + (1 << (_BIN_SHIFT - 1)))
        .view(np.float32)
        .astype(np.float64)
    )
# Silence may stretch a range by this much. Beyond that it saturates, as one over an epsilon must.
_SILENCE_REACH = 64
_MOST_THREADS = 4  # each has a chunk of samples in memory


@dataclass(frozen=True, eq=False)
class TensorStats:
    """A tensor's finite values. The ends include 0, and are by channel for a layer or a sum.

    Each end has two rows: that of all the samples, and what it is without the sample that set it.
    The gap between them tells how far a new sample may go.
    """

    lows: Array
    highs: Array
    bins: Array  # those in use
    counts: Array
    infinite: bool

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())

    @property
    def nonzero(self) -> int:
        """Return how many values were not 0, which is on every grid and so is never rounded."""
        return int(self.counts[self.bins % (_BINS // 2) > 0].sum())

    def __add__(self, other: "TensorStats") -> "TensorStats":
        """Return the statistics of both sets of samples."""
        counts = np.zeros(_BINS, np.int64)
        for stats in self, other:
            counts[stats.bins] += stats.counts
        lows, highs = np.vstack([self.lows, other.lows]), np.vstack([self.highs, other.highs])
        return _stats(lows, highs, counts, self.infinite or other.infinite)

    def histogram(self) -> tuple[Array, Array]:
        """Return the values in rising order, and how often each was seen."""
        values = np.clip(_CENTRES[self.bins], self.low, self.high)
        order = np.argsort(values, kind="stable")
        return values[order], self.counts[order]


def _two_highest(rows: Array) -> Array:
    return np.sort(np.pad(rows, ((2, 0), (0, 0))), axis=0)[:-3:-1]


def summarise(value: Array, by_channel: bool = False) -> TensorStats:
    """Return the statistics of `value`, whose first axis is the samples."""
    channels = value.shape[-1] if by_channel and value.size and value.ndim > 1 else 1
    rows = np.ascontiguousarray(value, np.float32).reshape(len(value), -1, channels)
    lows, highs = rows.min(1, initial=0), rows.max(1, initial=0)
    infinite = False
    if not max(-lows.min(), highs.max()) < INFINITE:  # NaN comes here too
        infinite = bool((np.abs(rows) >= INFINITE).any())
        rows = np.where(np.abs(rows) < INFINITE, rows, np.float32(0))
        lows, highs = rows.min(1, initial=0), rows.max(1, initial=0)
    counts = np.bincount(rows.ravel().view(np.uint32) >> _BIN_SHIFT, minlength=_BINS)
    return _stats(lows, highs, counts, infinite)


def _stats(lows: Array, highs: Array, counts: Array, infinite: bool) -> TensorStats:
    bins = np.flatnonzero(counts)
    return TensorStats(-_two_highest(-lows), _two_highest(highs), bins, counts[bins], infinite)


def _by_channel(node: Node) -> bool:
    return isinstance(node.op, Contract | Reduce) or is_sum(node)


def _add(totals: dict[Node, Any], node: Node, more: Any) -> None:
    totals[node] = totals[node] + more if node in totals else more


@dataclass
class _Tally:
    """This is what some samples have shown. Each part is a sum, so tallies can be added up."""

    seen: dict[Node, TensorStats] = field(default_factory=dict)
    means: dict[Node, Array] = field(default_factory=dict)
    powers: dict[Node, float] = field(default_factory=dict)
    moments: dict[Node, Moments] = field(default_factory=dict)
    results: dict[Node, list[Array]] = field(default_factory=dict)  # one array for each chunk

    def include(self, other: "_Tally") -> None:
        for name, parts in vars(other).items():
            for node, part in parts.items():
                _add(getattr(self, name), node, part)

    def correlate(self, user: Node, value: Array, share: float, seed: int) -> None:
        """Take the input of a Contract, which holds `share` of all the samples."""
        assert isinstance(user.op, Contract)
        w = user.inputs[1]
        if w.is_constant and not w.grid and block_length(w.shape):
            new = moments(user.op, w.shape, value, share, seed)
            if np.isfinite(new.products).all():
                _add(self.moments, w, new)

    def average(self, node: Node, value: Array, share: float, with_power: bool) -> None:
        if not np.abs(value).max() < INFINITE:
            value = np.where(np.abs(value) < INFINITE, value, np.float32(0))
        self.means[node] = value.mean(0) * np.float32(share)
        if with_power:
            self.powers[node] = float(np.mean(np.square(value, dtype=np.float64))) * share


@dataclass
class Calibration:
    """Statistics of a float graph. Nothing runs until one is asked for."""

    graph: Graph
    data: Mapping[str, Array] | None  # with the states that the float model has in each frame
    unranged: frozenset[Node] = frozenset()  # nobody will ask for their ranges
    edges: Edges = field(default_factory=Edges)  # samples that count for the ranges alone
    frames: Mapping[str, Array] | None = None  # for a program that streams the graph's windows
    _tally: _Tally = field(default_factory=_Tally)

    @property
    def has_run(self) -> bool:
        return bool(self._tally.seen)

    @cached_property
    def samples(self) -> Mapping[str, Array]:
        if self.data is None:
            return with_states(self.graph, made_up(self.graph))
        return with_likely_states(self.graph, self.data)

    @cached_property
    def _distinct_samples(self) -> int:
        return count_distinct(self.samples)

    def would_reveal(self, node: Node, enough: int = ENOUGH_TO_HIDE_AMONG) -> bool:
        """Tell whether a figure for each of a node's channels would give away a user's sample."""
        shape = self.graph.steps(node), *node.shape
        return self.data is not None and is_scarce(self._distinct_samples, shape, enough)

    def seen(self, node: Node) -> TensorStats:
        while keeps_format(node) and not pools_channels(node):
            node = node.inputs[0]
        if node.is_constant:
            return summarise(node.data[None])
        self._run()
        return self._tally.seen[node]

    def mean(self, node: Node) -> Array | None:
        """Return the mean sample of a Contract's input, unless the samples are made up."""
        if self.data is not None:
            self._run()
        return self._tally.means.get(node)

    def moments(self, weights: Node) -> Moments | None:
        """Return the moments of the inputs that these weights meet, if the samples are real."""
        if self.data is not None:
            self._run()
        return self._tally.moments.get(weights)

    def variance(self, node: Node) -> float:
        """Return how a probe's elements vary over the samples, or their power if they do not."""
        self._run()
        power = self._tally.powers[node]
        variance = power - float(np.mean(np.square(self._tally.means[node], dtype=np.float64)))
        return variance if variance > power * 1e-5 else power

    def outputs(self) -> dict[str, Array]:
        """Return the float outputs for the user's data, except any whose shape varies."""
        assert self.data is not None
        ports = [port for port in self.graph.outputs if -1 not in port.node.shape]
        if self.has_run and self.samples is self.data:  # states that were fed make others
            return {port.name: np.concatenate(self._tally.results[port.node]) for port in ports}
        return evaluate(replace(self.graph, outputs=tuple(ports)), self.data)

    def _tally_of(self, chunk: Mapping[str, Array], total: int, seed: int) -> _Tally:
        graph, tally = self.graph, _Tally()
        judged = set(probes(graph))
        count = max((len(x) for x in chunk.values()), default=1)
        for node, value in (abridged_trace if self.data is None else trace)(graph, chunk):
            if node in graph.results and -1 not in node.shape:
                tally.results[node] = [np.broadcast_to(value, (count, *node.shape))]
            if node.dtype != "float32" or node.is_constant or isinstance(node.op, Host):
                continue
            if value.dtype == object:  # its length depends on the data
                value = np.concatenate([np.ravel(sample) for sample in value])[None]
            if node not in self.unranged and (not keeps_format(node) or pools_channels(node)):
                tally.seen[node] = summarise(value, _by_channel(node))
            layers = [
                user
                for user in graph.users[node]
                if isinstance(user.op, Contract) and user.inputs[0] is node
            ]
            if self.data is not None and value.size and (layers or node in judged):
                tally.average(node, value, count / total, node in judged)
                for layer in layers:
                    tally.correlate(layer, value, count / total, seed)
        return tally

    def _run(self) -> None:
        """Run all samples through the float graph, once, and gather every statistic."""
        if self.has_run:
            return
        parts = chunks(self.graph, self.samples)
        total = max((len(x) for x in self.samples.values()), default=1)
        # A user's operator on the host may not expect to be called from two threads.
        has_host = any(isinstance(node.op, Host) for node in self.graph.nodes)
        threads = 1 if has_host else min(usable_cores(), len(parts), _MOST_THREADS)
        tallies = side_by_side(
            lambda seed: self._tally_of(parts[seed], total, seed), range(len(parts)), threads
        )
        self._tally = _Tally()
        for _, tally in zip(track("Calibrating", parts), tallies, strict=True):
            self._tally.include(tally)
        if self.edges.quiet is not None:
            self._stretch_ranges(self.edges.quiet, _SILENCE_REACH)
        if self.edges.masked is not None:
            self._stretch_ranges(self.edges.masked, None)

    def _stretch_ranges(self, samples: Mapping[str, Array], most_factor: float | None) -> None:
        """Let more samples count for the ranges, which may grow by no more than `most_factor`."""
        for node, value in trace(self.graph, samples):
            if node in self._tally.seen and value.dtype != object:
                seen = self._tally.seen[node]
                if most_factor is not None:
                    most = most_factor * max(-seen.low, seen.high)
                    value = np.clip(np.where(np.abs(value) < INFINITE, value, 0), -most, most)
                self._tally.seen[node] = seen + summarise(value, _by_channel(node))
