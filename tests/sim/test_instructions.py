"""Short programs in assembly give the values that NumPy gives."""

import numpy as np
import pytest
from short_programs import SAMPLES, Tensor, integers, run

from bitline.errors import Fault


def test_a_copy_transposes_and_reverses():
    src, dst = Tensor(0, "int16", 3, 4), Tensor(1, "int16", 4, 3)
    x = integers(src, -999, 999)
    got = run("load", [f"COPY dst={dst}, src={src.view('2-d1, d0', '4, 3')}"], {src: x}, dst)
    assert np.array_equal(got, x[:, ::-1].transpose(0, 2, 1))


def test_overlapping_windows_read_the_fill_outside_their_buffer():
    src, dst = Tensor(0, "int8", 7), Tensor(1, "int8", 4, 3)
    x, windows = integers(src, -128, 127), src.view("2*d0+d1-1", "4, 3", ", fill=-5")
    padded = np.pad(x, [(0, 0), (1, 1)], constant_values=-5)
    wanted = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=1)[:, ::2]
    assert np.array_equal(run("load", [f"COPY dst={dst}, src={windows}"], {src: x}, dst), wanted)


def test_a_gather_counts_negative_indices_from_the_end_and_refuses_others():
    table, indices, dst = Tensor(0, "int8", 6, 2), Tensor(1, "int32", 9), Tensor(2, "int8", 9, 2)
    lines = [f"GATHER dst={dst}, src={table}, indices={indices}"]
    x, picks = integers(table, -128, 127), integers(indices, -6, 5)
    wanted = np.stack([rows[chosen] for rows, chosen in zip(x, picks)])
    assert np.array_equal(run("load", lines, {table: x, indices: picks}, dst), wanted)
    picks[-1, -1] = 6
    with pytest.raises(Fault, match="an index beyond its table"):
        run("load", lines, {table: x, indices: picks}, dst)


@pytest.mark.parametrize(
    ("function", "dtype", "reference"),
    [
        ("sub", "int32", np.subtract),
        ("min", "int32", np.minimum),
        ("le", "int32", np.less_equal),
        ("xor", "int32", np.bitwise_xor),
        ("shr", "int32", np.right_shift),
        ("pow", "int32", np.power),
        ("div", "int32", lambda a, b: np.trunc(a / b)),
        ("rem", "int32", np.fmod),
        ("mul", "int8", lambda a, b: (a * b).astype(np.int8)),  # which wraps
        ("div", "float32", lambda a, b: a.astype(np.float32) / b.astype(np.float32)),
        ("rem", "float32", np.fmod),
    ],
)
def test_a_vector_function_of_two_operands(function, dtype, reference):
    left, right, dst = Tensor(0, "int32", 40), Tensor(1, "int32", 40), Tensor(2, dtype, 40)
    a, b = integers(left, -50, 50), integers(right, 1, 5)
    lines = [f"VEC dst={dst}, fn='{function}', args=[{left}, {right}]"]
    assert np.array_equal(run("vector", lines, {left: a, right: b}, dst), reference(a, b))


def test_a_loop_shrinks_its_last_tile():
    src, dst = Tensor(0, "int32", 10), Tensor(1, "int32", 10)
    x, tile = integers(src, -99, 99), ("4*i0+d0", "min(10-4*i0, 4)")
    add = f"VEC dst={dst.view(*tile)}, fn='mad', args=[{src.view(*tile)}, 3, 7]"
    assert np.array_equal(run("vector", ["LOOP count=3", add, "END"], {src: x}, dst), 3 * x + 7)


@pytest.mark.parametrize("rows", [3, 12])  # short and long rows take different paths
@pytest.mark.parametrize("function", ["sum", "max", "min"])
def test_a_reduction_carries_on_from_round_to_round(function, rows):
    src, dst = Tensor(0, "int16", rows, 8), Tensor(1, "int32", rows)
    x, half = integers(src, -999, 999), src.view("d0, 4*i0+d1", f"{rows}, 4")
    lines = ["LOOP count=2", f"REDUCE dst={dst}, fn='{function}', src={half}, keep=i0", "END"]
    assert np.array_equal(run("vector", lines, {src: x}, dst), getattr(np, function)(x, axis=2))


def test_a_lookup_holds_its_index_to_the_table():
    src, table, dst = Tensor(0, "int8", 30), Tensor(1, "int16", 16), Tensor(2, "int16", 30)
    x, entries = integers(src, -12, 12), integers(table, -999, 999)
    lines = [f"LUT dst={dst}, src={src}, table={table}, offset=8"]
    wanted = np.take_along_axis(entries, np.clip(x + 8, 0, 15), axis=1)
    assert np.array_equal(run("vector", lines, {src: x, table: entries}, dst), wanted)


@pytest.mark.parametrize(
    ("rounding", "reference"),
    [
        ("up", lambda exact: np.floor(exact + 0.5)),
        ("away", lambda exact: np.sign(exact) * np.floor(np.abs(exact) + 0.5)),
        ("even", np.rint),
    ],
)
def test_a_rescale_breaks_ties_as_it_is_told(rounding, reference):
    src, dst = Tensor(0, "int32", 200), Tensor(1, "int8", 200)
    x = integers(src, -200, 200)
    scaling = "bias=5, multiplier=3, shift=2, zero=-3, low=-100, high=90"
    lines = [f"RESCALE dst={dst}, src={src}, {scaling}, rounding='{rounding}'"]
    wanted = np.clip(reference((x + 5) * 3 / 4) - 3, -100, 90)
    assert np.array_equal(run("vector", lines, {src: x}, dst), wanted)


def test_a_matmul_accumulates_over_the_tiles_of_its_depth():
    inputs, weights = Tensor(0, "uint8", 3, 40), Tensor(1, "int8", 5, 40)
    dst = Tensor(0, "int32", 3, 5, scope="register")
    x, w = integers(inputs, 0, 255), integers(weights, -128, 127)
    at = "d0, 20*i0+d1"
    operands = f"x={inputs.view(at, '3, 20')}, w={weights.view(at, '5, 20')}"
    lines = ["LOOP count=2", f"MATMUL dst={dst}, {operands}, groups=0, depth=1, keep=i0", "END"]
    wanted = np.einsum("smk,snk->smn", x.astype(int), w.astype(int))
    assert np.array_equal(run("matrix", lines, {inputs: x, weights: w}, dst), wanted)


def extremes(tensor):
    """Return samples that are mostly at the ends of their type, where a narrow sum overflows."""
    low, high = np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max
    choices = np.array([low, low + 1, -1, 0, 1, 40, 1 << 14, high], tensor.dtype)
    return np.random.default_rng(tensor.base).choice(choices, (SAMPLES, *tensor.shape))


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "bool"])
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        ("add", np.add),
        ("mul", np.multiply),
        ("max", np.maximum),
        ("lt", np.less),
        ("and", np.bitwise_and),
        ("shr", lambda a, b: a >> np.where((b >= 0) & (b < 64), b, 63)),
        ("shl", lambda a, b: np.where((b >= 0) & (b < 64), a << (b & 63), 0)),
    ],
)
def test_int32_operands_give_what_int64_arithmetic_gives(function, reference, dtype):
    left, right, dst = Tensor(0, "int32", 60), Tensor(1, "int32", 60), Tensor(2, dtype, 60)
    a, b = extremes(left), extremes(right)
    lines = [f"VEC dst={dst}, fn='{function}', args=[{left}, {right}]"]
    wanted = reference(a.astype(np.int64), b.astype(np.int64)).astype(dtype)
    assert np.array_equal(run("vector", lines, {left: a, right: b}, dst), wanted)


@pytest.mark.parametrize("function", ["sum", "max"])
def test_a_reduction_of_products_wraps_only_at_its_end(function):
    left, right, dst = Tensor(0, "int32", 12, 5), Tensor(1, "int32", 12, 5), Tensor(2, "int32", 12)
    a, b = extremes(left) >> 2, extremes(right) >> 2
    lines = [f"REDUCE dst={dst}, fn='{function}', src={left}, times={right}"]
    wanted = getattr(np, function)(a.astype(np.int64) * b, axis=2).astype(np.int32)
    assert np.array_equal(run("vector", lines, {left: a, right: b}, dst), wanted)


@pytest.mark.parametrize(
    ("least_shift", "most_sum"), [(21, 1 << 30), (33, 1 << 30), (0, 1 << 30), (21, 1 << 31)]
)
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_a_rescale_is_exact_for_any_shift(dtype, least_shift, most_sum):
    src, bias, multiplier, shift = (Tensor(number, "int32", 203) for number in range(4))
    dst, random = Tensor(4, dtype, 203), np.random.default_rng(0)
    x, b, m = (
        random.integers(-most, most, (SAMPLES, 203)) >> random.integers(0, 3, (SAMPLES, 203)) * 9
        for most in (most_sum, most_sum, 1 << 30)
    )
    s = random.integers(least_shift, 63, (SAMPLES, 203))
    m[:, ::2] = m[:, ::2] >> 20 << 20  # which makes ties
    low, high = np.iinfo(dtype).min + 1, np.iinfo(dtype).max
    scaling = f"bias={bias}, multiplier={multiplier}, shift={shift}, zero=-3"
    lines = [f"RESCALE dst={dst}, src={src}, {scaling}, low={low}, high={high}, rounding='up'"]
    given = {src: x, bias: b, multiplier: m, shift: s}
    got = run("vector", lines, {key: v.astype(np.int32) for key, v in given.items()}, dst)
    assert np.array_equal(got, np.clip((((x + b) * m + (1 << s >> 1)) >> s) - 3, low, high))


@pytest.mark.parametrize(("to", "start"), [(1, 0), (0, 1)])
def test_a_result_may_overlap_its_operand(to, start):
    both = Tensor(0, "int32", 100)
    x, wanted = integers(both, -99, 99), integers(both, -99, 99)
    dst, src = both.view(f"{to}+d0", "99"), both.view(f"{start}+d0", "99")
    wanted[:, to:][:, :99] = x[:, start:][:, :99] + 1
    got = run("vector", [f"VEC dst={dst}, fn='add', args=[{src}, 1]"], {both: x}, both)
    assert np.array_equal(got, wanted)


def test_floats_go_to_integers_towards_zero_and_wrap():
    src, dst = Tensor(0, "float32", 6), Tensor(1, "int32", 6)
    x = np.array([[-2.9, 2.9, 2**31, 2**32 + 512, 1e30, -1e30]], np.float32)
    got = run("vector", [f"VEC dst={dst}, fn='cast', args=[{src}]"], {src: x}, dst)
    assert got.tolist() == [[-2, 2, -(2**31), 512, 0, 0]]


def test_a_result_may_overwrite_an_operand_that_all_samples_share():
    src, dst = Tensor(0, "int32", 40), Tensor(1, "int32", 40)
    x = integers(src, -99, 99)
    lines = [f"VEC dst={dst}, fn='cast', args=[5]", f"VEC dst={dst}, fn='add', args=[{dst}, {src}]"]
    assert np.array_equal(run("vector", lines, {src: x}, dst), x + 5)


def test_a_lookup_may_overwrite_indices_that_all_samples_share():
    table, dst = Tensor(0, "int32", 8), Tensor(1, "int32", 8)
    entries = integers(table, 0, 7)
    lines = [
        f"VEC dst={dst}, fn='cast', args=[5]",
        f"LUT dst={dst}, src={dst}, table={table}, offset=0",
    ]
    assert np.array_equal(run("vector", lines, {table: entries}, dst), entries[:, [5] * 8])


def test_a_lookup_may_overwrite_a_table_that_all_samples_share():
    indices, table = Tensor(0, "int32", 8), Tensor(1, "int32", 8)
    picks = integers(indices, 0, 7)
    lines = [f"VEC dst={table.view(str(n), '')}, fn='cast', args=[{10 + n}]" for n in range(8)]
    lines.append(f"LUT dst={table}, src={indices}, table={table}, offset=0")
    assert np.array_equal(run("vector", lines, {indices: picks}, table), picks + 10)
