/* Sums so far. The lines are laid end to end. */
#include "lines.cuh"
#include "prefix.cuh"

namespace {

template <class T>
__global__ void gather_lines(T *numbers, uint32_t *line_of, elements x, IN_PLACE lines all) {
    FOR_EACH(i, all.layout.count) {
        int64_t line = i;
        all.length.split(line);
        numbers[i] = (T)x.load<wide<T>>(all.layout.offset(i));
        line_of[i] = (uint32_t)line;
    }
}

template <class T> __global__ void scatter_lines(elements out, const T *numbers, IN_PLACE lines all) {
    FOR_EACH(i, all.layout.count) {
        int64_t offsets[2];
        all.layout.locate(i, offsets);
        out.store(offsets[1], (wide<T>)numbers[i]);
    }
}

template <class T> moth_status sum_lines(const job &on) {
    lines all = lines_along(on, on.args[1].integer);
    int64_t count = all.layout.count;
    T *numbers;
    uint32_t *line_of;
    MOTH_TRY(on.scratch(count, &numbers));
    MOTH_TRY(on.scratch(count, &line_of));
    MOTH_TRY(on.launch_over(count, gather_lines<T>, numbers, line_of, elements_of(on.tensor(0)), all));
    MOTH_TRY(sum_so_far(on, numbers, count, line_of));
    return on.launch_over(count, scatter_lines<T>, elements_of(on.result()), numbers, all);
}

moth_status cumsum(const job &on) {
    if (on.result()->numel == 0)
        return MOTH_OK;
    return moth_dtype_is_float(on.result()->dtype) ? sum_lines<double>(on) : sum_lines<uint64_t>(on);
}

} // namespace

const moth_kernel_options cuda_cumsum_kernels[] = {KERNEL("cumsum", cumsum), {}};
