/* Index arithmetic: where the elements of a tensor lie in the index space of a nest, and so where those of an
 * op's operands do, and those of the tensor that a view was taken of.
 *
 * A tensor's **tail** is its last dimension of 2 to 4 elements, if it has one. Its other dimensions of more
 * than one element are its **long** ones. Those are the axes of a nest. The tail is either one more axis, or
 * else is unrolled, and each **component** has a place of its own. */
#ifndef MOTH_PLACEMENT_H
#define MOTH_PLACEMENT_H

#include "tape.h"

enum { LONGEST_TAIL = 4 };

/* In place of an axis: the index is `start`; or it is 0, as the tensor has one element there. */
enum { FIXED_INDEX = -1, NO_INDEX = -2 };

/* The index in dimension d is start[d] + step[d] * (the index along axis[d]). */
typedef struct placement {
    int ndim;
    bool is_ranged; /* it lies inside the tensor only from `low` to under `high`, which are by axis */
    int8_t axis[MOTH_MAX_DIMS];
    int64_t start[MOTH_MAX_DIMS], step[MOTH_MAX_DIMS];
    int64_t low[MOTH_MAX_DIMS], high[MOTH_MAX_DIMS];
} placement;

/* How a view lies in a contiguous tensor. By dimension of that: which of the view's runs along it, or -1. */
typedef struct view_map {
    bool is_whole; /* it has all of each dimension that is longer than a tail */
    int8_t dim[MOTH_MAX_DIMS];
    int64_t start[MOTH_MAX_DIMS], step[MOTH_MAX_DIMS];
} view_map;

/* The tail's dimension, or -1. */
static inline int tail_of(const moth_tensor *x) {
    int d = x->ndim - 1;
    while (d >= 0 && (x->shape[d] < 2 || x->shape[d] > LONGEST_TAIL))
        d--;
    return d;
}

/* The tail's dimension as a bit, or 0. */
static inline unsigned tail_bit(const moth_tensor *x) {
    int tail = tail_of(x);
    return tail < 0 || tail >= MOTH_MAX_DIMS ? 0 : 1U << tail;
}

static inline int64_t tail_size(const moth_tensor *x) {
    return tail_of(x) < 0 ? 1 : x->shape[tail_of(x)];
}

/* Lists the sizes of the long dimensions, and gives their count. */
int long_sizes(const moth_tensor *x, int64_t *sizes);

/* The place of a tensor whose long dimensions are the axes. With a component of -1, its tail is the next
 * axis. */
void place_whole(placement *self, const moth_tensor *x, int component);

/* Whether a place is that of place_whole, for `axes` axes, but perhaps for its tail. */
bool place_is_whole(const placement *self, const moth_tensor *x, int axes);

/* The axes along which some dimensions run. Both have a bit for each. */
unsigned place_axes(const placement *at, unsigned dims);

bool places_equal(const placement *a, const placement *b);

/* An op's value is made of **slots**: its arguments, the terms of a short reduction or the parts of a join.
 */
int slot_count(const tape *recorded, int op);

/* The tensor in a slot, or NULL. */
tape_access *slot_access(const tape *recorded, int op, int slot);

/* The argument that is in a slot of a pointwise op, or -1 for a fill's constant. */
int slot_argument(const moth_op *op, int slot);

/* The tensor whose shape an op loops over: its result, or what it reduces along a long dimension. */
const moth_tensor *loop_tensor(const tape *recorded, int op);

/* The dimensions of its result along which a join shifts its parts. */
unsigned joined_dims(const moth_value *args, const moth_tensor *result);

/* The place of a slot's tensor, given that of the op's loop_tensor. */
void place_slot(placement *self, const placement *outer, const tape *recorded, int op, int slot);

/* Gives false unless each dimension of the view runs along one of the tensor's own. */
bool view_map_find(view_map *self, const moth_tensor *whole, const moth_tensor *view);

/* The place of a tensor, given that of its view. */
void place_through(placement *self, const placement *of_view, const view_map *map, const moth_tensor *whole);

#endif
