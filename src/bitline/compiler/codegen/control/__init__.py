"""From code for a machine without limits to code that meets a chip's `[control]`."""

from dataclasses import replace
from functools import partial

from bitline._base.units import show_shortage
from bitline.compiler.codegen.control import signals, waits
from bitline.compiler.codegen.control.axes import fewer_axes
from bitline.compiler.codegen.control.carriers import carry_surplus
from bitline.compiler.codegen.control.counters import share_counters
from bitline.compiler.codegen.control.loops import rewritten, shallow
from bitline.compiler.codegen.control.padding import fewer_guards
from bitline.compiler.codegen.control.precedence import Clocks
from bitline.compiler.codegen.control.timeline import Timeline
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip, ControlLimits
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Code, Queue
from bitline.hardware.isa.spans import Counts
from bitline.hardware.words.program import code_bytes


def _reshaped(queue: Queue, launch: Counts, limits: ControlLimits) -> Queue:
    """Return a queue whose views and loops meet the limits. Each pass may add work for the next."""
    queue = rewritten(queue, partial(fewer_guards, launch=launch))
    if limits.view_axes:
        queue = rewritten(queue, partial(fewer_axes, launch=launch, limit=limits.view_axes))
    return shallow(queue, limits.loop_depth) if limits.loop_depth else queue


def _check_size(code: Code, chip: Chip) -> None:
    """No pass shortens code, so a refusal has the caller try its next Plan."""
    size = code_bytes(Binary(chip, code, (), ()))
    if size > chip.control.code_size:
        needed, present = show_shortage(size, chip.control.code_size)
        raise DoesNotFit(
            f"a core needs {needed} for its code, and the chip has {present} (control.code_size)",
            {"control.code_size": size},
        )


def within_limits(code: Code, chip: Chip) -> Code:
    """Return code with the same results that meets the chip's limits, or raise DoesNotFit."""
    limits = chip.control
    if not limits.is_finite:
        return code
    queues = tuple(_reshaped(queue, code.launch, limits) for queue in code.queues)
    timeline = Timeline(replace(code, queues=queues))
    waits.keep_latest(timeline)
    clocks = Clocks(timeline)
    waits.drop_met_at_start(timeline, clocks)
    waits.drop_met_each_round(timeline)
    signals.merge_alike(timeline)
    signals.drop_unheard(timeline)
    if limits.waits and any(len(step.waits) > limits.waits for step in timeline.steps):
        timeline = Timeline(carry_surplus(timeline.code(), chip))
        clocks = Clocks(timeline)
    if limits.counters:
        share_counters(timeline, clocks, limits.counters)
    code = timeline.code()
    if limits.code_size:
        _check_size(code, chip)
    return code
