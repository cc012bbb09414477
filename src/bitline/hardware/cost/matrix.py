"""What every kind of matrix unit answers, and what the kinds with arrays of cells share.

A product multiplies `vectors` inputs of length `depth` by `columns` columns of weights, once for
each of `groups` groups. A pass is one vector going through one array.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.cost.activity import STATED, Activity
from bitline.hardware.cost.sizes import Sizes, ceil_div

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Area, Matrix


class PassEnergy(NamedTuple):
    """The picojoules of a pass, by part."""

    cells: Array
    drivers: Array
    adc: Array


@dataclass(frozen=True)
class MatrixUnit(ABC):
    """One core's matrix unit. A new kind is a subclass in a file of its own, listed in `kinds`."""

    matrix: Matrix

    holds_weights: ClassVar[bool]  # in arrays of cells; if not, they stream from `shared`
    is_analog: ClassVar[bool] = False  # it sums currents, through DACs and ADCs, with errors

    @property
    def can_rewrite(self) -> bool:
        """Whether its arrays of cells can be written while a program runs."""
        return False

    @property
    def work_arrays(self) -> int:
        """The last arrays of a core, into which a product of two activations can write one."""
        return 0

    @property
    def result_delay_cycles(self) -> int:
        """The cycles by which a product's result comes after the unit is free again."""
        return 0

    @abstractmethod
    def peak_macs(self) -> float:
        """Return the most multiply-accumulates that it can do in one cycle."""

    @abstractmethod
    def streamed_cycles(self, groups: Sizes, vectors: Sizes, depth: Sizes, columns: Sizes) -> Array:
        """Return the cycles of a product whose weights come from `shared`."""

    @abstractmethod
    def streamed_energy(self, vectors: Sizes, weights: Sizes, activity: Activity = STATED) -> Array:
        """Return the picojoules of a product whose weights come from `shared`."""

    @abstractmethod
    def area_um2(self, area: Area) -> dict[str, float]:
        """Return the unit's area by part, with its drivers and converters."""

    def streamed_read_bytes(
        self, groups: Sizes, vectors: Sizes, depth: Sizes, columns: Sizes
    ) -> Array:
        """Return the bytes that it reads: the weights, and the inputs for each tile of columns."""
        width = self.matrix.weights_per_row * max(self.work_arrays, 1)
        return np.asarray(groups * depth * (columns + vectors * ceil_div(columns, width)))

    def conversions(self, columns: Sizes) -> Array:
        """Return the conversions that one input step takes, for so many weights of a row."""
        return np.zeros_like(columns)

    def step_cycles(self) -> int:
        """Return the cycles in which an array is read for one step of its inputs."""
        return self.matrix.read_cycles

    def pass_cycles(self, columns: Sizes, rows: Sizes | None = None) -> Array:
        """Return the cycles of a pass through so many rows, or through all of an array's.

        Groups of rows take turns. Within a group, one step is converted while the next is read.
        """
        matrix = self.matrix
        groups = self.row_groups(matrix.rows if rows is None else rows)
        convert = ceil_div(self.conversions(columns), matrix.adc.count) * matrix.adc.cycles
        overlapped = (matrix.input_steps - 1) * np.maximum(matrix.read_cycles, convert)
        return np.asarray(groups * (matrix.read_cycles + overlapped + convert))

    def row_groups(self, rows: Sizes) -> Array:
        """Return the groups in which so many rows are read, one after another."""
        return ceil_div(rows, self.matrix.rows_summed)

    def cell_energy(self, activity: Activity) -> Array:
        """Return the picojoules of one cell for one step, or of a systolic array's multiplier."""
        matrix = self.matrix
        by_inputs = (1 - matrix.weight_share) * activity.inputs / STATED.inputs
        by_products = matrix.weight_share * activity.products / STATED.products
        following = matrix.input_share * (by_inputs + by_products)
        return np.asarray(matrix.cell_pj * (1 - matrix.input_share + following))

    def driver_energy(self, activity: Activity) -> Array:
        """Return the picojoules of one row's DAC and driver for one step."""
        share = self.matrix.driver_share
        following = share * activity.inputs / STATED.inputs
        return np.asarray(self.matrix.driver_pj * (1 - share + following))

    def pass_energy(self, rows: Sizes, columns: Sizes, activity: Activity = STATED) -> PassEnergy:
        matrix, steps = self.matrix, self.matrix.input_steps
        cells = rows * columns * matrix.cells_per_weight
        conversions = self.conversions(columns) * self.row_groups(rows)
        return PassEnergy(
            np.asarray(steps * cells * self.cell_energy(activity)),
            np.asarray(steps * rows * self.driver_energy(activity)),
            np.asarray(steps * conversions * matrix.adc.pj),
        )

    def programming_energy(self, arrays: int) -> float:
        """Return the picojoules that it takes to write every cell of so many arrays."""
        return float(self.rewrite_energy(arrays * self.matrix.rows))

    def rewrite_cycles(self, rows: Sizes) -> Array:
        return np.asarray(rows * self.matrix.write_cycles)

    def rewrite_energy(self, rows: Sizes) -> Array:
        """Return the picojoules that it takes to write so many whole rows of cells."""
        return np.asarray(rows * self.matrix.cols * self.matrix.write_pj)


class ArraysOfCells(MatrixUnit):
    """A unit that keeps its weights in cells, and sends its inputs through them."""

    holds_weights = True

    @property
    def can_rewrite(self) -> bool:
        return self.matrix.write_cycles > 0

    def peak_macs(self) -> float:
        matrix = self.matrix
        columns = np.arange(1, matrix.weights_per_row + 1)
        rows = matrix.rows_summed  # one full group, since a last group may be partly empty
        return float((matrix.arrays * rows * columns / self.pass_cycles(columns, rows)).max())

    def streamed_cycles(self, groups: Sizes, vectors: Sizes, depth: Sizes, columns: Sizes) -> Array:
        """The work arrays are written in turn, and then read at once."""
        matrix = self.matrix
        strips = groups * ceil_div(columns, matrix.weights_per_row)
        rounds = ceil_div(strips * ceil_div(depth, matrix.rows), max(self.work_arrays, 1))
        tallest = np.minimum(depth, matrix.rows)
        passes = rounds * vectors * self.pass_cycles(matrix.weights_per_row, tallest)
        return np.asarray(self.rewrite_cycles(strips * depth) + passes)

    def streamed_energy(self, vectors: Sizes, weights: Sizes, activity: Activity = STATED) -> Array:
        """The cells are written and then read, each with its share of a row's driver."""
        matrix = self.matrix
        step_pj = self.cell_energy(activity) + self.driver_energy(activity) / matrix.cols
        each_cell = matrix.write_pj + vectors * matrix.input_steps * step_pj
        return np.asarray(weights * matrix.cells_per_weight * each_cell)
