/* A chain: pointwise ops over one shape, which a backend runs in one pass, with the bits that they give one
 * by one. A plan builds it once, and binds its leaves and targets anew for each run. This is all that a
 * backend knows of plans. It is private, as it may change in any version. */
#ifndef MOTH_CHAIN_H
#define MOTH_CHAIN_H

#include "moth.h"

enum { CHAIN_ARGS = 4 };

/* The `function` of an op that converts its one argument to `dtype`. */
enum { CHAIN_CONVERT = -1 };

/* A leaf, or else an op on earlier nodes. */
typedef struct chain_node {
    const moth_op *op;   /* NULL for a leaf; else a pointwise op that is not in place, or one that converts */
    moth_value leaf;     /* a tensor that broadcasts to the chain's shape, or any other argument */
    moth_dtype dtype;    /* of the tensor that an op would make or write */
    moth_dtype promoted; /* what its operands promote to */
    int function;        /* CHAIN_CONVERT, or else the backend's own */
    int count, args[CHAIN_ARGS];
    moth_tensor *target; /* where an op's result goes, or NULL if it is needed only in the chain */
    int overwrites;      /* the leaf that may have the elements of the target, or -1 */
    bool is_fixed; /* the backend has relied on this leaf's value, so another value needs another chain */
} chain_node;

/* Every leaf stands for the elements from before the chain. A target shares no element with another, nor with
 * a leaf, unless the two have the same address, dtype, shape and strides. */
typedef struct chain {
    int count;
    chain_node *nodes;
    void *program; /* what the backend keeps from run to run: NULL at first, and then from moth_malloc */
} chain;

/* A backend runs chains by a kernel of this name. The call's `data` is the chain, and its result 0 is one of
 * the targets. The `data` that the kernel is added with is a chain_backend. */
#define CHAIN_KERNEL "core::pointwise_chain"

typedef struct chain_backend {
    int64_t least_elements; /* from which one pass is the faster way */
    int most_nodes;
    /* Says whether the backend can run an op in a chain, whatever its numbers. It may change the node, and
     * the leaves among its arguments that are no tensors. */
    bool (*accept)(chain *self, chain_node *node);
} chain_backend;

#endif
