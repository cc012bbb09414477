"""The operators of host segments that a microcontroller can run, each as a loop in C."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from textwrap import dedent

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.frontend.onnx.listing import ListedOperator, Listing
from bitline.errors import BitlineError
from bitline.export.firmware.body import C_TYPES, Body, Tensor

# In these formulas, {f} is the suffix that math.h gives a function of floats.
_OF_FLOATS = {
    "Div": "{0} / {1}", "Neg": "-{0}", "Abs": "fabs{f}({0})", "Reciprocal": "1 / {0}",
    "Exp": "exp{f}({0})", "Log": "log{f}({0})", "Sqrt": "sqrt{f}({0})", "Pow": "pow{f}({0}, {1})",
    "Tanh": "tanh{f}({0})", "Erf": "erf{f}({0})", "Sigmoid": "1 / (1 + exp{f}(-{0}))",
    "Floor": "floor{f}({0})", "Ceil": "ceil{f}({0})", "Round": "rint{f}({0})",
    "Relu": "{0} < 0 ? 0 : {0}",
}  # fmt: skip
_OF_ANY_TYPE = {
    "Equal": "{0} == {1}", "Less": "{0} < {1}", "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}", "GreaterOrEqual": "{0} >= {1}", "Where": "{0} ? {1} : {2}",
}  # fmt: skip
_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "Sum": "+", "Mean": "+", "Max": ">", "Min": "<"}


@dataclass(frozen=True)
class _Call:
    """One operator that is being translated. `tensors` has those that are made so far, by name."""

    op: ListedOperator
    listing: Listing
    body: Body
    tensors: dict[str, Tensor]

    def refusal(self, why: str) -> BitlineError:
        what = f"{self.op.name} ({self.op.kind})" if self.op.name else self.op.kind
        return BitlineError(f"the C export cannot run this on the host: {what}, since {why}")

    def type_of(self, name: str) -> tuple[str, Shape]:
        if name not in self.listing.types:
            raise self.refusal("a shape depends on the data")
        dtype, shape = self.listing.types[name]
        if dtype not in C_TYPES or not prod(shape):
            raise self.refusal(f"C has no array like {dtype}{list(shape)}")
        return dtype, shape

    def has(self, index: int) -> bool:
        return any(self.op.inputs[index : index + 1])

    def input(self, index: int) -> Tensor:
        name = self.op.inputs[index]
        self.type_of(name)
        if name not in self.tensors:
            self.tensors[name] = self.body.constant(self.listing.constants[name])
        return self.tensors[name]

    def known(self, index: int) -> Array:
        if self.op.inputs[index] not in self.listing.constants:
            raise self.refusal(f"its input {index} is not a constant")
        return self.listing.constants[self.op.inputs[index]]

    def output(self, index: int = 0) -> Tensor:
        name = self.op.outputs[index]
        self.tensors[name] = self.body.tensor(*self.type_of(name))
        return self.tensors[name]

    def axis(self, default: int) -> int:
        return int(self.op.attributes.get("axis", default)) % len(self.input(0).shape)

    def emit(self, code: str, *used: Tensor) -> None:
        self.body.add(f"/* {self.op.kind} */\n{dedent(code).strip()}", *used)


_Translate = Callable[[_Call], None]
OPERATORS: dict[str, _Translate] = {}


def _translates(*kinds: str) -> Callable[[_Translate], _Translate]:
    def register(translate: _Translate) -> _Translate:
        OPERATORS.update(dict.fromkeys(kinds, translate))
        return translate

    return register


def _strides(shape: Shape) -> list[int]:
    return [prod(shape[axis + 1 :]) if length > 1 else 0 for axis, length in enumerate(shape)]


def _index(shape: Shape, strides: Sequence[int]) -> str:
    """Return the index, in a tensor with these strides, of element `i` of one with this shape."""
    if list(strides) == _strides(shape):
        return "i"
    axes = zip(_strides(shape), shape, strides)
    terms = [f"i / {inner} % {length} * {stride}" for inner, length, stride in axes if stride]
    return " + ".join(terms) or "0"


def _elementwise(c: _Call, inputs: Sequence[Tensor], formula: Callable[..., str]) -> None:
    """Compute the output from a formula of the inputs' elements, which are broadcast."""
    y = c.output()
    padded = ((1,) * (len(y.shape) - len(x.shape)) + x.shape for x in inputs)
    elements = [x.at(_index(y.shape, _strides(shape))) for x, shape in zip(inputs, padded)]
    value = f"({y.c_type})({formula(*elements)})"
    c.emit(f"for (size_t i = 0; i < {y.count}; i++)\n    {y.at('i')} = {value};", y, *inputs)


def _inputs(c: _Call) -> list[Tensor]:
    return [c.input(index) for index in range(len(c.op.inputs))]


def _math_suffix(c: _Call) -> str:
    if not (x := c.input(0)).is_float:
        raise c.refusal(f"it does so only for floats, and not for {x.dtype}")
    return "f" if x.dtype == "float32" else ""


def _combined(kind: str, like: Tensor, a: str, b: str) -> str:
    """Return the C for one of `_SIGNS`. As in ONNX Runtime, integers wrap and NaN is passed on."""
    sign = _SIGNS[kind]
    if kind in ("Max", "Min"):
        or_nan = f" || isnan({a})" if like.is_float else ""
        return f"({a} {sign} {b}{or_nan} ? {a} : {b})"
    return f"({a} {sign} {b})" if like.is_float else f"((uint64_t){a} {sign} (uint64_t){b})"


@_translates("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(c: _Call) -> None:
    c.tensors[c.op.outputs[0]] = replace(c.input(0), shape=c.type_of(c.op.outputs[0])[1])


@_translates("Cast", "Expand")
def _cast(c: _Call) -> None:
    x, (dtype, shape) = c.input(0), c.type_of(c.op.outputs[0])
    if (dtype, prod(shape)) == (x.dtype, x.count):
        _reshape(c)
    elif dtype == "bool":
        _elementwise(c, [x], "{0} != 0".format)
    elif x.is_float and not dtype.startswith("float"):  # C leaves the cast of a NaN undefined
        _elementwise(c, [x], "fabs({0}) < 0x1p63 ? (int64_t){0} : INT64_MIN".format)
    else:
        _elementwise(c, [x], str)


@_translates(*_OF_FLOATS)
def _of_floats(c: _Call) -> None:
    suffix = _math_suffix(c)
    _elementwise(c, _inputs(c), lambda *x: _OF_FLOATS[c.op.kind].format(*x, f=suffix))


@_translates(*_OF_ANY_TYPE)
def _of_any_type(c: _Call) -> None:
    _elementwise(c, _inputs(c), _OF_ANY_TYPE[c.op.kind].format)


@_translates("Add", "Sub", "Mul", "Max", "Min")
def _arithmetic(c: _Call) -> None:
    like = c.input(0)
    _elementwise(c, _inputs(c), lambda *x: reduce(lambda a, b: _combined(c.op.kind, like, a, b), x))


@_translates("DequantizeLinear", "QuantizeLinear")
def _quantization(c: _Call) -> None:
    if c.op.attributes.get("block_size"):
        raise c.refusal("its scales are by block")
    x, *parameters = (c.input(index) for index in range(3) if c.has(index))
    if parameters[0].count > 1:
        trailing = (1,) * (len(x.shape) - 1 - c.axis(1))
        parameters = [replace(p, shape=(p.count, *trailing)) for p in parameters]
    else:
        parameters = [replace(p, shape=()) for p in parameters]

    def dequantized(steps: str, scale: str, zero: str = "0") -> str:
        return f"(float)((int64_t){steps} - {zero}) * {scale}"

    def quantized(real: str, scale: str, zero: str = "0") -> str:
        limits = np.iinfo(c.type_of(c.op.outputs[0])[0])
        return f"fminf(fmaxf(rintf({real} / {scale}) + {zero}, {limits.min}), {limits.max})"

    _elementwise(c, [x, *parameters], quantized if c.op.kind == "QuantizeLinear" else dequantized)


@_translates("Transpose")
def _transpose(c: _Call) -> None:
    x, y = c.input(0), c.output()
    order = c.op.attributes.get("perm", reversed(range(len(x.shape))))
    index = _index(y.shape, [_strides(x.shape)[axis] for axis in order])
    c.emit(f"for (size_t i = 0; i < {y.count}; i++)\n    {y.at('i')} = {x.at(index)};", x, y)


@dataclass(frozen=True)
class _Rows:
    """A tensor as rows that lie along some of its axes. The C variable `row` counts them."""

    count: int
    length: int
    stride: int

    @classmethod
    def of(cls, x: Tensor, first_axis: int, last_axis: int) -> "_Rows":
        length = prod(x.shape[first_axis : last_axis + 1])
        return cls(x.count // length, length, prod(x.shape[last_axis + 1 :]))

    def at(self, x: Tensor, position: str) -> str:
        """Return an element of the row in `x`, which has as many rows, of any length."""
        length, stride = x.count // self.count, self.stride
        if stride == 1:
            return x.at(f"row * {length} + {position}")
        return x.at(f"(row / {stride} * {length} + {position}) * {stride} + row % {stride}")


@_translates("Softmax", "LogSoftmax")
def _softmax(c: _Call) -> None:
    x, y, f = c.input(0), c.output(), _math_suffix(c)
    if c.listing.opset < 13:  # which flattened all axes from that one on
        rows = _Rows.of(x, c.axis(1), len(x.shape))
    else:
        rows = _Rows.of(x, c.axis(-1), c.axis(-1))
    value, result = rows.at(x, "i"), rows.at(y, "i")
    finish = "/= sum" if c.op.kind == "Softmax" else f"= {value} - top - log{f}(sum)"
    code = f"""
        for (size_t row = 0; row < {rows.count}; row++) {{
            {x.c_type} top = -INFINITY, sum = 0;
            for (size_t i = 0; i < {rows.length}; i++) top = fmax{f}(top, {value});
            for (size_t i = 0; i < {rows.length}; i++) sum += {result} = exp{f}({value} - top);
            for (size_t i = 0; i < {rows.length}; i++) {result} {finish};
        }}"""
    c.emit(code, x, y)


@_translates("ArgMax", "ArgMin")
def _position_of_extreme(c: _Call) -> None:
    x, y = c.input(0), c.output()
    rows = _Rows.of(x, c.axis(0), c.axis(0))
    beats = _SIGNS[c.op.kind.removeprefix("Arg")]
    beats += "=" if c.op.attributes.get("select_last_index") else ""
    code = f"""
        for (size_t row = 0; row < {rows.count}; row++) {{
            size_t best = 0;
            for (size_t i = 1; i < {rows.length}; i++)
                if ({rows.at(x, "i")} {beats} {rows.at(x, "best")}) best = i;
            {y.at("row")} = (int64_t)best;
        }}"""
    c.emit(code, x, y)


@_translates("TopK")
def _top_k(c: _Call) -> None:
    """Sort by insertion into the k results. Of equal values, the earlier comes first."""
    x, values, indices = c.input(0), c.output(0), c.output(1)
    rows = _Rows.of(x, c.axis(-1), c.axis(-1))
    k, beats = values.count // rows.count, ">" if c.op.attributes.get("largest", 1) else "<"
    code = f"""
        for (size_t row = 0; row < {rows.count}; row++)
            for (size_t i = 0; i < {rows.length}; i++) {{
                size_t rank = i < {k} ? i : {k};
                for (; rank && {rows.at(x, "i")} {beats} {rows.at(values, "rank - 1")}; rank--)
                    if (rank < {k}) {{
                        {rows.at(values, "rank")} = {rows.at(values, "rank - 1")};
                        {rows.at(indices, "rank")} = {rows.at(indices, "rank - 1")};
                    }}
                if (rank < {k}) {{
                    {rows.at(values, "rank")} = {rows.at(x, "i")};
                    {rows.at(indices, "rank")} = (int64_t)i;
                }}
            }}"""
    c.emit(code, x, values, indices)


@_translates("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def _reduction(c: _Call) -> None:
    x, kind = c.input(0), c.op.kind.removeprefix("Reduce")
    if prod(c.type_of(c.op.outputs[0])[1]) == x.count:
        return _reshape(c)
    given = c.known(1).tolist() if c.has(1) else c.op.attributes.get("axes")
    axes = sorted(axis % len(x.shape) for axis in given or range(len(x.shape)))
    y, rows = c.output(), _Rows.of(x, axes[0], axes[-1])
    if rows.count != y.count:
        raise c.refusal("its axes are not next to each other")
    code = f"""
        for (size_t row = 0; row < {rows.count}; row++) {{
            {x.c_type} all = {rows.at(x, "0")};
            for (size_t i = 1; i < {rows.length}; i++)
                all = ({x.c_type}){_combined(kind, x, "all", rows.at(x, "i"))};
            {y.at("row")} = {f"all / {rows.length}" if kind == "Mean" else "all"};
        }}"""
    c.emit(code, x, y)


@_translates("Gather")
def _gather(c: _Call) -> None:
    x, y = c.input(0), c.output()
    rows, given = _Rows.of(x, c.axis(0), c.axis(0)), c.known(1)
    if not -rows.length <= given.min() <= given.max() < rows.length:
        raise c.refusal("an index is out of range")
    picks = c.body.constant(np.asarray(given % rows.length, np.uint32))
    code = f"""
        for (size_t row = 0; row < {rows.count}; row++)
            for (size_t i = 0; i < {picks.count}; i++)
                {rows.at(y, "i")} = {rows.at(x, picks.at("i"))};"""
    c.emit(code, x, y)


def translate(listing: Listing, body: Body, given: Callable[[int, str], Tensor]) -> list[Tensor]:
    """Add a segment's operators to `body`, and return its outputs.

    `given` returns the input of a number, in the type that is asked for.
    """
    tensors: dict[str, Tensor] = {}
    calls = [_Call(op, listing, body, tensors) for op in listing.operators]
    for call in calls:
        if call.op.kind not in OPERATORS:
            raise call.refusal("it has no C for that operator")
    for number, name in enumerate(listing.inputs):
        dtype, shape = calls[0].type_of(name)
        tensors[name] = replace(given(number, dtype), shape=shape)
    for call in calls:
        OPERATORS[call.op.kind](call)
    return [tensors[name] for name in listing.outputs]
