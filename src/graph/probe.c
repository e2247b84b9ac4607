#include "probe.h"

#include "base/array.h"
#include "core/dtype.h"
#include "core/exposure.h"

/* 0 if it cannot be told. */
static uint64_t hash_of(moth_context *context, moth_tensor *x) {
    int64_t bytes = x->numel * dtype_size(x->dtype);
    if (tensor_of(x)->storage->revoked)
        return 0;
    if (x->contiguous && !x->device->driver)
        return fingerprint_of_bytes(x->data, bytes);
    moth_tensor *copy = tensor_new(context->pool, device_default(), x->dtype, x->ndim, x->shape);
    moth_value args[] = {value_of_tensor(copy), value_of_tensor(x)}, written = {0};
    bool is_copied =
        copy && call_native(context, op_copy, x->device->backend, x->device, args, &written) == MOTH_OK;
    uint64_t hash = is_copied ? fingerprint_of_bytes(copy->data, bytes) : 0;
    moth_value_release(&written);
    moth_tensor_release(copy);
    return hash;
}

static void verify(moth_context *context, probe *self, const probed *seen) {
    self->has_seen_write =
        self->has_seen_write || !seen->hash || hash_of(context, seen->tensor) != seen->hash;
}

static bool is_overlapped(const moth_tensor *x, const moth_op *op, const moth_value *args, bool by_write) {
    for (int i = 0; i < op->schema->arg_count; i++) {
        FOR_EACH_TENSOR(each, &args[i], !by_write || writes_argument(op, args, i)) {
            if (tensors_coincide(x, *each) || tensors_clash(x, *each))
                return true;
        }
    }
    return false;
}

static void add(moth_context *context, probe *self, moth_tensor *x) {
    self->is_used = true;
    for (int i = 0; i < self->seen.count; i++) {
        if (tensors_coincide(self->seen.items[i].tensor, x))
            return;
    }
    if (ARRAY_RESERVE(self->seen.items, self->seen.capacity, self->seen.count + 1))
        self->seen.items[self->seen.count++] = (probed){moth_tensor_retain(x), hash_of(context, x)};
    else
        self->has_seen_write = true;
}

void probe_before(moth_context *context, probe *self, const moth_op *op, const moth_value *args) {
    for (const probed *each = self->seen.items; each < self->seen.items + self->seen.count; each++) {
        if (is_overlapped(each->tensor, op, args, false))
            verify(context, self, each);
    }
}

void probe_after(moth_context *context, probe *self, const moth_op *op, const moth_value *args) {
    for (int i = 0; i < self->seen.count; i++) {
        if (is_overlapped(self->seen.items[i].tensor, op, args, true))
            self->seen.items[i].hash = hash_of(context, self->seen.items[i].tensor);
    }
    FOR_EACH_TENSOR(each, args, op->schema->arg_count) {
        if (storage_is_exposed(tensor_of(*each)->storage) && (*each)->numel >= FEW_HOST_ELEMENTS)
            add(context, self, *each);
    }
}

void probe_end_stretch(moth_context *context, probe *self) {
    while (self->seen.count > 0) {
        const probed *last = &self->seen.items[--self->seen.count];
        verify(context, self, last);
        moth_tensor_release(last->tensor);
    }
}

void probe_end_call(moth_context *context, probe *self, int64_t call) {
    probe_end_stretch(context, self);
    self->calls++;
    self->last_call = call;
    self->is_used = false;
}

void probe_destroy(probe *self) {
    while (self->seen.count > 0)
        moth_tensor_release(self->seen.items[--self->seen.count].tensor);
    moth_free(self->seen.items);
    *self = (probe){0};
}

/* ---- Samples ---- */

/* A hash of some elements along the diagonal, the first and the last among them. */
static uint64_t sample_of(const moth_tensor *x) {
    enum { SAMPLES = 16 };
    uint64_t elements[SAMPLES] = {0};
    for (int i = 0; i < SAMPLES && x->numel && !x->device->driver; i++) {
        int64_t offset = 0;
        for (int d = 0; d < x->ndim; d++)
            offset += (x->shape[d] - 1) * i / (SAMPLES - 1) * x->strides[d];
        memcpy(&elements[i], (const char *)x->data + offset * dtype_size(x->dtype),
               (size_t)dtype_size(x->dtype));
    }
    return fingerprint_of_bytes(elements, sizeof elements);
}

void probe_take_samples(tape *recorded, int first) {
    for (tape_view *each = recorded->views.items + first;
         each < recorded->views.items + recorded->views.count; each++) {
        if (each->buffer == SHARED)
            each->sample = sample_of(each->tensor);
    }
}

moth_status probe_check_samples(moth_context *context, probe *self, const tape *recorded) {
    for (int i = recorded->buffers.items[SHARED].newest_view; i >= 0; i = recorded->views.items[i].earlier) {
        if (sample_of(recorded->views.items[i].tensor) == recorded->views.items[i].sample)
            continue;
        self->has_seen_write = true;
        return context_fail(context,
                            "compile: the function wrote through a pointer to memory that a deferred op had "
                            "yet to use, which its first calls had not done, so that op and those after it "
                            "were dropped; later calls will not defer such ops");
    }
    return MOTH_OK;
}
