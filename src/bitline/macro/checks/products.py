"""What the virtual chip's MATMULs take and give, from running a binary."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from bitline._progress import report
from bitline._types import Array
from bitline.hardware.chip.load import load_chip
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Matmul, Read
from bitline.hardware.isa.settings import Settings
from bitline.runtime.session import host_turn, workers
from bitline.sim.analog import Conditions
from bitline.sim.analog.bands import plain_settings
from bitline.sim.chip import VirtualChip
from bitline.sim.costing import per_vector
from bitline.sim.order import schedule
from bitline.sim.values import Batch, Turn


@dataclass(frozen=True)
class Product:
    """One MATMUL on arrays, with every vector that it took in one inference."""

    step: Matmul
    images: dict[int, bytes]  # by array
    settings: Settings | None  # on analog arrays
    x: Array  # [vectors, inputs]
    sums: Array  # [vectors, outputs]
    cycles: int  # for each vector, by the timing pass


def _macro_alone(binary: Binary, layer: int) -> Binary:
    """Without what the Verilog leaves out: noise, and the core's trim and digital products."""
    if binary.chip.matrix.kind != "analog":
        return binary
    steps = (own for queue in binary.code.queues for own in queue.body)
    used = {own.settings for own in steps if isinstance(own, Matmul) and own.layer == layer}
    settings = tuple(
        Settings(s.zero, s.input_gain, s.signed, s.gains, s.steps, b"", b"") if n in used else s
        for n, s in enumerate(binary.settings)
    )
    return replace(binary, chip=load_chip(binary.chip, {"matrix.adc.noise": 0}), settings=settings)


def products(binary: Binary, inputs: Mapping[str, Array], layer: int) -> list[Product]:
    """Of the layer with that tag, for the first sample. Only its own converters act."""
    chip, matrix = VirtualChip(_macro_alone(binary, layer)), binary.chip.matrix
    program, events = chip.program, chip.events
    numbers = [n for n in chip.loaded.images if program.steps[n].instruction.layer == layer]
    conditions = Conditions(sources=frozenset({"converters"}), layers=frozenset({layer}))
    order, unwatched = (
        schedule(program, events, 1, "consumers", 0),
        np.zeros(len(program.steps), bool),
    )
    slots = {port.slot: inputs[port.name][:1] for port in binary.inputs}
    seen: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
    with workers(1):
        analog = chip.analog(conditions) if matrix.kind == "analog" else None
        report("Running the virtual chip")
        batch, done = Batch(chip.loaded, np.zeros((1, 1), np.int64), analog), 0

        def advance(start: int, stop: int) -> None:
            for turn in batch.run(order[start:stop], unwatched):
                host_turn(binary, batch, turn, slots)

        for place in np.flatnonzero(np.isin(events.step[order], numbers)).tolist():
            advance(done, place)
            number, index = int(events.step[order[place]]), events.rounds[order[place]]
            step, done = program.steps[number], place + 1
            own = step.instruction
            assert isinstance(own, Matmul)
            turn = Turn(step, 0, number, index)
            # A turn that writes nothing reads its first source, which for a MATMUL is x.
            x = batch.read(replace(turn, step=replace(step, instruction=Read(own.x, 0))))[0]
            before = batch.read(turn)[0] if own.keep.at(index.tolist()) > 0 else 0
            advance(place, done)
            vectors = prod(x.shape[: x.ndim - own.groups - own.depth])
            added = batch.read(turn)[0].astype(np.int64) - before
            seen[number].append((x.reshape(vectors, -1), added.reshape(vectors, -1)))
    cycles, found = per_vector(program)[:, 0], []
    for number, pairs in seen.items():
        own = program.steps[number].instruction
        assert isinstance(own, Matmul)
        settings = None if own.settings is None else program.binary.settings[own.settings]
        settings = settings or plain_settings(matrix, own) if analog else None
        x, sums = (np.concatenate(parts) for parts in zip(*pairs))
        found.append(
            Product(own, chip.loaded.images[number], settings, x, sums, int(cycles[number]))
        )
    return found
