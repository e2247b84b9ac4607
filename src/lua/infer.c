/* `call:infer()`: runs an op's shape rule (meta function) without its kernel. */
#include "bridge.h"
#include "core/call.h"

#include <string.h>

static const moth_backend *shapes_backend(void) {
    const moth_backend *backend = backend_first();
    while (!backend->options.shapes_only)
        backend = backend->next;
    return backend;
}

/* The device that the call asks for, or else that of its first tensor that is no 0-d tensor on the host. */
static const moth_device *result_device(const moth_op *op, const moth_value *args) {
    if (op->device_arg >= 0 && args[op->device_arg].kind == MOTH_KIND_DEVICE)
        return args[op->device_arg].device;
    for (int i = 0; i < op->schema->arg_count; i++) {
        FOR_EACH_TENSOR(each, &args[i], 1) {
            if ((*each)->ndim || (*each)->device != device_default() || op->schema->args[i].written)
                return (*each)->device;
        }
    }
    return device_default();
}

/* Whether a built-in shape rule can describe the call. It cannot take named dimensions. */
static bool suits_rule(const moth_op *op, const moth_value *args) {
    for (int i = 0; i < op->schema->arg_count; i++) {
        if (args[i].kind == MOTH_KIND_SCRIPT ||
            (op->schema->args[i].type == TYPE_DIM && args[i].kind == MOTH_KIND_STRING))
            return false;
    }
    return op->builtin && op->rule && !(op->tags & TAG_DATA_DEPENDENT);
}

/* Runs the rule on meta tensors in place of the arguments, which may be wrappers or on any device. */
static moth_status run_rule(moth_context *context, const moth_op *op, moth_value *args, moth_tensor *found) {
    const moth_backend *backend = shapes_backend();
    moth_value ruled[MAX_ARGS], results[MAX_RESULTS];
    moth_status status = MOTH_OK;
    FOR_EACH_TENSOR(each, args, op->schema->arg_count) {
        if (!(*each =
                  tensor_new(context->pool, &backend->device, (*each)->dtype, (*each)->ndim, (*each)->shape)))
            status = context_no_memory(context);
    }
    memcpy(ruled, args, (size_t)op->schema->arg_count * sizeof *args); /* a rule may replace some */
    if (status == MOTH_OK)
        status = call_native(context, op, backend, &backend->device, ruled, results);
    for (int i = 0; status == MOTH_OK && i < op->schema->result_count; i++) {
        found[i] = *results[i].tensor;
        moth_tensor_release(results[i].tensor);
    }
    FOR_EACH_TENSOR(each, args, op->schema->arg_count)
        moth_tensor_release(*each);
    return status;
}

static void push_description(lua_State *L, const moth_tensor *found, const moth_device *device) {
    lua_createtable(L, 0, 3);
    values_push(L, bridge_of(L), &(moth_value){MOTH_KIND_INTS, found->ndim, .integers = found->shape});
    lua_setfield(L, -2, "shape");
    set_string(L, "dtype", moth_dtype_name(found->dtype));
    set_string(L, "device", device->name);
}

/* infer(id, ...) takes the arguments of an op in order, and describes its result, or each in a list. Where no
 * built-in rule can, it returns nil and the results' device. */
static int infer(lua_State *L) {
    bridge *self = bridge_of(L);
    const moth_op *op = check_op(L, self, 1);
    luaL_checkstack(L, op->schema->arg_count + LUA_MINSTACK, "the arguments of an op");
    lua_arguments read;
    moth_tensor found[MAX_RESULTS];
    moth_status status = values_read(L, self, op, 2, true, &read);
    const moth_device *device = status == MOTH_OK ? result_device(op, read.args.values) : NULL;
    bool by_rule = device && suits_rule(op, read.args.values);
    if (by_rule)
        status = run_rule(self->context, op, read.args.values, found);
    values_free(self, &read);
    if (!device || status != MOTH_OK)
        return bridge_raise(L);
    if (!by_rule) {
        lua_pushnil(L);
        lua_pushstring(L, device->name);
        return 2;
    }
    int count = op->schema->result_count;
    if (count > 1)
        lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        push_description(L, &found[i], device);
        if (count > 1)
            lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

/* enter_backend() turns off every included key, as inside a kernel. It returns what `leave` takes. */
static int enter_backend(lua_State *L) {
    bridge *self = bridge_of(L);
    key *lowest = context_backend_key(self->context, shapes_backend());
    if (!lowest)
        return BRIDGE_NO_MEMORY(L, self);
    frame entered = {FRAME_HANDLER, .key = lowest, .at = {.anchor = lowest}};
    return mode_stacks_enter(L, self, &entered) == MOTH_OK ? 2 : bridge_raise(L);
}

const luaL_Reg infer_functions[] = {{"infer", infer}, {"enter_backend", enter_backend}, {0}};
