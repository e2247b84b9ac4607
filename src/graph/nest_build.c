/* Building a nest. Going from the last op to the first, each instance asks for those of its slots. Going
 * forward again, each then becomes nodes. Neither recurses, as a nest may be thousands of ops deep. See
 * planned_nest.h. */
#include "nest_builder.h"

/* A slot is an instance, or else is loaded at a site, or else has a number or is left out. */
typedef struct instance {
    int site;
    int other; /* of the same op, or -1 */
    int node;
    int instances[NEST_ARGS], sites[NEST_ARGS];
} instance;

typedef struct builder {
    tape *tape;
    planned_nest *made;
    TAPE_LIST(instance) instances;
    int waiting; /* instances that have yet to ask for their slots */
    int most_nodes;
    bool has_failed, is_too_large;
} builder;

/* After a failure, the functions here give 0 and do no harm. */
static bool fails(builder *self, bool has_room, int count) {
    self->has_failed |= !has_room;
    self->is_too_large |= count > self->most_nodes;
    return self->has_failed || self->is_too_large;
}

/* ---- Sites ---- */

/* Whether two sites will have one place in every run. */
static bool are_one(const builder *self, const nest_site *a, const nest_site *b) {
    if (!places_equal(&a->at, &b->at) || a->is_shifted != b->is_shifted)
        return false;
    if (!a->is_shifted)
        return true;
    if (a->step != b->step || a->parent != b->parent)
        return false;
    if (a->step == STEP_VIEW)
        return slot_access(self->tape, a->op, a->slot)->view == slot_access(self->tape, b->op, b->slot)->view;
    return (a->op == b->op && a->slot == b->slot) ||
           (self->tape->ops.items[a->op]->kind == KIND_MAP && self->tape->ops.items[b->op]->kind == KIND_MAP);
}

/* Whether the plan's signature tells which part of a cat or a stack lies at a site. */
static bool is_part_known(const builder *self, int op, int site) {
    const tape_op *own = self->tape->ops.items[op];
    const nest_site *at = &self->made->sites.items[site];
    return own->kind == KIND_JOIN && own->args->kind == MOTH_KIND_TENSORS && !at->is_shifted &&
           at->at.axis[__builtin_ctz(own->dims)] < 0;
}

static int site_for(builder *self, site_step step, int parent, int op, int slot) {
    nest_site *all = self->made->sites.items,
              wanted = {step, parent >= 0 && all[parent].is_shifted, parent, op, slot};
    op_kind kind = self->tape->ops.items[op]->kind;
    site_find_place(&wanted, all, self->tape);
    wanted.is_shifted |= step == STEP_SLOT && kind == KIND_JOIN && !is_part_known(self, op, parent);
    if (step == STEP_SLOT && (kind == KIND_MAP || kind == KIND_LONG_FOLD) &&
        places_equal(&wanted.at, &all[parent].at))
        return parent;
    for (int i = 0; i < self->made->sites.count; i++) {
        if (are_one(self, &all[i], &wanted))
            return i;
    }
    nest_site *added = LIST_ADD(self->made->sites);
    if (added)
        *added = wanted;
    return fails(self, added, self->made->sites.count) ? 0 : self->made->sites.count - 1;
}

/* ---- Instances ---- */

static int instance_for(builder *self, int op, int site) {
    int *newest = &self->tape->ops.items[op]->instance;
    for (int i = *newest; i >= 0; i = self->instances.items[i].other) {
        if (self->instances.items[i].site == site)
            return i;
    }
    bool has_room =
        ARRAY_RESERVE(self->instances.items, self->instances.capacity, self->instances.count + 1) &&
        ARRAY_RESERVE(self->made->ops.items, self->made->ops.capacity, self->instances.count + 1);
    if (fails(self, has_room, self->instances.count))
        return 0;
    self->instances.items[self->instances.count] =
        (instance){site, *newest, .instances = {-1, -1, -1, -1}, {-1, -1, -1, -1}};
    self->waiting++;
    return *newest = self->instances.count++;
}

static void ask_for_slots(builder *self, int op, int index) {
    int outer = self->instances.items[index].site;
    bool is_chosen = is_part_known(self, op, outer);
    for (int slot = 0; slot < slot_count(self->tape, op); slot++) {
        const tape_access *access = slot_access(self->tape, op, slot);
        placement at;
        if (access && is_chosen)
            place_slot(&at, &self->made->sites.items[outer].at, self->tape, op, slot);
        if (!access || (is_chosen && at.high[0] == 0))
            continue;
        int site = self->instances.items[index].sites[slot] = site_for(self, STEP_SLOT, outer, op, slot);
        if (access->source < 0)
            continue;
        if (access->view != target_of(self->tape, access->source)->view)
            site = site_for(self, STEP_VIEW, site, op, slot);
        int found = instance_for(self, access->source, site);
        self->instances.items[index].instances[slot] = found;
    }
}

/* Lists the ops that have instances, from the last. Their instances are kept in the tape. */
static void ask_for_all(builder *self, int last) {
    for (int op = last; self->waiting > 0; op--) {
        int newest = self->tape->ops.items[op]->instance;
        if (newest >= 0)
            self->made->ops.items[self->made->ops.count++] = op;
        for (int i = newest; i >= 0; i = self->instances.items[i].other, self->waiting--) {
            if (!fails(self, true, 0))
                ask_for_slots(self, op, i);
        }
    }
}

/* ---- Nodes ---- */

static int add_node(builder *self, nest_node node) {
    nest *into = &self->made->public;
    if (fails(self, ARRAY_RESERVE(into->nodes, self->made->node_capacity, into->node_count + 1),
              into->node_count + 1))
        return 0;
    into->nodes[into->node_count] = node;
    return into->node_count++;
}

static int add_stream(builder *self, stream_source source) {
    planned_nest *made = self->made;
    bool has_room = ARRAY_RESERVE(made->public.streams, made->stream_capacity, made->sources.count + 1) &&
                    ARRAY_RESERVE(made->sources.items, made->sources.capacity, made->sources.count + 1);
    if (fails(self, has_room, 0))
        return 0;
    made->public.streams[made->sources.count] = (nest_stream){.dtype = MOTH_FLOAT32, .index = -1};
    made->sources.items[made->sources.count++] = source;
    return made->public.stream_count++;
}

/* The leaf that loads a view at a site, or -1. */
static int find_load(const builder *self, int view, int site) {
    const stream_source *all = self->made->sources.items;
    for (int i = 0; i < self->made->sources.count; i++) {
        if (all[i].site == site && all[i].slot >= 0 &&
            self->tape->ops.items[all[i].op]->kind != KIND_GATHER &&
            stream_access(&all[i], self->tape)->view == view)
            return all[i].node;
    }
    return -1;
}

static int add_load(builder *self, int op, int slot, int site) {
    stream_source source = {op, slot, site, self->made->public.node_count};
    const tape_access *access = stream_access(&source, self->tape);
    nest_node leaf = {.stream = add_stream(self, source),
                      .dtype = access ? access->tensor->dtype : MOTH_FLOAT32};
    return add_node(self, leaf);
}

static int add_constant(builder *self, double value) {
    return add_node(self, (nest_node){.leaf = value_of_number(value), .stream = -1});
}

static int number_for(builder *self, int op, int arg) {
    const number_source *all = self->made->numbers.items;
    for (int i = self->made->numbers.count - 1; i >= 0 && all[i].op == op; i--) {
        if (all[i].arg == arg)
            return all[i].node;
    }
    const moth_value *value = &self->tape->ops.items[op]->args[arg];
    int node = add_node(self, (nest_node){.leaf = *value, .stream = -1});
    number_source *added = LIST_ADD(self->made->numbers);
    if (added)
        *added = (number_source){node, op, arg, word_of_leaf(value)};
    return fails(self, added, 0) ? 0 : node;
}

static int slot_node(builder *self, int op, const instance *of, int slot) {
    const moth_op *own = self->tape->ops.items[op]->op;
    if (of->instances[slot] >= 0)
        return self->instances.items[of->instances[slot]].node;
    if (of->sites[slot] < 0)
        return slot_argument(own, slot) < 0 ? add_constant(self, own == op_ones)
                                            : number_for(self, op, slot_argument(own, slot));
    int found = find_load(self, slot_access(self->tape, op, slot)->view, of->sites[slot]);
    return found >= 0 ? found : add_load(self, op, slot, of->sites[slot]);
}

/* An op of the nest's own making, on nodes of one dtype. */
static int add_op(builder *self, const char *name, moth_dtype dtype, int count, const int *args) {
    nest_node node = {name, .stream = -1, dtype, dtype, count == 1 ? NEST_CONVERT : 0, count};
    memcpy(node.args, args, (size_t)count * sizeof *args);
    return add_node(self, node);
}

static int map_node(builder *self, int op, const instance *of) {
    const tape_op *own = self->tape->ops.items[op];
    nest_node node = {(own->op->functional ? own->op->functional : own->op)->name,
                      .stream = -1,
                      target_of(self->tape, op)->tensor->dtype,
                      own->promoted,
                      own->op->tags & COPIES ? NEST_CONVERT : 0,
                      slot_count(self->tape, op)};
    for (int slot = 0; slot < node.count; slot++)
        node.args[slot] = slot_node(self, op, of, slot);
    return add_node(self, node);
}

/* Each part is chosen where its range says so. */
static int join_node(builder *self, int op, const instance *of) {
    const tape_op *own = self->tape->ops.items[op];
    moth_dtype dtype = target_of(self->tape, op)->tensor->dtype;
    int rest = -1;
    if (own->args->kind == MOTH_KIND_TENSOR)
        rest = own->args[3].kind == MOTH_KIND_NONE ? add_constant(self, 0) : number_for(self, op, 3);
    for (int slot = slot_count(self->tape, op) - 1; slot >= 0; slot--) {
        if (of->sites[slot] < 0)
            continue;
        int part = slot_node(self, op, of, slot);
        rest = rest < 0 || !own->dims
                   ? part
                   : add_op(self, "where", dtype, 3,
                            (int[]){add_load(self, op, SLOT_RANGE, of->sites[slot]), part, rest});
    }
    return rest;
}

static nest_fold fold_of(const moth_op *op) {
    return strcmp(op->name, "amax") == 0 ? NEST_MAX : strcmp(op->name, "amin") == 0 ? NEST_MIN : NEST_SUM;
}

static int add_folded(builder *self, int op, int total, int term) {
    static const char *const names[] = {[NEST_SUM] = "add", [NEST_MAX] = "maximum", [NEST_MIN] = "minimum"};
    nest_fold fold = fold_of(self->tape->ops.items[op]->op);
    int args[] = {total, term, fold == NEST_SUM && total >= 0 ? add_constant(self, 1) : 0};
    moth_dtype dtype = target_of(self->tape, op)->tensor->dtype;
    return total < 0 ? term : add_op(self, names[fold], dtype, fold == NEST_SUM ? 3 : 2, args);
}

static bool is_mean(const builder *self, int op) {
    return strcmp(self->tape->ops.items[op]->op->name, "mean") == 0;
}

/* A sum starts from 0, so that it is never -0. A square is not -0 in any case. */
static int short_fold_node(builder *self, int op, const instance *of) {
    int source = slot_access(self->tape, op, 0)->source, count = slot_count(self->tape, op);
    bool is_square = source >= 0 && strcmp(self->tape->ops.items[source]->op->name, "square") == 0;
    int total = fold_of(self->tape->ops.items[op]->op) == NEST_SUM && !is_square ? add_constant(self, 0) : -1;
    for (int slot = 0; slot < count; slot++)
        total = add_folded(self, op, total, slot_node(self, op, of, slot));
    if (!is_mean(self, op))
        return total;
    return add_op(self, "div", target_of(self->tape, op)->tensor->dtype, 2,
                  (int[]){total, add_constant(self, count)});
}

static int gather_node(builder *self, int op, const instance *of) {
    int index = add_stream(self, (stream_source){op, 1, of->sites[1], -1}),
        node = add_load(self, op, 0, of->sites[0]);
    if (!fails(self, true, 0))
        self->made->public.streams[index + 1].index = index;
    return node;
}

static int node_for(builder *self, int op, const instance *of) {
    switch (self->tape->ops.items[op]->kind) {
    case KIND_MAP:
        return map_node(self, op, of);
    case KIND_JOIN:
        return join_node(self, op, of);
    case KIND_GATHER:
        return gather_node(self, op, of);
    case KIND_SHORT_FOLD:
        return short_fold_node(self, op, of);
    default:
        return slot_node(self, op, of, 0);
    }
}

/* ---- Stores ---- */

static int component_count(const builder *self, int op) {
    return self->made->is_unrolled ? (int)tail_size(loop_tensor(self->tape, op)) : 1;
}

static int whole_site(builder *self, int op, int component) {
    return site_for(self, STEP_WHOLE, -1, op, self->made->is_unrolled ? component : -1);
}

static void add_store(builder *self, int op, int site, int node) {
    const tape_op *own = self->tape->ops.items[op];
    const tape_access *target = target_of(self->tape, op);
    nest *into = &self->made->public;
    bool folds = own->kind == KIND_LONG_FOLD;
    moth_dtype dtype = folds && target->tensor->dtype == MOTH_INT64 ? MOTH_FLOAT32 : target->tensor->dtype;
    if (!fails(self, true, 0) && (!into->nodes[node].name || (folds && into->nodes[node].dtype != dtype)))
        node = add_op(self, "copy", dtype, 1, &node);
    int stream = add_stream(self, (stream_source){op, SLOT_TARGET, site, -1});
    if (fails(self, ARRAY_RESERVE(into->stores, self->made->store_capacity, into->store_count + 1), 0))
        return;
    into->stores[into->store_count++] =
        (nest_store){node, stream, folds ? fold_of(own->op) : NEST_EACH, 1 + (folds && is_mean(self, op)),
                     find_load(self, target->view, site)};
    if (folds) {
        into->folds_pairs |= own->folds_pairs;
        into->reduced |= place_axes(&self->made->sites.items[site].at, own->dims);
    }
}

/* A reduction that takes the tail away too folds its components first. */
static void add_stores(builder *self, int op) {
    const tape_op *own = self->tape->ops.items[op];
    int count = component_count(self, op), total = -1;
    bool folds_tail = own->kind == KIND_LONG_FOLD && count > 1 && own->dims & tail_bit(own->args->tensor);
    for (int component = 0; component < count && !fails(self, true, 0); component++) {
        int site = whole_site(self, op, component),
            node = self->instances.items[instance_for(self, op, site)].node;
        total = folds_tail ? add_folded(self, op, total, node) : node;
        if (!folds_tail || component == count - 1)
            add_store(self, op, site, total);
    }
}

static void build(builder *self, const int *stored, int count) {
    planned_nest *made = self->made;
    for (int i = 0; i < count; i++) {
        for (int component = 0; component < component_count(self, stored[i]); component++)
            instance_for(self, stored[i], whole_site(self, stored[i], component));
    }
    ask_for_all(self, stored[count - 1]);
    for (int low = 0, high = made->ops.count - 1; low < high; low++, high--) {
        int op = made->ops.items[low];
        made->ops.items[low] = made->ops.items[high];
        made->ops.items[high] = op;
    }
    for (int k = 0; k < made->ops.count && !fails(self, true, 0); k++) {
        int op = made->ops.items[k];
        for (int i = self->tape->ops.items[op]->instance; i >= 0; i = self->instances.items[i].other)
            self->instances.items[i].node = node_for(self, op, &self->instances.items[i]);
    }
    for (int i = 0; i < count; i++)
        add_stores(self, stored[i]);
    for (int k = 0; k < made->ops.count; k++)
        self->tape->ops.items[made->ops.items[k]]->instance = -1;
}

bool planned_nest_build(tape *recorded, const int *stored, int count, bool is_unrolled, planned_nest **made) {
    const nest_backend *backend = nest_kernel_of(recorded->ops.items[*stored]->device)->data;
    builder self = {recorded, *made = moth_calloc(1, sizeof **made), .most_nodes = backend->most_nodes};
    if (!self.made)
        return false;
    self.made->is_unrolled = is_unrolled;
    self.made->public.repeats = recorded->is_repeated;
    self.has_failed =
        !ARRAY_RESERVE(self.instances.items, self.instances.capacity, count) || !self.instances.items;
    if (!self.has_failed)
        build(&self, stored, count);
    moth_free(self.instances.items);
    if (!fails(&self, true, 0))
        planned_nest_bind(self.made, recorded);
    if (fails(&self, true, 0) || !backend->accept(&self.made->public)) {
        planned_nest_free(self.made);
        *made = NULL;
    }
    return !self.has_failed;
}
