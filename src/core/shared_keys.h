/* Shared keys, which all contexts see: native libraries' modes and wrappers, and one key for each backend. */
#ifndef MOTH_SHARED_KEYS_H
#define MOTH_SHARED_KEYS_H

#include "key.h"

/* The head of the list of shared keys, oldest first. Removed keys stay in the list. */
key *shared_key_first(void);

/* Needs the registry's lock. `backend` is NULL for a mode or a wrapper. */
moth_status shared_key_add(moth_context *context, const moth_key_options *options,
                           const moth_backend *backend, key **added);

/* At shutdown, frees the shared keys. */
void shared_keys_clear(void);

#endif
