"""Chips for the Verilog core, and random programs for them: compiled, or written as assembly."""

from math import prod

import numpy as np
from networks import random_network

import bitline
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.binary import Binary, Port
from bitline.hardware.isa.container import pack
from bitline.rtl.compare import compare

# A small core builds quickly. Its odd sizes and its narrow ports leave no corner unused.
SMALL = {
    "contexts": 4,
    "vector.lanes": 3,
    "matrix.rows": 5,
    "matrix.cols": 3,
    "memory.shared.size": 60_000,
    "memory.shared.bytes_per_cycle": 8,
    "memory.register.size": 12_000,
    "memory.global.read_only": False,
    "memory.global.bytes_per_cycle": 2.5,
}
LARGE = {
    "vector.lanes": 16,
    "matrix.rows": 32,
    "matrix.cols": 16,
    "memory.shared.bytes_per_cycle": 32,
    "memory.register.size": "8 KiB",
    "memory.global.bytes_per_cycle": 8,
}
_ON_ARRAYS = {key: x for key, x in SMALL.items() if not key.startswith("matrix.")} | {
    "pipeline.matrix_sequencers": 2,
    "matrix.rows": 24,
}
SMALL_ANALOG = _ON_ARRAYS | {
    "matrix.arrays": 6,
    "matrix.rows": 100,
    "matrix.cols": 88,
    "matrix.cell_bits": 4,
    "matrix.differential": False,
    "matrix.input_bits": 3,
    "matrix.read_cycles": 9,
    "matrix.adc.count": 8,
    "matrix.adc.cycles": 2,
}
SMALL_DIGITAL = _ON_ARRAYS | {
    "mesh": [1, 1],
    "vector.floats": False,
    "matrix.arrays": 5,
    "matrix.cols": 40,
    "control.counters": 96,
    "control.view_axes": 6,
    "control.code_size": "256 KiB",
}
GOALS = "latency", "memory", "throughput"


def compiled_network(seed, chip):
    """Return a random network's program, and samples for it."""
    model, x = random_network(seed, tall=seed % 4 == 3)
    return bitline.compile(model, chip, calib=x, goal=GOALS[seed % len(GOALS)]), x


def compared(program, x, samples=1, verilog=None):
    names = program._debug.optional_facts.layer_names
    return compare(program._chip, program._samples(x, samples)[0], names, verilog)


DTYPES = "bool", "int8", "uint8", "int16", "int32", "int64"
SHAPE = 4, 5, 7  # of every buffer
BUFFER_BYTES = 8 * prod(SHAPE)
UNARY = "cast", "neg", "abs", "sign", "bits"
BINARY = (
    "add", "sub", "mul", "div", "rem", "max", "min", "eq", "lt", "le", "and", "or", "xor",
    "shl", "shr",
)  # fmt: skip
ARITY = dict.fromkeys(UNARY, 1) | dict.fromkeys(BINARY, 2) | {"mad": 3, "select": 3}
ENGINES = "vector", "load", "matrix"
ROUNDS = 3


def _limits(dtype):
    if dtype == "int64":  # the most negative has no magnitude, and nothing relies on it
        return -(2**62), 2**62
    return (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


class _Writer:
    """Writes instructions that read the inputs, and that each engine's own buffers take."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def number(self, dtype):
        low, high = _limits(dtype)
        anywhere = int(self.random.integers(low, high, endpoint=True))
        small = int(self.random.integers(-5, 70))
        return min(max(self.pick(low, high, 0, small, small, small, anywhere, anywhere), low), high)

    def sizes(self, count):
        """The first may shrink from round to round."""
        sizes = [str(self.random.integers(1, length + 1)) for length in SHAPE[-count:]]
        return [self.pick(sizes[0], f"min(-1*i0+4, {sizes[0]})"), *sizes[1:]]

    def buffer(self, scope, dtype, number):
        item_bytes = np.dtype(dtype).itemsize
        strides = [item_bytes * prod(SHAPE[axis + 1 :]) for axis in range(len(SHAPE))]
        place = f"base={number * BUFFER_BYTES}, shape={list(SHAPE)}, strides={strides}"
        return f"{scope}.{dtype}({place}"

    def view(self, scope, dtype, number, sizes, axes, extra=""):
        """`axes` has each dim's axis and step."""
        terms = [[] for _ in SHAPE]
        for dim, (axis, step) in enumerate(axes):
            terms[axis] += [f"{step}*d{dim}"] * (step != 0)
        if "fill" in extra:
            terms[-2].append(self.pick("-1", "i0", "-1*i0"))
            terms[-1].append(self.pick("-2", "-1", "0", "2*i0"))
        at = ", ".join("+".join(axis).replace("+-", "-") or "0" for axis in terms)
        return f"{self.buffer(scope, dtype, number)}, at=[{at}], size=[{', '.join(sizes)}]{extra})"

    def source(self, dtype, sizes, scopes=("shared", "register"), may_pad=False):
        axes = [(axis, self.pick(1, 1, 1, 0)) for axis in range(len(SHAPE))][-len(sizes) :]
        extra = ""
        if may_pad and self.pick(False, True):
            extra = f", fill={self.number(dtype)}"
            axes[-1] = self.pick(axes[-1], axes[-1], (2, 2), (2, -1), (1, 1))
        if self.pick(False, False, True):
            extra += f", ring=4, ring_axis=0, ring_start={self.pick(0, 1, 3)}"
        return self.view(self.pick(*scopes), dtype, DTYPES.index(dtype), sizes, axes, extra)

    def result(self, engine, dtype, sizes, scopes=("shared", "register"), may_pad=False):
        axes = [(axis, 1) for axis in range(len(SHAPE))][-len(sizes) :]
        extra = ", fill=0" if may_pad and self.pick(False, False, True) else ""
        number = len(DTYPES) + ENGINES.index(engine)
        return self.view(self.pick(*scopes), dtype, number, sizes, axes, extra)

    def operand(self, sizes, dtypes=DTYPES, may_pad=False):
        dtype = self.pick(*dtypes)
        return self.pick(self.number(dtype), *[self.source(dtype, sizes, may_pad=may_pad)] * 3)

    def dtypes(self):
        """Mostly those that the narrow lanes take."""
        return self.pick(DTYPES, DTYPES[:-1], DTYPES[:-1])

    def vec(self):
        sizes, fn, dtypes = self.sizes(3), self.pick(*ARITY), self.dtypes()
        args = ", ".join(str(self.operand(sizes, dtypes, n == 0)) for n in range(ARITY[fn]))
        dst = self.result("vector", self.pick(*dtypes), sizes, may_pad=True)
        return f"VEC dst={dst}, fn='{fn}', args=[{args}]"

    def rescale(self):
        sizes, dtype = self.sizes(3), self.pick(*self.dtypes()[1:])
        src, bias, multiplier = (self.operand(sizes, DTYPES[1:-1]) for _ in range(3))
        shift = self.pick(self.source("int8", sizes), *self.random.integers(0, [4, 32, 45]))
        low, high = self.pick(_limits(dtype), sorted(self.number(dtype) for _ in "lh"))
        rounding = self.pick("up", "away", "even", "twice")
        return (
            f"RESCALE dst={self.result('vector', dtype, sizes)}, src={src}, bias={bias}, "
            f"multiplier={multiplier}, shift={shift}, zero={self.number('int8')}, low={low}, "
            f"high={high}, rounding='{rounding}'"
        )

    def reduce(self):
        sizes, dtypes = self.sizes(3), self.dtypes()[1:]
        dst = self.result("vector", dtypes[-1], sizes[: self.pick(1, 2)])
        times = self.pick("", f", times={self.source(self.pick(*dtypes), sizes)}")
        src, fn = (
            self.source(self.pick(*dtypes), sizes, may_pad=True),
            self.pick("sum", "max", "min"),
        )
        return f"REDUCE dst={dst}, fn='{fn}', src={src}{times}, keep={self.pick('0', 'i0')}"

    def lut(self):
        sizes, dtype = self.sizes(3), self.pick(*DTYPES)
        table = self.view("shared", dtype, DTYPES.index(dtype), ["5"], [(self.pick(1, 2), 1)])
        src = self.source(self.pick(*DTYPES[:-1]), sizes, may_pad=True)
        dst = self.result("vector", dtype, sizes)
        return f"LUT dst={dst}, src={src}, table={table}, offset={self.pick(0, 2, -60)}"

    def copy(self):
        sizes, dtype, scopes = self.sizes(3), self.pick(*DTYPES), ("shared", "register", "global")
        dst = self.result("load", dtype, sizes, scopes, may_pad=True)
        return f"COPY dst={dst}, src={self.source(dtype, sizes, scopes, may_pad=True)}"

    def gather(self):
        """The bools serve as indices, since they are the only inputs that are all in range."""
        sizes, dtype, scopes = self.sizes(3), self.pick(*DTYPES), ("shared", "register", "global")
        axes = [(1, 1), (2, 1)]
        src = self.view(self.pick(*scopes), dtype, DTYPES.index(dtype), ["5", sizes[2]], axes)
        indices = self.view(self.pick(*scopes), "int8", 0, sizes[:2], axes)
        return (
            f"GATHER dst={self.result('load', dtype, sizes, scopes)}, src={src}, indices={indices}"
        )

    def matmul(self):
        """Its dims are two of vectors, or of vectors and groups, and then one that is summed."""
        sizes, groups = self.sizes(3), self.pick(0, 1)
        columns, (x_type, w_type) = self.pick("1", "4"), (self.pick("int8", "uint8") for _ in "xw")
        x = self.source(x_type, sizes, may_pad=True)
        w_axes = [(1, 1)] * groups + [(0, 1), self.pick((2, 1), (2, 0))]
        w_sizes = [*sizes[1:2] * groups, columns, sizes[2]]
        ring = self.pick("", "", ", ring=4, ring_axis=0, ring_start=3")
        w = self.view("shared", w_type, DTYPES.index(w_type), w_sizes, w_axes, ring)
        dst = self.result("matrix", "int32", [*sizes[:2], columns], ["register"])
        keep = self.pick("0", "i0")
        return f"MATMUL dst={dst}, x={x}, w={w}, groups={groups}, depth=1, keep={keep}"

    def depthwise(self):
        """Its groups have one column each, and their weights lie side by side or a row apart."""
        vectors, taps, groups = self.sizes(3)
        groups, w_axes = self.pick(
            (groups, [(2, 1), (0, 0), (1, 1)]),
            ("min(-3*i0+7, 6)", [(2, 1), (0, 0), (1, 1)]),
            ("5", [(1, 1), (0, 0), (2, 1)]),
        )
        x_type, w_type = (self.pick("int8", "uint8") for _ in "xw")
        x_axes, padding = [(0, 1), (2, 1), (1, 1)], self.pick("", f", fill={self.number(x_type)}")
        x = self.view(
            "shared", x_type, DTYPES.index(x_type), [vectors, groups, taps], x_axes, padding
        )
        w_scope = self.pick("shared", "register")
        w = self.view(w_scope, w_type, DTYPES.index(w_type), [groups, "1", taps], w_axes)
        number, dst_axes = len(DTYPES) + ENGINES.index("matrix"), [(1, 1), (2, 1), (0, 0)]
        dst = self.view("register", "int32", number, [vectors, groups, "1"], dst_axes)
        return f"MATMUL dst={dst}, x={x}, w={w}, groups=1, depth=1, keep={self.pick('0', 'i0')}"


def random_assembly(seed, chip):
    """Return a program whose engines all run random instructions at once, and its input."""
    writer, whole = _Writer(seed), [(axis, 1) for axis in range(len(SHAPE))]
    sizes = list(map(str, SHAPE))
    writes = [
        f"WRITE dst={writer.view(scope, dtype, number, sizes, whole)}, slot={number}"
        for scope in ("shared", "register", "global")
        for number, dtype in enumerate(DTYPES)
    ]
    finished = ", ".join(f"c{number + 1} >= 1" for number in range(len(ENGINES)))
    lines = [f"COUNTER c{number}, period=1" for number in range(len(ENGINES) + 1)]
    lines += ["QUEUE engine='host'", *writes[:-1], f"{writes[-1]}, signals=[c0(1)]"]
    last = writer.view("shared", "int8", 1, sizes, whole, ", fill=7").replace("i0", "1")
    lines.append(f"READ src={last}, slot={len(DTYPES)}, waits=[{finished}]")
    kinds = {
        "vector": [writer.vec] * 8 + [writer.rescale] * 4 + [writer.reduce, writer.lut] * 2,
        "load": [writer.copy, writer.copy, writer.gather] * 3,
        "matrix": [writer.matmul] * 5 + [writer.depthwise, writer.matmul, writer.depthwise],
    }
    for number, engine in enumerate(ENGINES):
        lines.append(f"QUEUE engine='{engine}'")
        for make in kinds[engine]:
            lines += [f"LOOP count={ROUNDS}", f"{make()}, waits=[c0 >= 1]", "END"]
        lines[-2] += f", signals=[c{number + 1}(1, last=[i0])]"
    inputs = tuple(Port(dtype, SHAPE, dtype, number) for number, dtype in enumerate(DTYPES))
    outputs = (Port("y", SHAPE, "int8", len(DTYPES)),)
    program = bitline.Program(pack(Binary(chip, assemble("\n".join(lines)), inputs, outputs), []))
    values = ([writer.number(dtype) for _ in range(prod(SHAPE))] for dtype in DTYPES)
    return program, {x: np.array(v, x).reshape(1, *SHAPE) for x, v in zip(DTYPES, values)}
