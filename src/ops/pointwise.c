/* Ops that work element by element. The arguments of type Tensor or Tensor|Scalar are the operands, which
 * broadcast and promote; the others are parameters. The scalar functions are in backends/common/scalar_ops.h.
 */
#include "overflow.h"
#include "rules.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { NO_DTYPE = -1 };

static inline bool is_given(const moth_call *call, int index) {
    return call->args[index].kind != MOTH_KIND_NONE;
}

/* The weaker side counts only if it is of a higher category. */
static inline int combine(int strong, int weak) {
    if (strong == NO_DTYPE || weak == NO_DTYPE)
        return strong == NO_DTYPE ? weak : strong;
    return dtype_category((moth_dtype)weak) > dtype_category((moth_dtype)strong) ? weak : strong;
}

/* PyTorch's promotion over the operands from `first` on: tensors outweigh 0-d tensors, and those numbers. */
static moth_dtype promoted_mixed(const moth_call *call, int first) {
    int found[3] = {NO_DTYPE, NO_DTYPE, NO_DTYPE};
    bool has_int64 = false;
    for (int i = first; i < call->op->operand_count; i++) {
        if (!is_given(call, i))
            continue;
        const moth_value *arg = &call->args[i];
        has_int64 |= value_is_lua_int64(arg);
        int weight = arg->kind != MOTH_KIND_TENSOR ? 2 : arg->tensor->ndim == 0;
        moth_dtype dtype = arg->kind == MOTH_KIND_TENSOR ? arg->tensor->dtype
                           : arg->kind == MOTH_KIND_BOOL ? MOTH_BOOL
                           : arg->kind == MOTH_KIND_INT  ? MOTH_INT64
                                                         : MOTH_FLOAT32;
        bool same = found[weight] == NO_DTYPE || found[weight] == (int)dtype;
        found[weight] = (int)(same ? dtype : dtype_promote((moth_dtype)found[weight], dtype));
    }
    if (found[0] == NO_DTYPE && found[1] == NO_DTYPE) /* numbers alone */
        return found[2] == MOTH_BOOL || has_int64 ? (moth_dtype)found[2] : MOTH_FLOAT32;
    return (moth_dtype)combine(found[0], combine(found[1], found[2]));
}

/* Mostly the first operand is a tensor of floats, and the others are numbers or tensors like it. */
static inline moth_dtype promoted(const moth_call *call, int first) {
    const moth_value *args = call->args;
    if (args[first].kind != MOTH_KIND_TENSOR || !moth_dtype_is_float(args[first].tensor->dtype))
        return promoted_mixed(call, first);
    for (int i = first + 1; i < call->op->operand_count; i++) {
        if (args[i].kind == MOTH_KIND_TENSOR && args[i].tensor->dtype != args[first].tensor->dtype)
            return promoted_mixed(call, first);
    }
    return args[first].tensor->dtype;
}

static moth_status output_widened(moth_call *call, moth_dtype dtype) {
    layout shape = {0};
    for (int i = 0; i < call->count; i++) {
        if (call->args[i].kind == MOTH_KIND_TENSOR)
            MOTH_TRY(broadcast_with(call, &shape, call->args[i].tensor->ndim, call->args[i].tensor->shape));
    }
    return moth_call_output(call, 0, dtype, shape.ndim, shape.shape);
}

static inline moth_status output_broadcast(moth_call *call, moth_dtype dtype) {
    const moth_tensor *model = NULL;
    for (int i = 0; i < call->op->operand_count; i++) {
        if (call->args[i].kind != MOTH_KIND_TENSOR)
            continue;
        if (model && !tensor_has_shape(call->args[i].tensor, model->ndim, model->shape))
            return output_widened(call, dtype);
        model = call->args[i].tensor;
    }
    return model ? moth_call_output(call, 0, dtype, model->ndim, model->shape) : output_widened(call, dtype);
}

static moth_status any_dtype(moth_call *call) {
    call->dtype = promoted(call, 0);
    return output_broadcast(call, call->dtype);
}

static moth_status reject_bool(const moth_call *call) {
    return moth_fail(call, "is not defined for bool; convert with :to(), or use a logical_ op");
}

static moth_status numeric(moth_call *call) {
    call->dtype = promoted(call, 0);
    return call->dtype == MOTH_BOOL ? reject_bool(call) : output_broadcast(call, call->dtype);
}

static moth_status square(moth_call *call) {
    call->dtype = call->args[0].tensor->dtype == MOTH_BOOL ? MOTH_INT64 : call->args[0].tensor->dtype;
    return output_broadcast(call, call->dtype);
}

static moth_status to_float(moth_call *call) {
    call->dtype = promoted(call, 0);
    if (!moth_dtype_is_float(call->dtype))
        call->dtype = MOTH_FLOAT32;
    return output_broadcast(call, call->dtype);
}

static moth_status floats_only(moth_call *call) {
    call->dtype = promoted(call, 0);
    MOTH_TRY(check_float(call, call->dtype));
    return output_broadcast(call, call->dtype);
}

static moth_status predicate(moth_call *call) {
    call->dtype = promoted(call, 0);
    return output_broadcast(call, MOTH_BOOL);
}

/* An integer tensor and a fraction promote to float32, which rounds both. Where that could change the answer,
 * they are compared as integers if the number is one, and otherwise in float64. */
static moth_status comparison(moth_call *call) {
    for (int i = 0; i < 2; i++) {
        const moth_value *other = &call->args[!i];
        if (call->args[i].kind != MOTH_KIND_FLOAT || other->kind != MOTH_KIND_TENSOR ||
            moth_dtype_is_float(other->tensor->dtype))
            continue;
        double number = call->args[i].real;
        if (fabs(number) > 0x1p53 && dtype_holds(MOTH_INT64, number)) {
            call_replace(call, i, (moth_value){MOTH_KIND_INT, .integer = (int64_t)number});
        } else if (isfinite(number) && (float)number == floorf((float)number)) {
            call->dtype = MOTH_FLOAT64;
            return output_broadcast(call, MOTH_BOOL);
        }
    }
    return predicate(call);
}

static inline moth_status output_exact(moth_call *call, arithmetic kind) {
    MOTH_TRY(output_broadcast(call, call->dtype));
    return moth_dtype_is_float(call->dtype) ? MOTH_OK : check_arithmetic(call, kind);
}

static inline moth_status add_or_subtract(moth_call *call, arithmetic kind) {
    call->dtype = promoted(call, 0);
    if (kind == SUBTRACTION && call->dtype == MOTH_BOOL)
        return reject_bool(call);
    if (call->args[2].kind == MOTH_KIND_FLOAT && !moth_dtype_is_float(call->dtype))
        return moth_fail(call, "alpha must be an integer for %s, got %g", moth_dtype_name(call->dtype),
                         call->args[2].real);
    return output_exact(call, kind);
}

static moth_status add(moth_call *call) {
    return add_or_subtract(call, ADDITION);
}

static moth_status subtract(moth_call *call) {
    return add_or_subtract(call, SUBTRACTION);
}

static moth_status multiply(moth_call *call) {
    call->dtype = promoted(call, 0);
    return output_exact(call, MULTIPLICATION);
}

static moth_status power(moth_call *call) {
    const moth_value *exponent = &call->args[1];
    if (exponent->kind == MOTH_KIND_INT && exponent->integer < 0 && !moth_dtype_is_float(promoted(call, 0)))
        return moth_fail(call,
                         "cannot raise integers to the negative power %" PRId64
                         "; convert them first, as by :to(\"float32\")",
                         exponent->integer);
    call->dtype = promoted(call, 0);
    return call->dtype == MOTH_BOOL ? reject_bool(call) : output_exact(call, POWER);
}

/* For an op whose result would be wrong, not merely wrap, if a number did not fit its dtype. */
static moth_status output_selected(moth_call *call, moth_dtype dtype) {
    call->dtype = dtype;
    for (int i = 0; i < call->count; i++)
        MOTH_TRY(check_written(call, &call->args[i], dtype));
    return output_broadcast(call, dtype);
}

static moth_status selecting(moth_call *call) {
    return output_selected(call, promoted(call, 0));
}

/* The kernel checks a divisor of integers for 0. */
static moth_status dividing(moth_call *call) {
    const moth_value *divisor = &call->args[1];
    moth_dtype dtype = promoted(call, 0);
    running(call)->skipped_check =
        !moth_dtype_is_float(dtype) && (divisor->kind == MOTH_KIND_TENSOR || value_as_number(divisor) == 0);
    return dtype == MOTH_BOOL ? reject_bool(call) : selecting(call);
}

static moth_status floor_divide(moth_call *call) {
    MOTH_TRY(dividing(call));
    return moth_dtype_is_float(call->dtype) ? MOTH_OK : check_arithmetic(call, FLOOR_DIVISION);
}

static moth_status bitwise(moth_call *call) {
    moth_dtype dtype = promoted(call, 0);
    if (moth_dtype_is_float(dtype))
        return moth_fail(call, "needs a tensor of integers, got %s", moth_dtype_name(dtype));
    return output_selected(call, dtype);
}

static moth_status shift(moth_call *call) {
    return promoted(call, 0) == MOTH_BOOL ? reject_bool(call) : bitwise(call);
}

/* As in PyTorch, the bounds of integers lose their fractions. */
static moth_status hardtanh(moth_call *call) {
    const moth_value *args = call->args;
    MOTH_TRY(check_fits(call, &args[1], args[0].tensor->dtype));
    MOTH_TRY(check_fits(call, &args[2], args[0].tensor->dtype));
    return numeric(call);
}

static moth_status clamp(moth_call *call) {
    if (!is_given(call, 1) && !is_given(call, 2))
        return moth_fail(call, "needs min or max");
    return selecting(call);
}

static moth_status check_mask(const moth_call *call, int index) {
    if (call->args[index].tensor->dtype != MOTH_BOOL)
        return moth_fail(call, "'%s' must be bool, got %s", call->op->schema->args[index].name,
                         moth_dtype_name(call->args[index].tensor->dtype));
    return MOTH_OK;
}

static moth_status where(moth_call *call) {
    MOTH_TRY(check_mask(call, 0));
    return output_selected(call, promoted(call, 1));
}

static moth_status masked_fill(moth_call *call) {
    const moth_value *value = &call->args[2];
    moth_dtype dtype = call->args[0].tensor->dtype;
    MOTH_TRY(check_mask(call, 1));
    if (value->kind == MOTH_KIND_TENSOR && dtype_category(value->tensor->dtype) > dtype_category(dtype))
        return moth_fail(call, "cannot fill %s with %s", moth_dtype_name(dtype),
                         moth_dtype_name(value->tensor->dtype));
    if (value->kind != MOTH_KIND_TENSOR && dtype == MOTH_BOOL)
        call_replace(call, 2, value_of_number(value_as_number(value) != 0));
    return output_selected(call, dtype);
}

static moth_status gelu(moth_call *call) {
    const char *approximate = call->args[call->count - 1].string;
    if (strcmp(approximate, "none") != 0 && strcmp(approximate, "tanh") != 0)
        return moth_fail(call, "approximate must be \"none\" or \"tanh\", got \"%.40s\"", approximate);
    return floats_only(call);
}

/* Fills in the limits of the dtype, so that a kernel always gets three numbers. */
static moth_status nan_to_num(moth_call *call) {
    static const double largest[DTYPE_COUNT] = {[MOTH_FLOAT16] = 0x1.ffcp15,
                                                [MOTH_BFLOAT16] = 0x1.fep127,
                                                [MOTH_FLOAT32] = FLT_MAX,
                                                [MOTH_FLOAT64] = DBL_MAX};
    double limit = largest[call->args[0].tensor->dtype];
    if (!is_given(call, 2))
        call_replace(call, 2, (moth_value){.kind = MOTH_KIND_FLOAT, .real = limit});
    if (!is_given(call, 3))
        call_replace(call, 3, (moth_value){.kind = MOTH_KIND_FLOAT, .real = -limit});
    return any_dtype(call);
}

static moth_status adam_step(moth_call *call) {
    const moth_tensor *param = call->args[0].tensor;
    MOTH_TRY(check_float(call, param->dtype));
    for (int i = 1; i < 4; i++) {
        const moth_tensor *other = call->args[i].tensor;
        if (i == 1 || dtype_size(param->dtype) > 2)
            MOTH_TRY(check_same_dtype(call, param, other));
        else if (other->dtype != MOTH_FLOAT32)
            return moth_fail(call, "'%s' must be float32 for a %s parameter, as 16 bits lose its small terms",
                             call->op->schema->args[i].name, moth_dtype_name(param->dtype));
        if (!tensor_has_shape(other, param->ndim, param->shape))
            return moth_fail(call, "'%s' is %s, but the parameter is %s", call->op->schema->args[i].name,
                             SHAPE_OF(other), SHAPE_OF(param));
    }
    if (call->args[4].integer < 1)
        return moth_fail(call, "steps start at 1, got %" PRId64, call->args[4].integer);
    call->dtype = param->dtype;
    return output_like(call, param);
}

#define POINTWISE(schema, tags, rule) OP(schema " -> Tensor", TAG_POINTWISE | (tags), rule)
#define UNARY(name, tags, rule) POINTWISE(#name "(Tensor x)", tags, rule)
#define BINARY(name, tags, rule) POINTWISE(#name "(Tensor|Scalar a, Tensor|Scalar b)", tags, rule)

const op_row pointwise_ops[] = {
    UNARY(abs, SAME_BITS, numeric),
    UNARY(neg, SAME_BITS, numeric),
    UNARY(sign, SAME_BITS, any_dtype),
    UNARY(square, SAME_BITS, square),
    UNARY(relu, SAME_BITS, numeric),
    UNARY(floor, SAME_BITS, numeric),
    UNARY(ceil, SAME_BITS, numeric),
    UNARY(round, SAME_BITS, numeric),
    UNARY(trunc, SAME_BITS, numeric),
    UNARY(sqrt, SAME_BITS, to_float),
    UNARY(rsqrt, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(reciprocal, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(exp, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(expm1, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(log, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(log1p, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(log2, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(log10, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(sin, SAME_BITS, to_float),
    UNARY(cos, SAME_BITS, to_float),
    UNARY(tan, SAME_BITS, to_float),
    UNARY(asin, SAME_BITS, to_float),
    UNARY(acos, SAME_BITS, to_float),
    UNARY(atan, SAME_BITS, to_float),
    UNARY(sinh, SAME_BITS, to_float),
    UNARY(cosh, SAME_BITS, to_float),
    UNARY(tanh, SAME_BITS, to_float),
    UNARY(asinh, SAME_BITS, to_float),
    UNARY(acosh, SAME_BITS, to_float),
    UNARY(atanh, SAME_BITS, to_float),
    UNARY(erf, SAME_BITS, to_float),
    UNARY(erfc, SAME_BITS, to_float),
    UNARY(erfinv, CAST_FLOAT32 | SAME_BITS, to_float),
    UNARY(lgamma, 0, to_float),
    UNARY(digamma, SAME_BITS, to_float),
    UNARY(sigmoid, SAME_BITS, to_float),
    UNARY(silu, SAME_BITS, floats_only),
    UNARY(isnan, TAG_DISCRETE | SAME_BITS, predicate),
    UNARY(isinf, TAG_DISCRETE | SAME_BITS, predicate),
    UNARY(isfinite, TAG_DISCRETE | SAME_BITS, predicate),
    UNARY(logical_not, TAG_DISCRETE | SAME_BITS, predicate),
    POINTWISE("leaky_relu(Tensor x, float negative_slope=0.01)", SAME_BITS, floats_only),
    POINTWISE("elu(Tensor x, float alpha=1)", SAME_BITS, floats_only),
    POINTWISE("gelu(Tensor x, str approximate=\"none\")", SAME_BITS, gelu),
    POINTWISE("softplus(Tensor x, float beta=1, float threshold=20)", CAST_FLOAT32 | SAME_BITS, floats_only),
    POINTWISE("hardtanh(Tensor x, float min_val=-1, float max_val=1)", SAME_BITS, hardtanh),
    POINTWISE("nan_to_num(Tensor x, float nan=0, float? posinf=None, float? neginf=None)", SAME_BITS,
              nan_to_num),
    POINTWISE("add(Tensor|Scalar a, Tensor|Scalar b, *, Scalar alpha=1)", SAME_BITS, add),
    POINTWISE("sub(Tensor|Scalar a, Tensor|Scalar b, *, Scalar alpha=1)", SAME_BITS, subtract),
    BINARY(mul, SAME_BITS, multiply),
    BINARY(div, SAME_BITS, to_float),
    BINARY(pow, CAST_FLOAT32 | SAME_BITS, power),
    BINARY(remainder, SAME_BITS, dividing),
    BINARY(floor_divide, SAME_BITS, floor_divide),
    BINARY(fmod, SAME_BITS, dividing),
    BINARY(atan2, SAME_BITS, to_float),
    BINARY(hypot, SAME_BITS, floats_only),
    BINARY(copysign, SAME_BITS, to_float),
    BINARY(logaddexp, SAME_BITS, floats_only),
    BINARY(xlogy, SAME_BITS, to_float),
    BINARY(bitwise_and, TAG_DISCRETE | SAME_BITS, bitwise),
    BINARY(bitwise_or, TAG_DISCRETE | SAME_BITS, bitwise),
    BINARY(bitwise_xor, TAG_DISCRETE | SAME_BITS, bitwise),
    BINARY(bitwise_left_shift, TAG_DISCRETE | SAME_BITS, shift),
    BINARY(bitwise_right_shift, TAG_DISCRETE | SAME_BITS, shift),
    BINARY(maximum, SAME_BITS, selecting),
    BINARY(minimum, SAME_BITS, selecting),
    OP("relu_backward(Tensor grad, Tensor out) -> Tensor",
       TAG_POINTWISE | WITHOUT_INPLACE | CAST_WIDEST | SAME_BITS, floats_only),
    OP("tanh_backward(Tensor grad, Tensor out) -> Tensor",
       TAG_POINTWISE | WITHOUT_INPLACE | CAST_WIDEST | SAME_BITS, floats_only),
    OP("sigmoid_backward(Tensor grad, Tensor out) -> Tensor",
       TAG_POINTWISE | WITHOUT_INPLACE | CAST_WIDEST | SAME_BITS, floats_only),
    OP("gelu_backward(Tensor grad, Tensor x, str approximate=\"none\") -> Tensor",
       TAG_POINTWISE | WITHOUT_INPLACE | CAST_WIDEST | SAME_BITS, gelu),
    BINARY(eq, TAG_DISCRETE | SAME_BITS, comparison),
    BINARY(ne, TAG_DISCRETE | SAME_BITS, comparison),
    BINARY(lt, TAG_DISCRETE | SAME_BITS, comparison),
    BINARY(le, TAG_DISCRETE | SAME_BITS, comparison),
    BINARY(gt, TAG_DISCRETE | SAME_BITS, comparison),
    BINARY(ge, TAG_DISCRETE | SAME_BITS, comparison),
    BINARY(logical_and, TAG_DISCRETE | SAME_BITS, predicate),
    BINARY(logical_or, TAG_DISCRETE | SAME_BITS, predicate),
    BINARY(logical_xor, TAG_DISCRETE | SAME_BITS, predicate),
    OP("where(Tensor condition, Tensor|Scalar a, Tensor|Scalar b) -> Tensor",
       TAG_POINTWISE | WITHOUT_INPLACE | SAME_BITS, where),
    POINTWISE("clamp(Tensor x, Tensor|Scalar? min=None, Tensor|Scalar? max=None)", SAME_BITS, clamp),
    POINTWISE("lerp(Tensor a, Tensor|Scalar b, Tensor|Scalar weight)", CAST_WIDEST | SAME_BITS, floats_only),
    POINTWISE("masked_fill(Tensor x, Tensor mask, Tensor|Scalar value)", SAME_BITS, masked_fill),
    OP("adam_step_(Tensor(a!) param, Tensor grad, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, int step, *, "
       "float lr=0.001, float beta1=0.9, float beta2=0.999, float eps=1e-8, float weight_decay=0, "
       "bool decoupled_weight_decay=False) -> Tensor(a!)",
       SAME_BITS, adam_step),
    {0},
};
