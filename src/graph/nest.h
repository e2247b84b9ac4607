/* A loop nest: scalar functions of streams of elements, over one index space, which a backend runs in one
 * pass. Views, broadcasts, pads and gathers have become the streams' index arithmetic, and a short dimension
 * may have been unrolled. A plan builds a nest once, and binds its sizes, addresses and numbers anew for each
 * run. This and layers are all that a backend knows of plans. It is private, as it may change in any version.
 */
#ifndef MOTH_NEST_H
#define MOTH_NEST_H

#include "moth.h"

enum { NEST_ARGS = 4 };

/* The `function` of an op that converts its one argument to `dtype`. */
enum { NEST_CONVERT = -1 };

/* Memory, laid over the index space. */
typedef struct nest_stream {
    char *
        data; /* at index 0, which need not lie in the memory; or NULL: it is 1 in its range, and 0 outside */
    moth_dtype dtype;
    bool is_ranged;     /* it has elements only from `low` to under `high`; no result depends on the others */
    int index;          /* -1, or a stream of integers from 1, of which each adds to the address */
    int64_t index_step; /* so many bytes */
    int64_t steps[MOTH_MAX_DIMS]; /* in bytes, and not negative */
    int64_t low[MOTH_MAX_DIMS], high[MOTH_MAX_DIMS];
} nest_stream;

/* A leaf, or else an op on earlier nodes. */
typedef struct nest_node {
    const char *name;    /* NULL for a leaf; else that of a pointwise op, or any if it converts */
    moth_value leaf;     /* a number, or another argument; or the tensor that its stream lies in, if any */
    int stream;          /* of a leaf, or -1 */
    moth_dtype dtype;    /* of the tensor that an op would make or write */
    moth_dtype promoted; /* what its operands promote to */
    int function;        /* NEST_CONVERT, or else the backend's own */
    int count, args[NEST_ARGS];
    bool is_fixed; /* the backend has relied on this leaf's value, so another value needs another nest */
} nest_node;

typedef enum nest_fold { NEST_EACH, NEST_SUM, NEST_MAX, NEST_MIN } nest_fold;

/* Writes an op's value to a stream: at each index, or else folded over the reduced axes. */
typedef struct nest_store {
    int node, stream;
    nest_fold fold;  /* of float32 or float64; a count is of float32, into a stream of int64 */
    int64_t divisor; /* of the total */
    int overwrites;  /* the leaf that may have the same elements, or -1 */
} nest_store;

/* Every leaf stands for the elements from before the nest. What a store writes shares no element with what
 * another does, nor with a leaf but the one that it overwrites, which has the same stream. */
typedef struct nest {
    int ndim; /* at least 1 */
    int64_t shape[MOTH_MAX_DIMS];
    unsigned reduced; /* a bit for each axis */
    bool folds_pairs; /* it has two axes, and its leaves usually run along only one each */
    int node_count, stream_count, store_count;
    nest_node *nodes;
    nest_stream *streams;
    nest_store *stores;
    bool repeats;     /* it is in the step of a loop */
    bool is_repeated; /* nothing but the elements has changed since the last run */
    void *program,
        *memory; /* what the backend keeps from run to run: NULL at first, and then from moth_malloc */
} nest;

/* ---- Layers ----
 *
 * A **layer** is a float32 product, convolution or pooling, its head, together with the steps that follow it:
 * pointwise ops and batch norms of its shape. Only the last value is stored, and has the bits of the plain
 * ops.
 */

enum { LAYER_STEPS = 8 };

typedef struct layer_op {
    const char *name; /* of the functional form */
    const moth_value *args;
    int count;
    int sources[NEST_ARGS]; /* for each of the first arguments: the op of the layer that computes it, or -1 */
    unsigned channels_last; /* a bit for each of them whose images lie so, in spite of its strides */
} layer_op;

typedef struct layer {
    layer_op ops[1 + LAYER_STEPS];
    int count;
    const moth_tensor *out;
    bool is_channels_last; /* the result is to lie so */
    const void *packed;    /* the head's weight, which is its second argument; or NULL */
} layer;

typedef enum head_kind {
    HEAD_NONE,
    HEAD_PRODUCT,
    HEAD_CONVOLUTION,
    HEAD_POOLING /* has no weight, and gains only after another layer */
} head_kind;

/* Packed weights of one `form` serve each layer that asks for that. */
typedef struct packing {
    int64_t bytes, form;
} packing;

typedef struct layer_backend {
    /* The call's shape rule need not have run. */
    head_kind (*head_of)(const char *name, const moth_value *args);
    /* Whether an op can be a step of a layer whose result is like `out`. */
    bool (*accepts)(head_kind head, const layer_op *step, const moth_tensor *out);
    /* False for a head without steps that its own kernel runs faster. */
    bool (*gains)(const layer *self);
    packing (*packing_of)(const layer *self);
    moth_status (*pack)(moth_call *call, const layer *self, void *packed);
    moth_status (*run)(moth_call *call, const layer *self);
} layer_backend;

/* ---- Backends ---- */

/* A backend runs nests by a kernel of this name, whose call has no arguments or results, and the nest as its
 * `data`. The `data` that the kernel is added with is a nest_backend. */
#define NEST_KERNEL "core::loop_nest"

typedef struct nest_backend {
    int64_t least_elements; /* from which recording an op costs less than fusing it saves */
    int64_t least_totals;   /* that a fused reduction must have */
    int64_t shortest_row;   /* along which it pays to choose between the parts of a join; 0 for any */
    int most_nodes;
    /* Says whether the backend can run a nest, whatever its sizes and numbers. It may change the ops' nodes,
     * and the leaves that have no stream. */
    bool (*accept)(nest *self);
    const layer_backend *layers; /* or NULL */
    /* NULL, or else starts or ends a stretch in which this thread runs only the backend's built-in kernels,
     * on one device. Their launches may then be held back until the end, which gives NULL or why one failed.
     */
    const char *(*hold_launches)(int device, bool starts);
} nest_backend;

/* ---- Generated loops; see generated.c ---- */

typedef struct native_loop native_loop;

/* Notes a loop, by the body of its moth_loop, and the options that the compiler needs for this processor,
 * which must last for ever. NULL if there is no room. */
native_loop *native_loop_for(const char *body, const char *options);

/* The loop's function, if a library or the compiler has given one by now. `work` is what is about to be done,
 * in scalar operations; a loop is compiled once it has done enough. */
moth_loop native_loop_function(native_loop *self, int64_t work);

#endif
