"""Instructions for a queue whose loops are known and whose buffers have addresses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, cast

from bitline._base.types import Shape
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine, Dim, DType, Signal, View, Wait
from bitline.kernel._build import halves
from bitline.kernel._build.loops import Item, Repeat
from bitline.kernel._build.placement import QueueId
from bitline.kernel._build.tensor import ITEM_BYTES, KernelBuffer, dense_strides
from bitline.kernel._build.trace import Form, KernelTrace, OperandLayout

SCRATCH_ROWS = 4  # for three operands of float16, and a flag
_MOST_TERMS = 1 << 22  # of one REDUCE, all of which the virtual chip holds at once
Make = Callable[[list[Any]], Sequence[isa.Instruction]]


def view_of(trace: KernelTrace, layout: OperandLayout, generation: Affine, offset: Affine) -> View:
    """Return the ISA's view of an operand. A buffer is a row of elements, or a ring of rows."""
    buffer = layout.buffer
    dtype = cast(DType, buffer.dtype.replace("float16", "int16"))
    item = ITEM_BYTES[dtype]
    is_ring = buffer.slots > 1
    element_axis = 1 if is_ring else 0
    dims = (
        Dim(Affine(length), element_axis if step else 0, step)
        for length, step in zip(layout.shape, layout.strides)
    )
    place = *trace.memory(buffer.scope, buffer.core), dtype, buffer.address
    view = View(*place, (buffer.elements,), (item,), (offset,), tuple(dims))
    if not is_ring:
        return view
    # With whole laps, every inference starts in the first slot.
    shape = (buffer.generation // buffer.slots + 1) * buffer.slots, buffer.elements
    strides = buffer.elements * item, item
    return replace(
        view, shape=shape, strides=strides, start=(generation, offset), ring=buffer.slots
    )


def has_halves(form: Form) -> bool:
    return form.kind == "vector" and any(map(_is_half, form.operands))


def _is_half(operand: OperandLayout | str) -> bool:
    return isinstance(operand, OperandLayout) and operand.buffer.dtype == "float16"


@dataclass(frozen=True)
class _Piece:
    """A piece is a part of an operation that is too large for one instruction.

    It loops over the dims before `axis`, and over runs of `size` along that one, from `first` on.
    """

    counts: Shape
    axis: int
    first: int
    size: int

    def of(self, view: View, depth: int) -> View:
        """Return this piece of a view, for an operation that is already within `depth` loops."""
        *outer, cut = view.dims[: self.axis + 1]
        moves = [dim.step for dim in outer] + [cut.step * self.size]
        offset = view.start[-1]
        steps = *offset.steps, *(0,) * (depth - len(offset.steps))
        inner_steps = (move for move, count in zip(moves, self.counts) if count > 1)
        offset = Affine(offset.constant + self.first * cut.step, (*steps, *inner_steps))
        dims = replace(cut, size=Affine(self.size)), *view.dims[self.axis + 1 :]
        return replace(view, start=(*view.start[:-1], offset), dims=dims)


def _pieces(shape: Shape, most: int) -> Iterator[_Piece]:
    """Cut a shape into equal pieces of at most `most` elements, and one for the rest."""
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= most)
    size = min(most // prod(shape[axis + 1 :]), shape[axis])
    count, rest = divmod(shape[axis], size)
    yield _Piece((*shape[:axis], count), axis, 0, size)
    if rest:
        yield _Piece((*shape[:axis], 1), axis, count * size, rest)


def _matmul(form: Form, dst: View, x: View, w: View) -> isa.Matmul:
    groups = int(form.fn)
    return isa.Matmul(dst, x, w, groups, len(w.dims) - groups - 1, Affine(int(form.accumulate)))


@dataclass(frozen=True)
class QueueLowering:
    """This turns the operations and loops of one queue into instructions."""

    trace: KernelTrace
    queue_id: QueueId
    layer: int
    counters: Mapping[QueueId, int]
    scratch: KernelBuffer | None

    def body(self, items: Sequence[Item]) -> tuple[isa.Instruction, ...]:
        return tuple(step for kind, numbers in items for step in self._item(kind, [numbers]))

    def _item(self, kind: Form | Repeat, rows: list[tuple[int, ...]]) -> Iterator[isa.Instruction]:
        """Yield the instructions of an operation or a loop.

        `rows` has the numbers of the first round, and then their steps in each loop around it.
        """
        if isinstance(kind, Form):
            numbers = [Affine(first, tuple(steps)) for first, *steps in zip(*rows)]
            yield from self._operation(kind, iter(numbers), len(rows) - 1)
            return
        yield isa.Loop(kind.count)
        first = 0
        for inner, count in kind.body:
            yield from self._item(inner, [r[first : first + count] for r in (*rows, kind.steps)])
            first += count
        yield isa.End()

    def _operation(
        self, form: Form, numbers: Iterator[Affine], depth: int
    ) -> list[isa.Instruction]:
        """Return the instructions of one operation. The first one waits, and the last signals."""
        operands = [
            view_of(self.trace, x, next(numbers), next(numbers))
            if isinstance(x, OperandLayout)
            else (int(x) if x.lstrip("-").isdigit() else float(x))
            for x in form.operands
        ]
        done = next(numbers)
        waits = tuple(
            Wait(self.counters[other], value) for other, value in zip(form.waits, numbers)
        )
        make, most = self._recipe(form)
        shape = cast(OperandLayout, form.operands[0]).shape
        parts: list[tuple[list[int], Sequence[isa.Instruction]]] = []
        for piece in _pieces(shape, most) if most and prod(shape) > most else ():
            cut = [piece.of(x, depth) if isinstance(x, View) else x for x in operands]
            parts.append(([count for count in piece.counts if count > 1], make(cut)))
        parts = parts or [([], make(operands))]
        body: list[isa.Instruction] = []
        for place, (counts, made) in enumerate(parts):
            steps = [replace(step, layer=self.layer) for step in made]
            if place == 0:
                steps[0] = replace(steps[0], waits=waits)
            if place == len(parts) - 1:
                last = tuple(range(depth, depth + len(counts)))
                signal = Signal(self.counters[self.queue_id], done, last)
                steps[-1] = replace(steps[-1], signals=(signal,))
            body += [*map(isa.Loop, counts), *steps, *[isa.End()] * len(counts)]
        return body

    def _recipe(self, form: Form) -> tuple[Make, int]:
        """Return a maker of instructions from operands, and the most results it takes (0: any)."""
        fn: Any = form.fn
        accumulate = Affine(int(form.accumulate))
        if form.kind == "copy":
            return lambda x: [isa.Copy(*x)], 0
        if form.kind == "matmul":
            return lambda x: [_matmul(form, *x)], 0
        if form.kind == "reduce":
            results, terms = (prod(cast(OperandLayout, x).shape) for x in form.operands[:2])
            most = max(_MOST_TERMS * results // terms, 1)
            return lambda x: [isa.Reduce(x[0], fn, x[1], x[2] if x[2:] else None, accumulate)], most
        if not has_halves(form):
            return lambda x: [isa.Vec(x[0], fn, tuple(x[1:]))], 0
        assert self.scratch is not None
        return lambda x: self._in_float32(form, x), self.scratch.elements // SCRATCH_ROWS

    def _in_float32(self, form: Form, operands: list[Any]) -> list[isa.Vec]:
        """Return the instructions of a vector operation on float16: widen, compute and narrow."""
        assert self.scratch is not None
        shape = tuple(dim.size.constant for dim in operands[0].dims)
        layout = OperandLayout(self.scratch, shape, dense_strides(shape))
        starts = range(0, self.scratch.elements, self.scratch.elements // SCRATCH_ROWS)
        rows = [view_of(self.trace, layout, Affine(), Affine(start)) for start in starts]
        dst, *args = operands
        steps = []
        for place, operand in enumerate(form.operands[1:]):
            if _is_half(operand):
                steps += halves.widen(rows[place], args[place], rows[-1])
                args[place] = rows[place]
        fn: Any = form.fn
        if not _is_half(form.operands[0]):
            return [*steps, isa.Vec(dst, fn, tuple(args))]
        return [*steps, isa.Vec(rows[0], fn, tuple(args)), *halves.narrow(dst, *rows[:3])]
