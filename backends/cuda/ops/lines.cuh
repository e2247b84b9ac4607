/* For ops that run along one dimension in order. */
#ifndef MOTH_LINES_CUH
#define MOTH_LINES_CUH

#include "cuda/runtime/job.cuh"
#include "cuda/runtime/strided.cuh"

/* The input and the result, walked line by line. */
struct lines {
    strided<2> layout;
    divisor length;
};

inline lines lines_along(const job &on, int64_t given_dim) {
    const moth_tensor *x = on.tensor(0), *out = on.result();
    int dim = moth_dim_offset(given_dim, x->ndim);
    lines self = {{}, divisor(x->ndim ? x->shape[dim] : 1)};
    if (x->ndim)
        self.layout.add_outer(x->shape[dim], {x->strides[dim], out->strides[dim]});
    for (int d = x->ndim - 1; d >= 0; d--) {
        if (d != dim)
            self.layout.add_outer(x->shape[d], {x->strides[d], out->strides[d]});
    }
    return self;
}

#endif
