/* The loops of a product on the host, for elements of type T. NAME gives each function a name of its own. */

/* Adds `count` terms of one row to `width` of its elements, which stay in registers meanwhile. */
__attribute__((always_inline)) static inline void NAME(add_strip)(T *out, const T *dense, int64_t stride,
                                                                  const int64_t *columns, const T *values,
                                                                  int64_t count, int width) {
    T sums[128 / sizeof(T)];
    memcpy(sums, out, (size_t)width * sizeof(T));
    for (int64_t i = 0; i < count; i++) {
        const T *row = dense + (columns[i] - 1) * stride;
#pragma GCC unroll 32
        for (int j = 0; j < width; j++)
            sums[j] += values[i] * row[j];
    }
    memcpy(out, sums, (size_t)width * sizeof(T));
}

static void NAME(add_terms)(const product *job, share own) {
    enum { WIDE = 128 / sizeof(T), NARROW = 16 / sizeof(T) };
    const int64_t *rows = job->rows->data, *columns = job->columns->data;
    const T *values = job->values->data, *dense = job->dense->data;
    int64_t width = job->out->shape[1];
    for (int64_t i = own.start, count; i < own.end; i += count) {
        for (count = 1; i + count < own.end && rows[i + count] == rows[i];)
            count++;
        if (rows[i] < own.low || rows[i] > own.high)
            continue;
        T *out = (T *)job->out->data + (rows[i] - 1) * width;
        int64_t j = 0;
        for (; j + WIDE <= width; j += WIDE)
            NAME(add_strip)(out + j, dense + j, width, columns + i, values + i, count, WIDE);
        for (; j + NARROW <= width; j += NARROW)
            NAME(add_strip)(out + j, dense + j, width, columns + i, values + i, count, NARROW);
        for (; j < width; j++)
            NAME(add_strip)(out + j, dense + j, width, columns + i, values + i, count, 1);
    }
}

#undef T
#undef NAME
