#include "far_angle.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

/* 2 / pi, with one word before the point. */
static const uint64_t DIGITS[] = {
    /* clang-format off */
    0, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561, 0xb7246e3a424dd2e0,
    0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4,
    0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
    0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab
    /* clang-format on */
};

static __uint128_t word_from(int bit) {
    return (uint64_t)(((__uint128_t)DIGITS[bit / 64] << 64 | DIGITS[bit / 64 + 1]) >> (64 - bit % 64));
}

double far_angle(double x, unsigned *quarters) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    uint64_t whole = (bits & (UINT64_MAX >> 12)) | UINT64_C(1) << 52;
    /* x is whole * 2^exponent. The digits before `first` give only full turns. */
    int exponent = (int)(bits >> 52) - 1075, first = exponent + 62;
    __uint128_t turns = (whole * word_from(first) << 64) + whole * word_from(first + 64) +
                        (whole * word_from(first + 128) >> 64);
    __uint128_t rest = turns << 2, is_negative = rest >> 127, size = is_negative ? -rest : rest;
    *quarters = (unsigned)((turns >> 126) + is_negative);
    double fraction = (double)(uint64_t)(size >> 64) * 0x1p-64 + (double)(uint64_t)size * 0x1p-128;
    return isinf(x) ? (double)NAN : fraction * (is_negative ? -M_PI_2 : M_PI_2);
}
