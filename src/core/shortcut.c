#include "shortcut.h"

#include "call.h"
#include "dispatch.h"

#include <string.h>

/* What an argument adds to `types`, if it is no tensor. A tensor adds its dtype. */
enum { NOT_GIVEN = 13, WHOLE_NUMBER, FRACTION };

void shortcuts_clear(shortcuts *self) {
    memset(self->by_hash, 0, sizeof self->by_hash);
}

/* Whether dispatch would find no key on the tensor but the default backend's. */
static inline bool is_plain(const active_keys *now, const tensor *each) {
    bool has_history = each->requires_grad || tensor_is_outdated(each);
    return !each->wrapper && !each->storage->revoked && each->public.device == device_default() &&
           (!has_history || (now->autograd_off && !now->in_kernel));
}

/* Binds and dispatches a call, and runs its shape rule, to see whether others of its types can do without
 * those. A pointwise rule reads the value of a number only if it computes in integers. */
__attribute__((noinline, cold)) static void learn(moth_context *context, const moth_op *op, moth_value a,
                                                  moth_value b, moth_value c, uint64_t types,
                                                  shortcut *entry) {
    arguments args;
    choice chosen;
    const moth_value given[] = {a, b, c};
    memcpy(args.values, given, sizeof given);
    *entry = (shortcut){types};
    if (op->schema->arg_count > SHORTCUT_ARGS || arguments_bind(context, op, &args) != MOTH_OK ||
        dispatch_choose(context, op, args.values, &chosen) != MOTH_OK || chosen.route != ROUTE_NATIVE)
        return;
    const implementation *found = implementation_find(op->symbol, chosen.key->backend);
    memcpy(entry->bound, args.values, sizeof given);
    moth_value result = {0};
    running_call call;
    call_start(&call, context, op, chosen.key->backend, chosen.device, args.values, &result);
    moth_status status = op->rule(&call.public);
    bool has_number = false, has_float = false, is_usual = found && found->builtin && !call.temporaries;
    for (int i = 0; i < op->schema->arg_count; i++) {
        has_number |= given[i].kind == MOTH_KIND_INT || given[i].kind == MOTH_KIND_FLOAT;
        has_float |= given[i].kind == MOTH_KIND_TENSOR && given[i].tensor->dtype == call.public.dtype &&
                     moth_dtype_is_float(call.public.dtype);
        is_usual &= args.values[i].kind == entry->bound[i].kind;
    }
    if (status == MOTH_NO_MEMORY)
        entry->types = 0;
    if (status == MOTH_OK && result.kind == MOTH_KIND_TENSOR && is_usual && (has_float || !has_number)) {
        entry->kernel = found->function;
        entry->data = found->data;
        entry->dtype = call.public.dtype;
        entry->result_dtype = result.tensor->dtype;
    }
    call_end(&call.public);
    moth_value_release(&result);
}

/* Adds an argument to `types`, and to `model` if it is the first tensor. Gives false if it suits no entry. */
static inline bool note(const active_keys *now, moth_value arg, uint64_t *types, const moth_tensor **model) {
    if (arg.kind != MOTH_KIND_TENSOR) {
        *types = *types << 4 | (arg.kind == MOTH_KIND_NONE  ? NOT_GIVEN
                                : arg.kind == MOTH_KIND_INT ? WHOLE_NUMBER
                                                            : FRACTION);
        return arg.kind == MOTH_KIND_NONE || arg.kind == MOTH_KIND_INT || arg.kind == MOTH_KIND_FLOAT;
    }
    *types = *types << 4 | arg.tensor->dtype;
    if (*model && !tensor_has_shape(arg.tensor, (*model)->ndim, (*model)->shape))
        return false;
    *model = arg.tensor;
    return is_plain(now, tensor_of(arg.tensor));
}

static inline moth_value bind(moth_value arg, const moth_value *bound) {
    if (arg.kind == MOTH_KIND_INT && bound->kind == MOTH_KIND_FLOAT)
        return (moth_value){MOTH_KIND_FLOAT, .real = (double)arg.integer};
    return arg.kind == MOTH_KIND_NONE ? *bound : arg;
}

moth_tensor *shortcut_call(moth_context *context, const moth_op *op, const moth_value *given) {
    const active_keys *now = &context->blocks.now;
    const moth_tensor *model = NULL;
    uint64_t types = (uint64_t)op->id + 1;
    if (!IS_FOR_SPEED || (op->tags & (TAG_POINTWISE | TAG_INPLACE)) != TAG_POINTWISE || !op->builtin ||
        now->count || now->compiled || context->unsettled || context->deterministic ||
        !note(now, given[0], &types, &model) || !note(now, given[1], &types, &model) ||
        !note(now, given[2], &types, &model) || !model)
        return NULL;

    shortcuts *all = &context->shortcuts;
    unsigned version = atomic_load_explicit(&registry_version, memory_order_acquire);
    if (all->version != version) {
        if (version & 1)
            return NULL;
        shortcuts_clear(all);
        all->version = version;
    }
    shortcut *entry = &all->by_hash[types * UINT64_C(0x9e3779b97f4a7c15) >> (64 - SHORTCUT_BITS)];
    if (entry->types != types)
        learn(context, op, given[0], given[1], given[2], types, entry);
    const moth_device *device = model->device;
    moth_tensor *made =
        entry->kernel ? tensor_new(context->pool, device, entry->result_dtype, model->ndim, model->shape)
                      : NULL;
    if (!made)
        return NULL;

    moth_value args[] = {bind(given[0], &entry->bound[0]), bind(given[1], &entry->bound[1]),
                         bind(given[2], &entry->bound[2])};
    moth_value result = value_of_tensor(made);
    running_call call;
    call_start(&call, context, op, device->backend, device, args, &result);
    call.public.dtype = entry->dtype;
    call.public.data = entry->data;
    moth_status status = entry->kernel(&call.public);
    if (call.temporaries)
        call_end(&call.public);
    pool_count_work(context->pool, model->numel);
    if (status == MOTH_OK)
        return made;
    moth_tensor_release(made);
    return NULL;
}
