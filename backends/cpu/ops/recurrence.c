/* The loop over time of a recurrent layer; lua/builtins/recurrence.lua has its equations. The sequences of a
 * batch are independent, so a task takes some of them through all the steps. A **plane** is one gate or state
 * of those sequences at one step. It is contiguous, so that the pointwise ops' loops do the arithmetic. */
#include "cpu/dense.h"
#include "cpu/lockstep/lockstep.h"
#include "cpu/simd/packed_loops.h"

#include <string.h>

enum {
    BLOCK_ROWS = 32, /* sequences, which share the cost of reading the weight */
    FEWEST_STEPS = 8 /* for which it pays to pack the weight */
};

/* The saved planes of an LSTM, and of a GRU. */
enum { INPUT, FORGET, CANDIDATE, OUTPUT, MEMORY };
enum { RESET, UPDATE, NEW, PRODUCT };

typedef struct job {
    bool in_lockstep;
    product_loop product;
    matrix right; /* the weight, as the k x n right side of each step's product */
    int64_t k, n;
    dense packed; /* its first `panels` */
    int64_t panels;
    union {
        float narrow[MAX_PARAMETERS];
        double wide[MAX_PARAMETERS];
    } alpha; /* of add and sub */
    dense inputs, h, c, weight, bias, output, saved;
    dense of_output, of_gates, of_h; /* gradients */
    dense memory;                    /* the last c, or the gradient of the first */
    int64_t steps, batch, size;      /* T, B and H */
    int64_t gates, planes, block_rows;
    bool is_relu;
} job;

/* The sequences from `first`, at one step. */
typedef struct block {
    const job *work;
    int64_t first, rows, step;
    int64_t row_bytes; /* of a plane */
} block;

static block block_of(const job *work, int64_t index) {
    int64_t first = index * work->block_rows;
    return (block){work, first, smaller(work->block_rows, work->batch - first), 0, work->size * work->h.size};
}

/* The block's rows in one of the matrices of a tensor, whose rows are `width` times H long. */
static char *rows_of(const block *part, const dense *tensor, int64_t index, int64_t width) {
    return tensor->data + (index * part->work->batch + part->first) * width * part->row_bytes;
}

static char *plane(const block *part, int64_t which) {
    return rows_of(part, &part->work->saved, part->step * part->work->planes + which, 1);
}

static char *previous_h(const block *part) {
    return part->step ? rows_of(part, &part->work->output, part->step - 1, 1)
                      : rows_of(part, &part->work->h, 0, 1);
}

static char *previous_c(const block *part) {
    return part->step ? plane(part, MEMORY - part->work->planes) : rows_of(part, &part->work->c, 0, 1);
}

/* Runs a pointwise op on planes, and gives `out`. */
static char *run(const block *part, int op, char *out, const char *a, const char *b) {
    const job *work = part->work;
    pointwise_loop_for(work->in_lockstep, work->h.dtype, op)(out, (const void *[]){a, b}, &work->alpha,
                                                             part->rows * work->size);
    return out;
}
#define RUN(op, out, a, b) run(part, POINTWISE_##op, out, a, b)

/* c = a right, or c += a right. The rows of c are n long, and those of a are `width` times H. */
static void multiply(const block *part, char *c, char *a, int64_t width, bool accumulate) {
    const job *work = part->work;
    int64_t done = work->panels * BEST_LEVEL(packed)->columns, size = work->h.size;
    matrix out = {c, work->n, 1}, left = {a, width * work->size, 1}, rest = work->right;
    BEST_LEVEL(packed)->multiply(out, left, (float *)work->packed.data, part->rows, work->panels, work->k,
                                 accumulate);
    out.data += done * size;
    rest.data += done * rest.column_stride * size;
    if (done < work->n)
        work->product(out, left, rest, part->rows, work->n - done, work->k, accumulate);
}

/* Copies H elements of each row. The widths are the lengths of the rows, in units of H. */
static void copy_rows(const block *part, char *to, int64_t to_width, const char *from, int64_t from_width) {
    for (int64_t row = 0, bytes = part->row_bytes; row < part->rows; row++)
        memcpy(to + row * to_width * bytes, from + row * from_width * bytes, (size_t)bytes);
}

/* Gives each gate the sum of its input and its product. A GRU's last gate gets only its product. */
static void sum_gates(const block *part, char *sums) {
    const job *work = part->work;
    const char *inputs = rows_of(part, &work->inputs, part->step, work->gates), *bias = work->bias.data;
    int64_t bytes = part->row_bytes, whole = work->gates == 3 ? NEW : work->gates;
    for (int64_t row = 0, at = 0; row < part->rows; row++, at += work->gates * bytes) {
        loops->of[work->h.dtype]->pointwise[POINTWISE_add](sums + at, (const void *[]){inputs + at, bias},
                                                           &work->alpha, whole * work->size);
        memcpy(sums + at + whole * bytes, bias + whole * bytes, (size_t)((work->gates - whole) * bytes));
    }
    multiply(part, sums, previous_h(part), 1, true);
}

static void activate(const block *part, int op, const char *sums, int64_t gate) {
    copy_rows(part, plane(part, gate), 1, sums + gate * part->row_bytes, part->work->gates);
    run(part, op, plane(part, gate), plane(part, gate), NULL);
}

static void lstm_step(const block *part, const char *sums, char *h) {
    for (int gate = INPUT; gate <= OUTPUT; gate++)
        activate(part, gate == CANDIDATE ? POINTWISE_tanh : POINTWISE_sigmoid, sums, gate);
    char *c = RUN(mul, plane(part, MEMORY), plane(part, FORGET), previous_c(part));
    RUN(add, c, c, RUN(mul, h, plane(part, INPUT), plane(part, CANDIDATE)));
    RUN(mul, h, plane(part, OUTPUT), RUN(tanh, h, c, NULL));
}

static void gru_step(const block *part, const char *sums, char *h) {
    char *n = plane(part, NEW);
    activate(part, POINTWISE_sigmoid, sums, RESET);
    activate(part, POINTWISE_sigmoid, sums, UPDATE);
    copy_rows(part, plane(part, PRODUCT), 1, sums + NEW * part->row_bytes, 3);
    copy_rows(part, n, 1, rows_of(part, &part->work->inputs, part->step, 3) + NEW * part->row_bytes, 3);
    RUN(tanh, n, RUN(add, n, n, RUN(mul, h, plane(part, RESET), plane(part, PRODUCT))), NULL);
    RUN(add, h, n, RUN(mul, h, plane(part, UPDATE), RUN(sub, h, previous_h(part), n)));
}

static void run_forward(const void *data, int64_t index, void *sums) {
    const job *work = data;
    block part = block_of(work, index);
    for (; part.step < work->steps; part.step++) {
        char *h = rows_of(&part, &work->output, part.step, 1);
        sum_gates(&part, sums);
        if (work->gates == 1)
            run(&part, work->is_relu ? POINTWISE_relu : POINTWISE_tanh, h, sums, NULL);
        else
            (work->gates == 4 ? lstm_step : gru_step)(&part, sums, h);
    }
    if (work->gates == 4)
        copy_rows(&part, rows_of(&part, &work->memory, 0, 1), 1, previous_c(&part), 1);
}

/* A GRU has the gradients of its inputs, and then those of its products. In other cells they are the same. */
static int64_t gradient_width(const job *work) {
    return work->gates == 3 ? 6 : work->gates;
}

static void store_gradient(const block *part, int64_t column, const char *gradient) {
    int64_t width = gradient_width(part->work);
    copy_rows(part, rows_of(part, &part->work->of_gates, part->step, width) + column * part->row_bytes, width,
              gradient, 1);
}

/* Turns the gradient of a gate into that of its sum, and stores that. */
static void through_gate(const block *part, int64_t gate, char *gradient) {
    int op = gate == CANDIDATE ? POINTWISE_tanh_backward : POINTWISE_sigmoid_backward; /* CANDIDATE is NEW */
    store_gradient(part, gate, run(part, op, gradient, gradient, plane(part, gate)));
}

static void lstm_step_backward(const block *part, char *of_h, char *spare) {
    char *of_c = rows_of(part, &part->work->memory, 0, 1), *squashed = spare + part->rows * part->row_bytes;
    through_gate(part, OUTPUT, RUN(mul, spare, of_h, RUN(tanh, squashed, plane(part, MEMORY), NULL)));
    RUN(add, of_c, of_c, RUN(tanh_backward, spare, RUN(mul, spare, of_h, plane(part, OUTPUT)), squashed));
    through_gate(part, INPUT, RUN(mul, spare, of_c, plane(part, CANDIDATE)));
    through_gate(part, FORGET, RUN(mul, spare, of_c, previous_c(part)));
    through_gate(part, CANDIDATE, RUN(mul, spare, of_c, plane(part, INPUT)));
    RUN(mul, of_c, of_c, plane(part, FORGET));
}

/* Leaves in `of_h` the part that reaches the previous h directly. */
static void gru_step_backward(const block *part, char *of_h, char *spare) {
    char *of_new = spare + part->rows * part->row_bytes;
    through_gate(part, UPDATE, RUN(mul, spare, of_h, RUN(sub, spare, previous_h(part), plane(part, NEW))));
    store_gradient(part, 3 + UPDATE, spare);
    through_gate(part, NEW, RUN(sub, of_new, of_h, RUN(mul, spare, of_h, plane(part, UPDATE))));
    memcpy(of_h, spare, (size_t)(part->rows * part->row_bytes));
    store_gradient(part, 3 + NEW, RUN(mul, spare, of_new, plane(part, RESET)));
    through_gate(part, RESET, RUN(mul, spare, of_new, plane(part, PRODUCT)));
    store_gradient(part, 3 + RESET, spare);
}

static void run_backward(const void *data, int64_t index, void *spare) {
    const job *work = data;
    block part = block_of(work, index);
    int64_t width = gradient_width(work);
    char *of_h = memset(rows_of(&part, &work->of_h, 0, 1), 0, (size_t)(part.rows * part.row_bytes));
    for (part.step = work->steps - 1; part.step >= 0; part.step--) {
        char *of_products =
            rows_of(&part, &work->of_gates, part.step, width) + (width - work->gates) * part.row_bytes;
        run(&part, POINTWISE_add, of_h, of_h, rows_of(&part, &work->of_output, part.step, 1));
        if (work->gates == 1)
            run(&part, work->is_relu ? POINTWISE_relu_backward : POINTWISE_tanh_backward, of_products, of_h,
                rows_of(&part, &work->output, part.step, 1));
        else
            (work->gates == 4 ? lstm_step_backward : gru_step_backward)(&part, of_h, spare);
        multiply(&part, of_h, of_products, width, work->gates == 3);
    }
}

/* `state` has the arguments h, c and weight. The results are given in their order. */
static moth_status start(moth_call *call, const moth_value *state, job *work, dense *const *results) {
    const moth_tensor *h = state[0].tensor, *weight = state[2].tensor;
    moth_dtype dtype = computing_dtype(h->dtype);
    *work = (job){in_lockstep(call),
                  product_loop_for(call, dtype),
                  .steps = call->args[0].tensor->shape[0],
                  .batch = h->shape[0],
                  .size = h->shape[1],
                  .gates = weight->shape[0] / h->shape[1],
                  .block_rows = divide_up(h->shape[0], divide_up(h->shape[0], BLOCK_ROWS)),
                  .is_relu = strcmp(call->args[call->count - 1].string, "relu") == 0};
    work->planes = work->gates + 1;
    if (dtype == MOTH_FLOAT32)
        work->alpha.narrow[0] = 1;
    else
        work->alpha.wide[0] = 1;
    for (int i = 0; i < 3; i++)
        MOTH_TRY(dense_start(call, strided_of(call->results[i].tensor), dtype, results[i]));
    if (state[1].kind == MOTH_KIND_TENSOR)
        MOTH_TRY(dense_read(call, strided_of(state[1].tensor), dtype, &work->c));
    MOTH_TRY(dense_read(call, strided_of(weight), dtype, &work->weight));
    return dense_read(call, strided_of(h), dtype, &work->h);
}

static moth_status pack_weight(moth_call *call, job *work, bool transposed) {
    int64_t size = work->size, columns = BEST_LEVEL(packed)->columns;
    matrix right = work->right = (matrix){work->weight.data, transposed ? 1 : size, transposed ? size : 1};
    work->k = transposed ? size : work->gates * size;
    work->n = transposed ? work->gates * size : size;
    if (work->h.dtype != MOTH_FLOAT32 || work->steps < FEWEST_STEPS || work->n < columns || work->in_lockstep)
        return MOTH_OK;
    work->panels = work->n / columns;
    const int64_t shape[] = {work->panels, work->k, columns};
    const int64_t strides[] = {columns * right.column_stride, right.row_stride, right.column_stride};
    return dense_read(call, strided_make(right.data, MOTH_FLOAT32, 3, shape, strides), MOTH_FLOAT32,
                      &work->packed);
}

/* Runs each block, with scratch memory for four planes. */
static moth_status finish(moth_call *call, const job *work, scratch_work task, dense *const *results) {
    int threads = threads_for(call, (double)(work->steps * work->batch) * (double)work->weight.count);
    MOTH_TRY(cpu_for_uncleared_tasks(call, divide_up(work->batch, work->block_rows), threads,
                                     4.0 * (double)(work->block_rows * work->size * work->h.size), task,
                                     work));
    for (int i = 0; i < 3; i++)
        dense_finish(call, results[i]);
    return MOTH_OK;
}

static moth_status recurrence(moth_call *call) {
    job work;
    dense *const results[] = {&work.output, &work.memory, &work.saved};
    if (call->args[0].tensor->numel == 0)
        return MOTH_OK;
    MOTH_TRY(start(call, call->args + 1, &work, results));
    MOTH_TRY(dense_read(call, strided_of(call->args[0].tensor), work.h.dtype, &work.inputs));
    MOTH_TRY(dense_read_or(call, &call->args[4], work.gates * work.size, false, work.h.dtype, &work.bias));
    MOTH_TRY(pack_weight(call, &work, true));
    return finish(call, &work, run_forward, results);
}

static moth_status recurrence_backward(moth_call *call) {
    job work;
    dense of_c, *const results[] = {&work.of_gates, &work.of_h, &work.memory};
    if (call->args[0].tensor->numel == 0)
        return MOTH_OK;
    MOTH_TRY(start(call, call->args + 4, &work, results));
    MOTH_TRY(dense_read(call, strided_of(call->args[0].tensor), work.h.dtype, &work.of_output));
    MOTH_TRY(dense_read(call, strided_of(call->args[2].tensor), work.h.dtype, &work.output));
    if (work.gates > 1)
        MOTH_TRY(dense_read(call, strided_of(call->args[3].tensor), work.h.dtype, &work.saved));
    if (work.gates == 4) {
        MOTH_TRY(dense_read_or(call, &call->args[1], work.h.count, false, work.h.dtype, &of_c));
        memcpy(work.memory.data, of_c.data, (size_t)(of_c.count * of_c.size));
    }
    MOTH_TRY(pack_weight(call, &work, false));
    return finish(call, &work, run_backward, results);
}

const moth_kernel_options cpu_recurrence_kernels[] = {
    KERNEL("recurrence", recurrence, NULL),
    KERNEL("recurrence_backward", recurrence_backward, NULL),
    {0},
};
