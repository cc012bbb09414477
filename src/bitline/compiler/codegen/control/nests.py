"""An instruction's dims as one nest, in which each view has some places. Parts can be cut out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bitline.compiler.codegen.control.affine import added, times
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine, Dim, View
from bitline.hardware.isa.validate import uses_floats

# The place of a dim that an instruction needs as it is: a table's, or the one that is gathered.
FIXED = -1


@dataclass(frozen=True)
class Operand:
    field: str
    index: int | None  # within the field, if that holds several
    view: View
    places: tuple[int, ...]  # of its dims in the nest


def _places(step: isa.Instruction) -> dict[str, Sequence[int]]:
    """Return the places of each field whose dims are not simply the first of the nest."""
    match step:
        case isa.Matmul():
            column = len(step.x.dims)
            depth = column - step.depth
            w = [*range(depth - step.groups, depth), column, *range(depth, column)]
            return {"dst": [*range(depth), column], "w": w}
        case isa.Gather():
            return {"src": [FIXED, *range(len(step.indices.dims), len(step.dst.dims))]}
        case isa.Lut():
            return {"table": [FIXED]}
    return {}


def operands(step: isa.Instruction) -> list[Operand]:
    found, special = [], _places(step)
    for field, value in vars(step).items():
        items = enumerate(value) if isinstance(value, tuple) else [(None, value)]
        for index, view in items:
            if isinstance(view, View):
                places = tuple(special.get(field, range(len(view.dims))))
                found.append(Operand(field, index, view, places))
    return found


def with_views(step: isa.Instruction, change: Callable[[Operand], View]) -> isa.Instruction:
    fields: dict[str, Any] = {}
    for x in operands(step):
        if x.index is None:
            fields[x.field] = change(x)
        else:
            items = fields.get(x.field, getattr(step, x.field))
            fields[x.field] = (*items[: x.index], change(x), *items[x.index + 1 :])
    return replace(step, **fields)


def sizes(step: isa.Instruction) -> dict[int, Affine]:
    """Return the size at each place of the nest."""
    pairs = (pair for x in operands(step) for pair in zip(x.places, x.view.dims))
    return {place: dim.size for place, dim in pairs if place != FIXED}


def role(step: isa.Instruction, place: int) -> str:
    """Return whether a place is a "row", "group" or "column" of the result, or a "depth"."""
    if isinstance(step, isa.Matmul):
        column = len(step.x.dims)
        depth = column - step.depth
        firsts = {"column": column, "depth": depth, "group": depth - step.groups, "row": 0}
        return next(name for name, first in firsts.items() if place >= first)
    return "depth" if isinstance(step, isa.Reduce) and place >= len(step.dst.dims) else "row"


def can_cut(step: isa.Instruction, place: int) -> bool:
    """Tell whether an instruction can be done in parts along a place.

    The host moves whole tensors, and rectangles of cells take whole vectors. A sum of floats
    depends on its order, which only a cut of its outermost depth leaves as it is.
    """
    if isinstance(step, isa.Reduce) and step.fn == "sum" and uses_floats(step):
        return all(dim.size == Affine(1) for dim in step.src.dims[len(step.dst.dims) : place])
    if isinstance(step, isa.Matmul) and step.rects:
        return role(step, place) == "row"
    return not isinstance(step, isa.Write | isa.Read | isa.Setw)


def cut(step: isa.Instruction, place: int, first: Affine, size: Affine) -> isa.Instruction:
    """Return the part of an instruction that has `size` elements of a place, from `first` on."""

    def part(x: Operand) -> View:
        if place not in x.places:
            return x.view
        dims, start, at = list(x.view.dims), list(x.view.start), x.places.index(place)
        old = dims[at]
        dims[at] = Dim(size, old.axis, old.step)
        if old.step:
            start[old.axis] = added(start[old.axis], times(first, old.step))
        return replace(x.view, dims=tuple(dims), start=tuple(start))

    result = with_views(step, part)
    if isinstance(result, isa.Matmul | isa.Reduce) and role(step, place) == "depth":
        return replace(result, keep=added(result.keep, first))  # later parts add to the first
    return result


def without(step: isa.Instruction, place: int) -> isa.Instruction:
    """Return an instruction that stays at the first element of a place, and lacks its dims."""

    def fewer(x: Operand) -> View:
        return replace(x.view, dims=tuple(d for d, p in zip(x.view.dims, x.places) if p != place))

    result = with_views(step, fewer)
    if isinstance(result, isa.Matmul) and role(step, place) == "depth":
        return replace(result, depth=result.depth - 1)
    if isinstance(result, isa.Matmul) and role(step, place) == "group":
        return replace(result, groups=result.groups - 1)
    return result
