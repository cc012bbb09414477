"""Users' arrays as samples of a program's inputs, and its results in matching shapes."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Literal

import numpy as np

from bitline._base.progress import unwatched
from bitline._base.types import Array, Shape
from bitline.data.rows import Rows
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Port

# One sample; samples in place of a leading 1; samples on an axis of their own.
Form = Literal["single", "folded", "stacked"]
# How often data is gone through, if it is to be read part by part. None reads all of it now.
Passes = Literal["once", "often"] | None
_FEW_VALUES = 1 << 19  # data of up to so many is always read at once
_FEW_SAMPLES = 8


class WrongShape(BitlineError):
    """An array holds no samples of its input."""


@dataclass(frozen=True, eq=False)
class _Deferred(Mapping[str, Array]):
    """The inputs' values, not yet read. To look one up reads them all, which `read` avoids."""

    names: tuple[str, ...]
    count: int
    read: Callable[[int, int], dict[str, Array]]

    @cached_property
    def _whole(self) -> dict[str, Array]:
        return self.read(0, self.count)

    def __getitem__(self, name: str) -> Array:
        return self._whole[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Samples:
    values: Mapping[str, Array]  # real values [count, *shape], by input name
    count: int
    form: Form
    starts: tuple[int, ...] = (0,)  # the first sample of each stream, such as a sound file
    frame_s: float | None = None  # of sound, the time from one sample to the next

    def first(self, limit: int | None) -> "Samples":
        count = min(self.count, limit or self.count)
        if not isinstance(self.values, _Deferred):
            return self.part(0, count)
        starts = self.starts[: bisect_left(self.starts, count)]
        return replace(self, values=replace(self.values, count=count), count=count, starts=starts)

    def part(self, first: int, stop: int) -> "Samples":
        """Return some neighbouring samples, in memory."""
        if isinstance(self.values, _Deferred):
            with unwatched():
                values = self.values.read(first, stop)
        else:
            values = {name: x[first:stop] for name, x in self.values.items()}
        later = self.starts[bisect_right(self.starts, first) : bisect_left(self.starts, stop)]
        starts = 0, *(start - first for start in later)
        return replace(self, values=values, count=stop - first, starts=starts)

    def parts(self) -> Iterator["Samples"]:
        """Yield all the samples, in parts if they are not in memory."""
        if not isinstance(self.values, _Deferred):
            yield self
            return
        size = sum(x.size for x in self.part(0, 1).values.values())
        step = max(_FEW_VALUES // max(size, 1), _FEW_SAMPLES)
        for first in range(0, self.count, step):
            yield self.part(first, min(first + step, self.count))


def _plain(value: Any) -> Any:
    """Make PyTorch's tensors, alone or in a list, into something that NumPy can take."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
        return [_plain(part) for part in value]
    return value


def as_array(value: Any, what: str) -> Array:
    try:
        array = np.asarray(_plain(value))
    except (ValueError, TypeError) as error:
        raise BitlineError(f"{what} is no array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise BitlineError(f"{what} must hold real numbers, and holds {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _by_name(ports: Sequence[Port], data: Any) -> dict[str, Any]:
    """Return the data for each input by its name. A lone input also answers to `x`."""
    names = [port.name for port in ports]
    if not isinstance(data, Mapping):
        if len(ports) != 1:
            raise BitlineError(f"the model has the inputs {names}: give an array for each name")
        return {names[0]: data}
    given = dict(data)
    free = [port for port in ports if port.fixed is None]
    if len(free) == 1 and "x" in data and "x" not in names:
        given.setdefault(free[0].name, data["x"])
    for port in ports:
        if port.fixed is not None:
            given.setdefault(port.name, np.full(port.shape, port.fixed))
        elif port.name not in given:
            others = [str(key) for key in data if key != "y" and key not in names]
            hint = " (or 'x')" if len(free) == 1 else ""
            if others:
                hint += f", but it has {others}"
            raise BitlineError(f"the data has no array for the input '{port.name}'{hint}")
    return given


def _form(port: Port, shape: Shape) -> Form:
    """Return how an array of this shape holds the port's samples, or refuse the shape."""
    if shape == port.shape:
        return "single"
    if shape[1:] == port.shape and shape:
        return "stacked"
    folds = port.shape[:1] == (1,)
    if folds and len(shape) == len(port.shape) and shape[1:] == port.shape[1:]:
        return "folded"
    sample = port.shape[1:] if folds else port.shape
    many = ["N", *sample]
    message = (
        f"the input '{port.name}' has shape {list(port.shape)}, so it takes that or "
        f"[{', '.join(map(str, many))}], and the data has shape {list(shape)}"
    )
    given = shape[-len(sample) :]
    if len(sample) > 1 and given != sample and given == (sample[-1], *sample[:-1]):
        message += ": the data has its channels first, and the model takes them last"
    elif len(sample) > 1 and given != sample and given == (*sample[1:], sample[0]):
        message += ": the data has its channels last, and the model takes them first"
    raise WrongShape(message)


def to_steps(port: Port, real: Array) -> Array:
    """Quantize real values to the integers of a quantized port."""
    assert port.scale is not None
    limits = np.iinfo(port.dtype)
    with np.errstate(over="ignore"):
        steps = np.rint(real / np.float32(port.scale)) + port.zero
    return np.asarray(np.clip(steps, limits.min, limits.max)).astype(port.dtype)


def to_real(port: Port, steps: Array) -> Array:
    """Dequantize the integers of a quantized port."""
    assert port.scale is not None
    return np.asarray((steps.astype(np.float64) - port.zero) * port.scale, np.float32)


def _real(port: Port, array: Array, first: int) -> Array:
    """Check the data for a port, and return the real values that the model would see."""
    kind = np.dtype(port.dtype).kind
    if port.scale is not None and array.dtype == port.dtype:
        return to_real(port, array)
    is_real = kind == "f" or port.scale is not None
    with np.errstate(over="ignore", invalid="ignore"):
        value = array.astype(np.float32 if is_real else port.dtype, copy=False)
    good = np.isfinite(value) if is_real else value == array
    if not good.all():
        at = np.unravel_index(np.argmin(good), good.shape)
        culprit = "NaN" if np.isnan(array[at]) else str(array[at])
        wanted = "finite float32 values" if is_real else f"{port.dtype} values"
        if is_real and array[at] == -np.inf:
            wanted += ": in a mask, -1e9 does as well"
        raise BitlineError(
            f"the data for '{port.name}' holds {culprit} in sample {first + at[0]}, "
            f"and the input takes {wanted}"
        )
    if port.fixed is not None and (value != port.fixed).any():
        raise BitlineError(
            f"the program was compiled for {port.name} = {port.fixed}: compile it again for another"
        )
    return value if port.scale is None else to_real(port, to_steps(port, value))


def _port_array(port: Port, value: Any) -> Array:
    return as_array(value, f"the data for '{port.name}'")


def as_samples(ports: Sequence[Port], data: Any, passes: Passes = None) -> Samples:
    """Check the data and return its samples.

    An input that is given once serves every sample of the others.
    """
    given = _by_name(ports, data)
    arrays: dict[str, Array | Rows] = {
        p.name: x if isinstance(x := given[p.name], Rows) else _port_array(p, x) for p in ports
    }
    forms = {port.name: _form(port, arrays[port.name].shape) for port in ports}
    counts = {name: len(arrays[name]) for name, form in forms.items() if form != "single"}
    if len(set(counts.values())) > 1:
        raise BitlineError(f"the inputs have different numbers of samples: {counts}")
    if not (count := next(iter(counts.values()), 1)):
        raise BitlineError("the data holds no samples")
    once = {
        port.name: _real(port, _port_array(port, arrays[port.name]).reshape(1, *port.shape), 0)
        for port in ports
        if port.name not in counts
    }

    def read(first: int, stop: int) -> dict[str, Array]:
        values = {}
        for port in ports:
            shape = stop - first, *port.shape
            if (real := once.get(port.name)) is None:
                rows = _port_array(port, arrays[port.name][first:stop])
                real = _real(port, rows.reshape(shape), first)
            values[port.name] = np.broadcast_to(real, shape)
        return values

    form: Form = "folded" if "folded" in forms.values() else "stacked" if counts else "single"
    if passes is None or count * sum(prod(port.shape) for port in ports) <= _FEW_VALUES:
        return Samples(read(0, count), count, form)
    return Samples(_Deferred(tuple(arrays), count, read), count, form)


def as_output(port: Port, real: Array, form: Form) -> Array:
    """Give results the port's type, and the form that the input had.

    Results whose shapes differ from sample to sample are an array of arrays.
    """
    if real.dtype == object:
        result = np.empty(len(real), object)
        for sample, value in enumerate(real):
            result[sample] = as_output(port, value[None], "single")
        return result
    value = real.astype(port.dtype, copy=False) if port.scale is None else to_steps(port, real)
    if form == "single":
        return value[0, ...]
    return value[:, 0] if form == "folded" and port.shape[:1] == (1,) else value
