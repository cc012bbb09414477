"""The least and the greatest value that an affine number takes."""

from bitline.errors import Fault
from bitline.hardware.isa.operands import Affine

MAX_NUMBER = 1 << 46  # so that no address or threshold can overflow 64 bits
Counts = tuple[int, ...]


def need(condition: object, problem: str) -> None:
    if not condition:
        raise Fault(problem)


def span(value: Affine, counts: Counts, launch: Counts = ()) -> tuple[int, int]:
    """Return the least and the greatest value of an affine number, in loops of these counts."""
    low = high = value.constant
    if value.launch:
        need(len(value.launch) <= len(launch), f"p{len(value.launch) - 1} cannot be used here")
        low += sum(step * (count - 1) for step, count in zip(value.launch, launch) if step < 0)
        high += sum(step * (count - 1) for step, count in zip(value.launch, launch) if step > 0)
        need(low > -MAX_NUMBER and high < MAX_NUMBER, "a number is too large")
    if value.floor is not None:
        need(value.launch and not value.steps, "max() is for launch parameters, without loops")
        low, high = max(low, value.floor), max(high, value.floor)
    if value.steps:
        need(len(value.steps) <= len(counts), f"there is no loop i{len(value.steps) - 1}")
        low += sum(step * (count - 1) for step, count in zip(value.steps, counts) if step < 0)
        high += sum(step * (count - 1) for step, count in zip(value.steps, counts) if step > 0)
    if low < -MAX_NUMBER or high > MAX_NUMBER or (value.cap or 0) < -MAX_NUMBER:
        raise Fault("a number is too large")
    return (low, high) if value.cap is None else (min(low, value.cap), min(high, value.cap))
