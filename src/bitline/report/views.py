"""The report's pictures of one inference: floor plan, memory and roofline."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np

from bitline._base.types import Array
from bitline._base.units import show_bytes
from bitline.explore.activity import busy_cycles, layer_tags, memory_over_time
from bitline.explore.html import layer_colour
from bitline.hardware.isa.instructions import Engine
from bitline.report import charts
from bitline.report.charts import BLUE, GREY, Chart, Point, Series, short
from bitline.sim.chip import VirtualChip

Name = Callable[[int], str]
ENGINES = get_args(Engine)
_BINS = 200
_SHOWN_CAPACITY = 8  # times the peak, past which its line would flatten the picture
_NAMED_LAYERS = 4  # in a core's tip


def cores_and_engines(chip: VirtualChip) -> tuple[Array, Array]:
    """Return the core and the engine of each event. The host is core -1."""
    queues = chip.program.binary.code.queues
    places = [(-1 if q.engine == "host" else q.core, ENGINES.index(q.engine)) for q in queues]
    cores, engines = np.array(places, np.int64).reshape(-1, 2)[chip.events.queue].T
    return cores, engines


@dataclass(frozen=True)
class Core:
    layers: list[tuple[int, float]]  # each one's tag, and its share of the core's busy time
    use: dict[str, float]
    tip: str


def floor_plan(chip: VirtualChip, name: Name) -> dict[int, Core]:
    """Return the layers and the utilization of each core in use."""
    binary = chip.program.binary
    trace = chip.trace
    tags = layer_tags(chip)
    cores, engines = cores_and_engines(chip)
    cycles = trace.done.max(initial=1)
    arrays = defaultdict[int, set[int]](set)
    for step in chip.program.steps:
        arrays[step.queue.core] |= {rect.array for rect in getattr(step.instruction, "rects", ())}
    order = np.argsort(cores, kind="stable")
    plan = {}
    numbers, firsts = np.unique(cores[order], return_index=True)
    units = {"matrix unit": ["matrix"], "vector unit": ["vector"], "DMA": ["load", "store"]}
    for core, events in zip(numbers.tolist(), np.split(order, firsts[1:])):
        if core < 0:
            continue
        use = {}
        for unit, names in units.items():
            on_unit = events[np.isin(engines[events], [*map(ENGINES.index, names)])]
            use[unit] = busy_cycles(trace.start[on_unit], trace.stop[on_unit]) / cycles
        tip = [", ".join(f"{unit} busy {share:.0%}" for unit, share in use.items())]
        if binary.chip.matrix.holds_weights:
            use["arrays"] = len(arrays[core]) / binary.chip.matrix.arrays
            tip.append(f"{len(arrays[core])} of {binary.chip.matrix.arrays} arrays")
        busy = np.bincount(tags[events], trace.stop[events] - trace.start[events] + 1e-9)
        layers = [(int(tag), float(busy[tag] / busy.sum())) for tag in np.flatnonzero(busy)]
        busiest = sorted(layers, key=lambda pair: -pair[1])
        tip += [f"{share:.0%} {name(tag)}" for tag, share in busiest[:_NAMED_LAYERS]]
        if len(layers) > _NAMED_LAYERS:
            tip.append(f"and {len(layers) - _NAMED_LAYERS} more")
        plan[core] = Core(layers, use, "\n".join(tip))
    return plan


def _bytes_axis(top_bytes: int) -> charts.Axis:
    """Return an axis of bytes with one unit for all its ticks, so that they are round."""
    top_bytes = max(top_bytes, 5)  # no tick lies between two bytes
    unit = 1024 ** ((top_bytes.bit_length() - 1) // 10)
    name = show_bytes(unit).split()[1]
    return charts.linear("", 0, top_bytes, lambda size: f"{size / unit:g} {name}", unit)


def memory_charts(chip: VirtualChip) -> Iterator[Chart]:
    """Yield a chart for each memory, of the bytes in use during one inference."""
    cycles = int(chip.trace.done.max(initial=1))
    description = chip.program.binary.chip
    for scope, sizes in memory_over_time(chip, _BINS).items():
        peak = int(sizes.max())
        capacity = description.memory[scope].size
        edges = np.linspace(0, cycles, _BINS + 1).repeat(2)[1:-1]
        points = [Point(*pair) for pair in zip(edges.tolist(), sizes.repeat(2).tolist())]
        series = [Series("in use", BLUE, points, "area")]
        top = peak
        if _SHOWN_CAPACITY * peak > capacity:
            line = [Point(0, capacity), Point(cycles, capacity)]
            top = capacity
            series.append(Series("capacity", GREY, line, "dashed"))
        whose = "" if scope == "global" or description.cores == 1 else ", in the fullest core"
        unused = "" if peak else ", and the program uses none"
        yield Chart(
            f"{scope.capitalize()} memory{whose}",
            charts.linear("cycles", 0, cycles),
            _bytes_axis(top),
            series,
            f"The chip has {show_bytes(capacity)}{unused}.",
        )


def roofline(chip: VirtualChip, name: Name) -> Chart | None:
    """Chart each layer's speed against its arithmetic intensity, if any layer multiplies.

    Traffic is that of `global`, unless most layers never touch it, as when arrays keep the weights.
    """
    trace = chip.trace
    tags = layer_tags(chip)
    binary = chip.program.binary
    macs = np.bincount(tags, trace.macs)
    cores = binary.code.cores_used
    if not macs.any():
        return None
    far = np.bincount(tags, trace.scope_bytes["global"])[macs > 0]
    scope = "global" if 2 * np.count_nonzero(far) > len(far) else "shared"
    moved = np.bincount(tags, trace.scope_bytes[scope])
    peak = binary.chip.matrix.cost.peak_macs() * cores
    rate = binary.chip.memory[scope].cost.bytes_in(1.0) * (1 if scope == "global" else cores)
    layers = {tag: chip.timing.layers[tag] for tag in np.flatnonzero(macs).tolist()}
    speeds = {tag: macs[tag] / max(x.end_cycle - x.start_cycle, 1) for tag, x in layers.items()}
    intensities = {tag: macs[tag] / moved[tag] for tag in layers if moved[tag]}
    across = peak / rate / 10, peak / rate * 3, *intensities.values()
    down = peak / 10, peak, *speeds.values()
    title = f"multiply-accumulates for each byte of {scope} memory"
    x = charts.logarithmic(title, min(across), max(across))
    y = charts.logarithmic("multiply-accumulates a cycle", min(down), max(down))
    points = [
        Point(
            intensities.get(tag, x.ticks[-1]),
            speed,
            f"{name(tag)}: {short(speed)} a cycle, and {show_bytes(int(moved[tag]))} of traffic",
            layer_colour(tag),
            tag,
        )
        for tag, speed in speeds.items()
    ]
    first = max(x.ticks[0], y.ticks[0] / rate)
    roof = [Point(first, first * rate), Point(peak / rate, peak), Point(x.ticks[-1], peak)]
    note = (
        f"Each mark is a layer. The slope is the most that {scope} memory allows, and the flat "
        "the most that all matrix units in use can do together."
    )
    if len(intensities) < len(layers):
        note += " Layers with no such traffic are at the right edge."
    return Chart("Roofline", x, y, [Series("", GREY, roof), Series("", BLUE, points, "none")], note)
