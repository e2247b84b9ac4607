/* The two kernels under every op that works element by element. */
#ifndef MOTH_MAP_CUH
#define MOTH_MAP_CUH

#include "copy.cuh"
#include "cuda/runtime/strided.cuh"

#include <utility>

/* An operand: elements on the GPU, or else a number, which travels with the launch. */
template <class T> struct operand {
    elements memory;
    T number;
};

/* The result, then N operands. */
template <class T, int N> struct mapping {
    strided<N + 1> layout;
    elements out;
    operand<T> in[N];
};

/* The first `count` operands are given. A tensor that is not on the GPU is 0-d, and counts as a number. */
template <class T, int N>
mapping<T, N> mapping_of(const job &on, const moth_tensor *out, const moth_value *operands, int count = N) {
    mapping<T, N> self = {{}, elements_of(out), {}};
    const moth_tensor *tensors[N + 1] = {out};
    for (int k = 0; k < count; k++) {
        tensors[k + 1] = on.resident(operands[k]);
        self.in[k].memory = elements_of(tensors[k + 1]);
        if (!tensors[k + 1])
            self.in[k].number = host_number<T>(operands[k]);
    }
    self.layout = strided_together(tensors);
    return self;
}

enum { EACH_OF_ANY = 4 };

/* For any dtypes and strides. A thread takes several elements, so that their loads are under way at once, and
 * share the choice of a dtype. */
template <class Function, class T, int N>
__global__ void __launch_bounds__(THREADS) map_any(IN_PLACE mapping<T, N> work, IN_PLACE Function function) {
    constexpr int EACH = EACH_OF_ANY;
    int64_t count = work.layout.count, offsets[EACH];
    for (int64_t first = (int64_t)blockIdx.x * THREADS * EACH + threadIdx.x; first < count;
         first += (int64_t)gridDim.x * THREADS * EACH) {
        T values[EACH][N];
#pragma unroll
        for (int k = 0; k < N; k++) {
            elements from = work.in[k].memory;
            for (int j = 0; j < EACH; j++)
                values[j][k] = work.in[k].number;
            if (!from.data)
                continue;
            work.layout.locate_each(k + 1, first, THREADS, offsets);
            with_dtype(from.dtype, [&](auto x) {
                for (int j = 0; j < EACH; j++)
                    values[j][k] = convert<T>(((const decltype(x) *)from.data)[offsets[j]]);
            });
        }
#pragma unroll 1
        for (int turn = 0; turn < EACH;
             turn++) { /* the elements rotate, as an index would put them in memory */
            T made = function(values[0]);
            for (int j = 1; j < EACH; j++) {
                for (int k = 0; k < N; k++)
                    values[j - 1][k] = values[j][k];
            }
            values[EACH - 1][0] = made;
        }
        work.layout.locate_each(0, first, THREADS, offsets);
        with_dtype(work.out.dtype, [&](auto x) {
            for (int j = 0; j < EACH; j++) {
                if (first + (int64_t)j * THREADS < count)
                    ((decltype(x) *)work.out.data)[offsets[j]] = convert<decltype(x)>(values[j][0]);
            }
        });
    }
}

template <class Function, class T, int N>
moth_status launch_any(const job &on, const mapping<T, N> &work, const Function &function) {
    return on.launch(map_any<Function, T, N>,
                     on.blocks_for(divide_up(work.layout.count, (int64_t)THREADS * EACH_OF_ANY)), THREADS,
                     work, function);
}

template <class To, class From> __device__ To same_bits(const From &x) {
    To copy;
    memcpy(&copy, &x, sizeof copy);
    return copy;
}

/* For dtypes that are known, and rows that lie in 16-byte packs. An operand may also repeat along the rows.
 * An unsigned T stands for the bits of any dtype of its size. */
template <class T, class Out, class... In> struct packed {
    static constexpr int N = sizeof...(In);
    static constexpr int WIDTH = 16 / (int)larger(sizeof(Out), sizeof(std::aligned_union_t<1, In...>));

    template <class S> static bool fits(elements memory, const strided<N + 1> &layout, int k) {
        bool repeats = k > 0 && layout.strides[0][k] == 0;
        return !memory.data ||
               ((std::is_unsigned_v<T> || is_of<S>(memory.dtype)) &&
                (repeats || (layout.has_packs(k, WIDTH) && is_aligned(memory.data, WIDTH * sizeof(S)))));
    }

    template <size_t... K> static bool suits(const mapping<T, N> &work, std::index_sequence<K...>) {
        return fits<Out>(work.out, work.layout, 0) &&
               (fits<In>(work.in[K].memory, work.layout, K + 1) && ...);
    }

    /* A pack as it is loaded. Taking it apart at once would wait for it, before the next operand's load has
     * started. */
    template <class S> using word = std::conditional_t<WIDTH * sizeof(S) == 2, uint16_t, uint32_t>;
    template <class S> using words = pack<word<S>, WIDTH * sizeof(S) / sizeof(word<S>)>;

    /* The last pack may have only `count` elements, and is filled with its first, which is safe to divide by.
     */
    template <class S>
    __device__ static words<S> read(const void *data, int64_t offset, bool repeats, int count) {
        if (!data)
            return {};
        const S *first = (const S *)data + offset;
        if (!repeats && count == WIDTH)
            return *(const words<S> *)first;
        pack<S, WIDTH> taken;
        for (int j = 0; j < WIDTH; j++)
            taken.at[j] = first[!repeats && j < count ? j : 0];
        return same_bits<words<S>>(taken);
    }

    template <class Function, size_t... K>
    __device__ static pack<Out, WIDTH> apply(const mapping<T, N> &work, const Function &function,
                                             std::index_sequence<K...>, pack<In, WIDTH>... taken) {
        pack<Out, WIDTH> made;
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            T values[N] = {((N == 1 && is_float<T>) || work.in[K].memory.data ? convert<T>(taken.at[j])
                                                                              : work.in[K].number)...};
            made.at[j] = convert<Out>(function(values));
        }
        return made;
    }

    template <class Function, size_t... K>
    __device__ static void run(const mapping<T, N> &work, const Function &function,
                               std::index_sequence<K...> each) {
        FOR_EACH(i, divide_up(work.layout.count, WIDTH)) {
            int64_t offsets[N + 1];
            work.layout.locate(i * WIDTH, offsets);
            int count = (int)smaller(WIDTH, work.layout.count - i * WIDTH);
            auto unpack = [&](words<In>... taken) {
                return apply(work, function, each, same_bits<pack<In, WIDTH>>(taken)...);
            };
            pack<Out, WIDTH> made = unpack(read<In>(work.in[K].memory.data, offsets[K + 1],
                                                    work.layout.strides[0][K + 1] == 0, count)...);
            Out *first = (Out *)work.out.data + offsets[0];
            if (count == WIDTH)
                *(pack<Out, WIDTH> *)first = made;
            for (int j = 0; j < WIDTH - 1; j++) {
                if (count < WIDTH && j < count)
                    first[j] = made.at[j];
            }
        }
    }
};

template <class Packed, class Function, class T, int N>
__global__ void map_packs(IN_PLACE mapping<T, N> work, IN_PLACE Function function) {
    Packed::run(work, function, std::make_index_sequence<N>());
}

/* Queues the packed kernel if it suits the operands, and says whether it did. */
template <class Out, class... In, class Function, class T, int N>
bool try_packs(const job &on, const mapping<T, N> &work, const Function &function, moth_status *status) {
    using way = packed<T, Out, In...>;
    if (!way::suits(work, std::make_index_sequence<N>()))
        return false;
    *status = on.launch_over(divide_up(work.layout.count, way::WIDTH), map_packs<way, Function, T, N>, work,
                             function);
    return true;
}

#endif
