/* Ops of sparse (COO) tensors. A backend with that layout has handlers for them, so these rules cover only a
 * call that reaches none. */
#include "rules.h"

static moth_status unavailable(moth_call *call) {
#ifdef BUILD_WITHOUT_sparse
    return moth_fail(call, "the sparse backend " LEFT_OUT "; add it to BACKENDS");
#else
    return moth_fail(call, "there are no sparse tensors on %s", moth_call_device(call)->name);
#endif
}

static moth_status not_sparse(moth_call *call) {
    return moth_fail(call, "needs a sparse tensor, got a strided one; convert with :to_sparse()");
}

#define SPARSE(schema, tags, rule) PORTABLE_OP(schema, tags, rule, nothing_to_compute)

const op_row sparse_ops[] = {
    SPARSE("sparse_coo(Tensor indices, Tensor values, int[] shape) -> Tensor", TAG_DATA_DEPENDENT,
           unavailable),
    SPARSE("to_sparse(Tensor(a) x) -> Tensor(a)", TAG_DATA_DEPENDENT, unavailable),
    SPARSE("to_dense(Tensor(a) x) -> Tensor(a)", 0, output_alias),
    SPARSE("coalesce(Tensor(a) x) -> Tensor(a)", TAG_DATA_DEPENDENT, not_sparse),
    SPARSE("is_coalesced(Tensor x) -> bool", TAG_DATA_DEPENDENT | TAG_DISCRETE, not_sparse),
    SPARSE("indices(Tensor x) -> Tensor", TAG_DATA_DEPENDENT | TAG_DISCRETE, not_sparse),
    SPARSE("values(Tensor(a) x) -> Tensor(a)", TAG_DATA_DEPENDENT, not_sparse),
    {0},
};
