/* mma.m16n8k16 and ldmatrix.x4, with the layouts of PTX's manual. The lanes of a warp meet in a table. */
#include "emulator.h"

#include <emulated_tensor_cores.h>

namespace {

struct Meeting {
    float a[16][16], b[8][16];
    uint16_t rows[32][8];
} meetings[32];

UNCHECKED void unpack(bool is_bfloat, float *to, uint32_t pair) {
    for (int i = 0; i < 2; i++)
        to[i] = (is_bfloat ? bfloat16_to_float : float16_to_float)((uint16_t)(pair >> 16 * i));
}

} // namespace

UNCHECKED void emulator::multiply_fragments(bool is_bfloat, float *c, const uint32_t *a, uint32_t b0,
                                            uint32_t b1) {
    Meeting &all = meetings[threadIdx.x / 32];
    unsigned group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; i++)
        unpack(is_bfloat, &all.a[group + i % 2 * 8][pair + i / 2 * 8], a[i]);
    unpack(is_bfloat, &all.b[group][pair], b0);
    unpack(is_bfloat, &all.b[group][pair + 8], b1);
    __syncwarp();
    for (int i = 0; i < 4; i++) {
        for (int k = 0; k < 16; k++)
            c[i] += all.a[group + i / 2 * 8][k] * all.b[pair + i % 2][k];
    }
    __syncwarp();
}

UNCHECKED void emulator::load_fragments(bool transposes, uint32_t *to, const void *row) {
    Meeting &all = meetings[threadIdx.x / 32];
    unsigned group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    if ((uintptr_t)row % 16)
        fault("a row for ldmatrix is not aligned");
    memcpy(all.rows[threadIdx.x % 32], row, 16);
    __syncwarp();
    for (unsigned i = 0; i < 4; i++) {
        auto at = [&](unsigned j) {
            return transposes ? all.rows[8 * i + j][group] : all.rows[8 * i + group][j];
        };
        to[i] = at(pair) | (uint32_t)at(pair + 1) << 16;
    }
    __syncwarp();
}
