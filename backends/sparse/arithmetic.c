/* Pointwise ops and sums. A pointwise op runs as it is, on the elements of its operands at the result's
 * indices. */
#include "coo.h"

#include <math.h>
#include <string.h>

enum { MAX_OPERANDS = 2, MAX_ARGS = 3 };

typedef struct operands {
    moth_value args[MAX_ARGS];
} operands;

static operands operands_of(const moth_call *call) {
    operands given = {0};
    memcpy(given.args, call->args, (size_t)call->count * sizeof *call->args);
    return given;
}

/* The parts of a sparse operand, which must have the shape of the result. */
static coo unstretched(steps *work, const moth_tensor *x, const moth_tensor *result) {
    if (x->ndim != result->ndim || memcmp(x->shape, result->shape, (size_t)x->ndim * sizeof *x->shape) != 0)
        STEPS_FAIL(
            work,
            "a sparse tensor does not broadcast; give it the result's shape, or convert with :to_dense()");
    return coo_of(x);
}

static moth_tensor *both_present(steps *work, moth_tensor *const *slots, int64_t count) {
    moth_tensor *present[MAX_OPERANDS];
    for (int i = 0; i < MAX_OPERANDS; i++) {
        present[i] = RUN(work, "zeros", INT(count), DTYPE(MOTH_BOOL), DEVICE(slots[i]->device));
        CALL(work, "index_put_", TENSOR(present[i]), TENSORS(&slots[i], 1), BOOL(true));
    }
    return RUN(work, "logical_and", TENSOR(present[0]), TENSOR(present[1]));
}

/* The result has the indices that are in either operand, or only those that are in both. */
static moth_status of_two_sparse(moth_call *call, bool intersect) {
    steps work = {call};
    const moth_tensor *like = steps_infer(&work);
    coo a = unstretched(&work, call->args[0].tensor, like),
        b = unstretched(&work, call->args[1].tensor, like);
    coo out = a;
    moth_tensor *joined[] = {a.indices, b.indices};
    out.indices = RUN(&work, "cat", TENSORS(joined, 2), INT(2));
    moth_value all = TENSOR(coo_merge(&work, &out));
    int64_t count = out.indices->shape[1], split = a.values->numel;
    moth_tensor *slots[] = {RUN(&work, "slice", all, INT(1), INT(1), INT(split)),
                            RUN(&work, "slice", all, INT(1), INT(split + 1))};
    operands given = operands_of(call);
    given.args[0].tensor = sum_by_slot(&work, a.values, slots[0], count);
    given.args[1].tensor = sum_by_slot(&work, b.values, slots[1], count);
    out.values = steps_repeat(&work, given.args);
    if (intersect) {
        moth_tensor *is_nan = RUN(&work, "isnan", TENSOR(out.values)); /* as of 0 times an infinity */
        moth_tensor *kept[] = {
            NULL, RUN(&work, "logical_or", TENSOR(both_present(&work, slots, count)), TENSOR(is_nan))};
        out.indices = RUN(&work, "index", TENSOR(out.indices), TENSORS(kept, 2));
        out.values = RUN(&work, "index", TENSOR(out.values), TENSORS(kept + 1, 1));
    }
    return coo_return(&work, out);
}

/* Whether a number or a strided tensor is sure to leave a zero as it is: it is finite and, for a divisor,
 * nowhere zero. A tensor is read twice at most, and nothing of its size is made. */
static bool keeps_zeros(steps *work, moth_value other, bool divides) {
    if (other.kind == MOTH_KIND_TENSOR) {
        moth_value all = divides ? *CALL(work, "item", TENSOR(RUN(work, "all", other))) : BOOL(true);
        other = *CALL(work, "item", TENSOR(RUN(work, "sum", other)));
        return (all.kind == MOTH_KIND_BOOL ? all.boolean : all.integer) &&
               (other.kind != MOTH_KIND_FLOAT || isfinite(other.real));
    }
    if (other.kind == MOTH_KIND_FLOAT)
        return fabs(other.real) < 1e4 && (fabs(other.real) > 1e-4 || !divides); /* in any dtype */
    return !divides || (other.kind == MOTH_KIND_BOOL ? other.boolean : other.integer != 0);
}

/* Fails if the op makes a NaN of a zero that is not stored, as the result cannot hold that. `given` has the
 * operands of the call, of which `which` is the sparse one. */
static void check_zeros(steps *work, coo parts, operands given, int which) {
    int64_t size = 1;
    for (int d = 0; d < parts.ndim; d++)
        size *= parts.shape[d];
    given.args[which].tensor =
        RUN(work, "zeros", INTS(NULL, 0), DTYPE(parts.values->dtype), DEVICE(parts.values->device));
    moth_tensor *is_nan = RUN(work, "isnan", TENSOR(steps_repeat(work, given.args)));
    moth_tensor *stored = is_nan->ndim ? coo_gather(work, parts, is_nan)
                                       : RUN(work, "expand", TENSOR(is_nan), INTS(parts.values->shape, 1));
    int64_t in_all = CALL(work, "item", TENSOR(RUN(work, "sum", TENSOR(is_nan))))->integer;
    int64_t in_stored = CALL(work, "item", TENSOR(RUN(work, "sum", TENSOR(stored))))->integer;
    if (!work->status && in_all && in_all * (size / is_nan->numel) > in_stored)
        STEPS_FAIL(work, "a zero that is not stored would become NaN, as 0 / 0 and 0 * inf do; convert with "
                         ":to_dense(), or compute on :values()");
}

/* The result has the indices of operand `which`, the only sparse one. */
static moth_status of_one_sparse(moth_call *call, int which, bool divides) {
    steps work = {call};
    operands given = operands_of(call);
    moth_value *own = &given.args[which], *other = &given.args[!which];
    coo out = coo_coalesce(&work, unstretched(&work, own->tensor, steps_infer(&work)));
    /* A dense operand may be expanded to a vast shape, as the gradient of a sum is. */
    for (int d = 0; !work.status && other->kind == MOTH_KIND_TENSOR && d < other->tensor->ndim; d++) {
        if (other->tensor->strides[d] == 0 && other->tensor->shape[d] > 1)
            other->tensor = RUN(&work, "slice", *other, INT(d + 1), INT(1), INT(1));
    }
    if (call->count > 1 && !work.status && !keeps_zeros(&work, *other, divides))
        check_zeros(&work, out, given, which);
    own->tensor = out.values;
    if (other->kind == MOTH_KIND_TENSOR && other->tensor->ndim)
        other->tensor = coo_gather(&work, out, other->tensor);
    out.values = steps_repeat(&work, given.args);
    return coo_return(&work, out);
}

static moth_status as_dense(moth_call *call) {
    steps work = {call};
    operands given = operands_of(call);
    steps_infer(&work);
    for (moth_value *arg = given.args; arg < given.args + MAX_OPERANDS; arg++) {
        if (is_sparse(arg))
            arg->tensor = coo_to_dense(&work, coo_of(arg->tensor));
    }
    return steps_return(&work, steps_repeat(&work, given.args));
}

static moth_status add(moth_call *call) {
    return is_sparse(&call->args[0]) && is_sparse(&call->args[1]) ? of_two_sparse(call, false)
                                                                  : as_dense(call);
}

static moth_status add_in_place(moth_call *call) {
    if (is_sparse(&call->args[0]))
        return moth_fail(call, "cannot write to a sparse tensor; make a new one, or write to its values()");
    return as_dense(call);
}

static moth_status mul(moth_call *call) {
    bool second = is_sparse(&call->args[1]);
    return second && is_sparse(&call->args[0]) ? of_two_sparse(call, true)
                                               : of_one_sparse(call, second, false);
}

static moth_status divide(moth_call *call) {
    if (is_sparse(&call->args[1]))
        return moth_fail(call, "cannot divide by a sparse tensor; convert it with :to_dense()");
    return of_one_sparse(call, 0, true);
}

static moth_status neg(moth_call *call) {
    return of_one_sparse(call, 0, false);
}

/* A sum over all dimensions is strided. */
static moth_status sum(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    const moth_value *dims = &call->args[1];
    bool keepdim = call->args[2].boolean;
    steps work = {call};
    const moth_tensor *like = steps_infer(&work);
    coo out = coo_convert(&work, coo_of(x), like->dtype);
    if (work.status || dims->count == 0 || dims->count == x->ndim) {
        moth_tensor *total =
            RUN(&work, "sum", TENSOR(out.values), (moth_value){0}, BOOL(false), DTYPE(like->dtype));
        return steps_return(&work, RUN(&work, "view", TENSOR(total), INTS(like->shape, like->ndim)));
    }
    bool is_summed[MOTH_MAX_DIMS] = {0};
    for (int i = 0; i < dims->count; i++)
        is_summed[moth_dim_offset(dims->integers[i], x->ndim)] = true;
    moth_tensor *rows[MOTH_MAX_DIMS];
    out.ndim = 0;
    for (int d = 0; d < x->ndim; d++) {
        if (is_summed[d] && !keepdim)
            continue;
        moth_tensor *row = RUN(&work, "slice", TENSOR(out.indices), INT(1), INT(d + 1), INT(d + 1));
        rows[out.ndim] = is_summed[d] ? RUN(&work, "minimum", TENSOR(row), INT(1)) : row;
        out.shape[out.ndim] = like->shape[out.ndim];
        out.ndim++;
    }
    out.indices = RUN(&work, "cat", TENSORS(rows, out.ndim));
    out.coalesced = false;
    return coo_return(&work, coo_coalesce(&work, out));
}

const moth_kernel_options sparse_arithmetic[] = {
    HANDLER("add", add),           HANDLER("sub", add), HANDLER("add_", add_in_place),
    HANDLER("sub_", add_in_place), HANDLER("mul", mul), HANDLER("div", divide),
    HANDLER("neg", neg),           HANDLER("sum", sum), {0},
};
