/* Runs the scalar functions of scalar_ops.h over tensors. */
#include "common/dims.h"
#include "cpu/convert.h"
#include "cpu/lockstep/lockstep.h"
#include "cpu/strided.h"

#include <string.h>

typedef union numbers {
    int32_t int32[MAX_PARAMETERS];
    int64_t int64[MAX_PARAMETERS];
    float float32[MAX_PARAMETERS];
    double float64[MAX_PARAMETERS];
} numbers;

typedef struct plan {
    const scalar_function *op;
    pointwise_loop loop;
    moth_dtype dtype, out_dtype; /* what the loop takes and gives */
    numbers parameters;
} plan;

/* Writes a number `count` times, in one of the dtypes that loops compute in. */
static inline void repeat_number(void *into, moth_dtype dtype, const moth_value *number, int64_t count) {
    bool real = number->kind == MOTH_KIND_FLOAT;
    int64_t whole = number->kind == MOTH_KIND_BOOL ? number->boolean : number->integer;
    if (dtype == MOTH_FLOAT32) {
        float value = real ? (float)number->real : (float)whole;
        for (int64_t i = 0; i < count; i++)
            ((float *)into)[i] = value;
    } else {
        plane target = {into, dtype, 0, moth_dtype_size(dtype)},
              source = {(char *)&number->integer, number_dtype(number)};
        converter_for(source.dtype, dtype)(&target, &source, 1, count);
    }
}

typedef struct job {
    const plan *how;
    strided out, in[MAX_OPERANDS];
    int64_t block, row;         /* no block runs over the end of a row, unless that is 0 */
    bool repeats[MAX_OPERANDS]; /* every block of it is the same, so it is read once */
} job;

/* The stack that the buffers of the operands and the result share. */
enum { ROOM = 3 * sizeof(block_buffer) };

static void run_range(const void *data, int64_t start, int64_t end) {
    const job *work = data;
    const plan *how = work->how;
    _Alignas(64) char buffers[ROOM];
    int64_t share = ROOM / (how->op->operands + 1);
    char *result = buffers + ROOM - share;
    const void *in[MAX_OPERANDS] = {0};
    for (int64_t count, whole; (whole = smaller(work->block, end - start)) > 0; start += count) {
        count = work->row ? smaller(whole, work->row - start % work->row) : whole;
        for (int i = 0; i < how->op->operands; i++) {
            int64_t wanted = work->repeats[i] ? whole : count; /* a later block may be longer than this one */
            if (!in[i] || !work->repeats[i])
                in[i] = strided_read(&work->in[i], start, wanted, how->dtype, buffers + i * share);
        }
        void *direct = strided_direct(&work->out, start, count, how->out_dtype);
        how->loop(direct ? direct : result, in, &how->parameters, count);
        if (!direct)
            strided_scatter(&work->out, start, count, how->out_dtype, result);
    }
}

/* A transposed operand is much faster to copy than to read in order, and a new result has room for one. */
static void gather_transposed(const moth_call *call, job *work) {
    int operands = work->how->op->operands;
    for (int i = 0; i < operands; i++) {
        if (work->in[i].data == work->out.data)
            return;
    }
    for (int i = 0; i < operands && work->out.dtype == work->how->dtype; i++) {
        if (!work->repeats[i] &&
            strided_transpose(call, &work->out, &work->in[i], call->results[0].tensor->numel)) {
            work->in[i] = work->out;
            return;
        }
    }
}

static bool needs_no_buffer(const job *work, int64_t count) {
    for (int i = 0; i < work->how->op->operands; i++) {
        if (!strided_direct(&work->in[i], 0, count, work->how->dtype))
            return false;
    }
    return strided_direct(&work->out, 0, count, work->how->out_dtype);
}

__attribute__((noinline)) static void run_strided(const moth_call *call, const plan *how,
                                                  const moth_value *operands) {
    const moth_tensor *out = call->results[0].tensor;
    int order[MOTH_MAX_DIMS];
    memory_order(out, order);
    job work = {how, strided_broadcast(&call->results[0], out->ndim, out->shape, order)};
    int64_t unit = 1; /* a multiple of the periods, and of the vector length if there is room */
    int64_t most = smaller(BLOCK, ROOM / ((how->op->operands + 1) * moth_dtype_size(how->dtype)));
    for (int i = 0; i < how->op->operands; i++) {
        work.in[i] = strided_broadcast(&operands[i], out->ndim, out->shape, order);
        int64_t period = strided_period(&work.in[i]);
        work.repeats[i] = period > 0 && period <= most; /* periods are trailing sizes, so they nest */
        unit = work.repeats[i] && period > unit ? period : unit;
    }
    if (out->numel > BLOCK)
        gather_transposed(call, &work);
    for (int i = 0; unit == 1 && i < how->op->operands; i++) {
        int64_t row = work.in[i].shape[work.in[i].ndim - 1];
        if (work.in[i].ndim > 1 && row >= most / 2 && (!work.row || row < work.row))
            work.row = row; /* so that the operand is read where it lies */
    }
    while (unit % LANES && 2 * unit <= most)
        unit *= 2;
    work.block = out->numel > BLOCK && needs_no_buffer(&work, out->numel) ? GRAIN : most / unit * unit;
    cpu_for_ranges(call, out->numel, GRAIN / work.block * work.block, run_range, &work);
}

/* The short way for small tensors that need no iterator. Gives false if these do. An operand that is a number
 * is repeated into its part of `buffers`. */
static inline bool run_direct(const moth_tensor *out, const plan *how, const moth_value *operands,
                              char *buffers, size_t part) {
    if (!out->contiguous || out->dtype != how->out_dtype)
        return false;
    const void *in[MAX_OPERANDS] = {0};
    for (int i = 0; i < how->op->operands; i++) {
        const moth_tensor *x = operands[i].kind == MOTH_KIND_TENSOR ? operands[i].tensor : NULL;
        if (x && (x->numel != out->numel || !x->contiguous || x->dtype != how->dtype))
            return false;
        if (!x)
            repeat_number(buffers + i * part, how->dtype, &operands[i], out->numel);
        in[i] = x ? x->data : buffers + i * part;
    }
    how->loop(out->data, in, &how->parameters, out->numel);
    return true;
}

/* Inlined, this would leave its buffers on the stack under run_strided. */
__attribute__((noinline)) static bool run_block(const moth_tensor *out, const plan *how,
                                                const moth_value *operands) {
    block_buffer buffers[MAX_OPERANDS];
    return out->numel <= BLOCK && run_direct(out, how, operands, (char *)buffers, sizeof *buffers);
}

/* An operand may be wider than the dtype that it promotes to, and a comparison must see all of it. */
static moth_dtype integer_dtype(const moth_value *operands, int count) {
    for (int i = 0; i < count; i++) {
        const moth_value *each = &operands[i];
        if (each->kind == MOTH_KIND_TENSOR
                ? each->tensor->dtype == MOTH_INT64
                : each->kind == MOTH_KIND_INT && each->integer != (int32_t)each->integer)
            return MOTH_INT64;
    }
    return MOTH_INT32;
}

__attribute__((noinline)) static void set_later_parameters(plan *how, const moth_value *given, int count) {
    for (int64_t i = 1; i < count; i++)
        repeat_number((char *)&how->parameters + i * moth_dtype_size(how->dtype), how->dtype, &given[i], 1);
}

/* `args` are the op's operands, then its parameters. */
static inline moth_status run(moth_call *call, const scalar_function *op, const moth_value *args, int count) {
    if (!KEEPS_EVERY_DTYPE && !KEEPS_DTYPE(call->dtype))
        return cpu_refuse_dtype(call, call->dtype);
    plan how = {op, .dtype = computing_dtype(call->dtype)};
    if (how.dtype == MOTH_INT32)
        how.dtype = integer_dtype(args, op->operands);
    how.out_dtype = op->is_test ? MOTH_BOOL : how.dtype;
    how.loop = pointwise_loop_for(in_lockstep(call), how.dtype, op->id);
    if (count > op->operands) {
        repeat_number(&how.parameters, how.dtype, &args[op->operands], 1);
        if (count > op->operands + 1)
            set_later_parameters(&how, &args[op->operands], count - op->operands);
    }
    const moth_tensor *out = call->results[0].tensor;
    _Alignas(64) int64_t few[MAX_OPERANDS][LANES];
    if (!(out->numel <= LANES ? run_direct(out, &how, args, (char *)few, sizeof *few)
                              : run_block(out, &how, args)))
        run_strided(call, &how, args);
    return MOTH_OK;
}

FLATTEN static moth_status pointwise(moth_call *call) {
    return run(call, call->data, call->args, call->count);
}

static moth_status comparison(moth_call *call) {
    moth_value args[] = {call->args[0], call->args[1]};
    for (int i = 0; i < 2 && (call->dtype == MOTH_FLOAT16 || call->dtype == MOTH_BFLOAT16); i++) {
        const moth_tensor *x = args[i].kind == MOTH_KIND_TENSOR ? args[i].tensor : NULL;
        uint16_t narrow;
        if (!x || x->ndim == 0) {
            convert_one(&narrow, call->dtype, x ? x->data : &args[i].integer,
                        x ? x->dtype : number_dtype(&args[i]));
            convert_one(&args[i].real, MOTH_FLOAT64, &narrow, call->dtype);
            args[i].kind = MOTH_KIND_FLOAT;
        }
    }
    return run(call, call->data, args, 2);
}

static bool has_zero(const moth_value *operand, const moth_tensor *out) {
    strided divisor = strided_broadcast(operand, out->ndim, out->shape, NULL);
    int64_t period = strided_period(&divisor), end = period ? smaller(period, out->numel) : out->numel;
    block_buffer buffer;
    for (int64_t start = 0, count; (count = smaller(BLOCK, end - start)) > 0; start += count) {
        if (memchr(strided_read(&divisor, start, count, MOTH_BOOL, &buffer), 0, (size_t)count))
            return true;
    }
    return false;
}

static moth_status division(moth_call *call) {
    if (!moth_dtype_is_float(call->dtype) && has_zero(&call->args[1], call->results[0].tensor))
        return moth_fail(call, "integer division by zero");
    return pointwise(call);
}

FLATTEN static moth_status in_its_form(moth_call *call) {
    const scalar_function *op = call->data;
    scalar_call form;
    scalar_call_start(&form, op->id, call->args, call->count);
    return run(call, form.function, form.args, form.count);
}

void cpu_add_into(moth_dtype dtype, void *sums, const void *terms, int64_t count) {
    numbers alpha = {.int64 = {0}};
    convert_one(&alpha, dtype, &(int64_t){1}, MOTH_INT64);
    loops->of[dtype]->pointwise[POINTWISE_add](sums, (const void *[]){sums, terms}, &alpha, count);
}

moth_status cpu_add_pointwise_kernels(moth_context *context, moth_backend *backend) {
    for (const scalar_function *op = scalar_functions; op < scalar_functions + POINTWISE_COUNT; op++) {
        moth_kernel kernel = pointwise_compares(op->id)    ? comparison
                             : pointwise_divides(op->id)   ? division
                             : pointwise_has_forms(op->id) ? in_its_form
                                                           : pointwise;
        if (pointwise_is_op(op->id))
            MOTH_TRY(
                moth_kernel_add(context, backend, &(moth_kernel_options){op->name, kernel, op, MOTH_SOURCE}));
    }
    return MOTH_OK;
}
