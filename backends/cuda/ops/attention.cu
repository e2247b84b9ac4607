/* Attention as matrix products around a masked softmax, a chunk of the scores at a time, where
 * flash.cu does not serve. For a 16-bit float,
 * the scores are float32, and the weights are rounded so that every product runs on the tensor cores. */
#include "chunks.cuh"
#include "flash.cuh"
#include "rows.cuh"

namespace {

/* What hides keys from the queries of a chunk. All heads' queries are numbered in one sequence. */
struct masking {
    elements mask; /* may have no data */
    strided<1> mask_rows;
    int64_t mask_stride;
    bool causal;
    divisor queries; /* of one head */
    int64_t first;
};

/* Turns scores into weights. In the backward op, it also turns `grads`, which are of the weights, into
 * `slopes`, which are of the scores. A query that sees no key gets zeros. */
template <class S, class T = computing<S>>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    weigh_keys(rows all, S *weights, const T *scores, S *slopes, const T *grads, IN_PLACE masking hide) {
    row_group<T> group(all);
    int64_t head = hide.first + group.index(), mask_row = hide.mask_rows.offset(head),
            query = hide.queries.split(head);
    int64_t last = hide.causal ? query : all.length;
    auto row = group.hold(scores, [&](int64_t key, T score) {
        int64_t at = mask_row + key * hide.mask_stride;
        const void *mask = hide.mask.data;
        if (key > last || (mask && hide.mask.dtype == MOTH_BOOL && !((const uint8_t *)mask)[at]))
            return (T)-INFINITY;
        if (!mask || hide.mask.dtype == MOTH_BOOL)
            return score;
        T added =
            hide.mask.dtype == MOTH_FLOAT32 ? ((const float *)mask)[at] : convert<T>(((const S *)mask)[at]);
        return added == (T)-INFINITY ? added : score + added;
    });
    softmax_terms<T> terms = softmax_terms_of(group, row);
    T factor = terms.total == 0 ? 0 : 1 / terms.total;
    auto weight = [&](int64_t, T score) { return exp(score - terms.top) * factor; };
    if (slopes) {
        auto of_weights = group.hold(grads);
        auto weighted = [&](int64_t key, T score, T g) {
            return score == (T)-INFINITY ? 0 : weight(key, score) * g;
        };
        T total = group.sum(weighted, row, of_weights);
        group.write(
            slopes, [&](int64_t key, T score, T g) { return weighted(key, score, g - total); }, row,
            of_weights);
    }
    group.write(weights, weight, row);
}

/* For c = scale * weights b, in which a weight of 0 hides its row of b. The product makes NaN of a hidden row
 * that is not finite, so each NaN of c is added up again without those rows. */
template <class S, class T = computing<S>>
__global__ void mend_hidden(matrices c, matrices weights, matrices b, divisor rows, divisor columns,
                            int64_t keys, int64_t count, T scale) {
    FOR_EACH(i, count) {
        int64_t item = i, column = columns.split(item), row = rows.split(item);
        S *out = (S *)c.data + item * c.batch_stride + row * c.row_stride + column * c.column_stride;
        if (convert<T>(*out) == convert<T>(*out))
            continue;
        const S *own = (const S *)weights.data + item * weights.batch_stride + row * weights.row_stride;
        const S *terms = (const S *)b.data + item * b.batch_stride + column * b.column_stride;
        T total = 0;
        for (int64_t key = 0; key < keys; key++) {
            T weight = convert<T>(own[key]);
            total += weight == 0 ? 0 : weight * convert<T>(terms[key * b.row_stride]);
        }
        *out = convert<S>(scale * total);
    }
}

/* The queries from `query` on, of the heads from `head` on. With several heads, it has all their queries. */
struct chunk {
    int64_t head, heads, query, queries;
};

/* A tensor of {..., rows, columns}, with its matrices evenly spaced. */
struct stack {
    matrices all;
    int element_size;

    matrices from(int64_t head, int64_t row = 0) const {
        matrices part = all;
        part.data = (char *)all.data + (head * all.batch_stride + row * all.row_stride) * element_size;
        return part;
    }
};

stack stack_of(const moth_tensor *x) {
    return {matrices_of(*x), size_of(x->dtype)};
}

class attention {
  public:
    /* The query is argument `first`. There is at least one score. */
    attention(const job &call, int first)
        : on(call), argument(first), dtype(on.result()->dtype), scale(on.args[first + 5].real) {
        const moth_tensor *q = on.tensor(first), *v = on.tensor(first + 2), *mask = on.tensor(first + 3);
        int last = q->ndim - 1;
        queries = q->shape[last - 1], keys = v->shape[last - 1];
        key_size = q->shape[last], value_size = v->shape[last];
        int64_t strides[MOTH_MAX_DIMS];
        for (int d = 0; d <= last; d++)
            strides[d] = stride_along(mask, d, q->ndim);
        hide = {elements_of(mask), strided_over(last, q->shape, strides),
                strides[last],     on.args[first + 4].boolean,
                divisor(queries),  0};
        heads = hide.mask_rows.count / queries;
    }

    moth_status forward() {
        MOTH_TRY(prepare(false));
        stack out = stack_of(on.result());
        return each_chunk([&](const chunk &part) {
            MOTH_TRY(weigh(part));
            return multiply_visible(part, out, weights, value, value_size, 1);
        });
    }

    moth_status backward() {
        stack grad, of_query = stack_of(on.result(0));
        moth_tensor of_key, of_value;
        MOTH_TRY(prepare(true));
        MOTH_TRY(read(0, &grad));
        MOTH_TRY(open_totals(on, on.result(1), &of_key));
        MOTH_TRY(open_totals(on, on.result(2), &of_value));
        auto add_chunk = [&](const chunk &part) {
            matrices of_out = grad.from(part.head, part.query), of_scores = by_keys(slopes, part);
            int64_t batch = part.heads, count = part.queries;
            bool again = part.query > 0;
            MOTH_TRY(multiply(on, {by_keys(grads, part), of_out, transposed(value.from(part.head)), batch,
                                   count, keys, value_size, dtype, grads.dtype}));
            MOTH_TRY(weigh(part));
            MOTH_TRY(multiply_visible(part, of_query, slopes, key, key_size, scale));
            MOTH_TRY(multiply(on, {stack_of(&of_key).from(part.head), transposed(of_scores),
                                   query.from(part.head, part.query), batch, keys, key_size, count, dtype,
                                   of_key.dtype, again, scale}));
            return multiply(on, {stack_of(&of_value).from(part.head), transposed(by_keys(weights, part)),
                                 of_out, batch, keys, value_size, count, dtype, of_value.dtype, again});
        };
        MOTH_TRY(each_chunk(add_chunk));
        MOTH_TRY(close_totals(on, on.result(1), of_key));
        return close_totals(on, on.result(2), of_value);
    }

  private:
    moth_status read(int index, stack *usable) const {
        usable->element_size = size_of(dtype);
        return make_usable(on, *on.tensor(index), &usable->all);
    }

    /* Room for a chunk in the computing dtype, and for what the softmax makes of it, which is the same if it
     * can be. */
    moth_status make_room(moth_tensor *wide, moth_tensor *narrow) const {
        const int64_t shape[] = {longest, keys};
        MOTH_TRY(on.scratch(widened(dtype), 2, shape, wide));
        *narrow = *wide;
        return wide->dtype == dtype ? MOTH_OK : on.scratch(dtype, 2, shape, narrow);
    }

    moth_status prepare(bool backward) {
        MOTH_TRY(read(argument, &query));
        MOTH_TRY(read(argument + 1, &key));
        MOTH_TRY(read(argument + 2, &value));
        int64_t score_bytes =
            (backward ? 2 : 1) * (int64_t)(size_of(dtype) + (widened(dtype) == dtype ? 0 : sizeof(float)));
        int64_t fitting = larger(chunk_bytes(on) / score_bytes / keys, 1);
        longest = smaller(fitting < queries ? fitting : fitting - fitting % queries, heads * queries);
        MOTH_TRY(make_room(&scores, &weights));
        return backward ? make_room(&grads, &slopes) : MOTH_OK;
    }

    template <class Use> moth_status each_chunk(Use use) const {
        int64_t together = larger(longest / queries, 1);
        for (int64_t head = 0; head < heads; head += together) {
            for (int64_t first = 0; first < queries; first += longest)
                MOTH_TRY(use(
                    chunk{head, smaller(together, heads - head), first, smaller(longest, queries - first)}));
        }
        return MOTH_OK;
    }

    matrices by_keys(const moth_tensor &room, const chunk &part) const {
        return dense_matrices(room.data, part.queries, keys);
    }

    /* A chunk's rows of `out` become sums of the rows of `terms`, which have `size` elements. */
    moth_status multiply_visible(const chunk &part, const stack &out, const moth_tensor &factors,
                                 const stack &terms, int64_t size, double by) const {
        matrices c = out.from(part.head, part.query), a = by_keys(factors, part), b = terms.from(part.head);
        MOTH_TRY(multiply(on, {c, a, b, part.heads, part.queries, size, keys, dtype, dtype, false, by}));
        if (!hide.causal && !hide.mask.data)
            return MOTH_OK;
        int64_t count = part.heads * part.queries * size;
        return with_float(dtype, [&](auto element) {
            using S = decltype(element);
            return on.launch_over(count, mend_hidden<S>, c, a, b, divisor(part.queries), divisor(size), keys,
                                  count, (computing<S>)by);
        });
    }

    moth_status weigh(const chunk &part) {
        MOTH_TRY(multiply(on, {by_keys(scores, part), query.from(part.head, part.query),
                               transposed(key.from(part.head)), part.heads, part.queries, keys, key_size,
                               dtype, scores.dtype, false, scale}));
        hide.first = part.head * queries + part.query;
        return with_float(dtype, [&](auto element) {
            using S = decltype(element);
            using T = computing<S>;
            return launch_rows<T>(on, {part.heads * part.queries, keys, divisor(), 0}, weigh_keys<S>,
                                  (S *)weights.data, (const T *)scores.data, (S *)slopes.data,
                                  (const T *)grads.data, hide);
        });
    }

    const job &on;
    int argument;
    moth_dtype dtype;
    double scale;
    int64_t heads, queries, keys, key_size, value_size;
    int64_t longest = 0; /* chunk, in queries; it is of whole heads if one fits */
    masking hide;
    stack query = {}, key = {}, value = {};
    moth_tensor scores = {}, weights = {}, grads = {}, slopes = {};
};

/* Without a score, or without an element in the result, every result is zero. */
template <bool BACKWARD> moth_status attend(const job &on) {
    const moth_tensor *out = BACKWARD ? on.tensor(0) : on.result();
    bool has_scores = out->numel > 0 && on.tensor(BACKWARD + 2)->numel > 0;
    if (has_scores && flash_suits(on, BACKWARD))
        return flash_attend(on, BACKWARD);
    if (has_scores)
        return BACKWARD ? attention(on, 1).backward() : attention(on, 0).forward();
    for (int i = 0; i < (BACKWARD ? 3 : 1); i++)
        MOTH_TRY(assign(on, on.result(i), value_of(0.0)));
    return MOTH_OK;
}

} // namespace

const moth_kernel_options cuda_attention_kernels[] = {
    KERNEL("attention", attend<false>),
    KERNEL("attention_backward", attend<true>),
    {},
};
