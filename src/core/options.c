#include "options.h"

#include "context.h"
#include "host.h"

#include <string.h>

#define TOO_NEW                                                                                              \
    "%s has an option set that Moth " MOTH_VERSION                                                           \
    " lacks, from a newer moth.h; update Moth, or leave it zero"

moth_status options_read(moth_context *context, const char *type, void *own, size_t own_size,
                         const void *given, size_t size) {
    memset(own, 0, own_size);
    if (!given)
        return MOTH_OK;
    for (; size > own_size; size--) {
        if (((const char *)given)[size - 1])
            return context ? context_fail(context, TOO_NEW, type) : host_fail(MOTH_ERROR, TOO_NEW, type);
    }
    memcpy(own, given, size);
    return MOTH_OK;
}
