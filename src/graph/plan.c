#include "plan.h"

#include "base/array.h"

enum { MOST_PLANS = 256 };

/* ---- Signatures ---- */

static bool reserve_words(planner *self, int more) {
    return ARRAY_RESERVE(self->words.items, self->words.capacity, self->words.count + more);
}

static void put(planner *self, unsigned word) {
    self->words.items[self->words.count++] = (int32_t)word;
}

static bool have_one_domain(const moth_tensor *a, const moth_tensor *b) {
    int64_t own[MOTH_MAX_DIMS], other[MOTH_MAX_DIMS];
    if (a->device != b->device || tensor_has_shape(a, b->ndim, b->shape))
        return a->device == b->device;
    int count = long_sizes(a, own);
    return count == long_sizes(b, other) && memcmp(own, other, (size_t)count * sizeof *own) == 0;
}

/* Only the latest few are compared, so that a tape of many shapes takes linear time. */
static int domain_number(planner *self, const moth_tensor *x) {
    enum { COMPARED = 16 };
    for (int i = self->domains.count - 1; i >= 0 && i >= self->domains.count - COMPARED; i--) {
        if (have_one_domain(self->domains.items[i], x))
            return i;
    }
    self->domains.items[self->domains.count] = x;
    return self->domains.count++;
}

static bool sign_ops(planner *self, const tape *recorded) {
    int count = recorded->ops.count;
    self->words.count = self->domains.count = 0;
    if (!reserve_words(self, 1 + 6 * count + recorded->accesses.count) ||
        !ARRAY_RESERVE(self->domains.items, self->domains.capacity, count))
        return false;
    put(self, (unsigned)count << 1 | recorded->is_repeated);
    for (int i = 0; i < count; i++) {
        tape_op *each = recorded->ops.items[i];
        unsigned absent = 0;
        for (int k = 0; each->kind && k < each->op->schema->arg_count; k++)
            absent |= (unsigned)(each->args[k].kind == MOTH_KIND_NONE) << k;
        each->domain = each->kind ? domain_number(self, loop_tensor(recorded, i)) : -1;
        put(self, (unsigned)each->op->id);
        put(self, (unsigned)each->domain);
        put(self, (unsigned)each->device->backend->index << 16 | absent << 8 | each->promoted);
        put(self, each->reduced << 16 | each->dims << 8 | each->kind << 2 | each->folds_pairs << 1 |
                      each->is_expanded);
        put(self, (unsigned)each->access_count);
        put(self, (unsigned)each->layer);
        FOR_EACH_ACCESS(access, recorded, i)
        put(self, (unsigned)access->view << 7 | (unsigned)(access->arg + 1) << 1 | access->writes);
    }
    return true;
}

/* Its rank, and each size up to that of a tail. */
static unsigned shape_word(const moth_tensor *x) {
    unsigned word = (unsigned)x->ndim;
    for (int d = 0; d < x->ndim; d++)
        word |= (unsigned)(x->shape[d] > LONGEST_TAIL ? LONGEST_TAIL + 1 : x->shape[d]) << (4 + 3 * d);
    return word;
}

static void sign_view_map(planner *self, const moth_tensor *whole, const moth_tensor *view) {
    view_map map;
    bool is_found = view_map_find(&map, whole, view);
    unsigned dims = 0, positions = 0;
    for (int d = 0; is_found && d < whole->ndim; d++) {
        dims |= (unsigned)(map.dim[d] + 1) << 4 * d;
        if (whole->shape[d] <= LONGEST_TAIL)
            positions |= (unsigned)(map.start[d] << 2 | map.step[d]) << 4 * d;
    }
    put(self, is_found + (is_found && map.is_whole));
    put(self, dims);
    put(self, positions);
}

static bool sign_views(planner *self, const tape *recorded) {
    const tape_view *views = recorded->views.items;
    for (int v = 0; v < recorded->views.count; v++) {
        const tape_buffer *buffer = &recorded->buffers.items[views[v].buffer];
        if (!reserve_words(self, 6 + buffer->view_count))
            return false;
        put(self, (unsigned)views[v].buffer << 4 | views[v].tensor->dtype);
        put(self, shape_word(views[v].tensor));
        if (buffer->maker >= 0 && v != buffer->first_view)
            sign_view_map(self, views[buffer->first_view].tensor, views[v].tensor);
        for (int i = views[v].earlier; i >= 0 && (buffer->maker >= 0 || buffer->last_write >= 0);
             i = views[i].earlier) {
            if (views_overlap(recorded, i, v))
                put(self, (unsigned)i);
        }
        put(self, ~0U);
    }
    return true;
}

/* ---- The cache ---- */

static plan *plan_new(const planner *self, const tape *recorded) {
    size_t words = (size_t)self->words.count * sizeof(int32_t);
    plan *made = moth_calloc(1, sizeof *made + (size_t)recorded->ops.count * sizeof(plan_op) +
                                    (size_t)recorded->buffers.count * sizeof(int) + words);
    if (!made)
        return NULL;
    made->references = 1;
    made->last_kernels = (int *)(made->ops + recorded->ops.count);
    made->word_count = self->words.count;
    made->signature = memcpy(made->last_kernels + recorded->buffers.count, self->words.items, words);
    return made;
}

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
        if (!(found = plan_new(self, recorded)))
            return NULL;
        cache->built++;
    }
    found->older = cache->newest;
    return cache->newest = found;
}

void plan_drop_kernels(plan *self) {
    while (self->kernels.count > 0)
        planned_nest_free(self->kernels.items[--self->kernels.count].fused);
    self->lists.count = 0;
    self->is_scheduled = false;
}

void plan_release(plan *self) {
    if (--self->references > 0)
        return;
    plan_drop_kernels(self);
    moth_free(self->kernels.items);
    moth_free(self->lists.items);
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
    moth_free(self->domains.items);
}
