"""A binary's code as flat integer tables, which both passes read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, cast, get_args

import numpy as np

from bitline._base.types import Array
from bitline.errors import Fault
from bitline.hardware.chip.schema import Scope
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Between, Dim, View
from bitline.hardware.isa.spans import span
from bitline.hardware.isa.validate import arrays_written, is_rewritten, uses_floats
from bitline.sim.decode.layout import Arenas, lay_out

CELLS = cast(Scope, "arrays")
NO_CAP = np.iinfo(np.int64).max
UINT8, INT8, INT16, INT32, INT64, FLOAT32, BOOL = range(7)
TYPES = ("uint8", "int8", "int16", "int32", "int64", "float32", "bool")
WORKING, CONSTANT, IMMEDIATE = range(3)

# The columns of Tables.affines, which has one more for each further loop.
OFFSET, CAP, FIRST_LOOP = range(3)
# The columns of Tables.axes, and those of Tables.dims.
AXIS_LENGTH, AXIS_STRIDE, AXIS_START = range(3)
DIM_SIZE, DIM_AXIS, DIM_STEP = range(3)
# The columns of Tables.views. An immediate operand has only its fill.
ARENA, TYPE, ITEM, BASE, AXES, RANK, DIMS, DIM_COUNT, HAS_FILL, FILL, RING, RING_AXIS = range(12)
RING_START = RING_AXIS + 1
# Of Tables.steps. The operands are DST and the four after it; -1 stands for none.
OPCODE, FUNCTION, FLOATS, KEEP, GROUPS, DEPTH, ZERO, LOW, HIGH, GUARD, DST = range(11)
OPERANDS = 5
FLAG = DST + OPERANDS  # the view that its choice reads
# Of Tables.guards. A guard is a list of conditions, and the first guard is the empty one.
# Its parent lacks the last of them. It is open if the launch's parameters meet them.
PARENT, CHOICE, OPEN = range(3)
Guard = tuple[Between | int, ...]  # with a choice as its number


class Tables(NamedTuple):
    """The program as arrays, which compiled kernels can read."""

    affines: Array  # constant, cap, then a step for each loop
    axes: Array  # length, stride in bytes, affine of the start
    dims: Array  # affine of the size, axis, step
    views: Array
    fill_bits: Array  # of each view's fill as a float32
    steps: Array
    real_limits: Array  # float32 zero, low and high, for each step
    guards: Array


@dataclass(frozen=True)
class Step:
    """An instruction that does work, and its place in the program."""

    instruction: isa.Instruction
    queue: isa.Queue
    position: int  # among those of its queue
    counts: tuple[int, ...]

    def __str__(self) -> str:
        name = isa.mnemonic(type(self.instruction))
        return f"{self.queue}, instruction {self.position} ({name})"


@dataclass(frozen=True)
class Decoded:
    """A binary with its steps, its tables and its place in the simulator's memory."""

    binary: Binary
    steps: list[Step]
    tables: Tables
    layout: Arenas
    largest_view: int  # in elements
    by_launch: dict[int, Affine]  # the rows of the affines that a launch's parameters change
    host_steps: Array  # whether each step is the host's
    guards: list[Guard]
    engines: Array  # the name of each step's
    source_bits: Array  # of an element that each step copies


def _are_open(guards: Sequence[Guard], parameters: Sequence[int]) -> list[bool]:
    return [all(x.holds(parameters) for x in guard if isinstance(x, Between)) for guard in guards]


def working_steps(program: Decoded, choices: Sequence[int] | None = None) -> Array:
    """Return whether each step works in a launch with these choices, or with the stated ones."""
    guards, stated = program.tables.guards, program.binary.code.choices
    is_taken = np.append(stated if choices is None else choices, 1) > 0  # the last is for none
    is_met = (guards[:, OPEN] > 0) & is_taken[guards[:, CHOICE]]
    return np.asarray(is_met[program.tables.steps[:, GUARD]])


def launched(program: Decoded, parameters: Sequence[int]) -> Decoded:
    """Return the program with a launch's parameters filled in. `decode` takes them all as 0."""
    limits = program.binary.code.launch
    if len(parameters) != len(limits) or not all(0 <= p < n for p, n in zip(parameters, limits)):
        raise Fault(f"a launch's parameters are {list(parameters)}, and stay below {list(limits)}")
    affines = program.tables.affines.copy()
    for row, value in program.by_launch.items():
        affines[row, OFFSET] = value.base(parameters)
    guards = program.tables.guards.copy()
    guards[:, OPEN] = _are_open(program.guards, parameters)
    return replace(program, tables=program.tables._replace(affines=affines, guards=guards))


def turning_rings(tables: Tables) -> Callable[[int], Tables]:
    """Return a function that gives the tables as they are after so many inferences.

    Each call overwrites the tables that the one before gave.
    """
    views = tables.views.copy()
    rings = np.flatnonzero(views[:, RING])
    lengths, starts = views[rings, RING], views[rings, RING_START]
    moves = tables.axes[views[rings, AXES] + views[rings, RING_AXIS], AXIS_LENGTH] % lengths

    def after(inferences: int) -> Tables:
        views[rings, RING_START] = (starts + inferences % lengths * moves) % lengths
        return tables._replace(views=views)

    return after


class AffineTable:
    """Numbers each distinct affine expression, to make a table of them."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.rows: dict[Affine, int] = {}

    def add(self, value: Affine) -> int:
        return self.rows.setdefault(value, len(self.rows))

    def array(self) -> Array:
        table = np.zeros((len(self.rows), FIRST_LOOP + self.depth), np.int64)
        for row, value in zip(table, self.rows):
            cap = NO_CAP if value.cap is None else value.cap
            row[: FIRST_LOOP + len(value.steps)] = value.base(()), cap, *value.steps
        return table


def _guard_number(numbers: dict[Guard, int], step: isa.Instruction) -> int:
    """Return the number of an instruction's guard, which is added with its parents if it is new."""
    guard = tuple(x if isinstance(x, Between) else x.number for x in step.when)
    for length in range(1, len(guard) + 1):
        numbers.setdefault(guard[:length], len(numbers))
    return numbers[guard]


def _guard_table(numbers: dict[Guard, int], parameters: int) -> Array:
    rows = [
        (numbers[guard[:-1]], guard[-1] if guard and isinstance(guard[-1], int) else -1, is_open)
        for guard, is_open in zip(numbers, _are_open(list(numbers), [0] * parameters))
    ]
    return np.array(rows, np.int64)


def _whole(number: float | None) -> int:
    return number if isinstance(number, int) else 0


def _cells(core: int, first: int, stop: int) -> View:
    """Return a view of rewritten arrays, a byte for each, so that the race check covers them."""
    dims = (Dim(Affine(stop - first), 0, 1),)
    return View(CELLS, core, "uint8", first, (stop - first,), (1,), (Affine(),), dims)


def _in_working_order(step: Step, binary: Binary) -> list[isa.Operand | None]:
    """Return a step's operands, padded with None, and then its flag.

    A reduction's dims go first, so that it adds up whole rows of outputs.
    """
    instruction = step.instruction
    operands: list[isa.Operand | None] = [instruction.writes, *instruction.reads]
    if isinstance(instruction, isa.Setw):
        written = arrays_written(binary.chip, instruction)
        operands[0] = _cells(step.queue.core, written.start, written.stop)
    if (
        isinstance(instruction, isa.Matmul)
        and instruction.rects
        and is_rewritten(binary, step.queue.core, instruction)
    ):
        arrays = [rect.array for rect in instruction.rects]
        operands += [None, _cells(step.queue.core, min(arrays), max(arrays) + 1)]
    if isinstance(instruction, isa.Reduce):
        kept = len(instruction.dst.dims)
        sources = (view for view in (instruction.src, instruction.times) if view)
        operands[1:] = [replace(x, dims=x.dims[kept:] + x.dims[:kept]) for x in sources]
    return operands + [None] * (OPERANDS - len(operands)) + [instruction.flag]


def _attributes(step: isa.Instruction) -> tuple[int, tuple[float, float, float]]:
    """Return the number of an instruction's function, and its zero, low and high."""
    match step:
        case isa.Vec():
            return get_args(isa.Function).index(step.fn), (0, 0, 0)
        case isa.Reduce():
            return get_args(isa.Reduction).index(step.fn), (0, 0, 0)
        case isa.Rescale():
            return get_args(isa.Rounding).index(step.rounding), (step.zero, step.low, step.high)
        case isa.Lut():
            return 0, (step.offset, 0, 0)
    return 0, (0, 0, 0)


def decode(binary: Binary) -> Decoded:
    """Return a binary's steps and views as the flat tables that the compiled kernels read."""
    steps = [
        Step(instruction, queue, position, counts)
        for queue in binary.code.queues
        for position, (instruction, counts) in enumerate(queue.nested())
    ]
    operands = [_in_working_order(step, binary) for step in steps]
    layout = lay_out(binary, (x for row in operands for x in row if isinstance(x, View)))
    affines = AffineTable(max([1, *(len(step.counts) for step in steps)]))
    axes: list[tuple[int, ...]] = []
    dims: list[tuple[int, ...]] = []
    view_rows: list[tuple[int, ...]] = []
    fills: list[float] = []

    def add(x: isa.Operand | None) -> int:
        """Add an operand to the tables, and return its row among the views."""
        if x is None:
            return -1
        if isinstance(x, View):
            constant, offset = layout.locate(x)
            place = (int(constant), TYPES.index(x.dtype), ITEM_BYTES[x.dtype], offset)
            ranges = (len(axes), len(x.shape), len(dims), len(x.dims))
            edges = (x.fill is not None, _whole(x.fill), x.ring, x.ring_axis if x.ring else -1)
            view_rows.append((*place, *ranges, *edges, x.ring_start))
            axes.extend(zip(x.shape, x.strides, map(affines.add, x.start)))
            dims.extend((affines.add(d.size), d.axis if d.step else 0, d.step) for d in x.dims)
            fills.append(x.fill or 0)
        else:
            view_rows.append((IMMEDIATE, *(0,) * (FILL - 1), _whole(x), 0, -1, 0))
            fills.append(x)
        return len(view_rows) - 1

    rows, limits, largest = [], [], 1
    guards: dict[Guard, int] = {(): 0}
    for step, its_operands in zip(steps, operands):
        instruction = step.instruction
        function, numbers = _attributes(instruction)
        keep = affines.add(getattr(instruction, "keep", Affine()))
        product = (
            (instruction.groups, instruction.depth)
            if isinstance(instruction, isa.Matmul)
            else (0, 0)
        )
        head = (
            instruction.opcode,
            function,
            uses_floats(instruction),
            keep,
            *product,
            *map(_whole, numbers),
            _guard_number(guards, instruction),
        )
        rows.append(head + tuple(map(add, its_operands)))
        limits.append(numbers)
        for view in (x for x in its_operands if isinstance(x, View)):
            largest = max(
                largest,
                prod(span(dim.size, step.counts, binary.code.launch)[1] for dim in view.dims),
            )

    def table(values: list[tuple[int, ...]], columns: int) -> Array:
        return np.array(values, np.int64).reshape(-1, columns)

    with np.errstate(over="ignore"):
        real_fills, real_limits = np.array(fills, np.float32), np.array(limits, np.float32)
    tables = Tables(
        affines.array(),
        table(axes, 3),
        table(dims, 3),
        table(view_rows, RING_START + 1),
        real_fills.view(np.int32),
        table(rows, FLAG + 1),
        real_limits.reshape(-1, 3),
        _guard_table(guards, len(binary.code.launch)),
    )
    by_launch = {row: value for value, row in affines.rows.items() if value.launch}
    engines = np.array([step.queue.engine for step in steps], str)
    instructions = (step.instruction for step in steps)
    bits = np.array([x.src.bits if isinstance(x, isa.Copy) else 8 for x in instructions], np.int64)
    return Decoded(
        binary,
        steps,
        tables,
        layout,
        largest,
        by_launch,
        engines == "host",
        list(guards),
        engines,
        bits,
    )
