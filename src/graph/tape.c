#include "tape.h"

#include "base/array.h"
#include "core/dtype.h"
#include "core/exposure.h"

/* Beyond these the tape runs, so that its memory and the tests of overlap stay small. */
enum { MOST_OPS = 1 << 14, MOST_VIEWS = 64 };

bool writes_argument(const moth_op *op, const moth_value *args, int index) {
    if (!op->schema->args[index].written)
        return false;
    for (int i = 0; op->tags & WRITES_IF_TRAINING && i < op->schema->arg_count; i++) {
        if (args[i].kind == MOTH_KIND_BOOL)
            return args[i].boolean;
    }
    return true;
}

/* ---- Overlaps ---- */

/* The bytes that a tensor covers in each `period` bytes, from its first element. */
static int64_t extent_within(const moth_tensor *x, int64_t period) {
    int64_t size = dtype_size(x->dtype), extent = size;
    for (int d = 0; d < x->ndim; d++)
        extent += x->strides[d] * size % period ? (x->shape[d] - 1) * x->strides[d] * size : 0;
    return extent;
}

/* Two fields of an array of structs lie among each other, and yet share nothing. */
static bool may_share_elements(const moth_tensor *a, const moth_tensor *b) {
    if (!tensors_may_overlap(a, b))
        return false;
    for (int d = 0; d < a->ndim; d++) {
        int64_t period = a->strides[d] * dtype_size(a->dtype);
        if (period == 0 || a->shape[d] == 1)
            continue;
        int64_t gap = ((int64_t)((uintptr_t)b->data - (uintptr_t)a->data) % period + period) % period;
        if (extent_within(a, period) <= gap && gap + extent_within(b, period) <= period)
            return false;
    }
    return true;
}

static bool are_same(const moth_tensor *a, const moth_tensor *b) {
    return a->device == b->device && tensors_coincide(a, b);
}

/* Deferred storages all have the same addresses. */
bool tensors_clash(const moth_tensor *a, const moth_tensor *b) {
    const storage *own = tensor_of(a)->storage, *other = tensor_of(b)->storage;
    return (own == other || !(own->deferred || other->deferred)) && may_share_elements(a, b) &&
           !are_same(a, b);
}

bool views_overlap(const tape *self, int a, int b) {
    const tape_view *earlier = &self->views.items[a < b ? a : b], *later = &self->views.items[a < b ? b : a];
    return a == b ||
           ((earlier->is_written || later->is_written) && tensors_clash(earlier->tensor, later->tensor));
}

/* ---- Finding ---- */

/* The slot that has the address, or else the empty one where it would go. */
static tape_slot *slot_of(const tape *self, const void *address) {
    size_t mask = (size_t)self->slots.count - 1,
           at = (uintptr_t)address * UINT64_C(0x9e3779b97f4a7c15) >> 40 & mask;
    while (self->slots.items[at].generation == self->generation && self->slots.items[at].address != address)
        at = (at + 1) & mask;
    return &self->slots.items[at];
}

/* The view of a tensor or the buffer of a storage; -1 if the tape has none. */
static int index_of(const tape *self, const void *address) {
    const tape_slot *slot = slot_of(self, address);
    return slot->generation == self->generation ? slot->index : -1;
}

static int set_index(tape *self, const void *address, int index) {
    *slot_of(self, address) = (tape_slot){address, self->generation, index};
    return index;
}

static bool is_shared(const tape *self, const storage *over) {
    return !over->deferred && (self->shares_all || storage_is_exposed(over));
}

tape_buffer *tape_find(const tape *self, const storage *over) {
    if (self->ops.count == 0)
        return NULL;
    if (is_shared(self, over))
        return &self->buffers.items[SHARED];
    int index = index_of(self, over);
    return index >= 0 ? &self->buffers.items[index] : NULL;
}

bool tape_has_snapshot(const tape *self, const storage *over) {
    for (const tensor *each = over->snapshots; each && self->ops.count; each = each->next) {
        if (index_of(self, each) >= 0)
            return true;
    }
    return false;
}

bool tape_precedes(const tape *self, const moth_tensor *x, bool writes) {
    const storage *over = tensor_of(x)->storage;
    const tape_buffer *buffer = tape_find(self, over);
    if (!buffer || (buffer->maker < 0 && !writes && buffer->last_write < 0))
        return false;
    for (int i = buffer->newest_view; i >= 0 && buffer->maker < 0; i = self->views.items[i].earlier) {
        const tape_view *view = &self->views.items[i];
        if ((writes || view->is_written) && may_share_elements(view->tensor, x))
            return true;
    }
    return buffer->maker >= 0 || (writes && tape_has_snapshot(self, over));
}

/* ---- Adding ---- */

static bool reserve_slots(tape *self, int needed) {
    if (2 * needed <= self->slots.count)
        return true;
    int count = self->slots.count ? self->slots.count : 64;
    while (count < 2 * needed)
        count *= 2;
    tape_slot *old = self->slots.items, *items = moth_calloc((size_t)count, sizeof *items);
    if (!items)
        return false;
    int old_count = self->slots.count;
    self->slots.items = items;
    self->slots.count = count;
    for (int i = 0; i < old_count; i++) {
        if (old[i].generation == self->generation)
            *slot_of(self, old[i].address) = old[i];
    }
    moth_free(old);
    return true;
}

#define RESERVE(list, more) ARRAY_RESERVE((list).items, (list).capacity, (list).count + (more))

static bool reserve(tape *self, int tensors) {
    return RESERVE(self->ops, 1) && RESERVE(self->accesses, tensors) && RESERVE(self->tensors, tensors) &&
           RESERVE(self->views, tensors) && RESERVE(self->buffers, tensors + 1) &&
           reserve_slots(self, 2 * (self->tensors.count + tensors));
}

static int add_buffer(tape *self, storage *over, int maker) {
    self->buffers.items[self->buffers.count] = (tape_buffer){over, maker, -1, -1, -1};
    return self->buffers.count++;
}

static int add_view(tape *self, const moth_tensor *x, int buffer) {
    tape_buffer *home = &self->buffers.items[buffer];
    home->tensor_count++;
    for (int i = home->newest_view; i >= 0; i = self->views.items[i].earlier) {
        if (are_same(self->views.items[i].tensor, x))
            return i;
    }
    self->views.items[self->views.count] = (tape_view){x, buffer, home->newest_view};
    home->first_view = home->view_count ? home->first_view : self->views.count;
    self->is_full |= ++home->view_count >= MOST_VIEWS;
    return home->newest_view = self->views.count++;
}

static int add_tensor(tape *self, moth_tensor *x) {
    storage *over = tensor_of(x)->storage;
    int buffer = is_shared(self, over) ? SHARED : index_of(self, over);
    if (buffer < 0)
        buffer = set_index(self, over, add_buffer(self, over, over->deferred ? self->ops.count : -1));
    self->tensors.items[self->tensors.count++] = moth_tensor_retain(x);
    return set_index(self, x, add_view(self, x, buffer));
}

static void add_access(tape *self, moth_tensor *x, int arg, bool writes) {
    int view = index_of(self, x);
    tape_access *added = &self->accesses.items[self->accesses.count++];
    *added = (tape_access){x, view >= 0 ? view : add_tensor(self, x), -1, (short)arg, writes};
    self->views.items[added->view].is_written |= writes;
    if (writes && arg != AS_RESULT) {
        tape_buffer *buffer = buffer_of(self, added);
        buffer->first_write = buffer->first_write < 0 ? self->ops.count : buffer->first_write;
        buffer->last_write = self->ops.count;
    }
}

/* The bytes of a value's list or string. */
static size_t attached_bytes(const moth_value *value) {
    if (value->kind == MOTH_KIND_STRING)
        return strlen(value->string) + 1;
    return value->kind >= MOTH_KIND_INTS && value->kind <= MOTH_KIND_TENSORS ? (size_t)value->count * 8 : 0;
}

static size_t padded(size_t bytes) {
    return (bytes + 7) / 8 * 8;
}

tape_op *tape_add(tape *self, pool *memory, const moth_op *op, const moth_value *args,
                  const moth_value *results) {
    int count = op->schema->arg_count, made = op->in_place ? 0 : op->schema->result_count, tensors = made;
    size_t bytes = sizeof(tape_op) + (size_t)count * sizeof *args;
    for (int i = 0; i < count; i++) {
        bytes += padded(attached_bytes(&args[i]));
        tensors += value_tensor_count(&args[i]);
    }
    tape_op *added = reserve(self, tensors) ? pool_take(memory, bytes, (charge){0}) : NULL;
    if (!added)
        return NULL;
    if (self->buffers.count == 0)
        add_buffer(self, NULL, -1);
    *added = (tape_op){op, .bytes = bytes, .first_access = self->accesses.count};
    char *room = (char *)(added->args + count);
    for (int i = 0; i < count; i++) {
        size_t size = attached_bytes(&args[i]);
        added->args[i] = args[i];
        if (size)
            added->args[i].string = memcpy(room, args[i].string, size);
        room += padded(size);
        FOR_EACH_TENSOR(each, &args[i], 1)
            add_access(self, *each, i, writes_argument(op, args, i));
    }
    for (int i = 0; i < made; i++) {
        add_access(self, results[i].tensor, AS_RESULT, true);
        self->made_bytes += tensor_of(results[i].tensor)->storage->borrowed_bytes;
    }
    added->access_count = self->accesses.count - added->first_access;
    self->ops.items[self->ops.count++] = added;
    self->is_full |= self->ops.count >= MOST_OPS;
    return added;
}

/* ---- Running and ending ---- */

/* A write was counted when it was recorded, and is not counted again. */
moth_status tape_op_run(moth_context *context, const tape_op *self, storage *const *made) {
    const moth_op *op = self->op;
    moth_value args[MAX_ARGS], results[MAX_RESULTS];
    struct {
        storage *over;
        int64_t version;
        bool awaits_write;
    } written[MAX_ARGS], *end = written;
    for (int i = 0; i < op->schema->arg_count; i++) {
        args[i] = self->args[i];
        if (args[i].kind == MOTH_KIND_TENSOR && op->schema->args[i].written) {
            storage *over = tensor_of(args[i].tensor)->storage;
            *end++ = (__typeof__(*end)){over, over->version, over->awaits_write};
        }
    }
    MOTH_TRY(call_native(context, op, self->device->backend, self->device, args, results));
    while (end-- > written) {
        end->over->version = end->version;
        end->over->awaits_write = end->awaits_write;
    }
    for (int i = 0; i < op->schema->result_count; i++) {
        const moth_tensor *result = results[i].tensor;
        if (!op->in_place && made[i]->data == NO_ELEMENTS)
            storage_take_elements(made[i], results[i].tensor);
        else if (!op->in_place) /* in the step of a loop, whose nests are bound to that memory */
            memcpy(made[i]->data, result->data, (size_t)(result->numel * dtype_size(result->dtype)));
        moth_tensor_release(results[i].tensor);
    }
    return MOTH_OK;
}

void tape_clear(tape *self, pool *memory) {
    self->generation++;
    for (int i = 0; i < self->ops.count; i++) {
        if (self->ops.items[i])
            pool_give(memory, self->ops.items[i], self->ops.items[i]->bytes, (charge){0});
    }
    int count = self->tensors.count;
    self->ops.count = self->accesses.count = self->tensors.count = self->views.count = self->buffers.count =
        0;
    self->is_full = self->has_expanded = self->has_layers = false;
    self->made_bytes = self->last_write = 0;
    for (int i = 0; i < count; i++)
        moth_tensor_release(self->tensors.items[i]);
}

void tape_destroy(tape *self) {
    moth_free(self->ops.items);
    moth_free(self->accesses.items);
    moth_free(self->tensors.items);
    moth_free(self->views.items);
    moth_free(self->buffers.items);
    moth_free(self->slots.items);
}
