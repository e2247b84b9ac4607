/* Tensor functions that are not ops: metadata, wrapper tensors, borrowed host memory and autograd's flags. */
#include "bridge.h"
#include "core/dtype.h"
#include "core/exposure.h"
#include "core/snapshot.h"

#include <string.h>

static const double FREED = -1;

static int flags_of(const bridge *self, const tensor *which) {
    place autograd = {.anchor = self->context->autograd};
    bool above = which->wrapper && place_compare(dispatch_place_of(self->context, which), autograd) > 0;
    return which->public.contiguous * FLAG_CONTIGUOUS + tensor_is_outdated(which) * FLAG_OUTDATED +
           above * FLAG_ABOVE_AUTOGRAD + which->unrecorded * FLAG_UNRECORDED +
           which->storage->revoked * FLAG_REVOKED + storage_is_exposed(which->storage) * FLAG_EXPOSED +
           !tensor_layout_backend(which) * FLAG_STRIDED +
           (storage_is_exposed(which->storage) && !recorder_is_involved(self->context)) * FLAG_LENT +
           (which->references == 1 && which->storage->references == 1 && which->public.contiguous) *
               FLAG_ALONE +
           (which->public.data && !which->public.device->driver) * FLAG_HAS_DATA;
}

/* The version for autograd, which also notices a write through a pointer; see core/exposure.h. */
static int64_t watched_version(bridge *self, storage *over) {
    if (HAS_AUTOGRAD && !over->watched) {
        self->graph_bytes = over->bytes + (self->graph_pass == self->pass ? self->graph_bytes : 0);
        self->graph_pass = self->pass;
    } else if (HAS_AUTOGRAD && self->graph_pass != self->pass) {
        self->read_bytes += over->bytes;
    }
    over->watched = true;
    if (over->fingerprint)
        storage_verify(over, self->pass);
    return over->version;
}

/* A tensor's dtype, device and shape as one number, in which each size has an Elias gamma code; 0 if they
 * need more bits than a double has. */
static int64_t signature_of(const moth_tensor *x) {
    enum { BITS = 53, PART = 4 };
    int backend = x->device->backend->index, used = 1 + 3 * PART;
    if ((backend | x->device->index) >> PART || tensor_layout_backend(tensor_of(x)))
        return 0;
    uint64_t code = ((1U << PART | x->dtype) << PART | backend) << PART | x->device->index;
    for (int d = 0; d < x->ndim; d++) {
        uint64_t size = (uint64_t)x->shape[d] + 1;
        int width = 2 * (64 - __builtin_clzll(size)) - 1;
        if ((used += width) > BITS)
            return 0;
        code = code << width | size;
    }
    return (int64_t)code;
}

/* A positive `question` asks for the size of that dimension. */
double ffi_inspect(void *state, double handle, int question) {
    bridge *self = state;
    const moth_tensor *x = handles_get(&self->handles, handle);
    if (!x)
        return FREED;
    switch (question) {
    case ASK_NDIM:
        return x->ndim;
    case ASK_NUMEL:
        return (double)x->numel;
    case ASK_DTYPE:
        return x->dtype;
    case ASK_VERSION:
        return (double)tensor_of(x)->storage->version;
    case ASK_SAVED_VERSION:
    case ASK_WATCHED_VERSION:
        tensor_of(x)->storage->saved |= HAS_GRAPHS && question == ASK_SAVED_VERSION;
        return (double)watched_version(self, tensor_of(x)->storage);
    case ASK_FLAGS:
        return flags_of(self, tensor_of(x));
    case ASK_BACKEND:
        return x->device->backend->index;
    case ASK_DEVICE_INDEX:
        return x->device->index;
    case ASK_OFFSET:
        return (double)tensor_of(x)->offset;
    case ASK_STORAGE: /* the low bits are zeros */
        return (double)((uintptr_t)tensor_of(x)->storage >> 3);
    case ASK_LINEAGE:
        return tensor_of(x)->lineage;
    case ASK_OVERLAPS:
        return tensor_overlaps_itself(x);
    case ASK_WANTED:
        if (recorder_is_involved(self->context))
            recorder_want(self->context, x);
        return 0;
    case ASK_SCOPE:
        return self->handles.slots[handle_index(handle)].scope;
    case ASK_SIGNATURE:
        return HAS_AUTOGRAD ? (double)signature_of(x) : 0;
    default:
        return (double)x->shape[question - 1];
    }
}

void *ffi_data(void *state, double handle) {
    const moth_tensor *x = handles_get(&((bridge *)state)->handles, handle);
    return x ? x->data : NULL;
}

/* Gives the handle of a wrapper tensor like `handle` without its first `hidden` dimensions, which it has.
 * `key_box` is the userdata of the wrapper's key. The result is as bridge_add_quickly gives it, or 0 if the
 * tensor was freed or memory ran out. */
FLATTEN double ffi_wrap(void *state, void *key_box, double handle, int hidden) {
    bridge *self = state;
    key *wrapper = *(key **)key_box;
    const moth_tensor *inner = handles_get(&self->handles, handle);
    if (!inner || !handles_reserve(&self->handles))
        return 0;
    moth_context *context = self->context;
    place at = dispatch_place_above(context, dispatch_place_of_key(context, wrapper), tensor_of(inner));
    moth_tensor like;
    like.ndim = inner->ndim - hidden;
    for (int d = 0; d < like.ndim; d++) {
        like.shape[d] = inner->shape[hidden + d];
        like.strides[d] = inner->strides[hidden + d];
    }
    moth_tensor *made = tensor_wrapper(context->pool, &like, inner, wrapper, at);
    return made ? bridge_add_quickly(self, made) : 0;
}

/* Ranks a wrapper tensor above one that it holds. */
void ffi_hold(void *state, double holder_handle, double held_handle) {
    bridge *self = state;
    tensor *holder = tensor_of(handles_get(&self->handles, holder_handle));
    const tensor *held = tensor_of(handles_get(&self->handles, held_handle));
    if (!holder || !held)
        return;
    place at = dispatch_place_above(self->context, dispatch_place_of(self->context, holder), held);
    key_retain(at.anchor);
    key_release(holder->anchor);
    holder->anchor = at.anchor;
    holder->lift = at.lift;
}

/* Reads a shape, a dtype and a device from index `first` on, as `empty` takes them. Errors name `caller`. */
static moth_tensor read_description(lua_State *L, bridge *self, int first, const char *caller) {
    moth_op renamed = *self->empty;
    renamed.name = caller;
    lua_arguments read;
    moth_status status = values_read(L, self, &renamed, first, true, &read);
    const moth_value *args = read.args.values;
    moth_tensor like = {0};
    if (status == MOTH_OK && (status = shape_validate(self->context, caller, args[0].count, args[0].integers,
                                                      &like.numel)) == MOTH_OK) {
        for (; like.ndim < args[0].count; like.ndim++)
            like.shape[like.ndim] = args[0].integers[like.ndim];
        like.dtype = args[1].kind == MOTH_KIND_DTYPE ? args[1].dtype : MOTH_FLOAT32;
        like.device = args[2].kind == MOTH_KIND_DEVICE ? args[2].device : device_default();
    }
    values_free(self, &read);
    if (status != MOTH_OK || mode_stacks_update(L, self) != MOTH_OK)
        bridge_raise(L);
    return like;
}

/* blank(key, shape, dtype, device) makes a wrapper tensor that holds nothing. */
static int blank(lua_State *L) {
    bridge *self = bridge_of(L);
    moth_tensor like = read_description(L, self, 2, "new");
    place at = dispatch_place_of_key(self->context, key_at(L, 1));
    return values_push_new(L, self, tensor_wrapper(self->context->pool, &like, NULL, key_at(L, 1), at));
}

/* alias(t) makes a tensor with the same elements, or the same wrapper, that does not require grad. */
static int alias(lua_State *L) {
    bridge *self = bridge_of(L);
    const tensor *x = values_check_tensor(L, self, 1, "alias");
    bridge_check(L, mode_stacks_update(L, self));
    return values_push_new(L, self, tensor_alias(self->context->pool, &x->public));
}

/* whole_storage(t) makes a flat view of all of a plain tensor's storage, unless its size is not known. The
 * view is outdated if autograd has recorded any write there. */
static int whole_storage(lua_State *L) {
    bridge *self = bridge_of(L);
    const tensor *x = values_check_tensor(L, self, 1, "autograd");
    int64_t bytes = x->storage->bytes + x->storage->device_bytes + x->storage->borrowed_bytes;
    if (!HAS_AUTOGRAD || !bytes || !x->public.numel)
        return 0;
    layout all = {1, -x->offset, {bytes / dtype_size(x->public.dtype)}, {1}};
    tensor *made = tensor_of(tensor_view(self->context->pool, &x->public, &all));
    if (made) {
        made->epoch = 0;
        made->unrecorded = false;
    }
    return values_push_new(L, self, (moth_tensor *)made);
}

/* snapshot(t) takes a plain tensor of a built-in backend. */
static int snapshot(lua_State *L) {
    bridge *self = bridge_of(L);
    tensor *x = values_check_elements(L, self, 1, "snapshot");
    moth_tensor *made;
    if (mode_stacks_update(L, self) != MOTH_OK || snapshot_take(self->context, &x->public, &made) != MOTH_OK)
        return bridge_raise(L);
    return values_push_new(L, self, made);
}

/* mark_picked(t) makes every write to its storage raise, and returns t. */
static int mark_picked(lua_State *L) {
    values_check_tensor(L, bridge_of(L), 1, "index")->storage->picked = true;
    lua_settop(L, 1);
    return 1;
}

/* expose(t) says that the storage may be written through a pointer from now on. */
static int expose(lua_State *L) {
    bridge *self = bridge_of(L);
    tensor *x = values_check_elements(L, self, 1, "data");
    if (mode_stacks_update(L, self) != MOTH_OK ||
        dispatch_check_captured(self->context, "data", x) != MOTH_OK ||
        tensor_expose(self->context, &x->public) != MOTH_OK)
        return bridge_raise(L);
    return 0;
}

/* Puts the tensor of `source`, or none, in the slot of `target`, which may be empty; see registers.lua. */
void ffi_assign(void *state, double target, double source) {
    if (!HAS_AUTOGRAD)
        return;
    const handles *all = &((bridge *)state)->handles;
    moth_tensor **held = &all->slots[handle_index(target)].tensor, *old = *held;
    moth_tensor *given = handles_get(all, source);
    *held = given ? moth_tensor_retain(given) : NULL;
    tensor_release(all->pool, old);
}

/* settle(t, caller) must precede the use of the address that `data` gives. */
static int settle(lua_State *L) {
    values_check_elements(L, bridge_of(L), 1, luaL_checkstring(L, 2));
    return 0;
}

/* mark_unrecorded(t) makes autograd refuse a write to a view, as if its source required grad. */
static int mark_unrecorded(lua_State *L) {
    values_check_tensor(L, bridge_of(L), 1, "autograd")->unrecorded = true;
    return 0;
}

/* same_bytes(a, b) says whether two tensors are contiguous on the host, alike, and known to have the same
 * elements. */
static int same_bytes(lua_State *L) {
    const moth_tensor *a = &values_check_tensor(L, bridge_of(L), 1, "backward")->public,
                      *b = &values_check_tensor(L, bridge_of(L), 2, "backward")->public;
    moth_context *context = bridge_of(L)->context;
    if (recorder_is_involved(context) &&
        !(recorder_is_done_with(context, a) && recorder_is_done_with(context, b)))
        return 0;
    lua_pushboolean(L, a->data && b->data && !a->device->driver && a->device == b->device && a->contiguous &&
                           b->contiguous && a->dtype == b->dtype && tensor_has_shape(a, b->ndim, b->shape) &&
                           memcmp(a->data, b->data, (size_t)(a->numel * dtype_size(a->dtype))) == 0);
    return 1;
}

/* A lease is a reference to a storage over memory that Lua keeps alive. If the state closes while native code
 * still has a tensor over it, that memory goes, so the storage is revoked. */
static int end_lease(lua_State *L) {
    storage **lease = lua_touserdata(L, 1), *over = *lease;
    *lease = NULL;
    if (over) {
        over->revoked = true;
        storage_release(over);
    }
    return 0;
}

/* borrow(pointer_box, byte_strides, shape, dtype, nil) returns the tensor, and a lease for is_released. The
 * lease must be kept until then. `pointer_box` is a void *[1]. */
static int borrow(lua_State *L) {
    bridge *self = bridge_of(L);
    moth_tensor like = read_description(L, self, 3, "from_pointer"), *made;
    int64_t byte_strides[MOTH_MAX_DIMS];
    for (int d = 0; d < like.ndim && lua_istable(L, 2); d++, lua_pop(L, 1)) {
        lua_rawgeti(L, 2, d + 1);
        byte_strides[d] = (int64_t)lua_tonumber(L, -1);
    }
    storage **lease = bridge_push_userdata(L, sizeof(storage *), "moth.Lease", end_lease);
    moth_borrow_options options = {lua_istable(L, 2) ? byte_strides : NULL};
    void *data = *(void *const *)lua_topointer(L, 1);
    if (moth_tensor_borrow(self->context, data, like.dtype, like.ndim, like.shape, &options, &made) !=
        MOTH_OK)
        return BRIDGE_FAIL(L, self, "from_pointer: %s", moth_error(self->context));
    if (HAS_GRAPHS)
        recorder_note_borrowing(self->context);
    *lease = tensor_of(made)->storage;
    (*lease)->references++;
    values_push_new(L, self, made);
    lua_insert(L, -2);
    return 2;
}

/* is_released(lease) returns whether the memory is revoked or unused, and if so ends the lease. */
static int is_released(lua_State *L) {
    const storage *over = *(storage **)lua_touserdata(L, 1);
    bool released = !over || over->revoked || over->references == 1;
    if (released)
        end_lease(L);
    lua_pushboolean(L, released);
    return 1;
}

static int revoke(lua_State *L) {
    bridge *self = bridge_of(L);
    tensor *x = values_check_elements(L, self, 1, "revoke");
    if (moth_tensor_revoke(self->context, &x->public) != MOTH_OK)
        return BRIDGE_FAIL(L, self, "revoke: %s", moth_error(self->context));
    return 0;
}

static int push_sizes(lua_State *L, const char *caller, bool strides) {
    moth_tensor x = values_check_tensor(L, bridge_of(L), 1, caller)->public;
    moth_value list = {MOTH_KIND_INTS, x.ndim, .integers = strides ? x.strides : x.shape};
    values_push(L, bridge_of(L), &list);
    return 1;
}

static int shape(lua_State *L) {
    return push_sizes(L, "shape", false);
}

static int layout_name(lua_State *L) {
    lua_pushstring(L, moth_tensor_layout(&values_check_tensor(L, bridge_of(L), 1, "layout")->public));
    return 1;
}

static int strides(lua_State *L) {
    const moth_backend *layout_backend =
        tensor_layout_backend(values_check_tensor(L, bridge_of(L), 1, "strides"));
    if (layout_backend)
        return BRIDGE_FAIL(L, bridge_of(L), "strides: a %s tensor has none; convert with :to_dense()",
                           layout_backend->layout);
    return push_sizes(L, "strides", true);
}

/* check_tensor(value, caller) */
static int check_tensor(lua_State *L) {
    values_check_tensor(L, bridge_of(L), 1, luaL_checkstring(L, 2));
    return 0;
}

void tensors_mark_grad(const bridge *self, tensor *x, bool requires_grad, bool written) {
    if (written && x->lineage > x->storage->last_written)
        x->storage->last_written = x->lineage;
    x->epoch = *tensor_epoch_of(x) += written;
    x->requires_grad = requires_grad;
    x->unrecorded = false;
    x->passed = self->context->blocks.calls;
}

void ffi_mark_grad(void *state, double handle, bool requires_grad, bool written) {
    moth_tensor *x = handles_get(&((bridge *)state)->handles, handle);
    if (x)
        tensors_mark_grad(state, tensor_of(x), requires_grad, written);
}

const luaL_Reg tensor_functions[] = {
    {"check_tensor", check_tensor},
    {"blank", blank},
    {"alias", alias},
    {"whole_storage", whole_storage},
    {"snapshot", snapshot},
    {"mark_picked", mark_picked},
    {"expose", expose},
    {"settle", settle},
    {"same_bytes", same_bytes},
    {"mark_unrecorded", mark_unrecorded},
    {"borrow", borrow},
    {"is_released", is_released},
    {"revoke", revoke},
    {"shape", shape},
    {"strides", strides},
    {"layout", layout_name},
    {0},
};
