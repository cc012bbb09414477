"""The error that one way of laying out a pass's weights would add to the model's outputs."""

from functools import cache
from math import exp, pi, sqrt

import numpy as np

from bitline.compiler.analog import trial
from bitline.compiler.analog.fit import HIGH_ONE_IN, fit_dac
from bitline.compiler.analog.inputs import Inputs
from bitline.compiler.analog.sensitivity import Sensitivity, powers_by_input
from bitline.compiler.analog.wires import wire_variance
from bitline.compiler.graph.nodes import Node
from bitline.compiler.plan.switches import Switches
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

_UNRELATED = 2  # the squared distance of outputs that have nothing to do with the right ones
_MOST_GAIN_ERROR = 0.03  # that a trim leaves, since it distrusts probes that say little


class Estimate:
    """This estimates one pass's error at the model's outputs, for any layout of its weights."""

    def __init__(
        self, matrix: Matrix, node: Node, seen: Inputs, sensitivity: Sensitivity, switches: Switches
    ) -> None:
        self.matrix, self.seen, self.sensitivity = matrix, seen, sensitivity
        self.trim = bool(switches.flag("trim", node.name, True))
        self.compensates = bool(switches.flag("compensate", node.name, True))
        weights = node.inputs[1].data
        self.depth = weights[0, 0].size
        self._blocks = trial.blocks_of(matrix, weights, seen)
        self._cells = cache(self._try_cells)
        self._converters = cache(self._try_converters)
        self._left = cache(self._try_split)
        self._at_mean = cache(self._powers_at_mean)

    def _try_cells(self, high_bit: bool) -> trial.CellErrors:
        tried = [trial.cell_errors(self.matrix, block, high_bit) for block in self._blocks]
        return trial.CellErrors(*np.mean(tried, axis=0).tolist())

    def _try_converters(self, signs: int, down: int, high_bit: bool) -> trial.ConverterErrors:
        layout = signs, down, high_bit, self.trim
        tried = [trial.converter_errors(self.matrix, x, *layout) for x in self._blocks]
        return trial.ConverterErrors(*np.mean(tried, axis=0).tolist())

    def _try_split(self, signs: int, high_bit: bool) -> float:
        """Return the share of the inputs' power that goes into the rows."""
        if not high_bit:
            return 1.0
        return float(np.mean([trial.power_left(self.matrix, x, signs) for x in self._blocks]))

    def _powers_at_mean(self, signs: int) -> tuple[float, float]:
        """Return the power with which a probe drives a column, and that of the mean input."""
        matrix, seen = self.matrix, self.seen
        probes = powers_by_input(matrix, seen, signs).take(seen.probes).mean()
        mean = np.square(seen.mean - fit_dac(matrix, seen, signs, False).zero).mean()
        return float(probes * self.depth), float(mean * self.depth)

    def _of_wires(self, rect: Rect) -> float:
        """Return the variance that the wires leave in a weight. Copies do not average it out."""
        if not self.matrix.device.wire_ohms:
            return 0.0
        age_s, blocks = trial.planned_age_s(self.matrix), self._blocks
        each = [
            wire_variance(self.matrix, x.weights, rect, age_s, self.compensates) for x in blocks
        ]
        return float(np.mean(each))

    def terms(self, rect: Rect, high_bit: bool) -> float:
        """Return the share of the products that are digital."""
        splits_inputs = self._left(rect.signs, high_bit) < 1
        return self._cells(high_bit).terms + (1 / HIGH_ONE_IN if splits_inputs else 0.0)

    def variance(self, rect: Rect, high_bit: bool, sets: int = 1) -> float:
        """Return the error's variance, over that of the outputs, for rectangles like this one.

        The layer's points are shared among so many `sets` of cells, each with errors of its own.
        """
        cells, reach = self._cells(high_bit), self.sensitivity
        converters = self._converters(rect.signs, rect.down, high_bit)
        share = self._left(rect.signs, high_bit) * converters.kept / (rect.down * rect.across)
        empty_rows = max(rect.rows / self.depth - 1, 0)
        lasting = (cells.lasting + cells.lasting_at_zero * empty_rows) * share
        lasting += self._of_wires(rect)
        read = cells.read * share
        probe_power, mean_power = self._at_mean(rect.signs)
        # The trim's gain makes up for drift, and so enlarges what the ADC adds.
        depth = self.depth * (1 + empty_rows) / cells.drift**2
        rounding = converters.rounding * depth
        # Copies side by side round alike, unless their own errors reach a good part of a step.
        own = (lasting + read) * rect.across * probe_power
        alike = exp(-4 * pi**2 * own / (12 * rounding)) if rounding else 0.0
        rounding *= alike + (1 - alike) / rect.across
        steady = converters.noise * depth / rect.across + converters.dac * cells.power * self.depth
        steady += converters.bends * self.depth

        shares, powers = reach.reads[rect.signs]
        of_cells = reach.cells / sets + reach.cells_apart * (1 - 1 / sets)
        total = lasting * of_cells + read * powers.sum() + steady * shares.sum()
        # A current that is less than a step is lost, but no more than that is.
        total += np.minimum(rounding * shares, cells.power * powers).sum()
        if not self.trim:
            untrimmed = lasting * mean_power * reach.offsets + (1 - cells.drift) ** 2 * reach.gains
            return float(total + untrimmed)
        of_a_probe = read * probe_power + rounding + steady
        total += of_a_probe / len(self.seen.probes) * reach.offsets
        total += min(of_a_probe * reach.trimmed_gains, _MOST_GAIN_ERROR**2 * reach.gains)
        return float(total)

    def distance(self, variance: float) -> float:
        """Return how far such an error takes the outputs from an ideal chip's.

        Even a small error makes later layers round the other way, here and there. At worst, the two
        chips' roundings have nothing in common.
        """
        later = self.sensitivity.later_rounding
        total = variance + min(2 * later, 2 * sqrt(2 * later * variance))
        return sqrt(total / (1 + total / _UNRELATED) if self.sensitivity.saturates else total)
