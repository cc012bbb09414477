"""The float graph's primitives in PyTorch. Every tensor has a leading axis of samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.move import Concat, Gather, Permute, Reshape, Slice
from bitline.compiler.graph.op import Normalize, Op, Softmax
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.errors import BitlineError

_CONVOLUTIONS = {2: functional.conv2d, 3: functional.conv3d}
_REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


def _padded(x: Tensor, pads: Sequence[tuple[int, int]], fill: float) -> Tensor:
    """Pad the last axes, or crop them where a pad is negative."""
    widths = [width for pair in reversed(pads) for width in pair]
    return functional.pad(x, widths, value=fill) if any(widths) else x


def _every_nth(x: Tensor, steps: Sequence[int]) -> Tensor:
    """Slice all axes at once, so that the gradient is spread out only once."""
    if max(steps) == 1:
        return x
    shape = [-(-length // step) for length, step in zip(x.shape, steps)]
    return x.as_strided(shape, [stride * step for stride, step in zip(x.stride(), steps)])


def contract(op: Contract, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply by weights [groups, outputs, taps..., inputs], which serve every sample."""
    groups, kernel = len(weights), weights.flatten(0, 1)
    if not op.windows and groups == 1:
        return functional.linear(x, kernel, bias)
    lead, spatial = x.shape[: -1 - len(op.windows)], len(op.windows)
    unit_axes = (1,) * (2 - spatial)  # PyTorch is fast with channels last only in two axes or three
    windows = (*(Window() for _ in unit_axes), *op.windows)
    if len(windows) not in _CONVOLUTIONS:
        raise BitlineError(
            f"PyTorch has no convolution over {spatial} axes, so it cannot be trained"
        )
    x = x.reshape(-1, *unit_axes, *x.shape[len(lead) :])
    kernel = kernel.reshape(len(kernel), *unit_axes, *kernel.shape[1:])
    if all(window.size == 1 for window in windows):
        # With a stride and few channels, PyTorch's backward pass of this writes beyond its memory.
        x = _padded(x, [*((w.before, w.after) for w in windows), (0, 0)], op.fill)
        x = _every_nth(x, [1, *(window.stride for window in windows), 1])
        windows = tuple(Window() for _ in windows)
    even = [0 if op.fill else max(min(w.before, w.after), 0) for w in windows]
    rest = [(w.before - both, w.after - both) for w, both in zip(windows, even)]
    y = _CONVOLUTIONS[len(windows)](
        _padded(x, [*rest, (0, 0)], op.fill).movedim(-1, 1),
        kernel.movedim(-1, 1),
        bias,
        [window.stride for window in windows],
        even,
        [window.dilation for window in windows],
        groups,
    ).movedim(1, -1)
    return y.reshape(*lead, *y.shape[1 + len(unit_axes) :])


def _pooled(op: Reduce, x: Tensor) -> Tensor:
    """Slide a window over the two axes before the channels, for which PyTorch has kernels."""
    windows = op.windows[-3:-1]
    size, stride = [w.size for w in windows], [w.stride for w in windows]
    x = _padded(x, [*((w.before, w.after) for w in windows), (0, 0)], op.fill)
    images = x.flatten(0, -4).movedim(-1, 1)
    if op.fn == "max":
        y = functional.max_pool2d(images, size, stride).movedim(1, -1)
    else:
        y = functional.avg_pool2d(images, size, stride, divisor_override=1).movedim(1, -1)
    return y.reshape(*x.shape[:-3], *y.shape[1:])


def reduce(op: Reduce, x: Tensor) -> Tensor:
    moving = {axis: w for axis, w in enumerate(op.windows, 1) if w != Window()}
    are_whole = [(w.size, w.before, w.after) == (x.shape[axis], 0, 0) for axis, w in moving.items()]
    if all(are_whole):
        return _REDUCTIONS[op.fn](x, list(moving), keepdim=True) if moving else x
    is_pool = x.ndim > 3 and set(moving) <= {x.ndim - 3, x.ndim - 2} and op.fn != "min"
    if is_pool and all(window.dilation == 1 for window in moving.values()):
        return _pooled(op, x)
    x = _padded(x, [(window.before, window.after) for window in op.windows], op.fill)
    for axis, window in moving.items():
        taps = x.unfold(axis, window.reach, window.stride)[..., :: window.dilation]
        x = _REDUCTIONS[op.fn](taps, -1)
    return x


def _slice(op: Slice, x: Tensor) -> Tensor:
    for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.to), 1):
        if (start, step, count) == (0, 1, x.shape[axis]):
            continue
        picks = start + step * np.arange(count)
        outside = (picks < 0) | (picks >= x.shape[axis])
        if step == 1 and not outside.any():
            x = x.narrow(axis, start, count)
            continue
        if outside.any():
            picks[outside] = x.shape[axis]
            x = _padded(x, [(0, 1), *[(0, 0)] * (x.ndim - 1 - axis)], op.fill)
        x = x.index_select(axis, torch.as_tensor(picks, device=x.device))
    return x


def _for_all_samples(values: Sequence[Tensor]) -> list[Tensor]:
    """Repeat the constants among some values for each sample."""
    samples = max(map(len, values))
    return [x.expand(samples, *x.shape[1:]) for x in values]


def _gather(op: Gather, data: Tensor, indices: Tensor) -> Tensor:
    length = data.shape[op.axis + 1]
    if bool(((indices < -length) | (indices >= length)).any()):
        raise BitlineError(f"a gather's index is out of bounds for an axis of length {length}")
    if len(indices) == 1:
        return data[(slice(None),) * (op.axis + 1) + (indices[0].long(),)]
    pairs = zip(*_for_all_samples([data, indices]))
    return torch.stack([x[(slice(None),) * op.axis + (picks.long(),)] for x, picks in pairs])


def _normalize(op: Normalize, x: Tensor) -> Tensor:
    axes = [axis + 1 for axis in op.axes]
    centred = x - x.mean(axes, keepdim=True) if op.centre else x
    return centred * torch.rsqrt(centred.square().mean(axes, keepdim=True) + op.epsilon)


def primitive(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    """Return what a primitive makes of a node's inputs."""
    x = inputs[0]
    match op:
        case Contract() if len(inputs[1]) == 1:
            return contract(op, x, inputs[1][0])
        case Contract():  # weights that are computed differ from sample to sample
            return torch.stack([contract(op, *pair) for pair in zip(*_for_all_samples(inputs[:2]))])
        case Product():
            return x @ inputs[1]
        case Reduce():
            return reduce(op, x)
        case Reshape():
            return x.reshape(len(x), *op.to)
        case Permute():
            return x.permute(0, *(axis + 1 for axis in op.axes))
        case Slice():
            return _slice(op, x)
        case Concat():
            return torch.cat(_for_all_samples(inputs), op.axis + 1)
        case Gather():
            return _gather(op, x, inputs[1])
        case Softmax():
            return (torch.log_softmax if op.log else torch.softmax)(x, op.axis + 1)
    assert isinstance(op, Normalize), f"training lacks the primitive {op}"
    return _normalize(op, x)
