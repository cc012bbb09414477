"""The mean power of a chip that does so many inferences in a second."""

from math import inf
from numbers import Real
from typing import Any

from bitline.errors import BitlineError
from bitline.hardware.chip.schema import RESISTIVE_CELLS
from bitline.hardware.isa.binary import Binary, Segment, State
from bitline.sim.timing.energy import Energy


def checked_rate(rate: Any) -> float:
    """Return a user's rate as a float, or refuse it unless it is a positive, finite number."""
    try:
        if isinstance(rate, Real) and not isinstance(rate, bool) and 0 < float(rate) < inf:
            return float(rate)
    except OverflowError:
        pass
    raise BitlineError(
        f"the rate must be a positive number of inferences a second, not {rate!r:.40}"
    )


def check_reachable(rate_hz: float, throughput_per_s: float) -> None:
    if rate_hz > throughput_per_s:
        raise BitlineError(
            f"this program cannot do {rate_hz:,.10g} inferences a second: back to back, it does "
            f"{throughput_per_s:,.10g}"
        )


def _cores_kept_on(binary: Binary, resident: set[tuple[int, int]]) -> int:
    """Count the cores that would lose something if they were switched off between inferences."""
    parts: list[Segment | State] = [*binary.constants, *binary.state]
    cores = {part.core for part in parts if part.scope != "global"}
    if binary.chip.matrix.cell not in RESISTIVE_CELLS:  # SRAM forgets its weights
        cores |= {core for core, _ in resident}
    return min(len(cores), binary.code.cores_used)


def power_mw(
    binary: Binary, resident: set[tuple[int, int]], energy: Energy, cycles: int, rate_hz: float
) -> float:
    """Return the power at a rate, for inferences of this energy and so many cycles.

    Inferences may overlap, so leakage is counted by the second, and not for each of them.
    """
    control = binary.chip.cost
    dynamic_pj = sum(pj for part, pj in energy.by_part_pj.items() if part != "static")
    second_cycles = control.times_a_second(1)
    busy_cycles = min(cycles * rate_hz, second_cycles)
    busy_pj = control.static_energy(binary.code.cores_used, busy_cycles)
    idle_pj = control.static_energy(_cores_kept_on(binary, resident), second_cycles - busy_cycles)
    return (dynamic_pj * rate_hz + busy_pj + idle_pj) / 1e9
