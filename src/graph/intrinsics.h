/* Intrinsics: the steps of a graph that are no op calls. They compute with numbers and sizes, check what a
 * trace has assumed, and loop. lua/graph/intrinsics.lua has their Lua forms, and docs/files.md lists them. */
#ifndef MOTH_GRAPH_INTRINSICS_H
#define MOTH_GRAPH_INTRINSICS_H

#include "graph.h"

typedef struct intrinsic_call {
    moth_context *context;
    const struct step *step;
    const operand *args;
    moth_value *values; /* of the running graph, which has the step's results among them */
    /* NULL, or where a scan that is to take one turn in each call keeps itself until the next. */
    struct loop **paused;
} intrinsic_call;

struct intrinsic {
    const char *name;
    /* A letter for each argument: n is a number, i an integer, b a boolean, s a string, d a dtype, l a list
     * of integers, t a tensor and v a tensor or a number. A `*` lets the letter after it repeat. */
    const char *args;
    int result_count; /* -1 if it has a body, whose outputs they are */
    moth_status (*run)(const intrinsic_call *call);
    double (*calculate)(double a, double b);
};

/* NULL if there is none. Each name starts with '@'. */
const intrinsic *intrinsic_find(const char *name);

/* Checks the kinds of the arguments, and runs the step. */
moth_status intrinsic_run(const intrinsic_call *call);

/* Runs only an op's shape rule, on bound arguments whose tensors are on meta. */
moth_status intrinsic_infer(moth_context *context, const moth_op *op, moth_value *args, moth_value *results);

static inline const moth_value *intrinsic_arg(const intrinsic_call *call, int index) {
    const operand *arg = &call->args[index];
    return arg->from >= 0 ? &call->values[arg->from] : &arg->literal;
}

static inline moth_value *intrinsic_results(const intrinsic_call *call) {
    return &call->values[call->step->first_result];
}

/* The arguments of @scan that come before its body's inputs. */
enum { SCAN_COUNT, SCAN_REVERSE, SCAN_CARRIES, SCAN_XS, SCAN_OPTIONS };

moth_status scan_run(const intrinsic_call *call);
void scan_free(struct loop *self);

#endif
