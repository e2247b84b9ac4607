local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints = helpers.close, helpers.raises, helpers.ints
local tensor, INF, NAN = moth.tensor, math.huge, 0 / 0

local function gradient(values, fn)
  local x = tensor(values):requires_grad_()
  fn(x):sum():backward()
  return x.grad
end

describe("sum", function()
  it("stays accurate over 10^8 elements of float32", function()
    local tenths = moth.full({ 1000 }, 0.1)
    close(1e8 * tenths:get(1), tenths:expand({ 1e5, 1000 }):sum(), 1e-6)
  end)
end)

describe("assert_all", function()
  local splitter = moth.wrapper({
    name = "splitter",
    fallback = function(self, call)
      assert(not call.op.tags.data_dependent, "a composite read the elements")
      return call.op.tags.composite and call:decompose() or self:wrap(self:unwrap(call):forward())
    end,
  })

  it("raises its message unless every element is true", function()
    assert.is_true(tensor({ 1, NAN }):assert_all("100% must be set"):item())
    raises(function() tensor({ 1, 0 }):assert_all("100% must be set") end, "statistics_spec.lua:", "100% must be set")
  end)

  it("lets a composite check elements under a wrapper that cannot read them, and on meta", function()
    close({ 1, 0 }, splitter:wrap(tensor({ 1, 0 })):bernoulli().inner)
    raises(function() splitter:wrap(tensor({ 2 })):bernoulli() end, "bernoulli: each probability")
    assert.equal("meta", tensor({ 0 }):to("meta"):assert_all("never raised"):device())
  end)
end)

describe("var and std", function()
  local x = tensor({ { 1, 2, 6 }, { 4, 4, 4 } })

  it("divide by the count less the correction", function()
    close(3.1, x:var())
    close({ 7, 0 }, x:var(2))
    close({ { 14 / 3 }, { 0 } }, x:var(-1, { unbiased = false, keepdim = true }))
    close({ 1.5, 1, 1 }, x:std(1, false))
    close({ 15.5 / 6, math.sqrt(3.1) }, { x:var(false), x:std(true) })
    close({ 28, 0 }, x:var(2, { correction = 2.5 }))
  end)

  it("give NaN or infinity without degrees of freedom", function()
    close({ INF, NAN }, x:var(2, { correction = 5 }))
    close(NAN, tensor(1):std())
    close({ NAN, NAN }, moth.zeros({ 0, 2 }):var(1))
  end)

  it(
    "are accurate where the mean dwarfs the spread",
    function() close(0.25, tensor({ 1e7, 1e7 + 1 }):tile(500):var({ correction = 0 }), 1e-7) end
  )

  it("do not overflow on the way in float16", function()
    local spread = tensor({ -1000, 1000 }, { dtype = "float16" }):std({ correction = 0 })
    assert.same({ "float16", 1000 }, { spread:dtype(), spread:item() })
  end)

  it("have a gradient of 0 where all elements are equal", function()
    close({ { -0.5, 0, 0.5 }, { 0, 0, 0 } }, gradient({ { 1, 2, 3 }, { 4, 4, 4 } }, function(t) return t:std(2) end))
  end)

  it("refuse integers, and two corrections", function()
    raises(function() ints({ 1, 2 }):var() end, "var: needs a float dtype, got int64")
    raises(function() x:std({ unbiased = true, correction = 1 }) end, "std: takes unbiased or correction, not both")
  end)
end)

describe("logsumexp", function()
  it("neither overflows nor underflows", function()
    local x = tensor({ { 1000, 1000 }, { -1000, -1000 } })
    close({ 1000 + math.log(2), math.log(2) - 1000 }, x:logsumexp(2), 1e-7)
    close({ { 1000 + math.log(2) } }, x:logsumexp({ 1, 2 }, true), 1e-7)
    close(math.log(1e5), moth.zeros({ 1e5 }, { dtype = "float16" }):logsumexp(), 1e-3)
  end)

  it("handles infinity, NaN, integers and an empty set", function()
    close({ -INF, INF, 1, NAN }, tensor({ { -INF, -INF }, { INF, 1 }, { -INF, 1 }, { NAN, 1 } }):logsumexp(2))
    close({ 0, 1 }, gradient({ -INF, 1 }, moth.logsumexp))
    close({ { 0, 0 }, { 0.5, 0.5 } }, gradient({ { -INF, -INF }, { 0, 0 } }, function(x) return x:logsumexp(2) end))
    close(math.log(2), ints({ 0, 0 }):logsumexp(1))
    close({ -INF, -INF }, moth.zeros({ 2, 0 }):logsumexp(2))
  end)
end)

describe("norm", function()
  local NORMS =
    { [2] = 5, [1] = 7, [0] = 2, [3] = 91 ^ (1 / 3), [0.5] = (3 ^ 0.5 + 2) ^ 2, [INF] = 4, [-INF] = 0, [-1] = 0 }

  for p, expected in pairs(NORMS) do
    it("of order " .. p .. " has its value, and a gradient of 0 at 0", function()
      close(expected, tensor({ 3, 0, -4 }):norm(p))
      close({ 0, 0 }, gradient({ 0, 0 }, function(x) return x:norm(p) end))
      close(0, gradient({ 3, 0, -4 }, function(x) return x:norm(p) end)[2])
    end)
  end

  it("takes dimensions and a dtype, and does not overflow on the way in float16", function()
    local x = tensor({ { 3000, 4000 }, { 0, 1 } }, { dtype = "float16" })
    close({ { 5000 }, { 1 } }, x:norm(2, -1, true))
    assert.equal("float64", x:norm({ dtype = "float64" }):dtype())
    raises(function() ints({ 1 }):norm() end, "norm: needs a float dtype, got int64")
  end)
end)

describe("allclose and equal", function()
  it("allclose scales its tolerance by the second tensor, and broadcasts", function()
    assert.is_true(tensor({ 1, 2 }):allclose(tensor(2), 0.5, 0))
    assert.is_false(tensor(2):allclose(tensor({ 1, 2 }), 0.5, 0))
    assert.is_true(tensor({ 1 }, { dtype = "uint8" }):allclose(tensor({ 2 }, { dtype = "uint8" }), { atol = 1 }))
  end)

  it("allclose matches an infinity only with itself, and NaN only if asked", function()
    assert.is_true(tensor(INF):allclose(tensor(INF)))
    assert.is_false(tensor(1):allclose(tensor(INF)))
    assert.is_false(tensor(NAN):allclose(tensor(NAN)))
    assert.is_true(tensor(NAN):allclose(tensor(NAN), { equal_nan = true }))
  end)

  it("allclose refuses two dtypes, and a negative tolerance", function()
    raises(function() tensor(1):allclose(ints(1)) end, "allclose: got float32 and int64")
    raises(function() tensor(1):allclose(tensor(1), -1) end, "allclose: rtol and atol cannot be negative")
  end)

  it("equal compares shapes and values, but not dtypes", function()
    assert.is_true(tensor({ 1, 2 }):equal(ints({ 1, 2 })))
    assert.is_true(moth.zeros({ 0 }):equal(moth.zeros({ 0 })))
    assert.is_false(tensor({ 1, 1 }):equal(tensor({ 1 })))
    assert.is_false(tensor(NAN):equal(tensor(NAN)))
  end)
end)

it("histc puts equal elements in the middle bin, however large they are", function()
  assert.same({ 0, 2, 0 }, moth.tensor({ 1e9, 1e9 }):histc(3):totable())
  assert.same({ 0, 0, 2, 0 }, moth.tensor({ 1, 1 }):histc(4):totable())
end)
