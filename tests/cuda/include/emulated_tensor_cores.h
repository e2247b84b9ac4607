/* A stand-in for the instructions of backends/cuda/runtime/tensor_cores.cuh. */
#ifndef MOTH_EMULATED_TENSOR_CORES_H
#define MOTH_EMULATED_TENSOR_CORES_H

#include "common/scalar.h"

#include <cuda_runtime.h>

namespace emulator {
void multiply_fragments(bool is_bfloat, float *c, const uint32_t *a, uint32_t b0, uint32_t b1);
void load_fragments(bool transposes, uint32_t *to, const void *row);
} // namespace emulator

template <bool IS_BFLOAT>
void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::multiply_fragments(IS_BFLOAT, c, a, b0, b1);
}

template <bool TRANSPOSES> void load_fragments(uint32_t (&to)[4], const void *row) {
    emulator::load_fragments(TRANSPOSES, to, row);
}

template <bool IS_BFLOAT> uint32_t pair_of(float low, float high) {
    auto round = IS_BFLOAT ? bfloat16_from_float : float16_from_float;
    return round(low) | (uint32_t)round(high) << 16;
}

inline void start_copy(void *to, const void *from, bool is_there) {
    struct alignas(16) bytes {
        uint64_t words[2];
    };
    *static_cast<bytes *>(to) = is_there ? *static_cast<const bytes *>(from) : bytes{};
}

inline void finish_copies() {
}

inline float rough_exp2(float x) {
    return x < -126 ? 0 : exp2f(x);
}

#endif
