#include "fuser.h"

#include "core/call.h"
#include "core/dtype.h"
#include "core/snapshot.h"
#include "ops/rules.h"

#include <string.h>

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
    return a == b || (a->data && a->device == b->device && tensors_coincide(a, b));
}

/* Whether one pass could write an element of the one before it has read that of the other. */
static bool clash(const moth_tensor *a, const moth_tensor *b) {
    return !are_same(a, b) && may_share_elements(a, b);
}

/* Whether a call gives the same, and leaves the chain the same, if it runs first. */
static bool may_run_ahead(const fuser *self, const moth_op *op, const choice *chosen,
                          const moth_value *args) {
    if (chosen->route != ROUTE_NATIVE || op->tags & TAG_INPLACE)
        return false;
    bool reads = op->portable != nothing_to_compute;
    for (const moth_value *arg = args; arg < args + op->schema->arg_count; arg++) {
        for (int i = 0; i < value_tensor_count(arg); i++) {
            const moth_tensor *x = value_tensors(arg)[i];
            for (const member *each = self->members; x && each < self->members + self->member_count; each++) {
                if (each->unmaterialised ? each->tensor == x
                                         : reads && each->written && may_share_elements(each->tensor, x))
                    return false;
            }
        }
    }
    return true;
}

/* ---- Joining ---- */

/* A call as a chain sees it. */
typedef struct link {
    const moth_op *op;
    const char *name;
    moth_value args[MAX_ARGS];
    int count;
    moth_dtype promoted;
    moth_tensor *result; /* unmaterialised, or else the argument that is written */
} link;

static bool is_named(const moth_op *op, const char *name) {
    return strcmp(op->symbol->name, name) == 0;
}

bool fuser_knows(const moth_op *op) {
    if (op->tags & TAG_POINTWISE)
        return op->builtin && op->schema->arg_count <= CHAIN_ARGS;
    return op == op_clone || is_named(op, "to") || is_named(op, "zeros") || is_named(op, "ones") ||
           is_named(op, "full");
}

/* For an op that only converts, what it converts; for any other, none. */
static moth_value source_of(const moth_op *op, const moth_value *args) {
    if (op == op_copy || op == op_fill)
        return args[1];
    if (op->tags & TAG_FACTORY)
        return is_named(op, "full") ? args[1] : value_of_number(is_named(op, "ones"));
    return op->tags & TAG_POINTWISE ? (moth_value){0} : args[0];
}

/* A quick test, which spares small calls the rest. */
static bool is_large(const fuser *self, const moth_op *op, const moth_value *args) {
    const chain_backend *backend = self->kernel->data;
    for (int i = 0; i < op->operand_count; i++) {
        if (args[i].kind == MOTH_KIND_TENSOR && args[i].tensor->numel >= backend->least_elements)
            return true;
    }
    return op->tags & TAG_FACTORY;
}

/* Runs the shape rule alone. If that fails or needs the elements, the call is to run by itself. */
static bool describe(const fuser *self, const moth_op *op, const moth_value *args, link *made) {
    static const moth_device nowhere = {.shapes_only = true};
    if (!fuser_knows(op) ||
        (is_named(op, "to") && args[1].dtype == args[0].tensor->dtype)) /* it may be a view */
        return false;
    moth_value source = source_of(op, args), result = {0};
    bool converts = source.kind != MOTH_KIND_NONE;
    int count = op->schema->arg_count;
    memcpy(made->args, args, (size_t)count * sizeof *args);
    running_call call = {{self->context, op, made->args, count, &result}, made->args, NULL, &nowhere};
    moth_status status = op->rule(&call.public);
    call_end(&call.public);
    if (status != MOTH_OK || call.skipped_check) {
        moth_value_release(&result);
        return false;
    }
    if (!op->in_place)
        result.tensor->device = self->device;
    if (converts)
        made->args[0] = source;
    made->op = op;
    made->name = converts ? CHAIN_COPY : op->functional ? op->functional->name : op->name;
    made->count = converts ? 1 : count;
    made->promoted = call.public.dtype;
    made->result = result.tensor;
    return true;
}

/* Whether it could be in a chain at all. */
static bool suits_a_chain(const fuser *self, const link *call) {
    const chain_backend *backend = self->kernel->data;
    const moth_tensor *result = call->result;
    if (result->device != self->device || result->ndim == 0 || result->numel < backend->least_elements ||
        tensor_overlaps_itself(result))
        return false;
    for (int i = 0; i < call->count; i++) {
        const moth_tensor *x = call->args[i].kind == MOTH_KIND_TENSOR ? call->args[i].tensor : NULL;
        if (x &&
            (clash(result, x) || (x->device != self->device && (x->ndim || x->device != device_default()))))
            return false;
    }
    return true;
}

static bool suits_this_chain(const fuser *self, const link *call) {
    if (self->pending.count == 0)
        return true;
    if (self->pending.count + call->count >= CHAIN_NODES || self->pending.op_count == CHAIN_OPS ||
        self->model->device != self->device ||
        !tensor_has_shape(call->result, self->model->ndim, self->model->shape))
        return false;
    for (const member *each = self->members; each < self->members + self->member_count; each++) {
        if (clash(each->tensor, call->result))
            return false;
        for (int i = 0; each->written && i < call->count; i++) {
            if (call->args[i].kind == MOTH_KIND_TENSOR && clash(each->tensor, call->args[i].tensor))
                return false;
        }
    }
    return true;
}

static member *find_member(fuser *self, const moth_tensor *x) {
    for (int i = 0; i < self->member_count; i++) {
        if (are_same(self->members[i].tensor, x))
            return &self->members[i];
    }
    return NULL;
}

static member *add_member(fuser *self, moth_tensor *x, int node) {
    self->members[self->member_count] = (member){moth_tensor_retain(x), node};
    return &self->members[self->member_count++];
}

static void drop_members(fuser *self, int kept) {
    while (self->member_count > kept)
        moth_tensor_release(self->members[--self->member_count].tensor);
}

static int node_of(fuser *self, const moth_value *arg) {
    const member *known = arg->kind == MOTH_KIND_TENSOR ? find_member(self, arg->tensor) : NULL;
    if (known)
        return known->node;
    chain_node *leaf = &self->pending.nodes[self->pending.count];
    *leaf = (chain_node){.leaf = *arg};
    if (arg->kind == MOTH_KIND_TENSOR)
        leaf->dtype = add_member(self, arg->tensor, self->pending.count)->tensor->dtype;
    return self->pending.count++;
}

/* Gives false, and changes nothing, if the backend declines. */
static bool append(fuser *self, const link *call) {
    const chain_backend *backend = self->kernel->data;
    int nodes = self->pending.count, members = self->member_count;
    chain_node node = {call->name, .dtype = call->result->dtype, call->promoted, .count = call->count};
    for (int i = 0; i < call->count; i++)
        node.args[i] = node_of(self, &call->args[i]);
    if (!backend->accept(&self->pending, &node)) {
        self->pending.count = nodes;
        drop_members(self, members);
        return false;
    }
    member *made = find_member(self, call->result);
    made = made ? made : add_member(self, call->result, 0);
    made->node = self->pending.count;
    made->unmaterialised |= !call->op->in_place;
    made->written = true;
    self->pending.nodes[self->pending.count++] = node;
    self->pending.op_count++;
    if (call->op->in_place)
        storage_count_write(tensor_of(call->result)->storage);
    if (nodes == 0) {
        self->first_op = call->op;
        self->model = made->tensor;
    }
    return true;
}

static moth_status join(fuser *self, const link *call, const choice *chosen, const moth_value *args,
                        bool *taken) {
    if (!suits_a_chain(self, call))
        return MOTH_OK;
    if (call->op->in_place)
        MOTH_TRY(snapshot_before_write(self->context, call->result));
    if (!suits_this_chain(self, call)) {
        if (call->result->numel < self->model->numel && may_run_ahead(self, call->op, chosen, args))
            return MOTH_OK;
        MOTH_TRY(fuser_flush(self));
    }
    *taken = append(self, call);
    return MOTH_OK;
}

static const implementation *find_kernel(const moth_device *device) {
    const symbol *name = symbol_find(CHAIN_KERNEL);
    const implementation *found = name ? implementation_find(name, device->backend) : NULL;
    return found && found->builtin ? found : NULL;
}

__attribute__((noinline)) moth_status fuser_offer(fuser *self, const moth_op *op, const choice *chosen,
                                                  const moth_value *args, moth_value *result, bool *taken) {
    *taken = false;
    bool is_native = chosen->route == ROUTE_NATIVE;
    if (is_native && chosen->device != self->device)
        self->kernel = find_kernel(self->device = chosen->device);
    link call;
    if (is_native && self->kernel && is_large(self, op, args) && describe(self, op, args, &call)) {
        moth_status status = join(self, &call, chosen, args, taken);
        if (*taken)
            *result = value_of_tensor(call.result);
        else
            moth_tensor_release(call.result);
        if (*taken || status != MOTH_OK)
            return status;
    }
    return self->pending.count && !may_run_ahead(self, op, chosen, args) ? fuser_flush(self) : MOTH_OK;
}

/* ---- Flushing ---- */

static moth_status materialise(moth_call *call, moth_tensor *unmaterialised) {
    moth_tensor *elements;
    MOTH_TRY(call_temporary(call, unmaterialised->device, unmaterialised->dtype, unmaterialised->numel,
                            &elements));
    layout where = tensor_layout(unmaterialised);
    tensor_rearrange(unmaterialised, elements, where.ndim, where.shape);
    return MOTH_OK;
}

static moth_status run_chain(fuser *self, moth_call *call) {
    for (member *each = self->members; each < self->members + self->member_count; each++) {
        if (!each->written || (each->unmaterialised && tensor_of(each->tensor)->references == 1))
            continue;
        if (each->unmaterialised)
            MOTH_TRY(materialise(call, each->tensor));
        each->unmaterialised = false;
        self->pending.nodes[each->node].target = each->tensor;
        if (!call->results[0].kind)
            call->results[0] = value_of_tensor(each->tensor);
    }
    return call->results[0].kind ? find_kernel(self->model->device)->function(call) : MOTH_OK;
}

__attribute__((noinline)) moth_status fuser_flush(fuser *self) {
    if (self->pending.count == 0)
        return MOTH_OK;
    const moth_device *device = self->model->device;
    moth_value result = {0};
    running_call call = {{self->context, self->first_op, .results = &result, .data = &self->pending},
                         .backend = device->backend,
                         .device = device};
    moth_status status;
    bool retried = false;
    do
        status = run_chain(self, &call.public);
    while (context_should_retry(self->context, status, &retried));
    call_end(&call.public);
    pool_count_work(self->context->pool, self->model->numel);
    self->pending.count = self->pending.op_count = 0;
    drop_members(self, 0);
    return status;
}
