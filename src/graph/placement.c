#include "placement.h"

#include "core/dtype.h"

int long_sizes(const moth_tensor *x, int64_t *sizes) {
    int count = 0, tail = tail_of(x);
    for (int d = 0; d < x->ndim; d++) {
        if (x->shape[d] > 1 && d != tail)
            sizes[count++] = x->shape[d];
    }
    return count;
}

static void set_dim(placement *self, int d, int axis, int64_t start, int64_t step) {
    self->axis[d] = (int8_t)axis;
    self->start[d] = start;
    self->step[d] = step;
}

/* A dimension of one element has index 0 only inside the range, which covers that. */
static void copy_dim(placement *self, int d, int64_t size, const placement *from, int other) {
    if (size == 1)
        set_dim(self, d, NO_INDEX, 0, 0);
    else
        set_dim(self, d, from->axis[other], from->start[other], from->step[other]);
}

static void start_like(placement *self, const placement *outer, int ndim) {
    self->ndim = ndim;
    if ((self->is_ranged = outer->is_ranged)) {
        memcpy(self->low, outer->low, sizeof self->low);
        memcpy(self->high, outer->high, sizeof self->high);
    }
}

void place_whole(placement *self, const moth_tensor *x, int component) {
    int axes = 0, tail = tail_of(x);
    self->ndim = x->ndim;
    self->is_ranged = false;
    for (int d = 0; d < x->ndim; d++) {
        bool is_long = x->shape[d] > 1 && d != tail;
        set_dim(self, d, is_long ? axes++ : NO_INDEX, 0, is_long);
    }
    if (tail >= 0)
        set_dim(self, tail, component < 0 ? axes : FIXED_INDEX, component < 0 ? 0 : component, component < 0);
}

bool place_is_whole(const placement *self, const moth_tensor *x, int axes) {
    int seen = 0, tail = tail_of(x);
    for (int d = 0; d < x->ndim; d++) {
        if (d == tail ? self->axis[d] >= 0 && self->axis[d] < axes
                      : x->shape[d] > 1 && self->axis[d] != seen++)
            return false;
    }
    return seen == axes && !self->is_ranged;
}

unsigned place_axes(const placement *at, unsigned dims) {
    unsigned axes = 0;
    for (int d = 0; d < at->ndim; d++)
        axes |= dims >> d & 1 && at->axis[d] >= 0 ? 1U << at->axis[d] : 0;
    return axes;
}

bool places_equal(const placement *a, const placement *b) {
    bool equal = a->ndim == b->ndim;
    for (int d = 0; equal && d < a->ndim; d++)
        equal = a->axis[d] == b->axis[d] && a->start[d] == b->start[d] && a->step[d] == b->step[d];
    return equal;
}

/* ---- Slots ---- */

int slot_argument(const moth_op *op, int slot) {
    if (!(op->tags & COPIES))
        return slot;
    if (op->tags & TAG_FACTORY)
        return op->schema->args[1].type == TYPE_SCALAR ? 1 : -1;
    return op->in_place;
}

int slot_count(const tape *recorded, int op) {
    const tape_op *own = recorded->ops.items[op];
    switch (own->kind) {
    case KIND_MAP:
        return own->op->tags & COPIES ? 1 : own->op->schema->arg_count;
    case KIND_SHORT_FOLD:
        return own->dims ? (int)tail_size(own->args->tensor) : 1;
    case KIND_LONG_FOLD:
        return 1;
    default:
        return own->access_count - 1;
    }
}

tape_access *slot_access(const tape *recorded, int op, int slot) {
    const tape_op *own = recorded->ops.items[op];
    if (own->kind != KIND_MAP)
        return accesses_of(recorded, op) + (own->kind == KIND_SHORT_FOLD ? 0 : slot);
    int arg = slot_argument(own->op, slot);
    FOR_EACH_ACCESS(each, recorded, op) {
        if (each->arg == arg && arg >= 0)
            return each;
    }
    return NULL;
}

const moth_tensor *loop_tensor(const tape *recorded, int op) {
    const tape_op *own = recorded->ops.items[op];
    return own->kind == KIND_LONG_FOLD ? own->args->tensor : target_of(recorded, op)->tensor;
}

unsigned joined_dims(const moth_value *args, const moth_tensor *result) {
    if (args->kind == MOTH_KIND_TENSORS)
        return 1U << moth_dim_offset(args[1].integer, result->ndim);
    unsigned dims = 0;
    for (int i = 0; i < args[1].count; i++)
        dims |= (unsigned)(args[1].integers[i] != 0) << (result->ndim - 1 - i / 2);
    return dims;
}

/* The least index along an axis at which a dimension's is at least `bound`. */
static int64_t first_reaching(int64_t start, int64_t step, int64_t bound) {
    return start >= bound ? 0 : (bound - start + step - 1) / step;
}

/* Limits the range to where dimension `d` of `outer` lies within `size` elements from `offset`. */
static void limit(placement *self, const placement *outer, int d, int64_t offset, int64_t size) {
    for (int axis = 0; !self->is_ranged && axis < MOTH_MAX_DIMS; axis++) {
        self->low[axis] = 0;
        self->high[axis] = INT64_MAX;
    }
    self->is_ranged = true;
    int axis = (int)outer->axis[d];
    if (axis < 0) {
        if (outer->start[d] < offset || outer->start[d] >= offset + size)
            self->high[0] = 0;
        return;
    }
    int64_t low = first_reaching(outer->start[d], outer->step[d], offset),
            high = first_reaching(outer->start[d], outer->step[d], offset + size);
    self->low[axis] = low > self->low[axis] ? low : self->low[axis];
    self->high[axis] = high < self->high[axis] ? high : self->high[axis];
}

/* Where part `slot` of a pad, a cat or a stack starts along dimension `d` of the result. */
static int64_t offset_of_part(const tape_op *own, int ndim, int slot, int d) {
    if (own->args->kind == MOTH_KIND_TENSOR)
        return own->args[1].integers[2 * (ptrdiff_t)(ndim - 1 - d)];
    int64_t offset = 0;
    for (int i = 0; i < slot; i++)
        offset += own->args->tensors[i]->ndim < ndim ? 1 : own->args->tensors[i]->shape[d];
    return offset;
}

static void place_part(placement *self, const placement *outer, const tape_op *own, const moth_tensor *x,
                       int slot) {
    for (int d = 0, inner = 0; d < outer->ndim; d++) {
        bool is_joined = own->dims >> d & 1, is_stacked = is_joined && x->ndim < outer->ndim;
        int64_t offset = is_joined ? offset_of_part(own, outer->ndim, slot, d) : 0;
        if (is_joined)
            limit(self, outer, d, offset, is_stacked ? 1 : x->shape[inner]);
        if (is_stacked)
            continue;
        copy_dim(self, inner, x->shape[inner], outer, d);
        self->start[inner] -= x->shape[inner] > 1 ? offset : 0;
        inner++;
    }
}

void place_slot(placement *self, const placement *outer, const tape *recorded, int op, int slot) {
    const tape_op *own = recorded->ops.items[op];
    const moth_tensor *x = slot_access(recorded, op, slot)->tensor;
    start_like(self, outer, x->ndim);
    if (own->kind == KIND_JOIN) {
        place_part(self, outer, own, x, slot);
    } else if (own->kind == KIND_SHORT_FOLD) {
        for (int d = 0, kept = 0; d < x->ndim; d++) {
            bool is_reduced = own->reduced >> d & 1;
            if (is_reduced && x->shape[d] > 1)
                set_dim(self, d, FIXED_INDEX, slot, 0);
            else
                copy_dim(self, d, x->shape[d], outer, kept);
            kept += !is_reduced || outer->ndim == x->ndim;
        }
    } else if (own->kind == KIND_GATHER) {
        int along = __builtin_ctz(own->dims);
        for (int d = 0; d < x->ndim; d++)
            copy_dim(self, d, slot == 0 && d == along ? 1 : x->shape[d], outer, slot == 0 ? d : along);
    } else {
        for (int d = 0; d < x->ndim; d++)
            copy_dim(self, d, x->shape[d], outer, d + outer->ndim - x->ndim);
    }
}

/* ---- Views ---- */

bool view_map_find(view_map *self, const moth_tensor *whole, const moth_tensor *view) {
    int64_t offset = (int64_t)((uintptr_t)view->data - (uintptr_t)whole->data) / dtype_size(whole->dtype);
    if (view->dtype != whole->dtype || offset < 0 || offset >= whole->numel)
        return false;
    for (int d = 0; d < whole->ndim; d++) {
        self->dim[d] = -1;
        self->step[d] = 0;
        self->start[d] = offset && whole->shape[d] > 1 ? offset / whole->strides[d] : 0;
        offset -= self->start[d] * whole->strides[d];
    }
    for (int own = 0; own < view->ndim; own++) {
        int64_t stride = view->strides[own];
        if (view->shape[own] == 1 || stride == 0)
            continue;
        int d = 0;
        while (d < whole->ndim && (whole->shape[d] == 1 || whole->strides[d] > stride))
            d++;
        if (d == whole->ndim || self->dim[d] >= 0 || stride % whole->strides[d])
            return false;
        self->dim[d] = (int8_t)own;
        self->step[d] = stride / whole->strides[d];
        if (self->start[d] + (view->shape[own] - 1) * self->step[d] >= whole->shape[d])
            return false;
    }
    self->is_whole = true;
    for (int d = 0; d < whole->ndim; d++) {
        if (whole->shape[d] > LONGEST_TAIL)
            self->is_whole &= self->dim[d] >= 0 && view->shape[self->dim[d]] == whole->shape[d];
    }
    return true;
}

void place_through(placement *self, const placement *of_view, const view_map *map, const moth_tensor *whole) {
    start_like(self, of_view, whole->ndim);
    for (int d = 0; d < whole->ndim; d++) {
        int own = (int)map->dim[d];
        if (own < 0)
            set_dim(self, d, whole->shape[d] > 1 ? FIXED_INDEX : NO_INDEX, map->start[d], 0);
        else
            set_dim(self, d, of_view->axis[own], map->start[d] + map->step[d] * of_view->start[own],
                    map->step[d] * of_view->step[own]);
    }
}
