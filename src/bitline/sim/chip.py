"""A virtual chip with a binary on it."""

from functools import cached_property

from bitline._collector import collector_paused
from bitline._progress import report
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary
from bitline.sim.analog import Conditions
from bitline.sim.arrays import images_read, read_panels
from bitline.sim.events import unroll
from bitline.sim.hazards import Sharing, check
from bitline.sim.tables import decode
from bitline.sim.timing import Timer, Timing
from bitline.sim.values import Analog, Loaded, load_constants


class VirtualChip:
    """Each pass is prepared when it is first needed. The binary must have been validated."""

    @collector_paused()
    def __init__(self, binary: Binary) -> None:
        self.program = decode(binary)
        self.events = unroll(self.program)
        self._analog: tuple[Conditions, Analog] | None = None

    @cached_property
    def checked(self) -> Sharing:
        report("Checking the program")
        return check(self.program, self.events)

    @cached_property
    def loaded(self) -> Loaded:
        if self.program.binary.timing_only:
            raise BitlineError("this program was compiled with --timing-only, so it has no weights")
        constants = load_constants(self.program)
        images = images_read(self.program, constants, self.checked.feeds)
        panels = read_panels(self.program, images)
        return Loaded(self.program, self.events, self.checked, images, panels, constants)

    def analog(self, conditions: Conditions) -> Analog:
        """Programmed and trimmed. The last is kept, since that and its wires take time."""
        from bitline.sim.analog.programming import program_arrays  # which compiles a kernel

        last = self._analog
        if last is None or last[0] != conditions:
            last = self._analog = None  # two of them may not fit in memory
            last = self._analog = conditions, program_arrays(self.loaded, conditions)
        return last[1]

    @cached_property
    @collector_paused()
    def timer(self) -> Timer:
        report("Timing the program")
        return Timer(self.program, self.events)

    @cached_property
    def timing(self) -> Timing:
        """Of a language model, that is one new token at the end of its context."""
        language, limits = self.program.binary.language, self.program.binary.code.launch
        return self.timer.timing((language.context - 1, 0, 0) if language else [0] * len(limits))
