/* Tensors and their storage, both reference-counted. A wrapper tensor has a dispatch key and no elements of
 * its own. A tensor's history is its autograd graph, which is kept in Lua. */
#ifndef MOTH_TENSOR_H
#define MOTH_TENSOR_H

#include "backend.h"
#include "base/build.h"
#include "base/pool.h"
#include "key.h"

/* Counts of elements stay exact as Lua numbers, and counts of bytes fit in 64 bits. */
#define MAX_ELEMENTS (INT64_C(1) << 53)

typedef struct storage {
    atomic_int references;
    bool borrowed : 1;
    bool picked : 1; /* a script's x[i] made it, for a 0-d tensor i; it reads like a view, so a write is
                        refused */
    bool revoked;
    atomic_bool exposed;  /* a script or the host has had a pointer into it */
    atomic_bool left;     /* its first tensor has moved to another storage, and both still exist */
    int64_t version;      /* the number of writes */
    uint32_t epochs[2];   /* the writes that autograd has recorded: in the first lineage, and in all others */
    atomic_uint lineages; /* how many times a tensor over it has been detached; see Note [Lineages] */
    uint32_t last_written;  /* the latest lineage with a recorded write */
    int64_t bytes;          /* that Moth allocated on the host */
    int64_t device_bytes;   /* or on a device */
    int64_t borrowed_bytes; /* or that were borrowed, if they have no gaps; or that it is yet to get */
    void *data;
    void (*release)(void *owner);
    void *owner;
    struct tensor *snapshots; /* those that still share it */
    struct tensor *views;     /* while it is deferred: the other tensors over it, but for the first */
    bool deferred;            /* see Note [Deferred storage] */
    bool watched;             /* autograd has noted its version; see exposure.h for the rest */
    bool saved;               /* and has kept it for a backward pass */
    bool awaits_write;        /* an in-place handler has started, and no write has been counted since */
    uint32_t verified_in;
    uint64_t fingerprint;               /* 0 for none */
    struct packed_note *_Atomic packed; /* see packed.h */
} storage;

static inline void storage_count_write(storage *self) {
    self->version++;
    self->fingerprint = 0;
    self->awaits_write = false;
}

/* Releases a reference that something other than a tensor holds. */
void storage_release(storage *self);

/* What a native wrapper's tensor holds. A Lua wrapper keeps that in the tensor's table. */
typedef struct contents {
    atomic_int references;
    moth_tensor *inner;
    moth_wrap_options own;
} contents;

typedef struct tensor {
    moth_tensor public;
    atomic_int references;
    bool requires_grad;
    bool unrecorded; /* a view of a tensor that requires grad, made where autograd did not see it */
    bool moved;      /* from the storage that it shares a block with */
    int lift;        /* with `anchor`, its place */
    uint32_t passed; /* the last recorded call that it was an argument of; see Note [Captured tensors] */
    uint32_t epoch;  /* of its storage, when its own history was last right */
    uint32_t lineage;
    int64_t offset; /* of its first element in the storage, also where there are no elements */
    storage *storage;
    pool *pool;
    key *wrapper, *anchor; /* NULL for a plain tensor, and a backend's key for one of that backend's layout */
    contents *held;        /* of a wrapper tensor: NULL unless the wrapper is native */
    struct tensor **link; /* what points to it among its storage's snapshots or views; NULL if nothing does */
    struct tensor *next;
} tensor;

static inline tensor *tensor_of(const moth_tensor *public) {
    return (tensor *)public;
}

static inline void tensor_link(tensor *self, tensor **list) {
    if ((self->next = *list))
        self->next->link = &self->next;
    *(self->link = list) = self;
}

static inline void tensor_unlink(tensor *self) {
    if ((*self->link = self->next))
        self->next->link = self->link;
    self->link = NULL;
}

/* The backend whose layout, such as sparse, a tensor has; NULL if it is strided or a wrapper tensor. */
static inline const moth_backend *tensor_layout_backend(const tensor *self) {
    return self->wrapper ? self->wrapper->backend : NULL;
}

static inline bool tensor_is_wrapped(const tensor *self) {
    return self->wrapper && !self->wrapper->backend;
}

/* Note [Lineages]. A write that autograd records changes the history of all the views of a tensor, but not of
 * one that `detach` has parted from it. So a view has the lineage of its source, and `detach` starts a new
 * one. Those after the first share a count of writes, which does not concern the ones that were detached
 * since. */
static inline uint32_t *tensor_epoch_of(const tensor *self) {
    return &self->storage->epochs[self->lineage != 0];
}

static inline void tensor_detach(tensor *self) {
    self->lineage = ++self->storage->lineages | 1U << 31;
    self->epoch = *tensor_epoch_of(self);
    self->unrecorded = false;
}

/* Whether autograd has recorded a write through another view, and so must renew this tensor's history. */
static inline bool tensor_is_outdated(const tensor *self) {
    return self->epoch != *tensor_epoch_of(self) && self->lineage <= self->storage->last_written;
}

/* Where the elements of a view lie, relative to the first one of its base. */
typedef struct layout {
    int ndim;
    int64_t offset;
    int64_t shape[MOTH_MAX_DIMS], strides[MOTH_MAX_DIMS];
} layout;

typedef struct shape_text {
    char text[MOTH_MAX_DIMS * 21 + 8];
} shape_text;

/* "2x3", for messages. */
shape_text shape_show(int ndim, const int64_t *shape);
#define SHAPE_OF(t) shape_show((t)->ndim, (t)->shape).text

/* Returns NULL and sets `numel` if a tensor can have this shape, or else the reason why not. */
const char *shape_check(int ndim, const int64_t *shape, int64_t *numel);

/* Runs shape_check, and fails with "caller: bad shape 2x-3: ...". `caller` may be empty. */
moth_status shape_validate(moth_context *context, const char *caller, int ndim, const int64_t *shape,
                           int64_t *numel);

bool tensor_has_shape(const moth_tensor *self, int ndim, const int64_t *shape);
layout tensor_layout(const moth_tensor *self);
layout layout_contiguous(int ndim, const int64_t *shape);

/* tensor_new and tensor_view take a checked shape, and return NULL if memory ran out. */
moth_tensor *tensor_new(pool *memory, const moth_device *device, moth_dtype dtype, int ndim,
                        const int64_t *shape);
moth_tensor *tensor_view(pool *memory, const moth_tensor *base, const layout *where);

/* moth_tensor_release, without a lock for the tensors of `own`, a pool whose owner this thread is. */
void tensor_release(pool *own, moth_tensor *self);

/* A wrapper tensor has no elements. It shares the versions of `inner`, or has its own if that is NULL. */
moth_tensor *tensor_wrapper(pool *memory, const moth_tensor *like, const moth_tensor *inner, key *wrapper,
                            place at);

/* Another tensor over the same elements, or of the same wrapper, that does not require grad. */
moth_tensor *tensor_alias(pool *memory, const moth_tensor *self);

/* How many elements the storage has, from the tensor's first one on. */
int64_t tensor_room(const moth_tensor *self);

/* Makes `self` contiguous with this shape, from the first element of `over`, which may be `self`. */
void tensor_rearrange(moth_tensor *self, const moth_tensor *over, int ndim, const int64_t *shape);

/* Note [Deferred storage]. The result of an op that has been recorded, and not run, has a storage without
 * elements. Its addresses count from one that no memory has, so views and tests of overlap work as ever, and
 * a stray read faults. The storage lists its tensors, to give them their addresses later. Only the recorder
 * (src/graph) makes such a storage, and only the Lua binding and a running graph ever hold one. */
// NOLINTNEXTLINE(performance-no-int-to-ptr)
#define NO_ELEMENTS ((void *)(UINT64_C(1) << 62 | UINT64_C(1) << 55))

/* Turns a new tensor without elements, as a shape rule makes on meta, into a deferred one on `device`. */
void tensor_defer(moth_tensor *self, const moth_device *device);
/* Moves the elements of a new tensor of the same size into a deferred storage. */
void storage_take_elements(storage *self, moth_tensor *from);
void storage_drop_elements(storage *self);
/* Makes a deferred storage, which has elements, an ordinary one. */
void storage_end_deferral(storage *self);

/* Whether two indices of a tensor may name the same element. */
bool tensor_overlaps_itself(const moth_tensor *self);
/* Whether the address ranges of two tensors intersect. */
bool tensors_may_overlap(const moth_tensor *a, const moth_tensor *b);
bool tensors_coincide(const moth_tensor *a, const moth_tensor *b);

#endif
