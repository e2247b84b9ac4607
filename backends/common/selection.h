/* The elements that an op selects by index tensors, for all backends. A kernel turns a selection into a table
 * of offsets, one for each run of adjacent elements, and so checks every index before it writes anything. */
#ifndef MOTH_SELECTION_H
#define MOTH_SELECTION_H

#include "moth.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct index_tensor {
    const moth_tensor *tensor;
    int dim;                        /* of x */
    int64_t strides[MOTH_MAX_DIMS]; /* along the selection's dimensions */
} index_tensor;

typedef struct selection {
    const moth_tensor *x;
    int ndim, index_count;
    int64_t shape[MOTH_MAX_DIMS];
    int64_t strides[MOTH_MAX_DIMS]; /* through x; 0 where the indices lead */
    index_tensor indices[MOTH_MAX_DIMS];
    int64_t runs, width; /* so many runs of so many adjacent elements */
    int run_dims;        /* the first dimensions, which count the runs */
} selection;

/* Here a 0-d tensor counts as 1-d. */
static inline int64_t size_at(const moth_tensor *x, int dim) {
    return dim < x->ndim ? x->shape[dim] : 1;
}

static inline int64_t stride_at(const moth_tensor *x, int dim) {
    return dim < x->ndim ? x->strides[dim] : 0;
}

static inline bool continues_run(const selection *self, int dim) {
    bool same_index = true;
    for (int i = 0; i < self->index_count; i++)
        same_index &= self->indices[i].strides[dim] == 0;
    return self->shape[dim] == 1 || (same_index && self->strides[dim] == self->width);
}

static inline selection in_runs(selection self) {
    self.run_dims = self.ndim;
    for (self.width = 1; self.run_dims > 0 && continues_run(&self, self.run_dims - 1); self.run_dims--)
        self.width *= self.shape[self.run_dims - 1];
    self.runs = 1;
    for (int d = 0; d < self.run_dims; d++)
        self.runs *= self.shape[d];
    return self;
}

/* For index_select and index_add, or, if `elementwise`, for gather and scatter. */
static inline selection select_along(const moth_value *args, const moth_tensor *x, bool elementwise) {
    const moth_tensor *index = args[2].tensor;
    int dim = moth_dim_offset(args[1].integer, x->ndim);
    selection self = {x, x->ndim ? x->ndim : 1, 1};
    self.indices[0].tensor = index;
    self.indices[0].dim = dim;
    for (int d = 0; d < self.ndim; d++) {
        self.shape[d] = elementwise ? size_at(index, d) : d == dim ? index->numel : size_at(x, d);
        self.strides[d] = d == dim ? 0 : stride_at(x, d);
        self.indices[0].strides[d] = elementwise ? stride_at(index, d) : d == dim ? stride_at(index, 0) : 0;
    }
    return in_runs(self);
}

/* For index and index_put. The indices' dimensions go where the indexed ones were if those are adjacent. */
static inline selection select_by_list(const moth_value *args, const moth_tensor *x) {
    moth_tensor *const *indices = args[1].tensors;
    selection self = {x};
    int shared = 0, first = 0, groups = 0;
    for (int d = 0; d < x->ndim; d++) {
        if (indices[d] && (d == 0 || !indices[d - 1]))
            first = ++groups == 1 ? d : 0;
        shared = indices[d] && indices[d]->ndim > shared ? indices[d]->ndim : shared;
    }
    for (int d = 0; d < x->ndim; d++) {
        for (int k = 0; d == first && k < shared; k++)
            self.shape[self.ndim++] = 1;
        if (!indices[d]) {
            self.shape[self.ndim] = x->shape[d];
            self.strides[self.ndim++] = x->strides[d];
            continue;
        }
        index_tensor *added = &self.indices[self.index_count++];
        added->tensor = indices[d];
        added->dim = d;
        for (int k = 0, at = first + shared - indices[d]->ndim; k < indices[d]->ndim; k++, at++) {
            if (indices[d]->shape[k] != 1) {
                self.shape[at] = indices[d]->shape[k];
                added->strides[at] = indices[d]->strides[k];
            }
        }
    }
    return in_runs(self);
}

/* An error's message, which a GPU gives only at a later op. */
typedef struct complaint {
    char text[112];
} complaint;

static inline complaint bad_index(int dim, int64_t size, int64_t position) {
    complaint made = {"indices start at 1, got 0"};
    if (position != 0)
        snprintf(made.text, sizeof made.text,
                 "index %" PRId64 " is out of range for dimension %d, of size %" PRId64, position, dim + 1,
                 size);
    return made;
}

static inline complaint bad_class(int64_t classes, int64_t label) {
    complaint made;
    snprintf(made.text, sizeof made.text, "classes run from 1 to %" PRId64 ", got %" PRId64 "%s", classes,
             label, label == 0 ? "; labels that count from 0 need + 1" : "");
    return made;
}

#endif
