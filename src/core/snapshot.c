#include "snapshot.h"

#include "call.h"
#include "context.h"
#include "exposure.h"

static moth_status copy_of(moth_context *context, moth_tensor *source, moth_tensor **copy) {
    moth_value given = value_of_tensor(source), made;
    MOTH_TRY(call_native(context, op_clone, source->device->backend, source->device, &given, &made));
    *copy = made.tensor;
    return MOTH_OK;
}

moth_status snapshot_take(moth_context *context, moth_tensor *source, moth_tensor **taken) {
    storage *over = tensor_of(source)->storage;
    if (storage_is_exposed(over))
        return copy_of(context, source, taken);
    *taken = tensor_alias(context->pool, source);
    if (!*taken)
        return context_no_memory(context);
    tensor *added = tensor_of(*taken);
    tensor_detach(added);
    if (HAS_GRAPHS && added->link)
        tensor_unlink(added);
    tensor_link(added, &over->snapshots);
    return MOTH_OK;
}

static void move_onto(tensor *snapshot, const moth_tensor *copy) {
    tensor_rearrange(&snapshot->public, copy, copy->ndim, copy->shape);
}

/* Neighbours in the list that have the same elements share one copy. */
moth_status snapshot_separate_all(moth_context *context, storage *over) {
    while (over->snapshots) {
        tensor *first = over->snapshots;
        moth_tensor *copy;
        MOTH_TRY(copy_of(context, &first->public, &copy));
        while (first->next && tensors_coincide(&first->public, &first->next->public))
            move_onto(first->next, copy);
        move_onto(first, copy);
        moth_tensor_release(copy);
    }
    return MOTH_OK;
}
