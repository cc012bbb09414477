"""The integer product is exact for any bytes, on this processor's instructions and without them."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from bitline.sim.native import has_feature
from bitline.sim.values.product import STRIP, add_packed, add_plain, pack, packed


@numba.njit
def three_ways(x, weights, ahead, scratch, sizes, sums, pitch):
    _, depth, columns = sizes
    add_plain((x, 2 * depth), weights, sizes, (sums[0], pitch))
    add_packed((x, 2 * depth), ahead, sizes, (sums[1], pitch))
    pack(weights, columns, depth, scratch)
    add_packed((x, 2 * depth), scratch, sizes, (sums[2], pitch))


def check(x, weights):
    (vectors, depth), columns = x.shape, len(weights)
    inputs, factors = (np.append(y, 77).astype(np.int16) for y in (x, weights))
    ahead = packed(weights)
    scratch, sums = np.full_like(ahead, 99), np.full((3, vectors * columns + STRIP), 5, np.int32)
    addresses = (y.ctypes.data for y in (inputs, factors, ahead, scratch))
    rows = tuple(row.ctypes.data for row in sums)
    three_ways(*addresses, (vectors, depth, columns), rows, 4 * columns)
    wanted = np.append(x @ weights.T + 5, [5] * STRIP).astype(np.int32)
    assert (sums == wanted).all()


def test_products_of_any_size():
    random = np.random.default_rng(0)
    for vectors, depth, columns in random.integers(1, (30, 70, 70), (200, 3)):
        x = random.integers(-128, 256, (vectors, depth))
        check(x, random.integers(-128, 256, (columns, depth)))


@pytest.mark.parametrize(("x", "weight"), [(255, 127), (255, -128), (255, 255), (-128, -128)])
def test_the_largest_bytes_do_not_saturate_and_sums_wrap_as_int32s(x, weight):
    check(np.full((7, 140_001), x), np.full((3, 140_001), weight))


def test_the_portable_path():
    if os.environ.get("NUMBA_CPU_NAME") == "generic":
        assert not has_feature("avx2")
        return
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    words = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    assert "6 passed" in done.stdout, done.stdout
