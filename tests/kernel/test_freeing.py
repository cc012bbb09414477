"""Buffers that are freed, and others that take their room."""

from itertools import count
from random import Random

import numpy as np
import pytest
from networks import Network

import bitline
from bitline import BitlineError
from bitline.errors import DoesNotFit
from bitline.kernel import build, register
from bitline.kernel._build import placement

X = np.random.default_rng(0).integers(-9, 9, (12, 40), np.int32)
SHARED_BYTES = bitline.load_chip("npu-multi").memory.shared.size


def in_stages(k, x, z):
    """z = 2 * x + 1, by way of three buffers of which two are live at a time."""
    for row in range(x.shape[0]):
        a = k.alloc("a", "shared", x.shape[1:], x.dtype)
        k.copy(a, x[row])
        with k.temporary("b", "shared", a.shape, x.dtype) as b:
            k.vector("mul", b, a, 2)
            k.free(a)
            with k.temporary("c", "shared", b.shape, x.dtype) as c:
                k.vector("add", c, b, 1)
                k.copy(z[row], c)


def built(kernel, x=X, chip="npu-multi"):
    return build(kernel, chip, inputs={"x": x}, outputs={"z": x})


def test_a_kernel_fits_by_freeing_and_its_loops_stay_loops():
    x = np.arange(2 * SHARED_BYTES // 8, dtype=np.int32).reshape(2, -1)
    program = built(in_stages, x)
    assert program.profile().peak_bytes["shared"] == SHARED_BYTES
    assert np.array_equal(program.run(x)["z"], 2 * x + 1)
    short, long = (built(in_stages, np.tile(X, (n, 1))).profile() for n in (1, 5))
    assert short.instructions == long.instructions


def test_it_is_the_waits_between_owners_that_prevent_a_race(monkeypatch):
    monkeypatch.setattr(placement, "handovers", lambda ranges: ())
    with pytest.raises(BitlineError, match="race"):
        built(in_stages).run(X)


def test_a_buffer_that_is_freed_in_each_round_still_has_two_slots():
    def kernel(k, x, z, frees):
        for row in range(len(x)):
            k.copy(a := k.alloc("a", "shared", x[row].shape, x.dtype, buffering=2), x[row])
            k.copy(z[row], a)
            if frees:
                k.free(a)

    freeing = built(lambda *given: kernel(*given, frees=True))
    assert freeing._binary.code == built(lambda *given: kernel(*given, frees=False))._binary.code


def test_the_scratch_of_float16_shares_with_no_buffer():
    def kernel(k, x, z):
        k.alloc("full", "register", k.chip.memory["register"].size, "int8")
        in_stages(k, x, z)

    x = X.astype(np.float16)
    assert np.array_equal(built(kernel, x).run(x)["z"], 2 * x + 1)


def test_workspace_that_lies_in_shared_takes_no_freed_bytes():
    def kernel(k, x, z):
        in_stages(k, x[1:], z[1:])
        spare = k.alloc("spare", "global", x.shape[1], x.dtype)
        k.copy(spare, x[0])
        in_stages(k, x[1:], z[1:])
        in_stages(k, spare[None], z[:1])

    assert np.array_equal(built(kernel, chip="npu-micro").run(X)["z"], 2 * X + 1)


@pytest.mark.parametrize("seed", range(16))
def test_any_order_of_allocating_and_freeing_means_what_it_does_in_numpy(seed):
    def play(alloc, free, copy, add, x, z):
        random, live = Random(seed), {}
        copy(z, x)
        for _ in range(120):
            name, row = random.randrange(6), random.randrange(len(x))
            other = live[random.choice(sorted(live))] if live else None
            if name not in live:
                live[name] = alloc(name, random.randint(1, 40))
                if other is None or random.random() < 0.5:
                    copy(live[name], x[row, : len(live[name])])
                else:
                    add(live[name], other[0], row)
            elif (choice := random.random()) < 0.4:
                free(live.pop(name))
            elif choice < 0.7:
                copy(z[row, : len(live[name])], live[name])
            else:
                add(live[name], live[name], other[-1])

    def kernel(k, x, z):
        names = count()

        def alloc(name, length):
            if seed % 2:  # Each allocation then has a name, and so an address, of its own.
                name = next(names)
            scope = "register" if name == 5 else "shared"
            return k.alloc(name, scope, length, "int32", buffering=1 + name % 3)

        play(alloc, k.free, k.copy, lambda *terms: k.vector("add", *terms), x, z)

    wanted = np.empty_like(X)
    on_arrays = lambda _, n: np.empty(n, np.int32), id, np.copyto, lambda to, a, b: np.add(a, b, to)
    play(*on_arrays, X, wanted)
    assert np.array_equal(built(kernel).run(X, order="random", seed=seed)["z"], wanted)


def test_a_freed_name_may_come_back_in_another_type():
    def kernel(k, x, z):
        with k.temporary("a", "register", 5, "int8") as a:
            k.vector("cast", a, 0)
        in_stages(k, x, z)

    assert np.array_equal(built(kernel).run(X)["z"], 2 * X + 1)


def freed(k):
    with k.temporary("a", "shared", 40, "int32") as a:
        k.vector("cast", a, 1)
    return a


def stale(k, x, z):
    old = freed(k)
    k.alloc("a", "shared", 40, "int32")
    k.copy(z[0], old)


def unwritten(k, x, z):
    freed(k)
    k.copy(z, k.alloc("b", "shared", 40, "int32"))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda k, x, z: k.copy(z[0, :3], freed(k)[:3]), "'a' .* is used after it was freed"),
        (lambda k, x, z: k.free(freed(k)), "'a' .* is used after it was freed"),
        (stale, "from before it was allocated again"),
        (unwritten, "'b' .* is unwritten since it was allocated"),
        (lambda k, x, z: k.free(z), "cannot be freed, since all cores share global"),
        (lambda k, x, z: k.free("a"), "expected a buffer"),
    ],
)
def test_a_mistake_is_named_with_its_line(kernel, message):
    with pytest.raises(BitlineError, match=rf"{message}.*test_freeing.py, line \d"):
        built(kernel)


def test_buffers_that_fit_at_each_moment_and_at_no_fixed_addresses_are_refused():
    def kernel(k, x, z):
        for names in "ab", "bc", "ca":
            for buffer in [k.alloc(name, "shared", SHARED_BYTES // 2, "int8") for name in names]:
                k.free(buffer)

    with pytest.raises(DoesNotFit, match="keeps one address"):
        built(kernel)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_kernel_that_frees_serves_in_a_model(keeps):
    register("Stages", in_stages, lambda x: 2 * x + 1, keep_schedule=keeps)
    net = Network((1, 3, 8))
    model, x = net.model(net.op("Stages", [net.input], (1, 3, 8))), net.samples(4)
    program = bitline.compile(model, "npu-edge", calib=x)
    assert bool(program._debug.info.notes) == keeps
    (found,) = program.run(x).values()
    np.testing.assert_allclose(found, 2 * x + 1, atol=0.1)
