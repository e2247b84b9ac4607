/* Ops that make tensors from nothing. */
#include "rules.h"

#include <math.h>

#define OPTIONS "*, dtype? dtype=None, device? device=None) -> Tensor"
#define RANDOM_OPTIONS "*, dtype? dtype=None, device? device=None, Generator? generator=None) -> Tensor"

static moth_dtype chosen_dtype(const moth_call *call, moth_dtype otherwise) {
    return dtype_or(&call->args[call->op->device_arg - 1], otherwise);
}

static moth_status output_shaped(moth_call *call, const moth_value *shape, moth_dtype otherwise) {
    return moth_call_output(call, 0, chosen_dtype(call, otherwise), shape->count, shape->integers);
}

static moth_status from_shape(moth_call *call) {
    return output_shaped(call, &call->args[0], MOTH_FLOAT32);
}

static moth_status from_tensor(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    return moth_call_output(call, 0, chosen_dtype(call, x->dtype), x->ndim, x->shape);
}

static moth_status full(moth_call *call) {
    const moth_value *value = &call->args[1];
    moth_dtype dtype = chosen_dtype(call, value->kind == MOTH_KIND_BOOL ? MOTH_BOOL
                                          : value_is_lua_int64(value)   ? MOTH_INT64
                                                                        : MOTH_FLOAT32);
    MOTH_TRY(check_fits(call, value, dtype));
    return output_shaped(call, &call->args[0], dtype);
}

static moth_status fill_zeros(moth_call *call) {
    return write_into(call, call->results[0].tensor, value_of_number(0));
}

static moth_status fill_ones(moth_call *call) {
    return write_into(call, call->results[0].tensor, value_of_number(1));
}

static moth_status fill_value(moth_call *call) {
    moth_value value = call->args[1];
    value.count = 0; /* a dtype that was asked for may drop a Lua number's fraction */
    return write_into(call, call->results[0].tensor, value);
}

static moth_status eye(moth_call *call) {
    int64_t shape[] = {call->args[0].integer, call->args[call->args[1].kind == MOTH_KIND_INT].integer};
    return moth_call_output(call, 0, chosen_dtype(call, MOTH_FLOAT32), 2, shape);
}

static moth_status fill_eye(moth_call *call) {
    moth_tensor *out = call->results[0].tensor, *diagonal;
    int64_t rows = out->shape[0], columns = out->shape[1];
    layout where = {.ndim = 1, .shape = {rows < columns ? rows : columns}, .strides = {columns + 1}};
    MOTH_TRY(fill_zeros(call));
    MOTH_TRY(call_temporary_view(call, out, &where, &diagonal));
    return write_into(call, diagonal, value_of_number(1));
}

/* A 1-d result whose values lie between the first two arguments. */
static moth_status output_between(moth_call *call, moth_dtype otherwise, int64_t count) {
    moth_dtype dtype = chosen_dtype(call, otherwise);
    if (dtype == MOTH_BOOL)
        return moth_fail(call, "cannot count in bool");
    for (int i = 0; i < 2 && count > 0; i++)
        MOTH_TRY(check_fits(call, &call->args[i], dtype));
    return moth_call_output(call, 0, dtype, 1, &count);
}

/* How many whole steps lead from the first argument towards the second, or -1 if that lies behind it. Past
 * 2^53 a double would miscount. */
static double whole_steps(const moth_value *args) {
    int64_t first = value_as_integer(&args[0]), last = value_as_integer(&args[1]),
            step = value_as_integer(&args[2]);
    if (step == 0 || (step > 0 ? last < first : last > first))
        return -1;
    uint64_t span = (uint64_t)last - (uint64_t)first,
             steps = step > 0 ? span / (uint64_t)step : -span / -(uint64_t)step;
    return (double)steps;
}

static moth_status range(moth_call *call) {
    const moth_value *args = call->args;
    double first = value_as_number(&args[0]), last = value_as_number(&args[1]),
           step = value_as_number(&args[2]);
    if (!isfinite(first) || !isfinite(last) || !isfinite(step) || step == 0)
        return moth_fail(call, "cannot count from %g to %g in steps of %g", first, last, step);
    bool whole =
        args[0].kind != MOTH_KIND_FLOAT && args[1].kind != MOTH_KIND_FLOAT && args[2].kind != MOTH_KIND_FLOAT;
    /* The allowance keeps `last` in range(0, 0.3, 0.1), whose quotient rounds to just under 3. */
    double count = (whole ? whole_steps(args) : floor((last - first) / step * (1 + 0x1p-48))) + 1;
    if (!(count <= (double)MAX_ELEMENTS))
        return moth_fail(call, "%g elements are too many", count);
    return output_between(call, whole ? MOTH_INT64 : MOTH_FLOAT32, count > 0 ? (int64_t)count : 0);
}

static moth_status linspace(moth_call *call) {
    return output_between(call, MOTH_FLOAT32, call->args[2].integer);
}

static moth_status random_floats(moth_call *call) {
    MOTH_TRY(check_float(call, chosen_dtype(call, MOTH_FLOAT32)));
    return from_shape(call);
}

static moth_status randint(moth_call *call) {
    int64_t low = call->args[0].integer, high = call->args[1].integer;
    if (low > high)
        return moth_fail(call, "the range from %" PRId64 " to %" PRId64 " is empty", low, high);
    static const int digits[] = {
        [MOTH_FLOAT16] = 11, [MOTH_BFLOAT16] = 8, [MOTH_FLOAT32] = 24, [MOTH_FLOAT64] = 53};
    moth_dtype dtype = chosen_dtype(call, MOTH_INT64);
    int64_t exact = INT64_C(1) << digits[dtype]; /* the integers up to here are all in the dtype */
    if (dtype_category(dtype) != 1 && (high > exact || low < (dtype == MOTH_BOOL ? 0 : -exact)))
        return moth_fail(call, "%s lacks some of the integers from %" PRId64 " to %" PRId64,
                         moth_dtype_name(dtype), low, high);
    for (int i = 0; i < 2; i++)
        MOTH_TRY(check_fits(call, &call->args[i], dtype));
    return output_shaped(call, &call->args[2], dtype);
}

static moth_status randperm(moth_call *call) {
    moth_dtype dtype = chosen_dtype(call, MOTH_INT64);
    if (dtype_category(dtype) != 1)
        return moth_fail(call, "needs an integer dtype, got %s", moth_dtype_name(dtype));
    MOTH_TRY(check_fits(call, &call->args[0], dtype));
    return moth_call_output(call, 0, dtype, 1, &call->args[0].integer);
}

const op_row make_ops[] = {
    PORTABLE_OP("empty(int[] shape, " OPTIONS, TAG_FACTORY | TAG_UNINITIALIZED | SAME_BITS, from_shape,
                nothing_to_compute),
    PORTABLE_OP("zeros(int[] shape, " OPTIONS, TAG_FACTORY | COPIES | SAME_BITS, from_shape, fill_zeros),
    PORTABLE_OP("zeros_like(Tensor x, " OPTIONS, TAG_FACTORY | SAME_BITS, from_tensor, fill_zeros),
    PORTABLE_OP("ones(int[] shape, " OPTIONS, TAG_FACTORY | COPIES | SAME_BITS, from_shape, fill_ones),
    PORTABLE_OP("full(int[] shape, Scalar fill_value, " OPTIONS, TAG_FACTORY | COPIES | SAME_BITS, full,
                fill_value),
    PORTABLE_OP("eye(int n, int? m=None, " OPTIONS, TAG_FACTORY | SAME_BITS, eye, fill_eye),
    OP("range(Scalar first, Scalar last, Scalar step=1, " OPTIONS, TAG_FACTORY | SAME_BITS, range),
    OP("linspace(float first, float last, int steps, " OPTIONS, TAG_FACTORY | SAME_BITS, linspace),
    OP("rand(int[] shape, " RANDOM_OPTIONS, TAG_FACTORY | TAG_RANDOM | SAME_BITS, random_floats),
    OP("randn(int[] shape, " RANDOM_OPTIONS, TAG_FACTORY | TAG_RANDOM | SAME_BITS, random_floats),
    OP("randint(int low, int high, int[] shape, " RANDOM_OPTIONS, TAG_FACTORY | TAG_RANDOM | SAME_BITS,
       randint),
    OP("randperm(int n, " RANDOM_OPTIONS, TAG_FACTORY | TAG_RANDOM | SAME_BITS, randperm),
    {0},
};
