"""The Verilog against its datasheet, cycle by cycle, with noise on each port that is not in use.

A program's products only write an image and then read it. These scenarios also try the enables,
the priority of a write, the reset, idle cycles, and the widest sums.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.hardware.chip.schema import Matrix
from bitline.macro.checks import icarus
from bitline.macro.checks.operands import ProductOperands, exact_sums, random_operands, random_rows
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.checks.scenarios import (
    Hold,
    RowWrite,
    Scenario,
    scenarios,
    step_ends,
    write_cycles,
)
from bitline.macro.design import Macro
from bitline.macro.folder import VERILOG
from bitline.macro.templates import render
from bitline.macro.tools import ToolFailed
from bitline.macro.verilog import port_bits, widths

NAME = "Verilog against the datasheet"
_SET_WRITE, _SET_PRODUCT, _HOLD, _LOWER_CLOCK = range(4)  # the bench's commands


@dataclass(frozen=True)
class HoldOutputs:
    """This is what the outputs did during one hold. Cycles count from 1, and 0 is never."""

    ready_cycle: int  # the first in which `ready` was not 0
    ready: str  # its value then: 1, x or z
    changed_half_cycle: int  # `y` first changed before the edge n, 2n - 1, or at it, 2n
    y: str  # in hexadecimal, at the end of a hold with a product


def _set_write(matrix: Matrix, write: RowWrite) -> str:
    return f"{_SET_WRITE} {write.row:x} {icarus.row_words(matrix, write.levels[None])[0]}"


def _set_product(matrix: Matrix, operands: ProductOperands) -> str:
    x = icarus.input_words(matrix, operands.codes[None])[0]
    steps = icarus.steps_word(operands.adc_steps)
    weights = operands.weights
    return f"{_SET_PRODUCT} {operands.signed:d} {weights.start:x} {len(weights):x} {steps} {x}"


def _commands(matrix: Matrix, holds: list[Hold], random: np.random.Generator) -> Iterator[str]:
    """Yield the bench's commands for one scenario."""
    any_cells = np.zeros((matrix.rows, matrix.cols), np.uint8)
    noise = random_operands(matrix, any_cells, random)
    on_ports = None
    for hold in holds:
        if hold.late:
            yield str(_LOWER_CLOCK)
        operands = hold.product or noise
        if operands is not on_ports:
            on_ports = operands
            yield _set_product(matrix, operands)
        write = hold.write
        if write is None:  # noise is aimed at a row that is read, where a stray write would show
            driven = np.flatnonzero(operands.codes)
            row = random.choice(driven) if len(driven) else 0
            write = RowWrite(int(row), random_rows(matrix, 1, random)[0])
        yield _set_write(matrix, write)
        flags = hold.write, hold.product, hold.reset, hold.reset_between_edges
        yield f"{_HOLD} {hold.cycles} " + " ".join("1" if flag else "0" for flag in flags)


def _due_cycle(matrix: Matrix, hold: Hold) -> int:
    """Return the cycle in which `ready` must rise, or 0 if the hold ends before that."""
    if hold.write:
        needed = write_cycles(matrix)
    elif hold.product:
        needed = step_ends(matrix, hold.product)[-1]
    else:
        return 0
    return needed if hold.cycles == needed else 0


def _ready_fault(matrix: Matrix, hold: Hold, seen: HoldOutputs) -> str | None:
    if hold.reset:
        return None
    if seen.ready_cycle and seen.ready != "1":
        return "ready is unknown"
    if hold.within_step or seen.ready_cycle == (due := _due_cycle(matrix, hold)):
        return None
    if not hold.write and not hold.product:
        return "ready is 1, and nothing is asked for"
    request = "write" if hold.write else "product"
    if seen.ready_cycle:
        return f"ready is 1 too early, in cycle {seen.ready_cycle:,} of a {request}"
    return f"ready is still 0 in cycle {due:,}, where a {request} ends"


def _sum_fault(matrix: Matrix, cells: Array, operands: ProductOperands, y: str) -> str | None:
    digits = widths(matrix).sum // 4
    for weight, exact in zip(operands.weights, exact_sums(matrix, cells, operands).tolist()):
        text = y[len(y) - (weight + 1) * digits :][:digits]
        if set(text.lower()) & set("xz"):
            return f"weight {weight} gives unknown bits, and its sum is {exact}"
        if (got := int.from_bytes(bytes.fromhex(text), "big", signed=True)) != exact:
            return f"weight {weight} gives {got}, and its sum is {exact}"
    return None


def _faults(
    matrix: Matrix, tried: Sequence[Scenario], outputs: Iterator[HoldOutputs]
) -> Iterator[str]:
    """Follow the cells and `y` as the datasheet has them, and yield where the Verilog departs."""
    cells = np.zeros((matrix.rows, matrix.cols), np.uint8)
    y_is_valid = False
    for where, holds in tried:
        for hold, seen in zip(holds, outputs):
            if fault := _ready_fault(matrix, hold, seen):
                yield f"{where}: {fault}"
            running = None if hold.write else hold.product
            first_end = step_ends(matrix, running)[0] if running else hold.cycles + 1
            if running and hold.reset:
                y_is_valid = False
            if y_is_valid and 0 < seen.changed_half_cycle < 2 * first_end:
                yield f"{where}: y changes before the next product's first step ends"
            y_is_valid &= hold.cycles < first_end
            if hold.reset or not seen.ready_cycle:
                continue
            if hold.write:
                cells[hold.write.row] = hold.write.levels
            elif running:
                y_is_valid = True
                if fault := _sum_fault(matrix, cells, running, seen.y):
                    yield f"{where}: {fault}"


def verilog_against_datasheet(macro: Macro, source: str, seed: int) -> MacroCheck:
    """Drive the Verilog through each scenario, and compare its ports with the datasheet's."""
    report("Trying the Verilog's ports in Icarus")
    matrix = macro.matrix
    random = np.random.default_rng(seed)
    tried = list(scenarios(matrix, random))
    ports = port_bits(matrix)
    holds = [hold for _, scenario in tried for hold in scenario]
    commands = [line for _, scenario in tried for line in _commands(matrix, scenario, random)]
    bench = render("protocol.v", name=macro.name, m=matrix, widths=widths(matrix), ports=ports)
    lines = icarus.simulate(source, bench, "\n".join(commands) + "\n")
    if len(lines) != 1 + len(holds):
        raise ToolFailed(f"{VERILOG} ended the simulation after {len(lines):,} commands")
    faults = [
        f"the port {name} has {got} bits, and the datasheet gives it {bits}"
        for (name, bits), got in zip(ports.items(), lines[0])
        if int(got) != bits
    ]
    outputs = (HoldOutputs(int(cycle), ready, int(half), y) for cycle, ready, half, y in lines[1:])
    # Later faults may only follow from the first.
    if first := next(_faults(matrix, tried, outputs), None):
        faults.append(first)
    cycles = sum(hold.cycles for hold in holds)
    summary = f"{len(tried)} scenarios in {cycles:,} cycles"
    return checked(NAME, summary, faults, scenarios=len(tried), cycles=cycles)
