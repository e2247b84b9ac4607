/* Loading native libraries. */
#include "context.h"
#include "os.h"
#include "registry.h"

#include <string.h>

moth_status moth_load_library(moth_context *context, const char *path) {
    if (!path || !path[0])
        return context_fail(context, "a library needs a path");
    void *library = os_library_open_plugin(path);
    if (!library) {
        const char *why = os_library_error();
        bool hidden = strstr(why, "undefined symbol: moth_");
        return context_fail(context, "cannot load %s%s", why,
                            hidden ? "; link a program that holds Moth with -rdynamic" : "");
    }
    const moth_library_entry *entry = os_library_symbol(library, "moth_library_main");
    if (entry && entry->abi == MOTH_ABI)
        return registry_add_library(context, &entry->options, entry);
    if (entry)
        context_report(context, "%s was built for version %d of Moth's ABI, and this is version %d", path,
                       entry->abi, MOTH_ABI);
    else
        context_report(context, "%s is not a library for Moth: it has no MOTH_LIBRARY line", path);
    os_library_close(library);
    return MOTH_ERROR;
}
