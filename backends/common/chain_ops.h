/* From an op in a chain to its scalar function, for all backends. */
#ifndef MOTH_CHAIN_OPS_H
#define MOTH_CHAIN_OPS_H

#include "graph/chain.h"
#include "pointwise.h"
#include "scalar.h"

/* The `function` of CHAIN_COPY. */
enum { CHAIN_CONVERT = -1 };

static inline bool chain_is_number(const chain_node *node) {
    return !node->op && node->leaf.kind >= MOTH_KIND_BOOL && node->leaf.kind <= MOTH_KIND_FLOAT;
}

static inline double chain_number(const chain_node *node) {
    const moth_value *number = &node->leaf;
    return number->kind == MOTH_KIND_FLOAT ? number->real
           : number->kind == MOTH_KIND_INT ? (double)number->integer
                                           : number->boolean;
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

static inline void chain_choose_form(const chain *self, chain_node *node, pointwise_id id) {
    const moth_value made = {MOTH_KIND_TENSOR};
    moth_value args[CHAIN_ARGS];
    for (int i = 0; i < CHAIN_ARGS; i++)
        args[i] = self->nodes[node->args[i]].op ? made : self->nodes[node->args[i]].leaf;
    scalar_call form;
    scalar_call_start(&form, id, args, node->count);
    for (int i = form.left_out; i >= 0 && i < form.count; i++)
        node->args[i] = node->args[i + 1];
    node->function = form.function->id;
    node->count = form.count;
}

/* Sets the node's function. Gives false if the op has no scalar function, or could fail. */
static inline bool chain_lower(chain *self, chain_node *node) {
    const scalar_function *own = scalar_functions, *end = own + POINTWISE_COUNT;
    while (own < end && (own->name[0] != node->op[0] || strcmp(own->name, node->op) != 0))
        own++;
    if (own == end) {
        node->function = CHAIN_CONVERT;
        return strcmp(node->op, CHAIN_COPY) == 0;
    }
    chain_choose_form(self, node, own->id);
    if (pointwise_compares(own->id) && moth_dtype_size(node->promoted) == 2)
        return chain_narrow_numbers(self, node);
    if (!pointwise_divides(own->id) || moth_dtype_is_float(node->promoted))
        return true;
    const chain_node *divisor = &self->nodes[node->args[1]];
    return chain_is_number(divisor) && chain_number(divisor) != 0;
}

#endif
