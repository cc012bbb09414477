"""A run whose every call to the driver goes into a CSV file."""

from collections.abc import Iterator
from contextlib import contextmanager

from bitline._base.csv import csv_rows
from bitline._base.files import PathLike
from bitline.compiler.debug import Debug
from bitline.explore.buffers import find_buffers, layer_name
from bitline.hardware.isa import bus
from bitline.hardware.isa.binary import image_bytes
from bitline.hardware.isa.instructions import Call
from bitline.hardware.isa.validate import views
from bitline.runtime.link import ProgramLink
from bitline.runtime.monitor import Monitor, Name
from bitline.runtime.session import connect
from bitline.sim.analog import Conditions
from bitline.sim.chip import ExecutionOrder, VirtualChip


def _namer(link: ProgramLink, debug: Debug) -> Name:
    """Return a function that names what a driver call moves, from its address or its turn."""
    program = link.chip.program
    binary = program.binary
    names = {link.address: "code and settings"}
    size = image_bytes(binary.chip.matrix)
    ports = binary.inputs + binary.outputs
    for buffer in find_buffers(program, debug):
        if buffer.view.scope == "global":
            names.setdefault(bus.address_of("global", 0, buffer.view.base), buffer.name)
    for step in program.steps:
        layer = layer_name(debug, step.instruction.layer)
        for view in views(step.instruction):
            names.setdefault(bus.address_of(view.scope, view.core, view.base), f"{layer}: constant")
        for rect in getattr(step.instruction, "rects", ()):
            address = bus.address_of("arrays", step.queue.core, rect.array * size)
            names.setdefault(address, f"{layer}: weights")

    def name(address: int, turn: int | None) -> str:
        if turn is None:
            return names.get(address, "constant")
        if isinstance(instruction := link.step(turn).instruction, Call):
            return f"host segment {instruction.segment}"
        named = (port.name for port in ports if port.slot == getattr(instruction, "slot", -1))
        return " = ".join(named) or layer_name(debug, instruction.layer)

    return name


@contextmanager
def monitored(
    chip: VirtualChip, debug: Debug, conditions: Conditions | None, path: PathLike
) -> Iterator[tuple[ProgramLink, bus.Driver]]:
    """Connect to a virtual chip through a driver that logs each call to the CSV file `path`."""
    link = ProgramLink(chip, ExecutionOrder("timed"))
    analog = chip.analog(conditions) if conditions else None
    chip.loaded  # noqa: B018  # which refuses a program that cannot run
    with csv_rows(path) as log:
        yield link, connect(link, analog, tap=lambda d: Monitor(d, link, _namer(link, debug), log))
