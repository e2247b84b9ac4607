/* The keys that native code adds: modes, wrappers, and one for each backend. */
#ifndef MOTH_SHARED_KEYS_H
#define MOTH_SHARED_KEYS_H

#include "key.h"

/* The oldest in the list of them all, which also has those that were removed. */
key *shared_key_first(void);

/* With the registry's lock. `backend` is NULL for a mode or a wrapper. */
moth_status shared_key_add(moth_context *context, const moth_key_options *options,
                           const moth_backend *backend, key **added);

/* At shutdown, frees them. */
void shared_keys_clear(void);

#endif
