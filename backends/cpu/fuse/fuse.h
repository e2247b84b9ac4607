/* Chains of pointwise ops on the CPU. A chain is translated to a few instructions on registers, and they are
 * run on one block of elements after another. A register holds a block, and all of them fit in the first
 * cache, so memory is read and written once. An instruction is the SIMD loop of one op. */
#ifndef MOTH_FUSE_H
#define MOTH_FUSE_H

#include "cpu/strided.h"
#include "fuse_loops.h"
#include "graph/chain.h"

/* An op needs one for each operand, one for its result, and one for that in its own dtype. */
enum { MAX_REGISTERS = (CHAIN_ARGS + 2) * CHAIN_OPS };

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
    pointwise_loop loop;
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
    int64_t block;
    instruction instructions[MAX_REGISTERS];
    store stores[CHAIN_NODES];
    strided streams[CHAIN_NODES]; /* by node: a leaf or a target, over the chain's shape */
} fused;

/* The bytes of all buffers together. Each thread has its own. */
enum { FUSE_ROOM = 32 << 10 };
_Static_assert(FUSE_ROOM >= sizeof(double) * LANES * MAX_REGISTERS, "a register holds at least a vector");

bool fuse_accept(chain *self, chain_node *node);

/* `model` has the chain's shape, and gives the order in which elements are visited. */
void fuse_translate(const chain *source, const moth_tensor *model, fused *made);

#endif
