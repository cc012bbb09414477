"""Breakpoints, and running up to them. The commands and the debug adapter share this."""

from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.compiler.debug import Debug
from bitline.debugger import memory
from bitline.debugger.stepper import Stepper
from bitline.errors import BitlineError, nearest
from bitline.explore.buffers import layer_name


@dataclass(frozen=True)
class Breakpoint:
    text: str
    positions: Array  # of the instructions before which it stops; for a watch, that may write
    watched: memory.Bytes | None = None


class Control:
    """A position is an index into the order in which the instructions will run."""

    def __init__(self, stepper: Stepper, debug: Debug) -> None:
        self.stepper = stepper
        steps = stepper.chip.program.steps
        self.tags: Array = np.array([step.instruction.layer for step in steps], int)[stepper.steps]
        self.tag_of = {layer_name(debug, tag): tag for tag in np.unique(self.tags).tolist()}
        self._loads = np.array([step.queue.engine == "load" for step in steps], bool)[stepper.steps]
        self.breakpoints: dict[int, Breakpoint] = {}
        self._made = 0  # breakpoints so far, which numbers them
        self._has_stopped = False

    def tag(self, layer: str) -> int:
        if layer not in self.tag_of:
            raise BitlineError(f"there is no layer '{layer}': {nearest(layer, self.tag_of)}")
        return int(self.tag_of[layer])

    def end_of_layer(self, tag: int) -> int:
        """Return the position at which a layer is done, or the present one if that is later."""
        return max(int(np.flatnonzero(self.tags == tag)[-1]) + 1, self.stepper.position)

    def before_layer(self, layer: str) -> Breakpoint:
        """Return a breakpoint at a layer's first work. Loads run ahead, and so do not count."""
        positions = np.flatnonzero(self.tags == self.tag(layer))
        work = positions[~self._loads[positions]]
        return Breakpoint(f"the layer '{layer}'", work[:1] if len(work) else positions[:1])

    def before_step(self, step: int, text: str) -> Breakpoint:
        return Breakpoint(text, np.flatnonzero(self.stepper.steps == step))

    def after_writes(self, watched: memory.Bytes, text: str) -> Breakpoint:
        return Breakpoint(f"a write to {text}", memory.writers(self.stepper, watched), watched)

    def add(self, point: Breakpoint) -> int:
        """Set a breakpoint, and return its number."""
        self._made += 1
        self.breakpoints[self._made] = point
        return self._made

    def _next_stop(self, point: Breakpoint, limit: int) -> int | None:
        """Return the position at which a breakpoint next stops, if that is not past `limit`."""
        stepper = self.stepper
        if point.watched is None:
            start = stepper.position + 1 if self._has_stopped else stepper.position
            ahead = point.positions[point.positions >= start]
            return int(ahead[0]) if len(ahead) and ahead[0] <= limit else None
        ahead = point.positions[(point.positions >= stepper.position) & (point.positions < limit)]
        hits = (p + 1 for p in ahead.tolist() if len(memory.written(stepper, p, point.watched)[0]))
        return next(hits, None)

    def run_to(self, limit: int) -> list[int]:
        """Run up to the position `limit`, or to the first breakpoint. Return those that stop it."""
        stops = {}
        for number, point in self.breakpoints.items():
            if (stop := self._next_stop(point, limit)) is not None:
                limit = stops[number] = stop
        self.stepper.advance(min(limit, len(self.stepper.order)))
        self._has_stopped = True
        return [number for number, stop in stops.items() if stop == limit]

    def restart(self) -> None:
        self.stepper.restart()
        self._has_stopped = False
