"""A Contract's constant weights as bytes."""

from dataclasses import dataclass

import numpy as np

from bitline._types import Array, Shape
from bitline.compiler.graph.nodes import Grid, Node
from bitline.compiler.quant.affine import constant
from bitline.compiler.quant.feedback import Moments, round_with_feedback
from bitline.compiler.quant.groups import signed

# A dead channel's scale is raised to this share of the largest, so that its bias fits 32 bits.
_LEAST_SCALE = 2.0**-12


@dataclass(frozen=True, eq=False)
class Weights:
    node: Node  # int8, as [groups, outputs, taps..., inputs]
    scale: Array  # these four have a value for each output channel
    zero: Array
    sums: Array
    reach: int  # the largest sum of magnitudes in a channel
    from_source: bool

    def error(self, real: Array) -> Array:
        """What rounding has added to the real weights."""
        steps = self.node.data
        scale = self.scale.reshape(*steps.shape[:2], *(1,) * (steps.ndim - 2))
        return np.asarray(steps * scale.astype(np.float32) - real, np.float32)


def with_input_scales(real: Array, scales: Array) -> Array:
    """Weights for an input whose channels have been divided by `scales`."""
    if scales.size == 1:
        return real
    along = (len(real), *(1,) * (real.ndim - 2), real.shape[-1])
    return np.asarray(real * scales.reshape(along).astype(np.float32))


def _is_by_output(grid: Grid, shape: Shape) -> bool:
    shared = len(grid.scale) == 1 or grid.axes(shape).stop <= 2
    return grid.dtype in ("int8", "uint8") and shared


def quantize_weights(node: Node, real: Array, seen: Moments | None, shares: Array) -> Weights:
    """The source's own integers if it has them, and else a symmetric grid for each channel."""
    groups, outputs = node.shape[:2]
    kept = node.grid is not None and _is_by_output(node.grid, node.shape)
    if node.grid and kept:
        grid = signed(node.grid)
        steps = grid.quantize(real)
        along = [size if i in grid.axes(node.shape) else 1 for i, size in enumerate(node.shape[:2])]
        scale, zero = (
            np.broadcast_to(np.reshape(v, along if len(v) > 1 else ()), (groups, outputs)).ravel()
            for v in (grid.scale, grid.zero)
        )
    else:
        rows = real.reshape(groups * outputs, -1)
        largest = np.maximum(rows.max(1), -rows.min(1))
        scale = np.maximum(largest, max(largest.max() * _LEAST_SCALE, 1e-30)) / np.float32(127)
        steps = (rows / scale[:, None]).reshape(real.shape)
        steps = round_with_feedback(steps, seen, shares) if seen else np.rint(steps).astype(np.int8)
        zero = np.zeros(len(scale), np.int64)
    rows = steps.reshape(groups * outputs, -1)
    sums = rows.sum(1, dtype=np.int64)
    reach = int(np.abs(rows.astype(np.int16)).sum(1, dtype=np.int64).max())
    stored = constant(f"{node.name}/int8", steps)
    return Weights(stored, scale.astype(np.float64), zero, sums, reach, kept)
