"""The back end for TVM: a function that is scheduled with `tvm.s_tir` becomes a Program."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from bitline._base.extras import extra
from bitline._base.files import PathLike
from bitline._program import Program
from bitline.errors import BitlineError, Fault
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.kernel._build.coverage import coverage
from bitline.kernel._build.program import Launch, Spec, assemble
from bitline.kernel._tvm import run
from bitline.kernel._tvm.read import Reader, scope_of
from bitline.kernel._tvm.tree import refusal, written

__all__ = ["Stage", "build", "stages", "target"]

# They leave loops, stores, and caches that are the size of a tile.
_PASSES = (
    "LowerInitBlock",
    "PlanAndUpdateBufferAllocationLocation",
    "ConvertBlocksToOpaque",
    "CompactBufferAllocation",
    "LowerOpaqueBlock",
    "StmtSimplify",
)


@dataclass(frozen=True)
class Stage:
    """A stage is a block of a schedule, with the scope that it writes."""

    name: str
    scope: str
    level: int


def target(chip: Chip | PathLike) -> Any:
    """Register `Target("npu")` for a chip, and return it. Its keys name the memory levels."""
    tvm = extra("tvm", "tvm")
    loaded = load_chip(chip)
    keys = ["npu", *(f"{scope}:{level}" for level, scope in enumerate(SCOPES))]
    tvm.target.register_tag("npu", {"kind": "c", "keys": keys, "model": loaded.name}, override=True)
    return tvm.target.Target("npu")


def _module(schedule: Any) -> Any:
    tvm = extra("tvm", "tvm")
    module = getattr(schedule, "mod", schedule)
    if isinstance(module, tvm.tirx.PrimFunc):
        module = tvm.IRModule({"main": module})
    if not isinstance(module, tvm.IRModule):
        kind = type(schedule).__name__
        raise BitlineError(f"expected a tvm.s_tir.Schedule, an IRModule or a PrimFunc, not {kind}")
    functions = list(module.functions.values())
    if len(functions) != 1 or not isinstance(functions[0], tvm.tirx.PrimFunc):
        raise refusal("a module that holds anything but one PrimFunc")
    return module


def stages(schedule: Any) -> list[Stage]:
    """Return a schedule's stages, in the order in which they run."""
    blocks = extra("tvm.s_tir", "tvm").Schedule(_module(schedule))

    def inside(block: Any) -> Iterator[Stage]:
        for child in blocks.get_child_blocks(block):
            scopes = (scope_of(region.source.scope()) for region in blocks.get(child).writes)
            name = str(blocks.get(child).name_hint)
            yield from [*inside(child)] or (Stage(name, x, SCOPES.index(x)) for x in scopes)

    return list(inside(blocks.get_sblock("root")))


def build(schedule: Any, chip: Chip | PathLike) -> Program:
    """Return the program of a scheduled function.

    The parameters that the function writes are the outputs, and the others the inputs.
    """
    module = _module(schedule)
    loaded = load_chip(chip)
    for name in _PASSES:
        try:
            module = getattr(extra("tvm.s_tir", "tvm").transform, name)()(module)
        except (RuntimeError, ValueError, TypeError) as error:
            raise BitlineError(f"TVM cannot lower the function, in {name}: {error}") from None
    ((symbol, function),) = module.functions.items()
    reader = Reader()
    operands = [reader.array(x) for x in function.params]
    if local := next((x for x in operands if x.scope != "global"), None):
        raise refusal(f"the parameter '{local.name}' in {local.scope}")
    body = reader.body(function.body)
    inputs = [x for x in operands if x not in written(body)]
    outputs = [x for x in operands if x in written(body)]
    ins, outs = ([Spec(x.name, x.shape, x.dtype) for x in role] for role in (inputs, outputs))
    parts = run.phases(body)
    launch = Launch(str(symbol.name_hint), ins, outs, run.cores(parts, loaded))
    program, _ = assemble(partial(run.kernel, parts, inputs + outputs), loaded, launch)
    if gaps := coverage(program._binary).gaps:
        raise BitlineError(gaps[0])
    try:
        program._chip.checked  # noqa: B018
    except Fault as fault:
        raise Fault(
            "the schedule reads elements that nothing has written, as when a cache of strided or "
            f"unfinished results is written back whole, or its parallel loops collide: {fault}"
        ) from None
    return program
