/* Loop nests on the CPU. A nest is translated to a few instructions on registers, and they are run on one
 * **block** of elements after another. A register holds a block, and all of them fit in the first cache, so
 * memory is read and written once. An instruction is the SIMD loop of one op, or else it is part of a
 * **segment**: a run of instructions that is one loop of generated C. Only exact ops are generated, so both
 * give the same bits.
 *
 * A nest is translated once, and each run binds the instructions to its addresses, sizes and numbers. */
#ifndef MOTH_FUSE_H
#define MOTH_FUSE_H

#include "cpu/strided.h"
#include "fuse_loops.h"
#include "graph/nest.h"

/* A node needs a register for each dtype that it is used in, which keeps their count within a short. */
enum { MOST_NODES = 2048 };

/* ---- The order of the loops ---- */

/* Shorter rows are walked flat. */
enum { SHORTEST_ROW = 48 };

/* A stream of the nest, over the axes of the layout. */
typedef struct stream {
    nest_stream own;
    strided linear;              /* the same, along the last axis of a flat walk */
    int64_t walk[MOTH_MAX_DIMS]; /* its steps along the axes of the walk */
    bool is_plain;               /* it is memory without an index, and `walk` finds each element */
    bool is_range;               /* it is no memory, but tells where its range is */
    int components;       /* of a store: it and the next so many, less one, fill memory in turn; or else 0 */
    uintptr_t begin, end; /* of the elements in its range */
} stream;

/* The axes in the order of the loops, and merged where they can be. Blocks lie along the last axis of the
 * **walk**, and a **run** of them goes along the one before, or else along the last. The walk has the same
 * axes, unless rows are short. It is then **flat**: its last axis goes through several, or through all. */
typedef struct layout {
    int ndim, walk_ndim;
    int64_t shape[MOTH_MAX_DIMS], walk[MOTH_MAX_DIMS], numel;
    unsigned reduced;
    bool is_flat;
    bool folds_rows; /* the last axis is kept, so a total is a sum of blocks; else of the elements in them */
    int64_t total_steps[MOTH_MAX_DIMS], totals; /* in the dense array of a store's totals */
} layout;

/* Whether the layout will have `folds_rows`. */
bool layout_folds_rows(const nest *source);

/* Sets the layout, and a stream for each of the nest's. */
void layout_find(layout *self, stream *streams, const nest *source);

/* Moves a block between a buffer and a stream. `index` is that of its first element in the walk. */
void stream_read(const layout *where, const stream *all, int which, const int64_t *index, int64_t count,
                 moth_dtype dtype, void *buffer);
void stream_write(const layout *where, const stream *self, const int64_t *index, int64_t count,
                  moth_dtype dtype, void *buffer);

/* ---- Instructions ---- */

typedef enum action { FUSE_NONE, FUSE_LOAD, FUSE_CONVERT, FUSE_APPLY } action;

/* How a block gets into a register. */
typedef enum motion {
    MOTION_COMPUTED,
    MOTION_CONSTANT, /* one value for the whole nest */
    MOTION_FIXED,    /* the same block all through a run */
    MOTION_DIRECT,   /* it is read where it lies */
    MOTION_FILLED,   /* one value for each block */
    MOTION_MOVED
} motion;

/* An instruction, and the register that it alone sets. */
typedef struct instruction {
    action action;
    motion motion;
    moth_dtype dtype;
    int function, count;
    short in[4];
    short last_use; /* the instruction after which its buffer is free */
    short runs_at;  /* itself, or the last instruction of its segment */
    short segment;  /* or -1 */
    short buffer;
    short size;          /* of an element */
    short leaf, source;  /* of FUSE_LOAD: its node, and its stream or -1 */
    short home;          /* the stream that it may be computed in, or -1 */
    bool is_at_home;     /* that stream is contiguous */
    bool is_stored;      /* or folded */
    bool is_total;       /* its first operand is itself, as the block before left it */
    bool is_inner;       /* only its segment uses it, so it has no buffer */
    bool needs_block;    /* of FUSE_LOAD: not only segments use it */
    bool is_scalar;      /* segments read only its first element */
    bool has_unit_alpha; /* of add and sub */
    pointwise_loop loop;
    short parameter_nodes[MAX_PARAMETERS]; /* or -1 */
} instruction;

typedef union parameters {
    float float32[MAX_PARAMETERS];
    double float64[MAX_PARAMETERS];
} parameters;

typedef struct fused {
    int count, buffer_count, active_count;
    int element_bytes; /* the most in any register */
    bool folds_rows;   /* as it was translated */
    bool has_segments, in_lockstep;
    bool is_exact;   /* all of it is generated, so it needs no whole vectors */
    bool is_batched; /* one call of its only segment can run many blocks, as nothing is copied */
    bool is_single;  /* it is one block in the step of a loop, so it keeps its worker from run to run */
    bool has_worker;
    int64_t block;
    uint64_t scalars; /* a hash of the streams that have one value along a block */
    native_loop *generated;
    moth_loop function;
    layout layout;
    stream *streams;
    parameters *parameters; /* by instruction */
    short *stored;          /* by store: its instruction */
    short *active;          /* the instructions that each block takes */
    instruction instructions[];
} fused;

bool fuse_accept(nest *self);

/* NULL if memory ran out. */
fused *fuse_translate(nest *source, bool with_segments, bool is_lockstep);

void fuse_bind(fused *self, const nest *source);

/* Whether a segment can have the instruction. */
bool fuse_can_generate(const fused *self, const instruction *each);

/* Notes the source of the bound instructions' segments. NULL if there are none, or no room. */
native_loop *fuse_generate(const fused *self);

moth_status fuse_run(moth_call *call, nest *source);

#endif
