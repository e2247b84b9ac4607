/* From an op in a chain to its scalar function in scalar_ops.h, for all backends. Include it after the header
 * that has pointwise_id. */
#ifndef MOTH_CHAIN_OPS_H
#define MOTH_CHAIN_OPS_H

#include "graph/chain.h"
#include "scalar.h"

/* The `function` of CHAIN_COPY. */
enum { CHAIN_CONVERT = -1 };

typedef struct scalar_function {
    const char *name;
    int operands; /* the arguments after these are parameters, and always numbers */
    bool is_test;
} scalar_function;

static const scalar_function scalar_functions[] = {
#define ANY_OP(name, operands, ...) {#name, operands, false},
#define SPLIT_OP ANY_OP
#define FLOAT_OP ANY_OP
#define TEST_OP(name, operands, ...) {#name, operands, true},
#include "scalar_ops.h"
};

static inline bool chain_is_number(const chain_node *node) {
    return !node->op && node->leaf.kind >= MOTH_KIND_BOOL && node->leaf.kind <= MOTH_KIND_FLOAT;
}

static inline double chain_number(const chain_node *node) {
    const moth_value *number = &node->leaf;
    return number->kind == MOTH_KIND_FLOAT ? number->real
           : number->kind == MOTH_KIND_INT ? (double)number->integer
                                           : number->boolean;
}

static inline void chain_become(chain_node *node, int function, int count) {
    node->function = function;
    node->count = count;
}

/* Rounds each number to the 16-bit float that it is compared with. A 0-d tensor would need the same. */
static inline bool chain_narrow_numbers(chain *self, const chain_node *node) {
    for (int i = 0; i < node->count; i++) {
        chain_node *arg = &self->nodes[node->args[i]];
        if (!arg->op && arg->leaf.kind == MOTH_KIND_TENSOR && arg->leaf.tensor->ndim == 0)
            return false;
        if (!chain_is_number(arg))
            continue;
        float x = (float)chain_number(arg);
        arg->leaf.kind = MOTH_KIND_FLOAT;
        arg->leaf.real = node->promoted == MOTH_FLOAT16 ? float16_to_float(float16_from_float(x))
                                                        : bfloat16_to_float(bfloat16_from_float(x));
    }
    return true;
}

/* Chooses the function and its arguments as the op's own kernel does. Gives false if the op has no scalar
 * function, or could fail. */
static inline bool chain_lower(chain *self, chain_node *node) {
    int id = (int)(sizeof scalar_functions / sizeof *scalar_functions) - 1;
    while (id >= 0 &&
           (scalar_functions[id].name[0] != node->op[0] || strcmp(scalar_functions[id].name, node->op) != 0))
        id--;
    const chain_node *second = &self->nodes[node->args[node->count > 1]];
    const chain_node *last = &self->nodes[node->args[node->count - 1]];
    node->function = id;
    switch (id) {
    case CHAIN_CONVERT:
        return strcmp(node->op, CHAIN_COPY) == 0;
    case POINTWISE_eq:
    case POINTWISE_ne:
    case POINTWISE_lt:
    case POINTWISE_le:
    case POINTWISE_gt:
    case POINTWISE_ge:
        return moth_dtype_size(node->promoted) != 2 || chain_narrow_numbers(self, node);
    case POINTWISE_remainder:
    case POINTWISE_floor_divide:
        return moth_dtype_is_float(node->promoted) || (chain_is_number(second) && chain_number(second) != 0);
    case POINTWISE_pow:
        if (second->leaf.kind == MOTH_KIND_INT && second->leaf.integer == 2)
            chain_become(node, POINTWISE_square, 1);
        else if (second->leaf.kind == MOTH_KIND_FLOAT && second->leaf.real == 0.5)
            chain_become(node, POINTWISE_sqrt, 1);
        return true;
    case POINTWISE_clamp:
        if (!second->op && second->leaf.kind == MOTH_KIND_NONE) {
            node->args[1] = node->args[2];
            chain_become(node, POINTWISE_minimum, 2);
        } else if (!last->op && last->leaf.kind == MOTH_KIND_NONE) {
            chain_become(node, POINTWISE_maximum, 2);
        }
        return true;
    case POINTWISE_gelu:
    case POINTWISE_gelu_backward: /* the row of the approximation follows the op's own */
        chain_become(node, id + (strcmp(last->leaf.string, "tanh") == 0), node->count - 1);
        return true;
    default:
        return true;
    }
}

#endif
