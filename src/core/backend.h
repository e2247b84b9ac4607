/* Backends and their devices, which all contexts share. A driver manages a device's own memory, as a GPU's. A
 * backend with a layout, such as sparse, is a dispatch key but no device. */
#ifndef MOTH_BACKEND_H
#define MOTH_BACKEND_H

#include "key.h"

struct moth_device {
    moth_backend *backend;
    const char *name;
    bool shapes_only;
    atomic_bool ready; /* loaded and opened */
    int index;
    _Atomic int discount;      /* device bytes that pace the collector as one host byte does */
    const moth_driver *driver; /* NULL unless it has memory of its own */
};

struct moth_backend {
    moth_backend_options options;
    int index; /* a later backend ranks higher */
    atomic_bool loaded;
    moth_device device; /* the first */
    moth_driver driver;
    struct further_device *further;
    key *key;           /* the shared one */
    const char *layout; /* NULL unless its tensors have their own, and then it is no device */
    bool builtin;
    _Atomic(moth_backend *) next;
};

/* The first in the list of all backends, which also has those that were removed. */
moth_backend *backend_first(void);

/* At shutdown, frees all backends. */
void backends_clear(void);

/* Where factories put tensors unless told otherwise: the first device with memory. */
const moth_device *device_default(void);

/* The backend named by the first `length` characters of `name`, or NULL. */
moth_backend *backend_find(const char *name, size_t length);

/* Loads the backend, if that is still to do. Returns NULL, or why it failed. */
const char *backend_load(moth_backend *backend);

/* NULL if the backend, which has been loaded, has no such device. */
const moth_device *backend_device(const moth_backend *backend, int index);

/* Finds "cpu" or "cuda:1", and loads the backend only to learn of its further devices. Errors start with
 * `caller`. */
moth_status device_find(moth_context *context, const char *caller, const char *name,
                        const moth_device **device);

moth_status device_open(moth_context *context, const char *caller, const moth_device *device);

/* Loads the backend and opens the device, if that is still to do. */
static inline moth_status device_prepare(moth_context *context, const char *caller,
                                         const moth_device *device) {
    return atomic_load_explicit(&device->ready, memory_order_acquire) ? MOTH_OK
                                                                      : device_open(context, caller, device);
}

/* Defined in backends/, and called once as the library starts. */
moth_status moth_add_builtin_backends(moth_context *context);

#endif
