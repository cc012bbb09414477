"""Instructions with too many padded axes are split into parts that lie inside or outside."""

from dataclasses import replace
from itertools import groupby

from bitline.compiler.codegen.control import nests
from bitline.compiler.codegen.control.loops import Remedy, Unroll
from bitline.errors import DoesNotFit
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Dim, View
from bitline.hardware.isa.spans import Counts, span

GUARDS = 4  # an address generator has so many, and each padded axis takes one


def _reach(view: View, axis: int, counts: Counts, launch: Counts) -> tuple[int, int]:
    """Return a view's least and greatest coordinate on an axis, with its dims at their largest."""
    low, high = span(view.start[axis], counts, launch)
    along = (dim for dim in view.dims if dim.step and dim.axis == axis)
    moves = [dim.step * (span(dim.size, counts, launch)[1] - 1) for dim in along]
    return low + sum(min(move, 0) for move in moves), high + sum(max(move, 0) for move in moves)


def padded_axes(view: View, counts: Counts, launch: Counts) -> list[int]:
    """Return the axes on which a view with a fill may stray outside its shape."""
    if view.fill is None:
        return []
    reaches = (_reach(view, axis, counts, launch) for axis in range(len(view.shape)))
    return [a for a, (low, high) in enumerate(reaches) if low < 0 or high >= view.shape[a]]


def all_padding(view: View) -> View:
    """Return a view of the same sizes that reads only its fill, and writes nothing."""
    dims = tuple(Dim(dim.size) for dim in view.dims)
    strides = (ITEM_BYTES[view.dtype],)
    return View(
        view.scope, view.core, view.dtype, view.base, (1,), strides, (Affine(1),), dims, view.fill
    )


def _side(view: View, axis: int, low: int, high: int) -> str:
    if high < 0 or low >= view.shape[axis]:
        return "below" if high < 0 else "above"
    return "inside" if low >= 0 and high < view.shape[axis] else "across"


def _split(
    step: isa.Instruction, counts: Counts, launch: Counts, x: nests.Operand, axis: int
) -> Remedy | None:
    """Return parts that are nearer to lying wholly inside or outside one axis of an operand."""
    view = x.view
    along = {p: dim for p, dim in zip(x.places, view.dims) if dim.step and dim.axis == axis}
    numbers = [view.start[axis], *(dim.size for dim in along.values())]
    if any(n.launch for n in numbers) or not all(nests.can_cut(step, p) for p in along):
        return None
    if loops := max(len(number.steps) for number in numbers):
        return Unroll(loops - 1)
    place = min((p for p in along if along[p].size.at(()) > 1), key=lambda p: along[p].size.at(()))

    def side(index: int) -> str:
        dims = tuple(Dim(Affine(1)) if p == place else d for p, d in zip(x.places, view.dims))
        low, high = _reach(replace(view, dims=dims), axis, counts, launch)
        moved = index * along[place].step
        found = _side(view, axis, low + moved, high + moved)
        return f"across at {index}" if found == "across" else found  # each is split further

    runs = (list(run) for _, run in groupby(range(along[place].size.at(())), side))
    parts = [nests.cut(step, place, Affine(run[0]), Affine(len(run))) for run in runs]
    parts[1:] = (replace(part, waits=()) for part in parts[1:])
    parts[:-1] = (replace(part, signals=()) for part in parts[:-1])
    return parts


def less_padding(
    step: isa.Instruction, counts: Counts, launch: Counts, x: nests.Operand
) -> Remedy | None:
    """Return one step towards fewer padded axes in an operand, if there is a way."""
    view, axes = x.view, padded_axes(x.view, counts, launch)
    if any(_side(view, a, *_reach(view, a, counts, launch)) != "across" for a in axes):
        emptied = nests.with_views(step, lambda y: all_padding(view) if y == x else y.view)
        return [emptied] if emptied != step else None
    # Axes that no loop moves go first, since they need no unrolling.
    axes.sort(key=lambda axis: len(view.start[axis].steps))
    return next(filter(None, (_split(step, counts, launch, x, axis) for axis in axes)), None)


def fewer_guards(step: isa.Instruction, counts: Counts, launch: Counts) -> Remedy | None:
    """Return one step towards an instruction that has guards enough, if it has too few."""
    padded = {x: len(padded_axes(x.view, counts, launch)) for x in nests.operands(step)}
    if (needed := sum(padded.values())) <= GUARDS:
        return None
    for x in sorted(padded, key=padded.__getitem__, reverse=True):
        if remedy := less_padding(step, counts, launch, x):
            return remedy
    raise DoesNotFit(
        f"a {isa.mnemonic(type(step))} has {needed} padded axes, and a chip that states "
        f"[control] has guards for {GUARDS}"
    )
