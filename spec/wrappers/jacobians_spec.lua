local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

describe("vjp", function()
  it("gives the value, a pull-back that can be used again, and the further results", function()
    local function f(p, k) return { area = p.w * p.h * k, sides = { p.w + p.h } }, "word" end
    local value, pull_back, word = moth.vjp(f, { w = T(2), h = T(3), name = "box" }, 10)
    close({ { area = 60, sides = { 5 } }, "word" }, { value, word })
    close({ w = 31, h = 21, name = "box" }, pull_back({ area = T(1), sides = { T(1) } }))
    close({ w = 2, h = 2, name = "box" }, pull_back({ area = T(0), sides = { T(2) } }))
    raises(function() pull_back({ area = T(1) }) end, 'vjp: the gradient of the result["sides"]')
    raises(
      function() pull_back({ area = T({ 1 }), sides = { T(1) } }) end,
      "must be float32 {} on cpu, got float32 {1}"
    )
    raises(function() moth.vjp(moth.item, T(1)) end, "vjp", "first result")
  end)

  it("leaves the gradient that it is given alone", function()
    local _, pull_back = moth.vjp(function(x) return x:clone():index_put_({ helpers.ints({ 1 }) }, 0) end, T({ 1, 2 }))
    local given = T({ 3, 4 })
    close({ { 0, 40 }, { 3, 4 } }, { pull_back(given):mul_(10), given })
  end)
end)

for _, name in ipairs({ "jacrev", "jacfwd" }) do
  local jacobian = moth[name]

  describe(name, function()
    it("has the result's dimensions, and then the argument's", function()
      local m = T({ { 1, 2, 3 }, { 4, 5, 6 } })
      close(m, jacobian(function(x) return m:matmul(x) end)(T({ 1, 1, 1 })))
      assert.same({ 3, 2, 2, 3 }, jacobian(moth.t)(m):shape())
      close(6, jacobian(moth.square)(T(3)))
      assert.same({ 0, 0 }, jacobian(moth.sin)(moth.zeros({ 0 })):shape())
    end)

    it("takes and gives trees, passes other arguments, and returns the further results", function()
      local function f(p, k) return { p.a * k, sum = p.a:sum() * p.b, fixed = T(1) }, p.b + 1 end
      local blocks, further = jacobian(f)({ a = T({ 1, 2 }), b = T(5) }, 3)
      close({ a = { { 3, 0 }, { 0, 3 } }, b = { 0, 0 } }, blocks[1])
      close({ { a = { 5, 5 }, b = 3 }, { a = { 0, 0 }, b = 0 }, 6 }, { blocks.sum, blocks.fixed, further })
      close({ { { 2 } } }, { unpack(jacobian(function(list) return list[1] * 2 end)({ T({ 1 }) })) })
    end)

    it("draws random numbers once, also under vmap, whose examples each draw their own", function()
      local function f(x)
        local y = x:sum() * moth.rand({ 2 })
        return y, y
      end
      local blocks, values = moth.vmap(jacobian(f))(moth.full({ 3, 4 }, 0.25))
      close(values:unsqueeze(3):expand({ 3, 2, 4 }), blocks)
      assert.is_false(values[1]:equal(values[2]))
    end)

    it("refuses what it cannot differentiate", function()
      raises(function() jacobian(moth.sin, T(1)) end, name, "takes only a function")
      raises(function() jacobian(moth.sin)(helpers.ints({ 1 })) end, name, "float")
      raises(function() jacobian(moth.argmax)(T({ 1 })) end, name, "the result", "float")
    end)
  end)
end

describe("hessian", function()
  it("has a block for each pair of tensors, and can be differentiated", function()
    local function f(p) return (p.a * p.a):sum() * p.b end
    local at = { a = T({ 1, 2 }), b = T(3) }
    local expected = { a = { a = { { 6, 0 }, { 0, 6 } }, b = { 2, 4 } }, b = { a = { 2, 4 }, b = 0 } }
    close({ expected, expected }, { moth.hessian(f)(at), (moth.jacfwd(moth.jacrev(f))(at)) })
    close(24 * 2, moth.grad(moth.hessian(function(x) return x ^ 4 end))(T(2)))
  end)
end)

describe("the gradients of a transform", function()
  local function sum_of_both(p, weights) return ((p.a + p.b) * weights):sum() end

  it("are not copied under vmap", function()
    local counts = {}
    local counting = moth.mode({
      name = "counting",
      fallback = function(_, call)
        counts[call.op.name] = (counts[call.op.name] or 0) + 1
        return call:forward()
      end,
    })
    local each = moth.vmap(moth.grad(function(w, x) return x:linear(w):tanh():sum() end), { false, 1 })
    assert.same({ 5, 2, 3 }, moth.with(counting, each, moth.ones({ 2, 3 }), moth.ones({ 5, 3 })):shape())
    assert.is_truthy(counts.matmul)
    assert.is_nil(counts.clone)
  end)

  it("share no memory with each other under vmap", function()
    local p, weights = { a = T({ 1, 2 }), b = T({ 3, 4 }) }, T({ { 5, 6 }, { 7, 8 } })
    local gradients = moth.vmap(moth.grad(sum_of_both), { false, 1 })(p, weights)
    gradients.a:zero_()
    close(weights, gradients.b)
  end)

  it("share none with the gradient that they were given", function()
    local _, pull_back = moth.vjp(function(x) return x + 1 end, T({ 1, 2 }))
    local given = T({ { 5, 6 }, { 7, 8 } })
    pull_back(given[1]):zero_()
    moth.vmap(pull_back)(given):zero_()
    close({ { 5, 6 }, { 7, 8 } }, given)
  end)

  it("share none with what a hook returns", function()
    local kept = T({ 5, 6 })
    moth
      .grad(function(x)
        x:register_hook(function() return kept end)
        return x:sum()
      end)(T({ 1, 2 }))
      :zero_()
    close({ 5, 6 }, kept)
  end)
end)
