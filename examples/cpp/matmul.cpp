// c = a @ b, from int8 to int32. The cores take tiles of c in turn, and add each up in register.
#include "bitline_kernel.h"

using namespace bitline;

BITLINE_TILING_STRUCT(Tiles, int64_t rows, cols, depth;)

static Tensor load(Kernel &k, const std::string &name, Tensor source) {
    Tensor tile = k.alloc(name, "shared", source.shape(), source.dtype(), /*buffering=*/2);
    k.copy(tile, source);
    return tile;
}

void matmul(Kernel &k, Tensor a, Tensor b, Tensor c) {
    Tiles tiles = BITLINE_GET_TILING(k, Tiles);
    int64_t across = ceil_div(c.shape(1), tiles.cols);
    int64_t count = ceil_div(c.shape(0), tiles.rows) * across;
    for (int64_t number = k.core; number < count; number += k.cores) {
        int64_t top = number / across * tiles.rows;
        int64_t left = number % across * tiles.cols;
        Slice rows(top, top + tiles.rows), cols(left, left + tiles.cols);
        Tensor out = c[{rows, cols}];
        Tensor sums = k.alloc("sums", "register", out.shape(), "int32", /*buffering=*/2);
        for (int64_t start = 0; start < a.shape(1); start += tiles.depth) {
            Slice part(start, start + tiles.depth);
            Tensor a_tile = load(k, "a tile", a[{rows, part}]);
            Tensor b_tile = load(k, "b tile", b[{part, cols}]);
            k.matmul(sums, a_tile, b_tile, /*accumulate=*/start > 0);
        }
        k.copy(out, sums);
    }
}

BITLINE_KERNEL(matmul)
