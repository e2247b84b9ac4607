--- The special functions, activations and losses where the matrix does not reach: far ends, corners and errors.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, ints, raises = helpers.close, helpers.ints, helpers.raises
local INF, NAN = math.huge, 0 / 0

local function doubles(values) return moth.tensor(values, { dtype = "float64" }) end

local function slopes(fn, x)
  return (moth.grad(function(t) return fn(t):sum() end)(x))
end

local function relatively(expected, got, tolerance)
  moth.testing.assert_close(got:totable(), expected, { rtol = tolerance, atol = 0 })
end

describe("a special function", function()
  it("erfinv inverts erf near 0, and erfc near 1", function()
    local small, gaps = { 1e-300, -1e-9, 0.000999, 0.001, 0.3, -0.5 }, { 2 ^ -53, 2 ^ -30, 2 ^ -10, 0.5 }
    relatively(small, doubles(small):erfinv():erf(), 1e-15)
    relatively(gaps, (1 - doubles(gaps)):erfinv():erfc(), 5e-14)
    relatively({ 2 ^ -24 }, moth.tensor({ 1 - 2 ^ -24 }):erfinv():erfc(), 1e-5)
  end)

  it("digamma and its derivatives have their known values", function()
    local euler, zeta_3, x = 0.5772156649015329, 1.2020569031595942, doubles({ 1, 0.5, -0.5 })
    local at_half = -euler - 2 * math.log(2)
    close({ -euler, at_half, at_half + 2 }, x:digamma(), 1e-14)
    close({ math.pi ^ 2 / 6, math.pi ^ 2 / 2, math.pi ^ 2 / 2 + 4 }, slopes(moth.digamma, x), 1e-13)
    close(
      { -2 * zeta_3, -14 * zeta_3, 16 - 14 * zeta_3 },
      slopes(function(t) return slopes(moth.digamma, t) end, x),
      1e-12
    )
  end)

  it("keeps its digits and its range", function()
    close({ 3, -5 }, doubles({ 1000, 1e-5 }):log10(), 1e-15)
    close({ 1024, 0.125 }, moth.tensor({ 10, -3 }):exp2(), 0)
    relatively({ 5e30, 5e-30 }, moth.tensor({ 3e30, 3e-30 }):hypot(moth.tensor({ 4e30, 4e-30 })), 1e-6)
    relatively({ 1000 + math.log(2), math.exp(-50) }, doubles({ 1000, 0 }):logaddexp(doubles({ 1000, -50 })), 1e-15)
    relatively({ -math.exp(-50), -1000 }, doubles({ 50, -1000 }):logsigmoid(), 1e-14)
    relatively({ 1e-30 }, slopes(moth.asinh, moth.tensor({ 1e30 })), 1e-6)
  end)

  it("has a finite gradient at its corners", function()
    close({ 0, 0.6 }, slopes(function(x) return x:hypot(doubles({ 0, 4 })) end, doubles({ 0, 3 })))
    close({ 0.5, 0 }, slopes(function(x) return x:logaddexp(doubles({ -INF, 0 })) end, doubles({ -INF, -INF })))
    close({ 0, 1 }, slopes(function(x) return x:xlogy(x) end, doubles({ 0, 1 })))
  end)

  it("copysign takes the sign of a zero, and counts any NaN as positive", function()
    local signs = moth.cat({ moth.tensor({ 0 }), -moth.tensor({ 0 }), moth.tensor({ NAN }), -moth.tensor({ NAN }) })
    close({ 2, -2, 2, 2 }, moth.copysign(2, signs), 0)
  end)
end)

describe("an op on integers", function()
  it("is exact in all 64 bits", function()
    local least = ints({ 1 }):bitwise_left_shift(63)
    assert.is_true(least:bitwise_not():eq(least - ints({ 1 })):item())
    close({ { -1 }, { 0 }, { -8 } }, { least:bitwise_right_shift(63), least:fmod(-1), least:fmod(10) }, 0)
  end)

  it("says what is wrong", function()
    raises(function() ints({ 1 }):fmod(0) end, "fmod: integer division by zero")
    raises(function() ints({ 1 }):bitwise_and(0.5) end, "bitwise_and: needs a tensor of integers, got float32")
    raises(function() ints({ 1 }):to("uint8"):bitwise_or(256) end, "256 does not fit in uint8")
    raises(function() ints({ 1 }):exp2_() end, "exp2_", "int64")
  end)
end)

describe("an activation", function()
  it("that is cut off has no gradient at its bounds", function()
    close({ 0, 1, 0 }, slopes(moth.relu6, doubles({ 0, 3, 6 })), 0)
    close({ 0, 1 / 6, 0 }, slopes(moth.hardsigmoid, doubles({ -3, 0, 3 })))
    close({ 0, 0.5, 1 }, slopes(moth.hardswish, doubles({ -3, 0, 3 })))
  end)

  it("gives the same when it is large enough to be fused", function()
    local x = moth.linspace(-8, 8, 64)
    for _, name in ipairs({ "hardsigmoid", "hardswish", "mish", "selu", "celu", "softsign" }) do
      local large = x:expand({ 2048, 64 }):clone()
      close(moth[name](x), moth[name](large)[-1])
      close(slopes(moth[name], x), slopes(moth[name], large)[-1])
    end
  end)

  it("says what is wrong", function()
    local x = moth.ones({ 2, 3 })
    raises(function() x:to("uint8"):hardtanh() end, "hardtanh: -1 does not fit in uint8")
    raises(function() x:celu(0) end, "celu: alpha cannot be 0")
    raises(function() x:glu() end, "glu: cannot halve dimension 2 of 2x3")
    raises(function() x:prelu(moth.ones({ 2 })) end, "prelu: needs one weight, or one for each channel")
  end)
end)

describe("a loss", function()
  it("binary_cross_entropy has PyTorch's bounded gradient at 0 and 1", function()
    local function loss(p) return p:binary_cross_entropy(doubles({ 0, 1, 0, 1 }), { reduction = "none" }) end
    close({ 0, -1e12, 1e12, 0 }, slopes(loss, doubles({ 0, 0, 1, 1 })))
  end)

  it("huber_loss curves at a difference of 0", function()
    local function loss(x) return x:huber_loss(x:zeros_like(), { reduction = "none" }) end
    close({ 1, 1, 0 }, slopes(function(x) return slopes(loss, x) end, doubles({ 0, 0.5, 3 })), 0)
  end)

  it("nll_loss ignores a sample, whatever its scores", function()
    local function loss(x) return x:nll_loss(ints({ 2, -100 })) end
    local x = doubles({ { -INF, -2 }, { NAN, NAN } })
    close({ 2, { { 0, -1 }, { 0, 0 } } }, { loss(x), slopes(loss, x) }, 0)
  end)

  it("says what is wrong", function()
    local x = moth.ones({ 1, 3 })
    raises(function() x:nll_loss(ints({ 0 })) end, "nll_loss: classes start at 1")
    raises(function() x:nll_loss(ints({ -1 })) end, "nll_loss: classes start at 1")
    raises(function() x:nll_loss(ints({ 4 })) end, "nll_loss", "4 is out of range")
    raises(function() (x * 2):binary_cross_entropy(x) end, "each probability must be from 0 to 1")
    raises(function() x:binary_cross_entropy(x * 2) end, "each target must be from 0 to 1")
    raises(function() x:huber_loss(x, { delta = 0 }) end, "huber_loss: delta must be above 0, got 0")
    raises(function() x:smooth_l1_loss(x, { beta = -1 }) end, "smooth_l1_loss: beta must be at least 0, got -1")
  end)
end)

describe("filling with random numbers", function()
  local function drawn(name, dtype, ...)
    moth.seed(1)
    return moth[name](moth.empty({ 20000 }, { dtype = dtype }), ...):to("float64")
  end

  it("has the distribution's mean and spread", function()
    for name, wanted in pairs({ normal_ = { 2, 3 }, uniform_ = { 2.5, 12 ^ -0.5 }, exponential_ = { 0.5, 0.5 } }) do
      local x = drawn(name, "float32", 2, name ~= "exponential_" and 3 or nil)
      relatively(wanted, moth.stack({ x:mean(), x:std() }), 0.04)
    end
  end)

  it("never reaches the open end of a range", function()
    local x = drawn("uniform_", "bfloat16", 1, 2)
    close({ 1, 2 - 2 ^ -7 }, { x:amin(), x:amax() }, 0)
  end)

  it("says what is wrong", function()
    raises(function() drawn("normal_", "float32", 0, -1) end, "normal_: std must be at least 0, got -1")
    raises(function() drawn("uniform_", "float32", 1, 0) end, "uniform_: needs a range that float32 holds")
    raises(function() drawn("uniform_", "float16", 0, 1e6) end, "uniform_: needs a range that float16 holds")
    raises(function() drawn("exponential_", "float32", 0) end, "exponential_: lambd must be above 0, got 0")
  end)
end)
