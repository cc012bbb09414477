"""Host segments between real values and the bits of float16, which a chip stores as int16."""

from functools import cache

import numpy as np
from onnx import numpy_helper, parser

_HEAD = '<ir_version: 8, opset_import: ["": 14]>'
# Near a power of two the exponent may be off by one, and the rounded fraction makes up for it.
_TO_BITS = """to_bits (float[] x) => (int32[] bits) {
    size = Abs(x)
    held = Min(size, beyond)
    unknown = IsNaN(x)
    known = Where(unknown, beyond, held)
    normal = Max(known, least_normal)
    natural = Log(normal)
    binary = Mul(natural, log2e)
    biased = Add(binary, fourteen)
    exponent = Cast<to=6>(biased)
    step = Gather(steps, exponent)
    units = Div(known, step)
    rounded = Round(units)
    fraction = Cast<to=6>(rounded)
    high = Mul(exponent, binade)
    number = Add(high, fraction)
    unsigned = Where(unknown, nan_bits, number)
    inverse = Reciprocal(x)
    either = Add(x, inverse)
    negative = Less(either, zero)
    signed = Add(unsigned, sign)
    bits = Where(negative, signed, unsigned)
}"""
_TO_REAL = """to_real (int16[] bits) => (float[] x) {
    wide = Cast<to=6>(bits)
    unsigned = Mod(wide, words)
    top = Div(unsigned, binade)
    low = Mod(unsigned, binade)
    fraction = Cast<to=1>(low)
    lead = Gather(leads, top)
    units = Add(fraction, lead)
    step = Gather(signed_steps, top)
    number = Mul(units, step)
    size = Mod(unsigned, half_of_words)
    unknown = Greater(size, infinite_bits)
    x = Where(unknown, nan, number)
}"""


@cache
def converters() -> tuple[bytes, bytes]:
    """Return two ONNX models: from floats to the bits of float16, and back."""
    exponents = np.arange(32)
    steps = np.where(exponents < 31, 2.0 ** (np.maximum(exponents, 1) - 25), np.inf)
    reals = {
        "beyond": 65536, "least_normal": 2.0**-14, "log2e": np.log2(np.e), "fourteen": 14,
        "zero": 0, "nan": np.nan, "steps": 2.0 ** (exponents - 24),
        "leads": np.tile(1024 * (exponents > 0), 2), "signed_steps": np.append(steps, -steps),
    }  # fmt: skip
    wholes = {
        "binade": 1024, "nan_bits": 0x7E00, "infinite_bits": 0x7C00, "sign": -0x8000,
        "words": 1 << 16, "half_of_words": 1 << 15,
    }  # fmt: skip
    values = {name: np.asarray(x, np.float32) for name, x in reals.items()}
    values |= {name: np.asarray(x, np.int32) for name, x in wholes.items()}

    def model(text: str) -> bytes:
        proto = parser.parse_model(_HEAD + text)
        names = sorted(values.keys() & {name for node in proto.graph.node for name in node.input})
        proto.graph.initializer.extend(numpy_helper.from_array(values[x], x) for x in names)
        return bytes(proto.SerializeToString())

    return model(_TO_BITS), model(_TO_REAL)
