"""The debugger's text for instructions and queues. An instruction is known by its line."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitline.compiler.debug import Debug
from bitline.debugger.stepper import Stepper
from bitline.explore.buffers import layer_name
from bitline.hardware.isa.disassemble import disassemble
from bitline.hardware.isa.instructions import OPCODES, End, Loop, mnemonic
from bitline.sim.decode.order import ready_time

_WORKERS = tuple(f"{mnemonic(kind)} " for kind in OPCODES.values() if kind not in (Loop, End))


class AssemblyLine(NamedTuple):
    """A line of assembly, which a terminal may highlight."""

    margin: str
    line: str


class Listing:
    def __init__(self, stepper: Stepper, debug: Debug) -> None:
        self._stepper, self._debug = stepper, debug
        code = stepper.chip.program.binary.code
        self.lines = disassemble(code, debug.optional_facts.layer_names).split("\n")[:-1]
        # The line of each step, as `inspect --stage asm` prints it.
        self.line_of = [n for n, x in enumerate(self.lines, 1) if x.lstrip().startswith(_WORKERS)]

    def event(self, event: int) -> str:
        """Describe an event by its line, its instruction, its layer and the rounds of its loops."""
        events = self._stepper.chip.events
        step = self._stepper.chip.program.steps[events.step[event]]
        rounds = (f", i{n}={events.rounds[event, n]} of {x}" for n, x in enumerate(step.counts))
        instruction = step.instruction
        line = self.line_of[events.step[event]]
        name = layer_name(self._debug, instruction.layer)
        return f"line {line}, {mnemonic(type(instruction))} of '{name}'{''.join(rounds)}"

    def place(self, position: int) -> str:
        """Describe the event at a position, with its queue and its cycle."""
        stepper = self._stepper
        event = int(stepper.order[position])
        cycle = "" if stepper.start is None else f", at cycle {stepper.start[event]:,}"
        return f"{self.event(event)}, on {stepper.at(position)[0].queue}{cycle}"

    def queues(self, core: int | None) -> Iterator[str]:
        """Yield the state of each queue that has work left, on one core or on all."""
        stepper, events = self._stepper, self._stepper.chip.events
        queues = stepper.chip.program.binary.code.queues
        done = np.full(len(events.step) + 1, -1)  # 0 for an event that has run
        done[stepper.order[: stepper.position]] = 0
        progress = np.bincount(events.queue[done[:-1] == 0], minlength=len(queues))
        finished = 0
        for number, queue in enumerate(queues):
            if core is not None and (queue.engine == "host" or queue.core != core):
                continue
            first, stop = events.queue_start[number : number + 2]
            if (event := first + progress[number]) == stop:
                finished += 1
                continue
            yield f"{queue}: {progress[number]:,} of {stop - first:,} done; {self.event(event)}"
            wait, needed = ready_time(events, done, 0, event)
            if needed < 0:
                yield "    is ready"
                continue
            start = f"    waits for c{events.wait_counter[wait]} >= {events.wait_value[wait]}"
            if needed == len(done) - 1:
                yield f"{start}, which no signal of this inference reaches"
            else:
                yield f"{start}, from {queues[events.queue[needed]]}: {self.event(needed)}"
        yield f"{finished} {'queue has' if finished == 1 else 'queues have'} finished"
