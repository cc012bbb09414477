"""One inference under an editor: how it runs, why it stops, and where each queue stands."""

import re

import numpy as np

from bitline._base.types import Array
from bitline.debugger.commands import Debugger
from bitline.debugger.listing import AssemblyLine
from bitline.errors import BitlineError
from bitline.studio.adapter.variables import Variables
from bitline.studio.adapter.wire import Outbox

_NAMED_STEP = re.compile(
    r"((?:host|core \d+ \w+) queue -?\d+, instruction \d+ \(\w+\))"
    r"(?: in inference \d+((?:, i\d+=\d+)*))?"
)


class Session:
    """Each queue is a thread, and the protocol knows it by its place in the code, from 1."""

    def __init__(self, debugger: Debugger, outbox: Outbox) -> None:
        self.debugger, self._outbox = debugger, outbox
        self.stepper = stepper = debugger.control.stepper
        self.queues = stepper.chip.program.binary.code.queues
        self._queue_at: Array = stepper.chip.events.queue[stepper.order]
        self.ids: dict[int, int] = {}  # the editor's, for the debugger's breakpoints
        self.ignores_faults = False
        self._begin()

    def _begin(self) -> None:
        self.variables = Variables(self.debugger)
        self.fault = ""  # at which it has stopped
        self._foreseen = self._place_of_fault()
        self._has_failed = self.has_ended = False

    def restart(self) -> None:
        self.debugger.control.restart()
        self._begin()

    def _culprit(self) -> tuple[int, list[int]] | None:
        """Return the first instruction that the program's fault names, and its loops' rounds."""
        if named := _NAMED_STEP.search(str(self.stepper.fault or "")):
            names = [str(step) for step in self.stepper.chip.program.steps]
            return names.index(named[1]), [int(x) for x in re.findall(r"=(\d+)", named[2] or "")]
        return None

    def _place_of_fault(self) -> int | None:
        """Return the position of a fault that the check found, unless that is a deadlock."""
        stepper = self.stepper
        if stepper.fault is None or stepper.is_stuck:
            return None
        if (culprit := self._culprit()) is None:
            return 0
        step, rounds = culprit
        in_rounds = (stepper.chip.events.rounds[stepper.order, : len(rounds)] == rounds).all(axis=1)
        return int(np.argmax((stepper.steps == step) & in_rounds))

    @property
    def is_at_end(self) -> bool:
        return self.stepper.position >= len(self.stepper.order)

    def queue_of(self, thread: int) -> int:
        if not 0 < thread <= len(self.queues):
            raise BitlineError(f"there is no thread {thread}")
        return thread - 1

    def ahead(self, queue: int) -> Array:
        """Return the positions of the instructions that a queue has yet to run."""
        return (
            np.flatnonzero(self._queue_at[self.stepper.position :] == queue) + self.stepper.position
        )

    def head(self, queue: int) -> int | None:
        """Return a queue's next event, which may never run, or None if the queue has finished."""
        first, stop = self.stepper.chip.events.queue_start[queue : queue + 2]
        event = first + np.count_nonzero(self._queue_at[: self.stepper.position] == queue)
        return int(event) if event < stop else None

    def _current_queue(self) -> int:
        stepper = self.stepper
        if not self.is_at_end:
            return int(self._queue_at[stepper.position])
        if stepper.is_stuck and (culprit := self._culprit()):
            return self.queues.index(stepper.chip.program.steps[culprit[0]].queue)
        return int(self._queue_at[-1]) if len(self._queue_at) else 0

    def stop(self, reason: str, **more: object) -> None:
        self.variables = Variables(self.debugger)
        thread = self._current_queue() + 1
        self._outbox.event(
            "stopped", reason=reason, threadId=thread, allThreadsStopped=True, **more
        )

    def console(self, line: str) -> str:
        """Run one of the debugger's commands, and return what it prints."""
        lines = self.debugger.execute(line)
        return "\n".join("".join(x) if isinstance(x, AssemblyLine) else x for x in lines)

    def _meet(self, fault: object, is_fatal: bool) -> None:
        self.fault, self._has_failed, self._foreseen = str(fault), is_fatal, None
        self._outbox.say(fault, "stderr")
        if not self.ignores_faults:
            self.stop("exception", description=self.fault.splitlines()[0], text=self.fault)
        elif is_fatal:
            self._end()
        else:
            self.run()

    def _end(self) -> None:
        self.has_ended = True
        if not self._has_failed:
            self._outbox.say(self.console("outputs"), "stdout")
        self._outbox.event("exited", exitCode=2 if self._has_failed or self.stepper.fault else 0)
        self._outbox.event("terminated")

    def run(self, limit: int | None = None, reason: str = "step") -> None:
        """Run to a position or to the end, unless a breakpoint or a fault comes first."""
        stepper, control = self.stepper, self.debugger.control
        if self._has_failed:
            return self._end()
        self.fault, was_at_end = "", self.is_at_end
        goal = len(stepper.order) if limit is None else limit
        try:
            hits = control.run_to(goal if self._foreseen is None else min(goal, self._foreseen))
        except BitlineError as error:
            return self._meet(error, is_fatal=True)
        if self._foreseen is not None and stepper.position >= self._foreseen:
            self._meet(stepper.fault, is_fatal=False)
        elif hits:
            is_watch = control.breakpoints[hits[0]].watched is not None
            self.stop(
                "data breakpoint" if is_watch else "breakpoint",
                description=f"At {control.breakpoints[hits[0]].text}",
                hitBreakpointIds=[self.ids[number] for number in hits if number in self.ids],
            )
        elif self.is_at_end and stepper.is_stuck:
            self._meet(stepper.fault or "deadlock: no engine can go on", is_fatal=True)
        elif limit is None or was_at_end:
            self._end()
        else:
            self.stop(reason)

    def step_over(self, queue: int) -> None:
        """Run a queue's next instruction, and the others until that queue's turn comes again."""
        ahead = self.ahead(queue)[:2].tolist() or [self.stepper.position]
        self.run(ahead[1] if len(ahead) > 1 else ahead[0] + 1)

    def step_out(self, queue: int) -> None:
        """Run until the layer of a queue's next instruction is done."""
        control, ahead = self.debugger.control, self.ahead(queue)
        self.run(
            control.end_of_layer(control.tags[ahead[0]])
            if len(ahead)
            else self.stepper.position + 1
        )
