/* Backends and their devices, which all contexts share. */
#ifndef MOTH_BACKEND_H
#define MOTH_BACKEND_H

#include "moth.h"

#include <stdatomic.h>

struct moth_device {
    moth_backend *backend;
    const char *name;
    bool shapes_only;
};

struct moth_backend {
    moth_backend_options options;
    int index; /* the later is the higher */
    atomic_bool loaded;
    moth_device device;
    moth_kernel_options *kernels; /* by the op's id */
    int kernel_capacity;
    moth_backend *next;
};

/* The first in the list of all backends. */
moth_backend *backend_first(void);

/* Where factories put tensors unless told otherwise: the first device with memory. */
const moth_device *device_default(void);

/* NULL if there is none of that name. */
const moth_device *device_find(const char *name);

/* Loads the device's backend, if that is still to do. Returns NULL, or why it failed. */
const char *device_load(const moth_device *device);

/* The backends that are linked in define this, and the library calls it once as it starts. */
moth_status moth_add_builtin_backends(moth_context *context);

#endif
