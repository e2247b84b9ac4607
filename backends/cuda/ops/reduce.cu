/* Reductions. The input is read as a matrix: a row for each result if its reduced dimensions lie innermost in
 * memory, and otherwise a column for each. Where results are too few to fill the GPU, each is split into
 * pieces, which a second kernel joins. There are no atomics, so a result is the same in every run. */
#include "copy.cuh"
#include "cuda/runtime/strided.cuh"
#include "cuda/runtime/warp.cuh"
#include "folds.cuh"

namespace {

enum { LOADS = 4 /* that a thread has under way at once */, BLOCKS_PER_PROCESSOR = 8, MAX_PIECES = 2048 };

struct reduction {
    const void *data;
    strided<2> kept; /* through the input and the result */
    strided<1> reduced;
    outputs out;
    void *partials; /* pieces by results, if there are several pieces */
    int64_t pieces;
    int width;   /* threads side by side along the contiguous direction */
    bool packed; /* and whether each takes a pack there */
};

template <class Fold>
__device__ void deliver(const reduction &work, int64_t result, typename Fold::total total, bool is_last) {
    int64_t offsets[2];
    work.kept.locate(result, offsets);
    if (is_last)
        Fold::store(work.out, offsets[1], total);
    else
        ((typename Fold::total *)work.partials)[blockIdx.y * work.kept.count + result] = total;
}

/* Folds the packs numbered `first`, `first + step` and so on. Along a row, a pack is N elements of one
 * result; down columns, it is one element of each of N. */
template <class Fold, class S, int N, int Totals>
__device__ void fold_packs(typename Fold::total (&totals)[Totals], const S *x, const strided<1> &reduced,
                           int64_t first, int64_t step) {
    constexpr int ALONG = N / Totals;
    auto fold = [&](const pack<S, N> &taken, int64_t position) {
#pragma unroll
        for (int j = 0; j < N; j++)
            totals[j % Totals] =
                Fold::join(totals[j % Totals],
                           Fold::of(convert<typename Fold::element>(taken.at[j]), position + j % ALONG));
    };
    int64_t i = first, count = reduced.count / ALONG, stride = reduced.strides[0][0] * ALONG;
    for (; Fold::template is_common<S> && reduced.ndim == 1 && i + (LOADS - 1) * step < count;
         i += LOADS * step) {
        pack<S, N> taken[LOADS];
#pragma unroll
        for (int k = 0; k < LOADS; k++)
            taken[k] = *(const pack<S, N> *)(x + (i + k * step) * stride);
#pragma unroll
        for (int k = 0; k < LOADS; k++)
            fold(taken[k], (i + k * step) * ALONG);
    }
#pragma unroll 1
    for (; i < count; i += step) {
        pack<S, N> taken = *(const pack<S, N> *)(x + reduced.offset(i * ALONG));
        fold(taken, i * ALONG);
    }
}

/* Elements in a pack. More would take more registers and code than they save in loads. A fold that is seldom
 * used on a type takes single elements, as its kernels are then far quicker to compile. */
template <class Fold, class S> constexpr int PACK = !Fold::template is_common<S> ? 1 : sizeof(S) == 8 ? 2 : 4;

template <class Fold, class S> __global__ void __launch_bounds__(THREADS) fold_rows(IN_PLACE reduction work) {
    int at_once = THREADS / work.width, lane = (int)threadIdx.x % work.width;
    int64_t first = (int64_t)blockIdx.y * work.width + lane, step = work.pieces * work.width;
    for (int64_t top = (int64_t)blockIdx.x * at_once; top < work.kept.count;
         top += (int64_t)gridDim.x * at_once) {
        int64_t row = top + threadIdx.x / work.width, length = work.reduced.count;
        typename Fold::total total[1] = {Fold::empty()};
        if (row < work.kept.count) {
            const S *x = (const S *)work.data + work.kept.offset(row);
            if (Fold::template is_common<S> && work.packed)
                fold_packs<Fold, S, PACK<Fold, S>>(total, x, work.reduced, first, step);
            int64_t done = work.packed ? length - length % PACK<Fold, S> : 0;
            fold_packs<Fold, S, 1>(total, x, work.reduced, done + first, step);
        }
        total[0] = join_group(total[0], work.width, [](auto a, auto b) { return Fold::join(a, b); });
        if (row < work.kept.count && lane == 0)
            deliver<Fold>(work, row, total[0], work.pieces == 1);
    }
}

template <class Fold, class S>
__global__ void __launch_bounds__(THREADS) fold_columns(IN_PLACE reduction work) {
    __shared__ typename Fold::total shared[PACK<Fold, S>][THREADS];
    int each = work.packed ? PACK<Fold, S> : 1, depth = THREADS / work.width, across = work.width * each;
    int64_t first = (int64_t)blockIdx.y * depth + threadIdx.x / work.width, step = work.pieces * depth;
    for (int64_t left = (int64_t)blockIdx.x * across; left < work.kept.count;
         left += (int64_t)gridDim.x * across) {
        int64_t column = left + (int64_t)(threadIdx.x % work.width) * each;
        typename Fold::total totals[PACK<Fold, S>], single[1] = {Fold::empty()};
        for (auto &total : totals)
            total = Fold::empty();
        if (column < work.kept.count) {
            const S *x = (const S *)work.data + work.kept.offset(column);
            if (Fold::template is_common<S> && work.packed)
                fold_packs<Fold, S, PACK<Fold, S>>(totals, x, work.reduced, first, step);
            else
                fold_packs<Fold, S, 1>(single, x, work.reduced, first, step);
        }
        for (int j = 0; j < PACK<Fold, S>; j++)
            shared[j][threadIdx.x] = work.packed ? totals[j] : single[0];
        __syncthreads();
        int own = (int)threadIdx.x;
        if (own < across && left + own < work.kept.count) {
            auto total = Fold::empty();
#pragma unroll 1
            for (int from = own / each; from < THREADS; from += work.width)
                total = Fold::join(total, shared[own % each][from]);
            deliver<Fold>(work, left + own, total, work.pieces == 1);
        }
        __syncthreads();
    }
}

template <class Fold> __global__ void join_pieces(IN_PLACE reduction work) {
    int64_t result = ((int64_t)blockIdx.x * THREADS + threadIdx.x) / work.width;
    int lane = (int)threadIdx.x % work.width;
    auto total = Fold::empty();
    for (int64_t piece = lane; piece < work.pieces && result < work.kept.count; piece += work.width)
        total = Fold::join(total,
                           ((const typename Fold::total *)work.partials)[piece * work.kept.count + result]);
    total = join_group(total, work.width, [](auto a, auto b) { return Fold::join(a, b); });
    if (result < work.kept.count && lane == 0)
        deliver<Fold>(work, result, total, true);
}

/* `in_order`: an element's position must be that of its indices. Says whether the results are rows. */
bool arrange(const moth_tensor *x, const moth_value &dims, bool in_order, reduction *work) {
    int order[MOTH_MAX_DIMS];
    int64_t out_strides[MOTH_MAX_DIMS], results = 1;
    unsigned reduced = reduced_dims(&dims, x->ndim);
    memory_order(x, order);
    for (int d = x->ndim - 1; d >= 0; d--) {
        out_strides[d] = results;
        results *= reduced >> d & 1 ? 1 : x->shape[d];
    }
    for (int i = x->ndim - 1; i >= 0; i--) {
        int d = order[i], gone = in_order ? i : d;
        if (!(reduced >> d & 1))
            work->kept.add_outer(x->shape[d], {x->strides[d], out_strides[d]});
        if (reduced >> gone & 1)
            work->reduced.add_outer(x->shape[gone], {x->strides[gone]});
    }
    return results == 1 ||
           (work->reduced.count > 1 && work->reduced.strides[0][0] <= work->kept.strides[0][0]);
}

template <int N> bool are_multiples(const strided<N> &layout, int of) {
    bool all = true;
    for (int d = 0; d < layout.ndim; d++)
        all &= layout.strides[d][0] % of == 0;
    return all;
}

enum finish { PLAIN, AVERAGED, WITH_INDICES };

/* The kernels of one fold and dtype. */
struct folding {
    void (*rows)(reduction), (*columns)(reduction), (*join)(reduction);
    int pack_size, total_bytes;
};

moth_status run(const job &on, const moth_tensor *x, const folding &fold, finish how) {
    bool is_search = how == WITH_INDICES;
    reduction work = {x->data};
    bool by_rows = arrange(x, on.args[1], is_search, &work);
    int64_t results = work.kept.count, length = work.reduced.count;
    if (results == 0)
        return MOTH_OK;
    work.out = {elements_of(on.result()), is_search ? (int64_t *)on.result(1)->data : nullptr,
                how == AVERAGED ? (double)length : 1};
    int n = fold.pack_size;
    work.packed = n > 1 && is_aligned(x->data, (int64_t)n * size_of(x->dtype)) &&
                  (by_rows ? work.reduced.has_packs(0, n) && are_multiples(work.kept, n)
                           : work.kept.has_packs(0, n) && results % n == 0 && are_multiples(work.reduced, n));
    int each = work.packed ? n : 1;
    work.width = by_rows ? group_width(length / each / LOADS, THREADS) : group_width(results / each, WARP);
    int64_t across = by_rows ? THREADS / work.width : work.width * each,
            along = by_rows ? work.width * each : THREADS / work.width;
    int64_t blocks = divide_up(results, across),
            room = (int64_t)on.device.multiprocessors * BLOCKS_PER_PROCESSOR;
    work.pieces = larger(1, smaller(smaller(room / blocks, length / (along * LOADS * 2)), MAX_PIECES));
    if (work.pieces > 1)
        MOTH_TRY(moth_call_device_scratch(on.call, on.place, work.pieces * results, fold.total_bytes,
                                          &work.partials));
    MOTH_TRY(on.launch(by_rows ? fold.rows : fold.columns, dim3(on.blocks_for(blocks), (unsigned)work.pieces),
                       THREADS, work));
    if (work.pieces == 1)
        return MOTH_OK;
    work.width = group_width(work.pieces / 2, THREADS);
    return on.launch(fold.join, (unsigned)divide_up(results * work.width, THREADS), THREADS, work);
}

template <template <class> class Fold> folding folding_of(moth_dtype dtype) {
    return with_dtype(dtype, [](auto x) {
        using S = decltype(x);
        using F = Fold<S>;
        return folding{fold_rows<F, S>, fold_columns<F, S>, join_pieces<F>, PACK<F, S>,
                       sizeof(typename F::total)};
    });
}

/* The elements of a sum or a product take the result's dtype first, where that could change them. */
template <template <class> class Fold, finish How = PLAIN> moth_status accumulate(const job &on) {
    moth_tensor x = *on.tensor(0);
    moth_dtype dtype = on.result()->dtype;
    if (moth_dtype_is_float(dtype) != moth_dtype_is_float(x.dtype) ||
        (x.dtype == MOTH_FLOAT64 && dtype != x.dtype))
        MOTH_TRY(make_dense(on, &x,
                            !moth_dtype_is_float(dtype) ? MOTH_INT64
                            : dtype == MOTH_FLOAT64     ? dtype
                                                        : MOTH_FLOAT32,
                            &x));
    return run(on, &x, folding_of<Fold>(x.dtype), How);
}

template <template <class> class Fold, finish How = PLAIN> moth_status compare(const job &on) {
    return run(on, on.tensor(0), folding_of<Fold>(on.tensor(0)->dtype), How);
}

} // namespace

const moth_kernel_options cuda_reduce_kernels[] = {
    KERNEL("sum", accumulate<sum_of>),
    KERNEL("mean", accumulate<sum_of, AVERAGED>),
    KERNEL("prod", accumulate<product_of>),
    KERNEL("amax", compare<largest_of>),
    KERNEL("amin", compare<smallest_of>),
    KERNEL("any", compare<any_of>),
    KERNEL("all", compare<all_of>),
    KERNEL("max", compare<largest_in, WITH_INDICES>),
    KERNEL("min", compare<smallest_in, WITH_INDICES>),
    {},
};
