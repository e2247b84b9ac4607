/* Finding and opening devices, and what a host may ask of one. */
#include "context.h"

#include <stdlib.h>
#include <string.h>

static moth_status unusable(moth_context *context, const char *caller, const char *name, const char *why) {
    return context_fail(context, "%s: cannot use the device %.40s: %s", caller, name, why);
}

/* The N of "name:N", or -1 if the text after the colon is no such number. */
static int parse_index(const char *digits) {
    size_t count = strspn(digits, "0123456789");
    return count >= 1 && count <= 6 && !digits[count] ? (int)strtol(digits, NULL, 10) : -1;
}

moth_status device_find(moth_context *context, const char *caller, const char *name,
                        const moth_device **device) {
    const char *colon = strrchr(name, ':');
    moth_backend *backend = backend_find(name, strlen(name));
    int index = 0;
    if (!backend && colon && (index = parse_index(colon + 1)) >= 0)
        backend = backend_find(name, (size_t)(colon - name));
    if (!backend || backend->layout) {
        context_report(context, "%s: there is no device '%.40s'; the devices are", caller, name);
        for (const moth_backend *each = backend_first(); each; each = each->next) {
            if (!each->key->removed && !each->layout)
                context_explain(context, "%s %s", each->index ? "," : "", each->device.name);
        }
        return MOTH_ERROR;
    }
    const char *failure = index > 0 ? backend_load(backend) : NULL;
    if (failure)
        return unusable(context, caller, name, failure);
    if (!(*device = backend_device(backend, index)))
        return context_fail(context, "%s: there is no device '%.40s'; the last is %s:%d", caller, name,
                            backend->options.name,
                            backend->device.driver ? backend->driver.device_count - 1 : 0);
    return MOTH_OK;
}

/* The collector runs a cycle for each sixteenth of a device's memory. At the host's rate, a GPU would spend
 * longer waiting for it than on its large ops. */
moth_status device_open(moth_context *context, const char *caller, const moth_device *device) {
    const char *failure = backend_load(device->backend);
    if (!failure && device->driver)
        failure = device->driver->open(device->index);
    if (failure)
        return unusable(context, caller, device->name, failure);
    int64_t discount = moth_device_memory_used(device).total_bytes / (16 * (int64_t)CYCLE_BYTES);
    atomic_store(&((moth_device *)device)->discount, discount > 1 ? (int)discount : 1);
    atomic_store(&((moth_device *)device)->ready, true);
    return MOTH_OK;
}

moth_status moth_device_find(moth_context *context, const char *name, const moth_device **device) {
    MOTH_TRY(device_find(context, "device", name, device));
    return device_prepare(context, "device", *device);
}

const char *moth_device_name(const moth_device *device) {
    return device->name;
}

int moth_device_index(const moth_device *device) {
    return device->driver ? device->index : -1;
}

moth_device_memory moth_device_memory_used(const moth_device *device) {
    return device->driver ? device->driver->memory_used(device->index) : (moth_device_memory){0};
}

moth_status moth_device_synchronize(moth_context *context, const moth_device *device) {
    const char *failure = device->driver ? device->driver->synchronize(device->index) : NULL;
    return failure ? context_fail(context, "synchronize: %s failed: %s", device->name, failure) : MOTH_OK;
}

moth_status moth_device_set_stream(moth_context *context, const moth_device *device, void *stream) {
    const char *failure = device->driver && device->driver->set_stream
                              ? device->driver->set_stream(device->index, stream)
                              : "it has no streams";
    return failure ? unusable(context, "set_stream", device->name, failure) : MOTH_OK;
}

void moth_empty_cache(moth_context *context) {
    pool_empty(context->pool);
    for (const moth_backend *each = backend_first(); each; each = each->next) {
        const moth_device *device;
        bool has_cache = each->loaded && !each->key->removed && each->driver.empty_cache;
        for (int index = 0; has_cache && (device = backend_device(each, index)); index++) {
            if (device->ready)
                each->driver.empty_cache(index);
        }
    }
}
