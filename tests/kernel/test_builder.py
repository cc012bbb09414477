from random import Random

import numpy as np
import pytest

import bitline
from bitline import BitlineError
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.disassemble import disassemble
from bitline.kernel import build

RANDOM = np.random.default_rng(0)


def add(k, x, y, z):
    tile, slots = k.tiling.tile, k.attrs.get("slots", 2)
    a, b, c = (k.alloc(name, "shared", tile, x.dtype, buffering=slots) for name in "abc")
    for start in range(k.core * tile, x.size, k.cores * tile):
        part = slice(start, start + tile)
        n = x[part].size
        k.copy(a[:n], x[part])
        k.copy(b[:n], y[part])
        k.vector("add", c[:n], a[:n], b[:n])
        k.copy(z[part], c[:n])


def adder(length, tile, dtype="float32", chip="npu-multi", cores=1, slots=2):
    spec = (length, dtype)
    options = {"cores": cores, "tiling": {"tile": tile}, "attrs": {"slots": slots}}
    return build(add, chip, inputs={"x": spec, "y": spec}, outputs={"z": spec}, **options)


@pytest.mark.parametrize(
    ("chip", "dtype", "cores"),
    [("npu-multi", "float16", 8), ("npu-micro", "int8", 1), ("rram-mesh", "int64", 5)],
)
def test_a_kernel_is_a_program_like_any_other(chip, dtype, cores, tmp_path):
    adder(1003, 17, dtype, chip, cores).save(tmp_path / "add.blp")
    program = bitline.load(tmp_path / "add.blp")
    x, y = (RANDOM.standard_normal((2, 5, 1003)) * 40).astype(dtype)
    for order in "producers", "consumers", "random":
        z = program.run({"x": x, "y": y}, order=order)["z"]
        assert z.dtype == dtype and np.array_equal(z, x + y)
    figures = program.profile()
    assert figures.cores_used == cores and figures.cycles >= figures.bound_cycles
    assert [layer.name for layer in figures.layers][::cores][1].startswith("add")
    assert assemble(disassemble(program._binary.code)) == program._binary.code


def test_code_does_not_grow_with_the_data_and_two_slots_save_cycles():
    short, long, single = (
        adder(n, 256, slots=s).profile() for n, s in [(2600, 2), (52000, 2), (52000, 1)]
    )
    assert short.instructions == long.instructions
    assert long.peak_bytes["shared"] == 2 * single.peak_bytes["shared"] == 6 * 1024
    assert long.cycles < 0.7 * single.cycles


def test_float16_rounds_as_numpy_does():
    def cast(k, x, z):
        a, b = (k.alloc(name, "shared", own.shape, own.dtype) for name, own in zip("ab", (x, z)))
        k.copy(a, x)
        k.vector("cast", b, a)
        k.vector("div", b[:2], b[:2], 0.0)
        k.copy(z, b)

    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    ties = (halves[1:].astype(np.float32) + halves[:-1]) / 2
    floats = np.concatenate([np.float32([0, -1, 65519, 65520, -1e30]), ties, np.nextafter(ties, 9)])
    for x, dtype in (halves, "float32"), (floats, "float16"):
        program = build(cast, "npu-edge", inputs={"x": x}, outputs={"z": (x.shape, dtype)})
        with np.errstate(all="ignore"):
            wanted = x.astype(dtype)
            wanted[:2] /= 0
        got = program.run(x)["z"]
        assert np.array_equal(got, wanted, equal_nan=True)
        assert np.array_equal(np.signbit(got[1:]), np.signbit(wanted[1:]))


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_operations_means_what_it_does_in_order(seed):
    random, x = Random(seed), RANDOM.integers(-9, 9, (8, 6), np.int32)
    places = [np.s_[:], np.s_[:], np.s_[:3], np.s_[3:], np.s_[::-2]]
    steps = [
        (random.choice("lsvv"), *random.choices(range(3), k=2), random.choice(places))
        for _ in range(random.randint(2, 9))
    ]

    def play(copy, add, buffers, x, z):
        copy(z, x)
        for buffer in buffers:
            copy(buffer, x[0])
        for row in range(8):
            for kind, p, q, at in steps:
                if kind == "l":
                    copy(buffers[p][at], (x, z)[q % 2][7 - row][at])
                elif kind == "s":
                    copy(z[row][at], buffers[p][at])
                else:
                    add(buffers[p][at], buffers[q][at], row)
            copy(z[row, :2], buffers[0][4:])

    def kernel(k, x, z):
        scopes = "shared", "shared", "register"
        buffers = [k.alloc(n, own, 6, "int32", buffering=3 - n) for n, own in enumerate(scopes)]
        play(k.copy, lambda *terms: k.vector("add", *terms), buffers, x, z)

    wanted = np.empty_like(x)
    play(np.copyto, lambda to, a, b: np.add(a, b, to), np.empty((3, 6), np.int32), x, wanted)
    program = build(kernel, "npu-edge", inputs={"x": x}, outputs={"z": x})
    assert np.array_equal(program.run(x, order="random", seed=seed)["z"], wanted)


@pytest.mark.parametrize(
    ("dtype", "side", "work", "meaning"),
    [
        ("float16", 64, lambda k, a: k.vector("sub", a, a, a[0]), lambda x: x - x[0]),
        ("float16", 64, lambda k, a: k.vector("add", a, a.transpose((1, 0)), a), lambda x: x.T + x),
        ("float32", 170, lambda k, a: k.matmul(a, a, a), lambda x: x @ x),
        (
            "int32",
            2,
            lambda k, a: k.reduce("sum", a[0, 0], a, axis=None),
            lambda x: [[x.sum(), x[0, 1]], x[1]],
        ),
    ],
)
def test_a_result_may_overlap_its_sources(dtype, side, work, meaning):
    def kernel(k, x, z):
        k.copy(a := k.alloc("a", "shared", x.shape, dtype), x)
        work(k, a)
        k.copy(z, a)

    x = RANDOM.integers(-9, 9, (side, side)).astype(dtype)
    program = build(kernel, "npu-edge", inputs={"x": x}, outputs={"z": x})
    assert np.array_equal(program.run(x)["z"], meaning(x))


def total(k, x, z):
    partial = k.alloc("partial", "global", k.cores, "float32")
    row, one = (
        k.alloc("row", "shared", x.shape[1], "float32"),
        k.alloc("one", "register", (), "float32"),
    )
    k.copy(row, x[k.core])
    k.reduce("sum", one, row)
    k.copy(partial[k.core], one)
    if k.attrs["meets"]:
        k.barrier()
    if k.core == 0:
        k.copy(row[: k.cores], partial)
        k.reduce("sum", one, row[: k.cores])
        k.copy(z, one)


def test_cores_pass_results_across_a_barrier():
    x = RANDOM.standard_normal((8, 50), np.float32)
    operands = {"inputs": {"x": x}, "outputs": {"z": ((), "float32")}, "cores": 8}
    safe, racy = (build(total, "npu-multi", **operands, attrs={"meets": m}) for m in (True, False))
    assert safe.run(x)["z"] == pytest.approx(x.sum(), abs=1e-4)
    with pytest.raises(BitlineError, match=r"race|unwritten"):
        racy.run(x)


def on_bytes(k, fn, *args):
    k.vector(fn, k.alloc("a", "shared", 8, "int8"), *args)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (
            lambda k, x, z: k.alloc("big", "shared", 40000, "float32", buffering=2),
            r"'big' overflows shared: it needs 320000 bytes.*capacity is 262144.*test_builder.py",
        ),
        (lambda k, x, z: k.alloc("a", "local", 1, "int8"), "unknown scope 'local'"),
        (lambda k, x, z: k.vector("add", z, x, x), "cannot reach 'z'"),
        (lambda k, x, z: on_bytes(k, "add", 1), r"'add' takes 2 arguments, not 1 .*line \d"),
        (lambda k, x, z: on_bytes(k, "exp", np.True_), r"'exp' is for floats.*line \d"),
        (lambda k, x, z: on_bytes(k, "shl", 1, 2.0), r"'shl' is for integers.* 2.0 .*line \d"),
        (lambda k, x, z: k.copy(x, z), "is an input"),
        (lambda k, x, z: k.copy(z, x[:3]), "does not broadcast"),
        (lambda k, x, z: k.copy(z[8], x[0]), "index 8 is outside"),
        (lambda k, x, z: k.tiling.size, "no field 'size'"),
        (lambda k, x, z: k.core and k.barrier(), "every core must reach"),
        (lambda k, x, z: k.copy(z[k.core : 6 : 2], 0), "expected a buffer"),
        (
            lambda k, x, z: k.copy(z[k.core : 6 : 2], x[0]),
            "tail is uncovered.* 2 of the 8 .* 6 to 7",
        ),
        (lambda k, x, z: k.copy(z[3 * k.core :][:5], x[0]), "two cores write 2 of the 8 .* 3 to 4"),
    ],
)
def test_a_mistake_is_named(kernel, message):
    spec = (8, "float32")
    with pytest.raises(BitlineError, match=message):
        build(kernel, "npu-multi", inputs={"x": spec}, outputs={"z": spec}, cores=2)
