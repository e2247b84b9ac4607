/* The method is that of FlashAttention-2 (Dao, 2023). Each warp keeps its **own** rows in registers, and
 * passes over the **other** side in tiles that the block shares. The own rows are queries, or keys for the
 * gradients of the keys and values. So no two blocks write one place, and a result is the same in every run.
 */
#include "flash.cuh"

#include "copy.cuh"
#include "cuda/runtime/strided.cuh"
#include "cuda/runtime/tensor_cores.cuh"
#include "cuda/runtime/warp.cuh"

#include <cfloat>

#define UNROLLED(i, count)                                                                                   \
    _Pragma("unroll") for (int i = 0; i < (count); i++) /* NOLINT(bugprone-macro-parentheses) */

namespace {

enum {
    WARPS = 4,
    FLASH_THREADS = WARPS * WARP,
    FORWARD_STRIPS = 2 /* of 16 rows, for each warp */,
    TILE_ELEMENTS = 4096
};

/* In the order of `attention_task::heads`. */
enum part { QUERY, KEY, VALUE, GRAD, MASK, PARTS };

/* The rows of one head. They are contiguous, aligned, and of a multiple of 8 elements. */
struct head_rows {
    uint16_t *data;
    int64_t stride;
    int count, size;
};

/* A query's weight is exp2((score - top) * to_bits) * factor, and `delta` is the dot product of its result
 * with that result's gradient. */
struct alignas(16) query_terms {
    float top, factor, delta, unused;
};

struct attention_task {
    strided<PARTS> heads;
    head_rows given[MASK], out, grads[GRAD]; /* the last two are contiguous */
    elements mask;                           /* may have no data */
    int64_t mask_strides[2];
    query_terms *terms; /* NULL unless a gradient is to follow */
    bool causal;
    float scale, to_bits; /* scores are scaled only where a mask is added to them */
};

/* One head's part of a task. */
template <class S> struct head {
    const attention_task &task;
    int64_t index, starts[PARTS];

    __device__ head(const attention_task &of, int64_t which) : task(of), index(which) {
        task.heads.locate(index, starts);
    }

    __device__ head_rows given(part which) const {
        head_rows all = task.given[which];
        return {all.data + starts[which], all.stride, all.count, all.size};
    }

    __device__ head_rows made(const head_rows &all) const {
        return {all.data + index * all.count * all.size, all.size, all.count, all.size};
    }

    __device__ query_terms &terms(int query) const {
        return task.terms[index * task.given[QUERY].count + min(query, task.given[QUERY].count - 1)];
    }

    __device__ bool is_outside(int query, int key) const {
        return query >= task.given[QUERY].count || key >= task.given[KEY].count ||
               (task.causal && key > query);
    }

    /* M is the type of the mask's elements. The load has no condition, so that many can be under way. */
    template <class M> __device__ float masked(float score, int query, int key) const {
        M given = ((const M *)task.mask
                       .data)[starts[MASK] + min(query, task.given[QUERY].count - 1) * task.mask_strides[0] +
                              min(key, task.given[KEY].count - 1) * task.mask_strides[1]];
        float added = convert<float>(given);
        if (std::is_same_v<M, boolean>)
            return added == 0 || is_outside(query, key) ? -INFINITY : score;
        return added == -INFINITY || is_outside(query, key) ? -INFINITY : score * task.scale + added;
    }

    template <class Use> __device__ auto with_mask_type(Use use) const {
        return task.mask.dtype == MOTH_BOOL      ? use(boolean{})
               : task.mask.dtype == MOTH_FLOAT32 ? use(float{})
                                                 : use(S{});
    }

    __device__ float hidden_or(float score, int query, int key) const {
        if (!task.mask.data)
            return is_outside(query, key) ? -INFINITY : score;
        return with_mask_type([&](auto type) { return masked<decltype(type)>(score, query, key); });
    }
};

/* The sum of a * b over a warp's lanes, for two rows. */
template <class S> __device__ float dot(const head_rows &a, int i, const head_rows &b, int j) {
    float total = 0;
    for (int c = (int)threadIdx.x % WARP; c < a.size; c += WARP)
        total += convert<float>(S{a.data[i * a.stride + c]}) * convert<float>(S{b.data[j * b.stride + c]});
    return join_group(total, WARP, [](float x, float y) { return x + y; });
}

/* A product makes NaN of a hidden row that is not finite. So a warp with a NaN computes its queries again
 * without the hidden keys, slowly: their results, or their gradients. */
template <class S>
__device__ __noinline__ void mend(const attention_task &task, int64_t index, int first, int end,
                                  bool is_gradient) {
    head<S> own(task, index);
    head_rows summed = own.given(is_gradient ? KEY : VALUE),
              out = own.made(is_gradient ? task.grads[QUERY] : task.out);
    int lane = (int)threadIdx.x % WARP;
    for (int query = first; query < min(end, out.count); query++) {
        float top = -FLT_MAX, total = 0, sums[4] = {};
        for (int key = 0; key < summed.count; key++) {
            if (own.hidden_or(0, query, key) == -INFINITY)
                continue;
            float score = own.hidden_or(dot<S>(own.given(QUERY), query, own.given(KEY), key), query, key);
            float higher = fmaxf(top, score), kept = rough_exp2((top - higher) * task.to_bits),
                  weight = rough_exp2((score - higher) * task.to_bits);
            top = higher, total = total * kept + weight;
            if (is_gradient && weight != 0)
                weight *= (dot<S>(own.given(GRAD), query, own.given(VALUE), key) - own.terms(query).delta) *
                          task.scale;
            UNROLLED(j, 4) {
                bool counts = weight != 0 && j * WARP + lane < out.size;
                sums[j] =
                    sums[j] * kept +
                    (counts ? weight * convert<float>(S{summed.data[key * summed.stride + (j * WARP + lane)]})
                            : 0);
            }
        }
        UNROLLED(j, 4) {
            if (j * WARP + lane < out.size)
                out.data[query * out.stride + (j * WARP + lane)] =
                    convert<S>(total == 0 ? 0 : sums[j] / total).bits;
        }
    }
}

/* A warp's own rows, in STRIPS of 16, for heads of up to SIZE elements. Of a matrix of totals, element
 * [s][n][e] of a lane is in the row `row_of(s, e)` and the column `column_of(n, e)`. */
template <class S, int SIZE, int STRIPS> struct warp_rows {
    static constexpr bool IS_BFLOAT = std::is_same_v<S, bfloat16>;
    static constexpr int OTHERS = TILE_ELEMENTS / SIZE, COUNT = 16 * STRIPS, IN_BLOCK = WARPS * COUNT;
    using tile = pack<uint16_t>[OTHERS][SIZE / 8 + 1]; /* the last pack keeps the rows in different banks */
    using fragments = uint32_t[STRIPS][SIZE / 16][4];
    using scores = float[STRIPS][OTHERS / 8][4];
    using totals = float[STRIPS][SIZE / 8][4];

    int lane, first;

    __device__ explicit warp_rows(int first_of_block)
        : lane((int)threadIdx.x % WARP), first(first_of_block + (int)threadIdx.x / WARP * COUNT) {
    }

    __device__ int row_of(int strip, int e) const {
        return first + 16 * strip + 8 * (e / 2) + lane / 4;
    }

    __device__ int column_of(int n, int e) const {
        return 8 * n + 2 * (lane % 4) + e % 2;
    }

    __device__ void read(fragments &to, const head_rows &from) const {
        UNROLLED(s, STRIPS) UNROLLED(k, SIZE / 16) UNROLLED(i, 4) {
            int row = row_of(s, i % 2 * 2), column = column_of(2 * k + i / 2, 0);
            to[s][k][i] = row < from.count && column < from.size
                              ? *(const uint32_t *)(from.data + row * from.stride + column)
                              : 0;
        }
    }

    /* Writes each total times factor(strip, e), and says whether any lane has a NaN. */
    template <class Factor>
    __device__ bool write(const head_rows &to, const totals &from, Factor factor) const {
        bool has_nan = false;
        UNROLLED(s, STRIPS) UNROLLED(n, SIZE / 8) UNROLLED(h, 2) {
            int e = 2 * h, row = row_of(s, e), column = column_of(n, 0);
            float low = from[s][n][e] * factor(s, e), high = from[s][n][e + 1] * factor(s, e);
            if (row < to.count && column < to.size) {
                *(uint32_t *)(to.data + row * to.stride + column) = pair_of<IS_BFLOAT>(low, high);
                has_nan |= is_nan(low + high);
            }
        }
        __syncwarp();
        return __any_sync(ALL_LANES, has_nan);
    }

    /* Every thread of the block calls it. */
    __device__ static void start_tile(tile &to, const head_rows &from, int first_row) {
        constexpr int PACKS = SIZE / 8, AT_ONCE = FLASH_THREADS / PACKS;
        int row = (int)threadIdx.x / PACKS, at = (int)threadIdx.x % PACKS;
        const uint16_t *next = from.data + (first_row + row) * from.stride + (int64_t)8 * at;
        UNROLLED(i, OTHERS / AT_ONCE) {
            bool is_there = first_row + row < from.count && 8 * at < from.size;
            start_copy(&to[row][at], is_there ? next : from.data, is_there);
            row += AT_ONCE, next += AT_ONCE * from.stride;
        }
    }

    /* Calls use(position, tile of a, tile of b) for the other side's rows from `start` up to `end`. */
    template <class Use>
    __device__ static void each_tile(const head_rows &a, const head_rows &b, int start, int end, Use use) {
        __shared__ tile tiles[2][2];
        if (start < end)
            start_tile(tiles[0][0], a, start), start_tile(tiles[0][1], b, start);
#pragma unroll 1
        for (int at = start, side = 0; at < end; at += OTHERS, side ^= 1) {
            finish_copies();
            __syncthreads();
            if (at + OTHERS < end)
                start_tile(tiles[!side][0], a, at + OTHERS), start_tile(tiles[!side][1], b, at + OTHERS);
            use(at, tiles[side][0], tiles[side][1]);
        }
    }

    /* Adds the dot product of each own row with each row of the tile. */
    __device__ void add_dots(scores &to, const fragments &own, const tile &other) const {
        UNROLLED(k, SIZE / 16) UNROLLED(n, OTHERS / 16) {
            uint32_t b[4];
            load_fragments<false>(b, &other[16 * n + lane / 16 * 8 + lane % 8][2 * k + lane / 8 % 2]);
            UNROLLED(s, STRIPS) {
                multiply_fragments<IS_BFLOAT>(to[s][2 * n], own[s][k], b[0], b[1]);
                multiply_fragments<IS_BFLOAT>(to[s][2 * n + 1], own[s][k], b[2], b[3]);
            }
        }
    }

    /* Adds the rows of the tile, each times its weight, which is rounded. */
    __device__ void add_weighted(totals &to, const scores &weights, const tile &other) const {
        UNROLLED(k, OTHERS / 16) {
            uint32_t a[STRIPS][4], b[4];
            UNROLLED(s, STRIPS) UNROLLED(i, 4) {
                const float *pair = &weights[s][2 * k + i / 2][i % 2 * 2];
                a[s][i] = pair_of<IS_BFLOAT>(pair[0], pair[1]);
            }
            UNROLLED(n, SIZE / 16) {
                load_fragments<true>(b, &other[16 * k + lane % 16][2 * n + lane / 16]);
                UNROLLED(s, STRIPS) {
                    multiply_fragments<IS_BFLOAT>(to[s][2 * n], a[s], b[0], b[1]);
                    multiply_fragments<IS_BFLOAT>(to[s][2 * n + 1], a[s], b[2], b[3]);
                }
            }
        }
    }

    /* Masks the scores against the tile at a position, unless all of them count. */
    template <bool IS_MASKED, bool OF_KEYS>
    __device__ void hide(scores &all, const head<S> &of, int at) const {
        auto each = [&](auto change) {
            UNROLLED(s, STRIPS) UNROLLED(n, OTHERS / 8) UNROLLED(e, 4) {
                int own = row_of(s, e), other = at + column_of(n, e);
                all[s][n][e] = change(all[s][n][e], OF_KEYS ? other : own, OF_KEYS ? own : other);
            }
        };
        if constexpr (IS_MASKED)
            of.with_mask_type([&](auto type) {
                each([&](float score, int query, int key) {
                    return of.template masked<decltype(type)>(score, query, key);
                });
            });
        else if (OF_KEYS ? at + OTHERS > of.task.given[QUERY].count || of.is_outside(at, first + COUNT - 1)
                         : of.is_outside(first, at + OTHERS - 1))
            each([&](float score, int query, int key) {
                return of.is_outside(query, key) ? -INFINITY : score;
            });
    }
};

template <class Join> __device__ float over_row(float own, Join join) {
    return join_group(own, 4, join);
}

/* With a causal mask the last queries have the most work, so they go first. */
template <class S, int SIZE, bool IS_MASKED>
__global__ void __launch_bounds__(FLASH_THREADS) attend(IN_PLACE attention_task task, unsigned blocks) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    using rows = warp_rows<S, SIZE, FORWARD_STRIPS>;
    int first = (int)(blocks - 1 - blockIdx.x % blocks) * rows::IN_BLOCK, keys = task.given[KEY].count;
    head<S> of(task, blockIdx.x / blocks);
    rows own(first);
    typename rows::fragments queries;
    typename rows::totals results = {};
    float tops[FORWARD_STRIPS][2], sums[FORWARD_STRIPS][2] = {};
    UNROLLED(s, FORWARD_STRIPS) tops[s][0] = tops[s][1] = -FLT_MAX;
    own.read(queries, of.given(QUERY));
    auto add_tile = [&](int at, const auto &key_tile, const auto &value_tile) {
        if (own.first >= task.out.count || (task.causal && at >= own.first + rows::COUNT))
            return;
        typename rows::scores scores = {};
        own.add_dots(scores, queries, key_tile);
        own.template hide<IS_MASKED, false>(scores, of, at);
        float kept[FORWARD_STRIPS][2];
        bool has_risen = false;
        UNROLLED(s, FORWARD_STRIPS) UNROLLED(h, 2) {
            float top = tops[s][h], sum = 0;
            UNROLLED(n, rows::OTHERS / 8) UNROLLED(j, 2) top = fmaxf(top, scores[s][n][2 * h + j]);
            top = over_row(top, [](float a, float b) { return fmaxf(a, b); });
            UNROLLED(n, rows::OTHERS / 8) UNROLLED(j, 2) {
                float &score = scores[s][n][2 * h + j];
                sum += score = rough_exp2((score - top) * task.to_bits);
            }
            kept[s][h] = rough_exp2((tops[s][h] - top) * task.to_bits);
            has_risen |= top != tops[s][h];
            tops[s][h] = top, sums[s][h] = fmaf(sums[s][h], kept[s][h], sum);
        }
        if (__any_sync(ALL_LANES, has_risen)) {
            UNROLLED(s, FORWARD_STRIPS)
            UNROLLED(n, SIZE / 8) UNROLLED(e, 4) results[s][n][e] *= kept[s][e / 2];
        }
        own.add_weighted(results, scores, value_tile);
    };
    rows::each_tile(of.given(KEY), of.given(VALUE), 0, task.causal ? min(keys, first + rows::IN_BLOCK) : keys,
                    add_tile);
    UNROLLED(s, FORWARD_STRIPS) UNROLLED(h, 2) {
        float sum = over_row(sums[s][h], [](float a, float b) { return a + b; });
        sums[s][h] = sum == 0 ? 0 : 1 / sum;
        if (task.terms && own.lane % 4 == 0 && own.row_of(s, 2 * h) < task.out.count)
            of.terms(own.row_of(s, 2 * h)) = {tops[s][h], sums[s][h]};
    }
    if (own.write(of.made(task.out), results, [&](int s, int e) { return sums[s][e / 2]; }) &&
        (task.causal || task.mask.data))
        mend<S>(task, of.index, own.first, own.first + rows::COUNT, false);
#endif
}

/* The gradient of the queries, which also finds their `delta`, or those of the keys and values. */
template <class S, int SIZE, bool IS_MASKED, bool OF_KEYS>
__global__ void __launch_bounds__(FLASH_THREADS)
    differentiate(IN_PLACE attention_task task, unsigned blocks) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    using rows = warp_rows<S, SIZE, 1>;
    int first = (int)(OF_KEYS ? blockIdx.x % blocks : blocks - 1 - blockIdx.x % blocks) * rows::IN_BLOCK;
    head<S> of(task, blockIdx.x / blocks);
    rows own(first);
    typename rows::fragments scored, weighed;
    typename rows::totals of_scored = {}, of_values = {};
    query_terms own_terms[2] = {};
    own.read(weighed, of.given(OF_KEYS ? VALUE : GRAD));
    if (!OF_KEYS) {
        own.read(scored, of.made(task.out));
        UNROLLED(h, 2) {
            float delta = 0;
            UNROLLED(k, SIZE / 16) UNROLLED(j, 4) {
                auto element = [&](uint32_t pair) {
                    return convert<float>(S{(uint16_t)(pair >> j % 2 * 16)});
                };
                delta += element(scored[0][k][j / 2 * 2 + h]) * element(weighed[0][k][j / 2 * 2 + h]);
            }
            query_terms &stored = of.terms(own.row_of(0, 2 * h));
            own_terms[h] = {stored.top, stored.factor,
                            over_row(delta, [](float a, float b) { return a + b; })};
            if (own.lane % 4 == 0 && own.row_of(0, 2 * h) < task.out.count)
                stored.delta = own_terms[h].delta;
        }
    }
    own.read(scored, of.given(OF_KEYS ? KEY : QUERY));
    auto add_tile = [&](int at, const auto &scored_tile, const auto &weighed_tile) {
        typename rows::scores weights = {}, slopes = {};
        own.add_dots(weights, scored, scored_tile);
        own.add_dots(slopes, weighed, weighed_tile);
        own.template hide<IS_MASKED, OF_KEYS>(weights, of, at);
        UNROLLED(n, rows::OTHERS / 8) UNROLLED(e, 4) {
            query_terms terms = OF_KEYS ? of.terms(at + own.column_of(n, e)) : own_terms[e / 2];
            float &weight = weights[0][n][e], &slope = slopes[0][n][e];
            bool is_hidden = weight == -INFINITY;
            weight = rough_exp2((weight - terms.top) * task.to_bits) * terms.factor;
            slope = is_hidden ? 0 : weight * (slope - terms.delta);
        }
        own.add_weighted(of_scored, slopes, scored_tile);
        if (OF_KEYS)
            own.add_weighted(of_values, weights, weighed_tile);
    };
    head_rows others = of.given(OF_KEYS ? QUERY : KEY);
    rows::each_tile(others, of.given(OF_KEYS ? GRAD : VALUE), OF_KEYS && task.causal ? first : 0,
                    !OF_KEYS && task.causal ? min(others.count, first + rows::IN_BLOCK) : others.count,
                    add_tile);
    bool has_nan = own.write(of.made(task.grads[OF_KEYS ? KEY : QUERY]), of_scored,
                             [&](int, int) { return task.scale; });
    if (OF_KEYS)
        own.write(of.made(task.grads[VALUE]), of_values, [](int, int) { return 1.0F; });
    else if (has_nan && (task.causal || task.mask.data))
        mend<S>(task, of.index, own.first, own.first + rows::COUNT, true);
#endif
}

template <class S, int SIZE> moth_status launch_all(const job &on, const attention_task &task) {
    auto launch = [&](auto kernel, part own, int strips) {
        auto blocks = (unsigned)divide_up(task.given[own].count, (int64_t)WARPS * 16 * strips);
        return on.launch(kernel, (unsigned)task.heads.count * blocks, FLASH_THREADS, task, blocks);
    };
    bool is_masked = task.mask.data;
    MOTH_TRY(launch(is_masked ? attend<S, SIZE, true> : attend<S, SIZE, false>, QUERY, FORWARD_STRIPS));
    if (!task.terms)
        return MOTH_OK;
    MOTH_TRY(launch(is_masked ? differentiate<S, SIZE, true, false> : differentiate<S, SIZE, false, false>,
                    QUERY, 1));
    return launch(is_masked ? differentiate<S, SIZE, true, true> : differentiate<S, SIZE, false, true>, KEY,
                  1);
}

head_rows rows_of(const moth_tensor &x) {
    int last = x.ndim - 1;
    return {(uint16_t *)x.data, x.strides[last - 1], (int)x.shape[last - 1], (int)x.shape[last]};
}

moth_status make_aligned(const job &on, const moth_tensor *x, moth_tensor *aligned) {
    bool is = is_aligned(x->data, 16) && x->strides[x->ndim - 1] == 1;
    for (int d = 0; d < x->ndim - 1; d++)
        is &= x->strides[d] % 8 == 0;
    *aligned = *x;
    if (is)
        return MOTH_OK;
    MOTH_TRY(on.scratch(x->dtype, x->ndim, x->shape, aligned));
    return assign(on, aligned, value_of(x));
}

} // namespace

/* Few queries with many keys would leave most of the GPU idle. */
bool flash_suits(const job &on, bool is_backward) {
    const moth_tensor *query = on.tensor(is_backward), *value = on.tensor(is_backward + 2);
    int last = query->ndim - 1;
    int64_t key_size = query->shape[last], value_size = value->shape[last];
    double scale = on.args[is_backward + 5].real;
    return on.device.has_tensor_cores && size_of(query->dtype) == 2 && key_size > 0 &&
           (key_size | value_size) % 8 == 0 && larger(key_size, value_size) <= 128 && scale > 1e-30 &&
           scale < 1e30 && larger(query->numel / key_size, value->numel / value_size) < 1 << 30 &&
           (query->shape[last - 1] >= 16 || value->shape[last - 1] <= 2048);
}

moth_status flash_attend(const job &on, bool is_backward) {
    const moth_tensor *mask = on.tensor(is_backward + 3);
    moth_tensor given[MASK], out = *on.result();
    attention_task task = {};
    for (int i = 0; i < GRAD + is_backward; i++) {
        MOTH_TRY(make_aligned(on, on.tensor(i == GRAD ? 0 : is_backward + i), &given[i]));
        task.given[i] = rows_of(given[i]);
    }
    int ndim = out.ndim;
    for (int d = ndim - 3; d >= 0; d--)
        task.heads.add_outer(out.shape[d],
                             {given[QUERY].strides[d], given[KEY].strides[d], given[VALUE].strides[d],
                              is_backward ? given[GRAD].strides[d] : 0, stride_along(mask, d, ndim)});
    if (is_backward) {
        for (int i = 0; i < GRAD; i++)
            task.grads[i] = rows_of(*on.result(i));
        MOTH_TRY(on.scratch(out.dtype, ndim, given[GRAD].shape, &out));
        MOTH_TRY(on.scratch(task.heads.count * task.given[QUERY].count, &task.terms));
    }
    task.out = rows_of(out);
    task.mask = {mask ? mask->data : nullptr, mask ? mask->dtype : MOTH_BOOL};
    task.mask_strides[0] = stride_along(mask, ndim - 2, ndim),
    task.mask_strides[1] = stride_along(mask, ndim - 1, ndim);
    task.causal = on.args[is_backward + 4].boolean;
    task.scale = (float)on.args[is_backward + 5].real;
    task.to_bits = (float)M_LOG2E * (task.mask.dtype == MOTH_BOOL ? task.scale : 1);
    bool is_small = task.given[KEY].size <= 64 && task.given[VALUE].size <= 64;
    if (out.dtype == MOTH_BFLOAT16)
        return is_small ? launch_all<bfloat16, 64>(on, task) : launch_all<bfloat16, 128>(on, task);
    return is_small ? launch_all<float16, 64>(on, task) : launch_all<float16, 128>(on, task);
}
