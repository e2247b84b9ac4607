/* From ops of a tape to a nest, and what binds that to the tensors of each run. An op is computed wherever a
 * nest needs its value: it has an **instance** for each place that it is needed at. */
#ifndef MOTH_PLANNED_NEST_H
#define MOTH_PLANNED_NEST_H

#include "nest.h"
#include "placement.h"

/* How a place comes about: as an op's own loop, as a slot of the op at another, or through a view from that.
 */
typedef enum site_step { STEP_WHOLE, STEP_SLOT, STEP_VIEW } site_step;

typedef struct nest_site {
    site_step step;
    bool is_shifted;      /* it depends on more than the plan's signature */
    int parent, op, slot; /* the slot of STEP_WHOLE is the component */
    placement at;
} nest_site;

enum { SLOT_TARGET = -1, SLOT_RANGE = -2 };

/* Where a stream comes from: an op's slot or target, or the range of a site. */
typedef struct stream_source {
    int op, slot, site;
    int node; /* or -1 */
} stream_source;

/* The argument that a leaf without a stream has. */
typedef struct number_source {
    int node, op, arg;
    uint64_t word; /* when it was built */
} number_source;

typedef struct planned_nest {
    nest public;
    bool is_unrolled;
    int node_capacity, stream_capacity, store_capacity;
    TAPE_LIST(nest_site) sites;
    TAPE_LIST(stream_source) sources; /* by stream */
    TAPE_LIST(number_source) numbers;
    TAPE_LIST(int) ops; /* that have instances, in order */
} planned_nest;

/* The kernel by which a device runs nests, or NULL. Its `data` is a nest_backend. */
const implementation *nest_kernel_of(const moth_device *device);

/* Builds the nest that stores these ops, from the `source` of the tape's accesses. `*made` is NULL if the
 * backend declines it. Gives false if memory ran out. */
bool planned_nest_build(tape *recorded, const int *stored, int count, bool is_unrolled, planned_nest **made);

/* Whether the nest serves this tape's numbers, and takes them if so. */
bool planned_nest_take_numbers(planned_nest *self, const tape *recorded);

/* Takes the tape's sizes and addresses. */
void planned_nest_bind(planned_nest *self, const tape *recorded);

/* The access that a stream loads or stores, or NULL. */
const tape_access *stream_access(const stream_source *source, const tape *recorded);

void planned_nest_free(planned_nest *self);

#endif
