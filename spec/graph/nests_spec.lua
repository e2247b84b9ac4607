--- Loop nests on the block executor. spec/system/commands/generated_spec.lua has the other executor.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local nests = require("spec.support.nests")

local close, raises = helpers.close, helpers.raises

--- Holds a compiled function against the plain one, and returns how many kernels it runs once it is warm.
local function kernels_of(fn, ...)
  local compiled, expected = moth.compile(fn), fn(...)
  for _ = 1, 6 do
    nests.compare({ expected }, { moth.scope(compiled, ...) }, 1e-5, "the compiled function")
  end
  return moth.compile_stats(compiled).kernels
end

describe("a loop nest", function()
  after_each(function() moth.configure({ threads = 0 }) end)

  it("agrees with plain ops on random programs, and has the same bits on any number of threads", function()
    for seed = 1, tonumber(os.getenv("MOTH_NESTS")) or 24 do
      nests.check(seed)
    end
  end)

  it("holds a stencil of slices", function()
    local function inner(t, down, right) return t:slice(1, 2 + down, down - 2):slice(2, 2 + right, right - 2) end
    local function laplacian(u)
      return inner(u, -1, 0) + inner(u, 1, 0) + inner(u, 0, -1) + inner(u, 0, 1) - 4 * inner(u, 0, 0)
    end
    for _, shape in ipairs({ { 90, 70 }, { 1500, 7 }, { 50, 60, 3 }, { 40, 30, 9 } }) do
      assert.equal(1, kernels_of(laplacian, moth.randn(shape)))
    end
  end)

  it("holds pads and broadcasts of a grid of points", function()
    local function spread(x, by_row, by_point, by_component)
      return (x:pad({ 0, 0, 1, 0, 0, 2 }) - x:pad({ 0, 0, 0, 1, 2, 0 }) + by_row) * by_point + by_component
    end
    for _, size in ipairs({ { 300, 16 }, { 80, 20 }, { 5, 700 } }) do
      local rows, columns = size[1] + 2, size[2] + 1
      local x, by_row, by_point =
        moth.randn({ size[1], size[2], 3 }), moth.randn({ rows, 1, 3 }), moth.randn({ rows, columns, 1 })
      assert.equal(1, kernels_of(spread, x, by_row, by_point, moth.randn({ 3 })))
    end
  end)

  it("holds a gather, and an index out of range still raises", function()
    local function stretch(x, from, to) return (x:index_select(1, to) - x:index_select(1, from)):square():sum(2) end
    local x, from = moth.randn({ 500, 3 }), moth.randint(1, 500, { 5000 })
    assert.equal(1, kernels_of(stretch, x, from, moth.randint(1, 500, { 5000 })))
    raises(function() moth.compile(stretch)(x, from, from + 500) end, "index_select", "out of range")
  end)

  it("sums all pairs, and their gradient, without storing them", function()
    local function energy(x)
      return ((x:unsqueeze(1) - x:unsqueeze(2)):square():sum(3) + 1):rsqrt():sum(2):square():sum()
    end
    local x = moth.randn({ 700, 3 })
    for _, fn in ipairs({ energy, moth.grad(energy) }) do
      local compiled, expected = moth.compile(fn), moth.scope(fn, x)
      collectgarbage()
      moth.configure({ max_bytes = moth.memory().bytes + 700 * 700 * 2 })
      local ok, got = pcall(moth.scope, compiled, x)
      moth.configure({ max_bytes = 0 })
      assert(ok, got)
      nests.compare({ expected }, { got }, 1e-5, "the compiled function")
    end
  end)

  it("counts, and sums a short dimension, to the bits of the plain op", function()
    local x = moth.randn({ 300, 3 }) * moth.tensor({ 1, 1e4, 1e-3 })
    x:slice(1, 1, 9):zero_()
    local function near(p) return (p:unsqueeze(1) - p:unsqueeze(2)):abs():lt(1) end
    for _, fn in ipairs({
      function(p) return near(p):sum(2) end,
      function(p) return near(p):sum(3) end,
      function(p) return near(p):logical_and(p:gt(0)):sum() end,
      function(p) return 1 / (p:unsqueeze(1) * -p:unsqueeze(2)):sum(3) end,
      function(p) return (p:t():unsqueeze(2) * p:t():unsqueeze(3)):mean(1) end,
    }) do
      local compiled = moth.compile(fn)
      for _ = 1, 6 do
        nests.compare({ fn(x) }, { moth.scope(compiled, x) }, 0, "the compiled function")
      end
    end
  end)

  it("sums as accurately as the plain op, also past float32's range", function()
    local total = moth.compile(function(x, dim) return (x * 1):sum(dim) end)
    close(0.1 * 2 ^ 21, total(moth.full({ 2 ^ 21 }, 0.1)):item(), 1e-6 * 2 ^ 21)
    close(0.1 * 2 ^ 15, total(moth.full({ 2 ^ 15, 64 }, 0.1), 1):amax():item(), 1e-6 * 2 ^ 15)
    local huge = moth.full({ 128, 128 }, 3e38)
    huge:slice(1, 65):neg_()
    assert.equal(0, total(huge):item())
    assert.equal(0, total(huge, 1):abs():amax():item())
  end)

  it("is the step of a scan", function()
    for seed = 1, 12 do
      local program = nests.program(seed, false)
      local fn, inputs = nests.function_of(program), nests.inputs(program, 0)
      local function step(scale)
        return scale * 0.5, (fn(inputs[1] * scale, inputs[2] * 1, inputs[3] * 1, inputs[4] * 1))
      end
      local scale, rows = moth.tensor(1, { dtype = program.dtype }), {}
      local start = scale
      for i = 1, 3 do
        scale, rows[i] = step(scale)
      end
      nests.compare({ scale, moth.stack(rows) }, { moth.scan(step, start, 3) }, 2e-4, "seed " .. seed)
    end
  end)
end)

describe("a large composite", function()
  local function exact(fn, ...)
    return fn(unpack(moth.map({ ... }, function(t) return t:to("float64") end)))
  end

  it("gives what its parts do", function()
    local x, y = moth.randn({ 400, 350 }) + 50, moth.rand({ 400, 350 })
    for _, fn in ipairs({
      function(a) return a:var(1) end,
      function(a) return a:std(2) end,
      function(a) return a:norm() end,
      function(a, b) return moth.binary_cross_entropy_with_logits(a - 50, b) end,
    }) do
      local function by_parts(a, b) return moth.vmap(fn)(a:unsqueeze(1), b:unsqueeze(1))[1] end
      close(exact(by_parts, x, y):to("float32"), fn(x, y), 1e-5)
    end
  end)

  it("holds no differences in cdist, or in its gradient", function()
    local a, b = moth.randn({ 500, 3 }), moth.randn({ 400, 3 })
    b[1]:copy_(a[1])
    for _, p in ipairs({ 1, 2, 3, math.huge }) do
      local function direct(x) return (x:unsqueeze(2) - b):norm(p, 3) end
      local function slope(fn)
        return moth.grad(function(x) return fn(x):square():mean() end)(a)
      end
      local function fused(x) return moth.cdist(x, b, p) end
      close(direct(a), fused(a), 1e-5)
      close(slope(direct), slope(fused), 1e-5)
    end
    collectgarbage()
    moth.configure({ max_bytes = moth.memory().bytes + 2 * 500 * 400 * 4 })
    local ok, raised = pcall(moth.cdist, a, b)
    moth.configure({ max_bytes = 0 })
    assert(ok, raised)
  end)

  it("leaves nothing deferred after an error", function()
    local x = moth.randn({ 400, 350 })
    raises(function() moth.binary_cross_entropy_with_logits(x, x, moth.ones({ 7 })) end, "nests_spec.lua", "7")
    local before = moth.memory().bytes
    local doubled = x * 2
    assert.is_true(moth.memory().bytes >= before + doubled:numel() * 4)
  end)

  it("is one op to a mode", function()
    local log = {}
    moth.with(helpers.spy("spy", log), moth.var, moth.randn({ 400, 350 }))
    assert.same({ "spy:var" }, log)
  end)
end)

describe("a power that has a loop of its own", function()
  it("is pow at the edges too", function()
    local edges = { 0, -1 / math.huge, 1, -1, -2.5, 0.3, 1e10, math.huge, -math.huge, 0 / 0 }
    for _, dtype in ipairs({ "float32", "float64" }) do
      local x = moth.tensor(edges, { dtype = dtype })
      for _, p in ipairs({ 3, -1, -2, 1.5, -1.5, -2.5 }) do
        local expected = x ^ moth.full(x:shape(), p, { dtype = dtype })
        assert(expected:allclose(x ^ p, 1e-6, 0, true), ("%s ^ %s"):format(dtype, p))
      end
    end
  end)
end)
