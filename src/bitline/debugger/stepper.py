"""One inference that can be stopped between any two instructions, even if the program is faulty."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bitline._base.files import PathLike
from bitline._base.types import Array
from bitline.data.samples import Samples
from bitline.errors import BitlineError, Fault
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Gather
from bitline.hardware.isa.language import Run
from bitline.hardware.isa.operands import View
from bitline.runtime.link import TurnDriver, host_turn
from bitline.sim.analog import Conditions
from bitline.sim.chip import VirtualChip
from bitline.sim.decode.order import Order, by_priority, priorities
from bitline.sim.decode.tables import Step
from bitline.sim.hazards import Sharing
from bitline.sim.values.arrays import images_read, read_panels
from bitline.sim.values.batch import Batch, Loaded, load_constants


def _unchecked(chip: VirtualChip) -> Loaded:
    """Load a faulty program without checking it.

    With one sample, nothing needs to be shared. What SETW writes is known only to the check.
    """
    program = chip.program
    constants = load_constants(chip.program)
    steps, views = (np.zeros(len(x), bool) for x in (program.steps, program.tables.views))
    images = images_read(program, constants, {})
    sharing = Sharing(steps, views, {})
    return Loaded(program, chip.events, sharing, images, read_panels(program, images), constants)


def first_launch(
    binary: Binary, data: Samples | PathLike, sample: int
) -> tuple[dict[str, Array], Sequence[int]]:
    """Return one sample's inputs and parameters. A language model takes a text's first tokens."""
    if isinstance(data, Samples):
        values = data.values
        parameters = [0] * len(binary.code.launch)
    else:
        from bitline.data.text import read_tokens
        from bitline.runtime.generation.session import tokenizer_of

        port, *others = binary.inputs
        if others:
            raise BitlineError(
                "a model with an encoder takes many launches, and `debug` steps through one"
            )
        tokens = np.atleast_2d(read_tokens(data, tokenizer_of(binary)))[:, : port.shape[0]]
        if not tokens.size:
            raise BitlineError("the data holds no tokens")
        values = {port.name: tokens}
        run = Run(0, 0, tokens.shape[1], binary.launches.is_long(tokens.shape[1]))
        parameters = [*binary.launches.of_runs([run], with_scores=True)]
    if sample >= (count := max(map(len, values.values()), default=1)):
        raise BitlineError(f"the data's samples go from 0 to {count - 1}, so there is no {sample}")
    return {name: x[sample : sample + 1] for name, x in values.items()}, parameters


def earlier_frames(binary: Binary, samples: Samples | None, sample: int) -> list[dict[str, Array]]:
    """Return the inputs of the frames that make the state which one sample meets."""
    if samples is None or not binary.is_stream:
        return []
    frames = range(max(start for start in samples.starts if start <= sample), sample)
    return [{name: x[n : n + 1] for name, x in samples.values.items()} for n in frames]


class Stepper:
    """A stepper runs events in `order`. Those before `position` have run.

    For a program with state, `earlier` has the inputs of the stream's frames before this one.
    """

    def __init__(
        self,
        chip: VirtualChip,
        inputs: Mapping[str, Array],
        parameters: Sequence[int],
        sample: int,
        conditions: Conditions | None,
        order: Order,
        seed: int,
        earlier: Sequence[Mapping[str, Array]] = (),
    ) -> None:
        self.chip = chip
        self.parameters = tuple(parameters)
        self._sample = sample
        self._frames = [*earlier, inputs]
        self.fault: Fault | None = None
        try:
            self._loaded = chip.loaded
        except Fault as fault:
            self._loaded = _unchecked(chip)
            self.fault = fault
        self._analog = None
        if conditions:
            from bitline.sim.analog.programming import program_arrays

            self._analog = program_arrays(self._loaded, conditions)
        priority = priorities(chip.program, chip.events, 1, order, seed)
        self.order = by_priority(chip.events, 1, priority)[0]
        self.steps: Array = chip.events.step[self.order]
        steps = (step.instruction for step in chip.program.steps)
        gathers = np.array([isinstance(x, Gather) or x.flag is not None for x in steps], bool)
        self._may_fail = np.flatnonzero((gathers | chip.program.host_steps)[self.steps])
        self.restart()

    @property
    def is_stuck(self) -> bool:
        """Tell whether the order ends in a deadlock."""
        return len(self.order) < len(self.chip.events.step)

    @cached_property
    def start(self) -> Array | None:
        """Return the cycle at which each event starts, or None after a deadlock."""
        return None if self.is_stuck else self.chip.timer.trace(self.parameters).start

    def restart(self) -> None:
        self.batch = Batch(self._loaded, np.array([[self._sample]]), self._analog)
        for sample, inputs in enumerate(self._frames, self._sample + 1 - len(self._frames)):
            self._launch(inputs, sample)
            if sample < self._sample:
                self.advance(len(self.order))

    def _launch(self, inputs: Mapping[str, Array], sample: int) -> None:
        self.position = 0
        self.slots = {port.slot: inputs[port.name] for port in self.chip.program.binary.inputs}
        self.batch.launch(self.parameters, np.array([[sample]]))

    def go_on(self, inputs: Mapping[str, Array]) -> None:
        """Finish this frame, and stop at the start of the next."""
        self.advance(len(self.order))
        self._frames.append(inputs)
        self._sample += 1
        self._launch(inputs, self._sample)

    @property
    def stream(self) -> dict[str, Array]:
        """Return the inputs of all frames so far, of which the last is the current one."""
        return {name: np.concatenate([x[name] for x in self._frames]) for name in self._frames[0]}

    def turned(self, view: View) -> View:
        """Return a view whose ring starts where the earlier frames have left it."""
        if not view.ring:
            return view
        moved = self.batch.earlier * view.shape[view.ring_axis]
        return replace(view, ring_start=(view.ring_start + moved) % view.ring)

    def at(self, position: int) -> tuple[Step, list[int]]:
        """Return the instruction at a position, and the rounds of its loops."""
        step = self.chip.program.steps[self.steps[position]]
        return step, self.chip.events.rounds[self.order[position], : len(step.counts)].tolist()

    def advance(self, stop: int) -> None:
        """Run up to the position `stop`, or stay at the instruction that raises an error."""
        binary = self.chip.program.binary
        risky = self._may_fail[(self._may_fail > self.position) & (self._may_fail < stop)]
        for end in [*risky.tolist(), stop]:
            for turn in self.batch.run(self.order[self.position : end]):
                direct = TurnDriver(self.batch, turn)
                host_turn(binary, direct, turn.step, self.slots, 1, 0, self.parameters)
            self.position = end
