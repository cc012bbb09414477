"""Primitives that rearrange elements and change none."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod

import numpy as np

from bitline._base.stored import stored_as
from bitline._base.types import Array, Shape
from bitline.compiler.graph.nest import Access, Index, Nest, Role, along, identity, plain_roles
from bitline.compiler.graph.op import Op
from bitline.errors import BitlineError


def _copy(shape: Shape, source: Access, output: tuple[Index, ...] | None = None) -> Nest:
    return Nest("copy", shape, plain_roles(len(shape)), (source,), output or identity(len(shape)))


def keeps_order(shape: Shape, axes: Sequence[int]) -> bool:
    """Return whether a transpose moves only axes of length 1, and so no element."""
    moved = [axis for axis in axes if shape[axis] != 1]
    return moved == sorted(moved)


@stored_as("Reshape")
@dataclass(frozen=True)
class Reshape(Op):
    """A reshape costs nothing on the chip, since its users read its input's buffer."""

    to: Shape

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        if prod(self.to) != prod(shapes[0]) or min(self.to, default=0) < 0:
            raise ValueError(f"cannot reshape {shapes[0]} to {self.to}")
        return self.to

    def evaluate(self, values: Sequence[Array]) -> Array:
        return values[0].reshape(len(values[0]), *self.to)


@stored_as("Permute")
@dataclass(frozen=True)
class Permute(Op):
    """Output axis i is input axis `axes[i]`, as in np.transpose."""

    axes: tuple[int, ...]

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        if sorted(self.axes) != list(range(len(shapes[0]))):
            raise ValueError(f"{self.axes} is no order of the axes of shape {shapes[0]}")
        return tuple(shapes[0][axis] for axis in self.axes)

    def evaluate(self, values: Sequence[Array]) -> Array:
        return values[0].transpose(0, *(axis + 1 for axis in self.axes))

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        source = tuple(along(self.axes.index(axis)) for axis in range(len(self.axes)))
        return [_copy(self.shape(shapes), Access(0, source))]


@stored_as("Interleave")
@dataclass(frozen=True)
class Interleave(Op):
    """This moves points from a tensor's channels to its spatial axes, as depth-to-space does.

    The input is x[..., spatial..., (groups, points..., channels)]. Unlike a transpose between two
    reshapes, it gives its first rows as soon as it has its input's first row.
    """

    points: tuple[int, ...]  # for each spatial axis
    groups: int

    def split(self, shape: Shape) -> Shape:
        """Return the input's shape with an axis for each part of its channels."""
        channels, rest = divmod(shape[-1], max(self.groups * prod(self.points), 1))
        if rest or min((self.groups, *self.points)) < 1 or len(shape) <= len(self.points):
            raise ValueError(f"shape {shape} has no {self.groups} groups of {self.points} points")
        return (*shape[:-1], self.groups, *self.points, channels)

    def order(self, rank: int) -> tuple[int, ...]:
        """Return the axes of `split` in the order of the output, for an input of this rank."""
        lead = rank - 1 - len(self.points)
        pairs = (axis for n in range(len(self.points)) for axis in (lead + n, rank + n))
        return (*range(lead), *pairs, rank - 1, rank + len(self.points))

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        x, lead = shapes[0], len(shapes[0]) - 1 - len(self.points)
        spatial = (length * points for length, points in zip(x[lead:], self.points))
        return (*x[:lead], *spatial, self.groups * self.split(x)[-1])

    def evaluate(self, values: Sequence[Array]) -> Array:
        samples, *shape = values[0].shape
        split = values[0].reshape(samples, *self.split(tuple(shape)))
        ordered = split.transpose(0, *(axis + 1 for axis in self.order(len(shape))))
        return ordered.reshape(samples, *self.shape([tuple(shape)]))

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        loops, group = self.split(shapes[0]), len(shapes[0]) - 1
        lead, channel = group - len(self.points), len(loops) - 1
        packed = Index(tuple((a, prod(loops[a + 1 :])) for a in range(group, len(loops))))
        spatial = (Index(((lead + n, p), (group + 1 + n, 1))) for n, p in enumerate(self.points))
        output = (*identity(lead), *spatial, Index(((group, loops[-1]), (channel, 1))))
        rows: list[Role] = ["row"] * group
        parts: list[Role] = ["group"] * (channel - group)
        source = Access(0, (*identity(group), packed))
        return [Nest("copy", loops, (*rows, *parts, "column"), (source,), output)]


@stored_as("Slice")
@dataclass(frozen=True)
class Slice(Op):
    """A slice gives output[i] = input[start + i * step] on each axis, and `fill` outside.

    So it also pads (a negative start), reverses (a negative step) and stretches (a step of 0).
    """

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    to: Shape
    fill: float = 0

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        if not len(self.starts) == len(self.steps) == len(self.to) == len(shapes[0]):
            raise ValueError(f"a slice of {len(self.to)} axes does not suit shape {shapes[0]}")
        return self.to

    def evaluate(self, values: Sequence[Array]) -> Array:
        x = values[0]
        for axis, (start, step, count) in enumerate(zip(self.starts, self.steps, self.to), 1):
            if (start, step, count) != (0, 1, x.shape[axis]):
                picks = start + step * np.arange(count)
                outside = (picks < 0) | (picks >= x.shape[axis])
                if outside.any():
                    edge = np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), self.fill, x.dtype)
                    x = np.concatenate([x, edge], axis)
                    picks = np.where(outside, -1, picks)
                x = x.take(picks, axis)
        return x

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        source = tuple(along(i, *pair) for i, pair in enumerate(zip(self.steps, self.starts)))
        return [_copy(self.to, Access(0, source, self.fill))]


@stored_as("Concat")
@dataclass(frozen=True)
class Concat(Op):
    arity = 1 << 30  # every input
    axis: int

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        if len({(len(s), s[: self.axis], s[self.axis + 1 :]) for s in shapes}) != 1:
            raise ValueError(f"cannot join shapes {list(shapes)} on axis {self.axis}")
        length = sum(shape[self.axis] for shape in shapes)
        return (*shapes[0][: self.axis], length, *shapes[0][self.axis + 1 :])

    def evaluate(self, values: Sequence[Array]) -> Array:
        samples = max(len(x) for x in values)
        parts = [np.broadcast_to(x, (samples, *x.shape[1:])) for x in values]
        return np.concatenate(parts, self.axis + 1)

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        offsets = accumulate((shape[self.axis] for shape in shapes), initial=0)
        return [
            _copy(
                shape,
                Access(part, identity(len(shape))),
                tuple(along(i, 1, offset if i == self.axis else 0) for i in range(len(shape))),
            )
            for part, (shape, offset) in enumerate(zip(shapes, offsets))
        ]


@stored_as("Gather")
@dataclass(frozen=True)
class Gather(Op):
    """A gather is np.take(data, indices, axis). Negative indices count from the end."""

    arity = 2
    axis: int

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*shapes[0][: self.axis], *shapes[1], *shapes[0][self.axis + 1 :])

    def evaluate(self, values: Sequence[Array]) -> Array:
        data, indices = values[0], values[1]
        try:
            if len(indices) == 1:
                return np.asarray(data.take(indices[0], self.axis + 1))
            data = np.broadcast_to(data, (len(indices), *data.shape[1:]))
            return np.stack([x.take(picks, self.axis) for x, picks in zip(data, indices)])
        except IndexError as error:
            raise BitlineError(f"a gather's {error}") from None

    def nests(self, shapes: Sequence[Shape]) -> list[Nest]:
        """Return one nest, whose only `depth` axis is the gathered axis of the data."""
        shape, picks = self.shape(shapes), len(shapes[1])
        out = identity(len(shape))
        data = Access(0, (*out[: self.axis], along(len(shape)), *out[self.axis + picks :]))
        indices = Access(1, out[self.axis : self.axis + picks])
        roles: tuple[Role, ...] = (*plain_roles(len(shape)), "depth")
        return [Nest("gather", (*shape, shapes[0][self.axis]), roles, (data, indices), out)]
