/* Tensors to and from DLPack. The structs follow its ABI, so that a build needs no header of it. */
#include "core/arguments.h"
#include "core/call.h"
#include "core/context.h"
#include "core/dtype.h"
#include "core/exposure.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAJOR_VERSION = 1, READ_ONLY = 1 };
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct DLManagedTensor {
    dl_tensor tensor;
    void *manager;
    void (*deleter)(struct DLManagedTensor *self);
} dl_managed;

typedef struct DLManagedTensorVersioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

static const uint8_t CODES[DTYPE_COUNT] = {
    [MOTH_BOOL] = DL_BOOL,       [MOTH_UINT8] = DL_UINT,    [MOTH_INT8] = DL_INT,
    [MOTH_INT32] = DL_INT,       [MOTH_INT64] = DL_INT,     [MOTH_FLOAT16] = DL_FLOAT,
    [MOTH_BFLOAT16] = DL_BFLOAT, [MOTH_FLOAT32] = DL_FLOAT, [MOTH_FLOAT64] = DL_FLOAT};

/* What DLPack calls the memory of DL_CUDA. */
static const char CUDA[] = "cuda";

/* ---- Out ---- */

/* Describes an alias of the tensor, which nothing else has, and so nothing can resize. */
static moth_status describe(moth_context *context, moth_tensor *x, dl_tensor *described, void **manager) {
    if (!x)
        return context_fail(context, "to_dlpack: the tensor is null");
    const tensor *own = tensor_of(x);
    if (tensor_layout_backend(own))
        return context_fail(context,
                            "to_dlpack: a %s tensor has no strided elements; convert it with to_dense",
                            moth_tensor_layout(x));
    if (own->wrapper)
        return context_fail(context, "to_dlpack: a tensor of the wrapper '%s' has no elements of its own",
                            own->wrapper->name);
    if (own->requires_grad)
        return context_fail(context, "to_dlpack: the tensor requires grad; detach it first");
    if (own->storage->revoked)
        return context_fail(context, "to_dlpack: the tensor is over host memory that was revoked");
    bool on_host = x->device == device_default();
    if (!on_host && strcmp(x->device->backend->options.name, CUDA) != 0)
        return context_fail(context, "to_dlpack: DLPack has no device like %s; copy the tensor to %s",
                            x->device->name, device_default()->name);
    MOTH_TRY(tensor_expose(context, x));
    MOTH_TRY(moth_device_synchronize(context, x->device));
    moth_tensor *alias = tensor_alias(context->pool, x);
    if (!alias)
        return context_no_memory(context);
    *manager = alias;
    *described = (dl_tensor){.data = alias->numel ? alias->data : NULL,
                             .device_type = on_host ? DL_CPU : DL_CUDA,
                             .device_id = x->device->index,
                             .ndim = x->ndim,
                             .code = CODES[x->dtype],
                             .bits = (uint8_t)(8 * dtype_size(x->dtype)),
                             .lanes = 1,
                             .shape = alias->shape,
                             .strides = alias->strides};
    return MOTH_OK;
}

/* Gives memory of `size` with a copy of `filled` in it. Otherwise it releases the alias. */
static void *hand_out(moth_context *context, const void *filled, size_t size, moth_tensor *alias) {
    void *made = moth_malloc(size);
    if (made)
        return memcpy(made, filled, size);
    moth_tensor_release(alias);
    context_no_memory(context);
    return NULL;
}

static void delete_managed(dl_managed *self) {
    moth_tensor_release(self->manager);
    moth_free(self);
}

static void delete_versioned(dl_versioned *self) {
    moth_tensor_release(self->manager);
    moth_free(self);
}

moth_status moth_tensor_to_dlpack(moth_context *context, moth_tensor *x, dl_managed **managed) {
    dl_managed filled = {.deleter = delete_managed};
    MOTH_TRY(describe(context, x, &filled.tensor, &filled.manager));
    return (*managed = hand_out(context, &filled, sizeof filled, filled.manager)) ? MOTH_OK : MOTH_NO_MEMORY;
}

moth_status moth_tensor_to_dlpack_versioned(moth_context *context, moth_tensor *x, dl_versioned **managed) {
    dl_versioned filled = {.major = MAJOR_VERSION, .deleter = delete_versioned};
    MOTH_TRY(describe(context, x, &filled.tensor, &filled.manager));
    return (*managed = hand_out(context, &filled, sizeof filled, filled.manager)) ? MOTH_OK : MOTH_NO_MEMORY;
}

/* ---- In ---- */

static moth_status find_dtype(moth_context *context, const dl_tensor *given, moth_dtype *dtype) {
    for (int each = 0; each < DTYPE_COUNT; each++) {
        *dtype = (moth_dtype)each;
        if (given->code == CODES[each] && given->bits == 8 * dtype_size(*dtype) && given->lanes == 1)
            return MOTH_OK;
    }
    return context_fail(context,
                        "no dtype is like the type of code %d, %d bits and %d lanes; the dtypes are %s",
                        given->code, given->bits, given->lanes, DTYPE_NAMES);
}

static moth_status find_device(moth_context *context, const dl_tensor *given, const moth_device **device) {
    *device = device_default();
    if (given->device_type == DL_CPU || given->device_type == DL_CUDA_HOST)
        return MOTH_OK;
    if (given->device_type != DL_CUDA)
        return context_fail(context, "no device is like the device type %d", given->device_type);
    char name[32];
    snprintf(name, sizeof name, "%s:%d", CUDA, given->device_id);
    return moth_device_find(context, name, device);
}

/* A stride that leads to no second element may be anything. */
static moth_status read_strides(moth_context *context, const dl_tensor *given, int64_t numel,
                                int64_t *byte_strides) {
    for (int d = 0; d < given->ndim; d++) {
        int64_t stride = given->strides[d];
        bool fits = stride >= 0 && stride <= MAX_ELEMENTS;
        if (!fits && numel && given->shape[d] > 1)
            return context_fail(
                context, "a stride is from 0 to 2^53, got %" PRId64 "; make a contiguous copy first", stride);
        byte_strides[d] = fits ? stride * (given->bits / 8) : 0;
    }
    return MOTH_OK;
}

/* Makes a tensor that does not own the memory yet. */
static moth_status view(moth_context *context, const dl_tensor *given, moth_tensor **made) {
    moth_dtype dtype;
    const moth_device *device;
    int64_t numel, byte_strides[MOTH_MAX_DIMS];
    const char *error =
        given->ndim > 0 && !given->shape ? "it is null" : shape_check(given->ndim, given->shape, &numel);
    if (error)
        return context_fail(context, "bad shape: %s", error);
    MOTH_TRY(find_dtype(context, given, &dtype));
    MOTH_TRY(find_device(context, given, &device));
    if (given->strides)
        MOTH_TRY(read_strides(context, given, numel, byte_strides));
    MOTH_TRY(moth_tensor_borrow(context, given->data ? (char *)given->data + given->byte_offset : NULL, dtype,
                                given->ndim, given->shape,
                                &(moth_borrow_options){given->strides ? byte_strides : NULL}, made));
    (*made)->device = device;
    if (device->driver && !numel)
        (*made)->data = tensor_of(*made)->storage->data = NULL;
    return MOTH_OK;
}

/* Any tensor may be written, so memory that may not be is copied. No mode sees that. */
static moth_status copy(moth_context *context, moth_tensor **x) {
    moth_value from = value_of_tensor(*x), copied;
    moth_status status = call_native(context, op_clone, (*x)->device->backend, (*x)->device, &from, &copied);
    if (status == MOTH_OK && (status = moth_device_synchronize(context, (*x)->device)) != MOTH_OK)
        moth_tensor_release(copied.tensor);
    moth_tensor_release(*x);
    *x = status == MOTH_OK ? copied.tensor : NULL;
    return status;
}

static moth_status take(moth_context *context, const dl_tensor *given, bool read_only,
                        void (*release)(void *owner), void *owner, moth_tensor **made) {
    moth_status status = view(context, given, made);
    if (status == MOTH_OK && read_only)
        status = copy(context, made);
    if (status != MOTH_OK) {
        context_report(context, "from_dlpack: %s", moth_error(context));
    } else if (read_only) {
        release(owner);
    } else {
        tensor_of(*made)->storage->release = release;
        tensor_of(*made)->storage->owner = owner;
    }
    return status;
}

static void release_managed(void *owner) {
    dl_managed *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

static void release_versioned(void *owner) {
    dl_versioned *managed = owner;
    if (managed->deleter)
        managed->deleter(managed);
}

moth_status moth_tensor_from_dlpack(moth_context *context, dl_managed *managed, moth_tensor **made) {
    if (!managed)
        return context_fail(context, "from_dlpack: the pointer is null");
    return take(context, &managed->tensor, false, release_managed, managed, made);
}

moth_status moth_tensor_from_dlpack_versioned(moth_context *context, dl_versioned *managed,
                                              moth_tensor **made) {
    if (!managed)
        return context_fail(context, "from_dlpack: the pointer is null");
    if (managed->major != MAJOR_VERSION)
        return context_fail(context, "from_dlpack: Moth reads version %d of DLPack, got version %" PRIu32,
                            MAJOR_VERSION, managed->major);
    return take(context, &managed->tensor, managed->flags & READ_ONLY, release_versioned, managed, made);
}
