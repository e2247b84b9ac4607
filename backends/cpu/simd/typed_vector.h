/* Vectors of one type T, as wide as the SIMD level has them. They may lie wherever a T may. */

#define WIDTH ((int64_t)(VECTOR_BYTES / sizeof(T)))
#define VECTOR TYPED(vector)

typedef T VECTOR __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));

ALWAYS_INLINE T TYPED(sum_lanes)(VECTOR x) {
    typedef T quarter __attribute__((vector_size(16)));
    enum { LAST = 16 / sizeof(T) - 1 };
    union {
        VECTOR whole;
        quarter parts[VECTOR_BYTES / 16];
    } split = {x};
    quarter sums = split.parts[0];
    for (int i = 1; i < VECTOR_BYTES / 16; i++)
        sums += split.parts[i];
    return LAST == 1 ? sums[0] + sums[1] : (sums[0] + sums[LAST - 1]) + (sums[1] + sums[LAST]);
}
