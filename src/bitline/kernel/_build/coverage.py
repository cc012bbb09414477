"""Which core writes each element of a kernel's outputs, as the binary's own transfers say."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.census import is_carrier
from bitline.hardware.isa.operands import View

_NOBODY = -1


@dataclass(frozen=True)
class Coverage:
    """Coverage says which output elements no core writes, and which two cores write."""

    gaps: list[str]
    overlaps: list[str]
    elements: Counter[int]  # by the core that writes them


def _touched(marks: Array, view: View, counts: tuple[int, ...]) -> Array:
    """Return the marks of the elements that a view covers in all rounds of its loops."""
    (start,) = view.start
    axes = [*zip(counts, start.steps), *((dim.size.constant, dim.step) for dim in view.dims)]
    shape = [length for length, step in axes if step]
    strides = [step * marks.itemsize for _, step in axes if step]
    return np.ndarray(shape, marks.dtype, marks, start.constant * marks.itemsize, strides)


def _writes(binary: Binary, buffer: View) -> Iterator[tuple[int, View, tuple[int, ...]]]:
    for queue in binary.code.queues:
        for step, counts in queue.nested():
            dst = None if is_carrier(step) else step.writes
            if dst and (dst.scope, dst.core, dst.base) == (buffer.scope, buffer.core, buffer.base):
                yield queue.core, dst, counts


def _where(port: Port, marked: Array) -> str:
    first = int(marked.argmax())
    last = len(marked) - 1 - int(marked[::-1].argmax())
    return (
        f"{int(marked.sum())} of the {len(marked)} elements of '{port.name}', "
        f"from flat index {first} to {last}"
    )


def coverage(binary: Binary) -> Coverage:
    report = Coverage([], [], Counter())
    reads = (x.src for queue in binary.code.queues for x in queue.body if isinstance(x, isa.Read))
    for port, buffer in zip(binary.outputs, reads):
        owner, rival = np.full((2, *buffer.shape), _NOBODY, np.int32)
        for core, view, counts in _writes(binary, buffer):
            owners = _touched(owner, view, counts)
            taken = (owners != _NOBODY) & (owners != core)
            _touched(rival, view, counts)[taken] = owners[taken]
            owners[...] = core
        if (missed := owner == _NOBODY).any():
            tail = missed[missed.argmax() :].all() and not missed[0]
            report.gaps.append(
                f"{'the tail' if tail else 'output'} is uncovered: "
                f"no tile writes {_where(port, missed)}"
            )
        if (twice := rival != _NOBODY).any():
            first = twice.argmax()
            report.overlaps.append(
                f"tiles overlap: two cores write {_where(port, twice)}; "
                f"cores {rival[first]} and {owner[first]} both write the first"
            )
        report.elements.update(dict(enumerate(np.bincount(owner[~missed]).tolist())))
    return report
