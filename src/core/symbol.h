/* The names of ops. Native implementations hang on the name rather than the op, so they may come before it,
 * outlast it, and serve a script's op in every state. See Note [Readers without a lock] in registry.h. */
#ifndef MOTH_SYMBOL_H
#define MOTH_SYMBOL_H

#include "moth.h"

#include <stdatomic.h>

typedef struct symbol {
    _Atomic(struct implementation *) newest; /* for all keys */
    _Atomic(const moth_op *) op;             /* the shared op that has the name now */
    struct implementation *removed;          /* guarded by the registry's lock */
    struct symbol *next;
    const char *name; /* with its overload, if it has one */
} symbol;

/* It has the fallbacks of all keys. */
extern symbol symbol_of_fallbacks;

/* These take a name with or without "core::". NULL if nothing has ever had it. */
symbol *symbol_find(const char *name);

/* `overload` may be empty. NULL if memory ran out. */
symbol *symbol_intern(const char *name, const char *overload);

/* At shutdown, this frees them all, with their implementations. */
void symbols_clear(void);

#endif
