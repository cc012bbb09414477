"""Schedules against TVM's own LLVM result."""

from contextlib import suppress
from importlib.util import find_spec
from random import Random

import numpy as np
import pytest

import bitline
from bitline.hardware.isa.instructions import Matmul
from bitline.kernel import listing
from bitline.kernel import tvm as npu

if find_spec("tvm"):
    import tvm
    from tvm import s_tir, te


@pytest.fixture(autouse=True)
def _needs_tvm(unavailable):
    if not find_spec("tvm"):
        unavailable("needs the extra tvm")


def scheduled(*tensors):
    return s_tir.Schedule(te.create_prim_func(tensors))


def matmul(m, n, depth, dtype="int8"):
    a, b = te.placeholder((m, depth), dtype, "A"), te.placeholder((depth, n), dtype, "B")
    k, wide = te.reduce_axis((0, depth), "k"), "float32" if "float" in dtype else "int32"
    c = te.compute(
        (m, n), lambda i, j: te.sum(a[i, k].astype(wide) * b[k, j].astype(wide), axis=k), name="C"
    )
    return scheduled(a, b, c)


def formula(m, n, _, dtype):
    a, b = te.placeholder((n, m), dtype, "A"), te.placeholder((n,), dtype, "B")
    c = te.compute((m, n), lambda i, j: te.max(a[j, i] * b[n - 1 - j], a[j, i]) - b[j], name="C")
    return scheduled(a, b, c)


def reduction(m, n, depth, dtype):
    a, k = te.placeholder((m, depth, n), dtype, "A"), te.reduce_axis((0, depth), "k")
    fold = te.max if m % 2 or dtype == "float16" else te.sum
    return scheduled(a, te.compute((m, n), lambda i, j: fold(a[i, k, j], axis=k), name="C"))


def shuffled(schedule, random):
    """Random splits, order, fusion and caches. TVM itself refuses some of these steps."""
    block = schedule.get_sblock("C")

    def attempt(step, *arguments):
        with suppress(s_tir.ScheduleError):
            step(*arguments)

    def fuse():
        loops = schedule.get_loops(block)
        place = random.randrange(len(loops))
        attempt(schedule.fuse, *loops[place : place + 2])

    if random.random() < 0.3:
        fuse()
    for loop in schedule.get_loops(block):
        if random.random() < 0.7:
            schedule.split(loop, random.sample([None, random.randint(2, 9)], 2))
    loops = list(schedule.get_loops(block))
    if random.random() < 0.7:
        attempt(schedule.reorder, *random.sample(loops, len(loops)))
    if random.random() < 0.4:
        fuse()
    loops = list(schedule.get_loops(block))
    for index in range(len(schedule.get(block).reads)):
        if random.random() < 0.7:
            cache = schedule.cache_read(block, index, random.choice(["shared", "local"]))
            attempt(schedule.compute_at, cache, random.choice(loops[:3]))
    if random.random() < 0.6:
        back = schedule.cache_write(block, 0, random.choice(["local.register", "shared"]))
        attempt(schedule.reverse_compute_at, back, loops[0])
    if random.random() < 0.4:
        attempt(schedule.parallel, loops[0])
    return schedule


def check(schedule, chip="npu-multi", reference=None):
    program, random = npu.build(schedule, chip), np.random.default_rng(0)
    inputs = {
        x.name: (random.standard_normal(x.shape) * (1 if "float" in x.dtype else 40)).astype(
            x.dtype
        )
        for x in program._binary.inputs
    }
    outputs = [np.zeros(x.shape, x.dtype) for x in program._binary.outputs]
    tensors = [tvm.runtime.tensor(x) for x in (*inputs.values(), *outputs)]
    tvm.compile((reference or schedule).mod, target="llvm")(*tensors)
    got = program.run(inputs, order="random").values()
    for own, wanted in zip(got, tensors[len(inputs) :], strict=True):
        error = {"float32": 1e-4, "float16": 2e-3}.get(own.dtype.name, 0)
        np.testing.assert_allclose(own, wanted.numpy(), rtol=error, atol=error)
    return program


def random_case(seed):
    random = Random(seed)
    make = random.choice([matmul, matmul, formula, reduction])
    case = *(random.randint(1, 20) for _ in range(3)), random.choice(["int8", "float32", "float16"])
    return shuffled(make(*case), random), make(*case)


@pytest.mark.parametrize("seed", [*range(7), *range(8, 21), 187])
def test_a_random_schedule_equals_llvm(seed):
    schedule, plain = random_case(seed)
    check(schedule, reference=plain)


def test_the_example_runs_and_a_better_schedule_takes_fewer_cycles(capsys):
    import tvm_memory_scopes

    tvm_memory_scopes.main()
    out = capsys.readouterr().out
    assert "A_shared: scope shared, level 1" in out and "C: scope register, level 2" in out
    assert "'C_local.register': float32[256] x 2 slots in register" in out and "fn='add'" in out
    cycles = [int(x.split()[-2].replace(",", "")) for x in out.splitlines() if "LLVM" in x]
    assert len(cycles) == 3 and cycles == sorted(cycles, reverse=True)
    assert "register:2" in tvm.target.Target("npu").keys


@pytest.mark.parametrize(("dtype", "on_matrix"), [("int8", True), ("float32", False)])
def test_bytes_multiply_on_the_matrix_unit(dtype, on_matrix):
    code = check(matmul(9, 40, 300, dtype))._binary.code
    assert any(isinstance(x, Matmul) for queue in code.queues for x in queue.body) == on_matrix


def test_stages_pass_through_global_between_cores():
    x, k, j = te.placeholder((21, 50), name="X"), te.reduce_axis((0, 50)), te.reduce_axis((0, 52))
    top = te.compute((21,), lambda i: te.max(x[i, k], axis=k), name="top")
    powers = te.compute(
        (21, 52),
        lambda i, n: te.if_then_else(te.all(n > 0, n < 51), te.exp(x[i, n - 1] - top[i]), 0.0),
        name="powers",
    )
    total = te.compute((21,), lambda i: te.sum(powers[i, j], axis=j), name="total")
    schedule = scheduled(x, te.compute((52, 21), lambda n, i: powers[i, n] / total[i], name="Y"))
    plain = schedule.copy()
    for name in "powers", "Y":
        for loop, axis in zip(schedule.get_loops(schedule.get_sblock(name)), "xy"):
            schedule.bind(loop, f"blockIdx.{axis}")
    assert check(schedule, reference=plain).profile().cores_used == 8


def test_tensors_larger_than_shared_need_no_schedule():
    small = bitline.load_chip("npu-edge", {"memory.shared.size": 4096, "memory.register.size": 256})
    for schedule in matmul(5, 70, 90), formula(60, 70, 0, "float16"), reduction(2, 30, 90, "int32"):
        check(schedule, small)


def test_a_cache_that_overflows_is_named():
    schedule = matmul(600, 8, 600)
    schedule.cache_read(schedule.get_sblock("C"), 0, "shared")
    with pytest.raises(bitline.BitlineError, match=r"'A_shared' overflows shared.*360000.*262144"):
        npu.build(schedule, "npu-multi")
    assert "'A_shared': int8[360000] in shared" in listing(npu.build(schedule, "npu-edge"))


def test_the_rest_is_refused_by_name():
    a, at = te.placeholder((8,), name="A"), te.placeholder((8,), "int32", name="I")
    k, n = te.reduce_axis((0, 8)), te.var("n")
    times = te.comm_reducer(lambda x, y: x * y, lambda dtype: tvm.tirx.const(1, dtype))
    free, double = te.placeholder((n,), name="F"), te.placeholder((8,), "float64")
    bound = scheduled(a, te.compute((8,), lambda i: a[i], name="C"))
    bound.bind(*bound.get_loops(bound.get_sblock("C")), "threadIdx.x")
    product = scheduled(a, te.compute((1,), lambda _: times(a[k], axis=k), name="C"))
    product.decompose_reduction(block := product.get_sblock("C"), product.get_loops(block)[0])
    for name, schedule in {
        "nothing has written": random_case(7)[0],
        "gather": scheduled(a, at, te.compute((8,), lambda i: a[at[i]])),
        "no sum, max or min": product,
        "asinh": scheduled(a, te.compute((8,), lambda i: te.asinh(a[i]))),
        "loop index": scheduled(a, te.compute((8,), lambda i: a[i] + i)),
        "symbolic": scheduled(free, te.compute((n,), lambda i: free[i])),
        "float64": scheduled(double, te.compute((8,), lambda i: double[i])),
        "reaches outside 'A'": scheduled(a, te.compute((8,), lambda i: a[i + 1])),
        "threadIdx.x": bound,
        "not str": "C",
    }.items():
        with pytest.raises(bitline.BitlineError, match=name):
            npu.build(schedule, "npu-edge")
