/* Reading and writing by index tensors. If an index is bad, a read gives zeros and a write does nothing. */
#include "common/selection.h"
#include "copy.cuh"
#include "cuda/runtime/strided.cuh"
#include "prefix.cuh"

namespace {

struct index_walk {
    elements positions;
    strided<2> layout; /* through the index tensor, and through x apart from the indices */
    int64_t size, stride;
};

/* The first index starts the table, and each further one adds to it. Without any, `positions` has no data. */
__global__ void add_index(uint64_t *offsets, IN_PLACE index_walk index, bool is_first,
                          IN_PLACE element_check check) {
    FOR_EACH(run, index.layout.count) {
        int64_t at[2];
        index.layout.locate(run, at);
        int64_t position = index.positions.data ? index.positions.load<int64_t>(at[0]) : 1;
        bool is_bad = position == 0 || position > index.size || position < -index.size;
        if (is_bad)
            check.raise(position);
        offsets[run] = (is_first ? at[1] : offsets[run]) + (is_bad         ? 0
                                                            : position > 0 ? position - 1
                                                                           : position + index.size) *
                                                               index.stride;
    }
}

moth_status tabulate(const job &on, const selection &self, uint64_t *offsets, verdict *outcome) {
    element_check check = on.start_check(BAD_INDEX);
    *outcome = check;
    for (int i = 0; i == 0 || i < self.index_count; i++) {
        const index_tensor &index = self.indices[i];
        index_walk walk = {elements_of(index.tensor),
                           {},
                           index.tensor ? size_at(self.x, index.dim) : 1,
                           stride_at(self.x, index.dim)};
        for (int d = self.run_dims - 1; d >= 0; d--)
            walk.layout.add_outer(self.shape[d], {index.strides[d], self.strides[d]});
        check.report.dim = index.dim;
        check.report.size = walk.size;
        MOTH_TRY(on.launch_over(self.runs, add_index, offsets, walk, i == 0, check));
    }
    return on.end_check(check);
}

/* Bits stands for 2^pack_bits elements. */
template <class Bits>
__global__ void take_runs(Bits *out, const Bits *x, const uint64_t *offsets, int pack_bits, divisor width,
                          int64_t count, verdict indices) {
    bool has_failed = indices.has_failed();
    FOR_EACH(i, count) {
        int64_t run = i, within = width.split(run);
        out[i] = has_failed ? Bits{} : x[(offsets[run] >> pack_bits) + within];
    }
}

moth_status take(const job &on, const selection &self) {
    uint64_t *offsets;
    verdict indices;
    MOTH_TRY(on.scratch(self.runs, &offsets));
    MOTH_TRY(tabulate(on, self, offsets, &indices));
    const moth_tensor *out = on.result();
    auto take_by = [&](auto bits) {
        using Bits = decltype(bits);
        int each = (int)sizeof bits / size_of(out->dtype);
        return on.launch_over(out->numel / each, take_runs<Bits>, (Bits *)out->data,
                              (const Bits *)self.x->data, offsets, __builtin_ctz(each),
                              divisor(self.width / each), out->numel / each, indices);
    };
    bool has_packs =
        self.x->contiguous && is_aligned(self.x->data, 16) && self.width * size_of(out->dtype) % 16 == 0;
    return has_packs ? take_by(pack<uint32_t>{}) : with_bits(out->dtype, take_by);
}

__global__ void number_runs(pairs runs) {
    FOR_EACH(i, runs.count) {
        runs.values[i] = i;
    }
}

/* The runs are sorted by their offsets. Of those with the same one, the last is written. */
template <class Bits>
__global__ void put_runs(Bits *out, const Bits *values, pairs runs, divisor width, verdict indices) {
    int64_t count = indices.has_failed() ? 0 : runs.count * width.size;
    FOR_EACH(i, count) {
        int64_t run = i, within = width.split(run);
        if (run + 1 == runs.count || runs.keys[run + 1] != runs.keys[run])
            out[runs.keys[run] + within] = values[runs.values[run] * width.size + within];
    }
}

/* Here the thread of the first adds them all up in order, so the result is the same in every run of a
 * program. */
template <class T>
__global__ void add_runs(elements out, elements values, pairs runs, divisor width, verdict indices) {
    int64_t count = indices.has_failed() ? 0 : runs.count * width.size;
    FOR_EACH(i, count) {
        int64_t run = i, within = width.split(run);
        uint64_t offset = runs.keys[run];
        if (run > 0 && runs.keys[run - 1] == offset)
            continue;
        T total = out.load<T>((int64_t)offset + within);
        for (; run < runs.count && runs.keys[run] == offset; run++)
            total += values.load<T>(runs.values[run] * width.size + within);
        out.store((int64_t)offset + within, total);
    }
}

/* The values, contiguous in the selection's shape. A source that is larger than that gives its leading
 * corner. */
moth_status dense_values(const job &on, const selection &self, const moth_value &values, moth_tensor *dense) {
    if (values.kind != MOTH_KIND_TENSOR) {
        MOTH_TRY(on.scratch(self.x->dtype, self.ndim, self.shape, dense));
        return assign(on, dense, values);
    }
    int64_t strides[MOTH_MAX_DIMS];
    for (int d = 0; d < self.ndim; d++)
        strides[d] = stride_along(values.tensor, d, self.ndim);
    *dense = view_of(values.tensor, self.ndim, self.shape, strides);
    return make_dense(on, dense, dense->dtype, dense);
}

/* `self` selects from the result. */
moth_status put(const job &on, const selection &self, const moth_value &values, bool accumulate) {
    const moth_tensor *out = self.x;
    int64_t count = self.runs * self.width, reach = 1;
    for (int d = 0; d < out->ndim; d++)
        reach += (out->shape[d] - 1) * out->strides[d];
    pairs runs;
    verdict indices;
    moth_tensor dense;
    MOTH_TRY(make_pairs(on, self.runs, &runs));
    MOTH_TRY(tabulate(on, self, runs.keys, &indices));
    MOTH_TRY(dense_values(on, self, values, &dense));
    if (out != on.tensor(0))
        MOTH_TRY(assign(on, out, on.args[0]));
    if (count == 0)
        return MOTH_OK;
    MOTH_TRY(on.launch_over(runs.count, number_runs, runs));
    MOTH_TRY(sort_pairs(on, &runs, bits_below(reach)));
    if (accumulate) {
        return with_computing(out->dtype, [&](auto x) {
            return on.launch_over(count, add_runs<wrapping<decltype(x)>>, elements_of(out),
                                  elements_of(&dense), runs, divisor(self.width), indices);
        });
    }
    return with_bits(out->dtype, [&](auto bits) {
        using Bits = decltype(bits);
        return on.launch_over(count, put_runs<Bits>, (Bits *)out->data, (const Bits *)dense.data, runs,
                              divisor(self.width), indices);
    });
}

moth_status index_read(const job &on) {
    return take(on, select_by_list(on.args, on.tensor(0)));
}

template <bool Elementwise> moth_status take_along(const job &on) {
    return take(on, select_along(on.args, on.tensor(0), Elementwise));
}

moth_status index_put(const job &on) {
    return put(on, select_by_list(on.args, on.result()), on.args[2], on.args[3].boolean);
}

template <bool Elementwise, bool Accumulate> moth_status put_along(const job &on) {
    return put(on, select_along(on.args, on.result(), Elementwise), on.args[3], Accumulate);
}

__global__ void flag_nonzero(uint64_t *flags, elements x, IN_PLACE strided<1> layout) {
    FOR_EACH(i, layout.count) {
        flags[i] = x.load<boolean>(layout.offset(i)).bits != 0;
    }
}

struct sizes {
    int ndim;
    divisor of[MOTH_MAX_DIMS];
};

__global__ void store_positions(int64_t *rows, const uint64_t *so_far, int64_t count, IN_PLACE sizes shape) {
    FOR_EACH(i, count) {
        uint64_t row = i > 0 ? so_far[i - 1] : 0;
        int64_t rest = i;
        for (int d = shape.ndim - 1; d >= 0 && so_far[i] != row; d--)
            rows[row * shape.ndim + d] = shape.of[d].split(rest) + 1;
    }
}

moth_status nonzero(const job &on) {
    const moth_tensor *x = on.tensor(0);
    uint64_t *so_far = nullptr;
    int64_t &found = on.device.mail->element = 0;
    if (x->numel > 0) {
        MOTH_TRY(on.scratch(x->numel, &so_far));
        MOTH_TRY(on.launch_over(x->numel, flag_nonzero, so_far, elements_of(x), strided_of(x)));
        MOTH_TRY(sum_so_far(on, so_far, x->numel));
        MOTH_TRY(on.check(cudaMemcpyAsync(&found, so_far + x->numel - 1, sizeof found, cudaMemcpyDeviceToHost,
                                          on.stream())));
        MOTH_TRY(on.wait());
    }
    const int64_t rows[] = {found, x->ndim};
    MOTH_TRY(moth_call_output(on.call, 0, MOTH_INT64, 2, rows));
    sizes shape = {x->ndim};
    for (int d = 0; d < x->ndim; d++)
        shape.of[d] = divisor(x->shape[d]);
    return on.launch_over(x->numel, store_positions, (int64_t *)on.result()->data, so_far, x->numel, shape);
}

__global__ void mark_classes(int64_t *out, elements labels, IN_PLACE strided<1> layout, int64_t classes,
                             IN_PLACE element_check check) {
    FOR_EACH(i, layout.count) {
        auto label = labels.load<int64_t>(layout.offset(i));
        if (label < 1 || label > classes)
            check.raise(label);
        else
            out[i * classes + label - 1] = 1;
    }
}

moth_status one_hot(const job &on) {
    const moth_tensor *x = on.tensor(0), *out = on.result();
    int64_t classes = on.args[1].integer;
    element_check check = on.start_check(BAD_CLASS, classes);
    MOTH_TRY(assign(on, out, value_of(0.0)));
    MOTH_TRY(on.launch_over(x->numel, mark_classes, (int64_t *)out->data, elements_of(x), strided_of(x),
                            classes, check));
    return on.end_check(check);
}

} // namespace

const moth_kernel_options cuda_index_kernels[] = {
    KERNEL("index", index_read),
    KERNEL("index_select", take_along<false>),
    KERNEL("gather", take_along<true>),
    KERNEL("index_put", index_put),
    KERNEL("index_add", put_along<false, true>),
    KERNEL("scatter", put_along<true, false>),
    KERNEL("scatter_add", put_along<true, true>),
    KERNEL("nonzero", nonzero),
    KERNEL("one_hot", one_hot),
    {},
};
