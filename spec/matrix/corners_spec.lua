--- The gradients that finite differences cannot check.
local moth = require("moth")
local reference = require("spec.support.reference")

local close, FLOAT64 = require("spec.support.helpers").close, { dtype = "float64" }

describe("a gradient", function()
  local function gradient(values, fn)
    local x = moth.tensor(values, FLOAT64):requires_grad_()
    fn(x):sum():backward()
    return x.grad
  end

  it("is shared in a tie", function()
    close({ 0.5, 0.5, 0 }, gradient({ 3, 3, 1 }, moth.amax))
    close({ 0.5, 0.5, 0 }, gradient({ 3, 3, 1 }, moth.max))
    close({ 1, 0, 0 }, gradient({ 3, 3, 1 }, function(x) return (x:max(1)) end))
    close({ 0.5, 0, 1 }, gradient({ 2, 1, 3 }, function(x) return x:maximum(2) end))
  end)

  it("is finite at the corners", function()
    for _, fn in ipairs({ moth.abs, moth.relu, function(x) return x ^ 0 end, function(x) return 0 ^ (x + 1) end }) do
      close({ 0 }, gradient({ 0 }, fn), 0)
    end
    close({ 0, 0 }, gradient({ 0, 0 }, function(x) return x[1]:atan2(x[2]) end), 0)
  end)

  it("of silu is 1 far above 0", function()
    for dtype, far in pairs({ float16 = 6e4, bfloat16 = 300, float32 = 1e8, float64 = 1e20 }) do
      close({ 1, 0 }, gradient({ far, -far }, function(x) return x:to(dtype):silu() end), 0)
    end
  end)

  it("has the dtype of its tensor after a conversion", function()
    local grad = gradient({ 1, 2 }, function(x) return x:to("float16") * 3 end)
    reference.check(reference.vector({ 3, 3 }, "float64"), grad, "to", 0)
  end)

  for name, fn in pairs({
    mul = moth.mul,
    div = function(x, other) return other / x end,
    pow = moth.pow,
    remainder = function(x, other) return other % x end,
    atan2 = moth.atan2,
    lerp = function(x, other) return x:lerp(2 * x, other) end,
  }) do
    it("of " .. name .. " is not computed in the dtype of a narrower operand", function()
      for dtype, values in pairs({ uint8 = { 3, 20 }, int8 = { -128, 20 }, float16 = { 0.0001, 300 } }) do
        local other = moth.tensor(values, { dtype = dtype })
        local expected = gradient({ 0.99, 1.01 }, function(x) return fn(x, other:to("float64")) end)
        close(expected, gradient({ 0.99, 1.01 }, function(x) return fn(x, other) end), 1e-12)
      end
    end)
  end

  it("passes through a clamp whose bounds are equal", function()
    close({ 1 }, gradient({ 1 }, function(x) return moth.zeros({ 1 }, FLOAT64):clamp(x, x) end))
  end)
end)
