#include "backend.h"

#include "array.h"
#include "context.h"
#include "op.h"

static moth_backend *first;
static const moth_device *default_device;

moth_backend *backend_first(void) {
    return first;
}

const moth_device *device_default(void) {
    return default_device;
}

const moth_device *device_find(const char *name) {
    for (const moth_backend *each = first; each; each = each->next) {
        if (strcmp(name, each->device.name) == 0)
            return &each->device;
    }
    return NULL;
}

const char *device_load(const moth_device *device) {
    moth_backend *backend = device->backend;
    if (atomic_load(&backend->loaded))
        return NULL;
    const char *failure = backend->options.load();
    atomic_store(&backend->loaded, !failure);
    return failure;
}

moth_status moth_backend_add(moth_context *context, const moth_backend_options *options,
                             moth_backend **backend) {
    if (!options->name || !options->name[0])
        return context_fail(context, "a backend needs a name");
    if (device_find(options->name))
        return context_fail(context, "there is already a backend named '%s'", options->name);
    moth_backend *added = calloc(1, sizeof *added);
    if (!added)
        return context_no_memory(context);
    added->options = *options;
    added->device = (moth_device){added, options->name, options->shapes_only};
    atomic_init(&added->loaded, !options->load);
    moth_backend **link = &first;
    for (; *link; link = &(*link)->next)
        added->index++;
    *link = *backend = added;
    if (!default_device && !options->shapes_only)
        default_device = &added->device;
    return MOTH_OK;
}

moth_status moth_kernel_add(moth_context *context, moth_backend *backend,
                            const moth_kernel_options *options) {
    if (!options->op || !options->kernel)
        return context_fail(context, "a kernel needs an op and a function");
    const moth_op *op;
    MOTH_TRY(moth_op_find(context, options->op, &op));
    if (!op->rule)
        return context_fail(context, "%s: a native kernel needs an op with a shape rule", op->name);
    if (!ARRAY_RESERVE(backend->kernels, backend->kernel_capacity, op->id + 1))
        return context_no_memory(context);
    backend->kernels[op->id] = *options;
    backend->kernels[op->id].op = op->name;
    return MOTH_OK;
}
