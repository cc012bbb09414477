"""What is loaded into the converters and adders around analog arrays, for one MATMUL."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.operands import Rect

MAX_PROBES = 1024
_WORD = np.dtype("<i4")


@dataclass(frozen=True)
class Settings:
    """A row is driven with (input - zero) * input_gain, and a cell holds its weight times its
    column's gain. Adders undo all three, so none changes the product of an ideal chip.

    `gains` and `steps` run over the columns of the MATMUL's rects in turn.
    """

    zero: int
    input_gain: float
    signed: bool  # the DAC's range lies around 0, and not above it
    gains: bytes = field(repr=False)
    steps: bytes = field(repr=False)  # of the ADC, for each slice of each column
    probes: bytes = field(repr=False)  # input vectors, which are read at load to trim each column
    terms: bytes = field(repr=False)  # input, output and weight of products that are done digitally
    # Of each so many rows of a rectangle, one may leave its input's high part to the vector unit.
    high_inputs: int = 0

    def high_count(self, rect: Rect) -> int:
        """Return how many inputs of a rectangle may leave their high part to the vector unit."""
        return rect.rows // self.high_inputs if self.high_inputs else 0

    @property
    def column_gains(self) -> Array:
        return np.frombuffer(self.gains, _WORD)

    def adc_steps(self, matrix: Matrix) -> Array:
        """Return the ADC's steps [columns, slices], in levels of a cell times levels of input."""
        return np.frombuffer(self.steps, _WORD).reshape(-1, matrix.slices)

    def probe_vectors(self, inputs: int, dtype: str) -> Array:
        return np.frombuffer(self.probes, dtype).reshape(-1, inputs)

    @property
    def digital_terms(self) -> Array:
        return np.frombuffer(self.terms, _WORD).reshape(-1, 3)

    def suit(self, matrix: Matrix, rects: Sequence[Rect], inputs: int, outputs: int) -> bool:
        """Return whether these settings are valid for a MATMUL with these rectangles and sizes."""
        size = sum(rect.columns for rect in rects) * _WORD.itemsize
        probes, rest = divmod(len(self.probes), inputs)
        if (len(self.gains), len(self.steps)) != (size, size * matrix.slices):
            return False
        if rest or probes > MAX_PROBES or len(self.terms) % (3 * _WORD.itemsize):
            return False
        terms = self.digital_terms
        return bool(
            abs(self.zero) <= 255
            and (self.high_inputs == 0 or 2 <= self.high_inputs <= matrix.rows)
            and 2**-8 <= self.input_gain <= 2**8
            and (matrix.dac.signed or not self.signed)
            and min(self.column_gains.min(), self.adc_steps(matrix).min()) > 0
            and ((terms >= (0, 0, -128)) & (terms < (inputs, outputs, 129))).all()
        )


def words(values: Array) -> bytes:
    """Pack values as the little-endian int32s that settings hold."""
    return np.asarray(values, _WORD).tobytes()
