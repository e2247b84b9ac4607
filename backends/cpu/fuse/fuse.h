/* Chains of pointwise ops on the CPU. A chain is translated to a few instructions on registers, and they are
 * run on one block of elements after another. A register holds a block, and all of them fit in the first
 * cache, so memory is read and written once. An instruction is the SIMD loop of one op. A chain is translated
 * once, and each run binds the instructions to its addresses, sizes and numbers. */
#ifndef MOTH_FUSE_H
#define MOTH_FUSE_H

#include "cpu/strided.h"
#include "fuse_loops.h"
#include "graph/chain.h"

/* A node needs a register for each dtype that it is used in, which keeps their count within a short. */
enum { MOST_NODES = 2048 };

typedef enum action { FUSE_NONE, FUSE_LOAD, FUSE_CONVERT, FUSE_APPLY } action;

/* An instruction, and the register that it alone sets. */
typedef struct instruction {
    action action;
    moth_dtype dtype;
    int count;
    short in[4];
    short last_use; /* the instruction after which its buffer is free */
    short buffer;
    short size;         /* of an element */
    short source, home; /* streams, or -1: what FUSE_LOAD reads; the target that it may be computed in */
    bool repeats;       /* every block of it is the same, so it is loaded once */
    bool is_stored;     /* in a target */
    int64_t period;     /* of what FUSE_LOAD read when the block was chosen */
    pointwise_loop loop;
    short parameter_nodes[3]; /* or -1 */
    union {
        float float32[3];
        double float64[3];
    } parameters;
} instruction;

typedef struct store {
    short from, stream;
} store;

typedef struct fused {
    int count, store_count, buffer_count;
    int element_bytes; /* the most in any register */
    int64_t block, columns;
    store *stores;
    strided *streams; /* by node: a leaf or a target, over the chain's shape */
    instruction instructions[];
} fused;

bool fuse_accept(chain *self, chain_node *node);

/* NULL if memory ran out. */
fused *fuse_translate(chain *source);

/* `model` has the chain's shape, and gives the order in which elements are visited. */
void fuse_bind(fused *self, const chain *source, const moth_tensor *model);

#endif
