"""A virtual chip with a binary on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from bitline._base.collector import collector_paused
from bitline._base.progress import report
from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.hardware.isa import bus
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Setw
from bitline.sim.activity.levels import Levels, read_levels
from bitline.sim.activity.stated import Activities, stated
from bitline.sim.analog import Conditions
from bitline.sim.board import DeviceMemory
from bitline.sim.decode.events import unroll
from bitline.sim.decode.order import Order, by_priority, schedule
from bitline.sim.decode.tables import decode
from bitline.sim.hazards import Sharing, check
from bitline.sim.timing.timer import Timer, Timing, Trace
from bitline.sim.values.arrays import Images, images_read, read_panels
from bitline.sim.values.batch import AnalogArrays, Loaded, load_constants

if TYPE_CHECKING:
    from bitline.sim.activity.measured import Counters

_KEPT_SCHEDULES = 4


@dataclass(frozen=True)
class ExecutionOrder:
    """Says which events go first. `timed` follows the timing pass, and `seed` is for `random`."""

    order: Order | Literal["timed"] = "consumers"
    seed: int = 0


class Schedule(NamedTuple):
    events: Array
    turns: list[tuple[int, int]]  # the host's events among them: the inference, and which


class VirtualChip:
    """A chip with a validated binary on it. Each pass is prepared when it is first needed."""

    @collector_paused()
    def __init__(self, binary: Binary) -> None:
        self.program = decode(binary)
        self.events = unroll(self.program)
        self._analog: tuple[Conditions, AnalogArrays] | None = None
        self._meant: dict[tuple[bytes, int], Array] = {}  # see `program_arrays`
        self._schedules: dict[tuple[int, ExecutionOrder], Schedule] = {}
        # A turn of the host is known by its place among these.
        self.host_events = np.flatnonzero(self.program.host_steps[self.events.step])
        self.board = DeviceMemory()  # on which runs of this program alone load it, once

    @cached_property
    @collector_paused()
    def outline(self) -> bytes:
        return bus.outline(self.program.binary)

    def schedule(self, inferences: int, pace: ExecutionOrder) -> Schedule:
        """Return the order of events for back-to-back inferences. The last few are cached."""
        if known := self._schedules.get((inferences, pace)):
            return known
        if pace.order == "timed":
            order = by_priority(self.events, inferences, np.tile(self.trace.start, inferences))[0]
        else:
            order = schedule(self.program, self.events, inferences, pace.order, pace.seed)
        inference, event = np.divmod(order, max(len(self.events.step), 1))
        hosts = self.program.host_steps[self.events.step[event]]
        turns = np.searchsorted(self.host_events, event[hosts])
        result = Schedule(order, list(zip(inference[hosts].tolist(), turns.tolist())))
        kept = list(self._schedules.items())[1 - _KEPT_SCHEDULES :]
        self._schedules = dict([*kept, ((inferences, pace), result)])
        return result

    @cached_property
    def checked(self) -> Sharing:
        """Check the program for faults, and return what the samples of a batch share."""
        report("Checking the program")
        return check(self.program, self.events)

    @cached_property
    def images(self) -> Images:
        """The images that each MATMUL reads. Only the check can tell which SETW gives them."""
        if any(isinstance(step.instruction, Setw) for step in self.program.steps):
            return images_read(self.program, load_constants(self.program), self.checked.feeds)
        return images_read(self.program, np.zeros(0, np.uint8), {})

    @cached_property
    def loaded(self) -> Loaded:
        if self.program.binary.lacks_weights:
            raise BitlineError("this program was compiled with --timing-only, so it has no weights")
        sharing, constants = self.checked, load_constants(self.program)
        panels = read_panels(self.program, self.images)
        return Loaded(self.program, self.events, sharing, self.images, panels, constants)

    @cached_property
    @collector_paused()
    def levels(self) -> Levels | None:
        """What the cells of each rectangle hold, or None if the program lacks its weights."""
        return None if self.program.binary.lacks_weights else read_levels(self.program, self.images)

    @cached_property
    def activities(self) -> Activities:
        """The activity by which energy is counted without data."""
        return stated(self.program, self.levels)

    @cached_property
    @collector_paused()
    def counters(self) -> "Counters":
        """What a run needs to measure activity."""
        from bitline.sim.activity.measured import Counters  # which compiles a kernel

        self.loaded  # noqa: B018  # which refuses a program without weights
        assert self.levels is not None
        return Counters(self.program, self.levels)

    def analog(self, conditions: Conditions, threads: int = 1) -> AnalogArrays:
        """Return the arrays, programmed and trimmed. That is slow, so the last result is cached."""
        from bitline.sim.analog.programming import program_arrays  # which compiles a kernel

        last = self._analog
        if last is None or last[0] != conditions:
            last = self._analog = None  # two of them may not fit in memory
            arrays = program_arrays(self.loaded, conditions, self._meant, threads)
            last = self._analog = conditions, arrays
        return last[1]

    @cached_property
    @collector_paused()
    def timer(self) -> Timer:
        report("Timing the program")
        return Timer(self.program, self.events)

    @property
    def usual_launch(self) -> tuple[int, ...]:
        return self.program.binary.usual_launch

    @cached_property
    def timing(self) -> Timing:
        return self.timer.timing(self.usual_launch)

    @cached_property
    def trace(self) -> Trace:
        return self.timer.trace(self.usual_launch)
