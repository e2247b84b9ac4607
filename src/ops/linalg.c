/* Matrix products, quantised weights, factorisations and the Fourier transform. */
#include "rules.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* ---- Products ---- */

static moth_status check_factors(const moth_call *call, const moth_tensor *a, const moth_tensor *b) {
    if (a->ndim == 0 || b->ndim == 0)
        return moth_fail(call, "cannot multiply %s by %s; use * for a 0-d tensor", SHAPE_OF(a), SHAPE_OF(b));
    if (a->dtype == MOTH_BOOL)
        return moth_fail(call, "is not defined for bool; convert with :to()");
    return check_same_dtype(call, a, b);
}

static moth_status matmul(moth_call *call) {
    const moth_tensor *a = call->args[0].tensor, *b = call->args[1].tensor;
    MOTH_TRY(check_factors(call, a, b));
    int64_t across = a->shape[a->ndim - 1], down = b->shape[b->ndim > 1 ? b->ndim - 2 : 0];
    if (across != down)
        return moth_fail(call,
                         "cannot multiply %s by %s (%" PRId64 " ~= %" PRId64 "); is one side transposed?",
                         SHAPE_OF(a), SHAPE_OF(b), across, down);
    layout out = {0};
    if (a->ndim > 2)
        MOTH_TRY(broadcast_with(call, &out, a->ndim - 2, a->shape));
    if (b->ndim > 2)
        MOTH_TRY(broadcast_with(call, &out, b->ndim - 2, b->shape));
    if (a->ndim > 1)
        out.shape[out.ndim++] = a->shape[a->ndim - 2];
    if (b->ndim > 1)
        out.shape[out.ndim++] = b->shape[b->ndim - 1];
    return output_in_shape(call, &out);
}

/* The third argument is an optional bias. */
static moth_status output_with_bias(moth_call *call, const layout *out) {
    if (call->args[2].kind == MOTH_KIND_TENSOR) {
        const moth_tensor *bias = call->args[2].tensor;
        layout where;
        MOTH_TRY(check_same_dtype(call, call->args[0].tensor, bias));
        if (!broadcast_to(bias, out->ndim, out->shape, &where))
            return moth_fail(call, "a bias of %s does not fit a result of %s", SHAPE_OF(bias), SHAPE_OF(out));
    }
    return output_in_shape(call, out);
}

static moth_status linear(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *weight = call->args[1].tensor;
    MOTH_TRY(check_factors(call, x, weight));
    if (weight->ndim > 2 || x->shape[x->ndim - 1] != weight->shape[weight->ndim - 1])
        return moth_fail(call, "an input of %s needs a weight of Nx%" PRId64 ", got %s", SHAPE_OF(x),
                         x->shape[x->ndim - 1], SHAPE_OF(weight));
    layout out = tensor_layout(x);
    out.shape[x->ndim - 1] = weight->shape[0];
    out.ndim -= weight->ndim == 1;
    return output_with_bias(call, &out);
}

/* ---- Quantised weights ---- */

enum { BLOCK_LENGTH = 32 };

/* A block has a code for each of its elements, and a scale of two bytes. */
static int64_t block_bytes(int64_t bits) {
    return BLOCK_LENGTH * bits / 8 + 2;
}

static int64_t blocks_for(int64_t width) {
    return width / BLOCK_LENGTH + (width % BLOCK_LENGTH > 0);
}

static moth_status check_blocks(const moth_call *call, const moth_tensor *blocks, int64_t width) {
    int last = blocks->ndim - 1;
    if (blocks->dtype != MOTH_UINT8 || last < 1 ||
        (blocks->shape[last] != block_bytes(8) && blocks->shape[last] != block_bytes(4)))
        return moth_fail(call, "needs uint8 blocks as quantize makes them, got %s of %s", SHAPE_OF(blocks),
                         moth_dtype_name(blocks->dtype));
    if (width < 0 || blocks_for(width) != blocks->shape[last - 1])
        return moth_fail(call, "blocks of %s do not hold rows of %" PRId64 " elements", SHAPE_OF(blocks),
                         width);
    return MOTH_OK;
}

static moth_status quantize(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    int64_t bits = call->args[1].integer;
    MOTH_TRY(check_float(call, x->dtype));
    if (bits != 8 && bits != 4)
        return moth_fail(call, "bits must be 8 or 4, got %" PRId64, bits);
    if (x->ndim == 0 || x->ndim == MOTH_MAX_DIMS)
        return moth_fail(call, "needs 1 to %d dimensions, got %s", MOTH_MAX_DIMS - 1, SHAPE_OF(x));
    layout out = tensor_layout(x);
    out.shape[x->ndim - 1] = blocks_for(x->shape[x->ndim - 1]);
    out.shape[x->ndim] = block_bytes(bits);
    return moth_call_output(call, 0, MOTH_UINT8, x->ndim + 1, out.shape);
}

static moth_status dequantize(moth_call *call) {
    const moth_tensor *blocks = call->args[0].tensor;
    moth_dtype dtype = dtype_or(&call->args[2], MOTH_FLOAT32);
    MOTH_TRY(check_blocks(call, blocks, call->args[1].integer));
    MOTH_TRY(check_float(call, dtype));
    layout out = tensor_layout(blocks);
    out.shape[blocks->ndim - 2] = call->args[1].integer;
    return moth_call_output(call, 0, dtype, blocks->ndim - 1, out.shape);
}

static moth_status quantized_linear(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor, *blocks = call->args[1].tensor;
    MOTH_TRY(check_float(call, x->dtype));
    if (x->ndim == 0 || blocks->ndim != 3)
        return moth_fail(call, "needs rows, and the blocks of a matrix, got %s and %s", SHAPE_OF(x),
                         SHAPE_OF(blocks));
    MOTH_TRY(check_blocks(call, blocks, x->shape[x->ndim - 1]));
    layout out = tensor_layout(x);
    out.shape[x->ndim - 1] = blocks->shape[0];
    return output_with_bias(call, &out);
}

/* ---- Factorisations ---- */

static moth_status check_wide_float(const moth_call *call, moth_dtype dtype) {
    if (dtype != MOTH_FLOAT32 && dtype != MOTH_FLOAT64)
        return moth_fail(call, "needs float32 or float64, got %s; convert with :to()",
                         moth_dtype_name(dtype));
    return MOTH_OK;
}

/* Checks the first argument, and gives the sizes of its matrices. Without `columns` they must be square. */
static moth_status check_matrices(const moth_call *call, int64_t *rows, int64_t *columns) {
    const moth_tensor *a = call->args[0].tensor;
    if (a->ndim < 2 || (!columns && a->shape[a->ndim - 2] != a->shape[a->ndim - 1]))
        return moth_fail(call, "needs a %smatrix or a batch of them, got %s", columns ? "" : "square ",
                         SHAPE_OF(a));
    *rows = a->shape[a->ndim - 2];
    *(columns ? columns : rows) = a->shape[a->ndim - 1];
    return check_wide_float(call, a->dtype);
}

/* A result that has `ndim` dimensions of these sizes for each matrix of the first argument. */
static moth_status output_each(moth_call *call, int index, int ndim, int64_t rows, int64_t columns) {
    const moth_tensor *a = call->args[0].tensor;
    layout out = tensor_layout(a);
    out.shape[a->ndim - 2] = rows;
    out.shape[a->ndim - 1] = columns;
    return moth_call_output(call, index, a->dtype, a->ndim - 2 + ndim, out.shape);
}

/* A matrix for each one of the first argument or, if it is not wanted, an empty vector, as in PyTorch. */
static moth_status output_factor(moth_call *call, int index, bool wanted, int64_t rows, int64_t columns) {
    return wanted ? output_each(call, index, 2, rows, columns)
                  : moth_call_output(call, index, call->args[0].tensor->dtype, 1, &(int64_t){0});
}

static moth_status output_solutions(moth_call *call, bool left, bool takes_vectors) {
    const moth_tensor *a = call->args[0].tensor, *b = call->args[1].tensor;
    int64_t n = 0;
    MOTH_TRY(check_matrices(call, &n, NULL));
    MOTH_TRY(check_same_dtype(call, a, b));
    bool has_each = b->ndim == a->ndim - 1 && !memcmp(a->shape, b->shape, sizeof n * (size_t)b->ndim);
    if (takes_vectors && (has_each || (b->ndim == 1 && b->shape[0] == n)))
        return output_each(call, 0, 1, n, 0);
    if (b->ndim < 2 || b->shape[b->ndim - 1 - left] != n)
        return moth_fail(call, "A is %s, so B must be a matrix of %" PRId64 " %s, got %s", SHAPE_OF(a), n,
                         left ? "rows" : "columns", SHAPE_OF(b));
    layout out = {0};
    MOTH_TRY(broadcast_with(call, &out, a->ndim - 2, a->shape));
    MOTH_TRY(broadcast_with(call, &out, b->ndim - 2, b->shape));
    out.shape[out.ndim++] = b->shape[b->ndim - 2];
    out.shape[out.ndim++] = b->shape[b->ndim - 1];
    return output_in_shape(call, &out);
}

static moth_status solve(moth_call *call) {
    return output_solutions(call, call->args[2].boolean, true);
}

static moth_status solve_triangular(moth_call *call) {
    return output_solutions(call, call->args[3].boolean, false);
}

static moth_status square_like(moth_call *call) {
    MOTH_TRY(check_matrices(call, &(int64_t){0}, NULL));
    return output_like(call, call->args[0].tensor);
}

static moth_status det(moth_call *call) {
    MOTH_TRY(check_matrices(call, &(int64_t){0}, NULL));
    return output_each(call, 0, 0, 0, 0);
}

static moth_status slogdet(moth_call *call) {
    MOTH_TRY(det(call));
    return output_each(call, 1, 0, 0, 0);
}

static moth_status qr(moth_call *call) {
    const char *mode = call->args[1].string;
    bool is_complete = strcmp(mode, "complete") == 0, has_q = strcmp(mode, "r") != 0;
    if (has_q && !is_complete && strcmp(mode, "reduced") != 0)
        return moth_fail(call, "mode must be \"reduced\", \"complete\" or \"r\", got \"%s\"", mode);
    int64_t m = 0, n = 0;
    MOTH_TRY(check_matrices(call, &m, &n));
    int64_t k = is_complete || m < n ? m : n;
    MOTH_TRY(output_factor(call, 0, has_q, m, k));
    return output_each(call, 1, 2, k, n);
}

static moth_status eigh(moth_call *call) {
    const char *half = call->args[1].string;
    if (strcmp(half, "L") != 0 && strcmp(half, "U") != 0)
        return moth_fail(call, "UPLO must be \"L\" or \"U\", got \"%s\"", half);
    int64_t n = 0;
    MOTH_TRY(check_matrices(call, &n, NULL));
    MOTH_TRY(output_each(call, 0, 1, n, 0));
    return output_factor(call, 1, call->args[2].boolean, n, n);
}

static moth_status svd(moth_call *call) {
    bool is_full = call->args[1].boolean, has_vectors = call->args[2].boolean;
    int64_t m = 0, n = 0;
    MOTH_TRY(check_matrices(call, &m, &n));
    int64_t k = m < n ? m : n;
    MOTH_TRY(output_factor(call, 0, has_vectors, m, is_full ? m : k));
    MOTH_TRY(output_each(call, 1, 1, k, 0));
    return output_factor(call, 2, has_vectors, is_full ? n : k, n);
}

/* ---- The pseudoinverse ----
 *
 * It has a kernel so that a graph holds it whole. The derivative of its parts is NaN at equal singular
 * values. */

enum { PINV_RCOND = 1, PINV_HERMITIAN, PINV_ATOL, PINV_RTOL };

static moth_status pinv(moth_call *call) {
    int64_t m = 0, n = 0;
    if (call->args[PINV_RCOND].kind != MOTH_KIND_NONE && call->args[PINV_RTOL].kind != MOTH_KIND_NONE)
        return moth_fail(call, "rcond and rtol mean the same; give one");
    MOTH_TRY(check_matrices(call, &m, call->args[PINV_HERMITIAN].boolean ? NULL : &n));
    return output_each(call, 0, 2, call->args[PINV_HERMITIAN].boolean ? m : n, m);
}

static double real_or(const moth_value *option, double otherwise) {
    return option->kind == MOTH_KIND_NONE ? otherwise : option->real;
}

/* Sets the singular values or eigenvalues that count as zero to infinity, so that dividing by them gives 0.
 */
static moth_status drop_insignificant(moth_call *call, moth_tensor *values) {
    const moth_tensor *a = call->args[0].tensor;
    double side = fmax((double)a->shape[a->ndim - 2], (double)a->shape[a->ndim - 1]);
    double atol = real_or(&call->args[PINV_ATOL], 0);
    double usual = atol > 0 ? 0 : side * (a->dtype == MOTH_FLOAT32 ? FLT_EPSILON : DBL_EPSILON);
    double rtol = real_or(&call->args[PINV_RTOL], real_or(&call->args[PINV_RCOND], usual));
    moth_tensor *copy;
    MOTH_TRY(copy_to_host(call, values, MOTH_FLOAT64, &copy));
    int64_t count = copy->shape[copy->ndim - 1];
    for (double *row = copy->data; row < (double *)copy->data + copy->numel; row += count) {
        double largest = fmax(fabs(row[0]), fabs(row[count - 1])); /* they are sorted */
        double bound = fmax(largest * rtol, atol);
        for (int64_t i = 0; i < count; i++)
            row[i] = fabs(row[i]) > (a->dtype == MOTH_FLOAT32 ? (float)bound : bound) ? row[i] : INFINITY;
    }
    return write_into(call, values, value_of_tensor(copy));
}

static moth_status run_named(moth_call *call, const char *name, moth_value *args, moth_tensor **results) {
    const moth_op *op;
    MOTH_TRY(moth_op_find(call->context, name, &op));
    return call_inner(call, op, args, results);
}

static moth_status transposed(moth_call *call, const moth_tensor *x, moth_tensor **view) {
    layout where = tensor_layout(x);
    for (int i = 1; i <= 2; i++) {
        where.shape[x->ndim - i] = x->shape[x->ndim - 3 + i];
        where.strides[x->ndim - i] = x->strides[x->ndim - 3 + i];
    }
    return call_temporary_view(call, x, &where, view);
}

/* V / S times the transpose of U. For a Hermitian matrix, both are its eigenvectors. */
static moth_status pinv_by_factors(moth_call *call) {
    enum { U, S, V };
    moth_tensor *factors[3], *out = call->results[0].tensor, *made;
    moth_value args[] = {call->args[0], {MOTH_KIND_BOOL}, {MOTH_KIND_BOOL, .boolean = true}};
    if (out->numel == 0)
        return MOTH_OK;
    if (call->args[PINV_HERMITIAN].boolean) {
        args[1] = (moth_value){MOTH_KIND_STRING, .string = "L"};
        MOTH_TRY(run_named(call, "linalg_eigh", args, &factors[S]));
        factors[U] = factors[V];
    } else {
        MOTH_TRY(run_named(call, "linalg_svd", args, factors));
        MOTH_TRY(transposed(call, factors[V], &factors[V]));
    }
    MOTH_TRY(drop_insignificant(call, factors[S]));
    layout rows = tensor_layout(factors[S]); /* one for each matrix */
    rows.shape[rows.ndim] = rows.shape[rows.ndim - 1];
    rows.strides[rows.ndim] = rows.strides[rows.ndim - 1];
    rows.shape[rows.ndim++ - 1] = 1;
    MOTH_TRY(call_temporary_view(call, factors[S], &rows, &factors[S]));
    MOTH_TRY(run_named(call, "div", (moth_value[]){value_of_tensor(factors[V]), value_of_tensor(factors[S])},
                       &made));
    MOTH_TRY(transposed(call, factors[U], &factors[U]));
    MOTH_TRY(
        run_named(call, "matmul", (moth_value[]){value_of_tensor(made), value_of_tensor(factors[U])}, &made));
    return write_into(call, out, value_of_tensor(made));
}

/* ---- The Fourier transform ---- */

/* A complex tensor has a last dimension of 2, which `dim` does not count. `n` is the length of the signal. */
static moth_status fourier(moth_call *call) {
    const moth_tensor *x = call->args[0].tensor;
    const char *kind = call->args[1].string;
    int64_t n = call->args[3].integer;
    bool from_real = strcmp(kind, "rfft") == 0, to_real = strcmp(kind, "irfft") == 0;
    if (!from_real && !to_real && strcmp(kind, "fft") != 0 && strcmp(kind, "ifft") != 0)
        return moth_fail(call, "kind must be \"fft\", \"ifft\", \"rfft\" or \"irfft\", got \"%s\"", kind);
    MOTH_TRY(check_wide_float(call, x->dtype));
    int ndim = x->ndim - !from_real, dim;
    if (ndim < 1 || ndim == MOTH_MAX_DIMS || (!from_real && x->shape[ndim] != 2))
        return moth_fail(call, "needs 1 to %d dimensions%s, got %s", MOTH_MAX_DIMS - 1,
                         from_real ? "" : " and a last one of 2", SHAPE_OF(x));
    MOTH_TRY(resolve_dim(call, call->args[2].integer, ndim, &dim));
    if (n < 1 || x->shape[dim] != (to_real ? n / 2 + 1 : n))
        return moth_fail(call, "%" PRId64 " points do not suit a signal of %" PRId64, x->shape[dim], n);
    layout out = tensor_layout(x);
    out.shape[dim] = from_real ? n / 2 + 1 : n;
    out.shape[ndim] = 2;
    out.ndim = ndim + !to_real;
    return output_in_shape(call, &out);
}

const op_row linalg_ops[] = {
    OP("matmul(Tensor a, Tensor b) -> Tensor", CAST_LOW | SAME_BITS, matmul),
    OP("linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", CAST_LOW | SAME_BITS, linear),
    OP("quantize(Tensor x, int bits=8) -> Tensor", TAG_DISCRETE, quantize),
    OP("dequantize(Tensor blocks, int width, *, dtype? dtype=None) -> Tensor", 0, dequantize),
    OP("quantized_linear(Tensor x, Tensor blocks, Tensor? bias=None) -> Tensor", CAST_LOW, quantized_linear),
    OP("linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor", CAST_FLOAT32, solve),
    OP("linalg_solve_triangular(Tensor A, Tensor B, *, bool upper, bool left=True, "
       "bool unitriangular=False) -> Tensor",
       CAST_FLOAT32, solve_triangular),
    OP("linalg_adjugate(Tensor A) -> Tensor", CAST_FLOAT32, square_like),
    OP("linalg_cholesky(Tensor A, *, bool upper=False) -> Tensor", CAST_FLOAT32, square_like),
    OP("linalg_det(Tensor A) -> Tensor", CAST_FLOAT32, det),
    OP("linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)", CAST_FLOAT32, slogdet),
    OP("linalg_qr(Tensor A, str mode=\"reduced\") -> (Tensor Q, Tensor R)", CAST_FLOAT32, qr),
    OP("linalg_eigh(Tensor A, str UPLO=\"L\", *, bool compute_v=True) -> (Tensor L, Tensor Q)", CAST_FLOAT32,
       eigh),
    OP("linalg_svd(Tensor A, bool full_matrices=True, *, bool compute_uv=True) -> "
       "(Tensor U, Tensor S, Tensor Vh)",
       CAST_FLOAT32, svd),
    PORTABLE_OP("linalg_pinv(Tensor A, float? rcond=None, bool hermitian=False, *, float? atol=None, "
                "float? rtol=None) -> Tensor",
                CAST_FLOAT32, pinv, pinv_by_factors),
    OP("fourier(Tensor x, str kind, dim dim, int n, float scale=1) -> Tensor", CAST_FLOAT32, fourier),
    {0},
};
