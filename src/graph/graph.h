/* A graph as it runs: a list of op calls over numbered values. The inputs come first, then the constants, and
 * then the results of each step. It does not change once it has been built. */
#ifndef MOTH_GRAPH_H
#define MOTH_GRAPH_H

#include "core/arguments.h"
#include "core/context.h"
#include "core/tensor.h"

enum {
    MAX_VALUES = 1 << 26,
    MAX_BODY_DEPTH = 4 /* each takes room on the stack */
};

enum { UNDESCRIBED = -1 }; /* the `ndim` of an output whose type is not known */

enum {
    FROM_LITERAL = -1,
    FROM_LIST = -2 /* a list of tensors: the literal has the numbers of their values, and -1 for none */
};

/* An argument of a step, or an output. */
typedef struct operand {
    int from; /* the number of a value, or one of the above */
    moth_value literal;
} operand;

typedef struct intrinsic intrinsic;

typedef struct step {
    const moth_op *op; /* NULL if the step is an intrinsic; see intrinsics.h */
    int first_arg;     /* in the graph's `args` */
    int first_result;
    int arg_count, result_count;
    const intrinsic *intrinsic;
    moth_graph *body;  /* of a scan; it has no constants */
    bool infers;       /* only the op's shape rule runs */
    int first_release; /* a value that nothing uses after this step, or -1 */
} step;

typedef struct constant {
    moth_tensor *tensor;
    moth_graph_input was; /* when it was added; it may have been resized since */
} constant;

#define LIST_OF(type)                                                                                        \
    struct {                                                                                                 \
        __typeof__(type) *items;                                                                             \
        int count, capacity;                                                                                 \
    }

struct moth_graph {
    LIST_OF(moth_graph_input) inputs;
    LIST_OF(constant) constants;
    LIST_OF(step) steps;
    LIST_OF(operand) args, outputs;
    LIST_OF(moth_graph_output) output_types;
    int value_count;
    int *next_release; /* for each value: another that is released after the same step, or -1 */
    int most_listed;   /* tensors in the lists of one step */
    bool has_library_ops;
    int depth;         /* the number of graphs around a body */
    int version;       /* of the file that it was read from, if any */
    moth_value layout; /* none, or a script's text about how inputs and outputs nest */
};

/* A graph is built in the order of these functions. Each checks what it is given, and copies it. After a
 * failure, the graph can only be freed. An input or an output without a name is named by its position. */
moth_status graph_new(moth_context *context, moth_graph **graph);
moth_status graph_add_input(moth_context *context, moth_graph *graph, const moth_graph_input *input);
moth_status graph_add_constant(moth_context *context, moth_graph *graph, moth_tensor *added);
/* The arguments of the next step, in schema order. Those that are left off take their defaults. */
moth_status graph_add_arg(moth_context *context, moth_graph *graph, operand added);
moth_status graph_add_step(moth_context *context, moth_graph *graph, const moth_op *op, int arg_count);
/* A scan's body is empty, and is to be built and finished next. */
moth_status graph_add_intrinsic(moth_context *context, moth_graph *graph, const char *name, int arg_count,
                                int result_count);
moth_status graph_add_output(moth_context *context, moth_graph *graph, operand added,
                             const moth_graph_output *type);
moth_status graph_finish(moth_context *context, moth_graph *graph);

/* NULL, or why the op cannot be a step. */
const char *graph_refusal(const moth_op *op);

/* Whether a value is what an input has to be. */
bool graph_input_accepts(const moth_graph_input *wanted, const moth_value *given);

/* Fails unless it accepts each input, and the dimensions of one name have one size. */
moth_status graph_check_inputs(moth_context *context, const moth_graph *graph, const moth_value *inputs);

/* Puts its ops on the tape, after recorder_start_step. Gives false if one cannot be deferred, or is wrong. */
bool graph_record_step(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                       moth_value *outputs);

/* Runs it on inputs that it accepts. The context's blocks are not stale. */
moth_status graph_run(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                      moth_value *outputs);

/* graph_run in two halves, between which the outputs may be deferred, and graph_call adds calls as further
 * steps. If graph_start succeeds, graph_complete must follow, with the status of what was done in between. It
 * runs the tape, and releases the outputs after any failure. */
moth_status graph_start(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                        moth_value *outputs);
moth_status graph_call(moth_context *context, const moth_op *op, const moth_value *args, moth_value *results);
moth_status graph_complete(moth_context *context, const moth_graph *graph, moth_status status,
                           moth_value *outputs);

/* graph_start in pieces, between which the context's tape must stay as it is. A piece is a step, a kernel of
 * the tape or a turn of a scan. Once it is done the tape has run too. runner_end frees it, when it is done or
 * a piece has failed with `status`, and gives what graph_start would. runner_cancel frees it at any time. */
typedef struct runner runner;
moth_status runner_new(moth_context *context, const moth_graph *graph, const moth_value *inputs,
                       runner **made);
moth_status runner_advance(runner *self);
bool runner_is_done(const runner *self);
moth_status runner_end(runner *self, moth_status status, moth_value *outputs);
void runner_cancel(runner *self);

/* A host's call of a graph. `slots` is NULL, or has a tensor for each output that goes into a buffer. */
typedef struct host_call {
    moth_context *context;
    const moth_graph *graph;
    const moth_value *inputs, *slots;
    moth_value *results; /* the other outputs */
} host_call;

#define HAS_SLICED_RUN                                                                                       \
    "the context is running a graph in slices; finish or cancel that, or use another context"

/* These come before and after graph_start. The second does graph_complete. */
moth_status host_call_check(const host_call *self, int input_count, int output_count);
moth_status host_call_complete(const host_call *self);

/* As moth_graph_load and moth_graph_decode, with errors that give only the cause. */
moth_status graph_load(moth_context *context, const char *path, const moth_device *device,
                       moth_graph **graph);
moth_status graph_decode(moth_context *context, const void *bytes, size_t size, const moth_device *device,
                         moth_graph **graph);

/* Replaces the file in one step, or not at all. */
moth_status graph_save(moth_context *context, const moth_graph *graph, const char *path);

#endif
