"""The layers of one design, as plain numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitline._base.types import Array
from bitline.compiler.mappers.resident.designs import Designs
from bitline.compiler.mappers.resident.flow import Layer
from bitline.compiler.mappers.resident.splits import Split

_BRIEF = 1 / 4  # of the pace: a layer that is faster counts as if it took so long


@dataclass(frozen=True, eq=False)
class Member:
    """This is a layer as one design has it. Its stages go copy by copy, and block by block."""

    layer: Layer
    form: int
    split: Split
    copies: int
    matrix_cycles: float  # of a stage
    unit_cycles: Array  # likewise: on the vector unit, on DMA, and at the port of `shared`
    busy_cycles: float
    step_cycles: float
    sending_cycles: float
    steps: int
    runs: int
    intake_bytes: Array  # of each input

    @cached_property
    def arrays(self) -> list[int]:
        """The arrays of each of its stages."""
        return [share.arrays for share in self.split.shares] * self.copies

    @cached_property
    def by_size(self) -> list[tuple[int, Array]]:
        """The stages that have each number of arrays, the largest first."""
        sizes = sorted(set(self.arrays), reverse=True)
        return [(size, np.flatnonzero(np.equal(self.arrays, size))) for size in sizes]

    @property
    def uses(self) -> int:
        """The layers that have a stage wherever this one has."""
        return self.layer.uses if self.split.matrix else 1

    @property
    def borrows(self) -> bool:
        """Whether it runs on the arrays of an earlier layer, which has the same weights."""
        return self.layer.owner is not self.layer.node and self.split.matrix is not None


def members_of(layers: Sequence[Layer], designs: Designs, design: int) -> list[Member]:
    return [
        Member(
            layer,
            int(layouts.form[design]),
            layer.splits[layouts.form[design]][layouts.split[design]],
            int(layouts.copies[design]),
            layouts.matrix[design],
            np.array([loads.vector[design], loads.dma[design], loads.port[design]]),
            loads.busy[design],
            loads.step[design],
            loads.sending[design],
            layouts.steps[design],
            layouts.runs[design],
            layouts.intake[design, :, 0],
        )
        for layer, layouts, loads in zip(layers, designs.layouts, designs.loads)
    ]


def unit_shares(members: Sequence[Member]) -> Array:
    """Return for a stage of each layer the share of its time for which it needs each unit."""
    busy = np.array([member.busy_cycles for member in members])
    spans = np.maximum(busy, _BRIEF * busy.max())
    return np.asarray(np.array([member.unit_cycles for member in members]) / spans[:, None])
