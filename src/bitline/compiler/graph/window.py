"""Sliding windows, as convolutions and pools have them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitline._base.stored import stored_as
from bitline._base.types import Array
from bitline.compiler.graph.nest import Index


@stored_as("Window")
@dataclass(frozen=True)
class Window:
    """This is a window's geometry on one axis. The default leaves the axis as it is."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding; negative padding crops
    after: int = 0

    @property
    def reach(self) -> int:
        """Return the length of input that one window spans, with dilation."""
        return (self.size - 1) * self.dilation + 1

    def outputs(self, length: int) -> int:
        """Return how many positions the window takes on an axis of this length."""
        if min(self.size, self.stride, self.dilation) < 1:
            raise ValueError("window sizes, strides and dilations must be positive")
        padded = length + self.before + self.after
        if padded < self.reach:
            raise ValueError(f"a window of {self.reach} is longer than its padded input, {padded}")
        return (padded - self.reach) // self.stride + 1

    def index(self, output_axis: int, tap_axis: int) -> Index:
        return Index(((output_axis, self.stride), (tap_axis, self.dilation)), -self.before)


def slide(x: Array, first_axis: int, windows: Sequence[Window], fill: float) -> Array:
    """Return a view of `x` with each window's positions on its axis, and its taps on a new last
    axis.
    """
    pads = [(0, 0)] * x.ndim
    crop = [slice(None)] * x.ndim
    positions = [slice(None)] * x.ndim
    for axis, window in enumerate(windows, first_axis):
        pads[axis] = (max(window.before, 0), max(window.after, 0))
        crop[axis] = slice(max(-window.before, 0), min(window.after, 0) or None)
        positions[axis] = slice(None, None, window.stride)
    if any(pad != (0, 0) for pad in pads):
        x = np.pad(x, pads, constant_values=fill)
    axes = tuple(range(first_axis, first_axis + len(windows)))
    views = sliding_window_view(x[tuple(crop)], [w.reach for w in windows], axes)
    return views[(*positions, *(slice(None, None, w.dilation) for w in windows))]
