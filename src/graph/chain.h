/* A chain: pointwise ops over one shape, which a backend runs in one pass, with the bits that they give one
 * by one. This is all that a backend knows of graphs. It is private, as it may change in any version. */
#ifndef MOTH_CHAIN_H
#define MOTH_CHAIN_H

#include "moth.h"

enum { CHAIN_OPS = 40, CHAIN_ARGS = 4, CHAIN_NODES = 100 };

/* A leaf, or else an op on earlier nodes. */
typedef struct chain_node {
    const char *op;      /* NULL for a leaf; CHAIN_COPY, or the name of a pointwise op that is not in place */
    moth_value leaf;     /* a tensor that broadcasts to the chain's shape, or any other argument */
    moth_dtype dtype;    /* of the tensor that an op would make or write */
    moth_dtype promoted; /* what its operands promote to */
    int function;        /* the backend's own */
    int count, args[CHAIN_ARGS];
    moth_tensor *target; /* where an op's result goes, or NULL if it is needed only in the chain */
} chain_node;

/* The op that converts its one argument to `dtype`. */
#define CHAIN_COPY "copy_"

/* Every leaf stands for the elements from before the chain. A target shares no element with another, nor with
 * a leaf, unless the two have the same address, dtype, shape and strides. */
typedef struct chain {
    int count, op_count;
    chain_node nodes[CHAIN_NODES];
} chain;

/* A backend runs chains by a kernel of this name. The call's `data` is the chain, and its result 0 is one of
 * the targets. The `data` that the kernel is added with is a chain_backend. */
#define CHAIN_KERNEL "core::pointwise_chain"

typedef struct chain_backend {
    int64_t least_elements; /* from which one pass is the faster way */
    /* Says whether the backend can run an op in a chain, where it must not fail. It may change the node, and
     * the leaves among its arguments that are no tensors. */
    bool (*accept)(chain *self, chain_node *node);
} chain_backend;

#endif
