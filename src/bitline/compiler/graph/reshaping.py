"""Which box of a tensor holds the elements of a box of the same tensor in another shape."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod

from bitline._base.types import Shape
from bitline.compiler.graph.nest import Box, whole_box


@lru_cache(maxsize=1024)
def _segments(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes that have as many elements in both shapes."""
    sides = [[axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new)]
    segments = []
    while sides[0]:
        before, after = [sides[0].pop(0)], [sides[1].pop(0)]
        while surplus := prod(old[a] for a in before) - prod(new[a] for a in after):
            if surplus > 0:
                after.append(sides[1].pop(0))
            else:
                before.append(sides[0].pop(0))
        segments.append((before, after))
    return segments


def covering(box: Box, old: Shape, new: Shape) -> Box:
    """Return a box of the `new` shape around the elements of a box of the `old` one."""
    if old == new:
        return box
    result = list(whole_box(new))
    for before, (outermost, *inner) in _segments(old, new):
        first = last = 0
        for axis in before:
            first, last = first * old[axis] + box[axis][0], last * old[axis] + box[axis][1] - 1
        pitch = prod(new[axis] for axis in inner)
        result[outermost] = first // pitch, last // pitch + 1
    return tuple(result)


def box_in_all(box: Box, shape: Shape, others: Iterable[Shape]) -> Box:
    """Widen a box until its elements are exactly a box in each of the other shapes too."""
    others = list(others)
    while True:
        wider = box
        for other in others:
            wider = covering(covering(wider, shape, other), other, shape)
        if wider == box:
            return box
        box = wider
