/* Ranges and random tensors. */
#include "common/sequence.h"
#include "prefix.cuh"

namespace {

/* random_normal in float32, as most GPUs are far slower in float64. */
__device__ float narrow_normal(random_bits bits) {
    float small = (float)bits.low * 0x1p-64F, rest = (float)((~bits.low >> 11) + 1) * 0x1p-53F;
    return sqrtf(-2 * (small < 0.25F ? log1pf(-small) : logf(rest))) *
           cosf((float)(int32_t)(bits.high >> 32) * (float)(M_PI * 0x1p-31));
}

template <sequence_kind Kind, bool IsNarrow> __global__ void store_terms(elements out, sequence terms) {
    terms.kind = Kind;
    FOR_EACH(i, terms.count) {
        uint64_t drawn = terms.start + (uint64_t)i;
        if (IsNarrow && Kind == SEQUENCE_RANDN)
            out.store(i, narrow_normal(philox(terms.seed, drawn)));
        else if (IsNarrow)
            out.store(i,
                      (float)((uint32_t)(philox(terms.seed, drawn).low >> 32) & ~0U << (32 - terms.digits)) *
                          0x1p-32F);
        else if (Kind == SEQUENCE_RANDN)
            out.store(i, random_normal(philox(terms.seed, drawn)));
        else if (Kind == SEQUENCE_RAND)
            out.store(i, random_uniform(philox(terms.seed, drawn).low, terms.digits));
        else if (terms.whole)
            out.store(i, sequence_at(&terms, i).integer);
        else
            out.store(i, sequence_at(&terms, i).real);
    }
}

template <sequence_kind Kind> moth_status generate(const job &on) {
    constexpr bool MAY_BE_NARROW = Kind == SEQUENCE_RAND || Kind == SEQUENCE_RANDN;
    const moth_tensor *out = on.result();
    auto kernel = out->dtype == MOTH_FLOAT64 ? store_terms<Kind, false> : store_terms<Kind, MAY_BE_NARROW>;
    return on.launch_over(divide_up(out->numel, out->numel > 1 << 20 ? 4 : 1), kernel, elements_of(out),
                          sequence_of(on.call, Kind));
}

__global__ void list_steps(pairs steps, uint64_t seed, uint64_t start) {
    FOR_EACH(i, steps.count) {
        steps.keys[i] = (uint64_t)shuffle_place(seed, start, i);
        steps.values[i] = i;
    }
}

/* The last step before `limit` that chose `place`, or -1. The steps are sorted by place, and then in order.
 */
__device__ int64_t last_step_at(const pairs &steps, int64_t place, int64_t limit) {
    int64_t low = 0, high = steps.count;
    while (low < high) {
        int64_t middle = (low + high) / 2, chosen = (int64_t)steps.keys[middle];
        if (chosen < place || (chosen == place && steps.values[middle] < limit))
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 && (int64_t)steps.keys[low - 1] == place ? steps.values[low - 1] : -1;
}

/* The CPU's shuffle, read backwards. A place holds the number of the last step that chose it. If none did, it
 * holds what its own step moved there, and that is the same question about an earlier place and time. */
__global__ void trace_shuffle(elements out, pairs steps, uint64_t seed, uint64_t start) {
    FOR_EACH(i, steps.count) {
        int64_t place = i, limit = steps.count, step;
        while ((step = last_step_at(steps, place, limit)) < 0) {
            limit = place;
            place = shuffle_place(seed, start, place);
        }
        out.store(i, step + 1);
    }
}

moth_status randperm(const job &on) {
    pairs steps;
    MOTH_TRY(make_pairs(on, on.result()->numel, &steps));
    uint64_t seed, start = moth_call_random(on.call, steps.count, &seed);
    MOTH_TRY(on.launch_over(steps.count, list_steps, steps, seed, start));
    MOTH_TRY(sort_pairs(on, &steps, bits_below(steps.count)));
    return on.launch_over(steps.count, trace_shuffle, elements_of(on.result()), steps, seed, start);
}

} // namespace

const moth_kernel_options cuda_make_kernels[] = {
    KERNEL("range", generate<SEQUENCE_RANGE>),
    KERNEL("linspace", generate<SEQUENCE_LINSPACE>),
    KERNEL("rand", generate<SEQUENCE_RAND>),
    KERNEL("randn", generate<SEQUENCE_RANDN>),
    KERNEL("randint", generate<SEQUENCE_RANDINT>),
    KERNEL("randperm", randperm),
    {},
};
