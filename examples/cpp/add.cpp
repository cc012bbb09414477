// z = x + y. The cores take the tiles in turn.
#include "bitline_kernel.h"

using namespace bitline;

void add(Kernel &k, Tensor x, Tensor y, Tensor z) {
    int64_t tile = k.tiling("tile");
    for (int64_t start = k.core * tile; start < x.size(); start += k.cores * tile) {
        Slice part(start, start + tile);  // As in NumPy, the last one is cut short.
        Tensor a = k.alloc("a", "shared", x[part].shape(), x.dtype(), /*buffering=*/2);
        Tensor b = k.alloc("b", "shared", y[part].shape(), y.dtype(), /*buffering=*/2);
        k.copy(a, x[part]);
        k.copy(b, y[part]);
        k.vector("add", a, a, b);
        k.copy(z[part], a);
    }
}

BITLINE_KERNEL(add)
