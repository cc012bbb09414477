"""What the compiled kernels stand on: a cached JIT and raw pointers.

Kernels take addresses, not arrays, because LLVM vectorises loops over pointers and Numba then
counts no references. `isa.validate` and `walk` keep every address inside its buffer.
"""

import zlib
from collections.abc import Callable
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import event
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable

from bitline._base.progress import report
from bitline._base.types import Array, Shape
from bitline.sim.kernel_cache import cache_folder, turn_to_compile
from bitline.sim.linking import CalledOnly

Function = TypeVar("Function", bound=Callable[..., Any])
Pointer = Any
CACHE_LINE_BYTES = 64


@cache
def _checksum(package: str) -> int:
    """Return a checksum of the sources that a package's kernels may call.

    Numba checks a cached kernel against its own file alone, though it holds others' code too.
    """
    sim = Path(__file__).parent
    folders = sim, sim / "decode", sim / "values", sim.joinpath(*package.split(".")[2:])
    files = [path for folder in folders for path in sorted(folder.glob("*.py"))]
    return zlib.crc32(b"".join(path.read_bytes() for path in files))


def _versioned(function: Function) -> Function:
    """Put the checksum into a function's name, under which Numba caches it."""
    function.__qualname__ += f"_{_checksum(function.__module__.rpartition('.')[0]):08x}"
    return function


class _Notice(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("bitline."):
            report("Compiling the virtual chip's kernels, which happens once")

    def on_end(self, _: Any) -> None:
        """The next step reports itself."""


event.register("numba:compile", _Notice())


def _called_only(function: Function, allocates: bool) -> Function:
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "pipeline_class": CalledOnly}
    return cast(Function, register_jitable(**options, _nrt=allocates)(function))


def kernel(function: Function) -> Function:
    """Mark a function to be compiled into each entry that calls it. Python calls it as it is.

    It cannot make an array or a list, and so it need count no references to those it is given.
    Numba compiles it twice if both an entry and another kernel call it.
    """
    return _called_only(function, allocates=False)


def allocating_kernel(function: Function) -> Function:
    return _called_only(function, allocates=True)


def entry(function: Function) -> Function:
    """Compile a function on first use and keep it on disk. It runs without the GIL.

    It must return no array. Numba runs Python code to hand one over, and crashes the process if
    Ctrl-C interrupts that.
    """
    folder = cache_folder(function)
    jit = numba.njit(cache=bool(folder), nogil=True, error_model="numpy")
    dispatcher = jit(_versioned(function))
    load_or_compile = dispatcher.compile

    def in_turn(signature: Any) -> Any:
        with turn_to_compile(folder, function.__name__):
            return load_or_compile(signature)

    dispatcher.compile = in_turn
    return cast(Function, dispatcher)


def subroutine(function: Callable[..., None]) -> Any:
    """Compile a function of int64s now.

    `call` takes its `address`, and Python calls its `ctypes`.
    """
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    folder = cache_folder(function)
    jit = numba.cfunc(signature, cache=bool(folder), error_model="numpy")
    with turn_to_compile(folder, function.__name__):
        return jit(_versioned(function))


def _pointer(context: Any, address: Any, dtype: Any) -> Any:
    result = numba.types.CPointer(dtype.dtype)

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], target.get_value_type(result))

    return result(numba.int64, dtype), generate


def _bytes_of(context: Any, dtype: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.IntType(64)(dtype.dtype.bitwidth // 8)

    return numba.int64(dtype), generate


def _call(context: Any, function: Any, addresses: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte_pointer = ir.IntType(8).as_pointer()
        items = [builder.extract_value(args[1], i) for i in range(addresses.count)]
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer] * len(items))
        callee = builder.inttoptr(args[0], kind.as_pointer())
        builder.call(callee, [builder.inttoptr(item, byte_pointer) for item in items])
        return target.get_dummy_value()

    return numba.void(numba.int64, addresses), generate


def add_attribute(builder: Any, name: str, value: str) -> None:
    """Give the function that is being built an attribute of text. llvmlite's `add` refuses it."""
    set.add(builder.function.attributes, f'"{name}"="{value}"')


def _widest_vectors(context: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        add_attribute(builder, "prefer-vector-width", "512")
        return target.get_dummy_value()

    return numba.void(), generate


# For the calling kernel's loops: on Intel's AVX-512 units, LLVM would use half of each register.
widest_vectors: Callable[[], None] = intrinsic(_widest_vectors)
pointer: Callable[[int, Any], Pointer] = intrinsic(_pointer)  # to NumPy scalars of a type
bytes_of: Callable[[Any], int] = intrinsic(_bytes_of)  # one such scalar
call: Callable[[int, tuple[int, ...]], None] = intrinsic(_call)  # a `subroutine`, by address


def aligned_zeros(shape: Shape, dtype: Any) -> Array:
    """Return an array that starts on a cache line. A vector across two lines loads half as fast."""
    size_bytes = prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size_bytes + CACHE_LINE_BYTES, np.uint8)
    first = -room.ctypes.data % CACHE_LINE_BYTES
    return np.ndarray(shape, dtype, room, first)


def has_feature(name: str) -> bool:
    """Return whether kernels may use one of the processor's extensions, by LLVM's name for it."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
