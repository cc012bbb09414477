"""What the virtual chip's MATMULs take and give, from running a binary."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.debugger.memory import operand_values
from bitline.debugger.stepper import Stepper
from bitline.hardware.chip.load import load_chip
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Matmul
from bitline.hardware.isa.settings import Settings
from bitline.runtime.session import workers
from bitline.sim.analog import Conditions
from bitline.sim.analog.bands import plain_settings
from bitline.sim.chip import VirtualChip
from bitline.sim.timing.costing import per_vector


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
    if not binary.chip.matrix.is_analog:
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
    program = chip.program
    numbers = [n for n in chip.loaded.images if program.steps[n].instruction.layer == layer]
    conditions = Conditions(sources=frozenset({"converters"}), layers=frozenset({layer}))
    is_analog, first = matrix.is_analog, {name: x[:1] for name, x in inputs.items()}
    seen: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
    with workers(1):
        stepper = Stepper(chip, first, (), 0, conditions if is_analog else None, "consumers", 0)
        report("Running the virtual chip")
        for place in np.flatnonzero(np.isin(stepper.steps, numbers)).tolist():
            stepper.advance(place)
            step, index = stepper.at(place)
            own = step.instruction
            assert isinstance(own, Matmul)
            x = operand_values(stepper, own.x, place)
            before = operand_values(stepper, own.dst, place) if own.keep.at(index) > 0 else 0
            stepper.advance(place + 1)
            vectors = prod(x.shape[: x.ndim - own.groups - own.depth])
            added = operand_values(stepper, own.dst, place).astype(np.int64) - before
            seen[stepper.steps[place]].append((x.reshape(vectors, -1), added.reshape(vectors, -1)))
    cycles, found = per_vector(program)["cycles"], []
    for number, pairs in seen.items():
        own = program.steps[number].instruction
        assert isinstance(own, Matmul)
        settings = None if own.settings is None else program.binary.settings[own.settings]
        settings = settings or plain_settings(matrix, own) if is_analog else None
        x, sums = (np.concatenate(parts) for parts in zip(*pairs))
        found.append(
            Product(own, chip.loaded.images[number], settings, x, sums, int(cycles[number]))
        )
    return found
