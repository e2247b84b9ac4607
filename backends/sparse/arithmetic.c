/* Pointwise ops and sums. A pointwise op runs as it is, on the elements of its operands at the result's
 * indices. */
#include "coo.h"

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
        moth_tensor *kept[] = {NULL, both_present(&work, slots, count)};
        out.indices = RUN(&work, "index", TENSOR(out.indices), TENSORS(kept, 2));
        out.values = RUN(&work, "index", TENSOR(out.values), TENSORS(kept + 1, 1));
    }
    return coo_return(&work, out);
}

/* The result has the indices of operand `which`, the only sparse one. */
static moth_status of_one_sparse(moth_call *call, int which) {
    steps work = {call};
    operands given = operands_of(call);
    moth_value *own = &given.args[which], *other = &given.args[!which];
    coo out = coo_coalesce(&work, unstretched(&work, own->tensor, steps_infer(&work)));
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
    return second && is_sparse(&call->args[0]) ? of_two_sparse(call, true) : of_one_sparse(call, second);
}

static moth_status divide(moth_call *call) {
    if (is_sparse(&call->args[1]))
        return moth_fail(call, "cannot divide by a sparse tensor; convert it with :to_dense()");
    return of_one_sparse(call, 0);
}

static moth_status neg(moth_call *call) {
    return of_one_sparse(call, 0);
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
