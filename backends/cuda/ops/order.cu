/* Ops that run along one dimension in order: sums so far, and sorting. The lines are laid end to end. */
#include "cuda/runtime/strided.cuh"
#include "prefix.cuh"

namespace {

/* The input and the result, walked line by line. */
struct lines {
    strided<2> layout;
    divisor length;
};

lines lines_along(const job &on) {
    const moth_tensor *x = on.tensor(0), *out = on.result();
    int dim = moth_dim_offset(on.args[1].integer, x->ndim);
    lines self = {{}, divisor(x->ndim ? x->shape[dim] : 1)};
    if (x->ndim)
        self.layout.add_outer(x->shape[dim], {x->strides[dim], out->strides[dim]});
    for (int d = x->ndim - 1; d >= 0; d--) {
        if (d != dim)
            self.layout.add_outer(x->shape[d], {x->strides[d], out->strides[d]});
    }
    return self;
}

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
    lines all = lines_along(on);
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

/* An unsigned number in the order of the element. NaN is the largest, and -0 equals 0. */
template <class Key, class Real> __device__ Key key_of_float(Real x) {
    constexpr Key SIGN = (Key)1 << (8 * sizeof(Key) - 1);
    Key bits;
    memcpy(&bits, &x, sizeof bits);
    return is_nan(x) ? ~(Key)0 : bits & SIGN ? SIGN - (bits & ~SIGN) : SIGN + bits;
}

/* Of a dtype of up to 4 bytes, the key has 32 bits. */
__device__ uint64_t key_of(elements x, int64_t offset) {
    if (x.dtype == MOTH_FLOAT64)
        return key_of_float<uint64_t>(x.load<double>(offset));
    if (x.dtype > MOTH_INT64)
        return key_of_float<uint32_t>(x.load<float>(offset));
    return (uint64_t)x.load<int64_t>(offset) +
           (x.dtype == MOTH_INT64 ? UINT64_C(1) << 63 : UINT64_C(1) << 31);
}

/* With `with_line`, the number of the line stands above a 32-bit key. */
__global__ void list_elements(pairs list, elements x, IN_PLACE lines all, uint64_t invert, bool with_line) {
    FOR_EACH(i, list.count) {
        int64_t line = i;
        all.length.split(line);
        list.keys[i] = (key_of(x, all.layout.offset(i)) ^ invert) | (with_line ? (uint64_t)line << 32 : 0);
        list.values[i] = i;
    }
}

__global__ void key_by_line(pairs list, divisor length) {
    FOR_EACH(i, list.count) {
        int64_t line = list.values[i];
        length.split(line);
        list.keys[i] = (uint64_t)line;
    }
}

template <class Bits>
__global__ void store_sorted(Bits *values, int64_t *indices, const Bits *x, pairs list, IN_PLACE lines all) {
    FOR_EACH(i, list.count) {
        int64_t offsets[2], position = list.values[i];
        all.layout.locate(i, offsets);
        values[offsets[1]] = x[all.layout.offset(position)];
        indices[offsets[1]] = all.length.split(position) + 1;
    }
}

/* All lines are sorted as one list: by element, and then, as the sort is stable, by line. */
moth_status sort(const job &on) {
    const moth_tensor *x = on.tensor(0);
    if (x->numel == 0)
        return MOTH_OK;
    lines all = lines_along(on);
    int key_bits = size_of(x->dtype) == 8 ? 64 : 32, line_bits = bits_below(x->numel / all.length.size);
    bool at_once = key_bits + line_bits <= 64;
    uint64_t invert = on.args[2].boolean ? UINT64_MAX >> (64 - key_bits) : 0;
    pairs list;
    MOTH_TRY(make_pairs(on, x->numel, &list));
    MOTH_TRY(on.launch_over(list.count, list_elements, list, elements_of(x), all, invert, at_once));
    MOTH_TRY(sort_pairs(on, &list, key_bits + (at_once ? line_bits : 0)));
    if (!at_once) {
        MOTH_TRY(on.launch_over(list.count, key_by_line, list, all.length));
        MOTH_TRY(sort_pairs(on, &list, line_bits));
    }
    return with_bits(x->dtype, [&](auto bits) {
        using Bits = decltype(bits);
        return on.launch_over(list.count, store_sorted<Bits>, (Bits *)on.result(0)->data,
                              (int64_t *)on.result(1)->data, (const Bits *)x->data, list, all);
    });
}

} // namespace

const moth_kernel_options cuda_order_kernels[] = {KERNEL("cumsum", cumsum), KERNEL("sort", sort), {}};
