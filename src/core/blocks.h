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
    FRAME_HANDLER, /* the included keys at or above its place are off, and so is autograd if it is there */
    FRAME_SPLIT    /* a composite's parts: the included keys above its place are off */
} frame_kind;

typedef struct track track;

typedef struct outlook {
    int first, count; /* the included keys, lowest first: a slice of blocks.places */
    int end;          /* where the next slice may start */
    int height;       /* the number of frames in force */
    int nesting;      /* how many of them are handlers of keys other than modes, or splits */
    bool autograd_off;
    bool in_kernel;     /* a backend is handling a call, and no block inside it has switched autograd */
    uint32_t recording; /* the number of the call whose handler has turned autograd off; 0 if none has */
    uint32_t scope;     /* the binding's name for the open scope; 0 for none */
    const track *owner; /* the track of the innermost block */
} outlook;

typedef struct frame {
    frame_kind kind;
    uint32_t scope;
    uint32_t call; /* of a handler: its number */
    bool resumed;  /* of an inclusion: it only gives a handler's key back, and is no block of the script's */
    key *key;
    place at;                  /* of a handler or split */
    const moth_op *op;         /* of a handler */
    const moth_tensor *opened; /* the wrapper tensor that got the call; only ever compared */
    outlook above;
} frame;

struct track {
    frame *frames;
    int depth, capacity;
    bool running;
    track *outer; /* of a running track: the one before it */
    track *next;  /* in blocks.open */
    void *thread; /* the binding's coroutine */
};

typedef struct key_switch {
    key *key;
    bool included, excluded;
} key_switch;

typedef struct blocks {
    outlook now;
    uint32_t calls; /* how many have gone to handlers; see Note [Captured tensors] in dispatch.h */
    bool stale;     /* blocks_refresh must run before `now` is read */
    track *top;     /* the innermost running track */
    track *open;    /* the coroutines' tracks that have frames, running or not */
    track main;
    outlook base; /* what the switches alone give */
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
bool blocks_push(blocks *self, track *current, const frame *entered);

/* Where a frame was pushed. */
typedef struct blocks_mark {
    track *track;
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
void blocks_leave(blocks *self, track *which, int depth);

/* The innermost handler of `op` on the running track, or NULL. */
const frame *blocks_handler_of(const track *current, const moth_op *op);

/* Whether a handler's key was included when it got the call, rather than only carried by a tensor. */
bool blocks_was_included(const blocks *self, const track *current, const frame *handler);

/* The height of the innermost inclusion of a mode or level, even if it is off for now; 0 if there is none. */
int blocks_height_of(const blocks *self, const key *which);

#endif
