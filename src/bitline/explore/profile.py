"""A program's figures: time and energy from the virtual chip, and the rest from its code."""

from dataclasses import dataclass
from typing import Any, Literal

from bitline._base.collector import collector_paused
from bitline.compiler.debug import Debug
from bitline.explore import power
from bitline.explore.bounds import above_bound, bounds
from bitline.explore.buffers import layer_name
from bitline.explore.host_work import host_ops, macs_on_host
from bitline.explore.metering import Measured
from bitline.explore.programming import programming, resident_arrays
from bitline.hardware.cost.area import area_mm2
from bitline.hardware.isa.validate import peak_bytes
from bitline.hardware.isa.workload import cells_used, macs_on_chip
from bitline.hardware.laws.ranges import area_range, energy_range
from bitline.runtime.faults import check_faults
from bitline.sim.activity.stated import Activities
from bitline.sim.chip import VirtualChip


class Record:
    def __getitem__(self, key: str) -> Any:
        """Give a field by its name, so that code for the JSON form works here too."""
        return vars(self)[key]


@dataclass(frozen=True)
class HostOp(Record):
    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Layer(Record):
    name: str
    start_cycle: int
    cycles: int  # from its first work to its last, during which other layers may run too
    matrix_cycles: int  # of the busiest matrix unit that works on it
    energy_uj: float
    limited_by: str


@dataclass(frozen=True)
class Activity(Record):
    """How hard the matrix units work, as a mean over all the weights that they read."""

    source: Literal["stated", "measured"]  # of the inputs
    samples: int  # that were measured; for a language model, tokens
    weights: Literal["stated", "stored"]
    inputs: float
    products: float

    def __str__(self) -> str:
        """Say it in words, for the terminal and the report."""
        weights = "the stored weights" if self.weights == "stored" else "weights taken as random"
        return (
            f"{self.source}: inputs {self.inputs:.3g}, products {self.products:.3g} with {weights}"
        )


@dataclass(frozen=True)
class Profile(Record):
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
    cells_used: int  # that hold weights, with their copies
    host_ops: list[HostOp]
    layers: list[Layer]
    area_mm2: float
    energy_range_uj: list[float]  # low and high
    area_range_mm2: list[float]
    activity: Activity
    programming_uj: float  # once, at load
    break_even_inferences: int | None
    rate_hz: float | None
    power_mw: float | None  # at that rate, as are the next three
    leakage_mw: float | None  # which is part of the power
    duty: float | None
    in_time: bool | None  # each inference is done before the next is due
    bound_set_by: str  # the largest of the demands
    bound_demands_cycles: dict[str, int]
    above_bound_cycles: dict[str, int]  # by the part that takes them, the largest first
    batch: int = 1  # texts of a language model, whose throughput counts the tokens of them all

    def _repr_html_(self) -> str:
        from bitline.explore.notebook import profile_html

        return profile_html(self)


class Profiler:
    """Profiles a program that has no fault. What no data or rate changes is worked out once."""

    @collector_paused()
    def __init__(self, chip: VirtualChip, debug: Debug) -> None:
        """`debug` gives only names and reasons."""
        check_faults(chip)
        binary, timing = chip.program.binary, chip.timing
        self._chip, clock = chip, binary.chip.cost
        self._names = {tag: layer_name(debug, tag) for tag in timing.layers}
        self._host_ops = [HostOp(op.node, op.op, op.reason) for op in host_ops(binary, debug)]
        self._bounds, self._peak_bytes = bounds(binary), peak_bytes(binary)
        self._above_bound = above_bound(self._bounds, chip.timer.chain_cycles(chip.usual_launch))
        self._macs = macs_on_chip(binary), macs_on_host(binary)
        self._counts = binary.code.stored_instructions, binary.code.cores_used
        self._arrays_used, self._cells_used = binary.code.arrays_used, cells_used(binary)
        self._area_mm2, self._area_range_mm2 = area_mm2(binary.chip), area_range(binary.chip)
        self._programming = programming(chip, resident_arrays(binary))
        self.throughput_per_s = clock.times_a_second(timing.interval_cycles)

    def _activity(self, activities: Activities, samples: int) -> Activity:
        bill = self._chip.timing.bill
        mean = bill.prices.mean_activity(bill.work, activities)
        in_images = bool(self._chip.levels and self._arrays_used)
        return Activity(
            "measured" if samples else "stated",
            samples,
            "stored" if samples or in_images else "stated",
            float(mean.inputs),
            float(mean.products),
        )

    def profile(self, measured: Measured | None, rate_hz: float | None) -> Profile:
        """Return the figures at the measured activity, or else at the stated one."""
        binary, timing = self._chip.program.binary, self._chip.timing
        activities, samples = measured or (self._chip.activities, 0)
        energy, clock = timing.bill.energy(activities), binary.chip.cost
        by_part_uj = {part: energy_pj / 1e6 for part, energy_pj in energy.by_part_pj.items()}
        layers = [
            Layer(
                self._names[tag],
                layer.start_cycle,
                layer.end_cycle - layer.start_cycle,
                layer.matrix_cycles,
                energy.by_layer_pj[tag] / 1e6,
                layer.limited_by,
            )
            for tag, layer in timing.layers.items()
        ]
        power_mw = leakage_mw = duty = in_time = None
        if rate_hz:
            launches_hz = rate_hz / binary.usual_count
            period_cycles = power.period_cycles(binary.chip, launches_hz)
            duty, in_time = power.duty(timing.cycles, period_cycles), timing.cycles <= period_cycles
            leakage_mw = clock.static_milliwatts(power.mean_cores_on(binary, duty))
            power_mw = power.dynamic_mw(by_part_uj, launches_hz) + leakage_mw
        (on_chip, on_host), (instructions, cores_used) = self._macs, self._counts
        return Profile(
            chip=binary.chip.name,
            cycles=timing.cycles,
            latency_us=clock.microseconds(timing.cycles),
            throughput_per_s=self.throughput_per_s,
            energy_uj=energy.total_pj / 1e6,
            energy_by_part_uj=by_part_uj,
            bound_cycles=self._bounds.cycles,
            bound_throughput_per_s=clock.times_a_second(max(self._bounds.interval_cycles, 1)),
            macs=on_chip + on_host,
            macs_on_chip=on_chip,
            instructions=instructions,
            peak_bytes=dict(self._peak_bytes),
            cores_used=cores_used,
            arrays_used=self._arrays_used,
            cells_used=self._cells_used,
            host_ops=list(self._host_ops),
            layers=layers,
            area_mm2=self._area_mm2,
            energy_range_uj=list(energy_range(binary.chip, by_part_uj)),
            area_range_mm2=list(self._area_range_mm2),
            activity=self._activity(activities, samples),
            programming_uj=self._programming.energy_pj / 1e6,
            break_even_inferences=self._programming.break_even_inferences,
            rate_hz=rate_hz,
            power_mw=power_mw,
            leakage_mw=leakage_mw,
            duty=duty,
            in_time=in_time,
            bound_set_by=self._bounds.set_by,
            bound_demands_cycles=dict(self._bounds.demands_cycles),
            above_bound_cycles=dict(self._above_bound),
            batch=binary.language.serving.batch if binary.language else 1,
        )
