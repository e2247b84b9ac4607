/* The choice of the key that gets a call. It never runs a script: it says which one is to run. */
#ifndef MOTH_DISPATCH_H
#define MOTH_DISPATCH_H

#include "context.h"
#include "tensor.h"

typedef enum route { ROUTE_NATIVE, ROUTE_HANDLER, ROUTE_FALLBACK, ROUTE_COMPOSITE } route;

typedef struct choice {
    route route;
    key *key;
    place at;
    const moth_tensor *opened; /* the wrapper tensor that gave the key, if one did */
    const moth_device *device; /* where the results go, if the key is a backend */
} choice;

/* `args` have been bound, and the context's blocks are not stale. */
moth_status dispatch_choose(moth_context *context, const moth_op *op, const moth_value *args, choice *chosen);

/* Where a wrapper's tensors stand if they hold nothing higher. */
place dispatch_place_of_key(const moth_context *context, key *wrapper);

/* Where a tensor stands in the order of keys; the anchor is NULL if it is plain and autograd ignores it. */
place dispatch_place_of(const moth_context *context, const tensor *which);

#endif
