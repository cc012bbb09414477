"""Reading TVM's lowered statements and expressions. Whatever the chip cannot run is refused."""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from bitline.hardware.chip.schema import Scope
from bitline.kernel._build.tensor import ITEM_BYTES, dense_strides
from bitline.kernel._tvm.index import Atom, LoopIndex, less, of, select
from bitline.kernel._tvm.tree import (
    Body,
    Branch,
    BufferLoad,
    BufferStore,
    ForLoop,
    Range,
    TvmBuffer,
    Value,
    VectorCall,
    loads,
    refusal,
)

_SCOPES: dict[str, Scope] = {
    "": "global",
    "global": "global",
    "shared": "shared",
    "local": "register",
}
_PARALLEL = 1  # TVM's ForKind
_THREADS = "thread_extent", "virtual_thread"
_NO, _YES = LoopIndex(0), LoopIndex(1)
_SAME = (
    "add", "sub", "mul", "div", "min", "max", "eq", "lt", "le", "and", "or", "pow", "floor", "ceil",
    "round", "sqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "atan", "select", "cast",
)  # fmt: skip
_FUNCTIONS = {name: name for name in _SAME} | {
    "mod": "rem", "fmod": "rem", "fabs": "abs", "nearbyint": "round", "if_then_else": "select",
    "bitwiseand": "and", "bitwiseor": "or", "bitwisexor": "xor", "lshift": "shl", "rshift": "shr",
}  # fmt: skip
_FOLDS = {"add": "sum", "max": "max", "min": "min"}
_FOLDS_OF_BOOLS = {"or": "max", "and": "min"}


def scope_of(name: str) -> Scope:
    if (first := name.partition(".")[0]) not in _SCOPES:
        raise refusal(f"the scope '{name}', but only global, shared and local.register")
    return _SCOPES[first]


def _dtype(name: Any) -> str:
    if str(name) not in ITEM_BYTES:
        raise refusal(f"the type {name}")
    return str(name)


def _of_indices(name: str, args: list[LoopIndex]) -> LoopIndex | None:
    """Apply one of TVM's functions to loop indices, or return None if that gives no index."""
    match name, args:
        case (("cast" | "likely"), [a]):
            return a
        case "not", [a]:
            return _YES - a
        case (("add" | "sub"), [a, b]):
            return a + b if name == "add" else a - b
        case "mul", [a, b]:
            if a.terms and b.terms:
                return of(Atom("product", (a, b)))
            return a * b.constant if a.terms else b * a.constant
        case (("floordiv" | "floormod"), [a, b]) if not b.terms and b.constant > 0:
            return a // b.constant if name == "floordiv" else a % b.constant
        case (("div" | "mod"), [a, b]) if not b.terms and b.constant:  # towards zero
            size = abs(b.constant)
            whole = select(less(a, _NO), a * -1 // size * -1, a // size)
            return whole * (b.constant // size) if name == "div" else a - whole * size
        case (("min" | "max"), [a, b]):
            return select(less(a, b), *((a, b) if name == "min" else (b, a)))
        case (("lt" | "ge"), [a, b]):
            return less(a, b) if name == "lt" else _YES - less(a, b)
        case (("gt" | "le"), [a, b]):
            return less(b, a) if name == "gt" else _YES - less(b, a)
        case (("eq" | "ne"), [a, b]):
            apart = select(less(a, b), _YES, less(b, a))
            return apart if name == "ne" else _YES - apart
        case (("and" | "or"), [a, b]):
            return select(a, b, _NO) if name == "and" else select(a, _YES, b)
        case (("select" | "if_then_else"), [test, a, b]):
            return select(test, a, b)
    return None


def _of_data(name: str, dtype: str, args: list[Value]) -> Value:
    """Express one of TVM's functions on data by those of the vector unit."""

    def call(fn: str, *operands: Value, dtype: str = dtype) -> VectorCall:
        return VectorCall(fn, dtype, operands)

    match name, args:
        case "likely", [a]:
            return a
        case (("gt" | "ge"), [a, b]):
            return call("lt" if name == "gt" else "le", b, a)
        case "ne", [a, b]:
            return call("eq", call("eq", a, b), 0)
        case "isnan", [a]:
            return call("eq", call("eq", a, a), 0)
        case (("not" | "bitwisenot"), [a]):
            return call("xor", a, 1 if dtype == "bool" else -1)
        case "rsqrt", [a]:
            return call("div", 1.0, call("sqrt", a))
        case (("exp2" | "exp10"), [a]):
            return call("pow", float(name[3:]), a)
        case (("log2" | "log10"), [a]):
            return call("div", call("log", a), math.log(int(name[3:])))
        case "trunc", [a]:
            return call("mul", call("sign", a), call("floor", call("abs", a)))
        case (("floordiv" | "floormod"), [a, b]) if "float" not in dtype:
            rest = call("rem", call("add", call("rem", a, b), b, dtype="int64"), b)
            return (
                rest if name == "floormod" else call("div", call("sub", a, rest, dtype="int64"), b)
            )
    if name not in _FUNCTIONS:
        raise refusal(f"the function {name}")
    return call(_FUNCTIONS[name], *args)


def _store(dst: BufferLoad, value: Value) -> BufferStore:
    """Return a store, as a reduction if its value combines the destination with a term."""
    folds = _FOLDS_OF_BOOLS if dst.dtype == "bool" else _FOLDS
    if isinstance(value, VectorCall) and value.fn in folds and dst in value.args:
        term = value.args[1 - value.args.index(dst)]
        if all(x.array is not dst.array for x in loads(term)):
            return BufferStore(dst, term, folds[value.fn])
    if any(x.array is dst.array and x != dst for x in loads(value)):
        raise refusal(f"a scan, in which '{dst.array.name}' reads its own other elements")
    return BufferStore(dst, value)


def _is_loop(stmt: Any) -> bool:
    return type(stmt).__name__ == "For" or getattr(stmt, "attr_key", "").endswith(_THREADS)


def _header(loop: Any) -> tuple[Any, Any, Any, bool]:
    """Return a loop's variable, its start if it has one, its extent, and if it is parallel."""
    if type(loop).__name__ == "For":
        if loop.step is not None and getattr(loop.step, "value", 0) != 1:
            raise refusal("a loop with a step")
        return loop.loop_var, loop.min, loop.extent, int(loop.kind) == _PARALLEL
    if not (tag := str(loop.node.thread_tag)).startswith("blockIdx"):
        raise refusal(f"a loop that is bound to {tag}, but only to blockIdx")
    return loop.node.var, None, loop.value, True


@dataclass
class Reader:
    """A reader turns TVM's buffers and statements into the forms of `tree`."""

    known: dict[Any, Value | TvmBuffer] = field(default_factory=dict)  # by TVM's variable
    numbers: "count[int]" = field(default_factory=count)
    _names: Counter[str] = field(default_factory=Counter)

    def array(self, buffer: Any) -> TvmBuffer:
        name = str(buffer.name)
        if not hasattr(buffer, "shape") or any(type(n).__name__ != "IntImm" for n in buffer.shape):
            raise refusal(f"'{name}', which is a scalar parameter or has a symbolic shape")
        if len(buffer.strides):
            raise refusal(f"the strides or storage_align of '{name}'")
        self._names[name] += 1
        if self._names[name] > 1:
            name += f"#{self._names[name]}"
        shape = tuple(int(n) for n in buffer.shape)
        array = TvmBuffer(name, scope_of(buffer.scope()), shape, _dtype(buffer.dtype))
        self.known[buffer] = array
        return array

    def _index(self, expr: Any, role: str) -> LoopIndex:
        if not isinstance(value := self._value(expr), LoopIndex):
            raise refusal(f"{role} that depends on the data or is not affine, as in a gather")
        return value

    def _load(self, buffer: Any, indices: Any) -> BufferLoad:
        if not isinstance(array := self.known.get(buffer), TvmBuffer):
            raise refusal(f"the aliased buffer '{buffer.name}'")
        positions = (self._index(x, f"an index of '{array.name}'") for x in indices)
        return BufferLoad(
            array, sum(map(LoopIndex.__mul__, positions, dense_strides(array.shape)), _NO)
        )

    def _value(self, expr: Any) -> Value:
        """Read one of TVM's expressions as an index, a number or a function of data."""
        name = type(expr).__name__
        if name == "IntImm":
            return LoopIndex(int(expr.value))
        if name == "FloatImm":
            return float(np.dtype(_dtype(expr.ty.dtype)).type(expr.value))
        if name == "TensorLoad":
            return self._load(expr.source, expr.indices)
        if name == "Var":
            if isinstance(value := self.known.get(expr), TvmBuffer | None):
                raise refusal(f"the symbolic variable or pointer '{expr.name}'")
            return value
        if name == "Let":
            self.known[expr.var] = self._value(expr.value)
            return self._value(expr.body)
        if name == "Call":
            name = str(getattr(expr.op, "name", expr.op)).rpartition(".")[2]
            if "call" in name:
                raise refusal(f"an external function ({name})")
            parts = list(expr.args)
        else:
            keys = "a", "b", "condition", "true_value", "false_value", "value"
            parts = [getattr(expr, key) for key in keys if hasattr(expr, key)]
        args = [self._value(part) for part in parts]
        dtype = str(expr.ty.dtype)
        indices = [x for x in args if isinstance(x, LoopIndex)]
        is_test = dtype == "bool" and name != "Cast"
        if len(indices) == len(args) and (is_test or dtype in ("int32", "int64")):
            return _of_indices(name.lower(), indices) or _of_data(name.lower(), dtype, args)
        return _of_data(name.lower(), _dtype(dtype), args)

    def _loop(self, stmt: Any) -> ForLoop:
        """Read a loop. Parallel loops that hold only each other become one, for cores to share."""
        variable, start, extent, parallel = _header(stmt)
        first = _NO if start is None else self._index(start, "a loop's start")
        chain = [(variable, first, self._index(extent, "a loop's extent"))]
        number = next(self.numbers)
        while parallel and _is_loop(stmt.body) and (inner := _header(stmt.body))[3]:
            if any(type(x).__name__ not in ("IntImm", "NoneType") for x in inner[1:3]):
                break
            chain.append(
                (
                    inner[0],
                    _NO if inner[1] is None else LoopIndex(int(inner[1])),
                    LoopIndex(int(inner[2])),
                )
            )
            stmt = stmt.body
        rest = of(number)
        total = chain[0][2]
        for inner_variable, first, length in chain[:0:-1]:
            self.known[inner_variable] = first + rest % length.constant
            rest, total = rest // length.constant, total * length.constant
        self.known[variable] = chain[0][1] + rest
        return ForLoop(Range(number, _NO, total), self.body(stmt.body), parallel)

    def body(self, stmt: Any) -> Body:
        """Read one of TVM's statements, or refuse it by its name."""
        match type(stmt).__name__:
            case "SeqStmt":
                return tuple(x for child in stmt.seq for x in self.body(child))
            case "AllocBuffer":
                return (self.array(stmt.buffer),)
            case "BufferStore":
                return (_store(self._load(stmt.buffer, stmt.indices), self._value(stmt.value)),)
            case "For" | "AttrStmt" if _is_loop(stmt):
                return (self._loop(stmt),)
            case "AttrStmt":
                return self.body(stmt.body)
            case "IfThenElse":
                otherwise = () if stmt.else_case is None else self.body(stmt.else_case)
                return (
                    Branch(
                        self._index(stmt.condition, "an if"), self.body(stmt.then_case), otherwise
                    ),
                )
            case "Bind":
                self.known[stmt.var] = value = self._value(stmt.value)
                if loads(value):
                    raise refusal("a reduction of several values at once, such as argmax")
                return ()
            case "Evaluate":
                self._value(stmt.value)
                return ()
        raise refusal(f"the statement {type(stmt).__name__}")
