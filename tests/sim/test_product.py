"""The integer product is exact for any bytes, on this processor and on lesser ones."""

import os
import subprocess
import sys
from itertools import product

import numba
import numpy as np
import pytest

from bitline.sim.native import has_feature
from bitline.sim.values.access import FLIPPED
from bitline.sim.values.dots import FACTOR_BYTES, STRIP, Weight
from bitline.sim.values.product import (
    SIGNED_INPUTS,
    add_constant,
    add_packed,
    add_plain,
    factor_form,
    pack,
    packed,
)

BYTES = np.int8, np.uint8


def as_factors(values, wants_signed):
    """Return what `fetch` makes of some bytes, with more after them, and their offset."""
    kind, offset = factor_form(values.dtype == np.int8, wants_signed)
    flipped = values.view(np.uint8) ^ 0x80 if kind == FLIPPED else values
    return np.append(flipped, [77] * 3).astype(Weight), offset


@numba.njit
def three_ways(x, weights, w_offset, ahead, scratch, sizes, sums, pitch):
    _, depth, columns = sizes
    add_plain(x, weights, sizes, (sums[0], pitch))
    add_packed(x, ahead, sizes, (sums[1], pitch))
    pack(weights, columns, depth, scratch)
    add_packed(x, scratch, sizes, (sums[2], pitch))
    for way in sums:
        add_constant(x, w_offset, sizes, (way, pitch))


def check(x, weights):
    (vectors, depth), columns = x.shape, len(weights)
    (inputs, x_offset), (factors, w_offset) = (
        as_factors(x, SIGNED_INPUTS),
        as_factors(weights, True),
    )
    ahead = packed(weights.astype(int) - w_offset)
    scratch, sums = np.full_like(ahead, 99), np.full((3, vectors * columns + STRIP), 5, np.int32)
    three_ways(
        (inputs.ctypes.data, FACTOR_BYTES * depth, x_offset),
        factors.ctypes.data,
        w_offset,
        ahead.ctypes.data,
        scratch.ctypes.data,
        (vectors, depth, columns),
        tuple(row.ctypes.data for row in sums),
        4 * columns,
    )
    wanted = np.append(x.astype(np.int64) @ weights.T + 5, [5] * STRIP).astype(np.int32)
    assert (sums == wanted).all()


@pytest.mark.parametrize(("x_type", "w_type"), list(product(BYTES, BYTES)))
def test_products_of_any_size(x_type, w_type):
    random = np.random.default_rng(0)
    for vectors, depth, columns in random.integers(1, (30, 70, 70), (100, 3)):
        x = random.integers(0, 256, (vectors, depth)).astype(x_type)
        check(x, random.integers(0, 256, (columns, depth)).astype(w_type))


def test_the_largest_bytes_do_not_saturate_and_sums_wrap_as_int32s():
    ends = np.int8(-128), np.int8(127), np.uint8(0), np.uint8(255)
    for x, weight in product(ends, ends):
        check(np.full((7, 140_001), x), np.full((3, 140_001), weight))


def lesser_processors():
    """The portable path needs no feature. The others are pairs in two widths, and narrow VNNI."""
    for names in [], ["avx2"], ["avx2", "avx512bw"], ["avx2", "avx512vl", "avx512vnni"]:
        if all(map(has_feature, names)):
            yield ",".join(f"+{name}" for name in names)


@pytest.mark.parametrize("features", list(lesser_processors()))
def test_the_paths_of_other_processors(features):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    words = "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not other_processors"
    done = subprocess.run(
        [sys.executable, *words], env=environment, capture_output=True, text=True, check=False
    )
    assert "5 passed" in done.stdout, done.stdout
