/* The generated loops of a process, by their source. A loop gets its function from a library that has added
 * it, or else from the cache folder, into which the compiler puts it in the background. Until then, and after
 * any failure, its nests run without it. nest.h has what a backend calls. */
#ifndef MOTH_GENERATED_H
#define MOTH_GENERATED_H

#include "nest.h"

/* A name is 128 bits of a hash, in hexadecimal. */
enum { LOOP_NAME_BYTES = 33 };

typedef struct loop_counts {
    int64_t used, generated; /* the loops that nests have asked for, and those of them that have a function */
} loop_counts;

/* Compiles the loops that have been used, waits for that, and counts them. */
loop_counts loops_wait(void);

/* The source of a native library with the loops that have been used, for moth_free. NULL if memory ran out.
 */
char *loops_library_source(void);

/* ---- loop_cache.c ---- */

typedef struct loop_cache {
    char *compiler, *folder; /* NULL if there is none */
} loop_cache;

/* What every source file of loops starts with. */
extern const char LOOP_PRELUDE[];

void loop_name_of(char *name, const char *text, const char *more);

/* Gives false if memory ran out. Without a folder that only this user can write, there is no cache. */
bool loop_cache_open(loop_cache *self, const char *compiler);
void loop_cache_close(loop_cache *self);

/* The loop's shared library, or NULL if it is missing or damaged. `entry` names the loop with its options. */
void *loop_cache_load(const loop_cache *self, const char *entry, moth_loop *function);

/* Starts the compiler. Gives false if it cannot. */
bool loop_cache_compile(const loop_cache *self, const char *entry, const char *body, const char *options);

bool loop_cache_is_compiling(const loop_cache *self, const char *entry);

#endif
