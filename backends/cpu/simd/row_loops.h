/* The inner loops of softmax, cross entropy and the norms, over contiguous float32 or float64. */
#ifndef MOTH_ROW_LOOPS_H
#define MOTH_ROW_LOOPS_H

#include "levels.h"
#include "moth.h"

/* `count` runs of `length` elements, which start `stride` apart. */
typedef struct runs {
    int64_t count, length, stride;
} runs;

/* The most columns that a loop down the columns takes at once. */
enum { PANEL = 128 };

/* The most elements that a loop along short rows takes at once. */
enum { BLOCK_OF_ROWS = 512 };

typedef struct moments {
    double mean, variance;
} moments;

/* (x - mean) * scale is at mean 0 and variance 1. */
typedef struct standard {
    double mean, scale;
} standard;

/* The logarithm of a sum of exponentials, in two parts, since their sum would lose digits. */
typedef struct log_sum {
    double largest, rest;
} log_sum;

/* The factor of each log-probability in cross entropy: weight * (keep * probability + spread). */
typedef struct class_shares {
    const void *weight;
    const void *probabilities; /* NULL for zeros */
    double keep, spread;
} class_shares;

typedef struct row_loops {
    int64_t long_row; /* a row of fewer elements is short */
    /* Scales the scores of attention and applies a mask, if it is not NULL, whose elements are `step` apart.
     */
    void (*mask)(void *scores, double scale, const void *mask, int64_t step, bool is_bool, int64_t count);
    bool (*has_nan)(const void *x, int64_t count);
    /* A weighted sum of `count` rows, each of `length` elements, without the rows whose weight is 0. */
    void (*weigh_rows)(void *out, const void *weights, int64_t count, const void *rows, int64_t row_step,
                       int64_t step, int64_t length);
    /* Sets `x` to 0 wherever its weight is 0. */
    void (*clear_hidden)(void *x, const void *weights, int64_t count);
    /* A row of only -inf gives NaN or, if `masked`, zeros. `out` may be `x`. */
    void (*softmax)(void *out, const void *x, int64_t count, bool masked);
    void (*log_softmax)(void *out, const void *x, int64_t count);
    log_sum (*log_sum_exp)(const void *x, int64_t count);
    /* The result may be `grad`. */
    void (*softmax_backward)(void *result, const void *grad, const void *out, int64_t count, double factor);
    void (*log_softmax_backward)(void *result, const void *grad, const void *out, int64_t count);
    /* The softmaxes and their gradients down the columns of some runs, each of up to PANEL elements. */
    void (*softmax_down)(void *out, const void *x, runs where, bool log);
    void (*softmax_down_backward)(void *result, const void *grad, const void *out, runs where, bool log);
    /* The softmaxes and their gradients along `rows` short rows. If `sums` is not NULL, it gets each row's
     * log_sum_exp instead. */
    void (*softmax_short)(void *out, log_sum *sums, const void *x, int64_t rows, int64_t length, bool log);
    void (*softmax_short_backward)(void *result, const void *grad, const void *out, int64_t rows,
                                   int64_t length, bool log);

    /* Writes each (x - target)^2, and gives their sum. */
    double (*squared_errors)(void *out, const void *x, const void *target, int64_t count);
    /* The sum of the shares times the negated log-probabilities. */
    double (*shared_loss)(const void *x, log_sum total, const class_shares *shares, int64_t count);
    /* factor * (softmax * the sum of the shares - the shares), with `extra` added to the share of `label`.
     * The other shares may be NULL, for zeros. If `x` is NULL, `result` holds the softmax already. */
    void (*loss_backward)(void *result, const void *x, const class_shares *shares, int64_t label,
                          double extra, double factor, int64_t count);

    moments (*moments)(const void *x, runs where);
    double (*sum_of_squares)(const void *x, int64_t count);
    void (*layer_norm)(void *out, const void *x, standard by, const void *weight, const void *bias,
                       int64_t count);
    /* Adds to `totals`, which has the gradient of the weight, and then that of the bias. Unless it `centres`,
     * the mean is a constant, as in RMS norm. */
    void (*layer_norm_backward)(void *result, double *totals, const void *grad, const void *x, standard by,
                                const void *weight, int64_t count, bool centres);
    /* (x - mean) * scale + bias */
    void (*rescale)(void *out, const void *x, runs where, standard by, double bias);
    /* Gives the gradients of one channel's weight and bias. */
    void (*channel_totals)(double *weight, double *bias, const void *grad, const void *x, runs where,
                           standard by);
    /* (grad - offset - slope * (x - mean)) * scale */
    void (*channel_backward)(void *result, const void *grad, const void *x, runs where, standard by,
                             double offset, double slope);
} row_loops;

typedef struct row_loop_set {
    const row_loops *of[MOTH_FLOAT64 + 1];
} row_loop_set;

DECLARE_LEVELS(const row_loop_set, row_loops);

#endif
