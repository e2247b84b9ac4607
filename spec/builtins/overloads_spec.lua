local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints, tensor = helpers.close, helpers.raises, helpers.ints, moth.tensor
local TRUNC, FLOOR = { rounding_mode = "trunc" }, { rounding_mode = "floor" }

describe("div with a rounding_mode", function()
  it("rounds toward 0 or down, in the dtype of its operands", function()
    for _, dtype in ipairs({ "int8", "float32" }) do
      local x = tensor({ 7, -7, -6, -1 }, { dtype = dtype })
      close({ 3, -3, -3, 0 }, x:div(2, TRUNC))
      close({ 3, -4, -3, -1 }, x:div(2, FLOOR))
      close({ -3, 3, 3, 0 }, x:clone():div_(-2, TRUNC))
      close({ -4, 3, 3, 0 }, x:clone():div_(-2, FLOOR))
      assert.equal(dtype, x:div(2, TRUNC):dtype())
    end
    close({ -2 }, ints({ -7 }):div(2.5, TRUNC))
  end)

  it("is exact for large integers", function()
    local odd = ints(-2 ^ 53) * 2 - 1
    assert.is_true((odd * 3 - 1):div(3, TRUNC):equal(odd))
  end)

  it("has a gradient of 0, not that of div", function()
    local x = tensor({ 7, -7 }):requires_grad_()
    moth.sum(x:div(2, TRUNC) + x:div(2, FLOOR)):backward()
    close({ 0, 0 }, x.grad)
  end)

  it("refuses another mode, a zero integer divisor and a float in an integer tensor", function()
    raises(function() tensor(1):div(2, { rounding_mode = "up" }) end, 'rounding_mode must be "trunc" or "floor"')
    raises(function() ints(1):div(0, TRUNC) end, "div:", "by zero")
    raises(function() ints(1):div_(0.5, TRUNC) end, "cannot write a float32 result")
  end)

  it("leaves plain div its own form and errors", function()
    local log = {}
    moth.with(helpers.spy("spy", log), function() return ints(7) / 2, moth.div({ a = 7, b = 2 }) end)
    assert.same({ "spy:tensor", "spy:div", "spy:div" }, log)
    close(3.5, ints(7):div(2, { rounding_mode = nil }))
    assert.not_matches("forms", raises(function() return tensor(1) / {} end, "div: argument 'b'"))
  end)
end)

describe("further forms:", function()
  it("round takes decimals", function()
    close({ 1.23, -0.12 }, tensor({ 1.234, -0.125 }):round({ decimals = 2 }))
    close({ 1200 }, tensor({ 1250 }):round_({ decimals = -2 }))
    close({ 1000 }, tensor({ 1000 }, { dtype = "float16" }):round({ decimals = 3 }))
  end)

  it("max and min take another tensor", function()
    local x = tensor({ 1, 5 }):requires_grad_()
    x:max(tensor(3)):sum():backward()
    close({ { 0, 1 }, { 1, 3 } }, { x.grad, x:min(tensor(3)) })
    close({ 5, 2 }, { x:max(1) })
  end)

  it("index_add takes alpha", function()
    local source = tensor({ 1, 2 }):requires_grad_()
    local sums = moth.ones({ 2 }):index_add(1, ints({ 2, 2 }), source, { alpha = -0.5 })
    sums:sum():backward()
    close({ { 1, -0.5 }, { -0.5, -0.5 } }, { sums, source.grad })
    close({ 7 }, ints({ 1 }):index_add_(1, ints({ 1 }), ints({ 2 }), { alpha = 3 }))
    raises(function() ints({ 1 }):index_add(1, ints({ 1 }), ints({ 2 }), { alpha = 0.5 }) end, "must be an integer")
  end)

  it("one_hot finds the number of classes", function()
    close({ { 0, 0, 1 }, { 1, 0, 0 } }, ints({ 3, 1 }):one_hot())
    raises(function() ints({ 0 }):one_hot() end, "labels that count from 0 need + 1")
    raises(function() moth.zeros({ 0 }, { dtype = "int64" }):one_hot() end, "pass num_classes")
  end)
end)

describe("a pair of sizes", function()
  it("cannot have a gap, which in PyTorch keeps a size", function()
    raises(function() moth.ones({ 1, 4, 3 }):adaptive_avg_pool2d({ 2, nil }) end, "must be int[2], got a list of 1")
    raises(function() moth.nn.AdaptiveAvgPool2d({ 2, nil }) end, "a list of 2")
  end)
end)
