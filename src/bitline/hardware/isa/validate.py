"""The rules that a binary must keep, as far as they can be checked without running it.

The virtual chip works on raw memory and relies on them: no view can reach outside its memory.
"""

from collections.abc import Iterator
from math import prod

import numpy as np

from bitline.errors import BitlineError, Fault
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary, Port, image_bytes
from bitline.hardware.isa.census import check_limits
from bitline.hardware.isa.launch_rules import check_conditions, suits_language
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Dim, Signal, View, Wait
from bitline.hardware.isa.packed import packed_bytes
from bitline.hardware.isa.spans import MAX_NUMBER, Counts, need, span
from bitline.hardware.words.program import code_bytes

MAX_LOOP_DEPTH = 16
MAX_DIMS = 24
MAX_PARAMETERS = 256
_MAX_PORT_AXES = 32
MAX_VIEW_ELEMENTS = 1 << 31
MAX_EXECUTED = 1 << 24  # instructions in one inference
# Nothing, a queue's number, or that and an index into its body.
Place = tuple[int, ...]

_BINARY = (
    "add", "sub", "mul", "div", "rem", "pow", "max", "min",
    "eq", "lt", "le", "and", "or", "xor", "shl", "shr",
)  # fmt: skip
_ARITY = dict.fromkeys(_BINARY, 2) | {"mad": 3, "select": 3}
_INTEGER_ONLY = ("and", "or", "xor", "shl", "shr", "bits")
_FLOAT_ONLY = (
    "floor", "ceil", "round", "sqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "atan",
)  # fmt: skip


def validate(binary: Binary) -> None:
    """Raise a Fault for the first rule that the binary breaks."""
    for fault, _ in faults(binary):
        raise fault


def faults(binary: Binary, *, knows_arrays: bool = True) -> Iterator[tuple[BitlineError, Place]]:
    """Yield the first rule that each instruction breaks, or the one that the whole binary does.

    Without `knows_arrays`, what MATMUL and SETW ask of the matrix unit is left unchecked.
    """
    try:
        _check_contents(binary)
        _check_work_arrays(binary)
        found = [*_queue_faults(binary, knows_arrays)]
        if not found:
            _check_totals(binary)
    except BitlineError as error:
        found = [(error, ())]
    yield from found


def _queue_faults(binary: Binary, knows_arrays: bool) -> Iterator[tuple[BitlineError, Place]]:
    declared = set()
    writers: dict[int, int] = {}
    for number, queue in enumerate(binary.code.queues):
        if (queue.core, queue.context, queue.engine) in declared:
            yield Fault("a queue is declared twice"), (number,)
        declared.add((queue.core, queue.context, queue.engine))
        if misshapen := next(_shape_faults(binary.chip, queue), None):
            yield Fault(f"{queue}: {misshapen[0]}"), (number, *misshapen[1])
            continue
        indices = (n for n, x in enumerate(queue.body) if not isinstance(x, isa.Loop | isa.End))
        for position, (index, (step, counts)) in enumerate(zip(indices, queue.nested())):
            try:
                _check_step(binary, queue, step, counts)
                if knows_arrays or not isinstance(step, isa.Matmul | isa.Setw):
                    _check_operands(binary, queue.core, step)
                for signal in step.signals:
                    owner = writers.setdefault(signal.counter, number)
                    need(owner == number, f"another queue also signals c{signal.counter}")
            except Fault as fault:
                where = f"{queue}, instruction {position} ({isa.mnemonic(type(step))})"
                yield Fault(f"{where}: {fault}"), (number, index)


def _check_totals(binary: Binary) -> None:
    executed = sum(prod(counts) for queue in binary.code.queues for _, counts in queue.nested())
    if executed > MAX_EXECUTED:
        raise BitlineError(
            f"an inference runs {executed:,} instructions, and the limit is {MAX_EXECUTED:,}"
        )
    check_limits(binary.code, binary.chip.control)
    if (limit := binary.chip.control.code_size) and (size := code_bytes(binary)) > limit:
        raise Fault(f"a core has {size:,} bytes of code, and control.code_size is {limit:,}")


def _check_contents(binary: Binary) -> None:
    """Check all but the instructions: counters, constants, images, state, launch and ports."""
    chip = binary.chip
    for counter in binary.code.counters:
        need(0 < counter.period < MAX_NUMBER, "a counter's period must be positive")
        need(0 <= counter.start <= counter.period, "a counter must start within its period")
    for segment in binary.constants:
        end = segment.address + len(segment.data)
        inside = segment.address >= 0 and end <= chip.memory[segment.scope].size
        need(inside and 0 <= segment.core < chip.cores, "a constant lies outside its memory")
    for (core, array), image in binary.images.items():
        exists = 0 <= core < chip.cores and 0 <= array < chip.matrix.arrays
        need(exists and len(image) == image_bytes(chip.matrix), "an image suits no array")
    for place, compensation in binary.compensations.items():
        has_image = place in binary.images and len(compensation.targets) == image_bytes(chip.matrix)
        need(
            has_image and compensation.suits(chip.matrix), "a compensation for wires suits no array"
        )
    for state in binary.state:
        first = binary.constants_end if state.scope == "global" else 0
        inside = (
            first
            <= state.address
            < state.address + state.size_bytes
            <= chip.memory[state.scope].size
        )
        need(inside and 0 <= state.core < chip.cores, "a state lies outside its memory")
    sizes = [state.size_bytes for state in binary.state]
    need([*map(len, binary.initial_states)] in ([], sizes), "a state starts with other bytes")
    launch = binary.code.launch
    need(len(launch) <= MAX_PARAMETERS, f"a launch has at most {MAX_PARAMETERS} parameters")
    need(all(0 < count < MAX_NUMBER for count in launch), "a parameter's limit must be positive")
    need(set(binary.code.choices) <= {0, 1}, "a choice is stated as 0 or 1")
    if binary.language:
        need(suits_language(binary), "its ports or its launch are not those of a language model")
    for port in binary.inputs + binary.outputs:
        _check_port(port, port in binary.outputs)


def _check_port(port: Port, is_output: bool) -> None:
    kind = np.dtype(port.dtype).kind if port.dtype in np.sctypeDict else "?"
    need(kind in "biuf", f"{port.name} has the unknown type {port.dtype}")
    # An output's length is -1 if it depends on the data.
    least = -1 if is_output else 0
    sized = len(port.shape) <= _MAX_PORT_AXES and min(port.shape, default=0) >= least
    elements = prod(max(length, 1) for length in port.shape) if sized else MAX_NUMBER
    need(elements < MAX_NUMBER, f"{port.name} has an impossible shape")
    if port.scale is not None:
        low, high = _limits(port.dtype) if kind in "iu" else (1, 0)
        suits = 0 < port.scale < np.inf and low <= port.zero <= high
        need(suits, f"{port.name} has a wrong scale")


def _check_work_arrays(binary: Binary) -> None:
    """Check that a core which writes `w` into its work arrays keeps nothing else there."""
    matrix, queues = binary.chip.matrix, binary.code.queues
    if not matrix.work_arrays:
        return
    products = [(q.core, step) for q in queues for step in q.body if isinstance(step, isa.Matmul)]
    writers, first = {core for core, step in products if step.w}, matrix.arrays - matrix.work_arrays
    for core, step in products:
        if core in writers and any(rect.array >= first for rect in step.rects):
            raise Fault(f"core {core} takes w into its arrays from {first} on, and has rects there")


def _shape_faults(chip: Chip, queue: isa.Queue) -> Iterator[tuple[str, Place]]:
    """Yield what is wrong with a queue's place and its loops, with any index into its body."""
    if not 0 <= queue.core < chip.cores:
        yield f"the chip has {chip.cores} cores", ()
    if queue.engine != "host" and not 0 <= queue.context < chip.contexts:
        yield f"a core has {chip.contexts} contexts", ()
    open_loops: list[int] = []
    for index, step in enumerate(queue.body):
        try:
            need(queue.engine in step.engines, f"it cannot run {isa.mnemonic(type(step))}")
            if isinstance(step, isa.Loop | isa.End):
                need(not step.waits and not step.signals, "LOOP and END neither wait nor signal")
                need(not step.when, "LOOP and END take no conditions")
            if isinstance(step, isa.Loop):
                need(step.count > 0, "a loop's count must be positive")
                need(queue.body[index + 1 : index + 2] != (isa.End(),), "a loop is empty")
                need(len(open_loops) < MAX_LOOP_DEPTH, f"loops nest at most {MAX_LOOP_DEPTH} deep")
                open_loops.append(index)
            elif isinstance(step, isa.End):
                need(open_loops, "an END has no LOOP")
                open_loops.pop()
        except Fault as fault:
            yield str(fault), (index,)
    if open_loops:
        yield "a LOOP has no END", (open_loops[-1],)


def views(step: isa.Instruction) -> Iterator[View]:
    return (view for view in (step.writes, *step.reads, step.flag) if isinstance(view, View))


def end_address(view: View) -> int:
    """Return the address just past the buffer that a view looks into."""
    return view.base + packed_bytes(view.unpacked_bytes, view.bits)


def holds_state(binary: Binary, view: View) -> bool:
    places = (x for x in binary.state if (x.scope, x.core) == (view.scope, view.core))
    return any(x.address <= view.base < x.address + x.size_bytes for x in places)


def peak_bytes(binary: Binary) -> dict[str, int]:
    """Return the highest address in use in each scope, in the fullest core."""
    peaks: dict[str, int] = dict.fromkeys(SCOPES, 0)
    ends = [(s.scope, s.address + len(s.data)) for s in binary.constants]
    steps = (step for queue in binary.code.queues for step in queue.body)
    for scope, end in ends + [(v.scope, end_address(v)) for step in steps for v in views(step)]:
        peaks[scope] = max(peaks[scope], end)
    return peaks


def cores_taken(binary: Binary) -> set[int]:
    """Return the cores whose engines, memories or arrays the program uses."""
    queues = binary.code.queues
    used = [view for queue in queues for step in queue.body for view in views(step)]
    local = {x.core for x in (*used, *binary.constants, *binary.state) if x.scope != "global"}  # type: ignore[attr-defined]
    return local | {q.core for q in queues if q.engine != "host"} | {c for c, _ in binary.images}


def _check_view(chip: Chip, view: View, counts: Counts, launch: Counts) -> None:
    """Check a view's axes, its alignment and its fill, and that it lies within its memory."""
    rank = len(view.shape)
    need(rank == len(view.strides) == len(view.start), "shape, strides and at differ in length")
    need(max(rank, len(view.dims)) <= MAX_DIMS, f"a view has at most {MAX_DIMS} axes and dims")
    need(all(0 < length < MAX_NUMBER for length in view.shape), "a shape must be positive")
    item_bytes = ITEM_BYTES[view.dtype]
    aligned = all(0 <= n < MAX_NUMBER and n % item_bytes == 0 for n in (view.base, *view.strides))
    need(aligned, f"base and strides must be multiples of {item_bytes}, and not negative")
    need(not view.ring or (view.ring > 0 and 0 <= view.ring_axis < rank), "a ring needs an axis")
    need(0 <= view.ring_start < max(view.ring, 1), "ring_start lies outside the ring")
    need(0 <= view.core < (1 if view.scope == "global" else chip.cores), "there is no such core")
    size = chip.memory[view.scope].size
    if (end := end_address(view)) > size:
        raise Fault(f"access out of range: it reaches byte {end:,} of {view.scope}'s {size:,}")
    for start in view.start:
        need(start.cap is start.floor is None, "a coordinate takes no min() or max()")
        span(start, counts, launch)
    elements = 1
    for dim in view.dims:
        least, most = span(dim.size, counts, launch)
        need(least > 0, "a size must be positive")
        need(not dim.step or 0 <= dim.axis < rank, "a dim moves along no axis")
        need(abs(dim.step) * most < MAX_NUMBER, "a step is too large")
        elements *= most
    need(elements <= MAX_VIEW_ELEMENTS, f"a view has at most {MAX_VIEW_ELEMENTS:,} elements")
    if view.fill is not None and view.dtype != "float32":
        low, high = (0, 1) if view.dtype == "bool" else _limits(view.dtype)
        need(isinstance(view.fill, int) and low <= view.fill <= high, f"fill is no {view.dtype}")


def _limits(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def uses_floats(step: isa.Instruction) -> bool:
    numbers = (step.zero, step.low, step.high) if isinstance(step, isa.Rescale) else ()
    return any(view.dtype == "float32" for view in views(step)) or any(
        isinstance(operand, float) for operand in (*step.reads, *numbers)
    )


def _check_step(binary: Binary, queue: isa.Queue, step: isa.Instruction, counts: Counts) -> None:
    """Check one instruction's waits, signals and views, in loops of these counts."""
    chip = binary.chip
    need(0 <= step.layer < MAX_EXECUTED, "its layer is out of range")
    syncs: tuple[Wait | Signal, ...] = (*step.waits, *step.signals)
    for sync in syncs:
        need(0 <= sync.counter < len(binary.code.counters), f"c{sync.counter} is not declared")
        span(sync.value, counts)
    for signal in step.signals:
        need(all(0 <= loop < len(counts) for loop in signal.last), "`last` names no loop")
    span(getattr(step, "keep", Affine()), counts)
    if step.when:
        check_conditions(binary, queue, step)
    for view in views(step):
        if view.is_packed:
            _check_packed(binary, step, view)
        _check_view(chip, view, counts, binary.code.launch)
        if queue.engine in ("matrix", "vector"):
            local = view.scope != "global" and view.core == queue.core
            need(local, f"the {queue.engine} unit reaches only its own core's memories")
    if step.writes and step.writes.scope == "global":
        need(not chip.memory.global_.read_only, "global memory is read-only")
        need(step.writes.base >= binary.constants_end, "it writes over the constants")
    if queue.engine == "vector":
        need(chip.vector.floats or not uses_floats(step), "the vector unit has no floats")


def _check_packed(binary: Binary, step: isa.Instruction, view: View) -> None:
    need(2 <= view.bits < 8, "a packed view has 2 to 7 bits")
    is_loaded = isinstance(step, isa.Copy) and not step.dst.is_packed
    is_stored = binary.lacks_weights or end_address(view) <= binary.constants_end
    is_constant = view.scope == "global" and is_stored
    plain = view.dtype == "int8" and not view.ring
    need(is_loaded and is_constant and plain, "only a COPY of int8 constants in global unpacks")
    need(not binary.chip.single_issue, "a single-issue core does not unpack")


def _sizes(dims: tuple[Dim, ...]) -> list[Affine]:
    return [dim.size for dim in dims]


def _check_operands(binary: Binary, core: int, step: isa.Instruction) -> None:
    """Check the sizes and types that each kind of instruction asks of its operands."""

    def same_sizes(dst: View, *operands: isa.Operand) -> None:
        alike = all(_sizes(x.dims) == _sizes(dst.dims) for x in operands if isinstance(x, View))
        need(alike, "its operands differ in size")

    def integers(x: isa.Operand) -> bool:
        return x.dtype != "float32" if isinstance(x, View) else isinstance(x, int)

    match step:
        case isa.Copy(dst, src):
            same_sizes(dst, src)
            need(dst.dtype == src.dtype, "its operands differ in type")
        case isa.Gather(dst, src, indices):
            need(src.dims and dst.dtype == src.dtype and integers(indices), "wrong types")
            need(_sizes(dst.dims) == _sizes(indices.dims + src.dims[1:]), "wrong sizes")
            first = src.dims[0]
            alone = first.step == 1 and sum(d.axis == first.axis for d in src.dims if d.step) == 1
            need(alone and src.fill is None, "src needs no fill, and an axis for its first dim")
            need(not src.ring or src.ring_axis != first.axis, "it cannot gather along a ring")
        case isa.Vec(dst, fn, args):
            same_sizes(dst, *args)
            need(len(args) == _ARITY.get(fn, 1), f"{fn} takes {_ARITY.get(fn, 1)} operands")
            wrong = _INTEGER_ONLY if uses_floats(step) else _FLOAT_ONLY
            need(fn not in wrong, f"{fn} does not take these types")
        case isa.Rescale():
            same_sizes(step.dst, *step.reads)
        case isa.Lut(dst, src, table, offset):
            same_sizes(dst, src)
            need(integers(src) and table.dtype == dst.dtype, "wrong types")
            wraps = table.ring and any(d.step and d.axis == table.ring_axis for d in table.dims)
            plain = len(table.dims) == 1 and table.fill is None and not wraps
            need(plain, "a table has one dim, along no ring, and no fill")
            need(abs(offset) < MAX_NUMBER, "a number is too large")
        case isa.Reduce(dst, _, src, times):
            same_sizes(src, times or 0)
            need(0 <= step.share <= 1, "a share is from 0 to 1")
            need(_sizes(src.dims[: len(dst.dims)]) == _sizes(dst.dims), "wrong sizes")
        case isa.Matmul():
            _check_matmul(binary, core, step)
        case isa.Write(view, _, scale) | isa.Read(view, _, scale):
            need(not any(dim.size.steps for dim in view.dims), "its sizes must be fixed")
            whole_numbers = view.dtype not in ("bool", "float32") and abs(step.zero) < 1 << 31
            need(scale is None or (0 < scale < np.inf and whole_numbers), "wrong scale")
        case isa.Setw():
            _check_setw(binary, core, step)
        case isa.Call(segment):
            need(0 <= segment < len(binary.host_models), "there is no such segment")


def arrays_written(chip: Chip, step: isa.Setw) -> range:
    return range(step.array, step.array + step.src.shape[0] // image_bytes(chip.matrix))


def is_rewritten(binary: Binary, core: int, step: isa.Matmul) -> bool:
    """Return whether SETW fills the arrays of a MATMUL that has rectangles."""
    return (core, step.rects[0].array) not in binary.images


def _check_setw(binary: Binary, core: int, step: isa.Setw) -> None:
    matrix, src = binary.chip.matrix, step.src
    need(matrix.can_rewrite, "this chip's arrays cannot be rewritten")
    size = src.shape[0] if src.shape else 0
    plain = View(
        "global", 0, "uint8", src.base, (size,), (1,), (Affine(),), (Dim(Affine(size), 0, 1),)
    )
    need(src == plain and size % image_bytes(matrix) == 0, "src is whole images, as global bytes")
    inside = step.array >= 0 and arrays_written(binary.chip, step).stop <= matrix.arrays
    need(inside, f"access out of range: a core has {matrix.arrays} arrays")
    held = any((core, array) in binary.images for array in arrays_written(binary.chip, step))
    need(not held, "an array has either an image or SETW")


def _check_matmul(binary: Binary, core: int, step: isa.Matmul) -> None:
    need(2 <= step.weight_bits <= 8, "a weight has 2 to 8 bits")
    matrix = binary.chip.matrix.for_weight_bits(step.weight_bits)
    x, dst = _sizes(step.x.dims), _sizes(step.dst.dims)
    has_work_arrays = binary.chip.matrix.work_arrays and not binary.chip.single_issue
    rows = len(x) - step.groups - step.depth
    need(0 <= step.share <= 1 and step.reuse >= 0, "a share is from 0 to 1, and reuse 0 or more")
    need(min(rows, step.groups, step.depth) >= 0, "x has too few dims")
    need(dst and dst[:-1] == x[: rows + step.groups], "dst and x differ in size")
    need(step.dst.scope == "register" and step.dst.dtype == "int32", "dst is int32 in register")
    factors = [view for view in (step.x, step.w) if view]
    need(all(view.dtype in ("int8", "uint8") for view in factors), "it multiplies 8-bit integers")
    if not matrix.holds_weights or (step.w and has_work_arrays):
        plain = not step.rects and step.settings is None
        need(step.w and plain, "it takes w here, and no rects or settings")
        wanted = dst[rows:] + x[rows + step.groups :]
        need(step.w and _sizes(step.w.dims) == wanted, "w has the wrong sizes")
        return
    need(step.rects and not step.w, "an array of cells takes rects, and no w")
    need(not any(size.varies for size in x[rows:] + dst[rows:]), "only dims m may vary in size")
    inputs, outputs = (prod(span(size, ())[1] for size in sizes[rows:]) for sizes in (x, dst))
    for rect in step.rects:
        later = (matrix.can_rewrite or binary.lacks_weights) and 0 <= rect.array < matrix.arrays
        if not later and (core, rect.array) not in binary.images:
            raise Fault(f"array {rect.array} was never programmed")
        spans = (
            (rect.row, rect.height, matrix.rows),
            (rect.column, rect.width, matrix.weights_per_row),
            (rect.input, rect.rows, inputs),
            (rect.output, rect.columns, outputs),
        )
        if not all(0 <= first < first + length <= limit for first, length, limit in spans):
            raise Fault(f"access out of range: a rect of array {rect.array} overhangs")
    imaged = {(core, rect.array) in binary.images for rect in step.rects}
    need(len(imaged) == 1, "its arrays all have images, or all are rewritten")
    forms = {(rect.down, rect.across, rect.signs) for rect in step.rects}
    if not matrix.is_analog:
        plain = forms == {(1, 1, 1)} and step.settings is None
        need(plain, "only analog arrays take copies, signs and settings")
    need(all(min(form) > 0 and form[2] <= 2 for form in forms), "a rect has wrong copies or signs")
    if step.settings is not None:
        need(0 <= step.settings < len(binary.settings), "the program has no such settings")
        fits = binary.settings[step.settings].suit(matrix, step.rects, inputs, outputs)
        need(fits, f"settings {step.settings} are not for rects and operands of these sizes")
