/* The backends that are part of the library, from the lowest to the highest. */
#include "cpu/cpu.h"
#include "sparse/sparse.h"

#include <stdio.h>
#include <string.h>

/* The core never links CUDA: the backend is a library of its own, which gives "cuda" its driver and kernels.
 */
static const char *load_cuda(void) {
#ifdef BUILD_WITHOUT_cuda
    return "it " LEFT_OUT "; add it to BACKENDS";
#else
    static _Thread_local char failure[512];
    moth_context *context = moth_context_new();
    if (!context)
        return "out of memory";
    moth_status status = moth_load_library(context, "libmoth_cuda.so");
    snprintf(failure, sizeof failure, "%s", moth_error(context));
    moth_context_free(context);
    if (strstr(failure, "libmoth_cuda.so: cannot open shared object file"))
        return "libmoth_cuda.so was not found beside Moth; make builds it where the CUDA Toolkit is "
               "installed";
    return status == MOTH_OK ? NULL : failure;
#endif
}

/* The core calls this once, as the library starts. */
moth_status moth_add_builtin_backends(moth_context *context);

moth_status moth_add_builtin_backends(moth_context *context) {
    moth_backend *added, *cpu;
    MOTH_TRY(moth_backend_add(context, &(moth_backend_options){.name = "meta", .shapes_only = true}, &added));
    MOTH_TRY(cpu_add_backend(context, &cpu));
    MOTH_TRY(moth_backend_add(context, &(moth_backend_options){.name = "cuda", .load = load_cuda}, &added));
#ifndef BUILD_WITHOUT_sparse
    MOTH_TRY(sparse_add_backends(context));
#endif
    /* An op's newest kernel is the first that a call looks at. */
    return cpu_add_kernels(context, cpu);
}
