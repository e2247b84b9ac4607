/* The mode stacks: which keys are included, and which scope is open.
 *
 * A block is a `with`, a `without` or a scope, and a switch includes or excludes a key outside all blocks.
 * Each coroutine has a mode stack, with a frame for each open block and each running handler. In force are
 * the switches, the main stack, and then the stacks of the running coroutines, in the order in which they
 * resumed each other. Each frame caches the active key set, so dispatch and pop are O(1). The sets are
 * recomputed when a coroutine with frames is suspended or resumed. */
#ifndef MOTH_BLOCKS_H
#define MOTH_BLOCKS_H

#include "key.h"

typedef enum frame_kind {
    FRAME_INCLUDE,
    FRAME_EXCLUDE,
    FRAME_SCOPE,
    FRAME_MARK,     /* changes only the label, if it has one */
    FRAME_COMPILED, /* a call of a compiled function, whose ops may be deferred */
    FRAME_HANDLER,  /* the included keys at or above its place are off, and so is autograd if it is there */
    FRAME_DECOMPOSE /* a decomposition: the included keys above its place are off */
} frame_kind;

typedef struct mode_stack mode_stack;

typedef struct active_keys {
    int first, count; /* the included keys, lowest first: a slice of blocks.places */
    int end;          /* where the next slice may start */
    int height;       /* the number of frames in force */
    int nesting;      /* how many of those are non-mode handlers or decompositions */
    bool autograd_off;
    bool is_watched;         /* a mode has been included, even if it is off for now */
    bool in_kernel;          /* a backend is handling a call, and no block inside it has switched autograd */
    uint32_t recording;      /* the number of the call whose handler has turned autograd off; 0 if none has */
    uint32_t scope;          /* the binding's name for the open scope; 0 for none */
    uint32_t label;          /* the binding's name for the module that is running; 0 for none */
    const mode_stack *owner; /* the stack of the innermost block */
    struct compiled *compiled; /* the outermost compiled function that is running, unless a kernel is */
} active_keys;

typedef struct frame {
    frame_kind kind;
    uint32_t scope;
    uint32_t call; /* of a handler: its number */
    uint32_t label;
    bool resumed; /* of an inclusion: it re-enables a handler's key, and is no `with` */
    bool is_unscoped;
    key *key;
    place at;          /* of a handler or a decomposition */
    const moth_op *op; /* of a handler */
    union {
        const moth_tensor
            *opened; /* of a handler: the wrapper tensor that got the call; only ever compared */
        struct compiled *compiled; /* of FRAME_COMPILED */
    };
    active_keys above;
} frame;

struct mode_stack {
    frame *frames;
    int depth, capacity;
    bool running;
    mode_stack *outer;        /* of a running stack: the one that resumed it */
    mode_stack *next, **link; /* in blocks.open */
    void *thread;             /* the binding's coroutine */
};

typedef struct key_switch {
    key *key;
    bool included, excluded;
} key_switch;

typedef struct blocks {
    active_keys now;
    uint32_t calls;   /* how many have gone to handlers; see Note [Captured tensors] in dispatch.h */
    bool stale;       /* blocks_refresh must run before `now` is read */
    mode_stack *top;  /* the innermost running stack */
    mode_stack *open; /* the coroutines' stacks that have frames, running or not */
    int open_count;
    int mode_frames; /* that include a mode, on any stack */
    mode_stack main;
    active_keys base; /* what the switches alone give */
    key_switch *switches;
    int switch_count, switch_capacity;
    place *places;
    int place_capacity;
} blocks;

void blocks_init(blocks *self);
void blocks_destroy(blocks *self);

/* The functions that return bool give false if memory ran out. */
bool blocks_switch(blocks *self, key *which, bool exclude, bool on);

/* Recomputes every active key set. The running stacks are `self->top` and its `outer` chain. */
bool blocks_refresh(blocks *self);

/* Pushes a frame on `current`, the running coroutine's stack. `self` must not be stale. */
bool blocks_push(blocks *self, mode_stack *current, const frame *entered);

/* Where a frame was pushed. */
typedef struct blocks_mark {
    mode_stack *stack;
    int depth;
} blocks_mark;

/* Native code cannot yield, so its frames go on the innermost running stack, whichever coroutine's that
 * is. */
static inline bool blocks_push_native(blocks *self, const frame *entered, blocks_mark *mark) {
    *mark = (blocks_mark){self->top, self->top->depth};
    return blocks_push(self, self->top, entered);
}

/* Sets the scope of the FRAME_SCOPE that has just been pushed. */
void blocks_name_scope(blocks *self, uint32_t scope);

/* Drops the frames of `which` above `depth`. */
void blocks_leave(blocks *self, mode_stack *which, int depth);

/* The frame of the innermost handler of `op` on `current`, or NULL. */
const frame *blocks_handler_of(const mode_stack *current, const moth_op *op);

/* Whether a handler's key was included when it got the call, rather than only carried by a tensor. */
bool blocks_was_included(const blocks *self, const mode_stack *current, const frame *handler);

/* The height of the innermost inclusion of a mode or level, even if it is off for now; 0 if there is none. */
int blocks_height_of(const blocks *self, const key *which);

#endif
