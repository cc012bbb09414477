"""Views of any form give NumPy's elements, whichever loop of the interpreter takes them."""

from itertools import product

import numpy as np
import pytest
from short_programs import Tensor, integers, run

from bitline.sim.values.arrays import as_factors
from bitline.sim.values.dots import Weight

FILL = 7


def any_values(tensor):
    limits = np.iinfo(tensor.dtype)
    return integers(tensor, limits.min, limits.max)


def picked(x, starts, dims):
    """Return a view's elements. Each dim has a size, an axis and a step."""
    indices = np.indices([size for size, _, _ in dims])
    places = [
        np.full(indices.shape[1:], start)
        + sum(step * index for index, (_, its, step) in zip(indices, dims) if its == axis)
        for axis, start in enumerate(starts)
    ]
    inside = np.all([(at >= 0) & (at < n) for at, n in zip(places, x.shape[1:])], axis=0)
    return np.where(inside, x[:, *(at * inside for at in places)], FILL)


def view_of(tensor, starts, dims):
    at = (
        "".join(f"{step:+}*d{n}" for n, (_, its, step) in enumerate(dims) if its == axis and step)
        for axis in range(len(starts))
    )
    at = ", ".join(f"{start}{terms}" for start, terms in zip(starts, at))
    return tensor.view(at, ", ".join(str(size) for size, _, _ in dims), f", fill={FILL}")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_random_views_that_leave_their_buffer(dtype):
    random, src = np.random.default_rng(0), Tensor(0, dtype, 3, 4, 70)
    x = any_values(src)
    for _ in range(30):
        dims = [(random.integers(1, 5), random.integers(3), random.integers(-2, 3)) for _ in "abc"]
        dims.append((random.integers(1, 75), 2, random.choice([1, 1, 1, 0, 2, -1])))
        starts = random.integers(-1, 3, 3)
        dst = Tensor(8, dtype, *(int(size) for size, _, _ in dims))
        lines = [f"COPY dst={dst}, src={view_of(src, starts, dims)}"]
        assert np.array_equal(run("load", lines, {src: x}, dst), picked(x, starts, dims)), lines


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("channels", [3, 16, 41])
def test_a_depthwise_window_with_padding_carries_on_from_its_sums(dtype, channels):
    src, taps = Tensor(0, dtype, 6, channels), Tensor(1, "int8", 3, channels)
    dst, x, w = Tensor(2, "int32", 6, channels), any_values(src), any_values(taps)
    dims = (6, 0, 1), (channels, 1, 1), (3, 0, 1)
    weights = taps.view("d2, d1", f"6, {channels}, 3")
    operands = f"dst={dst}, fn='sum', src={view_of(src, (-1, 0), dims)}, times={weights}"
    wanted = np.einsum("spct,stc->spc", picked(x, (-1, 0), dims).astype(int), w.astype(int))
    lines = ["LOOP count=2", f"REDUCE {operands}, keep=i0", "END"]
    assert np.array_equal(run("vector", lines, {src: x, taps: w}, dst), 2 * wanted)


@pytest.mark.parametrize(("x_type", "w_type"), list(product(["int8", "uint8"], repeat=2)))
@pytest.mark.parametrize(("vectors", "columns"), [(1, 5), (7, 19), (31, 19), (31, 5)])
def test_a_matmul_of_padded_windows_of_any_bytes(x_type, w_type, vectors, columns):
    src, weights = Tensor(0, x_type, vectors, 13), Tensor(1, w_type, columns, 3, 13)
    dst = Tensor(0, "int32", vectors, columns, scope="register")
    x, w, dims = any_values(src), any_values(weights), ((vectors, 0, 1), (3, 0, 1), (13, 1, 1))
    operands = f"dst={dst}, x={view_of(src, (-1, 0), dims)}, w={weights}"
    lines = ["LOOP count=2", f"MATMUL {operands}, groups=0, depth=2, keep=i0", "END"]
    wanted = np.einsum("svtk,sctk->svc", picked(x, (-1, 0), dims).astype(int), w.astype(int))
    assert np.array_equal(run("matrix", lines, {src: x, weights: w}, dst), 2 * wanted)


def test_weights_beyond_a_factor_are_split_into_panels():
    panel = np.array([[-32767, 32767, 0], [128, -129, 5]], np.float32)
    parts = np.array(list(as_factors(panel)))
    assert np.array_equal(parts.astype(Weight).sum(axis=0), panel)
