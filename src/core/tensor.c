#include "tensor.h"

#include "context.h"
#include "dtype.h"
#include "options.h"
#include "packed.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { INLINE_BYTES = 64 };

/* The first tensor over a storage shares one block with it, and with its elements if they are few, so a small
 * op allocates once. The block lasts as long as the storage. */
typedef struct block {
    tensor first;
    storage storage;
    _Alignas(16) char elements[INLINE_BYTES];
} block;

static block *block_of(storage *self) {
    return (block *)((char *)self - offsetof(block, storage));
}

__attribute__((noinline)) shape_text shape_show(int ndim, const int64_t *shape) {
    shape_text shown = {"0-d"};
    for (int d = 0, used = 0; d < ndim && d < MOTH_MAX_DIMS; d++)
        used += snprintf(shown.text + used, sizeof shown.text - used, "%s%" PRId64, d ? "x" : "", shape[d]);
    return shown;
}

const char *shape_check(int ndim, const int64_t *shape, int64_t *numel) {
    if (ndim < 0 || ndim > MOTH_MAX_DIMS)
        return "a tensor has at most " MOTH_QUOTE(MOTH_MAX_DIMS) " dimensions";
    int64_t span = 1;
    bool empty = false;
    for (int d = 0; d < ndim; d++) {
        if (shape[d] < 0)
            return "a size cannot be negative";
        if (shape[d] == 0)
            empty = true;
        else if (__builtin_mul_overflow(span, shape[d], &span) || span > MAX_ELEMENTS)
            return "it is too large: a tensor has at most 2^53 elements";
    }
    *numel = empty ? 0 : span;
    return NULL;
}

moth_status shape_validate(moth_context *context, const char *caller, int ndim, const int64_t *shape,
                           int64_t *numel) {
    const char *error = shape_check(ndim, shape, numel);
    return error ? context_fail(context, "%s%sbad shape %s: %s", caller, *caller ? ": " : "",
                                shape_show(ndim, shape).text, error)
                 : MOTH_OK;
}

bool tensor_has_shape(const moth_tensor *self, int ndim, const int64_t *shape) {
    if (self->ndim != ndim)
        return false;
    for (int d = 0; d < ndim; d++) {
        if (self->shape[d] != shape[d])
            return false;
    }
    return true;
}

layout tensor_layout(const moth_tensor *self) {
    layout where = {.ndim = self->ndim};
    memcpy(where.shape, self->shape, sizeof where.shape);
    memcpy(where.strides, self->strides, sizeof where.strides);
    return where;
}

layout layout_contiguous(int ndim, const int64_t *shape) {
    layout where = {.ndim = ndim};
    int64_t stride = 1;
    for (int d = ndim - 1; d >= 0; d--) {
        where.shape[d] = shape[d];
        where.strides[d] = stride;
        stride *= shape[d] ? shape[d] : 1;
    }
    return where;
}

/* `strides` may be NULL for contiguous ones. */
static inline void set_shape(moth_tensor *self, int ndim, const int64_t *shape, const int64_t *strides) {
    int64_t numel = 1, dense = 1;
    bool contiguous = true;
    for (int d = ndim - 1; d >= 0; d--) {
        self->shape[d] = shape[d];
        self->strides[d] = strides ? strides[d] : dense;
        contiguous &= shape[d] == 1 || self->strides[d] == dense;
        numel *= shape[d];
        dense *= shape[d] ? shape[d] : 1;
    }
    self->ndim = ndim;
    self->numel = numel;
    self->contiguous = contiguous || numel == 0;
}

static inline void init(tensor *self, pool *memory, storage *over) {
    atomic_init(&self->references, 1);
    self->requires_grad = self->unrecorded = self->moved = false;
    self->lift = 0;
    self->epoch = self->lineage = 0;
    self->offset = 0;
    self->storage = over;
    self->pool = memory;
    self->wrapper = self->anchor = NULL;
    self->link = NULL;
}

/* Makes a tensor, still without a shape, over a new storage of `bytes`. */
static inline moth_tensor *allocate(pool *memory, const moth_device *device, moth_dtype dtype,
                                    int64_t bytes) {
    bool fits = bytes <= INLINE_BYTES;
    block *home = pool_take(memory, sizeof *home, (charge){1, fits ? bytes : 0});
    if (!home)
        return NULL;
    void *data = fits ? home->elements : pool_take(memory, (size_t)bytes, (charge){0, bytes});
    if (!data) {
        pool_give(memory, home, sizeof *home, (charge){1, 0});
        return NULL;
    }
    /* In halves, which GCC clears without a call. */
    memset(&home->storage, 0, sizeof(storage) / 2);
    memset((char *)&home->storage + sizeof(storage) / 2, 0, sizeof(storage) / 2);
    atomic_init(&home->storage.references, 1);
    home->storage.bytes = bytes;
    home->storage.data = data;
    init(&home->first, memory, &home->storage);
    home->first.public.data = device->shapes_only ? NULL : data;
    home->first.public.device = device;
    home->first.public.dtype = dtype;
    return &home->first.public;
}

/* Allocates on a device with a driver. An empty tensor gets a null address. */
__attribute__((noinline)) static moth_tensor *allocate_on_device(pool *memory, const moth_device *device,
                                                                 moth_dtype dtype, int64_t bytes) {
    moth_tensor *self = allocate(memory, device, dtype, 0);
    if (!self)
        return NULL;
    self->data = bytes ? device->driver->allocate(device->index, bytes) : NULL;
    if (bytes && !self->data) {
        moth_tensor_release(self);
        return NULL;
    }
    tensor_of(self)->storage->data = self->data;
    tensor_of(self)->storage->device_bytes = bytes;
    pool_count_device_bytes(memory, bytes / device->discount);
    return self;
}

moth_tensor *tensor_new(pool *memory, const moth_device *device, moth_dtype dtype, int ndim,
                        const int64_t *shape) {
    int64_t bytes = device->shapes_only ? 0 : dtype_size(dtype);
    for (int d = 0; d < ndim; d++)
        bytes *= shape[d];
    moth_tensor *self = __builtin_expect(device->driver != NULL, false)
                            ? allocate_on_device(memory, device, dtype, bytes)
                            : allocate(memory, device, dtype, bytes);
    if (self)
        set_shape(self, ndim, shape, NULL);
    return self;
}

static inline moth_tensor *view_at(pool *memory, const moth_tensor *base, int64_t offset, int ndim,
                                   const int64_t *shape, const int64_t *strides) {
    tensor *view = pool_take(memory, sizeof *view, (charge){1, 0});
    if (!view)
        return NULL;
    const tensor *source = tensor_of(base);
    atomic_fetch_add_explicit(&source->storage->references, 1, memory_order_relaxed);
    init(view, memory, source->storage);
    if (HAS_GRAPHS && source->storage->deferred)
        tensor_link(view, &source->storage->views);
    view->lineage = source->lineage;
    view->epoch = *tensor_epoch_of(view);
    view->unrecorded = source->requires_grad || source->unrecorded;
    view->offset = source->offset + offset;
    moth_tensor *self = &view->public;
    self->device = base->device;
    self->dtype = base->dtype;
    set_shape(self, ndim, shape, strides);
    self->data = base->data;
    if (self->data && self->numel)
        self->data = (char *)base->data + offset * dtype_size(base->dtype);
    return self;
}

moth_tensor *tensor_view(pool *memory, const moth_tensor *base, const layout *where) {
    return view_at(memory, base, where->offset, where->ndim, where->shape, where->strides);
}

moth_tensor *tensor_wrapper(pool *memory, const moth_tensor *like, const moth_tensor *inner, key *wrapper,
                            place at) {
    moth_tensor *self;
    if (inner) {
        self = view_at(memory, inner, 0, like->ndim, like->shape, like->strides);
    } else if ((self = allocate(memory, like->device, like->dtype, 0))) {
        set_shape(self, like->ndim, like->shape, NULL);
    }
    if (self) {
        self->data = NULL;
        self->contiguous &= !wrapper->backend;
        tensor_of(self)->wrapper = key_retain(wrapper);
        tensor_of(self)->anchor = key_retain(at.anchor);
        tensor_of(self)->lift = at.lift;
        tensor_of(self)->held = NULL;
    }
    return self;
}

moth_tensor *tensor_alias(pool *memory, const moth_tensor *public) {
    const tensor *self = tensor_of(public);
    if (!self->wrapper) {
        layout where = tensor_layout(public);
        return tensor_view(memory, public, &where);
    }
    moth_tensor *alias =
        tensor_wrapper(memory, public, public, self->wrapper, (place){self->anchor, .lift = self->lift});
    if (alias && (tensor_of(alias)->held = self->held))
        atomic_fetch_add_explicit(&self->held->references, 1, memory_order_relaxed);
    return alias;
}

moth_tensor *moth_tensor_retain(moth_tensor *self) {
    atomic_fetch_add_explicit(&tensor_of(self)->references, 1, memory_order_relaxed);
    return self;
}

/* The only holder of a reference has no one to race with, and skips the locked instruction. */
static inline bool was_last(atomic_int *references) {
    return atomic_load_explicit(references, memory_order_acquire) == 1 ||
           atomic_fetch_sub_explicit(references, 1, memory_order_acq_rel) == 1;
}

/* A storage and a first tensor that has moved off it share a block, which the later to be released frees. */
__attribute__((noinline)) static void leave_block(block *home, charge cost) {
    pool_give(home->first.pool, NULL, 0, cost);
    if (!atomic_exchange_explicit(&home->storage.left, false, memory_order_acq_rel))
        pool_give(home->first.pool, home, sizeof *home, (charge){0});
}

/* `own` is the pool whose owner this thread is, or NULL. */
static inline void give(pool *own, pool *to, void *memory, size_t size, charge cost) {
    (to == own ? pool_spare : pool_give)(to, memory, size, cost);
}

/* Gives the bytes that lie in the block, and are still charged to the pool. */
static inline int64_t free_elements(pool *own, storage *self) {
    const tensor *first = &block_of(self)->first;
    const moth_device *device = first->public.device;
    if (self->device_bytes) {
        device->driver->release(device->index, self->data, self->device_bytes);
        pool_count_device_bytes(first->pool, -self->device_bytes / device->discount);
    }
    if (self->bytes <= INLINE_BYTES)
        return self->bytes;
    give(own, first->pool, self->data, (size_t)self->bytes, (charge){0, self->bytes});
    return 0;
}

static inline void free_storage(pool *own, storage *self, int tensors) {
    block *home = block_of(self);
    const moth_device *device = home->first.public.device;
    /* the owner of borrowed memory knows nothing of the work that is queued */
    if (self->release && !self->device_bytes && device->driver && !(HAS_GRAPHS && self->deferred))
        device->driver->synchronize(device->index);
    if (self->release)
        self->release(self->owner);
    if (HAS_GRAPHS && self->packed)
        packed_forget(self);
    charge cost = {tensors, free_elements(own, self)};
    if (atomic_load_explicit(&self->left, memory_order_acquire))
        leave_block(home, cost);
    else
        give(own, home->first.pool, home, sizeof *home, cost);
}

void storage_release(storage *self) {
    if (was_last(&self->references))
        free_storage(NULL, self, 0);
}

__attribute__((noinline)) static void release_contents(contents *held) {
    if (!was_last(&held->references))
        return;
    if (held->own.release)
        held->own.release(held->own.data);
    moth_tensor_release(held->inner);
    moth_free(held);
}

void tensor_release(pool *own, moth_tensor *public) {
    tensor *self = tensor_of(public);
    if (!self || !was_last(&self->references))
        return;
    if (self->wrapper) {
        key_release(self->wrapper);
        key_release(self->anchor);
        if (self->held)
            release_contents(self->held);
    }
    storage *over = self->storage;
    bool is_first = self == &block_of(over)->first;
    if (is_first && atomic_load_explicit(&over->references, memory_order_acquire) == 1) {
        free_storage(own, over, 1);
        return;
    }
    if (self->link)
        tensor_unlink(self);
    if (self->moved)
        leave_block((block *)self, (charge){1, 0});
    else
        give(own, self->pool, is_first ? NULL : self, sizeof *self, (charge){1, 0});
    if (was_last(&over->references))
        free_storage(own, over, 0);
}

void moth_tensor_release(moth_tensor *self) {
    tensor_release(NULL, self);
}

int64_t tensor_room(const moth_tensor *self) {
    const storage *over = tensor_of(self)->storage;
    if (self->device->shapes_only)
        return MAX_ELEMENTS;
    if (self->numel == 0 && !over->borrowed && atomic_load(&over->references) > 1)
        return 0; /* an empty view has no place among the elements of others */
    int64_t before = (int64_t)((uintptr_t)self->data - (uintptr_t)over->data);
    int64_t bytes = over->bytes + over->device_bytes + over->borrowed_bytes - before;
    return bytes > 0 ? bytes / dtype_size(self->dtype) : 0;
}

void tensor_rearrange(moth_tensor *public, const moth_tensor *over, int ndim, const int64_t *shape) {
    tensor *self = tensor_of(public);
    storage *old = self->storage, *new = tensor_of(over)->storage;
    set_shape(public, ndim, shape, NULL);
    if (new == old)
        return;
    if (self->link)
        tensor_unlink(self);
    atomic_fetch_add_explicit(&new->references, 1, memory_order_relaxed);
    new->version = old->version; /* so that whoever saved the tensor sees the next write */
    self->storage = new;
    self->epoch = *tensor_epoch_of(self);
    self->offset = tensor_of(over)->offset;
    public->data = over->data;
    if (self == &block_of(old)->first)
        atomic_store(&old->left, self->moved = true);
    storage_release(old);
}

static void relocate_all(tensor *each, const storage *over, void *data) {
    for (; each; each = each->next) {
        if (each->public.data)
            each->public.data = (char *)data + ((uintptr_t)each->public.data - (uintptr_t)over->data);
    }
}

static void relocate(storage *self, void *data) {
    relocate_all(self->views, self, data);
    relocate_all(self->snapshots, self, data);
    block_of(self)->first.public.data = self->data = data;
}

void tensor_defer(moth_tensor *self, const moth_device *device) {
    storage *over = tensor_of(self)->storage;
    self->device = device;
    self->data = over->data = NO_ELEMENTS;
    over->borrowed_bytes = self->numel * dtype_size(self->dtype);
    over->deferred = true;
}

void storage_take_elements(storage *self, moth_tensor *from) {
    storage *source = tensor_of(from)->storage;
    bool is_inline = source->data == block_of(source)->elements;
    relocate(self, is_inline ? memcpy(block_of(self)->elements, source->data, INLINE_BYTES) : source->data);
    self->bytes = source->bytes;
    self->device_bytes = source->device_bytes;
    self->borrowed_bytes = source->bytes = source->device_bytes = 0;
}

void storage_drop_elements(storage *self) {
    int64_t charged = free_elements(NULL, self);
    if (charged)
        pool_give(block_of(self)->first.pool, NULL, 0, (charge){0, charged});
    relocate(self, NO_ELEMENTS);
    self->borrowed_bytes = self->bytes + self->device_bytes;
    self->bytes = self->device_bytes = 0;
}

void storage_end_deferral(storage *self) {
    for (tensor *each = self->views; each; each = each->next)
        each->link = NULL;
    self->views = NULL;
    if (self->release)
        self->release(self->owner);
    self->release = NULL;
    self->deferred = false;
}

static moth_status element_strides(moth_context *context, moth_dtype dtype, const int64_t *byte_strides,
                                   layout *where) {
    int64_t reach = 0;
    for (int d = 0; d < where->ndim; d++) {
        int64_t step = byte_strides[d], span;
        if (step < 0 || step % dtype_size(dtype) != 0)
            return context_fail(context, "a byte stride of %s must be a multiple of %d from 0, got %" PRId64,
                                moth_dtype_name(dtype), dtype_size(dtype), step);
        if (__builtin_mul_overflow(step, where->shape[d], &span) || span > MAX_ELEMENTS - reach)
            return context_fail(context, "a byte stride of %" PRId64 " is too large", step);
        reach += span;
        where->strides[d] = step / dtype_size(dtype);
    }
    return MOTH_OK;
}

moth_status moth_tensor_borrow_sized(moth_context *context, void *data, moth_dtype dtype, int ndim,
                                     const int64_t *shape, const moth_borrow_options *options, size_t size,
                                     moth_tensor **borrowed) {
    READ_OPTIONS(context, moth_borrow_options, given, options, size);
    int64_t numel;
    MOTH_TRY(shape_validate(context, "", ndim, shape, &numel));
    if ((unsigned)dtype >= DTYPE_COUNT)
        return context_fail(context, "there is no dtype %d", (int)dtype);
    if (!data && numel)
        return context_fail(context, "the pointer is null");
    if ((uintptr_t)data % (uintptr_t)dtype_size(dtype) != 0)
        return context_fail(context, "the pointer is not aligned to the %d bytes of %s", dtype_size(dtype),
                            moth_dtype_name(dtype));
    layout where = layout_contiguous(ndim, shape);
    if (given.byte_strides)
        MOTH_TRY(element_strides(context, dtype, given.byte_strides, &where));
    moth_tensor *self = allocate(context->pool, device_default(), dtype, 0);
    if (!self)
        return context_no_memory(context);
    set_shape(self, ndim, where.shape, where.strides);
    if (data)
        self->data = data;
    storage *over = tensor_of(self)->storage;
    over->borrowed = true;
    over->data = self->data;
    over->borrowed_bytes = self->contiguous ? numel * dtype_size(dtype) : 0;
    over->release = given.release;
    over->owner = given.owner;
    *borrowed = self;
    return MOTH_OK;
}

moth_status moth_tensor_revoke(moth_context *context, moth_tensor *self) {
    storage *over = tensor_of(self)->storage;
    if (!over->borrowed)
        return context_fail(context, "only borrowed memory can be revoked, and Moth owns this tensor's");
    if (HAS_GRAPHS) /* deferred ops may have yet to use the memory */
        MOTH_TRY(context_prepare(context));
    over->revoked = true;
    return MOTH_OK;
}

/* The elements are distinct if each stride passes all that the smaller strides reach. */
bool tensor_overlaps_itself(const moth_tensor *self) {
    if (self->contiguous)
        return false;
    for (int d = 0; d < self->ndim; d++) {
        int64_t reach = 0;
        for (int other = 0; other < self->ndim; other++) {
            if (other != d && self->strides[other] <= self->strides[d])
                reach += (self->shape[other] - 1) * self->strides[other];
        }
        if (self->shape[d] > 1 && self->strides[d] <= reach)
            return true;
    }
    return false;
}

static uintptr_t end_of(const moth_tensor *self) {
    int64_t last = 0;
    for (int d = 0; d < self->ndim; d++)
        last += (self->shape[d] - 1) * self->strides[d];
    return (uintptr_t)self->data + (uintptr_t)((last + 1) * dtype_size(self->dtype));
}

bool tensors_may_overlap(const moth_tensor *a, const moth_tensor *b) {
    return a->data && b->data && a->numel && b->numel && (uintptr_t)a->data < end_of(b) &&
           (uintptr_t)b->data < end_of(a);
}

bool tensors_coincide(const moth_tensor *a, const moth_tensor *b) {
    return a->data == b->data && a->dtype == b->dtype && tensor_has_shape(a, b->ndim, b->shape) &&
           memcmp(a->strides, b->strides, (size_t)a->ndim * sizeof *a->strides) == 0;
}
