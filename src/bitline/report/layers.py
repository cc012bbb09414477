"""What the report says about a layer once it is selected: its figures, and its instructions."""

import base64
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from bitline._base.units import show_joules
from bitline.explore.activity import layer_tags
from bitline.explore.html import layer_colour
from bitline.explore.layer_lines import lines_by_layer
from bitline.explore.profile import Layer
from bitline.hardware.isa.disassemble import disassemble
from bitline.hardware.isa.instructions import Code
from bitline.report.views import Core, Name
from bitline.sim.chip import VirtualChip

WAITING = "waiting"  # what limits a layer that keeps nothing busy for half of its time


def awaited_layers(chip: VirtualChip) -> dict[int, int]:
    """Return for each layer the other one for which its queues stand idle longest, once it runs."""
    events, trace, tags = chip.events, chip.trace, layer_tags(chip)
    queue_free = np.append(0, trace.stop[:-1])
    queue_free[np.diff(events.queue, prepend=-1) != 0] = 0
    layer_start = np.zeros(tags.max(initial=0) + 1, np.int64)
    for tag, layer in chip.timing.layers.items():
        layer_start[tag] = layer.start_cycle
    waiters = np.repeat(np.arange(len(tags)), np.diff(events.wait_start))
    is_in_inference = events.wait_lag == 0
    waiters, signallers = waiters[is_in_inference], events.wait_event[is_in_inference]
    idle = trace.done[signallers] - np.maximum(queue_free, layer_start[tags])[waiters]
    held = (idle > 0) & (tags[waiters] != tags[signallers])
    totals = Counter[tuple[int, int]]()
    pairs = zip(tags[waiters[held]].tolist(), tags[signallers[held]].tolist())
    for pair, cycles in zip(pairs, idle[held].tolist()):
        totals[pair] += cycles
    # The longest of a layer's waits comes last, and so stays.
    return dict(sorted(totals, key=totals.__getitem__))


def _summary(layer: Layer, cores: int) -> str:
    place = f" on {cores:,} {'core' if cores == 1 else 'cores'}" if cores else ""
    limit = "mostly waiting" if layer.limited_by == WAITING else f"limited by {layer.limited_by}"
    return f"{layer.cycles:,} cycles and {show_joules(layer.energy_uj)}{place}, {limit}."


def layer_facts(
    chip: VirtualChip, name: Name, layers: Mapping[int, Layer], cores: Mapping[int, Core]
) -> dict[int, dict[str, Any]]:
    """Return what the page's scripts know of each layer, by its tag."""
    core_counts = Counter(tag for core in cores.values() for tag, _ in core.layers)
    awaited = awaited_layers(chip)
    facts: dict[int, dict[str, Any]] = {}
    for tag in sorted({step.instruction.layer for step in chip.program.steps}):
        facts[tag] = {"name": name(tag), "colour": layer_colour(tag)}
        layer = layers.get(tag)
        facts[tag]["summary"] = _summary(layer, core_counts[tag]) if layer else "It does no work."
        if layer and layer.limited_by == WAITING and tag in awaited:
            facts[tag]["awaits"] = awaited[tag]
    return facts


def assembly(code: Code, layer_names: tuple[str, ...]) -> dict[str, Any]:
    """Return all of the assembly, deflated to about a tenth, and the lines of each layer."""
    text = disassemble(code, layer_names).removesuffix("\n")
    lines = text.split("\n")
    return {
        "deflated": base64.b64encode(zlib.compress(text.encode())).decode(),
        "count": len(lines),
        "linesOf": lines_by_layer(code, lines),
    }
