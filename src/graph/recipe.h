/* Recipes. A result that a plan has not stored keeps the op that made it, with that op's inputs, and is
 * computed if the script ever uses it. Either way the recipe tells its plan, for the calls to come. */
#ifndef MOTH_RECIPE_H
#define MOTH_RECIPE_H

#include "tape.h"

/* Makes an op of the tape hold its inputs, or snapshots of them. Gives false if memory ran out. */
bool recipe_hold_inputs(moth_context *context, tape_op *self, bool as_snapshots);
void recipe_release_inputs(tape_op *self);

/* Gives op `index` of the running plan to the storage that it makes. */
void recipe_attach(struct recorder *owner, int index, storage *made);

/* Tells the plan that the script needs the elements of this deferred storage, which is on no tape. */
void recipe_note_read(const storage *over);

/* Gives a tensor over such a storage its elements, and makes it an ordinary one. */
moth_status recipe_use(moth_context *context, const moth_tensor *x);

#endif
