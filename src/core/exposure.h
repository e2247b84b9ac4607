/* Exposed storage: a script or the host has had a raw pointer into it, and can write without a version bump.
 *
 * Autograd saves a copy of such storage. If storage is exposed after autograd has saved it, it gets a
 * fingerprint, a hash of its bytes, by which a backward pass notices a write. */
#ifndef MOTH_EXPOSURE_H
#define MOTH_EXPOSURE_H

#include "tensor.h"

/* Must precede handing out a pointer to the tensor's elements. */
moth_status tensor_expose(moth_context *context, const moth_tensor *x);

static inline bool storage_is_exposed(const storage *self) {
    return self->borrowed || self->exposed;
}

/* Hashes bytes. Never 0, which means no fingerprint. */
uint64_t fingerprint_of_bytes(const void *bytes, int64_t size);

/* Counts a write in the storage's version if its fingerprint shows one. It hashes once for each `pass`. */
void storage_verify(storage *self, uint32_t pass);

#endif
