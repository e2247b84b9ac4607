/* Sorting and sums so far, by CUB. Each algorithm is slow to compile, so all ops share one instance of it. */
#ifndef MOTH_PREFIX_CUH
#define MOTH_PREFIX_CUH

#include "cuda/runtime/job.cuh"

/* A list in scratch memory, each entry a key and a value. */
struct pairs {
    uint64_t *keys;
    int64_t *values;
    int64_t count;
};

moth_status make_pairs(const job &on, int64_t count, pairs *made);

/* A stable sort by the lowest `bits` of the keys. The list moves to other memory. */
moth_status sort_pairs(const job &on, pairs *list, int bits);

/* How many bits the numbers below `limit` need. */
inline int bits_below(int64_t limit) {
    return limit > 1 ? 64 - __builtin_clzll((uint64_t)limit - 1) : 0;
}

/* Replaces each number by the sum up to it, starting again wherever `lines`, if given, changes. The order in
 * which floats are added may differ between runs. */
moth_status sum_so_far(const job &on, uint64_t *numbers, int64_t count);
moth_status sum_so_far(const job &on, uint64_t *numbers, int64_t count, const uint32_t *lines);
moth_status sum_so_far(const job &on, double *numbers, int64_t count, const uint32_t *lines);

#endif
