"""Runs in which one layer alone errs, each from the moment at which that layer begins.

Until its first product on the arrays, such a run is the ideal one. So the ideal run goes ahead,
and each layer's run takes a copy of its memory, and executes the rest of the program.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from bitline._base.types import Array
from bitline.runtime.link import Slots, TurnDriver, host_turn, slot
from bitline.runtime.session import batch_lanes, joined_lanes, stop_if_abandoned
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.values.batch import AnalogArrays, Batch

_PACE = ExecutionOrder("producers")  # in which a layer waits for as long as those before it can run


def _execute(batch: Batch, events: Array, slots: Slots) -> None:
    binary = batch.loaded.program.binary
    parameters = [0] * len(binary.code.launch)
    for turn in batch.run(events):
        host_turn(binary, TurnDriver(batch, turn), turn.step, slots, batch.lanes, 0, parameters)


def run_solos(
    chip: VirtualChip,
    inputs: Mapping[str, Array],
    count: int,
    analog: AnalogArrays,
    layers: Collection[int],
    first: int = 0,
) -> dict[int, dict[str, Array]]:
    """Return for each layer's tag what `run` gives if that layer alone has the errors of `analog`.

    The program must have no state. Read noise counts the samples from `first`.
    """
    binary, events = chip.program.binary, chip.schedule(1, _PACE).events
    tags = np.array([step.instruction.layer for step in chip.program.steps])
    alone = {tag: replace(analog, steps=np.where(tags == tag, analog.steps, 0)) for tag in layers}
    errs = {tag: x.steps[chip.events.step[events]] != 0 for tag, x in alone.items()}
    starts = {tag: int(x.argmax()) if x.any() else len(events) for tag, x in errs.items()}
    results, lanes = defaultdict[int, list[Slots]](list), batch_lanes(chip)
    for numbers in np.array_split(np.arange(count), -(-count // lanes)):
        slots = {port.slot: inputs[port.name][numbers] for port in binary.inputs}
        samples, place = first + numbers[None], 0
        ideal = Batch(chip.loaded, samples)
        ideal.launch([0] * len(binary.code.launch), samples)
        for tag in sorted(layers, key=starts.__getitem__):
            stop_if_abandoned()
            _execute(ideal, events[place : starts[tag]], slots)
            place, own = starts[tag], dict(slots)
            _execute(ideal.fork(alone[tag]), events[place:], own)
            results[tag].append({p.slot: slot(own, p.slot, f"'{p.name}'") for p in binary.outputs})
    return {
        tag: {p.name: joined_lanes(p, [x[p.slot] for x in parts], count) for p in binary.outputs}
        for tag, parts in results.items()
    }
