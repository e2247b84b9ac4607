/* Kernels that pass over each row of a tensor several times, and read it from memory once. */
#ifndef MOTH_ROWS_CUH
#define MOTH_ROWS_CUH

#include "cuda/runtime/strided.cuh"
#include "cuda/runtime/warp.cuh"

#include <cfloat>
#include <cinttypes>

/* The rows along one dimension of contiguous tensors. */
struct rows {
    int64_t count, length;
    divisor inner;  /* the stride along a row */
    int width_bits; /* a row has a group of 2^width_bits threads */
};

enum { MAX_ROW_THREADS = 1024 };

/* A thread's part in the work on a row of S. The group's threads take the row's packs in turn, and each holds
 * up to HELD of them in registers. The elements after those are read again by each pass. */
template <class S> class row_group {
  public:
    using T = computing<S>;
    static constexpr int PACK = pack<S>::count, HELD = std::is_same_v<S, float> ? 4 : 2;

    template <class Adjust> struct held_row {
        const S *first;
        Adjust adjust;
        T values[HELD][PACK];
    };

    /* A group past the last row must still join, so it gets an empty share of that row. */
    __device__ explicit row_group(const rows &all)
        : stride(all.inner.size), width(1 << all.width_bits), lane((int)threadIdx.x & (width - 1)) {
        int64_t own = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) >> all.width_bits;
        int64_t outer = row = smaller(own, all.count - 1);
        start = all.inner.split(outer);
        start += outer * all.length * stride;
        length = own == row ? all.length : 0;
        held_length = (int)smaller(length, (int64_t)HELD * PACK * width) & -PACK;
        leading = own == row && lane == 0;
    }

    __device__ int64_t index() const {
        return row;
    }

    /* True for one thread of each row. */
    __device__ bool leads() const {
        return leading;
    }

    /* Of the row's element `i`, in the tensor. */
    __device__ int64_t offset(int64_t i) const {
        return start + i * stride;
    }

    /* Reads the row, whose element i then counts as adjust(i, value). */
    template <class Adjust> __device__ held_row<Adjust> hold(const S *tensor, Adjust adjust) const {
        held_row<Adjust> self = {tensor + start, adjust, {}};
        if (lies_in_packs(self.first)) {
#pragma unroll
            for (int k = 0; k < HELD;
                 k++) { /* with no branch between them, the loads are all under way at once */
                pack<S> taken =
                    *(const pack<S> *)(self.first + (place_of(k) < held_length ? place_of(k) : 0));
                unrolled<PACK>([&](int j) { self.values[k][j] = convert<T>(taken.at[j]); });
            }
        } else {
            each_held(
                [&](int64_t i, int k, int j) { self.values[k][j] = convert<T>(self.first[i * stride]); });
        }
        each_held([&](int64_t i, int k, int j) { self.values[k][j] = adjust(i, self.values[k][j]); });
        return self;
    }

    __device__ auto hold(const S *tensor) const {
        return hold(tensor, [](int64_t, T value) { return value; });
    }

    /* Writes make(i, element i of each row) to the same row of `tensor`, which may be one that is held. */
    template <class Out, class Make, class... Rows>
    __device__ void write(Out *tensor, Make make, const Rows &...held) const {
        Out *first = tensor + start;
        bool packed = lies_in_packs(first);
        each_pack([&](int64_t place, int k) {
            pack<Out, PACK> made;
            unrolled<PACK>([&](int j) { made.at[j] = convert<Out>(make(place + j, held.values[k][j]...)); });
            if (packed)
                *(pack<Out, PACK> *)(first + place) = made;
            else
                unrolled<PACK>([&](int j) { first[(place + j) * stride] = made.at[j]; });
        });
        each_other([&](int64_t i) { first[i * stride] = convert<Out>(make(i, read_again(held, i)...)); });
    }

    /* Of term(i, element i of each row). Every thread of the block must call it. */
    template <class Term, class... Rows> __device__ T sum(Term term, const Rows &...held) const {
        return fold(
            0, [](T a, T b) { return a + b; }, term, held...);
    }

    /* The row's largest element, passing over NaN; at least `least`. */
    template <class Row> __device__ T largest(T least, const Row &held) const {
        return fold(
            least, [](T a, T b) { return fmax(a, b); }, [](int64_t, T x) { return x; }, held);
    }

  private:
    template <int N, class Use> __device__ static void unrolled(Use use) {
#pragma unroll
        for (int i = 0; i < N; i++)
            use(i);
    }

    __device__ int place_of(int k) const {
        return (k * width + lane) * PACK;
    }

    template <class Element> __device__ bool lies_in_packs(const Element *first) const {
        return stride == 1 && held_length > 0 && (uintptr_t)first % sizeof(pack<Element, PACK>) == 0;
    }

    template <class Use> __device__ void each_pack(Use use) const {
        unrolled<HELD>([&](int k) {
            if (place_of(k) < held_length)
                use(place_of(k), k);
        });
    }

    template <class Use> __device__ void each_held(Use use) const {
        each_pack([&](int64_t place, int k) { unrolled<PACK>([&](int j) { use(place + j, k, j); }); });
    }

    template <class Use> __device__ void each_other(Use use) const {
#pragma unroll 4
        for (int64_t i = held_length + lane; i < length; i += width)
            use(i);
    }

    template <class Row> __device__ T read_again(const Row &held, int64_t i) const {
        return held.adjust(i, convert<T>(held.first[i * stride]));
    }

    template <class Join, class Term, class... Rows>
    __device__ T fold(T total, Join join, Term term, const Rows &...held) const {
        each_held([&](int64_t i, int k, int j) { total = join(total, term(i, held.values[k][j]...)); });
        each_other([&](int64_t i) { total = join(total, term(i, read_again(held, i)...)); });
        return join_group(total, width, join);
    }

    int64_t row, start, length, stride;
    int width, lane, held_length;
    bool leading;
};

/* The softmax of an element x is exp(x - top) / total. For a row of -infinity alone, the total is 0. */
template <class T> struct softmax_terms { T top, total; };

template <class S, class Row> __device__ auto softmax_terms_of(const row_group<S> &group, const Row &held) {
    using T = computing<S>;
    T top = group.largest((T)(sizeof(T) == sizeof(float) ? -FLT_MAX : -DBL_MAX), held);
    return softmax_terms<T>{top, group.sum([&](int64_t, T x) { return exp(x - top); }, held)};
}

/* Along dimension `dim`, counted from 0. A 0-d tensor is one row. */
inline rows rows_along(const moth_tensor *x, int dim) {
    int64_t count = 1, inner = 1;
    for (int d = 0; d < x->ndim; d++) {
        count *= d != dim ? x->shape[d] : 1;
        inner *= d > dim ? x->shape[d] : 1;
    }
    return {count, x->ndim ? x->shape[dim] : 1, divisor(inner), 0};
}

/* Queues a kernel that is written with row_group<S>. A short row gets part of a warp, and a long one up to a
 * block. Rows that lie side by side get a thread each if there are many, so that a warp reads adjacent
 * elements. */
template <class S, class... Parameters, class... Args>
moth_status launch_rows(const job &on, rows all, void (*kernel)(rows, Parameters...), const Args &...values) {
    int64_t packs = divide_up(all.length, row_group<S>::PACK);
    int width =
        group_width(larger(smaller(packs, WARP / 4), divide_up(packs, row_group<S>::HELD)), MAX_ROW_THREADS);
    if (all.inner.size > 1 && all.count / 16 >= all.length)
        width = 1;
    all.width_bits = __builtin_ctz(width);
    int threads =
        (int)larger(group_width(smaller(all.count, THREADS) * width, THREADS / 2), larger(width, WARP));
    int64_t blocks = divide_up(all.count, threads / width);
    if (blocks > INT32_MAX) /* they can only be empty, or they would not fit in memory */
        return moth_fail(on.call, "has too many rows, %" PRId64, all.count);
    return on.launch(kernel, (unsigned)blocks, threads, all, values...);
}

#endif
