#include "backend.h"

#include "context.h"
#include "options.h"
#include "registry.h"
#include "shared_keys.h"

#include <stdio.h>
#include <string.h>

typedef struct further_device {
    moth_device device;
    char name[64];
} further_device;

static _Atomic(moth_backend *) first;
static const moth_device *default_device;

moth_backend *backend_first(void) {
    return first;
}

void backends_clear(void) {
    for (moth_backend *each; (each = first); moth_free(each)) {
        first = each->next;
        moth_free(each->further);
    }
    default_device = NULL;
}

const moth_device *device_default(void) {
    return default_device;
}

moth_backend *backend_find(const char *name, size_t length) {
    for (moth_backend *each = first; each; each = each->next) {
        if (strncmp(name, each->options.name, length) == 0 && !each->options.name[length] &&
            !each->key->removed)
            return each;
    }
    return NULL;
}

moth_status moth_backend_find(moth_context *context, const char *name, moth_backend **backend) {
    *backend = backend_find(name, strlen(name));
    return *backend ? MOTH_OK : context_fail(context, "there is no backend '%.40s'", name);
}

/* One backend's `load` may ask for another. */
const char *backend_load(moth_backend *backend) {
    if (atomic_load(&backend->loaded))
        return NULL;
    registry_section outer = registry_begin_section(backend->builtin);
    const char *failure = atomic_load(&backend->loaded) ? NULL : backend->options.load();
    atomic_store(&backend->loaded, !failure);
    registry_end_section(outer);
    return failure;
}

const moth_device *backend_device(const moth_backend *backend, int index) {
    if (index == 0)
        return &backend->device;
    return index < backend->driver.device_count ? &backend->further[index - 1].device : NULL;
}

/* Defaults for the functions that a driver leaves out. */
static const char *succeed(int device) {
    (void)device;
    return NULL;
}

static const char *describe_nothing(int device) {
    (void)device;
    return "";
}

static moth_device_memory count_nothing(int device) {
    (void)device;
    return (moth_device_memory){0};
}

static void take_driver_back(void *subject) {
    moth_backend *backend = subject;
    if (!registry_is_rolling_back()) /* there may be tensors on it */
        return;
    moth_free(backend->further);
    backend->further = NULL;
    backend->device.driver = NULL;
    backend->driver = (moth_driver){0};
}

static bool is_uncommitted(const moth_backend *backend) {
    const moth_device *device = &backend->device;
    return !backend->layout && !backend->options.shapes_only && !device->driver && device != default_device;
}

static moth_status set_driver(moth_context *context, moth_backend *backend, moth_driver driver) {
    if (!is_uncommitted(backend))
        return context_fail(context, "the backend '%s' cannot take a driver", backend->options.name);
    if (driver.device_count < 0 || !driver.allocate || !driver.release)
        return context_fail(context, "a driver needs allocate and release, and a device_count from 0");
    if (!driver.event_record != !driver.event_measure || !driver.event_record != !driver.event_free)
        return context_fail(context, "a driver has all three functions of events, or none");
    driver.device_count += !driver.device_count;
    driver.open = driver.open ? driver.open : succeed;
    driver.synchronize = driver.synchronize ? driver.synchronize : succeed;
    driver.describe = driver.describe ? driver.describe : describe_nothing;
    driver.memory_used = driver.memory_used ? driver.memory_used : count_nothing;
    further_device *further = moth_calloc((size_t)driver.device_count, sizeof *further);
    if (!further || registry_record(context, take_driver_back, backend, NULL) != MOTH_OK) {
        moth_free(further);
        return context_no_memory(context);
    }
    backend->further = further;
    backend->driver = driver;
    backend->device.driver = &backend->driver;
    atomic_store(&backend->device.discount, 1);
    atomic_store(&backend->device.ready, false);
    for (int index = 1; index < driver.device_count; index++) {
        further_device *each = &further[index - 1];
        snprintf(each->name, sizeof each->name, "%.50s:%d", backend->options.name, index);
        each->device =
            (moth_device){backend, each->name, .discount = 1, .index = index, .driver = &backend->driver};
    }
    return MOTH_OK;
}

moth_status moth_backend_set_driver_sized(moth_context *context, moth_backend *backend,
                                          const moth_driver *given, size_t size) {
    READ_OPTIONS(context, moth_driver, driver, given, size);
    registry_lock();
    moth_status status = set_driver(context, backend, driver);
    registry_unlock();
    return status;
}

moth_status moth_backend_set_layout(moth_context *context, moth_backend *backend, const char *layout) {
    if (!layout || !layout[0] || strcmp(layout, "strided") == 0)
        return context_fail(context, "a layout needs a name other than strided");
    if (!is_uncommitted(backend) || backend->options.load)
        return context_fail(context, "the backend '%s' cannot take a layout", backend->options.name);
    backend->layout = layout;
    return MOTH_OK;
}

static moth_status add(moth_context *context, const moth_backend_options *options, moth_backend *added) {
    added->options = *options;
    added->device = (moth_device){added, options->name, options->shapes_only};
    added->builtin = registry_is_builtin();
    atomic_init(&added->loaded, !options->load);
    _Atomic(moth_backend *) *link = &first;
    for (; *link; link = &(*link)->next)
        added->index++;
    moth_key_options own = {options->name, .source = options->source, .registration = options->registration};
    MOTH_TRY(shared_key_add(context, &own, added, &added->key));
    *link = added;
    if (!default_device && !options->shapes_only)
        default_device = &added->device;
    return MOTH_OK;
}

moth_status moth_backend_add_sized(moth_context *context, const moth_backend_options *given, size_t size,
                                   moth_backend **backend) {
    READ_OPTIONS(context, moth_backend_options, options, given, size);
    moth_backend *added = moth_calloc(1, sizeof *added);
    if (!added)
        return context_no_memory(context);
    registry_lock();
    moth_status status = add(context, &options, added);
    registry_unlock();
    if (status == MOTH_OK)
        *backend = added;
    else
        moth_free(added);
    return status;
}
