/* The instructions of compute capability 8.0 for products of 16-bit floats. A warp calls each together. PTX's
 * manual says which elements of a matrix each lane has. */
#ifndef MOTH_TENSOR_CORES_CUH
#define MOTH_TENSOR_CORES_CUH

#include "elements.cuh"

#ifndef __CUDACC__
#include <emulated_tensor_cores.h>
#else

/* c += a b, where a is 16 by 16 and b is 16 by 8. */
template <bool IS_BFLOAT>
__device__ void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MMA(type)                                                                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                               \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                         \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                     \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (IS_BFLOAT)
        MMA("bf16");
    else
        MMA("f16");
#undef MMA
}

/* Reads four matrices of 8 by 8 from shared memory. Each lane gives the address of one row. */
template <bool TRANSPOSES> __device__ void load_fragments(uint32_t (&to)[4], const void *row) {
#define LDMATRIX(how)                                                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];"                      \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                                        \
                 : "r"((uint32_t)__cvta_generic_to_shared(row))                                              \
                 : "memory")
    if constexpr (TRANSPOSES)
        LDMATRIX(".trans");
    else
        LDMATRIX("");
#undef LDMATRIX
}

/* Rounds two numbers into one word. */
template <bool IS_BFLOAT> __device__ uint32_t pair_of(float low, float high) {
    uint32_t both;
    if constexpr (IS_BFLOAT)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

/* Starts to copy 16 bytes to shared memory, or to write zeros there. */
__device__ inline void start_copy(void *to, const void *from, bool is_there) {
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"((uint32_t)__cvta_generic_to_shared(to)),
        "l"(from), "r"(is_there ? 16 : 0)
        : "memory");
}

/* Waits for the copies of this thread. */
__device__ inline void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* To 22 bits, and 0 below the normal numbers. */
__device__ inline float rough_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

#endif
#endif
