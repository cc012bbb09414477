"""Views with too many axes or dims. Axes merge, dims merge, and else a dim becomes a loop."""

from dataclasses import replace
from functools import reduce

from bitline.compiler.codegen.control import nests
from bitline.compiler.codegen.control.affine import added, times
from bitline.compiler.codegen.control.loops import Remedy, Unroll
from bitline.compiler.codegen.control.padding import less_padding, padded_axes
from bitline.errors import DoesNotFit
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.census import view_axes
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Dim, View
from bitline.hardware.isa.spans import Counts, span


def _flattened(x: nests.Operand, counts: Counts, launch: Counts) -> View:
    """Return a view with one last axis in place of all that are not padded, a ring or gathered."""
    view, item_bytes = x.view, ITEM_BYTES[x.view.dtype]
    special = set(padded_axes(view, counts, launch))
    if view.ring:
        special.add(view.ring_axis)
    if x.field == "src" and nests.FIXED in x.places:
        special.add(view.dims[0].axis)
    kept = sorted(special)
    pitches = {a: n // item_bytes for a, n in enumerate(view.strides) if a not in special}
    if len(pitches) < 2:
        return view

    def moved(dim: Dim) -> Dim:
        if dim.step and dim.axis in special:
            return Dim(dim.size, kept.index(dim.axis), dim.step)
        step = dim.step * pitches.get(dim.axis, 0)
        return Dim(dim.size, len(kept), step) if step else Dim(dim.size)

    length = 1 + sum((view.shape[axis] - 1) * pitch for axis, pitch in pitches.items())
    start = reduce(added, (times(view.start[axis], pitch) for axis, pitch in pitches.items()))
    return replace(
        view,
        shape=(*(view.shape[axis] for axis in kept), length),
        strides=(*(view.strides[axis] for axis in kept), item_bytes),
        start=(*(view.start[axis] for axis in kept), start),
        dims=tuple(map(moved, view.dims)),
        ring_axis=kept.index(view.ring_axis) if view.ring else 0,
    )


def _continues(step: isa.Instruction, outer: int, inner_size: int) -> bool:
    """Tell whether in every view a place only continues the next, so that one dim can do both."""
    if nests.role(step, outer) != nests.role(step, outer + 1):
        return False
    for x in nests.operands(step):
        dims = dict(zip(x.places, x.view.dims))
        first, second = dims.get(outer), dims.get(outer + 1)
        if first and second:
            if first.step != second.step * inner_size or (first.step and first.axis != second.axis):
                return False
        elif first or second:
            return False
    return True


def _merged(step: isa.Instruction) -> isa.Instruction | None:
    """Return the same work with one dim less, if that costs nothing."""
    sizes = nests.sizes(step)
    for place, size in sizes.items():
        if size == Affine(1) and nests.role(step, place) != "column":
            return nests.without(step, place)
        inner = sizes.get(place + 1)
        if inner and not inner.varies and _continues(step, place, inner.at(())):
            both = nests.cut(step, place + 1, Affine(), times(size, inner.at(())))
            return nests.without(both, place)
    return None


def _peeled(
    step: isa.Instruction, counts: Counts, launch: Counts, crowded: nests.Operand
) -> Remedy | None:
    """Return a loop in place of a dim of a view: its shortest, which adds the fewest rounds."""
    sizes = nests.sizes(step)
    places = [
        place
        for place in crowded.places
        if place in sizes and nests.can_cut(step, place) and nests.role(step, place) != "column"
    ]
    places = [place for place in places if not sizes[place].launch]
    if not places:
        return None
    place = min(places, key=lambda p: (sizes[p].varies, span(sizes[p], counts, launch)[1]))
    if sizes[place].steps:  # an edge tile, and a loop's count cannot vary
        return Unroll(len(sizes[place].steps) - 1)
    index = Affine(0, (0,) * len(counts) + (1,))
    inner = nests.without(nests.cut(step, place, index, Affine(1)), place)
    signals = tuple(replace(x, last=(*x.last, len(counts))) for x in step.signals)
    return [isa.Loop(sizes[place].at(())), replace(inner, signals=signals), isa.End()]


def fewer_axes(step: isa.Instruction, counts: Counts, launch: Counts, limit: int) -> Remedy | None:
    """Return one step towards views of at most `limit` axes and dims, if any has more."""
    if view_axes(step) <= limit:
        return None
    operands = nests.operands(step)
    widest = max(operands, key=lambda x: len(x.view.shape))
    if len(widest.view.shape) > limit:
        view = _flattened(widest, counts, launch)
        if view != widest.view:
            return [nests.with_views(step, lambda x: view if x == widest else x.view)]
        if parts := less_padding(step, counts, launch, widest):
            return parts
    else:
        # Views keep their tensors' axes where they can, since the debugger goes by those.
        flat = nests.with_views(step, lambda x: _flattened(x, counts, launch))
        if merged := _merged(step) or _merged(flat):
            return [merged]
        if loop := _peeled(step, counts, launch, max(operands, key=lambda x: len(x.view.dims))):
            return loop
    raise DoesNotFit(
        f"a {isa.mnemonic(type(step))} needs views of {view_axes(step)} axes or dims, and the "
        f"chip has {limit} (control.view_axes)",
        {"control.view_axes": view_axes(step)},
    )
