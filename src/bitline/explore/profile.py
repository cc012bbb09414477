"""A program's figures: time and energy from the virtual chip, and the rest from its code."""

from dataclasses import dataclass
from typing import Any

from bitline.compiler.debug import Debug
from bitline.explore.bounds import bounds
from bitline.explore.buffers import layer_name
from bitline.explore.host_work import host_ops, macs_on_host
from bitline.hardware.cost.area import area_mm2
from bitline.hardware.isa.validate import peak_bytes
from bitline.hardware.isa.workload import macs_on_chip
from bitline.runtime.faults import check_faults
from bitline.sim.chip import VirtualChip


class _Record:
    def __getitem__(self, key: str) -> Any:
        """Give a field by its name, so that code for the JSON form works here too."""
        return vars(self)[key]


@dataclass(frozen=True)
class HostOp(_Record):
    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Layer(_Record):
    name: str
    start_cycle: int
    cycles: int  # from its first work to its last, during which other layers may run too
    matrix_cycles: int  # of the busiest matrix unit that works on it
    energy_uj: float
    limited_by: str


@dataclass(frozen=True)
class Profile(_Record):
    chip: str
    cycles: int
    latency_us: float
    throughput_per_s: float
    energy_uj: float
    energy_by_part_uj: dict[str, float]
    bound_cycles: int
    bound_throughput_per_s: float
    macs: int
    macs_on_chip: int
    instructions: int
    peak_bytes: dict[str, int]
    cores_used: int
    arrays_used: int
    host_ops: list[HostOp]
    layers: list[Layer]
    area_mm2: float

    def _repr_html_(self) -> str:
        from bitline.explore.notebook import profile_html

        return profile_html(self)


def profile(chip: VirtualChip, debug: Debug) -> Profile:
    """Return the figures of a program that has no fault. `debug` gives only names and reasons."""
    check_faults(chip)
    binary, timing = chip.program.binary, chip.timing
    clock = binary.chip.cost
    least = bounds(binary)
    on_chip = macs_on_chip(binary)
    layers = [
        Layer(
            layer_name(debug, tag),
            layer.start_cycle,
            layer.end_cycle - layer.start_cycle,
            layer.matrix_cycles,
            layer.energy_pj / 1e6,
            layer.limited_by,
        )
        for tag, layer in timing.layers.items()
    ]
    return Profile(
        binary.chip.name,
        timing.cycles,
        clock.microseconds(timing.cycles),
        clock.times_a_second(timing.interval_cycles),
        sum(timing.energy_pj.values()) / 1e6,
        {part: energy_pj / 1e6 for part, energy_pj in timing.energy_pj.items()},
        least.cycles,
        clock.times_a_second(max(least.interval_cycles, 1)),
        on_chip + macs_on_host(binary),
        on_chip,
        binary.code.stored_instructions,
        peak_bytes(binary),
        binary.code.cores_used,
        binary.code.arrays_used,
        [HostOp(op.node, op.op, op.reason) for op in host_ops(binary, debug)],
        layers,
        area_mm2(binary.chip),
    )
