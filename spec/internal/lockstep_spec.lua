--- A deterministic context, within one process. spec/system/lockstep compares processes.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local raises = helpers.raises
local REFUSED = ": cannot run in a deterministic context"

local function same(expected, got, what) assert.is_true(got:equal(expected), what) end

describe("a deterministic context", function()
  before_each(function()
    moth.configure({ deterministic = true })
    moth.seed(1)
  end)
  after_each(function() moth.configure({ deterministic = false }) end)

  it("refuses an op that may differ, by name, however it is reached", function()
    local x = moth.rand({ 5000 })
    moth.configure({ deterministic = false })
    local graph, compiled = moth.trace(moth.lgamma, x), moth.compile(function(t) return (t + 1):lgamma() * 2 end)
    x:lgamma()
    compiled(x)
    moth.configure({ deterministic = true })
    for _, fn in ipairs({ moth.lgamma, graph, compiled, moth.vmap(moth.lgamma) }) do
      raises(function() fn(x) end, "lgamma" .. REFUSED)
    end
    raises(function() x:lgamma_() end, "lgamma_" .. REFUSED)
    raises(function() moth.linalg.inv(moth.eye(3)) end, "linalg_solve" .. REFUSED)
    raises(function() moth.eye(3):to_sparse() end, "to_sparse" .. REFUSED)
    assert.same({ 5000 }, x:to("meta"):lgamma():shape())
  end)

  it("runs a library's composites, and its kernels only if their op has the tag", function()
    local lib, core, x = moth.library("lockstep"), moth.library("core", { fragment = true }), moth.ones({ 2 })
    finally(function()
      lib:close()
      core:close()
    end)
    local function twice(t) return t * 2 end
    lib:def("composed(Tensor x) -> Tensor")
    lib:def("unknown(Tensor x) -> Tensor")
    lib:def("promised(Tensor x) -> Tensor", { tags = { deterministic = true } })
    lib:impl("composed", twice)
    lib:impl("unknown", "cpu", twice)
    lib:impl("promised", "cpu", twice)
    same(x * 2, moth.ops.lockstep.composed(x))
    same(x * 2, moth.ops.lockstep.promised(x))
    raises(function() moth.ops.lockstep.unknown(x) end, "lockstep::unknown" .. REFUSED, "tag")
    core:impl("exp", "cpu", twice)
    raises(function() x:exp() end, "exp" .. REFUSED, "Moth's own")
  end)

  it("refuses a graph's power of a number", function()
    local function squared(t, n) return t * n ^ 2 end
    raises(function() moth.trace(squared, moth.ones({ 2 }), 3) end, "^ on a number")
    moth.configure({ deterministic = false })
    local graph = moth.trace(squared, moth.ones({ 2 }), 3)
    moth.configure({ deterministic = true })
    raises(function() graph(moth.ones({ 2 }), 3) end, "^ on a number")
  end)

  it("plans a function anew that was compiled or traced outside it", function()
    local x, weight = moth.randn({ 70, 300 }), moth.randn({ 100, 300 })
    local function fn(t) return (t:linear(weight):sin() * 3):exp():sum(2), (t * 2):tanh():exp() end
    local expected = { fn(x) }
    moth.configure({ deterministic = false })
    for _, prepared in ipairs({ moth.compile(fn), moth.trace(fn, x) }) do
      for _, deterministic in ipairs({ false, false, true, true }) do
        moth.configure({ deterministic = deterministic })
        local sums, each = prepared(x)
        assert.is_true(not deterministic or sums:equal(expected[1]) and each:equal(expected[2]))
      end
    end
  end)

  it("reduces compiled as it does plain", function()
    for _, shape in ipairs({ { 3000, 2 }, { 3000, 4 }, { 70, 900 }, { 900, 70 } }) do
      local x = moth.randn(shape)
      for name in ("sum mean amax amin"):gmatch("%S+") do
        for _, dim in ipairs({ 1, 2, { 1, 2 } }) do
          local function fn(t) return 1 / moth[name](t * t:abs():gt(1), dim) end -- which shows the sign of a zero
          same(fn(x), moth.compile(fn)(x), name)
        end
      end
    end
  end)

  for _, dtype in ipairs({ "float32", "float64", "bfloat16" }) do
    local function randn(...) return moth.randn({ ... }, { dtype = dtype }) end

    --- Each has the shape of a row, the rows in a large batch, and a function of a batch.
    local function functions()
      local square, wide, filters, planes = randn(40, 600), randn(3000, 300), randn(20, 8, 3, 3), randn(8, 1, 3, 3)
      local cell, mean, variance = moth.nn.LSTM(9, 40, { batch_first = true }):to(dtype), randn(8), randn(8):abs()
      return {
        linear = { { 600 }, 300, function(x) return x:linear(square, square[1]:slice(1, 1, 40)) end },
        matmul = { { 3000 }, 20, function(x) return x:matmul(wide) end },
        vector = { { 600 }, 40, function(x) return x:matmul(square[1]) end },
        stack = { { 5, 40 }, 20, function(x) return x:matmul(x:transpose(2, 3)) end },
        conv2d = { { 8, 12, 12 }, 9, function(x) return x:conv2d(filters, nil, 1, 1) end },
        depthwise = { { 8, 12, 12 }, 9, function(x) return x:conv2d(planes, { groups = 8 }) end },
        transposed = { { 20, 5, 5 }, 9, function(x) return x:conv_transpose2d(filters, { stride = 2 }) end },
        pools = { { 3, 9, 9 }, 20, function(x) return x:avg_pool2d(3, 1):max_pool2d(2) end },
        sum = { { 2500 }, 40, function(x) return x:sum(2) end },
        long_sum = { { 140000 }, 5, function(x) return x:sum(2) end },
        columns = { { 300, 3 }, 300, function(x) return x:transpose(1, 2):contiguous():sum(1) end },
        variance = { { 70 }, 40, function(x) return x:var(2) + x:norm(2, 2) end },
        softmax = { { 5 }, 200, function(x) return x:softmax(2) + x:t():log_softmax(1):t() end },
        long_softmax = { { 300 }, 20, function(x) return x:softmax(2) end },
        norms = {
          { 8, 30 },
          20,
          function(x) return x:batch_norm(mean, variance):layer_norm({ 30 }):rms_norm({ 30 }) end,
        },
        losses = { { 7 }, 100, function(x) return x:cross_entropy(x:argmin(2), { reduction = "none" }) end },
        attention = { { 2, 20, 8 }, 9, function(x) return x:scaled_dot_product_attention(x, x) end },
        recurrence = { { 12, 9 }, 70, function(x) return (cell(x)) end },
      }
    end

    it("gives a row of " .. dtype .. " the same bits in any batch and layout", function()
      moth.no_grad(function()
        for name, case in pairs(functions()) do
          local count, fn = case[2], case[3]
          local batch = randn(count, unpack(case[1]))
          local all, turned = fn(batch), batch:movedim(1, -1):contiguous():movedim(-1, 1)
          same(all, fn(turned), name .. ", transposed")
          for _, first in ipairs({ count, count - 2, math.floor(count / 2) }) do
            same(all:slice(1, first), fn(batch:slice(1, first)), ("%s, from row %d"):format(name, first))
          end
        end
      end)
    end)
  end

  it("keeps a row's sum beside one that overflows float32 on the way", function()
    local x = moth.randn({ 2, 500 })
    local alone = x[1]:sum()
    x[2]:slice(1, 1, 250):fill_(3e38)
    x[2]:slice(1, 251):fill_(-3e38)
    assert.same({ alone:item(), 0 }, x:sum(2):totable())
  end)
end)
