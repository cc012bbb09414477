"""float16 on a vector unit that has float32 alone: memory holds its bits, as int16."""

from dataclasses import replace

from bitline.hardware.isa.instructions import Vec
from bitline.hardware.isa.operands import View

_EXPONENT = 0x7C00
_SIGN = -0x8000
_SHIFT = 13  # float32 has so many more bits of fraction
_BIAS = 2.0**112  # between the two exponents; scaling by it also gets subnormals right
_LEAST_NORMAL = 113 << 23  # 2**-14 as the bits of a float32


def widen(real: View, half: View, spare: View) -> list[Vec]:
    """Return the instructions that turn the float16 bits in `half` into float32 in `real`."""
    bits, flag = replace(real, dtype="int32"), replace(spare, dtype="int32")
    return [
        Vec(flag, "and", (half, _EXPONENT)),
        Vec(flag, "eq", (flag, _EXPONENT)),
        Vec(bits, "shl", (half, _SHIFT)),
        Vec(bits, "and", (bits, -0x70002000)),  # the sign, and the 15 bits
        Vec(bits, "mad", (flag, 0x70000000, bits)),  # infinity and NaN keep the top exponent
        Vec(real, "mul", (real, _BIAS)),
    ]


def narrow(half: View, real: View, size: View, spare: View) -> list[Vec]:
    """Return the instructions that round `real` to float16, with ties to even.

    They overwrite all three views of float32.
    """
    sign, bits, power = (replace(view, dtype="int32") for view in (real, size, spare))
    return [
        Vec(size, "abs", (real,)),
        Vec(size, "min", (size, 65536.0)),  # which becomes infinity
        # Adding a power of two that is 2**13 times as large rounds away 13 bits.
        Vec(power, "and", (bits, 0x7F800000)),
        Vec(power, "max", (power, _LEAST_NORMAL)),
        Vec(power, "add", (power, _SHIFT << 23)),
        Vec(size, "add", (size, spare)),
        Vec(size, "sub", (size, spare)),
        Vec(size, "mul", (size, 1 / _BIAS)),
        Vec(bits, "shr", (bits, _SHIFT)),
        Vec(bits, "and", (bits, 0x7FFF)),
        Vec(sign, "lt", (sign, 0)),
        Vec(half, "mad", (sign, _SIGN, bits)),
    ]
