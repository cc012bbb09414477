"""Arithmetic on the numbers of instructions, which depend on the loops around them."""

from collections.abc import Callable
from dataclasses import fields, replace
from itertools import zip_longest
from typing import Any

from bitline.hardware.isa.instructions import Instruction
from bitline.hardware.isa.operands import Affine, Dim, Signal, View, Wait


def plus(value: Affine, amount: int) -> Affine:
    """Return a number without a floor, raised by `amount`."""
    if not amount:
        return value
    cap = None if value.cap is None else value.cap + amount
    return Affine(value.constant + amount, value.steps, cap, value.launch)


def times(value: Affine, factor: int) -> Affine:
    """Return a number multiplied by a `factor`, which must be positive if it has bounds."""
    cap, floor = (None if bound is None else bound * factor for bound in (value.cap, value.floor))
    steps, launch = (tuple(n * factor for n in terms) for terms in (value.steps, value.launch))
    return Affine(value.constant * factor, steps, cap, launch, floor)


def added(a: Affine, b: Affine) -> Affine:
    """Return the sum of two numbers that have no bounds."""
    steps, launch = (
        tuple(map(sum, zip_longest(*terms, fillvalue=0)))
        for terms in ((a.steps, b.steps), (a.launch, b.launch))
    )
    return Affine(a.constant + b.constant, steps, launch=launch)


def step_of(value: Affine, loop: int) -> int:
    return value.steps[loop] if loop < len(value.steps) else 0


def without_loop(value: Affine, loop: int, index: int) -> Affine:
    """Return a number as it is in one round of a loop, which then no longer lies around it."""
    if loop >= len(value.steps):
        return value
    steps = value.steps[:loop] + value.steps[loop + 1 :]
    result = replace(value, constant=value.constant + value.steps[loop] * index, steps=steps)
    return result if result.varies else Affine(result.at(()))


def with_numbers(instruction: Instruction, change: Callable[[Affine], Affine]) -> Instruction:
    """Return an instruction with a change made to each of its numbers."""

    def changed(x: Any) -> Any:
        if isinstance(x, Affine):
            return change(x)
        if isinstance(x, Instruction | View | Dim | Wait | Signal):
            return replace(x, **{f.name: changed(getattr(x, f.name)) for f in fields(x)})
        return tuple(map(changed, x)) if isinstance(x, tuple) else x

    result: Instruction = changed(instruction)
    return result
