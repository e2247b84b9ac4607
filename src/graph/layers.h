/* Layers in a plan; see nest.h. An op joins a layer as it is recorded. The plan then takes as many of those
 * ops as leave only one value to store, and runs them as one kernel in the place of the last. */
#ifndef MOTH_LAYERS_H
#define MOTH_LAYERS_H

#include "plan.h"

/* Whether a call, which has yet to be checked, heads a layer whatever its input comes from. */
bool layers_start_with(const layer_backend *backend, const moth_op *op, const moth_value *args);

/* Lets the tape's last op head a layer, or join one. `backend` may be NULL. */
void layers_assign(tape *recorded, const layer_backend *backend);

/* Given the fates, sets each op's `last_step` and the plan's `is_channels_last`. */
void layers_choose(plan *self, tape *recorded);

/* Lists the ops of the layer that ends with op `last`, and counts them. */
int layers_members(const tape *recorded, int last, int members[1 + LAYER_STEPS]);

/* Whether one of a layer's ops computes what an access is to. */
bool layer_computes(const tape *recorded, int head, const tape_access *access);

/* `run` is from packed_next_run. The result gets its elements only if that succeeds. */
moth_status layer_run(moth_call *call, const plan *planned, const plan_kernel *kernel, const tape *recorded,
                      int64_t run);

#endif
