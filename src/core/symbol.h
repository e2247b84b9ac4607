/* Symbols: the interned names of ops. Native implementations attach to the symbol, so they may precede the
 * op, outlast it, and serve a script's op in every state. See Note [Readers without a lock] in registry.h. */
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

/* The symbol to which the fallbacks of all keys attach. */
extern symbol symbol_of_fallbacks;

/* A name may start with "core::". NULL if the name was never interned. */
symbol *symbol_find(const char *name);

/* `overload` may be empty. NULL if memory ran out. */
symbol *symbol_intern(const char *name, const char *overload);

/* At shutdown, this frees them all, with their implementations. */
void symbols_clear(void);

#endif
