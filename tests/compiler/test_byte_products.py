"""The graph's evaluator multiplies bytes in float32, and its sums must still be exact."""

import numpy as np
import pytest

from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.window import Window


@pytest.mark.parametrize(("groups", "taps", "inputs"), [(1, 3, 1000), (2, 1, 513), (2, 700, 1)])
def test_long_sums_of_the_largest_bytes_are_exact(groups, taps, inputs):
    random = np.random.default_rng(0)
    x = random.integers(253, 256, (2, taps, groups * inputs), np.uint8)
    weights = random.integers(-128, -126, (1, groups, 3, taps, inputs), np.int8)
    got = Contract((Window(taps),)).evaluate([x, weights])
    by_group = x.reshape(2, taps, groups, inputs).astype(np.int64)
    wanted = np.einsum("stgi,goti->sgo", by_group, weights[0].astype(np.int64))
    assert np.array_equal(got, wanted.reshape(2, 1, -1))
