/* Packed copies of weights. A storage has a note for each way in which a plan has needed it packed. The note
 * gets a copy once the weight is found unchanged in a later run, and loses it when the version is another. So
 * the caller keeps away storage that is exposed, or that has writes counted which are yet to happen. Threads
 * may share a weight. */
#ifndef MOTH_PACKED_H
#define MOTH_PACKED_H

#include "tensor.h"

typedef struct packed_request {
    const moth_tensor *weight;
    int64_t form, bytes;
    int64_t run; /* from packed_next_run */
} packed_request;

int64_t packed_next_run(void);

/* Gives the copy, which the caller releases, or NULL. Then `*is_due` says whether to make one. */
moth_tensor *packed_find(pool *memory, const packed_request *wanted, bool *is_due);

/* Retains a copy that was due. */
void packed_keep(const packed_request *wanted, moth_tensor *copy);

/* Frees a storage's notes and copies. */
void packed_forget(storage *over);

#endif
