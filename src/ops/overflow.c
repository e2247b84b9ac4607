#include "overflow.h"

#include "core/context.h"
#include "rules.h"

#include <stdio.h>

/* Up to so many elements on the host, trying each is faster than a reduction. */
enum { FEW_ELEMENTS = 128 };

/* `a + alpha * b`, and so on, of which the true value must be in the range of `dtype`. */
typedef struct expression {
    arithmetic kind;
    moth_value operands[2];
    int64_t alpha;
    moth_dtype dtype;
} expression;

static const int64_t LIMITS[][2] = {[MOTH_BOOL] = {0, 1},
                                    [MOTH_UINT8] = {0, UINT8_MAX},
                                    [MOTH_INT8] = {INT8_MIN, INT8_MAX},
                                    [MOTH_INT32] = {INT32_MIN, INT32_MAX},
                                    [MOTH_INT64] = {INT64_MIN, INT64_MAX}};

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    bool is_unit = base == 1 || base == -1;
    *result = is_unit && exponent % 2 ? base : 1;
    for (int64_t i = 0; i < exponent && *result && !is_unit; i++) {
        if (__builtin_mul_overflow(*result, base, result))
            return true;
    }
    return exponent < 0 && !is_unit;
}

static inline bool fits(const expression *self, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows;
    if (self->kind == POWER)
        overflows = power_overflows(a, b, &result);
    else if (self->kind == FLOOR_DIVISION) /* only a change of sign can leave the range */
        overflows = b == -1 && __builtin_sub_overflow(0, a, &result);
    else if (self->kind == MULTIPLICATION)
        overflows = __builtin_mul_overflow(a, b, &result);
    else
        overflows = __builtin_mul_overflow(b, self->alpha, &b) ||
                    (self->kind == ADDITION ? __builtin_add_overflow(a, b, &result)
                                            : __builtin_sub_overflow(a, b, &result));
    return !overflows && result >= LIMITS[self->dtype][0] && result <= LIMITS[self->dtype][1];
}

/* Where a tensor that broadcasts to `out` has the element for position `i` of that. */
static int64_t offset_of(const moth_tensor *x, const moth_tensor *out, int64_t i) {
    int64_t offset = 0;
    for (int d = x->ndim - 1, same = out->ndim - 1; d >= 0; d--, i /= out->shape[same--])
        offset += x->shape[d] > 1 ? i % out->shape[same] * x->strides[d] : 0;
    return offset;
}

/* The operand is a number, or a tensor on the host. */
static inline int64_t element(const moth_value *operand, const moth_tensor *out, int64_t i) {
    if (operand->kind != MOTH_KIND_TENSOR)
        return value_as_integer(operand);
    const moth_tensor *x = operand->tensor;
    int64_t at = x->contiguous && x->numel == out->numel ? i : offset_of(x, out, i);
    return x->dtype == MOTH_INT64   ? ((const int64_t *)x->data)[at]
           : x->dtype == MOTH_INT32 ? ((const int32_t *)x->data)[at]
           : x->dtype == MOTH_INT8  ? ((const int8_t *)x->data)[at]
                                    : ((const uint8_t *)x->data)[at];
}

static moth_status move_to_host(moth_call *call, moth_value *operand) {
    if (operand->kind != MOTH_KIND_TENSOR || !operand->tensor->device->driver)
        return MOTH_OK;
    return copy_to_host(call, operand->tensor, operand->tensor->dtype, &operand->tensor);
}

static moth_status fail_overflow(const moth_call *call, const expression *self, int64_t a, int64_t b) {
    static const char *const signs[] = {"+", "-", "*", "//", "^"};
    char factor[32] = "";
    if (self->alpha != 1)
        snprintf(factor, sizeof factor, "%" PRId64 " * ", self->alpha);
    return moth_fail(call,
                     "%" PRId64 " %s %s%" PRId64 " does not fit in %s; convert the tensor first, as by "
                     ":to(\"float32\"), or write the number with LL for arithmetic that wraps",
                     a, signs[self->kind], factor, b, moth_dtype_name(self->dtype));
}

static moth_status check_each(moth_call *call, expression *self, const moth_tensor *out) {
    for (int i = 0; i < 2; i++)
        MOTH_TRY(move_to_host(call, &self->operands[i]));
    for (int64_t i = 0; i < out->numel; i++) {
        int64_t a = element(&self->operands[0], out, i), b = element(&self->operands[1], out, i);
        if (!fits(self, a, b))
            return fail_overflow(call, self, a, b);
    }
    return MOTH_OK;
}

/* One end of the range of an operand's elements. It starts as the limit of the dtype. */
typedef struct bound {
    int64_t value;
    moth_tensor *unread; /* the operand, while a reduction could find a tighter bound */
} bound;

static moth_status tighten(moth_call *call, bound *self, const moth_op *reduction) {
    moth_value args[] = {value_of_tensor(self->unread), {0}, {.kind = MOTH_KIND_BOOL}}, found = args[0];
    MOTH_TRY(call_inner(call, reduction, args, &found.tensor));
    MOTH_TRY(move_to_host(call, &found));
    *self = (bound){element(&found, found.tensor, 0)};
    return MOTH_OK;
}

/* Tries the corners of the operands' ranges, where a result is at its extremes. `x + 1` thus reads x once, to
 * find its maximum. If `proven` is false, the elements may fit even so. */
static moth_status check_bounds(moth_call *call, const expression *self, bool *proven) {
    const moth_op *reductions[] = {op_amin, op_amax};
    const running_call *own = running(call);
    bound bounds[2][2];
    for (int i = 0; i < 4; i++) {
        const moth_value *operand = &self->operands[i / 2];
        moth_tensor *x = operand->kind == MOTH_KIND_TENSOR ? operand->tensor : NULL;
        bool reduces = x && !own->device->shapes_only && x->device == own->device &&
                       reductions[i % 2]->rule && call_has_kernel(own->backend, reductions[i % 2]);
        bounds[i / 2][i % 2] =
            (bound){x ? LIMITS[x->dtype][i % 2] : value_as_integer(operand), reduces ? x : NULL};
    }
    /* These two can be out of range between the corners: at a divisor of -1, and at an odd exponent. */
    *proven = self->kind == FLOOR_DIVISION
                  ? fits(self, bounds[0][0].value, -1) || bounds[1][0].value > -1 || bounds[1][1].value < -1
                  : self->kind != POWER || self->dtype != MOTH_UINT8 || bounds[0][0].value >= 0;
    for (int corner = 0; corner < 4 && *proven && self->kind != FLOOR_DIVISION; corner++) {
        bound *a = &bounds[0][corner / 2], *b = &bounds[1][corner % 2];
        while (!(*proven = fits(self, a->value, b->value)) && (a->unread || b->unread))
            MOTH_TRY(tighten(call, a->unread ? a : b, reductions[a->unread ? corner / 2 : corner % 2]));
    }
    return MOTH_OK;
}

moth_status check_arithmetic(moth_call *call, arithmetic kind) {
    const moth_value *args = call->args;
    const moth_tensor *out = call->results[0].tensor;
    const moth_device *device = running(call)->device;
    expression self = {
        kind, {args[0], args[1]}, call->count > 2 ? value_as_integer(&args[2]) : 1, out->dtype};
    bool has_number = false, proven = false;
    for (int i = 0; i < call->count; i++) {
        if (value_is_lua_int64(&args[i]))
            return MOTH_OK;
        has_number |= value_is_lua_integer(&args[i]) && (i < 2 || self.alpha != 1);
    }
    if (!has_number || out->numel == 0 || dtype_category(out->dtype) != 1)
        return MOTH_OK;
    if (out->numel > FEW_ELEMENTS || device->driver || device->shapes_only)
        MOTH_TRY(check_bounds(call, &self, &proven));
    running(call)->skipped_check |= !proven && device->shapes_only;
    return proven || device->shapes_only ? MOTH_OK : check_each(call, &self, out);
}

/* Gives the elements of `x` at the call's positions. */
static moth_status read_positions(moth_call *call, const moth_op *read, moth_tensor *x, moth_value *found) {
    moth_value args[] = {value_of_tensor(x), call->args[1], call->args[2]};
    found->kind = MOTH_KIND_TENSOR;
    return call_inner(call, read, args, &found->tensor);
}

/* Makes the same call add 1 to zeros, which counts how often each position is named. */
static moth_status count_positions(moth_call *call, int number, moth_tensor **counts) {
    const moth_tensor *x = call->args[0].tensor;
    moth_value args[] = {call->args[0], call->args[1], call->args[2], call->args[3]};
    args[number] = value_of_number(1);
    MOTH_TRY(call_temporary_like(call, x->device, MOTH_INT64, x, &args[0].tensor));
    MOTH_TRY(write_into(call, args[0].tensor, value_of_number(0)));
    return call_inner(call, call->op, args, counts);
}

/* Counting takes time by the size of the whole tensor. It is spared if the elements would fit even when all
 * the additions went to one. */
moth_status check_accumulation(moth_call *call, const moth_op *read, int number) {
    moth_tensor *x = call->args[0].tensor, *counts;
    if (!value_is_lua_integer(&call->args[number]) || dtype_category(x->dtype) != 1 ||
        running(call)->device->shapes_only)
        return MOTH_OK;
    expression self = {ADDITION, .alpha = call->args[number].integer, x->dtype};
    MOTH_TRY(read_positions(call, read, x, &self.operands[0]));
    const moth_tensor *before = self.operands[0].tensor;
    self.operands[1] = value_of_number((double)before->numel);
    bool proven = before->numel == 0;
    if (!proven)
        MOTH_TRY(check_bounds(call, &self, &proven));
    if (proven)
        return MOTH_OK;
    MOTH_TRY(count_positions(call, number, &counts));
    MOTH_TRY(read_positions(call, read, counts, &self.operands[1]));
    return check_each(call, &self, before);
}
