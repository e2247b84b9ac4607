/* Exposed storage: that which a script or the host has had a pointer into, and so can write unseen.
 *
 * Autograd copies what it saves of such storage. But storage may also be exposed after autograd has saved it.
 * It then gets a fingerprint, a hash of its bytes, by which a backward pass notices a write. */
#ifndef MOTH_EXPOSURE_H
#define MOTH_EXPOSURE_H

#include "tensor.h"

/* Must precede handing out a pointer to the tensor's elements. */
moth_status tensor_expose(moth_context *context, const moth_tensor *x);

static inline bool storage_is_exposed(const storage *self) {
    return self->borrowed || self->exposed;
}

/* Counts a write in the storage's version if its fingerprint shows one. It hashes once for each `pass`. */
void storage_verify(storage *self, uint32_t pass);

#endif
