/* The one iterator. It presents a tensor, in any layout, as a flat sequence of elements in a chosen dtype,
 * which kernels take a block at a time. A block that is already so in memory is used where it lies; any other
 * is gathered into a buffer. So broadcasting, strides and casts are written once, and the SIMD loops only
 * ever see contiguous elements of one type, however short the tensor's last dimension is. */
#ifndef MOTH_STRIDED_H
#define MOTH_STRIDED_H

#include "cpu.h"

enum { BLOCK = 1024 };

typedef struct block_buffer {
    _Alignas(64) char bytes[BLOCK * sizeof(double)];
} block_buffer;

typedef struct strided {
    char *data;
    moth_dtype dtype;
    int ndim; /* at least 1; dimensions that continue each other are merged */
    int64_t shape[MOTH_MAX_DIMS];
    int64_t steps[MOTH_MAX_DIMS]; /* in bytes */
} strided;

/* `strides` are in elements. */
strided strided_make(void *data, moth_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides);

static inline strided strided_flat(void *data, moth_dtype dtype, int64_t count) {
    strided self;
    self.data = data;
    self.dtype = dtype;
    self.ndim = 1;
    self.shape[0] = count;
    self.steps[0] = moth_dtype_size(dtype);
    return self;
}

static inline strided strided_of(const moth_tensor *x) {
    return x->contiguous ? strided_flat(x->data, x->dtype, x->numel)
                         : strided_make(x->data, x->dtype, x->ndim, x->shape, x->strides);
}

/* A tensor or a number, broadcast to `shape`. `order` lists the dimensions from the outermost, or is NULL. */
strided strided_broadcast(const moth_value *operand, int ndim, const int64_t *shape, const int *order);

/* After how many elements a broadcast tensor starts again, or 0 if it never does. */
int64_t strided_period(const strided *self);

/* The address of element `position`, and its index in each dimension. */
static inline char *strided_locate(const strided *self, int64_t position, int64_t *index) {
    char *address = self->data;
    for (int d = self->ndim - 1; d > 0; d--) {
        index[d] = position % self->shape[d];
        position /= self->shape[d];
        address += index[d] * self->steps[d];
    }
    index[0] = position;
    return address + position * self->steps[0];
}

/* The address of `count` elements from `start`, if they are contiguous and of this dtype; otherwise NULL. */
void *strided_direct(const strided *self, int64_t start, int64_t count, moth_dtype dtype);

void strided_gather(const strided *self, int64_t start, int64_t count, moth_dtype dtype, void *buffer);
void strided_scatter(const strided *self, int64_t start, int64_t count, moth_dtype dtype, const void *buffer);

/* The elements where they lie, or else in `buffer`. */
static inline void *strided_read(const strided *self, int64_t start, int64_t count, moth_dtype dtype,
                                 void *buffer) {
    void *direct = strided_direct(self, start, count, dtype);
    if (!direct)
        strided_gather(self, start, count, dtype, buffer);
    return direct ? direct : buffer;
}

/* All `count` elements, contiguous: where they lie, or else in the call's scratch memory. */
moth_status strided_dense(moth_call *call, const strided *self, int64_t count, moth_dtype dtype, void **data);

/* Copies `count` elements, converting them, on all threads. */
void strided_copy(const moth_call *call, const strided *target, const strided *source, int64_t count);

/* Copies in tiles if the source is transposed, and so gains by that. Otherwise gives false. */
bool strided_transpose(const moth_call *call, const strided *target, const strided *source, int64_t count);

#endif
