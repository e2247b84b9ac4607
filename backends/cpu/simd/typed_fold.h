/* The loops of the reduction NAME, by the function FOLD, for the type T. Elements from STREAMS places are
 * first folded in the type PART, then into LANES totals of the type LANE, and those into a WIDE one. The
 * order is the same at every SIMD level, and so are the bits. */

#define OWN(part) TYPED(JOIN(NAME, part))

static inline WIDE OWN(step)(WIDE total, WIDE x) {
    return FOLD(total, x);
}

static inline PART OWN(pair)(PART a, PART b) {
    return FOLD(a, b);
}

static inline LANE OWN(lane)(LANE a, LANE b) {
    return FOLD(a, b);
}

static inline PART OWN(streams)(const T *x, int64_t gap) {
    _Static_assert(STREAMS == 8, "the tree has a leaf for each stream");
    PART low = OWN(pair)(OWN(pair)(x[0], x[gap]), OWN(pair)(x[2 * gap], x[3 * gap]));
    PART high = OWN(pair)(OWN(pair)(x[4 * gap], x[5 * gap]), OWN(pair)(x[6 * gap], x[7 * gap]));
    return OWN(pair)(low, high);
}

/* `count` is a multiple of LANES, and not 0. */
static WIDE OWN(vectors)(const T *x, int64_t count) {
    LANE parts[LANES];
    int64_t gap = (count - LANES) / STREAMS / LANES * LANES;
    for (int k = 0; k < LANES; k++)
        parts[k] = x[STREAMS * gap + k];
    for (int64_t i = 0; i < gap; i += LANES) {
#pragma omp simd
        for (int k = 0; k < LANES; k++)
            parts[k] = OWN(lane)(parts[k], OWN(streams)(x + i + k, gap));
    }
    for (int64_t i = STREAMS * gap + LANES; i < count; i += LANES) {
#pragma omp simd
        for (int k = 0; k < LANES; k++)
            parts[k] = OWN(lane)(parts[k], x[i + k]);
    }
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) {
        for (int k = 0; k < half; k++)
            parts[k] = OWN(lane)(parts[k], parts[k + half]);
    }
    return parts[0];
}

static void OWN(rows)(void *into, const void *in, int64_t stride, int64_t rows, int64_t columns) {
    WIDE *totals = into;
    int64_t body = columns / LANES * LANES;
    for (int64_t row = 0; row < rows; row++) {
        const T *x = (const T *)in + row * stride;
        WIDE total = body ? OWN(step)(totals[row], OWN(vectors)(x, body)) : totals[row];
        for (int64_t i = body; i < columns; i++)
            total = OWN(step)(total, x[i]);
        totals[row] = total;
    }
}

static void OWN(columns)(void *into, const void *in, int64_t stride, int64_t rows, int64_t columns) {
    WIDE *totals = into;
    const T *x = in;
    int64_t gap = rows / STREAMS;
    for (int64_t row = 0; row < gap; row++) {
#pragma omp simd
        for (int64_t i = 0; i < columns; i++)
            totals[i] = OWN(step)(totals[i], OWN(streams)(x + row * stride + i, gap * stride));
    }
    for (int64_t row = STREAMS * gap; row < rows; row++) {
#pragma omp simd
        for (int64_t i = 0; i < columns; i++)
            totals[i] = OWN(step)(totals[i], x[row * stride + i]);
    }
}

#undef OWN
#undef NAME
#undef PART
#undef LANE
#undef FOLD
