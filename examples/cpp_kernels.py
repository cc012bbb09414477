"""Add, softmax and matmul kernels in C++, each beside its twin in Python.

    python examples/cpp_kernels.py

It builds both of each pair, compares the programs' bytes, and checks the result against NumPy. The
C++ is in the folder `cpp`, and needs a compiler.
"""

import tempfile
from pathlib import Path

import numpy as np

from bitline.kernel import build, from_cpp

SOURCES = Path(__file__).parent / "cpp"
CHIP, CORES = "npu-multi", 4


def add(k, x, y, z):
    tile = k.tiling.tile
    for start in range(k.core * tile, x.size, k.cores * tile):
        part = slice(start, start + tile)
        a = k.alloc("a", "shared", x[part].shape, x.dtype, buffering=2)
        b = k.alloc("b", "shared", y[part].shape, y.dtype, buffering=2)
        k.copy(a, x[part])
        k.copy(b, y[part])
        k.vector("add", a, a, b)
        k.copy(z[part], a)


def softmax(k, x, y):
    rows = k.tiling.rows
    for start in range(k.core * rows, x.shape[0], k.cores * rows):
        band = slice(start, start + rows)
        work = k.alloc("work", "shared", x[band].shape, "float32", buffering=2)
        k.copy(work, x[band])
        with k.temporary("max", "shared", (work.shape[0], 1), "float32") as top:
            k.reduce("max", top, work)
            k.vector("sub", work, work, top)
        k.vector("exp", work, work)
        with k.temporary("sum", "shared", (work.shape[0], 1), "float32") as total:
            k.reduce("sum", total, work)
            k.vector("div", work, work, total)
        k.copy(y[band], work)


def load(k, name, source):
    tile = k.alloc(name, "shared", source.shape, source.dtype, buffering=2)
    k.copy(tile, source)
    return tile


def matmul(k, a, b, c):
    tiles = k.tiling
    corners = [
        (top, left)
        for top in range(0, c.shape[0], tiles.rows)
        for left in range(0, c.shape[1], tiles.cols)
    ]
    for top, left in corners[k.core :: k.cores]:
        rows, cols = slice(top, top + tiles.rows), slice(left, left + tiles.cols)
        out = c[rows, cols]
        sums = k.alloc("sums", "register", out.shape, "int32", buffering=2)
        for start in range(0, a.shape[1], tiles.depth):
            part = slice(start, start + tiles.depth)
            a_tile = load(k, "a tile", a[rows, part])
            b_tile = load(k, "b tile", b[part, cols])
            k.matmul(sums, a_tile, b_tile, accumulate=start > 0)
        k.copy(out, sums)


def cases():
    """Yield each Python kernel with its inputs, the result that NumPy gives, and a tiling."""
    random = np.random.default_rng(0)
    x, y = random.standard_normal((2, 50_000), np.float32)
    yield add, {"x": x, "y": y}, x + y, {"tile": 2048}
    x = random.standard_normal((150, 100), np.float32)
    yield softmax, {"x": x}, np.exp(x) / np.exp(x).sum(1, keepdims=True), {"rows": 8}
    a, b = (random.integers(-128, 128, shape, np.int8) for shape in [(100, 300), (300, 70)])
    yield matmul, {"a": a, "b": b}, a.astype(np.int32) @ b, {"rows": 32, "cols": 32, "depth": 64}


def file_bytes(program):
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "kernel.blp"))
        return path.read_bytes()


def main():
    for twin, inputs, wanted, tiling in cases():
        name = twin.__name__
        options = {"inputs": inputs, "outputs": {"out": wanted}, "cores": CORES, "tiling": tiling}
        program = build(from_cpp(SOURCES / f"{name}.cpp"), CHIP, **options)
        assert file_bytes(program) == file_bytes(build(twin, CHIP, **options))
        np.testing.assert_allclose(program.run(inputs)["out"], wanted, rtol=1e-5)
        print(f"{name}: the same bytes as in Python, {program.profile().cycles:,} cycles")


if __name__ == "__main__":
    main()
