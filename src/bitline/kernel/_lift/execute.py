"""Running a recorded kernel on buffers that hold the ids of values in place of numbers."""

from collections.abc import Sequence
from math import prod

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.arithmetic import compute
from bitline.compiler.graph.custom import CannotLift
from bitline.compiler.graph.expr import arg, call
from bitline.compiler.graph.nodes import Node
from bitline.kernel._build.tensor import KernelBuffer, Tensor
from bitline.kernel._build.trace import Term
from bitline.kernel._lift.record import Recording, Step
from bitline.kernel._lift.values import MAX_VALUES, NOTHING, Kind, Values

_NOBODY, _SEVERAL = -1, -2  # in place of the core that touched an element


def _dtype(x: Tensor) -> str:
    """Return a tensor's type in the graph, where every float is a float32."""
    return x.dtype.replace("float16", "float32")


def _view(cells: Array, x: Tensor) -> Array:
    strides = [stride * cells.itemsize for stride in x._strides]
    return np.ndarray(x.shape, cells.dtype, cells, x._offset * cells.itemsize, strides)


def _columns(arrays: Sequence[Array]) -> Array:
    return np.stack(np.broadcast_arrays(*arrays), -1).reshape(-1, len(arrays))


class _Machine:
    """This holds a kernel's buffers. It runs the cores one by one, which needs them not to race."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.cells: dict[KernelBuffer, Array] = {}
        # The cores that have written and read each element of `global` since the last barrier.
        self.touched: dict[KernelBuffer, Array] = {}

    def _cells(self, buffer: KernelBuffer) -> Array:
        if buffer not in self.cells:
            if buffer.elements > MAX_VALUES:
                raise CannotLift(f"'{buffer.name}' has more than {MAX_VALUES:,} elements")
            self.cells[buffer] = np.full(buffer.elements, NOTHING, np.int32)
        return self.cells[buffer]

    def _touch(self, x: Tensor, core: int, writes: bool) -> None:
        if x.scope != "global" or x._buffer.read_only:
            return
        if x._buffer not in self.touched:
            self.touched[x._buffer] = np.full((2, x._buffer.elements), _NOBODY, np.int32)
        writers, readers = (_view(cores, x._distinct()) for cores in self.touched[x._buffer])
        rivals = (writers, readers) if writes else (writers,)
        if any(((cores != _NOBODY) & (cores != core)).any() for cores in rivals):
            raise CannotLift(f"two cores use '{x._buffer.name}' with no barrier between them")
        if writes:
            writers[...] = core
        else:
            readers[...] = np.where((readers == _NOBODY) | (readers == core), core, _SEVERAL)

    def held(self, x: Tensor) -> Array:
        ids = _view(self._cells(x._buffer), x).copy()
        if (ids == NOTHING).any():
            raise CannotLift(f"it leaves elements of '{x._buffer.name}' unwritten")
        return ids

    def _read(self, x: Tensor, core: int) -> Array:
        self._touch(x, core, writes=False)
        return self.held(x)

    def _vector(self, step: Step) -> Array:
        def is_real(x: Term) -> bool:
            return "float" in x.dtype if isinstance(x, Tensor) else isinstance(x, float)

        number_type = "float32" if any(map(is_real, (step.dst, *step.sources))) else "int64"
        with np.errstate(over="ignore"):
            sources = [
                self._read(x, step.core)
                if isinstance(x, Tensor)
                else self.values.number(np.array(x).astype(number_type)).reshape(())
                for x in step.sources
            ]
        dtypes = [_dtype(x) if isinstance(x, Tensor) else number_type for x in step.sources]
        if step.fn == "cast" and dtypes == [_dtype(step.dst)]:
            return sources[0]
        shape = np.broadcast_shapes(*(x.shape for x in sources))
        kind, args = Kind("apply", step.fn, _dtype(step.dst), len(sources)), _columns(sources)
        if not self.values.are_constant(args).all():
            return self.values.computed(kind, args).reshape(shape)
        formula = call(step.fn, *map(arg, range(len(dtypes)), dtypes), dtype=kind.dtype)
        data = compute(formula, [self.values.data(column) for column in args.T])
        return self.values.folded(kind, args, data).reshape(shape)

    def _fold(self, step: Step) -> tuple[Tensor, Array]:
        """Return the elements that a reduction or a product writes, and their values."""
        long = [axis for axis, length in enumerate(step.dst.shape) if length > 1]
        kept = [axis for axis in long if step.dst._strides[axis]]
        depth = [axis for axis in long if axis not in kept]
        dst, length = step.dst._axes(kept), prod(step.dst.shape[axis] for axis in depth)
        args = [np.array(NOTHING, np.int32)] * 3
        for place, source in enumerate(step.sources):
            assert isinstance(source, Tensor)
            if not np.can_cast(_dtype(source), _dtype(dst)) and "float" not in dst.dtype:
                raise CannotLift(f"it reduces {source.dtype} into {dst.dtype}")
            x = source._axes(kept + depth)
            # A factor's rows repeat for each row of the other factor, and are noted once.
            x = x[tuple(slice(None if stride else 1) for stride in x._strides[: len(kept)])]
            members = self._read(x, step.core).reshape(-1, length)
            args[place] = self.values.rows(members).reshape(x.shape[: len(kept)])
        if step.accumulate:
            args[2] = self._read(dst, step.core)
        kind = Kind("fold", step.fn, _dtype(dst), len(step.sources), length, step.accumulate)
        shape = np.broadcast_shapes(*(x.shape for x in args))
        return dst, self.values.computed(kind, _columns(args)).reshape(shape)

    def run(self, step: Step) -> None:
        dst = step.dst
        if step.kind in ("alloc", "free"):
            if step.kind == "free" or dst._buffer.slots > 1:
                self.cells.pop(dst._buffer, None)
            return
        if step.kind == "fold":
            dst, ids = self._fold(step)
        elif step.kind == "vector":
            ids = self._vector(step)
        else:
            assert isinstance(step.sources[0], Tensor)
            ids = self._read(step.sources[0], step.core)
        cells = self._cells(dst._buffer)
        self._touch(dst, step.core, writes=True)
        _view(cells, dst)[...] = ids


def execute(
    recording: Recording, inputs: Sequence[Node]
) -> tuple[Values, list[Array], list[Array]]:
    """Return all that a kernel computes, and the ids of its inputs and of its outputs."""
    values = Values()
    machine = _Machine(values)
    for number, (tensor, node) in enumerate(zip(recording.inputs, inputs)):
        machine.cells[tensor._buffer] = (
            values.weights(number, node.data.astype(node.dtype))
            if node.is_constant
            else values.input(number, node.size, node.dtype)
        )
    for phase in recording.phases:
        machine.touched.clear()
        for step in phase:
            machine.run(step)
    tensors = values.merge([machine.held(x) for x in (*recording.inputs, *recording.outputs)])
    return values, tensors[: len(inputs)], tensors[len(inputs) :]
