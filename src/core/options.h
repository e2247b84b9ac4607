/* Reading a caller's option struct. See Note [Growing options] in moth.h. */
#ifndef MOTH_OPTIONS_H
#define MOTH_OPTIONS_H

#include "moth.h"

/* Fills `own` from the `size` bytes at `given`, which may be NULL, and then with zeros. Fails if a byte that
 * does not fit is set. Without a context, the error goes to moth_error(NULL). */
moth_status options_read(moth_context *context, const char *type, void *own, size_t own_size,
                         const void *given, size_t size);

/* Declares `name` and fills it by options_read, or returns from the calling function. */
#define READ_OPTIONS(context, type, name, given, size)                                                       \
    type name; /* NOLINT(bugprone-macro-parentheses): a declaration */                                       \
    MOTH_TRY(options_read(context, #type, &(name), sizeof(name), given, size))

#endif
