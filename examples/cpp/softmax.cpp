// A softmax of each row of a matrix. The cores take bands of rows in turn.
#include "bitline_kernel.h"

using namespace bitline;

void softmax(Kernel &k, Tensor x, Tensor y) {
    int64_t rows = k.tiling("rows");
    for (int64_t start = k.core * rows; start < x.shape(0); start += k.cores * rows) {
        Slice band(start, start + rows);
        Tensor work = k.alloc("work", "shared", x[band].shape(), "float32", /*buffering=*/2);
        k.copy(work, x[band]);
        {
            auto top = k.temporary("max", "shared", {work.shape(0), 1}, "float32");
            k.reduce("max", top, work);
            k.vector("sub", work, work, top);
        }
        k.vector("exp", work, work);
        {
            // The maxima are freed by now, and the sums take their bytes.
            auto total = k.temporary("sum", "shared", {work.shape(0), 1}, "float32");
            k.reduce("sum", total, work);
            k.vector("div", work, work, total);
        }
        k.copy(y[band], work);
    }
}

BITLINE_KERNEL(softmax)
