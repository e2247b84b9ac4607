/* Which scalar function of scalar_ops.h runs a call of a pointwise op, for all backends. */
#ifndef MOTH_POINTWISE_H
#define MOTH_POINTWISE_H

#include "moth.h"

#include <string.h>

enum { MAX_OPERANDS = 3, MAX_PARAMETERS = 3 };

typedef enum pointwise_id {
#define ANY_OP(name, ...) POINTWISE_##name,
#define SPLIT_OP ANY_OP
#define FLOAT_OP ANY_OP
#define TEST_OP ANY_OP
#include "scalar_ops.h"
    POINTWISE_COUNT
} pointwise_id;

typedef struct scalar_function {
    char name[20]; /* in place, since a pointer would need a relocation that is larger */
    pointwise_id id;
    int operands; /* the arguments after these are parameters, and always numbers */
    bool is_test;
} scalar_function;

static const scalar_function scalar_functions[POINTWISE_COUNT] = {
#define ANY_OP(name, operands, ...) {#name, POINTWISE_##name, operands, false},
#define SPLIT_OP ANY_OP
#define FLOAT_OP ANY_OP
#define TEST_OP(name, operands, ...) {#name, POINTWISE_##name, operands, true},
#include "scalar_ops.h"
};

/* These compare a number or a 0-d tensor as the other side would hold it, so that x:eq(0.1) finds the 0.1 in
 * a float16 tensor. */
static inline bool pointwise_compares(pointwise_id id) {
    return id == POINTWISE_eq || id == POINTWISE_ne || id == POINTWISE_lt || id == POINTWISE_le ||
           id == POINTWISE_gt || id == POINTWISE_ge;
}

/* These fail if they divide integers by 0. */
static inline bool pointwise_divides(pointwise_id id) {
    return id == POINTWISE_remainder || id == POINTWISE_floor_divide || id == POINTWISE_fmod;
}

/* The forms of ops. If argument `index` of `op`, which is `x`, meets the condition, then `function` runs on
 * the other arguments. The first row that applies counts. `data` is passed on to FORM. */
#define EACH_FORM(FORM, data)                                                                                \
    FORM(data, pow, 1, x->kind == MOTH_KIND_INT && x->integer == 2, square)                                  \
    FORM(data, pow, 1, x->kind == MOTH_KIND_FLOAT && x->real == 0.5, sqrt)                                   \
    FORM(data, pow, 1, x->kind == MOTH_KIND_INT && x->integer == 3, pow_3)                                   \
    FORM(data, pow, 1, x->kind == MOTH_KIND_INT && x->integer == -1, pow_minus_1)                            \
    FORM(data, pow, 1, x->kind == MOTH_KIND_INT && x->integer == -2, pow_minus_2)                            \
    FORM(data, pow, 1, x->kind == MOTH_KIND_FLOAT && x->real == -0.5, rsqrt)                                 \
    FORM(data, pow, 1, x->kind == MOTH_KIND_FLOAT && x->real == 1.5, pow_1_5)                                \
    FORM(data, pow, 1, x->kind == MOTH_KIND_FLOAT && x->real == -1.5, pow_minus_1_5)                         \
    FORM(data, pow, 1, x->kind == MOTH_KIND_FLOAT && x->real == -2.5, pow_minus_2_5)                         \
    FORM(data, clamp, 1, x->kind == MOTH_KIND_NONE, minimum)                                                 \
    FORM(data, clamp, 2, x->kind == MOTH_KIND_NONE, maximum)                                                 \
    FORM(data, gelu, 1, strcmp(x->string, "none") == 0, gelu)                                                \
    FORM(data, gelu, 1, strcmp(x->string, "tanh") == 0, gelu_tanh)                                           \
    FORM(data, gelu_backward, 2, strcmp(x->string, "none") == 0, gelu_backward)                              \
    FORM(data, gelu_backward, 2, strcmp(x->string, "tanh") == 0, gelu_tanh_backward)

/* False for a function that is only a form of another op. */
static inline bool pointwise_is_op(pointwise_id id) {
    return id != POINTWISE_gelu_tanh && id != POINTWISE_gelu_tanh_backward &&
           (id < POINTWISE_pow_3 || id > POINTWISE_pow_minus_2_5);
}

static inline bool pointwise_has_forms(pointwise_id id) {
    bool found = false;
#define IS_FORM_OF(own, op, ...) found |= (own) == POINTWISE_##op;
    EACH_FORM(IS_FORM_OF, id)
#undef IS_FORM_OF
    return found;
}

typedef struct scalar_call {
    const scalar_function *function;
    int count;
    int left_out; /* the argument of the op that chose the function, or -1 */
    moth_value args[MAX_OPERANDS + MAX_PARAMETERS]; /* none after the first `count` */
} scalar_call;

/* `args` are those of the op. */
static inline void scalar_call_start(scalar_call *self, pointwise_id id, const moth_value *args, int count) {
    const moth_value *x;
    self->function = &scalar_functions[id];
    self->left_out = -1;
#define CHOOSE(own, op, index, condition, chosen)                                                            \
    if ((own) == POINTWISE_##op && self->left_out < 0 && (x = &args[index], (condition))) {                  \
        self->function = &scalar_functions[POINTWISE_##chosen];                                              \
        self->left_out = (index);                                                                            \
    }
    EACH_FORM(CHOOSE, id)
#undef CHOOSE
    self->count = 0;
    for (int i = 0; i < MAX_OPERANDS + MAX_PARAMETERS; i++)
        self->args[i].kind = MOTH_KIND_NONE;
    for (int i = 0; i < count; i++) {
        if (i != self->left_out)
            self->args[self->count++] = args[i];
    }
}

#endif
