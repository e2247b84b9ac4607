/* libmoth_fft.so: pocketfft behind one C function. It is a file of its own, so that a host which takes no
 * Fourier transform needs neither its code nor the C++ library. */
#include "common/fourier.h"

#ifdef __MINGW32__ /* which may have no std::mutex to guard the cache of plans */
#define POCKETFFT_CACHE_SIZE 0
#endif
#define POCKETFFT_NO_MULTITHREADING
#include <pocketfft_hdronly.h>

namespace {

template <typename T> void transform(const fourier_block &block) {
    using complex = std::complex<T>;
    const pocketfft::shape_t shape{size_t(block.outer), size_t(block.n), size_t(block.inner)};
    const pocketfft::stride_t in_steps(block.in_steps, block.in_steps + 3);
    const pocketfft::stride_t out_steps(block.out_steps, block.out_steps + 3);
    const auto *in = reinterpret_cast<const complex *>(block.in);
    auto *out = reinterpret_cast<complex *>(block.out);
    const T scale = T(block.scale);
    if (block.from_real)
        pocketfft::r2c(shape, in_steps, out_steps, 1, true, reinterpret_cast<const T *>(in), out, scale);
    else if (block.to_real)
        pocketfft::c2r(shape, in_steps, out_steps, 1, false, in, reinterpret_cast<T *>(out), scale);
    else
        pocketfft::c2c(shape, in_steps, out_steps, {1}, !block.is_inverse, in, out, scale);
}

} // namespace

extern "C" MOTH_EXPORT bool moth_fourier_1(const fourier_block *block) {
    try {
        (block->dtype == MOTH_FLOAT32 ? transform<float> : transform<double>)(*block);
        return true;
    } catch (const std::exception &) {
        return false;
    }
}
