/* Choosing a plan's kernels. Going forward, each op joins the latest **group** of its domain, or starts one.
 * Its operands are then values of that group, or are loaded, or are **inlined**: computed again where they
 * are needed, which is how a nest goes through views, pads and broadcasts. Going back, a group becomes a
 * kernel that stores what later kernels load, and what the script needs. A group that has nothing to store is
 * gone. The ops of a layer (layers.h) join no group: its last stands for them all. */
#include "layers.h"

enum {
    CHEAP = 4, /* the greatest cost of what is inlined although storing it would take little memory */
    MOST_INLININGS = 16 /* of one op, in as many kernels */
};

typedef struct group {
    int cost;
    int64_t tail; /* of its ops */
    unsigned reduced;
    bool is_unrolled, writes_in_place;
    int first_member, member_count;
} group;

typedef struct scheduler {
    tape *tape;
    plan *plan;
    int shrinking; /* by how many halvings the nests are smaller than the backend allows */
    int group_count, visit;
    group *groups;
    int *latest;  /* by domain: a group, or -1 */
    int *members; /* the ops, group by group; before that, the ops of a tree */
} scheduler;

static int later(int a, int b) {
    return a > b ? a : b;
}

static int most_cost(const scheduler *self, int op) {
    const nest_backend *backend = nest_kernel_of(self->tape->ops.items[op]->device)->data;
    return backend->most_nodes / 3 >> self->shrinking;
}

/* ---- What has been done to memory ---- */

/* The last op so far that has written any of a view's elements, or -1. Raises `*kernel` to the last that has.
 */
static int last_writer(const tape *recorded, const tape_access *access, int *kernel) {
    const tape_view *views = recorded->views.items;
    int writer = -1;
    for (int i = buffer_of(recorded, access)->newest_view; i >= 0; i = views[i].earlier) {
        if (views[i].writer >= 0 && views_overlap(recorded, i, access->view)) {
            writer = later(writer, views[i].writer);
            *kernel = later(*kernel, views[i].last_write);
        }
    }
    return writer;
}

/* The first kernel that may write a view. One pass may read and write an element only where the loop is. */
static int first_to_write(const tape *recorded, const tape_access *target) {
    const tape_view *views = recorded->views.items;
    int first = 0;
    for (int i = buffer_of(recorded, target)->newest_view; i >= 0; i = views[i].earlier) {
        int last = later(views[i].last_read, views[i].last_write);
        if (later(last, views[i].last_far_read) >= 0 && views_overlap(recorded, i, target->view))
            first = later(first, later(last + (i != target->view), views[i].last_far_read + 1));
    }
    return first;
}

static void raise_to(int *last, int kernel) {
    *last = later(*last, kernel);
}

/* ---- Inlining ---- */

/* An op and all that a nest computes for it, which is in the scheduler's `members`. */
typedef struct tree {
    int count, cost;
    int first_kernel; /* that can load all its leaves; or -1 if one has been overwritten */
    bool has_loads, has_tails;
} tree;

static int cost_of(const tape_op *own) {
    static const char cheap[] =
        " add sub mul neg abs square relu where clamp maximum minimum lt le gt ge eq ne ";
    const char *name = (own->op->functional ? own->op->functional : own->op)->name,
               *found = strstr(cheap, name);
    if (own->kind != KIND_MAP || own->op->tags & COPIES)
        return own->kind == KIND_JOIN ? own->access_count - 1 : own->kind == KIND_MAP ? 0 : 2;
    return found && found[-1] == ' ' && found[strlen(name)] == ' ' ? 1 : CHEAP + 1;
}

/* For op `user`, which must not write what the tree loads. With a `user` of -1, it has no limits. */
static tree tree_of(scheduler *self, int root, int user, int most) {
    tape *recorded = self->tape;
    const tape_access *target = user >= 0 ? target_of(recorded, user) : NULL;
    tree found = {1};
    self->members[0] = root;
    recorded->ops.items[root]->seen_by = ++self->visit;
    for (int i = 0; i < found.count && found.first_kernel >= 0; i++) {
        int op = self->members[i], kernel = -1;
        const tape_op *own = recorded->ops.items[op];
        found.cost += cost_of(own);
        found.has_tails |= own->kind == KIND_SHORT_FOLD;
        bool fails = target && (found.cost > most || found.count > 4 * most + 1 ||
                                (found.cost && own->inlinings >= MOST_INLININGS));
        for (int slot = 0; slot < slot_count(recorded, op); slot++) {
            const tape_access *access = slot_access(recorded, op, slot);
            if (access && access->source < 0) {
                found.has_loads = true;
                fails |= target && (last_writer(recorded, access, &kernel) >= op ||
                                    (buffer_of(recorded, access) == buffer_of(recorded, target) &&
                                     views_overlap(recorded, access->view, target->view)));
            } else if (access && recorded->ops.items[access->source]->seen_by != self->visit) {
                recorded->ops.items[access->source]->seen_by = self->visit;
                self->members[found.count++] = access->source;
            }
        }
        found.first_kernel = fails ? -1 : later(found.first_kernel, kernel + 1);
    }
    return found;
}

static void note_inlined(scheduler *self, int root, int kernel) {
    tape *recorded = self->tape;
    tree found = tree_of(self, root, -1, 0);
    self->groups[kernel].is_unrolled |= found.has_tails;
    for (int i = 0; i < found.count; i++) {
        tape_op *own = recorded->ops.items[self->members[i]];
        self->groups[kernel].cost += own->inlined_in != kernel;
        own->inlinings += own->inlined_in != kernel;
        own->inlined_in = kernel;
        for (int slot = 0; slot < slot_count(recorded, self->members[i]); slot++) {
            const tape_access *access = slot_access(recorded, self->members[i], slot);
            if (access && access->source < 0)
                raise_to(&recorded->views.items[access->view].last_far_read, kernel);
        }
    }
}

/* ---- Placing an op ---- */

/* The ways to get an operand. */
typedef struct operand {
    int source;       /* an op that a nest could compute it by, or -1 */
    bool is_near;     /* the loop reads it where it is */
    bool is_in_step;  /* the source loops over the same elements in the same order */
    int first_load;   /* the first kernel that can load it */
    int first_inline; /* the first that can inline it, or -1 */
} operand;

static operand look_at(scheduler *self, int op, int slot) {
    tape *recorded = self->tape;
    const tape_op *own = recorded->ops.items[op];
    const tape_access *access = slot_access(recorded, op, slot);
    const moth_tensor *looped = loop_tensor(recorded, op);
    int axes = long_sizes(looped, (int64_t[MOTH_MAX_DIMS]){0}), written = -1;
    int source = last_writer(recorded, access, &written);
    placement outer, at, of_source;
    place_whole(&outer, looped, 0);
    place_slot(&at, &outer, recorded, op, slot);
    if (own->args->kind == MOTH_KIND_TENSORS && own->dims == tail_bit(looped))
        at.is_ranged = false;
    operand found = {-1, own->kind != KIND_GATHER && place_is_whole(&at, access->tensor, axes), false,
                     written + 1, -1};
    const tape_op *maker = source >= 0 ? recorded->ops.items[source] : NULL;
    if (!maker || own->kind == KIND_GATHER || maker->kind == KIND_ALONE || maker->kind == KIND_LONG_FOLD ||
        maker->device != own->device || (access->tensor->ndim == 0 && looped->ndim > 0))
        return found;
    const tape_access *made = target_of(recorded, source);
    const tape_buffer *buffer = buffer_of(recorded, access);
    bool is_whole = buffer->maker >= 0 && made->view == buffer->first_view;
    view_map map = {.is_whole = true};
    if (made->view == access->view)
        of_source = at;
    else if (is_whole && view_map_find(&map, made->tensor, access->tensor))
        place_through(&of_source, &at, &map, made->tensor);
    else
        return found;
    found.source = source;
    found.is_in_step =
        maker->domain == own->domain && map.is_whole && place_is_whole(&of_source, made->tensor, axes);
    if (buffer->maker < 0)
        return found;
    bool is_large = maker->is_expanded && map.is_whole && !at.is_ranged && !is_stored(buffer);
    tree all = tree_of(self, source, op, is_large ? most_cost(self, op) : CHEAP >> self->shrinking);
    if (!all.has_loads || (place_axes(&of_source, ~0U) == (1U << axes) - 1 && !is_stored(buffer)))
        found.first_inline = all.first_kernel;
    return found;
}

static bool is_in_group(const scheduler *self, const operand *each, int kernel) {
    return each->is_in_step && self->tape->ops.items[each->source]->kernel == kernel;
}

/* The axes that an op reduces, and a bit after those for `folds_pairs`. */
static unsigned reduced_axes(const tape *recorded, int op) {
    const tape_op *own = recorded->ops.items[op];
    placement at;
    place_whole(&at, loop_tensor(recorded, op), 0);
    return own->kind == KIND_LONG_FOLD
               ? place_axes(&at, own->dims) | (unsigned)own->folds_pairs << MOTH_MAX_DIMS
               : 0;
}

static bool writes_in_place(const tape *recorded, int op) {
    const tape_op *own = recorded->ops.items[op];
    const tape_buffer *buffer = buffer_of(recorded, target_of(recorded, op));
    return own->op->in_place && (!own->is_expanded || is_stored(buffer));
}

static bool may_join(const scheduler *self, int op, const operand *operands, int kernel) {
    const tape *recorded = self->tape;
    if (kernel < first_to_write(recorded, target_of(recorded, op)))
        return false;
    const group *into = &self->groups[kernel];
    unsigned reduced = reduced_axes(recorded, op);
    bool may = into->cost < most_cost(self, op) &&
               !(reduced && (into->writes_in_place || (into->reduced && into->reduced != reduced))) &&
               !(into->reduced && writes_in_place(recorded, op));
    for (const operand *each = operands; may && each < operands + slot_count(recorded, op); each++)
        may = is_in_group(self, each, kernel) || kernel >= each->first_load ||
              (each->first_inline >= 0 && kernel >= each->first_inline);
    return may;
}

static int place_in_nest(scheduler *self, int op) {
    tape *recorded = self->tape;
    const tape_op *own = recorded->ops.items[op];
    operand operands[NEST_ARGS] = {0};
    for (int slot = 0; slot < slot_count(recorded, op); slot++)
        operands[slot] =
            slot_access(recorded, op, slot) ? look_at(self, op, slot) : (operand){-1, .first_inline = -1};
    int kernel = self->latest[own->domain];
    int64_t tail = tail_size(loop_tensor(recorded, op));
    if (!may_join(self, op, operands, kernel))
        self->groups[kernel = self->latest[own->domain] = self->group_count++] = (group){.tail = tail};
    group *into = &self->groups[kernel];
    into->cost++;
    into->reduced |= reduced_axes(recorded, op);
    into->writes_in_place |= writes_in_place(recorded, op);
    into->is_unrolled |= tail != into->tail || own->kind >= KIND_SHORT_FOLD ||
                         (own->kind == KIND_JOIN && own->dims & tail_bit(loop_tensor(recorded, op)));
    for (int slot = 0; slot < slot_count(recorded, op); slot++) {
        tape_access *access = slot_access(recorded, op, slot);
        const operand *each = &operands[slot];
        if (!access)
            continue;
        tape_view *view = &recorded->views.items[access->view];
        if (is_in_group(self, each, kernel)) {
            access->source = each->source;
            into->is_unrolled |= access->view != target_of(recorded, each->source)->view;
        } else if (each->first_inline >= 0 && kernel >= each->first_inline) {
            note_inlined(self, access->source = each->source, kernel);
        } else {
            raise_to(each->is_near ? &view->last_read : &view->last_far_read, kernel);
        }
    }
    return kernel;
}

static void note_accesses(tape *recorded, int op, int kernel) {
    FOR_EACH_ACCESS(each, recorded, op) {
        tape_view *view = &recorded->views.items[each->view];
        if (each->writes) {
            view->writer = op;
            raise_to(&view->last_write, kernel);
        } else if (recorded->ops.items[op]->kind == KIND_ALONE) {
            raise_to(&view->last_read, kernel);
        }
    }
}

static void place_op(scheduler *self, int op) {
    tape *recorded = self->tape;
    tape_op *own = recorded->ops.items[op];
    if (own->kind == KIND_ALONE)
        self->groups[own->kernel = self->group_count++] = (group){0};
    else
        own->kernel = place_in_nest(self, op);
    self->groups[own->kernel].member_count++;
    int members[1 + LAYER_STEPS] = {op},
                    count = own->last_step == op ? layers_members(recorded, op, members) : 1;
    for (int i = 0; i < count; i++)
        note_accesses(recorded, members[i], own->kernel);
}

static void forget_groups(scheduler *self) {
    tape *recorded = self->tape;
    self->group_count = self->visit = 0;
    for (int i = 0; i < recorded->ops.count; i++) {
        tape_op *own = recorded->ops.items[i];
        own->seen_by = own->inlinings = 0;
        own->inlined_in = own->instance = self->latest[i] = -1;
    }
    for (int i = 0; i < recorded->accesses.count; i++)
        recorded->accesses.items[i].source = -1;
    for (tape_view *each = recorded->views.items; each < recorded->views.items + recorded->views.count;
         each++)
        each->writer = each->last_read = each->last_far_read = each->last_write = each->stored_by = -1;
    for (int i = 0; i < recorded->buffers.count; i++) {
        recorded->buffers.items[i].is_needed = is_stored(&recorded->buffers.items[i]);
        self->plan->last_kernels[i] = -1;
    }
}

static void form_groups(scheduler *self) {
    const tape *recorded = self->tape;
    forget_groups(self);
    for (int i = 0; i < recorded->ops.count; i++)
        place_op(self, i);
    for (int g = 0, end = 0; g < self->group_count; g++)
        self->groups[g].first_member = end += self->groups[g].member_count;
    for (int i = recorded->ops.count - 1; i >= 0; i--)
        self->members[--self->groups[recorded->ops.items[i]->kernel].first_member] = i;
}

/* ---- From groups to kernels ---- */

typedef enum outcome { DONE, DECLINED, NO_MEMORY } outcome;

static bool list(scheduler *self, int item) {
    int *added = LIST_ADD(self->plan->lists);
    if (added)
        *added = item;
    return added;
}

static bool list_access(scheduler *self, const tape_access *access, bool is_read) {
    buffer_of(self->tape, access)->is_needed |= is_read;
    return list(self, (int)(access - self->tape->accesses.items));
}

/* The step of a loop also runs what only draws or checks. */
static bool is_live(const tape *recorded, int op) {
    bool live = recorded->is_repeated &&
                recorded->ops.items[op]->op->tags & (TAG_RANDOM | TAG_SIDE_EFFECTS | CHECKS_ELEMENTS);
    FOR_EACH_ACCESS(each, recorded, op)
    live |= each->writes && buffer_of(recorded, each)->is_needed;
    return live && recorded->ops.items[op]->last_step <= op;
}

/* Moves the members that must be stored to the group's end, and counts them. Nothing then needs what an op
 * overwrites as a whole. */
static int choose_stored(scheduler *self, int index) {
    tape *recorded = self->tape;
    int *members = self->members + self->groups[index].first_member, count = self->groups[index].member_count,
        stored = 0;
    for (int i = count - 1; i >= 0; i--) {
        int op = members[i];
        if (!is_live(recorded, op))
            continue;
        if (recorded->ops.items[op]->kind != KIND_ALONE) {
            const tape_access *target = target_of(recorded, op);
            tape_buffer *buffer = buffer_of(recorded, target);
            if (recorded->views.items[target->view].stored_by == index)
                continue;
            recorded->views.items[target->view].stored_by = index;
            buffer->is_needed = buffer->maker < 0 || target->view != buffer->first_view;
        }
        members[count - ++stored] = op;
    }
    return stored;
}

/* An op that is alone runs best by its own kernel. But a reduction has the same bits whatever joins it, and
 * the step of a loop binds a nest only once. */
static bool runs_alone(const tape *recorded, const int *stored, int count) {
    op_kind kind = recorded->ops.items[*stored]->kind;
    bool is_alone = count == 1 && kind < KIND_SHORT_FOLD && !recorded->is_repeated;
    FOR_EACH_ACCESS(each, recorded, *stored)
    is_alone &= each->source < 0;
    return is_alone || kind == KIND_ALONE;
}

static bool list_layer(scheduler *self, plan_kernel *kernel, int last) {
    int members[1 + LAYER_STEPS];
    bool has_room = kernel->is_layer = true;
    kernel->op_count = layers_members(self->tape, last, members);
    for (int i = 0; i < kernel->op_count; i++)
        has_room &= list(self, members[i]);
    for (int i = 0; i < kernel->op_count; i++) {
        FOR_EACH_ACCESS(each, self->tape, members[i])
        has_room &= layer_computes(self->tape, *members, each) || list_access(self, each, true);
    }
    return has_room && list_access(self, target_of(self->tape, last), false);
}

static outcome add_kernel(scheduler *self, const int *stored, int count, bool is_unrolled) {
    tape *recorded = self->tape;
    plan_kernel *kernel = LIST_ADD(self->plan->kernels);
    if (!kernel)
        return NO_MEMORY;
    *kernel = (plan_kernel){self->plan->lists.count, 1};
    bool has_room = true;
    if (recorded->ops.items[*stored]->last_step >= 0) {
        has_room = list_layer(self, kernel, *stored);
    } else if (runs_alone(recorded, stored, count)) {
        const tape_op *own = recorded->ops.items[*stored];
        has_room = list(self, *stored);
        FOR_EACH_ACCESS(each, recorded, *stored)
        has_room &= list_access(
            self, each, each->arg != AS_RESULT && !(each->writes && own->kind && own->op->tags & COPIES));
    } else {
        if (!planned_nest_build(recorded, stored, count, is_unrolled, &kernel->fused))
            return NO_MEMORY;
        const planned_nest *fused = kernel->fused;
        if (!fused)
            return DECLINED;
        kernel->op_count = fused->ops.count;
        for (int i = 0; i < fused->ops.count; i++)
            has_room &= list(self, fused->ops.items[i]);
        for (const stream_source *each = fused->sources.items;
             each < fused->sources.items + fused->sources.count; each++)
            has_room &=
                each->slot == SLOT_RANGE || list_access(self, stream_access(each, recorded), each->slot >= 0);
    }
    kernel->first_access = kernel->first_op + kernel->op_count;
    kernel->access_count = self->plan->lists.count - kernel->first_access;
    return has_room ? DONE : NO_MEMORY;
}

static void put_in_order(scheduler *self) {
    plan *made = self->plan;
    for (int low = 0, high = made->kernels.count - 1; low < high; low++, high--) {
        plan_kernel kernel = made->kernels.items[low];
        made->kernels.items[low] = made->kernels.items[high];
        made->kernels.items[high] = kernel;
    }
    for (int op = 0; op < self->tape->ops.count; op++)
        made->ops[op].is_loaded = false;
    for (int k = 0; k < made->kernels.count; k++) {
        FOR_EACH_KERNEL_ACCESS(each, made, &made->kernels.items[k], self->tape) {
            const tape_buffer *buffer = buffer_of(self->tape, each);
            made->last_kernels[buffer - self->tape->buffers.items] = k;
            if (each->writes || buffer->maker < 0 || buffer->last_write >= 0)
                continue;
            const tape_op *maker = self->tape->ops.items[buffer->maker];
            made->ops[buffer->maker].is_loaded =
                (maker->kind == KIND_ALONE || maker->kind == KIND_LONG_FOLD) && maker->layer < 0;
        }
    }
}

static outcome try_schedule(scheduler *self) {
    plan_drop_kernels(self->plan);
    form_groups(self);
    for (int g = self->group_count - 1; g >= 0; g--) {
        const group *each = &self->groups[g];
        int count = choose_stored(self, g);
        const int *stored = self->members + each->first_member + each->member_count - count;
        outcome added = count ? add_kernel(self, stored, count, each->is_unrolled) : DONE;
        if (added != DONE)
            return added;
    }
    put_in_order(self);
    return DONE;
}

/* After a nest has been declined: first the ops that the backend declines by themselves run alone, then the
 * nests get smaller, and in the end there are none. */
static bool give_way(scheduler *self, int attempt) {
    enum { LAST_ATTEMPT = 10 };
    forget_groups(self);
    self->shrinking = attempt;
    for (int op = 0; op < self->tape->ops.count; op++) {
        tape_op *own = self->tape->ops.items[op];
        planned_nest *alone = NULL;
        if (attempt == 0 && own->kind &&
            !planned_nest_build(self->tape, &op, 1, own->kind >= KIND_SHORT_FOLD, &alone))
            return false;
        if (attempt == LAST_ATTEMPT || (attempt == 0 && !alone))
            own->kind = KIND_ALONE;
        planned_nest_free(alone);
    }
    return true;
}

static bool is_stored_by(const tape *recorded, int op) {
    bool stored = false;
    FOR_EACH_ACCESS(each, recorded, op)
    stored |= each->arg == AS_RESULT && is_stored(buffer_of(recorded, each));
    return stored;
}

static bool still_serves(plan *self, const tape *recorded) {
    bool serves = self->is_scheduled;
    for (int op = 0; op < recorded->ops.count; op++) {
        serves &= self->ops[op].is_loaded || self->ops[op].was_stored == is_stored_by(recorded, op);
        self->ops[op].was_stored = is_stored_by(recorded, op);
    }
    for (int k = 0; serves && k < self->kernels.count; k++)
        serves = !self->kernels.items[k].fused ||
                 planned_nest_take_numbers(self->kernels.items[k].fused, recorded);
    return serves;
}

bool plan_schedule(plan *self, tape *recorded) {
    if (still_serves(self, recorded))
        return true;
    layers_choose(self, recorded);
    size_t count = (size_t)recorded->ops.count;
    scheduler work = {recorded, self, .groups = moth_malloc(count * (sizeof(group) + 2 * sizeof(int)))};
    outcome result = NO_MEMORY;
    if (work.groups) {
        work.latest = (int *)(work.groups + count);
        work.members = work.latest + count;
        for (int attempt = 0; (result = try_schedule(&work)) == DECLINED && give_way(&work, attempt);)
            attempt++;
    }
    moth_free(work.groups);
    return self->is_scheduled = result == DONE;
}
