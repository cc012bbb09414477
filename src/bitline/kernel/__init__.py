"""Kernels: operators written by hand, over the chip's memory scopes."""

from collections.abc import Callable, Mapping
from typing import Any

from bitline._base.arguments import whole
from bitline._base.files import PathLike
from bitline._program import Program
from bitline.errors import BitlineError
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import MAX_CORES, Chip
from bitline.hardware.isa.disassemble import disassemble
from bitline.kernel._build.builder import Kernel, read_dtype, read_shape
from bitline.kernel._build.program import Launch, Spec, checked
from bitline.kernel._build.tensor import Tensor
from bitline.kernel._cpp.kernel import from_cpp
from bitline.kernel._register import register

__all__ = ["Kernel", "Tensor", "build", "from_cpp", "listing", "register"]


def _specs(role: str, operands: Mapping[str, Any]) -> list[Spec]:
    try:
        pairs = {n: (x.shape, x.dtype) if hasattr(x, "dtype") else x for n, x in operands.items()}
        return [
            Spec(str(name), read_shape(f"'{name}'", shape), read_dtype(f"'{name}'", dtype))
            for name, (shape, dtype) in pairs.items()
        ]
    except (AttributeError, TypeError, ValueError):
        raise BitlineError(f"{role} is a dict such as {{'x': ((8, 2048), 'float16')}}") from None


def build(
    kernel: Callable[..., object],
    chip: Chip | PathLike,
    *,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    cores: int = 1,
    tiling: Mapping[str, Any] | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Program:
    """Return the program of `kernel(k, *inputs, *outputs)`, which is called once for each core.

    Each operand is a pair of a shape and a type, or an array that has them.
    """
    if not all(isinstance(x or {}, Mapping) for x in (tiling, attrs)):
        raise BitlineError("tiling and attrs are dicts of values by name")
    launch = Launch(
        getattr(kernel, "__name__", "kernel"),
        _specs("inputs", inputs),
        _specs("outputs", outputs),
        whole("cores", cores, 1, MAX_CORES),
        tiling or {},
        attrs=attrs or {},
    )
    return checked(kernel, load_chip(chip), launch)


def listing(program: Program) -> str:
    """Return a kernel's allocations, and then its instructions, as text."""
    if not isinstance(program, Program) or not program._debug.info.kernel:
        raise BitlineError("only a program that was built from a kernel has this listing")
    code = disassemble(program._binary.code, program._debug.info.layer_names)
    return f"Allocations\n{program._debug.text('plan')}\nInstructions\n{code}"
