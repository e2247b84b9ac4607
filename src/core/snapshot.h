/* Snapshots: copy-on-write clones. A snapshot shares its source's storage, and gets a copy only when that
 * storage is about to be written. */
#ifndef MOTH_SNAPSHOT_H
#define MOTH_SNAPSHOT_H

#include "tensor.h"

/* Copies at once if the source's elements can change unseen, through a pointer. The source is on a built-in
 * backend. A snapshot must not be written, and a view of it is an ordinary view of the shared storage. */
moth_status snapshot_take(moth_context *context, moth_tensor *source, moth_tensor **taken);

/* Gives each snapshot of the storage its own copy. Call it before every write. */
moth_status snapshot_separate_all(moth_context *context, storage *over);

static inline moth_status snapshot_before_write(moth_context *context, const moth_tensor *target) {
    storage *over = tensor_of(target)->storage;
    return over->snapshots ? snapshot_separate_all(context, over) : MOTH_OK;
}

#endif
