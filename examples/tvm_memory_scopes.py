"""Memory scopes in a TVM schedule, from the schedule to the binary's result.

    python examples/tvm_memory_scopes.py [CHIP]

It needs the extra `tvm`.
"""

import sys

import numpy as np
import tvm
from tvm import s_tir, te

from bitline.kernel import listing
from bitline.kernel import tvm as npu

LENGTH, SIDE = 1024, 128


def vector_add():
    a, b = (te.placeholder((LENGTH,), "float32", name=name) for name in "AB")
    c = te.compute((LENGTH,), lambda i: a[i] + b[i], name="C")
    schedule = s_tir.Schedule(te.create_prim_func([a, b, c]))
    add = schedule.get_sblock("C")
    outer, _ = schedule.split(*schedule.get_loops(add), [None, 256])
    for index in range(2):
        schedule.compute_at(schedule.cache_read(add, index, "shared"), outer)
    schedule.reverse_compute_at(schedule.cache_write(add, 0, "local.register"), outer)
    return schedule


def matmul(tile):
    a, b = (te.placeholder((SIDE, SIDE), "int8", name=name) for name in "AB")
    k = te.reduce_axis((0, SIDE), "k")
    c = te.compute(
        (SIDE, SIDE),
        lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), axis=k),
        name="C",
    )
    schedule = s_tir.Schedule(te.create_prim_func([a, b, c]))
    product = schedule.get_sblock("C")
    loops = [schedule.split(loop, [None, tile]) for loop in schedule.get_loops(product)]
    outer, inner = zip(*loops)
    schedule.reorder(*outer, *inner)
    for index in range(2):
        schedule.compute_at(schedule.cache_read(product, index, "shared"), outer[2])
    schedule.reverse_compute_at(schedule.cache_write(product, 0, "local.register"), outer[1])
    return schedule


def with_llvm(schedule, a, b):
    tensors = [tvm.runtime.tensor(x) for x in (a, b, np.zeros((SIDE, SIDE), np.int32))]
    tvm.compile(schedule.mod, target="llvm")(*tensors)
    return tensors[-1].numpy()


def main(chip="npu-edge"):
    random = np.random.default_rng(0)
    print("Target", npu.target(chip), "\n\nStages")
    schedule = vector_add()
    for stage in npu.stages(schedule):
        print(f"{stage.name}: scope {stage.scope}, level {stage.level}")
    program = npu.build(schedule, chip)
    print(f"\n{listing(program)}")
    a, b = random.standard_normal((2, LENGTH), np.float32)
    np.testing.assert_array_equal(program.run({"A": a, "B": b})["C"], a + b)
    print(f"The sum equals NumPy's, in {program.profile().cycles:,} cycles\n")

    a, b = random.integers(-128, 128, (2, SIDE, SIDE), np.int8)
    for tile in (8, 24, 64):
        program = npu.build(schedule := matmul(tile), chip)
        np.testing.assert_array_equal(program.run({"A": a, "B": b})["C"], with_llvm(schedule, a, b))
        print(f"A matmul in tiles of {tile} equals LLVM's, in {program.profile().cycles:,} cycles")


if __name__ == "__main__":
    main(*sys.argv[1:])
