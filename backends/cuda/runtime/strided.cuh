/* From a position in a shape to offsets in the tensors that are laid over it. */
#ifndef MOTH_CUDA_STRIDED_CUH
#define MOTH_CUDA_STRIDED_CUH

#include "common/dims.h"
#include "elements.cuh"

/* A GPU has no instruction that divides. Below 2^31, a multiplication and a shift do it (Granlund and
 * Montgomery). */
struct divisor {
    int64_t size = 1;
    uint32_t factor = 1, shift = 0;

    divisor() = default;
    /* 0 counts as 1, as there is then nothing to divide. */
    explicit divisor(int64_t by) : size(larger(by, 1)) {
        while (INT64_C(1) << shift < size)
            shift++;
        factor = shift > 31 ? 0 : (uint32_t)((((UINT64_C(1) << shift) - size) << 32) / size + 1);
    }

    /* Returns the remainder, and leaves the quotient in `x`, which is not negative. */
    __device__ int64_t split(int64_t &x) const {
        if ((x | size) >> 31)
            return split_large(x);
        uint32_t whole = (uint32_t)x, quotient = (__umulhi(whole, factor) + whole) >> shift;
        x = quotient;
        return whole - quotient * (uint32_t)size;
    }

  private:
    __device__ static __noinline__ int64_t quotient_of(int64_t a, int64_t b) {
        return a / b;
    }

    __device__ int64_t split_large(int64_t &x) const {
        int64_t whole = x;
        x = quotient_of(whole, size);
        return whole - x * size;
    }
};

/* N tensors over one shape. It starts as one element; dimensions are added from the innermost, and those that
 * continue each other in all N are merged. */
template <int N> struct strided {
    int ndim = 1;
    unsigned is_dense = ~0U; /* a bit for each tensor whose offsets are the positions */
    int64_t count = 1;
    divisor sizes[MOTH_MAX_DIMS];
    int64_t strides[MOTH_MAX_DIMS][N] = {};

    void add_outer(int64_t size, const int64_t (&steps)[N]) {
        if (size == 1)
            return;
        bool continues = true;
        for (int k = 0; k < N; k++) {
            continues &= steps[k] == strides[ndim - 1][k] * sizes[ndim - 1].size;
            is_dense &= ~((unsigned)(steps[k] != count) << k);
        }
        if (count == 1 || !continues) {
            ndim += count != 1;
            sizes[ndim - 1] = divisor();
            for (int k = 0; k < N; k++)
                strides[ndim - 1][k] = steps[k];
        }
        sizes[ndim - 1] = divisor(sizes[ndim - 1].size * size);
        count *= size;
    }

    __device__ void locate(int64_t position, int64_t (&offsets)[N]) const {
        for (int k = 0; k < N; k++)
            offsets[k] = 0;
        int d = 0;
#pragma unroll 1
        for (; d < ndim - 1; d++) {
            int64_t index = sizes[d].split(position);
            for (int k = 0; k < N; k++)
                offsets[k] += index * strides[d][k];
        }
        for (int k = 0; k < N; k++)
            offsets[k] += position * strides[d][k];
    }

    /* In tensor `k`, of positions that are `step` apart. One past the end counts as the first. */
    template <int M>
    __device__ void locate_each(int k, int64_t first, int step, int64_t (&offsets)[M]) const {
        int64_t rest[M];
        for (int j = 0; j < M; j++) {
            rest[j] = first + (int64_t)j * step < count ? first + (int64_t)j * step : first;
            offsets[j] = is_dense >> k & 1 ? rest[j] : 0;
        }
        if (is_dense >> k & 1)
            return;
#pragma unroll 1
        for (int d = 0; d < ndim - 1; d++) {
            for (int j = 0; j < M; j++)
                offsets[j] += sizes[d].split(rest[j]) * strides[d][k];
        }
        for (int j = 0; j < M; j++)
            offsets[j] += rest[j] * strides[ndim - 1][k];
    }

    /* In the first tensor. */
    __device__ int64_t offset(int64_t position) const {
        int64_t offsets[N];
        locate(position, offsets);
        return offsets[0];
    }

    /* Whether tensor `k` can be taken `width` elements at a time, each pack aligned, given that its first is.
     */
    bool has_packs(int k, int width) const {
        bool fits = (strides[0][k] == 1 || count == 1) && (ndim == 1 || sizes[0].size % width == 0);
        for (int d = 1; d < ndim; d++)
            fits &= strides[d][k] % width == 0;
        return fits;
    }
};

/* Tensors that broadcast to the first, walked in the order of its memory. Any other may be NULL. */
template <int N> strided<N> strided_together(const moth_tensor *const (&tensors)[N]) {
    strided<N> self;
    int order[MOTH_MAX_DIMS], ndim = tensors[0]->ndim;
    memory_order(tensors[0], order);
    for (int i = ndim - 1; i >= 0; i--) {
        int64_t steps[N];
        for (int k = 0; k < N; k++)
            steps[k] = stride_along(tensors[k], order[i], ndim);
        self.add_outer(tensors[0]->shape[order[i]], steps);
    }
    return self;
}

/* A layout, walked in the order of its indices. */
inline strided<1> strided_over(int ndim, const int64_t *shape, const int64_t *strides) {
    strided<1> self;
    for (int d = ndim - 1; d >= 0; d--)
        self.add_outer(shape[d], {strides[d]});
    return self;
}

inline strided<1> strided_of(const moth_tensor *x) {
    return strided_over(x->ndim, x->shape, x->strides);
}

#endif
