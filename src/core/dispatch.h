/* The choice of the key that gets a call. It never runs a script: it says which one is to run. */
#ifndef MOTH_DISPATCH_H
#define MOTH_DISPATCH_H

#include "context.h"
#include "tensor.h"

typedef enum route {
    ROUTE_NATIVE, /* a built-in kernel, which calls no script, and so may run under the FFI */
    ROUTE_HANDLER,
    ROUTE_FALLBACK,
    ROUTE_COMPOSITE,
    ROUTE_LIBRARY /* any other native code, which may call ops, and through them scripts */
} route;

typedef struct choice {
    route route;
    key *key;
    place at;
    const moth_tensor *opened;            /* the wrapper tensor that gave the key, if one did */
    const moth_device *device;            /* where the results go, if the key is a backend */
    const struct implementation *handler; /* of ROUTE_LIBRARY; NULL for the shape rule and the kernel */
} choice;

/* `args` have been bound, and the context's blocks are not stale. */
moth_status dispatch_choose(moth_context *context, const moth_op *op, const moth_value *args, choice *chosen);

/* Sets the route to the op's composite: a script's, or else a native one. Gives false if it has none. */
bool dispatch_choose_composite(const moth_context *context, const moth_op *op, choice *chosen);

/* Where a wrapper's tensors stand if they hold nothing higher. */
place dispatch_place_of_key(const moth_context *context, key *wrapper);

/* The place of a wrapper tensor that stands at `own` and comes to hold `held`. */
place dispatch_place_above(const moth_context *context, place own, const tensor *held);

/* Where a tensor stands in the order of keys; the anchor is NULL if it is plain and autograd ignores it. */
place dispatch_place_of(const moth_context *context, const tensor *which);

/* Note [Captured tensors]. Autograd is off inside a kernel, and an op's rules cover only its arguments. So a
 * kernel that uses another tensor which requires grad, such as an upvalue, would lose that one's gradient. To
 * tell the two apart, each call that autograd records has a number, which its arguments get too. This fails
 * for a tensor that is older than the call whose kernel is running. */
moth_status dispatch_check_captured(moth_context *context, const char *caller, const tensor *x);

#endif
