/* Joining a value from each thread of a group. */
#ifndef MOTH_WARP_CUH
#define MOTH_WARP_CUH

#include "job.cuh"

constexpr unsigned ALL_LANES = 0xffffffff;

/* The value of the lane whose number differs by the bits of `mask`. T is of whole 4-byte words. */
template <class T> __device__ T exchange(T value, int mask) {
    uint32_t words[sizeof(T) / 4];
    memcpy(words, &value, sizeof value);
    for (uint32_t &word : words)
        word = __shfl_xor_sync(ALL_LANES, word, mask);
    memcpy(&value, words, sizeof value);
    return value;
}

/* Gives each thread the join over its group: `width` threads in a row, a power of two. Every thread of the
 * block, which is 1-d and of whole warps, must call it with the same width. `join` is commutative. */
template <class T, class Join> __device__ T join_group(T value, int width, Join join) {
    for (int mask = 1; mask < width && mask < WARP; mask *= 2)
        value = join(value, exchange(value, mask));
    if (width <= WARP)
        return value;
    __shared__ T of_warps[WARP];
    unsigned warps = (unsigned)width / WARP, warp = threadIdx.x / WARP;
    __syncthreads(); /* an earlier call may still be reading */
    if (threadIdx.x % WARP == 0)
        of_warps[warp] = value;
    __syncthreads();
    value = of_warps[(warp & ~(warps - 1)) + (threadIdx.x & (warps - 1))];
    for (int mask = 1; mask < (int)warps; mask *= 2)
        value = join(value, exchange(value, mask));
    return value;
}

/* The smallest power of two that is at least `wanted`, but no more than `most`. */
inline int group_width(int64_t wanted, int most) {
    int width = 1;
    while (width < wanted && width < most)
        width *= 2;
    return width;
}

#endif
