/* What the CPU's kernel asks of libmoth_fft.so, which holds pocketfft. */
#ifndef MOTH_FOURIER_H
#define MOTH_FOURIER_H

#include "moth.h"

/* Transforms a block of `outer` by `n` by `inner` numbers along its middle. A complex side of a real
 * transform has n / 2 + 1 of them. */
typedef struct fourier_block {
    moth_dtype dtype; /* float32 or float64 */
    bool from_real, to_real, is_inverse;
    int64_t outer, n, inner;
    double scale;
    const char *in;
    char *out;
    int64_t in_steps[3], out_steps[3]; /* in bytes */
} fourier_block;

/* Gives false if memory ran out. The number in its name changes with the struct. */
typedef bool fourier_function(const fourier_block *block);
#define FOURIER_FUNCTION "moth_fourier_1"

#endif
