/* What the rows of the op table, and their shape rules, are written with. */
#ifndef MOTH_RULES_H
#define MOTH_RULES_H

#include "core/call.h"
#include "core/dtype.h"

#include <inttypes.h>

/* An op that runs on every backend, by `kernel`. One that the build leaves out keeps only its schema, so that
 * modes and backends may still name it. */
#define PORTABLE_OP(schema, tags, rule, kernel)                                                              \
    { schema, tags, IF_KEPT(schema, rule), IF_KEPT(schema, kernel), IF_KEPT(schema, MOTH_SOURCE) }
/* An op that each backend gives a kernel. */
#define OP(schema, tags, rule) PORTABLE_OP(schema, tags, rule, NULL)

/* The portable kernel of an op whose rule does all the work. */
moth_status nothing_to_compute(moth_call *call);

/* Turns a 1-based or negative dimension into an offset into the shape. A 0-d tensor counts as 1-d. */
moth_status resolve_dim(const moth_call *call, int64_t dim, int ndim, int *offset);

/* Resolves a dim[]? to one bit for each offset. None, or an empty list, means all dimensions. */
moth_status resolve_dims(const moth_call *call, const moth_value *dims, int ndim, unsigned *chosen);

/* The dtype of a sum or a product of the first argument's elements, given a dtype? argument. */
moth_status resolve_total_dtype(const moth_call *call, const moth_value *option, moth_dtype *dtype);

/* Widens a shape so that `other` broadcasts to it. */
moth_status broadcast_with(const moth_call *call, layout *shape, int ndim, const int64_t *other);

/* Lays `source` over a shape that it broadcasts to. Gives false if it does not. */
bool broadcast_to(const moth_tensor *source, int ndim, const int64_t *shape, layout *where);

/* Fails if `value` is a number that `dtype` cannot hold. */
moth_status check_fits(const moth_call *call, const moth_value *value, moth_dtype dtype);

/* check_fits for a number that is written into a tensor. A Lua number must not lose a fraction either. */
moth_status check_written(const moth_call *call, const moth_value *value, moth_dtype dtype);

moth_status check_same_dtype(const moth_call *call, const moth_tensor *a, const moth_tensor *b);
moth_status check_float(const moth_call *call, moth_dtype dtype);

/* Makes the result a view of all of the first argument. */
moth_status output_alias(moth_call *call);

/* Runs copy_ or fill_, as `source` is a tensor or a number. */
moth_status write_into(moth_call *call, moth_tensor *target, moth_value source);

/* Makes a contiguous copy on the host, which lasts until the call ends. */
moth_status copy_to_host(moth_call *call, moth_tensor *x, moth_dtype dtype, moth_tensor **copy);

static inline moth_dtype dtype_or(const moth_value *option, moth_dtype otherwise) {
    return option->kind == MOTH_KIND_DTYPE ? option->dtype : otherwise;
}

static inline moth_status output_like(moth_call *call, const moth_tensor *model) {
    return moth_call_output(call, 0, model->dtype, model->ndim, model->shape);
}

/* A result of this shape, in the dtype of the first argument. */
static inline moth_status output_in_shape(moth_call *call, const layout *out) {
    return moth_call_output(call, 0, call->args[0].tensor->dtype, out->ndim, out->shape);
}

#endif
