#include "prefix.cuh"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

moth_status make_pairs(const job &on, int64_t count, pairs *made) {
    made->count = count;
    MOTH_TRY(on.scratch(count, &made->keys));
    return on.scratch(count, &made->values);
}

moth_status sort_pairs(const job &on, pairs *list, int bits) {
    if (list->count < 2 || bits == 0)
        return MOTH_OK;
    pairs from = *list;
    MOTH_TRY(make_pairs(on, from.count, list));
    return on.run_cub([&](void *storage, size_t &bytes) {
        return cub::DeviceRadixSort::SortPairs(storage, bytes, from.keys, list->keys, from.values,
                                               list->values, from.count, 0, bits, on.stream());
    });
}

moth_status sum_so_far(const job &on, uint64_t *numbers, int64_t count) {
    return on.run_cub([&](void *storage, size_t &bytes) {
        return cub::DeviceScan::InclusiveSum(storage, bytes, numbers, numbers, count, on.stream());
    });
}

namespace {

struct same_line {
    __host__ __device__ bool operator()(uint32_t a, uint32_t b) const {
        return a == b;
    }
};

template <class T> moth_status sum_lines(const job &on, T *numbers, int64_t count, const uint32_t *lines) {
    return on.run_cub([&](void *storage, size_t &bytes) {
        return cub::DeviceScan::InclusiveSumByKey(storage, bytes, lines, numbers, numbers, count, same_line(),
                                                  on.stream());
    });
}

} // namespace

moth_status sum_so_far(const job &on, uint64_t *numbers, int64_t count, const uint32_t *lines) {
    return sum_lines(on, numbers, count, lines);
}

moth_status sum_so_far(const job &on, double *numbers, int64_t count, const uint32_t *lines) {
    return sum_lines(on, numbers, count, lines);
}
