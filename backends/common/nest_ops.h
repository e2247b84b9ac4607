/* From an op in a nest to its scalar function, for all backends. */
#ifndef MOTH_NEST_OPS_H
#define MOTH_NEST_OPS_H

#include "graph/nest.h"
#include "pointwise.h"
#include "scalar.h"

static inline bool nest_is_number(const nest_node *node) {
    return !node->name && node->leaf.kind >= MOTH_KIND_BOOL && node->leaf.kind <= MOTH_KIND_FLOAT;
}

static inline double nest_number(const nest_node *node) {
    const moth_value *number = &node->leaf;
    return number->kind == MOTH_KIND_FLOAT ? number->real
           : number->kind == MOTH_KIND_INT ? (double)number->integer
                                           : number->boolean;
}

/* Gives each number the 16-bit dtype that it is compared with. A 0-d tensor would need rounding too. */
static inline bool nest_mark_narrow(nest *self, const nest_node *node) {
    for (int i = 0; i < node->count; i++) {
        nest_node *arg = &self->nodes[node->args[i]];
        if (!arg->name && arg->leaf.kind == MOTH_KIND_TENSOR && arg->leaf.tensor->ndim == 0)
            return false;
        if (nest_is_number(arg))
            arg->dtype = node->promoted;
    }
    return true;
}

/* Rounds the numbers that have a 16-bit dtype. Each run starts with this. */
static inline void nest_round_numbers(nest *self) {
    for (nest_node *each = self->nodes; each < self->nodes + self->node_count; each++) {
        if (!nest_is_number(each) || moth_dtype_size(each->dtype) != 2)
            continue;
        float x = (float)nest_number(each);
        each->leaf.kind = MOTH_KIND_FLOAT;
        each->leaf.real = each->dtype == MOTH_FLOAT16 ? float16_to_float(float16_from_float(x))
                                                      : bfloat16_to_float(bfloat16_from_float(x));
    }
}

static inline void nest_choose_form(nest *self, nest_node *node, pointwise_id id) {
    const moth_value made = {MOTH_KIND_TENSOR};
    moth_value args[NEST_ARGS];
    for (int i = 0; i < NEST_ARGS; i++)
        args[i] = self->nodes[node->args[i]].name || self->nodes[node->args[i]].stream >= 0
                      ? made
                      : self->nodes[node->args[i]].leaf;
#define FIX(own, op, index, ...)                                                                             \
    if ((own) == POINTWISE_##op)                                                                             \
        self->nodes[node->args[index]].is_fixed = true;
    if (id != POINTWISE_clamp) { /* whose forms depend only on which bounds are given */
        EACH_FORM(FIX, id)
    }
#undef FIX
    scalar_call form;
    scalar_call_start(&form, id, args, node->count);
    for (int i = form.left_out; i >= 0 && i < form.count; i++)
        node->args[i] = node->args[i + 1];
    node->function = form.function->id;
    node->count = form.count;
}

/* Sets the node's function. Gives false if the op has no scalar function. */
static inline bool nest_lower(nest *self, nest_node *node) {
    if (node->function == NEST_CONVERT)
        return true;
    const scalar_function *own = scalar_functions, *end = own + POINTWISE_COUNT;
    while (own < end && strcmp(own->name, node->name) != 0)
        own++;
    if (own == end)
        return false;
    nest_choose_form(self, node, own->id);
    return !pointwise_compares(own->id) || moth_dtype_size(node->promoted) != 2 ||
           nest_mark_narrow(self, node);
}

#endif
