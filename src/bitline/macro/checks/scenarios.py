"""Uses of a macro's ports that its datasheet allows, and that a program's products never try."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import Matrix
from bitline.macro.checks.operands import (
    ProductOperands,
    adc_edges,
    extreme_row,
    full_scale,
    random_operands,
    random_rows,
)

_DRIVEN_ROWS = 1, 2, 4, 8, 16, 32  # few, so that a coarse ADC does not hide one wrong cell


@dataclass(frozen=True)
class RowWrite:
    row: int
    levels: Array


@dataclass(frozen=True)
class Hold:
    """A hold is requests that start together, and stay on the ports for some cycles."""

    cycles: int
    write: RowWrite | None = None
    product: ProductOperands | None = None
    reset: bool = False
    reset_between_edges: bool = False  # which a synchronous reset does not see
    late: bool = False  # the inputs change after the clock has fallen, and not before
    within_step: bool = False  # the write interrupts a step, so its cycles are not defined


Scenario = tuple[str, list[Hold]]  # with the words that tell where a fault showed
_IDLE = Hold(1, late=True)
_RESET = Hold(1, reset=True)


def write_cycles(matrix: Matrix) -> int:
    return max(int(matrix.cost.rewrite_cycles(rows=1)), 1)


def step_ends(matrix: Matrix, operands: ProductOperands) -> list[int]:
    """Return the cycles from a product's start to the end of each of its steps."""
    in_one_step = matrix.model_copy(update={"input_bits": 8})
    first, last = (int(m.cost.pass_cycles(len(operands.weights))) for m in (in_one_step, matrix))
    return [int(end) for end in np.linspace(first, last, matrix.input_steps).round()]


def _product(matrix: Matrix, operands: ProductOperands) -> Hold:
    return Hold(step_ends(matrix, operands)[-1], product=operands)


def _products(matrix: Matrix, operands: Iterable[ProductOperands]) -> list[Hold]:
    return [_product(matrix, given) for given in operands]


def _image(matrix: Matrix, cells: Array, random: np.random.Generator) -> list[Hold]:
    rows = random.permutation(matrix.rows).tolist()
    return [Hold(write_cycles(matrix), RowWrite(row, cells[row])) for row in rows]


def _fresh_row(matrix: Matrix, cells: Array, random: np.random.Generator) -> tuple[Hold, Hold]:
    """Change a row of `cells`. Return its write, and a product that drives that row alone."""
    rows = random.integers(0, matrix.rows, 1)
    cells[rows] = levels = random_rows(matrix, 1, random)
    write = Hold(write_cycles(matrix), RowWrite(int(rows[0]), levels[0]))
    return write, _product(matrix, random_operands(matrix, cells, random, rows))


def _arithmetic(matrix: Matrix, cells: Array, random: np.random.Generator) -> Iterator[Scenario]:
    """Yield the scenarios that try the sums. They leave `cells` in the array."""
    for phase in 0, 1:
        extremes = np.tile(extreme_row(matrix, phase), (matrix.rows, 1))
        yield "while rows are written", _image(matrix, extremes, random)
        largest = full_scale(matrix, extremes, random)
        yield "with the largest weights and inputs", _products(matrix, largest)
        yield "at the ADC's edges", _products(matrix, adc_edges(matrix, extremes, random))
    yield "while rows are written", _image(matrix, cells, random)
    driven = (random.integers(0, matrix.rows, count) for count in _DRIVEN_ROWS)
    sparse = (random_operands(matrix, cells, random, rows) for rows in driven)
    yield "with rows written out of order", _products(matrix, sparse)


def _handshakes(matrix: Matrix, cells: Array, random: np.random.Generator) -> Iterator[Scenario]:
    longest = max(int(matrix.cost.pass_cycles(matrix.weights_per_row)), write_cycles(matrix))
    for cycles in 1, 2, 3, longest + 1:
        idle = Hold(cycles)
        write, product = _fresh_row(matrix, cells, random)
        yield "around idle cycles", [idle, write, idle, product, idle, product]
    for _ in range(2):
        write, product = _fresh_row(matrix, cells, random)
        both = replace(write, product=product.product)
        yield "with a write and a product asked for at once", [both, product]
    holds = _fresh_row(matrix, cells, random)
    yield "with a reset between edges", [replace(h, reset_between_edges=True) for h in holds]
    yield "after a reset", [_RESET, _RESET, holds[1]]


def _broken_writes(matrix: Matrix, cells: Array, random: np.random.Generator) -> Iterator[Scenario]:
    """Yield writes that end early. A product then shows the old row, and later the new one."""
    last = write_cycles(matrix) - 1
    for done in sorted({1, last} if last else ()):
        write, product = _fresh_row(matrix, cells, random)
        dropped = replace(write, cycles=done), _IDLE
        yield "after a write was dropped", [*dropped, product, *dropped, write, product]
    if last:
        write, product = _fresh_row(matrix, cells, random)
        reset = replace(write, cycles=last - 1), replace(write, cycles=1, reset=True)
        yield "after a reset during a write", [*reset, product, *reset, write, product]


def _broken_products(
    matrix: Matrix, cells: Array, random: np.random.Generator
) -> Iterator[Scenario]:
    """Yield products that are cut off just before, at and just after the end of a step."""
    operands = random_operands(matrix, cells, random, random.integers(0, matrix.rows, 4))
    product = _product(matrix, operands)
    ends = step_ends(matrix, operands)
    moments = {1, ends[0] - 1, ends[0], ends[0] + 1, ends[-1] - 1}
    for done in sorted(moment for moment in moments if 0 < moment < product.cycles):
        begun = replace(product, cycles=done)
        yield "after a product was dropped", [begun, _IDLE, product]
        write, shown = _fresh_row(matrix, cells, random)
        reset = begun, replace(product, cycles=1, reset=True)
        yield "after a reset during a product", [*reset, product, *reset, write, shown]
        write, shown = _fresh_row(matrix, cells, random)
        both = replace(write, product=operands)
        if done in ends:
            holds = [both, product]
        else:
            holds = [replace(both, cycles=1, within_step=True), _RESET]
        yield "with a write asked for during a product", [begun, *holds, shown]


def scenarios(matrix: Matrix, random: np.random.Generator) -> Iterator[Scenario]:
    """Yield the scenarios in the order in which they run, from power-up."""
    cells = random_rows(matrix, matrix.rows, random)
    yield "at power-up", [_RESET]
    yield from _arithmetic(matrix, cells.copy(), random)
    yield from _handshakes(matrix, cells, random)
    yield from _broken_writes(matrix, cells, random)
    yield from _broken_products(matrix, cells, random)
    yield "with every row driven", [_product(matrix, random_operands(matrix, cells, random))]
