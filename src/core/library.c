/* Loading native libraries: shared objects that register ops, keys and backends through moth.h. */
#include "base/os.h"
#include "context.h"
#include "registry.h"

#include <string.h>

static const char REBUILD[] =
    "; it was built for another Moth, so rebuild it with the moth.h of " MOTH_VERSION;
static const char EXPORT[] = "; link a program that holds Moth with -rdynamic";

/* The address of this string tells this copy of Moth from any other in the process. */
static const char version[] = MOTH_VERSION;

const char *moth_version(void) {
    return version;
}

/* An undefined moth_ symbol means that the host hides Moth's symbols, or that the versions differ. */
static moth_status fail_to_open(moth_context *context) {
    const char *why = os_library_error();
    context_report(context, "cannot load %s", why);
    if (strstr(why, "undefined symbol: moth_"))
        context_explain(context, "%s", os_is_exported("moth_version") ? REBUILD : EXPORT);
    return MOTH_ERROR;
}

moth_status moth_load_library(moth_context *context, const char *path) {
    if (!path || !path[0])
        return context_fail(context, "a library needs a path");
    void *library = os_library_open_plugin(path);
    if (!library)
        return fail_to_open(context);
    const moth_library_entry *entry = os_library_symbol(library, "moth_library_main");
    if (entry && entry->abi != MOTH_ABI)
        context_report(context, "%s has version %d of Moth's ABI, and this is version %d%s", path, entry->abi,
                       MOTH_ABI, REBUILD);
    else if (!entry || !entry->version)
        context_report(context, "%s is not a library for Moth: it has no MOTH_LIBRARY line", path);
    else if (entry->version() != version)
        context_report(context, "%s calls a second copy of Moth%s, and link no Moth into the library", path,
                       EXPORT);
    else
        return registry_add_library(context, &entry->options, entry->size, entry);
    os_library_close(library);
    return MOTH_ERROR;
}
