"""Running a kernel function once for each core, and making a Program of what it did."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from math import prod
from typing import Any

from bitline._base.types import Shape
from bitline._program import Program
from bitline.compiler.debug import DebugInfo, identity, info_text
from bitline.errors import BitlineError, BitlineWarning, Fault
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.hardware.isa.container import pack
from bitline.kernel._build.builder import Kernel
from bitline.kernel._build.coverage import coverage
from bitline.kernel._build.link import link
from bitline.kernel._build.tensor import ITEM_BYTES, KernelBuffer, Tensor, check_dtype
from bitline.kernel._build.trace import MAX_OPERATIONS, KernelTrace
from bitline.kernel._errors import blamed

MAX_OPERAND_BYTES = 1 << 30
_MAX_AXES = 16


@dataclass(frozen=True)
class Spec:
    name: str
    shape: Shape
    dtype: str


# What a kernel function gets for an operand: a tensor, a list of them, a scalar, or None.
Argument = Spec | list[Spec] | int | float | None


@dataclass(frozen=True)
class Launch:
    """A launch is one call of a kernel: its operands, its cores and its tiling."""

    name: str
    inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    cores: int = 1
    tiling: Mapping[str, Any] = field(default_factory=dict)
    tiling_key: int = 0
    attrs: Mapping[str, Any] = field(default_factory=dict)
    most_operations: int = MAX_OPERATIONS
    is_alone: bool = True  # a program of its own, and no part of a model's


def specs(arguments: Sequence[Argument]) -> list[Spec]:
    """Return the tensors among the arguments, with lists flattened."""
    lists = (argument if isinstance(argument, list) else [argument] for argument in arguments)
    return [x for items in lists for x in items if isinstance(x, Spec)]


def check_operands(operands: Sequence[Spec]) -> int:
    """Refuse operands that no kernel can take, and return their bytes in all."""
    names = [x.name for x in operands]
    for x in operands:
        check_dtype(f"'{x.name}'", x.dtype)
        if names.count(x.name) > 1:
            raise BitlineError(f"two operands are called '{x.name}'")
        if not prod(x.shape) or len(x.shape) > _MAX_AXES:
            raise BitlineError(
                f"'{x.name}' has shape {list(x.shape)}, and a kernel's operand needs at least one "
                f"element and at most {_MAX_AXES} axes"
            )
    size_bytes = sum(prod(x.shape) * ITEM_BYTES[x.dtype] for x in operands)
    if size_bytes > MAX_OPERAND_BYTES:
        raise BitlineError(
            f"the operands have {size_bytes:,} bytes, and the limit is {MAX_OPERAND_BYTES:,}"
        )
    return size_bytes


def _allocations(trace: KernelTrace) -> str:
    """Return a line of text for each buffer. Cores that agree on it share the line."""
    cores: dict[str, list[int]] = {}
    for x in sorted(trace.buffers, key=lambda x: SCOPES.index(x.scope)):
        slots = f" x {x.slots} slots" if x.slots > 1 else ""
        line = (
            f"{x.name!r}: {x.dtype}[{x.elements}]{slots} in {x.scope} "
            f"(level {SCOPES.index(x.scope)}), {x.size_bytes} bytes from {x.address}"
        )
        cores.setdefault(line, []).extend([] if x.scope == "global" else [x.core])
    return "".join(
        f"{line}, cores {numbers}\n" if numbers else f"{line}\n" for line, numbers in cores.items()
    )


def call_for_each_core(
    function: Callable[..., object], trace: KernelTrace, launch: Launch, builders: Sequence[Kernel]
) -> tuple[list[Tensor], list[Tensor]]:
    """Allocate a kernel's operands and call it with each builder. Return its inputs and outputs."""
    ins, outs = specs(launch.inputs), specs(launch.outputs)
    if not outs:
        raise BitlineError("a kernel needs an output")
    check_operands(ins + outs)
    tensors: dict[str, Tensor] = {}
    for x in ins + outs:
        buffer = KernelBuffer(x.name, "global", 0, x.dtype, prod(x.shape), read_only=x in ins)
        tensors[x.name] = trace.allocate(buffer).whole(x.shape)
    trace.named.clear()  # so that they cannot be had from `alloc`

    def given(x: Argument) -> Any:
        if isinstance(x, list):
            return [given(item) for item in x]
        return tensors[x.name] if isinstance(x, Spec) else x

    for k in builders:
        with blamed("the kernel"):
            function(k, *map(given, [*launch.inputs, *launch.outputs]))
    return given(ins), given(outs)


def assemble(function: Callable[..., object], chip: Chip, launch: Launch) -> tuple[Program, int]:
    """Return a kernel's program, and the bytes that the kernel allocates in `global`."""
    if not 1 <= launch.cores <= chip.cores:
        raise BitlineError(f"the kernel is for {launch.cores} cores, and the chip has {chip.cores}")
    if chip.single_issue:
        raise BitlineError(f"{chip.name} has single-issue cores, which run no kernels")
    trace = KernelTrace(chip, launch.most_operations)
    builders = [
        Kernel(trace, core, launch.cores, launch.tiling, launch.tiling_key, launch.attrs)
        for core in range(launch.cores)
    ]
    binary = link(trace, launch.cores, *call_for_each_core(function, trace, launch, builders))
    if trace.bypasses_arrays and launch.is_alone:
        message = (
            f"the matmul of '{launch.name}' runs on the vector unit, since the arrays of "
            f"{chip.name} cannot be rewritten. In a model, constant weights go to the arrays"
        )
        warnings.warn(message, BitlineWarning, stacklevel=1)
    by_core = [f"{launch.name}/core{core}" for core in range(launch.cores)]
    names = "inputs", *(by_core if launch.cores > 1 else [launch.name]), "outputs"
    info = DebugInfo(
        names, (), (), (), version("bitline"), {}, None, kernel=True, describes=identity(binary)
    )
    signature = "".join(
        f"{role} {x.name!r}: {x.dtype}{list(x.shape)}\n"
        for role, operands in (("input", specs(launch.inputs)), ("output", specs(launch.outputs)))
        for x in operands
    )
    debug = info_text(info), _allocations(trace), f"kernel {launch.name!r}\n{signature}"
    workspace = (x for (_, core), x in trace.named.items() if core is None)
    return (
        Program(pack(binary, [text.encode() for text in debug])),
        sum(x.elements * ITEM_BYTES[x.dtype] for x in workspace),
    )


def checked(function: Callable[..., object], chip: Chip, launch: Launch) -> Program:
    """Return a kernel's program, if it writes each output element from exactly one core."""
    program, _ = assemble(function, chip, launch)
    covered = coverage(program._binary)
    if problems := covered.gaps + covered.overlaps:
        raise Fault(f"in the kernel '{launch.name}', {problems[0]}")
    return program
