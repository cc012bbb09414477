"""A virtual chip with a binary on it."""

from functools import cached_property

from bitline._progress import report
from bitline.hardware.isa.binary import Binary
from bitline.sim.arrays import read_panels
from bitline.sim.events import unroll
from bitline.sim.hazards import Sharing, check
from bitline.sim.tables import decode
from bitline.sim.timing import Timing, time_program
from bitline.sim.values import Loaded, load_constants


class VirtualChip:
    """Each pass is prepared when it is first needed. The binary must have been validated."""

    def __init__(self, binary: Binary) -> None:
        self.program = decode(binary)
        self.events = unroll(self.program)

    @cached_property
    def checked(self) -> Sharing:
        report("Checking the program")
        return check(self.program, self.events)

    @cached_property
    def loaded(self) -> Loaded:
        constants = load_constants(self.program)
        panels = read_panels(self.program, constants, self.checked.feeds)
        return Loaded(self.program, self.events, self.checked, panels, constants)

    @cached_property
    def timing(self) -> Timing:
        report("Timing the program")
        return time_program(self.program, self.events)
