/* Ranges and random tensors. */
#include "common/sequence.h"
#include "prefix.cuh"

namespace {

__global__ void store_terms(elements out, IN_PLACE sequence terms) {
    FOR_EACH(i, terms.count) {
        term made = sequence_at(&terms, i);
        if (terms.whole)
            out.store(i, made.integer);
        else
            out.store(i, made.real);
    }
}

template <sequence_kind Kind> moth_status generate(const job &on) {
    return on.launch_over(on.result()->numel, store_terms, elements_of(on.result()),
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
