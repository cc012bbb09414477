"""Analog arrays: cells whose currents add up on each column, and ADCs that read the sums."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bitline._base.types import Array
from bitline.hardware.cost.matrix import ArraysOfCells
from bitline.hardware.cost.sizes import Sizes

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Area


class Analog(ArraysOfCells):
    is_analog = True

    def conversions(self, columns: Sizes) -> Array:
        """A differential pair is subtracted before its ADC, so it takes one conversion."""
        if self.matrix.adc.all_columns:
            columns = np.full_like(columns, self.matrix.weights_per_row)
        return np.asarray(columns * self.matrix.slices)

    def area_um2(self, area: Area) -> dict[str, float]:
        matrix = self.matrix
        each_array = {
            "cells": matrix.rows * matrix.cols * area.cell_um2,
            "drivers": matrix.rows * area.dac_um2 * area.dac_growth ** (matrix.input_bits - 1),
            "adc": matrix.adc.count * area.adc_um2 * area.adc_growth ** (matrix.adc.bits - 8),
        }
        return {part: matrix.arrays * um2 for part, um2 in each_array.items()}
