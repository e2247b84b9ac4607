--- moth.linalg. Sizes up to 4 run Moth's own loops, and larger ones LAPACK.
local as_recorded = require("spec.support.as_recorded")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, linalg, raises = helpers.close, moth.linalg, helpers.raises

local DOUBLE, NAN, INF = { dtype = "float64" }, 0 / 0, math.huge
local TOLERANCES = { float32 = 2e-5, float64 = 1e-13 }
local SHAPES = { { 1, 1 }, { 2, 2 }, { 3, 3 }, { 4, 4 }, { 4, 2 }, { 1, 3 }, { 3, 4 }, { 5, 5 }, { 40, 7 }, { 3, 9 } }

local function T(x) return x:transpose(-1, -2) end

local function near(expected, got, scale)
  assert.same(expected:shape(), got:shape())
  local error = ((expected - got) / (scale or 1)):abs():amax():item()
  assert(error <= TOLERANCES[got:dtype()], "it is off by " .. error)
end

local function orthonormal(q)
  local gram = T(q):matmul(q)
  near(moth.eye(q:size(-1)):expand(gram:shape()), gram)
end

--- Calls `check(a, scale)` on batches of each shape: random, of rank 1, zeros, with ties, and far from 1 in size.
local function each_matrix(check)
  moth.seed(1)
  for _, dtype in ipairs({ "float32", "float64" }) do
    for _, shape in ipairs(SHAPES) do
      local m, n = shape[1], shape[2]
      local random = moth.rand({ m, n }, DOUBLE) - 0.5
      local low = random:narrow(2, 1, 1):matmul(random:narrow(1, 1, 1))
      local a = moth.stack({ random, low, random * 0, moth.eye(m, n, DOUBLE), random:sign() / 2 })
      for _, scale in ipairs(dtype == "float32" and { 1, 1e25 } or { 1, 1e200, 1e-200 }) do
        moth.scope(check, (a * scale):to(dtype), scale)
      end
    end
  end
end

describe("a factorisation", function()
  it("qr gives orthonormal columns times a triangle", function()
    each_matrix(function(a, scale)
      for _, mode in ipairs({ "reduced", "complete" }) do
        local q, r = linalg.qr(a, mode)
        orthonormal(q)
        near(a, q:matmul(r), scale)
        assert.is_true(r:equal(r:triu()))
      end
    end)
  end)

  it("svd gives orthonormal vectors and falling values", function()
    each_matrix(function(a, scale)
      for _, is_full in ipairs({ true, false }) do
        local u, s, vh = linalg.svd(a, is_full)
        local k = s:size(-1)
        orthonormal(u)
        orthonormal(T(vh))
        near(a, (u:narrow(-1, 1, k) * s:unsqueeze(-2)):matmul(vh:narrow(-2, 1, k)), scale)
        near(s, linalg.svdvals(a), scale)
        assert.is_true(s:equal((s:abs():sort(-1, true))))
      end
    end)
  end)

  it("eigh gives orthonormal vectors and rising values, from one triangle", function()
    each_matrix(function(a, scale)
      if a:size(-1) ~= a:size(-2) then return end
      local symmetric, lower = a:tril() + T(a:tril(-1)), a:tril() + moth.full_like(a, NAN):triu(1)
      for half, given in pairs({ L = lower, U = T(lower) }) do
        local values, q = linalg.eigh(given, half)
        orthonormal(q)
        near(symmetric, (q * values:unsqueeze(-2)):matmul(T(q)), scale)
        near(values, linalg.eigvalsh(given, half), scale)
        assert.is_true(values:equal((values:sort(-1))))
      end
    end)
  end)

  it("holds at a size where LAPACK works in blocks", function()
    moth.seed(2)
    local a = moth.randn({ 150, 140 }, DOUBLE) / 30
    local gram, u, s, vh = T(a):matmul(a) + moth.eye(140), linalg.svd(a, false)
    local l, values, vectors = linalg.cholesky(gram), linalg.eigh(gram)
    near(a, (u * s):matmul(vh))
    near(a, moth.matmul(linalg.qr(a, "complete")))
    near(gram, l:matmul(T(l)))
    near(gram, (vectors * values):matmul(T(vectors)))
  end)

  it("has PyTorch's gradients", function()
    local function squared(...)
      return moth.cat(moth.map({ ... }, function(t) return t:square():flatten() end))
    end
    for _, n in ipairs({ 3, 6 }) do
      local function cholesky(a) return linalg.cholesky(a + 8 * moth.eye(n), { upper = n == 3 }) end
      local function svd(a) return moth.cat({ squared(linalg.svd(a, false)), squared(linalg.svd(T(a), false)) }) end
      as_recorded("cholesky " .. n, cholesky, { n, n })
      as_recorded("eigh " .. n, function(a) return squared(linalg.eigh(a, "U")) end, { n, n })
      as_recorded("svd " .. n, svd, { n, n - 1 })
      local function pinv(a, b) return linalg.pinv(a:matmul(b), { rtol = 1e-9 }) end
      as_recorded("pinv of rank 2, " .. n, pinv, { n, 2 }, { 2, n + 1 })
    end
  end)

  it("of a matrix without elements has identities", function()
    local u, s, vh = linalg.svd(moth.zeros({ 2, 0, 6 }))
    assert.same({ { 2, 0, 0 }, { 2, 0 } }, { u:shape(), s:shape() })
    near(moth.eye(6):expand({ 2, 6, 6 }), vh)
    near(moth.eye(3), (linalg.qr(moth.zeros({ 3, 0 }), "complete")))
    near(moth.eye(7), (linalg.qr(moth.zeros({ 7, 0 }), "complete")))
    assert.same({ 2 ^ 40, 0, 0 }, linalg.cholesky(moth.zeros({ 2 ^ 40, 0, 0 })):shape())
  end)
end)

describe("a solver", function()
  it("pivots, and broadcasts both sides", function()
    moth.seed(3)
    for n = 1, 7 do
      local shuffled = moth.eye(n, DOUBLE):index_select(1, moth.randperm(n))
      local a, b = shuffled + moth.rand({ 3, 1, n, n }, DOUBLE):triu(2) / n, moth.randn({ 5, n, 2 }, DOUBLE)
      near(b:expand({ 3, 5, n, 2 }), a:matmul(linalg.solve(a, b)))
      near(T(b):expand({ 3, 5, 2, n }), linalg.solve(a, T(b), { left = false }):matmul(a))
      near(b[1]:select(2, 1), a[1][1]:matmul(linalg.solve(a[1][1], b[1]:select(2, 1))))
      near(moth.ones({ 3, 1 }, DOUBLE), linalg.det(a) * linalg.det(linalg.inv(a)))
    end
  end)

  it("gives the least norm among the least squares, and the rank", function()
    local x, residuals, rank = linalg.lstsq(moth.ones({ 5, 2 }), moth.tensor({ 0, 1, 2, 3, 4 }), { driver = "gelsd" })
    close({ { 1, 1 }, { 10 }, 1 }, { x, residuals, rank })
  end)

  it("drops the singular values that are within a tolerance", function()
    local a = moth.eye(3) * moth.tensor({ 4, -2, 1 })
    for _, options in ipairs({ { atol = 1 }, { rtol = 0.25 }, { rcond = 0.3, hermitian = true } }) do
      close({ 0.25, -0.5, 0 }, linalg.pinv(a, options):diagonal())
    end
  end)

  it("takes no more memory for the gradient of a shared matrix than for the sides", function()
    local a, b = moth.eye(60):requires_grad_(), moth.ones({ 500, 60, 1 })
    local largest = 0
    local watch = moth.mode({
      name = "watch",
      fallback = function(_, call)
        local result = call:forward()
        moth.map(result, function(t) largest = math.max(largest, t:numel()) end)
        return result
      end,
    })
    moth.with(watch, function() linalg.solve(a, b):sum():backward() end)
    assert.same({ b:numel(), -500 }, { largest, a.grad:get(1, 2) })
  end)
end)

describe("a derivative", function()
  local function symmetric(a) return a:matmul(T(a)) + moth.eye(a:size(1)) end
  local FUNCTIONS = {
    solve = function(a) return linalg.solve(a, a:select(2, 1):sin()) end,
    solve_triangular = function(a) return linalg.solve_triangular(a, a:sin(), { upper = true, left = false }) end,
    det = linalg.det,
    slogdet = function(a) return (select(2, linalg.slogdet(a))) end,
    cholesky = function(a) return linalg.cholesky(symmetric(a)) end,
    qr = function(a) return moth.cat({ linalg.qr(a:narrow(1, 1, 2)) }, 2) end,
    eigh = function(a) return select(2, linalg.eigh(symmetric(a))):square() end,
    eigvalsh = function(a) return linalg.eigvalsh(symmetric(a)) end,
    svd = function(a) return linalg.svd(a:narrow(2, 1, 2), false):square() end,
    svdvals = linalg.svdvals,
    pinv = function(a) return linalg.pinv(a:narrow(1, 1, 2)) end,
  }
  for name, fn in pairs(FUNCTIONS) do
    it("of " .. name .. " holds forwards and twice", function()
      moth.seed(4)
      local a = moth.rand({ 3, 3 }, DOUBLE) + moth.eye(3)
      moth.testing.gradcheck(fn, a, { check_forward_ad = true })
      moth.testing.gradcheck(moth.grad(function(x) return fn(x):sin():sum() end), a)
    end)
  end

  it("is finite at equal values, where the vectors are not used", function()
    for _, n in ipairs({ 3, 5 }) do
      local eye = moth.eye(n)
      near(eye, moth.grad(function(a) return linalg.eigh(a):sum() end)(eye))
      near(eye, moth.grad(function(a) return select(2, linalg.svd(a)):sum() end)(eye))
      near(-moth.ones({ n, n }), moth.grad(function(a) return linalg.pinv(a):sum() end)(eye))
      near(moth.ones({ n }), select(2, moth.jvp(linalg.eigvalsh, eye, eye)))
    end
  end)

  it("of pinv is finite at equal values in a scan and in a traced graph too", function()
    local function total(a) return linalg.pinv(a):sum() end
    local function scanned(a)
      return moth.scan(function(c) return linalg.pinv(c) end, a, 3):sum()
    end
    local eye = moth.eye(3)
    for _, fn in ipairs({ scanned, moth.trace(total, eye), moth.trace(scanned, eye) }) do
      near(-moth.ones({ 3, 3 }), moth.grad(fn)(eye))
    end
  end)

  it("of det is the cofactors of a singular matrix too", function()
    near(moth.tensor({ { 4, -2 }, { -2, 1 } }), moth.grad(linalg.det)(moth.tensor({ { 1, 2 }, { 2, 4 } })))
    for n = 1, 6 do
      local a, cofactors = moth.eye(n, DOUBLE) * 2, moth.zeros({ n, n }, DOUBLE)
      a:set(1, 1, 0)
      cofactors:set(1, 1, 2 ^ (n - 1))
      near(cofactors, moth.grad(linalg.det)(a))
      if n > 1 then near(a * 0, moth.grad(linalg.det)(a * 0)) end
    end
  end)

  it("of a complete Q that is not unique is refused", function()
    local function loss(a) return linalg.qr(a, "complete"):sum() end
    raises(function() moth.grad(loss)(moth.eye(3, 2)) end, "not unique")
  end)
end)

describe("a bad matrix", function()
  for _, n in ipairs({ 3, 6 }) do
    it(("of %dx%d that is singular or indefinite is named"):format(n, n), function()
      for bad = 1, 5 do
        local a = moth.eye(n):tile({ 5, 1, 1 })
        a[bad], a[5] = 1, 1
        raises(function() linalg.inv(a) end, ("matrix %d of the batch is singular"):format(bad))
        raises(function() linalg.cholesky(a) end, ("matrix %d of the batch is not positive definite"):format(bad))
      end
      local ones = moth.ones({ n, n })
      raises(function() linalg.solve(ones, ones[1]) end, "linalg_solve: the matrix is singular")
      assert.same({ 0, 0, -INF }, moth.stack({ linalg.det(ones), linalg.slogdet(ones) }):totable())
      assert.is_false(linalg.solve_triangular(ones * 0, ones, { upper = true }):isfinite():any():item())
    end)

    it(("of %dx%d with NaN or infinity gives NaN or an error"):format(n, n), function()
      for _, value in ipairs({ NAN, INF }) do
        local a = moth.eye(n) + 0.1
        a:set(2, 1, value)
        for _, name in ipairs({ "eigh", "eigvalsh", "svd", "svdvals", "pinv" }) do
          raises(function() linalg[name](a) end, "NaN or infinity")
        end
        raises(function() linalg.cholesky(a) end, "not positive definite")
        assert.is_false(linalg.det(a):isfinite():item())
        assert.is_false(select(2, linalg.qr(a)):isfinite():all():item())
        if value ~= INF then assert.is_true(linalg.inv(a):isnan():any():item()) end
      end
    end)
  end

  it("of another shape is refused", function()
    local wide = moth.ones({ 2, 3 })
    raises(function() linalg.inv(wide) end, "square matrix", "2x3")
    raises(function() linalg.svd(wide[1]) end, "needs a matrix")
    raises(function() linalg.solve(moth.eye(3), wide) end, "3 rows", "2x3")
    raises(function() linalg.lstsq(wide, wide[1]) end, "2 rows")
    raises(function() linalg.qr(wide, "full") end, "mode must be")
    raises(function() linalg.eigh(moth.eye(2), "X") end, "UPLO")
    raises(function() linalg.svdvals(moth.ones({}):expand({ 2 ^ 31, 1 })) end, "32-bit")
  end)
end)
