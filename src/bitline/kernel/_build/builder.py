"""What a kernel function is given to build with."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from math import prod
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np

from bitline._base.arguments import one_of, whole
from bitline._base.types import Shape
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.hardware.isa.instructions import Engine, Function, Reduction
from bitline.hardware.isa.validate import _ARITY, _FLOAT_ONLY, _INTEGER_ONLY
from bitline.kernel._build.tensor import KernelBuffer, Tensor, check_dtype
from bitline.kernel._build.trace import KernelTrace, Term

_FUNCTIONS, _REDUCTIONS = get_args(Function), get_args(Reduction)
_MAX_SLOTS = 64
_MOST = (1 << 63) - 1
BYTES = ("int8", "uint8")


class Fields:
    """This holds values by name, which are read as attributes or as items."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update({name: _field(value) for name, value in values.items()})

    def __getattr__(self, name: str) -> Any:
        hint = nearest(name, vars(self)) if vars(self) else "it has none"
        raise AttributeError(f"the tiling data has no field '{name}': {hint}")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


def _field(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_field, value)]
    return Fields(value) if isinstance(value, Mapping) else value


def read_shape(what: str, shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        lengths = (-1,)
    if min(lengths, default=0) < 0:
        raise BitlineError(f"the shape of {what} must be whole numbers, and is {shape!r}")
    return lengths


def read_dtype(what: str, dtype: Any) -> str:
    try:
        return check_dtype(what, dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    except TypeError:
        raise BitlineError(f"the type of {what} must be a name such as 'float32'") from None


def _number(x: Any) -> int | float:
    if isinstance(x, Integral | np.bool_):
        return whole("an integer", int(x), -_MOST - 1, _MOST)
    return float(x)


def takes_bytes(chip: Chip) -> bool:
    """Tell whether the matrix unit can multiply by weights that come from `shared`."""
    return not chip.matrix.holds_weights or bool(chip.matrix.work_arrays)


def on_matrix_unit(chip: Chip, dst: Tensor, factors: Sequence[Any]) -> bool:
    """Tell whether the matrix unit takes a sum of these factors' products."""
    suits = (len(factors), dst.scope, dst.dtype) == (2, "register", "int32")
    return suits and all(x.dtype in BYTES for x in factors) and takes_bytes(chip)


class Kernel:
    """A kernel function builds one core's work with this. Operations take effect in call order."""

    def __init__(
        self,
        trace: KernelTrace,
        core: int,
        cores: int,
        tiling: Mapping[str, Any],
        tiling_key: int,
        attrs: Mapping[str, Any],
    ) -> None:
        self._trace = trace
        self.chip = trace.chip
        self.core = core
        self.cores = cores
        self.tiling = Fields(tiling)
        self.tiling_key = tiling_key
        self.attrs = dict(attrs)

    def alloc(self, name: str, scope: str, shape: Any, dtype: Any, *, buffering: int = 1) -> Tensor:
        """Return a buffer with `buffering` slots. Asking for a name again gives its next slot.

        All cores share a buffer in `global`, and each has its own in `shared` and `register`.
        """
        what = f"the buffer '{name}'"
        lengths = read_shape(what, shape)
        slots = whole("buffering", buffering, 1, _MAX_SLOTS)
        if scope == "global" and slots > 1:
            raise BitlineError(f"{what} is in global, which has no buffering")
        place = one_of("scope", scope, SCOPES), self.core
        wanted = KernelBuffer(
            str(name), *place, read_dtype(what, dtype), max(prod(lengths), 1), slots
        )
        return self._trace.allocate(wanted).whole(lengths)

    def free(self, buffer: Tensor) -> None:
        """Give a buffer's room to those that are allocated later. Its views end with it."""
        if isinstance(buffer, Tensor) and buffer.scope == "global":
            raise BitlineError(f"{buffer} cannot be freed, since all cores share global")
        self._check(buffer)
        self._trace.free(buffer._buffer)

    @contextmanager
    def temporary(
        self, name: str, scope: str, shape: Any, dtype: Any, *, buffering: int = 1
    ) -> Iterator[Tensor]:
        """Allocate a buffer for a `with` block, and free it at the block's end."""
        if scope == "global":
            raise BitlineError(f"'{name}' cannot be temporary, since all cores share global")
        buffer = self.alloc(name, scope, shape, dtype, buffering=buffering)
        yield buffer
        if not buffer._buffer.is_freed and buffer._allocation == buffer._buffer.allocation:
            self.free(buffer)

    def copy(self, dst: Tensor, src: Tensor) -> None:
        """Copy `src` to `dst` by DMA, between any two scopes. `src` broadcasts."""
        self._check(dst, src)
        if dst.dtype != src.dtype:
            raise BitlineError(f"copy keeps the type, so it cannot take {src} to {dst}: use 'cast'")
        loads = src.scope == "global" != dst.scope
        self._add("load" if loads else "store", "copy", "", dst, src._broadcast(dst.shape))

    def vector(self, fn: str, dst: Tensor, *args: Term) -> None:
        """Compute `dst = fn(*args)` elementwise, from numbers or from tensors that broadcast."""
        one_of("vector function", fn, _FUNCTIONS)
        if len(args) != (arity := _ARITY.get(fn, 1)):
            plural = "s" if arity > 1 else ""
            raise BitlineError(f"'{fn}' takes {arity} argument{plural}, not {len(args)}")
        self._check(dst, *(x for x in args if not isinstance(x, Real | np.bool_)), unit="vector")
        terms = [x._broadcast(dst.shape) if isinstance(x, Tensor) else _number(x) for x in args]
        self._check_types(fn, dst, *terms)
        if dst.dtype == "float16":  # which is worked on in parts
            terms = [
                self._apart(f"argument {n}", x, dst)
                if isinstance(x, Tensor) and not x._is_same(dst)
                else x
                for n, x in enumerate(terms, 1)
            ]
        self._add("vector", "vector", fn, dst, *terms)

    def reduce(
        self, fn: str, dst: Tensor, src: Tensor, *, axis: Any = -1, accumulate: bool = False
    ) -> None:
        """Take the sum, max or min over one axis or several, which `dst` may keep with length 1."""
        one_of("reduction", fn, _REDUCTIONS)
        self._check(dst, src, unit="vector")
        rank = len(src.shape)
        given = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        axes = {whole(f"the axis of {src}", a, -rank, rank - 1) % rank for a in given}
        kept = tuple(1 if a in axes else n for a, n in enumerate(src.shape))
        if dst.shape == tuple(n for a, n in enumerate(src.shape) if a not in axes):
            dst = dst[tuple(None if a in axes else slice(None) for a in range(rank))]
        if dst.shape != kept:
            raise BitlineError(f"reducing {src} gives {list(kept)}, which does not suit {dst}")
        self._fold(fn, dst._broadcast(src.shape), [src], accumulate)

    def matmul(self, dst: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> None:
        """Compute `dst = a @ b`. The matrix unit takes 8-bit integers, the vector unit the rest."""
        self._check(dst, a, b, unit="matrix")
        ranks = [len(x.shape) for x in (dst, a, b)]
        inner = min(ranks) >= 2 and a.shape[-1] == b.shape[-2]
        if not inner or dst.shape[-2:] != (a.shape[-2], b.shape[-1]):
            raise BitlineError(f"the shapes do not suit {dst} = {a} @ {b}")
        if (
            a.dtype in BYTES
            and b.dtype in BYTES
            and (dst.scope, dst.dtype) != ("register", "int32")
        ):
            raise BitlineError(f"the matrix unit gives int32 in register, and cannot write {dst}")
        shape = *dst.shape, a.shape[-1]
        factors = a[..., None, :], b.transpose(*range(ranks[2] - 2), -1, -2)[..., None, :, :]
        spread = [x._broadcast(shape) for x in factors]
        self._fold("sum", dst[..., None]._broadcast(shape), spread, accumulate)

    def barrier(self) -> None:
        """Make all cores finish their earlier transfers before any starts a later one."""
        self._trace.barrier(self.core)

    def _check(self, dst: Any, *sources: Any, unit: str = "") -> None:
        """Refuse operands that this core, or that `unit` of it, cannot read or write."""
        for x in (dst, *sources):
            if not isinstance(x, Tensor):
                raise BitlineError(f"expected a buffer or a view of one, not {x!r:.60}")
            if x._buffer.is_freed:
                raise BitlineError(f"{x} is used after it was freed")
            if x._allocation != x._buffer.allocation:
                raise BitlineError(f"this view of {x} is from before it was allocated again")
            if x.scope != "global" and x._buffer.core != self.core:
                raise BitlineError(f"{x} belongs to core {x._buffer.core}: pass it through global")
            if unit and x.scope == "global":
                raise BitlineError(f"the {unit} unit cannot reach {x}: copy it by way of shared")
            if unit and "float" in x.dtype and not self._trace.chip.vector.floats:
                raise BitlineError(f"{self.chip.name} has no floats, and cannot compute on {x}")
        if dst._buffer.read_only:
            raise BitlineError(f"{dst} is an input, and cannot be written")

    def _check_types(self, fn: str, *terms: Term) -> None:
        reals = [x for x in terms if "float" in getattr(x, "dtype", type(x).__name__)]
        if reals and not self._trace.chip.vector.floats:
            raise BitlineError(f"{self.chip.name} has no floats, and cannot compute on {reals[0]}")
        if reals and fn in _INTEGER_ONLY:
            raise BitlineError(f"'{fn}' is for integers, and cannot take {reals[0]}")
        if not reals and fn in _FLOAT_ONLY:
            raise BitlineError(f"'{fn}' is for floats, and cannot take {terms[1]} to {terms[0]}")

    def _apart(self, role: str, x: Tensor, dst: Tensor) -> Tensor:
        """Return `x`, or a copy if one part of an operation could overwrite what a later reads."""
        if not x._overlaps(dst):
            return x
        distinct = x._distinct()
        saved = self.alloc(f"{x.dtype} copy of {role}", "shared", distinct.shape, x.dtype)
        self.copy(saved, distinct)
        return saved._broadcast(x.shape)

    def _add(
        self, engine: Engine, kind: str, fn: str, *terms: Any, accumulate: bool = False
    ) -> None:
        if 0 not in terms[0].shape:
            self._trace.add((self.core, engine), kind, fn, terms, accumulate)

    def _as_float32(self, role: str, x: Tensor, is_read: bool = True) -> Tensor:
        """Return a float32 twin of a float16 tensor, filled if `is_read`; any other as it is."""
        if x.dtype != "float16":
            return x
        distinct = x._distinct()
        wide = self.alloc(f"float32 {role}", "shared", distinct.shape, "float32")
        if is_read:
            self.vector("cast", wide, distinct)
        return wide._broadcast(x.shape)

    def _fold(self, fn: str, dst: Tensor, factors: list[Tensor], accumulate: bool) -> None:
        """Reduce one factor, or the product of two, into `dst`, on the unit that suits them.

        All have one shape, and `dst` repeats along the dims that are reduced.
        """
        if not dst.size:
            if dst._distinct().size and not accumulate:
                raise BitlineError(f"there is nothing to reduce into {dst._distinct()}")
            return
        long = [axis for axis, length in enumerate(dst.shape) if length > 1]
        kept = [axis for axis in long if dst._strides[axis]]
        depth = [axis for axis in long if not dst._strides[axis]]
        if on_matrix_unit(self.chip, dst, factors):
            self._multiply(dst, *factors, kept=kept, depth=depth, accumulate=bool(accumulate))
            return
        if len(factors) == 2 and not takes_bytes(self.chip):
            self._trace.bypasses_arrays = True
        roles = zip(("terms", "factors"), factors)
        wide = [self._apart(role, self._as_float32(role, x), dst) for role, x in roles]
        total = self._as_float32("totals", dst, accumulate)._axes(kept)
        sources = (x._axes(kept + depth) for x in wide)
        self._add("vector", "reduce", fn, total, *sources, accumulate=bool(accumulate))
        if dst.dtype == "float16":
            self.vector("cast", dst._axes(kept), total)

    def _multiply(
        self, dst: Tensor, *factors: Tensor, kept: list[int], depth: list[int], accumulate: bool
    ) -> None:
        """Add the MATMULs of a product. Each has one dim of columns, so others are unrolled."""
        dst, x, w = (tensor[..., None] for tensor in (dst, *factors))
        rows = [axis for axis in kept if not w._strides[axis]]
        groups = [axis for axis in kept if w._strides[axis] and x._strides[axis]]
        others = [axis for axis in kept if axis not in rows + groups] or [len(dst.shape) - 1]
        *outer, column = sorted(others, key=lambda axis: dst.shape[axis])
        orders = [*rows, *groups, column], rows + groups + depth, [*groups, column, *depth]
        for index in product(*(range(dst.shape[axis]) for axis in outer)):
            at = dict(zip(outer, index))
            key = tuple(slice(at.get(axis), None) for axis in range(max(at, default=-1) + 1))
            views = (tensor[key]._axes(order) for tensor, order in zip((dst, x, w), orders))
            self._add("matrix", "matmul", str(len(groups)), *views, accumulate=accumulate)
