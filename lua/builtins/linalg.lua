--- Solvers and factorisations, on batches of matrices. `moth.linalg` has them without their prefix.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local product_for = require("moth.builtins.support.product_for")
local raise = require("moth.internal.errors").raise
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local batch, shape_of = kits.batch, common.shape_of

local builtins = {} ---@type table<string, moth.Builtin>

local LACKS = "named nested flops"

local function transposed(x) return x:transpose(-1, -2) end

local function identity_like(x) return moth.eye(x:size(-1), { dtype = x:dtype(), device = x:device() }) end

--- A number for each matrix, in a shape that broadcasts with the matrices.
local function per_matrix(x) return x:unsqueeze(-1):unsqueeze(-1) end

local function check_matrices(A)
  if A:ndim() < 2 then raise("needs a matrix or a batch of them, got %s", shape_of(A)) end
end

--- For vmap: the op takes any batch in its one tensor. A factor that is not wanted is empty, and has no batch yet.
---@type moth.BatchingRule
local function on_batch(level, call)
  local out = batch.infer(level, call)
  call[1] = call[1].inner
  return out[1] and batch.shaped(level, call:forward(), out) or call:forward()
end

local function primitive(rule) return { vjp = { A = rule }, vmap = on_batch, lacks = LACKS } end

local function composite(schema, fn)
  return { schema = schema, tags = "autocast_float32", composite = fn, lacks = LACKS }
end

-- Solvers

--- Vectors as matrices of one column or, for a solver from the right, of one row.
local function as_sides(x, left) return x:unsqueeze(left and -1 or -2) end

--- The gradient of A in A X = B or X A = B, given that of B.
local function of_coefficients(shape, of_b, X, left)
  return -(left and product_for(shape, of_b, transposed(X)) or product_for(shape, transposed(X), of_b))
end

--- For vmap. Each tensor gets all dimensions, so that matrices are never taken for vectors, but no copies, so that a
--- shared A is factorised once.
---@type moth.BatchingRule
local function on_both_sides(level, call)
  local out, A, B, left = batch.infer(level, call), call[1], call[2], call:arg("left")
  local has_vectors = #out.shape < A:ndim()
  local function aligned(t, is_vector)
    t = level:is(t) and t.inner or t:unsqueeze(1)
    return batch.widened(is_vector and as_sides(t, left) or t, math.max(#out.shape, A:ndim()))
  end
  call[1], call[2] = aligned(A), aligned(B, has_vectors)
  return batch.shaped(level, call:forward(), out)
end

local function solve_transposed(grad, _, A, _, left) return moth.linalg_solve(transposed(A), grad, { left = left }) end

builtins.linalg_solve = {
  vjp = {
    A = function(grad, X, A, _, left)
      local of_b = solve_transposed(grad, nil, A, nil, left)
      if X:ndim() >= A:ndim() then return { A = of_coefficients(A:shape(), of_b, X, left), B = of_b } end
      return { A = of_coefficients(A:shape(), as_sides(of_b, left), as_sides(X, left), left), B = of_b }
    end,
    B = solve_transposed,
  },
  vmap = on_both_sides,
  lacks = LACKS,
}

local function substitute_transposed(grad, _, A, _, upper, left, unit)
  return moth.linalg_solve_triangular(transposed(A), grad, { upper = not upper, left = left, unitriangular = unit })
end

builtins.linalg_solve_triangular = {
  vjp = {
    A = function(grad, X, A, _, upper, left, unit)
      local of_b, skipped = substitute_transposed(grad, nil, A, nil, upper, left, unit), unit and 1 or 0
      local whole = of_coefficients(A:shape(), of_b, X, left)
      return { A = upper and whole:triu(skipped) or whole:tril(-skipped), B = of_b }
    end,
    B = substitute_transposed,
  },
  vmap = on_both_sides,
  lacks = LACKS,
}

builtins.linalg_inv = composite("(Tensor A) -> Tensor", function(A)
  common.infer("linalg_solve", A, A, true)
  return moth.linalg_solve(A, identity_like(A):expand(A:shape()))
end)

-- Determinants

builtins.linalg_det = primitive(function(grad, _, A) return per_matrix(grad) * transposed(moth.linalg_adjugate(A)) end)

builtins.linalg_adjugate = primitive(function(grad, out, A)
  local cofactors, along = transposed(out), per_matrix((grad * out):sum({ -1, -2 }))
  return (along * cofactors - cofactors:matmul(grad):matmul(cofactors)) / per_matrix(moth.linalg_det(A))
end)

builtins.linalg_slogdet = primitive(function(grads, _, A)
  if not grads[2] then return A:zeros_like() end
  return per_matrix(grads[2]) * transposed(moth.linalg_inv(A))
end)

builtins.linalg_trace = { schema = "(Tensor A) -> Tensor", lacks = LACKS .. " autocast" }

function builtins.linalg_trace.composite(A)
  check_matrices(A)
  return A:diagonal(0, -2, -1):sum(-1)
end

-- Factorisations. The gradient of a symmetric matrix is symmetric, though only one triangle of it is read.

--- The symmetric matrix that has the lower triangle of x.
local function mirrored(x) return x:tril() + transposed(x:tril(-1)) end

local function skew(x) return x - transposed(x) end

local function plus(a, b) return a and b and a + b or a or b end

--- `values[j] - values[i]` in row i and column j, but 1 on the diagonal.
local function gaps(values) return values:unsqueeze(-2) - values:unsqueeze(-1) + identity_like(values) end

builtins.linalg_cholesky = primitive(function(grad, out, _, upper)
  local U = upper and out or transposed(out)
  local middle = mirrored(U:matmul(upper and transposed(grad) or grad)) / 2
  local half = moth.linalg_solve_triangular(U, middle, { upper = true })
  return moth.linalg_solve_triangular(transposed(U), half, { upper = false, left = false })
end)

--- The gradient of Q R, where R is square.
local function of_tall(Q, R, of_q, of_r)
  local M = plus(of_r and R:matmul(transposed(of_r)), of_q and -transposed(of_q):matmul(Q))
  return moth.linalg_solve_triangular(transposed(R), plus(Q:matmul(mirrored(M)), of_q), { upper = false, left = false })
end

builtins.linalg_qr = primitive(function(grads, outs, A, mode)
  local m, n, R, of_r = A:size(-2), A:size(-1), outs[2], grads[2]
  if mode == "complete" and m > n then
    moth.raise('linalg_qr: the complete Q of a tall matrix is not unique, and has no derivative; use mode "reduced"')
  end
  local Q, of_q = mode == "r" and moth.linalg_qr(A) or outs[1], mode ~= "r" and grads[1]
  of_r = of_r or not (of_q and m >= n) and R:zeros_like()
  if m >= n then return of_tall(Q, R, of_q, of_r) end
  local of_rest = of_r:narrow(-1, m + 1, n - m)
  of_q = plus(of_q, A:narrow(-1, m + 1, n - m):matmul(transposed(of_rest)))
  return moth.cat({ of_tall(Q, R:narrow(-1, 1, m), of_q, of_r:narrow(-1, 1, m)), Q:matmul(of_rest) }, -1)
end)

builtins.linalg_eigh = primitive(function(grads, outs, A, half, has_vectors)
  local Q = has_vectors and outs[2] or select(2, moth.linalg_eigh(A, half))
  local scaled = grads[1] and Q * grads[1]:unsqueeze(-2)
  local turned = has_vectors and grads[2] and Q:matmul(skew(transposed(Q):matmul(grads[2])) / (2 * gaps(outs[1])))
  return (plus(scaled, turned) or Q:zeros_like()):matmul(transposed(Q))
end)

builtins.linalg_eigvalsh = composite(
  '(Tensor A, str UPLO="L") -> Tensor',
  function(A, half) return (moth.linalg_eigh(A, half, { compute_v = false })) end
)

--- The part of a gradient of U S Vh that comes from U, less its last factor Vh.
local function through_vectors(U, S, grad)
  local within, row = transposed(U):matmul(grad), S:unsqueeze(-2)
  local turned = U:matmul(skew(within) * row / gaps(S:square()))
  return U:size(-2) == U:size(-1) and turned or turned + (grad - U:matmul(within)) / row
end

builtins.linalg_svd = primitive(function(grads, outs, A, _, has_vectors)
  local U, S, Vh = unpack(has_vectors and outs or { moth.linalg_svd(A, false) })
  local function reduced(x, dim) return has_vectors and x and x:narrow(dim, 1, S:size(-1)) end
  local of_u, of_vh = reduced(grads[1], -1), reduced(grads[3], -2)
  U, Vh = reduced(U, -1) or U, reduced(Vh, -2) or Vh
  local left = plus(grads[2] and U * grads[2]:unsqueeze(-2), of_u and through_vectors(U, S, of_u))
  local right = of_vh and transposed(through_vectors(transposed(Vh), S, transposed(of_vh)))
  return plus(left and left:matmul(Vh), right and U:matmul(right)) or A:zeros_like()
end)

builtins.linalg_svdvals = composite(
  "(Tensor A) -> Tensor",
  function(A) return (select(2, moth.linalg_svd(A, false, { compute_uv = false }))) end
)

-- The rules for vectors divide by the gaps between values, which may be 0, so they must not run for unused ones.
for _, name in ipairs({ "linalg_slogdet", "linalg_qr", "linalg_eigh", "linalg_svd" }) do
  moth.op(name).skips_zeros = true
end

-- Least squares

--- Which of A's singular values do not count as zero, by the rule of `pinv`.
local function significant(A, values, rtol)
  local sizes, epsilon = values:detach(), A:dtype() == "float32" and 2 ^ -23 or 2 ^ -52
  if sizes:size(-1) == 0 then return sizes:gt(0) end
  return sizes:gt(sizes:amax(-1, true) * (rtol or epsilon * size_math.max(A:size(-2), A:size(-1))))
end

--- The gradient of a matrix that has no more columns than rows, with no product larger than itself.
local function of_pseudoinverse(grad, P, A)
  local Pt, K = transposed(P), P:matmul(transposed(grad))
  local off_range = (transposed(grad) - A:matmul(K)):matmul(P:matmul(Pt))
  return off_range + Pt:matmul(K - K:matmul(P:matmul(A)) - transposed(K))
end

-- Through the factorisation, the gradient would be NaN wherever two singular values are equal.
builtins.linalg_pinv = primitive(function(grad, P, A)
  if A:size(-2) >= A:size(-1) then return of_pseudoinverse(grad, P, A) end
  return transposed(of_pseudoinverse(transposed(grad), transposed(P), transposed(A)))
end)

local DRIVERS = { gels = { residuals = true }, gelsy = { rank = true } }
DRIVERS.gelsd = { residuals = true, rank = true, values = true }
DRIVERS.gelss = DRIVERS.gelsd

builtins.linalg_lstsq = composite(
  '(Tensor A, Tensor B, float? rcond=None, *, str driver="gelsy") -> '
    .. "(Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)",
  function(A, B, rcond, driver)
    local wanted = DRIVERS[driver] or raise('driver must be "gels", "gelsy", "gelsd" or "gelss", got %q', driver)
    check_matrices(A)
    common.check_same_dtype(A, B)
    local has_vectors = B:ndim() == 1 or size_math.same_shape(B:shape(), { unpack(A:shape(), 1, A:ndim() - 1) })
    local sides = has_vectors and B:unsqueeze(-1) or B
    if sides:ndim() < 2 or sides:size(-2) ~= A:size(-2) then
      raise("A is %s, so B must have %.0f rows, got %s", shape_of(A), size_math.example(A:size(-2)), shape_of(B))
    end
    rcond = rcond and rcond >= 0 and rcond or nil
    local X, values = moth.linalg_pinv(A, rcond):matmul(sides), wanted.rank and moth.linalg_svdvals(A)
    local function none(dtype) return moth.zeros({ 0 }, { dtype = dtype, device = A:device() }) end
    return has_vectors and X:squeeze(-1) or X,
      wanted.residuals and A:size(-2) > A:size(-1) and (A:matmul(X) - sides):square():sum(-2) or none(A:dtype()),
      values and significant(A, values, rcond):sum(-1) or none("int64"),
      wanted.values and values or none(A:dtype())
  end
)

return builtins
