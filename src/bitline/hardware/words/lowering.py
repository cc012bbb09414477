"""Each kind of instruction as a walk, in the order in which its engine goes through it.

An engine works in beats. A beat takes a run of adjacent elements of each operand, since that is
what one access of a memory gives. So each walk has a slot that is cut into chunks, and an operand
that is adjacent along no dim is taken an element at a time.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import image_bytes
from bitline.hardware.isa.operands import Affine, View
from bitline.hardware.words.fields import BY_COLUMNS, BY_WEIGHTS, DIAGONAL, DIAGONAL_AT_ONCE
from bitline.hardware.words.shape import CoreShape, cell_address, row_bytes
from bitline.hardware.words.walk import Bounds, Slot, Stream, Walk, nest

RESULT = 0  # the operand that is written
WIDE_FUNCTIONS = "div", "rem", "pow", "shl", "bits"  # which only the wide lanes have
_X, _W = 1, 2
_NOTHING = Stream("immediate", "int32")


def _fits_32_bits(number: int | float) -> bool:
    return isinstance(number, float) or -(1 << 31) <= number < 1 << 31


def _operand(operand: isa.Operand) -> View | Stream:
    if isinstance(operand, View):
        return operand
    return Stream("immediate", "int32" if _fits_32_bits(operand) else "int64", value=operand)


def _dims(
    view: View, role: str, first: int = 0, stop: int | None = None
) -> list[tuple[Affine, str]]:
    return [(dim.size, role) for dim in view.dims[first:stop]]


def _chunks(slot: Slot) -> int:
    return -(-slot.most // slot.chunk)


def _others(walk: Walk, *taken: Slot | None) -> list[Slot]:
    """Slots may be equal, so they are told apart by identity."""
    return [slot for slot in walk.slots if not any(slot is other for other in taken)]


def _transfer(walk: Walk, shape: CoreShape) -> Walk:
    """Keep the order, which the host relies on, and move the innermost slot in runs if it can."""
    item_bytes, slots = walk.streams[RESULT].item_bytes, list(walk.slots)
    in_memory = [n for n, x in enumerate(walk.streams[:2]) if x.space != "link"]
    last = slots[-1] if slots else None
    adjacent = last and all(last.steps[n] == item_bytes for n in in_memory)
    if last and adjacent and last.is_run and not any(last.steps[2:]):
        slots[-1] = replace(last, chunk=shape.beat_bytes // item_bytes)
    else:
        slots.append(walk.single_slot("each"))
    return replace(walk, slots=tuple(slots))


def _copy(dst: View | Stream, src: View | Stream, shape: CoreShape, bounds: Bounds) -> Walk:
    view = dst if isinstance(dst, View) else src
    assert isinstance(view, View)
    every = range(len(view.dims))
    walk = _transfer(nest(_dims(view, "each"), [(dst, every), (src, every)], bounds), shape)
    # Such a load need not wait for those before it, which hides the latency of `global`.
    spaces = [stream.space for stream in walk.streams]
    overlaps = spaces[1] == "global" and spaces[0] in ("shared", "register") and not walk.guards
    return replace(walk, fields={"overlaps": int(overlaps)})


def _gather(step: isa.Gather, shape: CoreShape, bounds: Bounds) -> Walk:
    count, picked = len(step.indices.dims), step.src.dims[0]
    rows = replace(step.src, dims=step.src.dims[1:])
    operands = [
        (step.dst, range(len(step.dst.dims))),
        (rows, range(count, len(step.dst.dims))),
        (step.indices, range(count)),
    ]
    walk = _transfer(nest(_dims(step.dst, "each"), operands, bounds), shape)
    return replace(walk, fields={"length": picked.size, "pitch": step.src.strides[picked.axis]})


def _setw(step: isa.Setw, chip: Chip, shape: CoreShape) -> Walk:
    """Go by arrays and rows, so that no beat crosses the end of a row."""
    matrix, size = chip.matrix, image_bytes(chip.matrix)
    sizes_and_steps = [
        (step.src.shape[0] // size, (cell_address(matrix, 1, 0), size), 1),
        (matrix.rows, (cell_address(matrix, 0, 1), row_bytes(matrix)), 1),
        (row_bytes(matrix), (1, 1), shape.beat_bytes),
    ]
    slots = tuple(
        Slot(Affine(count), count, "each", steps, (), chunk=chunk)
        for count, steps, chunk in sizes_and_steps
    )
    cells = Stream("arrays", "uint8", Affine(cell_address(matrix, step.array, 0)))
    return Walk(slots, (cells, Stream("global", "uint8", Affine(step.src.base))), ())


def _across_lanes(walk: Walk, shape: CoreShape, is_wide: bool) -> Walk:
    """Spread over the lanes the slot that leaves the fewest beats, and put it outermost.

    What differs only by lane, such as each channel's bias, is then fetched once for each chunk.
    """
    result = walk.streams[RESULT]
    is_wide |= any(stream.dtype == "int64" for stream in walk.streams)
    lanes = shape.wide_lanes if is_wide else shape.lanes
    width = min(lanes, shape.port_bytes(result.space) // result.item_bytes)
    suitable = [
        slot
        for slot in walk.slots
        if slot.role == "each"
        and slot.is_run
        and slot.steps[RESULT] == result.item_bytes
        and all(step in (0, x.item_bytes) for step, x in zip(slot.steps, walk.streams))
    ]
    best = min(suitable, key=lambda x: _chunks(replace(x, chunk=width)) / x.most, default=None)
    first = replace(best, chunk=width) if best else walk.single_slot("each")
    return replace(walk, slots=(first, *_others(walk, best)))


def _elementwise(step: isa.Vec | isa.Rescale, shape: CoreShape, bounds: Bounds) -> Walk:
    every = range(len(step.dst.dims))
    operands = [(_operand(x), every) for x in (step.dst, *step.reads)]
    if isinstance(step, isa.Vec):
        overflows = step.dst.dtype == "bool" and step.fn in ("add", "sub", "mul", "mad")
        is_wide = overflows or step.fn in WIDE_FUNCTIONS
    else:
        is_wide = not all(map(_fits_32_bits, (step.zero, step.low, step.high)))
    return _across_lanes(nest(_dims(step.dst, "each"), operands, bounds), shape, is_wide)


def _lut(step: isa.Lut, shape: CoreShape, bounds: Bounds) -> Walk:
    every, (entries,) = range(len(step.dst.dims)), step.table.dims
    table = replace(step.table, dims=())
    operands = [(step.dst, every), (_operand(step.src), every), (table, range(0))]
    walk = _across_lanes(nest(_dims(step.dst, "each"), operands, bounds), shape, False)
    pitch = entries.step * step.table.strides[entries.axis] if entries.step else 0
    return replace(walk, fields={"length": entries.size, "pitch": pitch})


def _reduce(step: isa.Reduce, shape: CoreShape, bounds: Bounds) -> Walk:
    """The third operand that it reads is its own result, if it may carry on from that."""
    kept, every = len(step.dst.dims), range(len(step.src.dims))
    dims = _dims(step.src, "each", 0, kept) + _dims(step.src, "term", kept)
    earlier = step.dst if bounds.span(step.keep)[1] > 0 else _NOTHING
    operands = [
        (step.dst, range(kept)),
        (step.src, every),
        (step.times or replace(_NOTHING, value=1), every),
        (earlier, range(kept)),
    ]
    # A sum may wrap, but a product that is compared needs all its bits.
    is_wide = step.dst.dtype == "bool" if step.fn == "sum" else step.times is not None
    walk = _across_lanes(nest(dims, operands, bounds), shape, is_wide)
    return replace(walk, fields={"level": sum(slot.role == "each" for slot in walk.slots) - 1})


def _tiled(walk: Walk, columns: Slot, run: Slot, rest: Sequence[Slot], loading: int) -> Walk:
    """Order a product's slots: its tiles of weights, and inside each all the vectors."""
    tiles = [columns, run, *(slot for slot in rest if slot.role != "vector")]
    fields = {
        "loading": loading,
        "level": len(tiles) - 1,
        "summed": sum(1 << place for place, slot in enumerate(tiles) if slot.role == "depth"),
        "pitch": columns.steps[_W],
        "row_pitch": run.steps[_W],
    }
    vectors = (slot for slot in rest if slot.role == "vector")
    return replace(walk, slots=(*tiles, *vectors), fields=fields)


def _systolic_beats(walk: Walk) -> int:
    """Count the beats of a product at its largest, by which its orders are compared."""
    tiles = [slot for slot in walk.slots if slot.role != "vector"]
    vectors = prod(slot.most for slot in walk.slots if slot.role == "vector")
    columns, run = (min(slot.most, slot.chunk) for slot in tiles[:2])
    loading = walk.fields["loading"]
    loads = 1 if loading == DIAGONAL_AT_ONCE else columns * (run if loading == BY_WEIGHTS else 1)
    return prod(map(_chunks, tiles)) * (loads + vectors)


def _systolic(walk: Walk, chip: Chip, shape: CoreShape) -> Walk:
    """Choose which slot lies along the array's rows, and which along its columns."""
    rows = min(chip.matrix.rows, *(shape.port_bytes(x.space) for x in walk.streams[_X:]))
    width = min(chip.matrix.cols, shape.register_bytes // 4)
    adjacent = [x for x in walk.slots if x.steps[RESULT] == 4 and not x.turns_ring]
    runs = [x for x in walk.slots if x.steps[_X] == 1 and x.is_run]
    outputs = next((slot for slot in adjacent if slot.role == "column"), None)
    columns = replace(outputs, chunk=width) if outputs else walk.single_slot("column")
    no_run = walk.single_slot("depth")
    orders = [_tiled(walk, columns, no_run, _others(walk, outputs), BY_COLUMNS)]
    for slot in runs:
        if slot.role == "depth":
            loading = BY_COLUMNS if slot.steps[_W] == 1 else BY_WEIGHTS
            run = replace(slot, chunk=rows)
            orders.append(_tiled(walk, columns, run, _others(walk, outputs, slot), loading))
        elif slot.role == "group" and slot in adjacent:  # as in a depthwise layer
            groups = replace(slot, chunk=min(rows, width))
            loading = DIAGONAL_AT_ONCE if slot.steps[_W] == 1 else DIAGONAL
            orders.append(_tiled(walk, groups, no_run, _others(walk, slot), loading))
    return min(orders, key=_systolic_beats)


def _matmul(step: isa.Matmul, chip: Chip, shape: CoreShape, bounds: Bounds) -> Walk:
    count = len(step.x.dims)
    depth = count - step.depth
    groups = depth - step.groups
    dims = [
        *_dims(step.x, "vector", 0, groups),
        *_dims(step.x, "group", groups, depth),
        *_dims(step.x, "depth", depth),
        (step.dst.dims[-1].size, "column"),
    ]
    operands: list[tuple[View | Stream, Sequence[int]]] = [
        (step.dst, [*range(depth), count]),
        (step.x, range(count)),
    ]
    assert step.w
    operands.append((step.w, [*range(groups, depth), count, *range(depth, count)]))
    return _systolic(nest(dims, operands, bounds), chip, shape)


def lower(step: isa.Instruction, chip: Chip, shape: CoreShape, bounds: Bounds) -> Walk:
    """Return the walk of any instruction but a product on arrays of cells, which has several."""
    match step:
        case isa.Copy(dst, src):
            return _copy(dst, src, shape, bounds)
        case isa.Write(dst):
            return _copy(dst, Stream("link", dst.dtype), shape, bounds)
        case isa.Read(src):
            return _copy(Stream("link", src.dtype), src, shape, bounds)
        case isa.Gather():
            return _gather(step, shape, bounds)
        case isa.Setw():
            return _setw(step, chip, shape)
        case isa.Vec() | isa.Rescale():
            return _elementwise(step, shape, bounds)
        case isa.Lut():
            return _lut(step, shape, bounds)
        case isa.Reduce():
            return _reduce(step, shape, bounds)
        case isa.Matmul():
            return _matmul(step, chip, shape, bounds)
    return Walk((), (), ())  # a CALL is the host's own work
