/* The backends that are part of the library, from the lowest to the highest. */
#include "cpu/cpu.h"

static const char *load_cuda(void) {
    return "this build of Moth has no CUDA backend";
}

/* The core calls this once, as the library starts. */
moth_status moth_add_builtin_backends(moth_context *context);

moth_status moth_add_builtin_backends(moth_context *context) {
    moth_backend *added;
    MOTH_TRY(moth_backend_add(context, &(moth_backend_options){.name = "meta", .shapes_only = true}, &added));
    MOTH_TRY(cpu_add_backend(context));
    return moth_backend_add(context, &(moth_backend_options){.name = "cuda", .load = load_cuda}, &added);
}
