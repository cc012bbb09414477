"""The calls of bitline_kernel.h, made on the builder. bitline_channel.h gives their form."""

import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.keys import describe, flatten
from bitline.kernel._build.builder import Fields, Kernel
from bitline.kernel._build.tensor import Tensor
from bitline.kernel._tiling import struct

_REQUIRED = object()


def _plain(value: Any) -> Any:
    """Return tiling data or an attribute as numbers, lists and dicts."""
    if isinstance(value, Fields):
        return {name: _plain(field) for name, field in vars(value).items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _shown(value: Any) -> str:
    return "an absent value" if value is None else f"{_plain(value)!r:.60}"


def _tensor(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise BitlineError(f"expected a buffer or a view of one, not {_shown(x)}")
    return x


def _list(x: Any) -> list[Any]:
    if not isinstance(x, list | tuple):
        raise BitlineError(f"expected a list, not {_shown(x)}")
    return list(x)


def _item(values: Any, key: Any) -> Any:
    if isinstance(values, Fields) and isinstance(key, str):
        return values[key]
    if isinstance(values, Mapping) and key in values:
        return values[key]
    items = _plain(values)
    if isinstance(items, list) and isinstance(key, int) and -len(items) <= key < len(items):
        return values[key]
    raise BitlineError(f"there is no item {key!r} in {_shown(values)}")


def _index(x: Any, indices: list[Any]) -> Tensor:
    keys = (slice(*i) if isinstance(i, list) else ... if i == "..." else i for i in indices)
    return _tensor(x)[tuple(keys)]


def _no_axis(x: Tensor, axis: int) -> None:
    raise BitlineError(f"{x} has no axis {axis}")


def _whole(value: Any, least: int, most: int) -> bytes:
    number = _plain(value)
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if not (isinstance(number, Integral) and least <= int(number) <= most):
        raise BitlineError(f"expected a whole number from {least} to {most}, not {_shown(value)}")
    return array("Q", [int(number) % (1 << 64)]).tobytes()


def _real(value: Any) -> bytes:
    if not isinstance(number := _plain(value), Real):
        raise BitlineError(f"expected a number, not {_shown(value)}")
    return array("d", [float(number)]).tobytes()


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise BitlineError(f"expected a string, not {_shown(value)}")
    return value.encode()


def _refuse(problem: str) -> None:
    raise BitlineError(problem)


class Calls:
    """This makes the calls of one run of a kernel. A verb that returns bytes answers with them."""

    def __init__(self, k: Kernel, operands: Sequence[Any]) -> None:
        self.has_returned = False
        self._k = k
        self._operands = list(operands)
        self._last_call = ""
        self._slots: dict[int, Any] = {}
        self._blocks: dict[Tensor, AbstractContextManager[Tensor]] = {}
        self._decoder = json.JSONDecoder(object_hook=self._value)
        self._verbs: dict[str, Callable[..., Any]] = {
            "keep": self._keep,
            "takes": self._takes,
            "start": lambda: None,
            "builder": lambda name: getattr(k, name),
            "operands": lambda: self._operands,
            "attr": self._attr,
            "chip": self._chip,
            "struct": self._struct,
            "item": _item,
            "length": lambda x: len(_list(_plain(x))),
            "is_absent": lambda x: x is None,
            "tensor": _tensor,
            "whole": _whole,
            "real": _real,
            "text": _text,
            "shape": lambda x: array("q", _tensor(x).shape).tobytes(),
            "no_axis": _no_axis,
            "dtype": lambda x: _tensor(x).dtype.encode(),
            "scope": lambda x: _tensor(x).scope.encode(),
            "index": _index,
            "reshape": lambda x, shape: _tensor(x).reshape(shape),
            "transpose": lambda x, axes: _tensor(x).transpose(axes),
            "alloc": lambda *given: k.alloc(*given[:-1], buffering=given[-1]),
            "temporary": self._temporary,
            "end_block": self._end_block,
            "free": k.free,
            "copy": k.copy,
            "vector": k.vector,
            "reduce": self._reduce,
            "matmul": lambda dst, a, b, adds: k.matmul(dst, a, b, accumulate=adds),
            "barrier": k.barrier,
            "refuse": _refuse,
        }

    @property
    def progress(self) -> str:
        """Say how far the kernel came, for a failure that has no line of its own."""
        if not self._last_call:
            return "before its first call of the builder"
        return f"after its call in {self._last_call}"

    def make(self, line: bytes) -> bytes | None:
        """Make one call, and return its answer if it has one. An error gives the call's line."""
        try:
            verb, file, number, *arguments = self._decoder.decode(line.decode(errors="replace"))
            function = None if verb in ("return", "throw") else self._verbs[verb]
        except (ValueError, TypeError, KeyError):
            raise BitlineError(
                f"the kernel sent a damaged call {self.progress}: it may have overwritten its own "
                "memory, or called the builder from two threads"
            ) from None
        if verb == "throw":
            raise BitlineError(f"the kernel threw an exception {self.progress}: {arguments[0]}")
        if function is None:
            self.has_returned = True
            return None
        where = f"{file}, line {number}"
        if verb != "end_block":  # which has the line of the block's allocation
            self._last_call = "" if verb == "start" else where
        try:
            answer: bytes | None = function(*arguments)
        except BitlineError as error:
            raise type(error)(f"{error} ({where})") from None
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise BitlineError(f"{error} ({where})") from None
        return answer

    def _value(self, coded: dict[str, int]) -> Any:
        if "slot" in coded:
            return self._slots[coded["slot"]]
        return array("d", array("q", [coded["bits"]]).tobytes())[0]

    def _keep(self, slot: int, verb: str, arguments: list[Any]) -> None:
        self._slots[slot] = self._verbs[verb](*arguments)

    def _takes(self, count: int) -> None:
        if count != len(self._operands):
            raise BitlineError(
                f"the kernel takes {count} operand{'s' if count > 1 else ''}, and the operator has "
                f"{len(self._operands)}, counting inputs and outputs"
            )

    def _attr(self, name: str, otherwise: Any = _REQUIRED) -> Any:
        attrs = self._k.attrs
        if (value := attrs.get(name, otherwise)) is _REQUIRED:
            hint = nearest(name, attrs) if attrs else "it has none"
            raise BitlineError(f"the operator has no attribute '{name}': {hint}")
        return value

    def _chip(self, key: str) -> Any:
        chip = self._k.chip
        values = {"name": chip.name, "cores": chip.cores, **dict(flatten(describe(chip)))}
        if key not in values:
            raise BitlineError(f"the chip has no key '{key}': {nearest(key, values)}")
        return values[key]

    def _struct(self, fields: str, size_bytes: int) -> bytes:
        layout = struct.parse(fields)
        if layout.itemsize != size_bytes:
            raise BitlineError(
                f"the tiling struct has {size_bytes} bytes, and its fields take "
                f"{layout.itemsize} with C's alignment"
            )
        values = {name: _plain(self._k.tiling[name]) for name in layout.names or ()}
        return struct.filled(layout, values).tobytes()

    def _temporary(self, name: str, scope: str, shape: Any, dtype: str, buffering: int) -> Tensor:
        block = self._k.temporary(name, scope, shape, dtype, buffering=buffering)
        buffer = block.__enter__()
        self._blocks[buffer] = block
        return buffer

    def _end_block(self, buffer: Tensor) -> None:
        self._blocks.pop(buffer).__exit__(None, None, None)

    def _reduce(self, fn: str, dst: Tensor, src: Tensor, axis: Any, accumulate: bool) -> None:
        if isinstance(axis, bool):
            raise BitlineError("reduce takes its axis before `accumulate`: the last axis is -1")
        self._k.reduce(fn, dst, src, axis=axis, accumulate=accumulate)
