"""Design rules. The layout is cut into windows of a tile each, and equal ones are checked once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice, product
from typing import Any

from bitline._base.progress import track
from bitline.macro.checks.drawn import Drawn
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.design import TILE, Macro
from bitline.macro.frame import frame
from bitline.macro.technology import Technology
from bitline.macro.tools import klayout

_PLACES = 3  # shown for each rule


def _markers(technology: Technology, shapes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each rule's text, with the edge pairs or polygons that break it."""
    db = klayout()
    for name, layer in technology.layers.items():
        yield f"{name} width under {layer.width_nm} nm", shapes[name].width_check(layer.width_nm)
        # By edges: polygon by polygon, each pad would be held against a whole supply comb.
        near = shapes[name].edges().space_check(layer.space_nm)
        yield f"{name} spacing under {layer.space_nm} nm", near
    for rule in technology.enclosures:
        outer = sum((shapes[name] for name in rule.outer), db.Region())
        text = f"enclosure of {rule.inner} by {' or '.join(rule.outer)} under {rule.nm} nm"
        yield text, shapes[rule.inner].sized(rule.nm) - outer
    for pair in technology.separations:
        a, b = pair.layers
        yield (
            f"{a} to {b} spacing under {pair.nm} nm",
            shapes[a].separation_check(shapes[b], pair.nm),
        )
    for pair in technology.overhangs:
        a, b = pair.layers
        short = shapes[a].enclosing_check(shapes[b], pair.nm, False, db.Region.Projection)
        yield f"overhang of {a} past {b} under {pair.nm} nm", short


def _broken(macro: Macro, drawn: Drawn, cell: Any, window: Any, halo: Any) -> dict[str, list[Any]]:
    """Return where each rule is broken in a window, as points from the window's corner.

    Cutting shapes off at the halo breaks no rule inside the window.
    """
    db = klayout()
    shapes = {
        name: (db.Region(cell.begin_shapes_rec_touching(layer, halo)) & halo).merged()
        for name, layer in drawn.layers.items()
    }
    broken = {}
    for rule, markers in _markers(macro.technology, shapes):
        boxes = (marker.bbox() for marker in markers.each())
        inside = ((box & window).center() - window.p1 for box in boxes if box.touches(window))
        if points := list(islice(inside, _PLACES + 1)):
            broken[rule] = points
    return broken


def _tiles_at_top(drawn: Drawn, tile: Any) -> Drawn:
    """Return a copy of a layout in which nothing lies between the top cell and the tiles."""
    layout = drawn.layout.dup()
    top = layout.cell(drawn.top.name)

    def is_large(instance: Any) -> bool:
        box = instance.cell.bbox()
        return bool(box.width() > 2 * tile.width() or box.height() > 2 * tile.height())

    while large := [instance for instance in top.each_inst() if is_large(instance)]:
        for instance in large:
            instance.flatten(1)
    for array in [instance for instance in top.each_inst() if instance.is_regular_array()]:
        array.explode()
    return Drawn(layout, top, drawn.layers)


def _content(drawn: Drawn, halo: Any) -> Hashable:
    """Return a key that is equal for windows which hold the same shapes and instances."""
    back = klayout().Trans(-halo.left, -halo.bottom)
    moved = klayout().ICplxTrans(back)
    parts = [
        (-1, i.cell_index, str(moved * i.cplx_trans)) for i in drawn.top.each_touching_inst(halo)
    ]
    for layer in drawn.layers.values():
        for shape in drawn.top.each_touching_shape(layer, halo):
            if not shape.is_text():
                form = shape.bbox() & halo if _is_box(shape) else shape.polygon
                parts.append((layer, 0, str(form and form.transformed(back))))
    return frozenset(parts)


def _is_box(shape: Any) -> bool:
    return bool(shape.is_box() or (shape.polygon is not None and shape.polygon.is_box()))


def design_rules(macro: Macro, original: Drawn) -> MacroCheck:
    """Check the layout against the technology's rules, each distinct window once."""
    db = klayout()
    across, up = macro.cell.size_nm
    tile, outline = db.Box(0, 0, TILE * across, TILE * up), db.Box(*frame(macro).outline)
    drawn = _tiles_at_top(original, tile)
    reach = 2 * macro.technology.reach_nm + 1
    rows = range(outline.bottom // tile.top, outline.top // tile.top + 1)
    columns = range(outline.left // tile.right, outline.right // tile.right + 1)
    known: dict[Hashable, dict[str, list[Any]]] = {}
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for i, j in track("Checking design rules", list(product(rows, columns))):
        window = tile.moved(j * tile.right, i * tile.top)
        halo = window.enlarged(reach, reach)
        if (content := _content(drawn, halo)) not in known:
            known[content] = _broken(macro, drawn, drawn.top, window, halo)
        for rule, points in known[content].items():
            for point in points:
                places[rule][macro.where(window.left + point.x, window.bottom + point.y)] = None
    leaf = drawn.layout.cell(macro.cell.name)
    in_leaf = _broken(macro, drawn, leaf, leaf.bbox(), leaf.bbox()) if leaf and places else {}
    faults = []
    for rule, spots in places.items():
        rest = "; and elsewhere" if len(spots) > _PLACES else ""
        cause = f". It is in the cell {macro.cell.name} itself" if rule in in_leaf else ""
        faults.append(f"{rule} at {'; '.join(islice(spots, _PLACES))}{rest}{cause}")
    for layer in set(drawn.layout.layer_indexes()) - set(drawn.layers.values()):
        if not (box := drawn.top.bbox(layer)).empty():
            name = drawn.layout.get_info(layer)
            faults.append(
                f"layer {name} is not the technology's, at {macro.where(box.left, box.bottom)}"
            )
    for index in original.top.each_parent_cell():
        name = original.layout.cell(index).name
        faults.append(
            f"the GDS cell {name} holds the macro, and is not checked: draw in {macro.name}"
        )
    if not drawn.top.bbox().empty() and not drawn.top.bbox().inside(outline):
        faults.append(f"shapes reach {drawn.top.dbbox()} um, beyond the macro's outline")
    summary = f"{len(rows) * len(columns):,} windows, {len(known)} of them distinct"
    return checked("design rules", summary, faults, windows=len(known))
