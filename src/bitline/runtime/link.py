"""The host's end of a program: it loads it and plays its host instructions, through a driver."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np

from bitline._base.types import Array, Shape
from bitline.data.host import run_segment, stack_samples
from bitline.errors import Fault
from bitline.hardware.isa import bus
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.operands import ITEM_BYTES, View
from bitline.runtime.scaling import dequantized, quantized
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.decode.tables import Step
from bitline.sim.values.batch import Batch, Turn

Slots = dict[int, Array]  # the host's tensors, each with a row for each sample


class Transfers(Protocol):
    """This is the half of a driver that the host's instructions need."""

    def write(self, address: int, data: bytes) -> None: ...

    def read(self, address: int, size_bytes: int) -> bytes: ...


@dataclass(frozen=True)
class TurnDriver:
    """Serves one turn's transfer for a host that steps through a batch itself."""

    batch: Batch
    turn: Turn

    def write(self, address: int, data: bytes) -> None:
        self.batch.write(self.turn, data)

    def read(self, address: int, size_bytes: int) -> bytes:
        return self.batch.read(self.turn).tobytes()[:size_bytes]


def slot(slots: Slots, number: int, who: object) -> Array:
    """Return one of the host's tensors. If it is missing, the fault names `who` wanted it."""
    if number not in slots:
        raise Fault(f"{who} takes the host's tensor {number}, which nothing has made")
    return slots[number]


def sizes_of(view: View, parameters: Sequence[int] = ()) -> Shape:
    """Return the sizes of a host instruction's view, which no loop changes."""
    return tuple(dim.size.at((), parameters) for dim in view.dims)


def _packed(step: Step, write: isa.Write, values: Array, sizes: Shape) -> bytes:
    """Return the bytes that a WRITE sends for these values, quantized if it has a scale."""
    if values[0].size != prod(sizes):
        raise Fault(f"{step} takes {sizes}, and the host's tensor is {values.shape[1:]}")
    if write.scale is not None:
        return quantized(values, write.dst.dtype, write.scale, write.zero).tobytes()
    wide = np.float32 if write.dst.dtype == "float32" else np.int64  # narrower integers wrap
    return np.asarray(values, wide).astype(write.dst.dtype, copy=False).tobytes()


def host_turn(
    binary: Binary,
    driver: Transfers,
    step: Step,
    slots: Slots,
    lanes: int,
    base: int = 0,
    parameters: Sequence[int] = (),
) -> None:
    """Carry out one instruction of the host: a WRITE, a READ or a CALL."""
    instruction = step.instruction
    match instruction:
        case isa.Write(dst):
            data = _packed(
                step, instruction, slot(slots, instruction.slot, step), sizes_of(dst, parameters)
            )
            driver.write(bus.tensor_address(instruction, base), data)
        case isa.Read(src, number, scale, zero):
            shape = lanes, *sizes_of(src, parameters)
            data = driver.read(
                bus.tensor_address(instruction, base), prod(shape) * ITEM_BYTES[src.dtype]
            )
            values = np.frombuffer(data, src.dtype).reshape(shape)
            slots[number] = values if scale is None else dequantized(values, scale, zero)
        case isa.Call(segment, inputs, outputs):
            given, model = [slot(slots, n, step) for n in inputs], binary.host_models[segment]
            results = [run_segment(model, [x[i, ...] for x in given]) for i in range(lanes)]
            slots |= {number: stack_samples(x) for number, x in zip(outputs, zip(*results))}


@dataclass(frozen=True)
class ProgramLink:
    """The host's connection to one program on a chip.

    `number` tells the programs on one chip apart, and `base` is this one's start in `global`.
    """

    chip: VirtualChip
    pace: ExecutionOrder
    number: int = 0
    base: int = 0

    @property
    def address(self) -> int:
        return bus.address_of("program", self.number, 0)

    def pieces(self) -> Iterator[bus.Piece]:
        """Yield the writes that load the program: its contents, and then its command block."""
        yield from bus.contents(self.chip.program.binary, self.base)
        yield bus.Piece(self.address, bus.command_block(self.chip.outline, self.base))

    def load(self, driver: bus.Driver) -> None:
        for piece in self.pieces():
            driver.write(*piece)

    def reset(self, driver: bus.Driver) -> None:
        """Give the program's state its first value, by writing its command block again."""
        if self.chip.program.binary.is_stream:
            driver.write(self.address, bus.command_block(self.chip.outline, self.base))

    def step(self, turn: int) -> Step:
        step: Step = self.chip.program.steps[self.chip.events.step[self.chip.host_events[turn]]]
        return step

    def play(
        self,
        driver: bus.Driver,
        slots: Sequence[Slots],
        samples: Array,
        parameters: Sequence[int] | None = None,
    ) -> None:
        """Run inferences back to back. Each has its `slots`, and a row of `samples`."""
        binary, lanes = self.chip.program.binary, samples.shape[1]
        parameters = [0] * len(binary.code.launch) if parameters is None else parameters
        for row in samples:
            driver.launch(self.address, parameters, row.tolist())
        for inference, turn in self.chip.schedule(len(samples), self.pace).turns:
            step, tensors = self.step(turn), slots[inference]
            if step.instruction.runs(parameters, ()):
                driver.wait(self.address, turn)
                host_turn(binary, driver, step, tensors, lanes, self.base, parameters)
        driver.wait(self.address, bus.DONE)
