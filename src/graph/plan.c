#include "plan.h"

#include "base/array.h"

enum { MOST_PLANS = 256 };

const implementation *chain_kernel_of(const moth_device *device) {
    const symbol *name = symbol_find(CHAIN_KERNEL);
    const implementation *found = name ? implementation_find(name, device->backend) : NULL;
    return found && found->builtin ? found : NULL;
}

/* ---- Signatures ---- */

static bool reserve_words(planner *self, int more) {
    return ARRAY_RESERVE(self->words.items, self->words.capacity, self->words.count + more);
}

static void put(planner *self, int word) {
    self->words.items[self->words.count++] = word;
}

/* Numbers the shapes of the ops that may fuse. One on another device is another. */
static int shape_number(planner *self, const moth_tensor *x) {
    for (int i = self->shapes.count - 1; i >= 0; i--) {
        if (self->shapes.items[i]->device == x->device &&
            tensor_has_shape(self->shapes.items[i], x->ndim, x->shape))
            return i;
    }
    self->shapes.items[self->shapes.count] = x;
    return self->shapes.count++;
}

/* Whether two views of a buffer clash. `later` was added after the other. */
static bool views_clash(const tape_view *earlier, const tape_view *later) {
    return (earlier->is_written || later->is_written) && tensors_clash(earlier->tensor, later->tensor);
}

static bool sign_ops(planner *self, const tape *recorded) {
    int count = recorded->ops.count;
    self->words.count = self->shapes.count = 0;
    if (!reserve_words(self, 1 + 4 * count + recorded->accesses.count) ||
        !ARRAY_RESERVE(self->shapes.items, self->shapes.capacity, count) ||
        !ARRAY_RESERVE(self->shape_of.items, self->shape_of.capacity, count))
        return false;
    put(self, count);
    for (int i = 0; i < count; i++) {
        const tape_op *each = recorded->ops.items[i];
        int absent = 0;
        for (int k = 0; each->may_fuse && k < each->op->schema->arg_count; k++)
            absent |= (each->args[k].kind == MOTH_KIND_NONE) << k;
        self->shape_of.items[i] = each->may_fuse ? shape_number(self, target_of(recorded, i)->tensor) : -1;
        put(self, each->op->id);
        put(self, self->shape_of.items[i]);
        put(self, each->device->backend->index << 16 | absent << 8 | (int)each->promoted);
        put(self, each->access_count);
        FOR_EACH_ACCESS(access, recorded, i)
        put(self, (int)((unsigned)access->view << 7 | (unsigned)(access->arg + 1) << 1 | access->writes));
    }
    return true;
}

static bool sign_views(planner *self, const tape *recorded) {
    const tape_view *views = recorded->views.items;
    for (const tape_view *each = views; each < views + recorded->views.count; each++) {
        const tape_buffer *buffer = &recorded->buffers.items[each->buffer];
        if (!reserve_words(self, 2 + buffer->view_count))
            return false;
        put(self, ~each->buffer);
        put(self, (int)each->tensor->dtype << 1 | (each->tensor->ndim == 0));
        for (int i = each->earlier; i >= 0 && (buffer->maker >= 0 || buffer->last_write >= 0);
             i = views[i].earlier) {
            if (views_clash(&views[i], each))
                put(self, i);
        }
    }
    return true;
}

/* ---- Chains ---- */

/* The arguments that an op has in a chain: `count` of its own from `first`. With none, it takes a constant.
 */
typedef struct chain_form {
    int first, count;
} chain_form;

static chain_form form_of(const moth_op *op) {
    if (!(op->tags & COPIES))
        return (chain_form){0, op->schema->arg_count};
    if (op->tags & TAG_FACTORY)
        return (chain_form){1, op->schema->args[1].type == TYPE_SCALAR};
    return (chain_form){op->in_place, 1};
}

static int add_leaf(plan_kernel *kernel, moth_value value, int op, int arg) {
    chain *into = &kernel->fused;
    into->nodes[into->count] =
        (chain_node){.leaf = value, .dtype = value.kind == MOTH_KIND_TENSOR ? value.tensor->dtype : 0};
    kernel->bindings[into->count] = (binding){op, arg};
    return into->count++;
}

static int node_of(plan_kernel *kernel, tape *recorded, int op, int arg) {
    moth_value value = recorded->ops.items[op]->args[arg];
    FOR_EACH_ACCESS(each, recorded, op) {
        int *node = &recorded->views.items[each->view].node;
        if (each->arg == arg)
            return *node >= 0 ? *node : (*node = add_leaf(kernel, value, op, arg));
    }
    return add_leaf(kernel, value, op, arg);
}

/* Adds an op to a chain. Gives false if the backend declines. */
static bool add_op(plan_kernel *kernel, tape *recorded, int index, bool has_target) {
    const tape_op *each = recorded->ops.items[index];
    const chain_backend *backend = chain_kernel_of(each->device)->data;
    const tape_access *target = target_of(recorded, index);
    chain *into = &kernel->fused;
    chain_form form = form_of(each->op);
    chain_node node = {each->op->functional ? each->op->functional : each->op,
                       .dtype = target->tensor->dtype,
                       each->promoted,
                       each->op->tags & COPIES ? CHAIN_CONVERT : 0,
                       form.count ? form.count : 1,
                       .target = has_target ? target->tensor : NULL};
    for (int i = 0; i < form.count; i++)
        node.args[i] = node_of(kernel, recorded, index, form.first + i);
    if (form.count == 0)
        node.args[0] = add_leaf(kernel, value_of_number(each->op == op_ones), index, -1);
    if (!backend->accept(into, &node))
        return false;
    int *newest = &recorded->views.items[target->view].node;
    node.overwrites = *newest;
    if (*newest >= 0 && into->nodes[*newest].op) { /* only the last write is stored */
        node.overwrites = into->nodes[*newest].overwrites;
        into->nodes[*newest].target = NULL;
    }
    kernel->bindings[into->count] = (binding){index};
    into->nodes[ *newest = into->count++] = node;
    return true;
}

static void forget_nodes(tape *recorded, int op) {
    FOR_EACH_ACCESS(each, recorded, op)
    recorded->views.items[each->view].node = -1;
}

static bool backend_accepts(tape *recorded, int op) {
    chain_node nodes[CHAIN_ARGS + 1];
    binding bindings[CHAIN_ARGS + 1];
    forget_nodes(recorded, op);
    return add_op(&(plan_kernel){.fused.nodes = nodes, .bindings = bindings}, recorded, op, false);
}

static bool has_target(const tape *recorded, int op) {
    const tape_buffer *buffer = buffer_of(recorded, target_of(recorded, op));
    return buffer->maker < 0 || buffer->storage->data != NO_ELEMENTS;
}

/* A leaf as one word, by which a change is noticed. The strings of pointwise ops differ in their first byte.
 */
static uint64_t word_of(const moth_value *leaf) {
    if (leaf->kind == MOTH_KIND_INT || leaf->kind == MOTH_KIND_FLOAT)
        return (uint64_t)leaf->integer ^ (uint64_t)leaf->kind << 56;
    return leaf->kind == MOTH_KIND_STRING ? (uint64_t)leaf->string[0]
                                          : leaf->kind == MOTH_KIND_BOOL && leaf->boolean;
}

static moth_status build_chain(moth_context *context, plan *self, plan_kernel *kernel, tape *recorded) {
    const int *first = self->order + kernel->first, *end = first + kernel->count;
    chain *built = &kernel->fused;
    if (!built->nodes &&
        !(built->nodes = moth_malloc((size_t)kernel->node_count * (sizeof(chain_node) + sizeof(binding)))))
        return context_no_memory(context);
    kernel->bindings = (binding *)(built->nodes + kernel->node_count);
    moth_free(built->program);
    *built = (chain){.nodes = built->nodes};
    for (const int *op = first; op < end; op++)
        forget_nodes(recorded, *op);
    for (const int *op = first; op < end; op++) {
        plan_op *own = &self->ops[*op];
        own->was_live = recorded->ops.items[*op]->is_live;
        own->had_target = has_target(recorded, *op);
        if (own->was_live && !add_op(kernel, recorded, *op, own->had_target)) {
            built->count = 0;
            return context_fail(context, "%s: the backend cannot fuse it",
                                recorded->ops.items[*op]->op->name);
        }
    }
    for (int i = 0; i < built->count; i++)
        kernel->bindings[i].value = word_of(&built->nodes[i].leaf);
    return MOTH_OK;
}

/* Gives false if the chain was built for other ops, targets or fixed leaves. */
static bool rebind(const plan *self, plan_kernel *kernel, const tape *recorded) {
    for (const int *op = self->order + kernel->first, *end = op + kernel->count; op < end; op++) {
        if (self->ops[*op].was_live != recorded->ops.items[*op]->is_live ||
            self->ops[*op].had_target != has_target(recorded, *op))
            return false;
    }
    for (int i = 0; i < kernel->fused.count; i++) {
        chain_node *node = &kernel->fused.nodes[i];
        const binding *from = &kernel->bindings[i];
        if (node->target)
            node->target = target_of(recorded, from->op)->tensor;
        if (node->op || from->arg < 0)
            continue;
        node->leaf = recorded->ops.items[from->op]->args[from->arg];
        if (node->is_fixed && word_of(&node->leaf) != from->value)
            return false;
    }
    return kernel->fused.count > 0;
}

moth_status plan_bind(moth_context *context, plan *self, plan_kernel *kernel, tape *recorded) {
    return rebind(self, kernel, recorded) ? MOTH_OK : build_chain(context, self, kernel, recorded);
}

/* ---- Grouping ---- */

static int later(int a, int b) {
    return a > b ? a : b;
}

/* The first kernel that can have this access: that of the same view's last use, or the one after a clash. */
static int earliest_kernel(const tape *recorded, const tape_access *access) {
    const tape_view *views = recorded->views.items, *own = &views[access->view];
    int earliest = 0;
    for (int i = buffer_of(recorded, access)->newest_view; i >= 0; i = views[i].earlier) {
        const tape_view *other = &views[i];
        int last = later(other->last_write, access->writes ? other->last_read : -1);
        if (last >= 0 && (other == own || (other < own ? views_clash(other, own) : views_clash(own, other))))
            earliest = later(earliest, last + (other != own));
    }
    return earliest;
}

/* The nodes that an op adds to the chain of a kernel. */
static int nodes_added(const tape *recorded, int op, int kernel) {
    chain_form form = form_of(recorded->ops.items[op]->op);
    int count = 1 + (form.count ? form.count : 1);
    FOR_EACH_ACCESS(each, recorded, op) {
        const tape_view *view = &recorded->views.items[each->view];
        bool is_operand = each->arg >= form.first && each->arg < form.first + form.count;
        count -= is_operand && (view->last_write == kernel || view->last_read == kernel);
    }
    return count;
}

/* An op joins the latest chain of its shape, unless it depends on a later kernel. */
static int place_op(plan *self, tape *recorded, int op, int *latest_chain) {
    int earliest = 0, kernel = latest_chain ? *latest_chain : -1;
    FOR_EACH_ACCESS(each, recorded, op)
    earliest = later(earliest, earliest_kernel(recorded, each));
    const chain_backend *backend = chain_kernel_of(recorded->ops.items[op]->device)->data;
    if (kernel < earliest ||
        self->kernels[kernel].node_count + nodes_added(recorded, op, kernel) > backend->most_nodes)
        kernel = self->kernel_count++;
    if (latest_chain) {
        *latest_chain = kernel;
        self->kernels[kernel].node_count += nodes_added(recorded, op, kernel);
    }
    self->kernels[kernel].count++;
    FOR_EACH_ACCESS(each, recorded, op) {
        tape_view *view = &recorded->views.items[each->view];
        int *last = each->writes ? &view->last_write : &view->last_read;
        *last = later(*last, kernel);
    }
    return kernel;
}

static plan *build(const planner *self, tape *recorded) {
    size_t count = (size_t)recorded->ops.count;
    plan *made = moth_calloc(1, sizeof *made + count * (sizeof(plan_kernel) + sizeof(plan_op) + sizeof(int)) +
                                    (size_t)self->words.count * sizeof(int32_t));
    if (!made)
        return NULL;
    made->references = 1;
    made->ops = (plan_op *)(made->kernels + count);
    made->order = (int *)(made->ops + count);
    made->word_count = self->words.count;
    made->signature =
        memcpy(made->order + count, self->words.items, (size_t)made->word_count * sizeof(int32_t));
    int *latest_chains = memset(made->order, -1, count * sizeof(int)); /* by shape, until `order` is filled */
    for (int i = 0; i < recorded->views.count; i++)
        recorded->views.items[i].last_read = recorded->views.items[i].last_write = -1;
    for (int i = 0; i < recorded->ops.count; i++) {
        int shape = self->shape_of.items[i];
        bool fuses = shape >= 0 && backend_accepts(recorded, i);
        made->ops[i].kernel = place_op(made, recorded, i, fuses ? &latest_chains[shape] : NULL);
    }
    for (int k = 0, end = 0; k < made->kernel_count; k++)
        made->kernels[k].first = end += made->kernels[k].count;
    for (int i = recorded->ops.count - 1; i >= 0; i--)
        made->order[--made->kernels[made->ops[i].kernel].first] = i;
    return made;
}

/* ---- The cache ---- */

plan *plan_for(planner *self, plan_cache *cache, tape *recorded) {
    if (!sign_ops(self, recorded) || !sign_views(self, recorded))
        return NULL;
    plan **link = &cache->newest, *found;
    for (int passed = 1; (found = *link); link = &found->older, passed++) {
        bool is_same =
            found->word_count == self->words.count &&
            memcmp(found->signature, self->words.items, (size_t)found->word_count * sizeof(int32_t)) == 0;
        if (is_same || passed == MOST_PLANS) {
            *link = found->older;
            if (!is_same) {
                plan_release(found);
                found = NULL;
            }
            break;
        }
    }
    if (!found) {
        if (!(found = build(self, recorded)))
            return NULL;
        cache->built++;
    }
    found->older = cache->newest;
    return cache->newest = found;
}

void plan_release(plan *self) {
    if (--self->references > 0)
        return;
    for (int i = 0; i < self->kernel_count; i++) {
        moth_free(self->kernels[i].fused.nodes);
        moth_free(self->kernels[i].fused.program);
    }
    moth_free(self);
}

void plan_cache_clear(plan_cache *self) {
    for (plan *each = self->newest, *older; each; each = older) {
        older = each->older;
        plan_release(each);
    }
    self->newest = NULL;
}

void planner_destroy(planner *self) {
    moth_free(self->words.items);
    moth_free(self->shapes.items);
    moth_free(self->shape_of.items);
}
