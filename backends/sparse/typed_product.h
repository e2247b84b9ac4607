/* The loops of a product on the host, for elements of type T. NAME gives each function a name of its own. */

/* Adds `count` terms to one row, in their order and in one pass over it. */
__attribute__((always_inline)) static inline void NAME(add_rows)(T *restrict out, const T *restrict dense,
                                                                 int64_t width, const int64_t *columns,
                                                                 const T *restrict values, int count) {
    const T *rows[AT_ONCE];
    for (int i = 0; i < count; i++)
        rows[i] = dense + (columns[i] - 1) * width;
#pragma omp simd
    for (int64_t j = 0; j < width; j++) {
        T sum = out[j];
#ifndef __clang__ /* which would then not vectorise the loop around it */
#pragma GCC unroll 8
#endif
        for (int i = 0; i < count; i++)
            sum += values[i] * rows[i][j];
        out[j] = sum;
    }
}

static void NAME(add_terms)(const product *job, share own) {
    const int64_t *rows = job->rows->data, *columns = job->columns->data;
    const T *values = job->values->data, *dense = job->dense->data;
    int64_t width = job->out->shape[1], bytes = width * (int64_t)sizeof(T);
    for (int64_t i = own.start, count; i < own.end; i += count) {
        for (count = 1; count < AT_ONCE && i + count < own.end && rows[i + count] == rows[i];)
            count++;
        if (rows[i] < own.low || rows[i] > own.high)
            continue;
        for (int64_t k = i + AHEAD; bytes >= LINE && k < i + AHEAD + count && k < own.end; k++)
            fetch(dense + (columns[k] - 1) * width, bytes);
        T *out = (T *)job->out->data + (rows[i] - 1) * width;
        if (count == AT_ONCE)
            NAME(add_rows)(out, dense, width, columns + i, values + i, AT_ONCE);
        for (int64_t k = i; count < AT_ONCE && k < i + count; k++)
            NAME(add_rows)(out, dense, width, columns + k, values + k, 1);
    }
}

#undef T
#undef NAME
