/* Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw. Each element of a random
 * tensor is a function of the seed and of its own position in the stream, so threads and devices all agree.
 */
#ifndef MOTH_PHILOX_H
#define MOTH_PHILOX_H

#include "scalar.h"

typedef struct random_bits {
    uint64_t low, high;
} random_bits;

SCALAR random_bits philox(uint64_t seed, uint64_t position) {
    uint32_t c0 = (uint32_t)position, c1 = (uint32_t)(position >> 32), c2 = 0, c3 = 0;
    uint32_t k0 = (uint32_t)seed, k1 = (uint32_t)(seed >> 32);
    for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
        uint64_t first = (uint64_t)0xD2511F53 * c0, second = (uint64_t)0xCD9E8D57 * c2;
        c0 = (uint32_t)(second >> 32) ^ c1 ^ k0;
        c1 = (uint32_t)second;
        c2 = (uint32_t)(first >> 32) ^ c3 ^ k1;
        c3 = (uint32_t)first;
    }
    random_bits bits = {(uint64_t)c1 << 32 | c0, (uint64_t)c3 << 32 | c2};
    return bits;
}

/* In [0, 1), with only the digits that the result's dtype has, so that it never rounds up to 1. */
SCALAR double random_uniform(uint64_t bits, int digits) {
    uint64_t kept = bits & ~(uint64_t)0
                               << (64 - digits); /* in two parts, as most vectors convert only 32 bits */
    return (int32_t)(kept >> 33) * 0x1p-31 + (int32_t)(kept >> 11 & 0x3FFFFF) * 0x1p-53;
}

/* By the Box-Muller transform. */
SCALAR double random_normal(random_bits bits) {
    return sqrt(-2 * log(1 - random_uniform(bits.low, 53))) * cos(2 * M_PI * random_uniform(bits.high, 53));
}

/* From 0 to `largest`. All 128 bits are scaled, so the bias is under 2^-64. */
SCALAR uint64_t random_up_to(random_bits bits, uint64_t largest) {
    __uint128_t count = (__uint128_t)largest + 1;
    return (uint64_t)((bits.low * count + (bits.high * count >> 64)) >> 64);
}

#endif
