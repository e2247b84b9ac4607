/* The dimensions of a kernel's tensors, for all backends. They count from 0. */
#ifndef MOTH_DIMS_H
#define MOTH_DIMS_H

#include "moth.h"

/* The stride of `x` along dimension `d` of a shape that it broadcasts to. Without a tensor, it is 0. */
static inline int64_t stride_along(const moth_tensor *x, int d, int ndim) {
    int own = x ? d - (ndim - x->ndim) : -1;
    return own >= 0 && x->shape[own] != 1 ? x->strides[own] : 0;
}

/* The order of dimensions that walks `x` through memory, from the outermost. */
static inline void memory_order(const moth_tensor *x, int *order) {
    for (int d = 0; d < x->ndim; d++) {
        int i = d;
        for (; i > 0 && x->strides[order[i - 1]] < x->strides[d]; i--)
            order[i] = order[i - 1];
        order[i] = d;
    }
}

/* A bit for each dimension that a reduction takes away, given its argument `dim`. */
static inline unsigned reduced_dims(const moth_value *dims, int ndim) {
    if (dims->kind == MOTH_KIND_INT)
        return 1U << moth_dim_offset(dims->integer, ndim);
    unsigned reduced = dims->kind == MOTH_KIND_INTS && dims->count ? 0 : ~0U;
    for (int i = 0; dims->kind == MOTH_KIND_INTS && i < dims->count; i++)
        reduced |= 1U << moth_dim_offset(dims->integers[i], ndim);
    return reduced;
}

#endif
