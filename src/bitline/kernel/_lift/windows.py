"""Finding the sliding windows in which a reduction or a product reads a tensor."""

from dataclasses import dataclass
from math import prod

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.graph.window import Window
from bitline.kernel._lift.views import progression

PADDING = -1  # in an index, for a place outside the tensor


@dataclass(frozen=True)
class Sliding:
    """This has a window for each axis of a tensor, and says where each row and term is in them."""

    windows: tuple[Window, ...]
    counts: Shape  # of the window's positions on each axis
    positions: Array  # [axis, row]
    taps: Array  # [axis, term]


def _window(length: int, starts: Array, offsets: Array) -> tuple[Window, int]:
    first, stride, count = progression(starts)
    _, dilation, size = progression(offsets)
    after = first + (count - 1) * stride + (size - 1) * dilation + 1 - length
    is_remainder = -stride < after < 0  # which a window leaves out anyway
    return Window(size, stride, dilation, -first, 0 if is_remainder else after), count


def find_windows(shape: Shape, index: Array) -> Sliding | None:
    """Return the windows over a tensor that read just the places `index[row, term]`, if any do."""
    inside = index != PADDING
    whole_rows, whole_terms = inside.all(1), inside.all(0)
    if not (shape and whole_rows.any() and whole_terms.any()):
        return None
    term = whole_terms.argmax()
    offsets = np.array(np.unravel_index(index[whole_rows.argmax()], shape))
    offsets -= offsets.min(1, keepdims=True)
    starts = np.array(np.unravel_index(index[:, term], shape)) - offsets[:, [term]]
    expected, is_outside = np.zeros(index.shape, np.int64), np.zeros(index.shape, bool)
    for length, start, offset in zip(shape, starts, offsets):
        place = start[:, None] + offset
        expected = expected * length + place
        is_outside |= (place < 0) | (place >= length)
    if not np.array_equal(np.where(is_outside, PADDING, expected), index):
        return None
    windows, counts = zip(*map(_window, shape, starts, offsets))
    terms = index.shape[1]
    if not prod(x.size for x in windows) == terms == len(np.unique(offsets, axis=1).T):
        return None
    positions = [(start + x.before) // x.stride for start, x in zip(starts, windows)]
    taps = [offset // x.dilation for offset, x in zip(offsets, windows)]
    return Sliding(windows, counts, np.array(positions), np.array(taps))
