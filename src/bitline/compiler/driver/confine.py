"""A program for a rectangle of the mesh: compiled for a mesh of that size, and then moved."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from bitline._base.arguments import whole
from bitline.compiler.debug import Debug
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.plan import Plan
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.instructions import Instruction
from bitline.hardware.isa.operands import Choice, View

Compiled = tuple[Binary, list[bytes]]
Move = Callable[[int], int]


def corners(chip: Chip, cores: Any) -> list[int]:
    """Return the corners that `--cores` gives, once they are known to lie on the mesh."""
    form = "cores are X0,Y0,X1,Y1, the first and the last core of a rectangle"
    if not isinstance(cores, Sequence) or isinstance(cores, str) or len(cores) != 4:
        raise BitlineError(f"{form}, not {cores!r:.60}")
    x0, y0, x1, y1 = (
        whole(f"on a {chip.mesh[0]}x{chip.mesh[1]} mesh, the cores' {name}", n, 0, side - 1)
        for name, n, side in zip(("X0", "Y0", "X1", "Y1"), cores, chip.mesh * 2)
    )
    if x0 > x1 or y0 > y1:
        raise BitlineError(f"{form}, and ({x0}, {y0}) lies beyond ({x1}, {y1})")
    return [x0, y0, x1, y1]


def _moved(value: Any, move: Move) -> Any:
    """Return an operand, constant or buffer on its real core. Those in `global` have none."""
    if isinstance(value, tuple):
        return tuple(_moved(x, move) if isinstance(x, View | Choice) else x for x in value)
    if isinstance(value, Choice):
        return replace(value, flag=_moved(value.flag, move))
    local = getattr(value, "scope", "global") != "global"
    return replace(value, core=move(value.core)) if local else value


def _moved_step(step: Instruction, move: Move) -> Instruction:
    return replace(step, **{f.name: _moved(getattr(step, f.name), move) for f in fields(step)})


def _moved_binary(binary: Binary, chip: Chip, move: Move) -> Binary:
    queues = tuple(
        replace(
            queue,
            core=queue.core if queue.engine == "host" else move(queue.core),
            body=tuple(_moved_step(step, move) for step in queue.body),
        )
        for queue in binary.code.queues
    )
    return replace(
        binary,
        chip=chip,
        code=replace(binary.code, queues=queues),
        constants=tuple(_moved(segment, move) for segment in binary.constants),
        images={(move(core), array): image for (core, array), image in binary.images.items()},
        compensations={(move(core), array): x for (core, array), x in binary.compensations.items()},
        state=tuple(_moved(state, move) for state in binary.state),
    )


def moved_plan(plan: Plan, move: Move) -> Plan:
    groups = (tuple(replace(s, core=move(s.core)) for s in group) for group in plan.groups)
    return Plan(tuple(_moved(buffer, move) for buffer in plan.buffers), tuple(groups))


def rectangle(chip: Chip, cores: Sequence[int] | None) -> Chip:
    """Return the chip that `--cores` leaves a program."""
    if cores is None:
        return chip
    x0, y0, x1, y1 = cores
    return chip.model_copy(update={"mesh": (x1 - x0 + 1, y1 - y0 + 1)})


def confined(
    compile_for: Callable[[Chip, CompileOptions], Compiled],
    chip: Chip,
    options: CompileOptions,
    cores: Sequence[int],
) -> Compiled:
    """Compile for a rectangle of cores. A chain of chips gives the same rectangle of each."""
    (x0, y0, *_), small = cores, rectangle(chip, cores)
    places = map(small.locate, range(small.cores))
    real = [n * chip.cores_per_chip + (y0 + y) * chip.mesh[0] + x0 + x for n, x, y in places]
    numbers = {core: number for number, core in enumerate(real)}
    try:
        given = moved_plan(options.plan, numbers.__getitem__) if options.plan else None
    except KeyError as error:
        raise BitlineError(f"the Plan uses core {error}, which lies outside --cores") from None
    try:
        binary, blobs = compile_for(small, replace(options, plan=given))
    except DoesNotFit as error:
        share = f"{small.cores_per_chip} of {chip.cores_per_chip} cores"
        raise DoesNotFit(f"on the {share} that --cores leaves, {error}", error.wanted) from None
    if not binary.language:
        blobs[1] = str(moved_plan(Debug(blobs, binary).plan, real.__getitem__)).encode()
    return _moved_binary(binary, chip, real.__getitem__), blobs
