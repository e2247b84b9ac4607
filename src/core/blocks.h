/* Which keys are included, and which scope is open.
 *
 * Each coroutine has a track: a stack of frames, one for each open block and each running handler. The frames
 * in force are the switches, then the main track, then the tracks of the coroutines that are running, in the
 * order in which they resumed each other. Every frame stores the outlook that holds above it, so a dispatch
 * reads one outlook, and leaving a frame computes nothing. When a coroutine with frames is suspended or
 * resumed, the outlooks are computed again. */
#ifndef MOTH_BLOCKS_H
#define MOTH_BLOCKS_H

#include "key.h"

typedef enum frame_kind {
    FRAME_INCLUDE,
    FRAME_EXCLUDE,
    FRAME_SCOPE,
    FRAME_HANDLER,  /* the included keys at or above its place are off, and so is autograd if it is there */
    FRAME_DECOMPOSE /* a composite's parts: the included keys above its place are off */
} frame_kind;

typedef struct mode_stack mode_stack;

typedef struct active_keys {
    int first, count; /* the included keys, lowest first: a slice of blocks.places */
    int end;          /* where the next slice may start */
    int height;       /* the number of frames in force */
    int nesting;      /* how many of them are handlers of keys other than modes, or splits */
    bool autograd_off;
    bool in_kernel;          /* a backend is handling a call, and no block inside it has switched autograd */
    uint32_t recording;      /* the number of the call whose handler has turned autograd off; 0 if none has */
    uint32_t scope;          /* the binding's name for the open scope; 0 for none */
    const mode_stack *owner; /* the track of the innermost block */
} active_keys;

typedef struct frame {
    frame_kind kind;
    uint32_t scope;
    uint32_t call; /* of a handler: its number */
    bool resumed;  /* of an inclusion: it only gives a handler's key back, and is no block of the script's */
    key *key;
    place at;                  /* of a handler or split */
    const moth_op *op;         /* of a handler */
    const moth_tensor *opened; /* the wrapper tensor that got the call; only ever compared */
    active_keys above;
} frame;

struct mode_stack {
    frame *frames;
    int depth, capacity;
    bool running;
    mode_stack *outer; /* of a running track: the one before it */
    mode_stack *next;  /* in blocks.open */
    void *thread;      /* the binding's coroutine */
};

typedef struct key_switch {
    key *key;
    bool included, excluded;
} key_switch;

typedef struct blocks {
    active_keys now;
    uint32_t calls;   /* how many have gone to handlers; see Note [Captured tensors] in dispatch.h */
    bool stale;       /* blocks_refresh must run before `now` is read */
    mode_stack *top;  /* the innermost running track */
    mode_stack *open; /* the coroutines' tracks that have frames, running or not */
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

/* Computes every outlook again. The running tracks are `self->top` and those that `outer` leads to. */
bool blocks_refresh(blocks *self);

/* `current` is the track of the running coroutine, and `self` is not stale. */
bool blocks_push(blocks *self, mode_stack *current, const frame *entered);

/* Where a frame was pushed. */
typedef struct blocks_mark {
    mode_stack *stack;
    int depth;
} blocks_mark;

/* Native code cannot yield, so its frames go on the innermost running track, whichever coroutine has that. */
static inline bool blocks_push_native(blocks *self, const frame *entered, blocks_mark *mark) {
    *mark = (blocks_mark){self->top, self->top->depth};
    return blocks_push(self, self->top, entered);
}

/* Sets the scope of the FRAME_SCOPE that has just been pushed. */
void blocks_name_scope(blocks *self, uint32_t scope);

/* Drops the frames of `which` above `depth`. */
void blocks_leave(blocks *self, mode_stack *which, int depth);

/* The innermost handler of `op` on the running track, or NULL. */
const frame *blocks_handler_of(const mode_stack *current, const moth_op *op);

/* Whether a handler's key was included when it got the call, rather than only carried by a tensor. */
bool blocks_was_included(const blocks *self, const mode_stack *current, const frame *handler);

/* The height of the innermost inclusion of a mode or level, even if it is off for now; 0 if there is none. */
int blocks_height_of(const blocks *self, const key *which);

#endif
