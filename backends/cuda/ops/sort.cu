/* sort and topk. */
#include "lines.cuh"
#include "prefix.cuh"

namespace {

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

/* The input and the results of a sort that keeps the first `kept` of each line. */
struct ranking {
    elements x;
    void *values;
    int64_t *indices;
    strided<2> starts; /* of the lines */
    int64_t length, kept, in_stride, out_stride;
    uint64_t invert;

    /* A line's offsets in the input and the results, which a thread keeps while it stays in that line. */
    struct cursor {
        int64_t line = -1, starts[2];
    };

    __device__ void move(cursor &at, int64_t line) const {
        if (at.line != line)
            starts.locate(at.line = line, at.starts);
    }

    __device__ void store(cursor &last, int64_t line, int64_t rank, int64_t position) const {
        move(last, line);
        const int64_t at[] = {last.starts[0] + position * in_stride, last.starts[1] + rank * out_stride};
        with_dtype(x.dtype, [&](auto one) {
            ((decltype(one) *)values)[at[1]] = ((const decltype(one) *)x.data)[at[0]];
        });
        indices[at[1]] = position + 1;
    }
};

__global__ void store_sorted(IN_PLACE ranking work, pairs list, divisor kept) {
    ranking::cursor at;
    FOR_EACH(i, work.starts.count * work.kept) {
        int64_t line = i, rank = kept.split(line);
        work.store(at, line, rank, list.values[line * work.length + rank] - line * work.length);
    }
}

/* All lines are sorted as one list: by element, and then, as the sort is stable, by line. */
moth_status sort_as_one(const job &on, const ranking &work, const lines &all) {
    int key_bits = size_of(work.x.dtype) == 8 ? 64 : 32, line_bits = bits_below(work.starts.count);
    bool at_once = key_bits + line_bits <= 64;
    pairs list;
    MOTH_TRY(make_pairs(on, all.layout.count, &list));
    MOTH_TRY(on.launch_over(list.count, list_elements, list, work.x, all, work.invert, at_once));
    MOTH_TRY(sort_pairs(on, &list, key_bits + (at_once ? line_bits : 0)));
    if (!at_once) {
        MOTH_TRY(on.launch_over(list.count, key_by_line, list, all.length));
        MOTH_TRY(sort_pairs(on, &list, line_bits));
    }
    return on.launch_over(work.starts.count * work.kept, store_sorted, work, list, divisor(work.kept));
}

/* ---- Sorting within a block. An entry is a 32-bit key above the element's position, so no two are equal.
 * ---- */

enum { HELD_BITS = 4, HELD = 1 << HELD_BITS, BLOCK_ENTRIES = THREADS * HELD };

/* Shared memory, with a gap after every HELD entries, so that no access has a conflict of banks. */
struct block_entries {
    uint64_t all[BLOCK_ENTRIES + THREADS];

    __device__ uint64_t &operator[](int i) {
        return all[i + (i >> HELD_BITS)];
    }
};

/* Whether the run of 2^phase entries that has entry i is to descend, as a mask. Such a run is kept inverted.
 */
__device__ uint64_t descent(int i, int phase, int bits) {
    return phase < bits && i >> phase & 1 ? UINT64_MAX : 0;
}

/* Batcher's bitonic sort of each 2^bits entries. A thread takes those whose numbers differ in HELD_BITS
 * adjacent bits, and does the steps of those bits in registers. */
__device__ void sort_runs(block_entries &entries, int bits) {
    auto own = (int)threadIdx.x;
    for (int phase = 1; phase <= bits; phase++) {
        for (int low = (phase - 1) & -HELD_BITS; low >= 0; low -= HELD_BITS) {
            int first = (own >> low << (low + HELD_BITS)) | (own & ((1 << low) - 1));
            uint64_t held[HELD];
            for (int j = 0; j < HELD; j++)
                held[j] = entries[first + (j << low)];
#pragma unroll
            for (int bit = HELD_BITS - 1; bit >= 0; bit--) {
                if (low + bit >= phase)
                    continue;
#pragma unroll
                for (int j = 0; j < HELD; j++) {
                    uint64_t a = held[j], b = held[j | 1 << bit];
                    held[j] = a < b ? a : b;
                    held[j | 1 << bit] = a < b ? b : a;
                }
            }
            auto turn = [&](int i) { return descent(i, phase, bits) ^ descent(i, phase + 1, bits); };
            if (phase < HELD_BITS) {
                for (int j = 0; j < HELD; j++)
                    held[j] ^= turn(first + j);
            } else if (low == 0) {
                for (uint64_t &each : held)
                    each ^= turn(first);
            }
            for (int j = 0; j < HELD; j++)
                entries[first + (j << low)] = held[j];
            __syncthreads();
        }
    }
}

/* Cuts lines of `length` into pieces of 2^bits, and sorts each. The lines are those of `earlier`, if that is
 * given. With `survivors`, each piece's first entries go there, and otherwise a line is one piece, and is
 * stored. */
__global__ void __launch_bounds__(THREADS)
    sort_pieces(IN_PLACE ranking work, const uint64_t *earlier, int64_t length, int bits, divisor pieces,
                uint64_t *survivors) {
    __shared__ block_entries entries;
    ranking::cursor at;
    int64_t count = work.starts.count * pieces.size, at_once = BLOCK_ENTRIES >> bits;
    for (int64_t first = blockIdx.x * at_once; first < count; first += gridDim.x * at_once) {
#pragma unroll 2
        for (int i = (int)threadIdx.x; i < BLOCK_ENTRIES; i += THREADS) {
            int64_t line = first + (i >> bits),
                    position = (pieces.split(line) << bits) + (i & ((1 << bits) - 1));
            uint64_t entry = UINT64_MAX;
            if (line < work.starts.count && position < length) {
                work.move(at, line);
                entry = earlier
                            ? earlier[line * length + position]
                            : (key_of(work.x, at.starts[0] + position * work.in_stride) ^ work.invert) << 32 |
                                  position;
            }
            entries[i] = entry ^ descent(i, 1, bits);
        }
        __syncthreads();
        sort_runs(entries, bits);
#pragma unroll 2
        for (int i = (int)threadIdx.x; i < BLOCK_ENTRIES; i += THREADS) {
            int64_t piece = first + (i >> bits), rank = i & ((1 << bits) - 1);
            if (piece < count && rank < work.kept && survivors)
                survivors[piece * work.kept + rank] = entries[i];
            else if (piece < count && rank < work.kept)
                work.store(at, piece, rank, (uint32_t)entries[i]);
        }
        __syncthreads();
    }
}

/* A line that is too long for a block is narrowed down in rounds. */
moth_status sort_in_blocks(const job &on, const ranking &work) {
    uint64_t *earlier = nullptr, *survivors;
    for (int64_t length = work.length; length > 0; earlier = survivors) {
        int bits = bits_below(smaller(length, BLOCK_ENTRIES));
        int64_t pieces = divide_up(length, BLOCK_ENTRIES), count = work.starts.count * pieces;
        survivors = nullptr;
        if (pieces > 1)
            MOTH_TRY(on.scratch(count * work.kept, &survivors));
        MOTH_TRY(on.launch(sort_pieces, on.blocks_for(divide_up(count, BLOCK_ENTRIES >> bits)), THREADS, work,
                           earlier, length, bits, divisor(pieces), survivors));
        length = pieces > 1 ? pieces * work.kept : 0;
    }
    return MOTH_OK;
}

/* sort is topk that keeps all. The dimension is argument `DIM`, and the next says whether the largest come
 * first. */
template <int DIM> moth_status rank(const job &on) {
    const moth_tensor *x = on.tensor(0), *out = on.result();
    if (out->numel == 0)
        return MOTH_OK;
    int dim = moth_dim_offset(on.args[DIM].integer, x->ndim);
    ranking work = {elements_of(x), out->data, (int64_t *)on.result(1)->data, {}, 1, 1};
    for (int d = x->ndim - 1; d >= 0; d--) {
        if (d != dim) {
            work.starts.add_outer(x->shape[d], {x->strides[d], out->strides[d]});
        } else {
            work.length = x->shape[d], work.in_stride = x->strides[d];
            work.kept = out->shape[d], work.out_stride = out->strides[d];
        }
    }
    bool is_narrow = size_of(x->dtype) < 8;
    work.invert = !on.args[DIM + 1].boolean ? 0 : is_narrow ? UINT32_MAX : UINT64_MAX;
    if (is_narrow &&
        (work.length <= BLOCK_ENTRIES || (work.kept <= BLOCK_ENTRIES / 4 && work.length < UINT32_MAX)))
        return sort_in_blocks(on, work);
    return sort_as_one(on, work, lines_along(on, on.args[DIM].integer));
}

} // namespace

const moth_kernel_options cuda_sort_kernels[] = {KERNEL("sort", rank<1>), KERNEL("topk", rank<2>), {}};
