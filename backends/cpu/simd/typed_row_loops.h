/* The loops of row_loops.h, for one type T. */

#include "typed_vector.h"

#include "typed_short_rows.h"

ALWAYS_INLINE void TYPED(mask_by)(T *scores, T scale, const void *mask, int64_t step, bool is_bool,
                                  int64_t count) {
    FOR_EACH(count) {
        const T scaled = scores[i] * scale;
        if (mask && is_bool)
            scores[i] = ((const uint8_t *)mask)[i * step] ? scaled : -INFINITY;
        else if (mask)
            scores[i] =
                ((const T *)mask)[i * step] == -INFINITY ? -INFINITY : scaled + ((const T *)mask)[i * step];
        else
            scores[i] = scaled;
    }
}

static void TYPED(mask)(void *scores, double scale, const void *mask, int64_t step, bool is_bool,
                        int64_t count) {
    if (step == 1)
        TYPED(mask_by)(scores, (T)scale, mask, 1, is_bool, count);
    else
        TYPED(mask_by)(scores, (T)scale, mask, step, is_bool, count);
}

static bool TYPED(has_nan)(const void *input, int64_t count) {
    const T *x = input;
    int found = 0;
#pragma omp simd reduction(| : found)
    for (int64_t i = 0; i < count; i++)
        found |= x[i] != x[i];
    return found;
}

static void TYPED(weigh_rows)(void *output, const void *weights, int64_t count, const void *rows,
                              int64_t row_step, int64_t step, int64_t length) {
    T *out = memset(output, 0, (size_t)length * sizeof(T));
    for (int64_t k = 0; k < count; k++) {
        const T weight = ((const T *)weights)[k], *row = (const T *)rows + k * row_step;
        if (weight != 0)
            FOR_EACH(length) out[i] += weight * row[i * step];
    }
}

static void TYPED(clear_hidden)(void *output, const void *weights, int64_t count) {
    T *x = output;
    FOR_EACH(count) x[i] = ((const T *)weights)[i] == 0 ? 0 : x[i];
}

/* Passes over NaN, which reaches the results through the sum of the exponentials. */
static inline T TYPED(largest)(const T *x, int64_t count) {
    T parts[PARTS];
    FOR_EACH(PARTS) parts[i] = -INFINITY;
    FOR_PARTS(0, count, NULL, parts[k] = GREATER(x[i], parts[k]));
    FOLD_PARTS(parts, GREATER)
    return parts[0];
}

/* Gives the sum. */
static inline double TYPED(exponentials)(T *out, const T *x, T shift, int64_t count) {
    double total = 0;
    ADD_UP_FETCHING(total, count, x + count, out[i] = TYPED(decay)(x[i] - shift))
    return total;
}

static void TYPED(softmax)(void *output, const void *x, int64_t count, bool masked) {
    T *out = output, largest = TYPED(largest)(x, count);
    double total = TYPED(exponentials)(out, x, masked && largest == -INFINITY ? 0 : largest, count);
    const T scale = total == 0 ? 0 : (T)(1 / total);
    FOR_EACH(count) out[i] *= scale;
}

static log_sum TYPED(log_sum_exp)(const void *input, int64_t count) {
    const T *x = input, largest = TYPED(largest)(x, count);
    double total = 0;
    ADD_UP_FETCHING(total, count, x + count, TYPED(decay)(x[i] - largest))
    return (log_sum){largest, log(total)};
}

static void TYPED(log_softmax)(void *output, const void *input, int64_t count) {
    const log_sum total = TYPED(log_sum_exp)(input, count);
    const T *x = input, largest = (T)total.largest, rest = (T)total.rest;
    FOR_EACH(count)((T *)output)[i] = x[i] - largest - rest;
}

static void TYPED(softmax_backward)(void *result, const void *gradient, const void *output, int64_t count,
                                    double factor) {
    const T *grad = gradient, *out = output;
    double total = 0;
    ADD_UP(total, count, grad[i] * out[i])
    const T expected = (T)total, scale = (T)factor;
    FOR_EACH(count)((T *)result)[i] = (grad[i] - expected) * out[i] * scale;
}

static void TYPED(log_softmax_backward)(void *result, const void *gradient, const void *output,
                                        int64_t count) {
    const T *grad = gradient, *out = output;
    double total = 0;
    ADD_UP(total, count, grad[i])
    const T sum = (T)total;
    FOR_EACH(count)((T *)result)[i] = grad[i] - exp(out[i]) * sum;
}

static void TYPED(softmax_down)(void *output, const void *input, runs where, bool is_log) {
    const T *x = input;
    T *out = output, largest[PANEL], last[PANEL];
    double totals[PANEL] = {0};
    FOR_EACH(where.length) largest[i] = -INFINITY;
    FOR_CELLS(where, largest[i] = GREATER(x[at], largest[i]))
    FOR_CELLS(where, totals[i] += out[at] = TYPED(decay)(x[at] - largest[i]))
    if (is_log) {
        FOR_EACH(where.length) last[i] = (T)log(totals[i]);
        FOR_CELLS(where, out[at] = x[at] - largest[i] - last[i])
    } else {
        FOR_EACH(where.length) last[i] = (T)(1 / totals[i]);
        FOR_CELLS(where, out[at] *= last[i])
    }
}

static void TYPED(softmax_down_backward)(void *result, const void *gradient, const void *output, runs where,
                                         bool is_log) {
    const T *grad = gradient, *out = output;
    double totals[PANEL] = {0};
    if (is_log) {
        FOR_CELLS(where, totals[i] += grad[at])
        FOR_CELLS(where, ((T *)result)[at] = grad[at] - exp(out[at]) * (T)totals[i])
    } else {
        FOR_CELLS(where, totals[i] += grad[at] * out[at])
        FOR_CELLS(where, ((T *)result)[at] = (grad[at] - (T)totals[i]) * out[at])
    }
}

static double TYPED(squared_errors)(void *output, const void *input, const void *targets, int64_t count) {
    const T *x = input, *target = targets;
    double parts[PARTS];
    FOR_EACH(PARTS) parts[i] = -0.0;
    FOR_PARTS(0, count, NULL, parts[k] += ((T *)output)[i] = (x[i] - target[i]) * (x[i] - target[i]));
    FOLD_PARTS(parts, PLUS)
    return parts[0];
}

static inline T TYPED(share)(const class_shares *shares, int64_t i) {
    const T *weight = shares->weight, *probabilities = shares->probabilities;
    return weight[i] * ((probabilities ? (T)shares->keep * probabilities[i] : 0) + (T)shares->spread);
}

static double TYPED(shared_loss)(const void *input, log_sum total, const class_shares *shares,
                                 int64_t count) {
    const T *x = input, largest = (T)total.largest, rest = (T)total.rest;
    double loss = 0;
    ADD_UP(loss, count, TYPED(share)(shares, i) * (largest - x[i] + rest))
    if (loss == loss)
        return loss;
    loss = 0; /* a class without a share takes no part, even if it is masked by -inf */
    for (int64_t i = 0; i < count; i++)
        loss += TYPED(share)(shares, i) == 0 && x[i] == -INFINITY
                    ? 0
                    : TYPED(share)(shares, i) * (largest - x[i] + rest);
    return loss;
}

static void TYPED(loss_backward)(void *output, const void *x, const class_shares *shares, int64_t label,
                                 double extra, double factor, int64_t count) {
    T *result = output;
    double total = extra;
    if (shares)
        ADD_UP(total, count, TYPED(share)(shares, i))
    const T scale = (T)(x ? total / TYPED(exponentials)(result, x, TYPED(largest)(x, count), count) : total);
    const T own = (result[label] * scale - (T)extra - (shares ? TYPED(share)(shares, label) : 0)) * (T)factor;
    FOR_EACH(count) result[i] = (result[i] * scale - (shares ? TYPED(share)(shares, i) : 0)) * (T)factor;
    result[label] = own;
}

/* The mean is taken relative to the first element, so that it is exact if all are equal. */
static moments TYPED(moments)(const void *input, runs where) {
    const T *first = input, origin = isfinite(*first) ? *first : 0;
    double count = (double)where.count * (double)where.length, total = 0, squares = 0;
    for (int64_t run = 0; run < where.count; run++) {
        const T *x = first + run * where.stride;
        ADD_UP(total, where.length, x[i] - origin)
    }
    const double mean = origin + total / count;
    const T near = (T)mean;
    for (int64_t run = 0; run < where.count; run++) {
        const T *x = first + run * where.stride;
        ADD_UP(squares, where.length, (x[i] - near) * (x[i] - near))
    }
    return (moments){mean, squares / count};
}

static double TYPED(sum_of_squares)(const void *input, int64_t count) {
    const T *x = input;
    double total = 0;
    ADD_UP(total, count, x[i] * x[i])
    return total;
}

static void TYPED(layer_norm)(void *out, const void *input, standard by, const void *weights,
                              const void *biases, int64_t count) {
    const T *x = input, *weight = weights, *bias = biases, mean = (T)by.mean, scale = (T)by.scale;
    FOR_PARTS(0, count, x + count, ((T *)out)[i] = MULTIPLY_ADD((x[i] - mean) * scale, weight[i], bias[i]));
}

static void TYPED(layer_norm_backward)(void *result, double *totals, const void *gradient, const void *input,
                                       standard by, const void *weights, int64_t count, bool centres) {
    const T *grad = gradient, *x = input, *weight = weights, mean = (T)by.mean, scale = (T)by.scale;
    double along_ones = 0, along_x = 0;
    if (centres)
        ADD_UP(along_ones, count, grad[i] * weight[i])
    ADD_UP(along_x, count, grad[i] * weight[i] * ((x[i] - mean) * scale))
    const T offset = (T)(along_ones / (double)count), slope = (T)(along_x / (double)count);
    FOR_EACH(count) {
        const T normal = (x[i] - mean) * scale;
        ((T *)result)[i] = (grad[i] * weight[i] - offset - slope * normal) * scale;
        totals[i] += grad[i] * normal;
        totals[count + i] += grad[i];
    }
}

static void TYPED(rescale)(void *output, const void *input, runs where, standard by, double bias) {
    const T mean = (T)by.mean, scale = (T)by.scale, shift = (T)bias;
    for (int64_t run = 0; run < where.count; run++) {
        const T *x = (const T *)input + run * where.stride;
        T *out = (T *)output + run * where.stride;
        FOR_EACH(where.length) out[i] = MULTIPLY_ADD(x[i] - mean, scale, shift);
    }
}

static void TYPED(channel_totals)(double *weight, double *bias, const void *gradient, const void *input,
                                  runs where, standard by) {
    const T mean = (T)by.mean;
    double along_ones = 0, along_x = 0;
    for (int64_t run = 0; run < where.count; run++) {
        const T *grad = (const T *)gradient + run * where.stride, *x = (const T *)input + run * where.stride;
        ADD_UP(along_ones, where.length, grad[i])
        ADD_UP(along_x, where.length, grad[i] * (x[i] - mean))
    }
    *weight = along_x * by.scale;
    *bias = along_ones;
}

static void TYPED(channel_backward)(void *output, const void *gradient, const void *input, runs where,
                                    standard by, double offset, double slope) {
    const T mean = (T)by.mean, scale = (T)by.scale;
    for (int64_t run = 0; run < where.count; run++) {
        const T *grad = (const T *)gradient + run * where.stride, *x = (const T *)input + run * where.stride;
        T *result = (T *)output + run * where.stride;
        FOR_EACH(where.length) result[i] = (grad[i] - (T)offset - (T)slope * (x[i] - mean)) * scale;
    }
}

static const row_loops TYPED(all) = {
    .long_row = 8 * WIDTH,
    .mask = TYPED(mask),
    .has_nan = TYPED(has_nan),
    .weigh_rows = TYPED(weigh_rows),
    .clear_hidden = TYPED(clear_hidden),
    .softmax = TYPED(softmax),
    .log_softmax = TYPED(log_softmax),
    .log_sum_exp = TYPED(log_sum_exp),
    .softmax_backward = TYPED(softmax_backward),
    .log_softmax_backward = TYPED(log_softmax_backward),
    .softmax_down = TYPED(softmax_down),
    .softmax_down_backward = TYPED(softmax_down_backward),
    .softmax_short = TYPED(softmax_short),
    .softmax_short_backward = TYPED(softmax_short_backward),
    .squared_errors = TYPED(squared_errors),
    .shared_loss = TYPED(shared_loss),
    .loss_backward = TYPED(loss_backward),
    .moments = TYPED(moments),
    .sum_of_squares = TYPED(sum_of_squares),
    .layer_norm = TYPED(layer_norm),
    .layer_norm_backward = TYPED(layer_norm_backward),
    .rescale = TYPED(rescale),
    .channel_totals = TYPED(channel_totals),
    .channel_backward = TYPED(channel_backward),
};

#undef T
#undef WIDTH
#undef VECTOR
