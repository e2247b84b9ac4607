/* Selects the dispatch key that handles a call. The result is a choice: the key, its place in the dispatch
 * order, and a route, which is the kind of code to run. Nothing here runs that code. */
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

/* Selects the key. `args` have been bound, and the context's blocks must not be stale. */
moth_status dispatch_choose(moth_context *context, const moth_op *op, const moth_value *args, choice *chosen);

/* Takes a choice of autograd. For most ops its handler would only forward the call to a built-in kernel, and
 * record it afterwards. In that case this chooses the kernel and gives true, and the caller shows autograd
 * the finished call, which is then "observed". That saves a frame and a second dispatch. For an op that the
 * handler would only decompose, this sets the route to the composite. */
bool dispatch_observe(moth_context *context, const moth_op *op, const moth_value *args, choice *chosen);

/* Sets the route to the op's composite: a script's, or else a native one. Gives false if it has none. */
bool dispatch_choose_composite(const moth_context *context, const moth_op *op, choice *chosen);

/* The place of a wrapper's tensors while they hold no higher-ranked tensor. */
place dispatch_place_of_key(const moth_context *context, key *wrapper);

/* The new place of a wrapper tensor, now at `own`, once it holds `held`. */
place dispatch_place_above(const moth_context *context, place own, const tensor *held);

/* The place of a tensor's highest key. The anchor is NULL for a plain tensor that does not require grad. */
place dispatch_place_of(const moth_context *context, const tensor *which);

/* Note [Captured tensors]. Autograd is off inside a kernel, and an op's rules cover only its arguments. So a
 * kernel that uses another tensor which requires grad, such as an upvalue, would lose that one's gradient. To
 * tell the two apart, each call that autograd records has a number, which its arguments get too. This fails
 * for a tensor that is older than the call whose kernel is running. */
moth_status dispatch_check_captured(moth_context *context, const char *caller, const tensor *x);

#endif
