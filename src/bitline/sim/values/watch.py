"""Copying what chosen instructions write, as they execute, into arrays of the caller's."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa.operands import Affine
from bitline.sim.decode import tables as t
from bitline.sim.decode.walk import ELEMENTS, walk
from bitline.sim.native import kernel, pointer
from bitline.sim.values.access import row_type, store
from bitline.sim.values.machine import Machine, fetch

# The columns of Watch.steps. A step that is not watched has 0 in each.
_ADDRESS, _VIEW, _SAMPLE_BYTES, _MARKS = range(4)


@dataclass(frozen=True)
class Watch:
    """A program's tables with one more view for each watched step, which leads to its copy."""

    tables: t.Tables
    steps: Array
    kept: object = None  # the arrays behind the addresses


def watch(program: t.Decoded, copies: Mapping[int, Array], by_round: Container[int] = ()) -> Watch:
    """Return a Watch that copies what some steps write.

    `copies` has, by the step's number, an array with a row for each sample, and one more.

    A row has the axes of the view that the step writes. The last gets a 1 wherever it wrote.
    For the steps in `by_round`, a row has one more axis, its last, for their outermost loop.
    """
    tables, steps = program.tables, np.zeros((len(program.steps), _MARKS + 1), np.int64)
    views, axes = tables.views[tables.steps[list(copies), t.DST]], tables.axes.tolist()
    for number, (view, (step, copy)) in enumerate(zip(views, copies.items()), len(tables.views)):
        starts = [start for _, _, start in axes[view[t.AXES] : view[t.AXES] + view[t.RANK]]]
        if step in by_round:
            starts.append(len(tables.affines))
            view[t.RANK] += 1
        view[[t.TYPE, t.ITEM]] = t.TYPES.index(copy.dtype.name), copy.itemsize
        view[[t.BASE, t.AXES, t.RING, t.RING_AXIS]] = 0, len(axes), 0, -1
        axes += zip(copy.shape[1:], copy.strides[1:], starts, strict=True)
        steps[step] = copy.ctypes.data, number, copy.strides[0], len(copy) - 1
    outermost = t.AffineTable(tables.affines.shape[1] - t.FIRST_LOOP)
    outermost.add(Affine(0, (1,) if by_round else ()))
    more = tables._replace(
        affines=np.concatenate([tables.affines, outermost.array()]),
        views=np.concatenate([tables.views, views]),
        axes=np.array(axes, np.int64).reshape(-1, 3),
    )
    return Watch(more, steps, copies)


@kernel
def copy_out(tables: t.Tables, machine: Machine, step: int, index: Array, inference: int) -> None:
    """Copy what a step has just written, if the step is watched."""
    if step >= len(machine.watched) or not machine.watched[step, _ADDRESS]:
        return
    watched, view = machine.watched[step], tables.steps[step, t.DST]
    runs, copied, row = machine.runs[0], machine.runs[1], machine.rows[0]
    walk(tables, view, index, inference, 0, False, runs)
    walk(tables, watched[_VIEW], index, inference, 0, False, copied)
    kind = tables.views[watched[_VIEW], t.TYPE]
    work = t.FLOAT32 if kind == t.FLOAT32 else row_type(tables.views[view, t.TYPE])
    for lane in range(machine.lanes):
        fetch(tables, machine, view, lane, runs, work, row)
        address = watched[_ADDRESS] + machine.samples[inference, lane] * watched[_SAMPLE_BYTES]
        store(copied, address, kind, row, work, machine.spare)
    for i in range(pointer(runs, np.int64)[ELEMENTS]):
        pointer(row, np.int32)[i] = 1
    marks = watched[_ADDRESS] + watched[_MARKS] * watched[_SAMPLE_BYTES]
    store(copied, marks, kind, row, t.INT32, machine.spare)
