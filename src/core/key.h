/* Dispatch keys and their order. A script (Lua code) defines keys for its own context. A native library's key
 * is shared by all contexts, and is never freed before shutdown. A backend has a shared key, and also a key
 * in each context for the kernels that scripts register. A level is a wrapper that ranks as a mode. */
#ifndef MOTH_KEY_H
#define MOTH_KEY_H

#include "moth.h"

#include <stdatomic.h>

/* From the lowest to the highest. */
typedef enum key_kind { KEY_BACKEND, KEY_AUTOGRAD, KEY_WRAPPER, KEY_LEVEL, KEY_MODE } key_kind;

/* What a script has registered for an op. The functions themselves stay in Lua's handler tables. */
typedef enum handler_kind { HANDLER_NONE, HANDLER_SCRIPT, HANDLER_FALLTHROUGH } handler_kind;

/* A handler_kind for each op, by the op's id. */
typedef struct handler_kinds {
    unsigned char *by_op;
    int size;
} handler_kinds;

typedef struct moth_key {
    key_kind kind;
    int references;              /* 0 for a shared key, which is not counted */
    int64_t serial;              /* among equals, the later is the higher */
    struct moth_key *parent;     /* the key that it was placed just below */
    const moth_backend *backend; /* of a KEY_BACKEND */
    handler_kinds handlers;
    handler_kind fallback;
    bool dormant; /* while included, it gets only the calls that have one of its tensors */
    /* Of a shared key: */
    atomic_bool removed;
    const char *source;
    _Atomic(struct moth_key *) next;
    char name[];
} key;

/* A position in the dispatch order. A wrapper tensor that holds a higher-ranked tensor is lifted: it ranks
 * `lift` steps above that tensor's key, the `anchor`, and below the next key. */
typedef struct place {
    key *anchor;
    int height; /* of a mode or level: the depth of the block that included it; else 0 */
    int lift;
} place;

/* `below` may be NULL. Returns NULL if memory ran out. */
key *key_new(key_kind kind, const char *name, int64_t serial, key *below);
void key_release(key *self);

/* A serial that is greater than that of any existing key. */
int64_t key_next_serial(void);

static inline bool key_is_shared(const key *self) {
    return self->references == 0;
}

static inline bool key_is_wrapper(const key *self) {
    return self->kind == KEY_WRAPPER || self->kind == KEY_LEVEL;
}

static inline key *key_retain(key *self) {
    if (self && !key_is_shared(self))
        self->references++;
    return self;
}

/* key_compare and place_compare give < 0, 0 or > 0 as `a` ranks below, with or above `b`. */
int key_compare(const key *a, const key *b);

static inline int place_compare(place a, place b) {
    if (a.height != b.height)
        return a.height - b.height;
    return a.anchor == b.anchor ? a.lift - b.lift : key_compare(a.anchor, b.anchor);
}

static inline handler_kind handler_kinds_get(const handler_kinds *self, int id) {
    return id < self->size ? (handler_kind)self->by_op[id] : HANDLER_NONE;
}

/* Returns false if memory ran out, which setting HANDLER_NONE never does. */
bool handler_kinds_set(handler_kinds *self, int id, handler_kind value);

#endif
