--- What transforms need of the dispatcher: descriptions of results, and wrappers that hide dimensions.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local raises = helpers.raises

local function described(shape, dtype, device)
  return { shape = shape, dtype = dtype or "float32", device = device or "cpu" }
end

describe("infer", function()
  local x = moth.ones({ 2, 3 })

  it("describes one result, several, or a list", function()
    assert.same(described({ 2, 3 }, "bool"), moth.op("lt"):infer(x, 1))
    assert.same({ described({ 2 }), described({ 2 }, "int64") }, moth.op("max"):infer(x, 2))
    assert.same(described({ 4, 3 }), moth.op("cat"):infer({ x, x }))
    assert.same({ described({ 2, 2 }), described({ 2, 1 }) }, moth.op("split"):infer(x, 2, 2))
    assert.same(described({ 2, 3 }, "float64"), moth.op("zeros_like"):infer(x, "float64"))
  end)

  it("gives the device of the result", function()
    assert.same(described({ 2, 3 }, "float32", "meta"), moth.op("add"):infer(moth.tensor(1), x:to("meta")))
    assert.same(described({ 2, 3 }, "float32", "meta"), moth.op("to.device"):infer(x, "meta"))
    assert.same(described({ 3 }, "float32", "meta"), moth.op("var"):infer(x:to("meta"), { 1 }))
  end)

  it("raises what the op would, and where the result depends on elements", function()
    raises(function() moth.op("matmul"):infer(x, x) end, "infer_spec.lua:", "cannot multiply 2x3 by 2x3")
    raises(function() moth.op("t"):infer(x:unsqueeze(1)) end, "at most 2 dimensions")
    raises(function() moth.op("sum"):infer(x, "C") end, "has no names")
    raises(function() moth.op("nonzero"):infer(x) end, "needs the elements")
    raises(function() moth.op("add").infer(x, x) end, "with a colon")
  end)

  it("is seen by no key, and neither writes nor draws", function()
    local log, found = {}, {}
    local dry = moth.mode({
      name = "dry",
      fallback = function(_, call)
        found[#found + 1] = call:infer()
        return call[1]
      end,
    })
    local wrapped = helpers.forwarding_wrapper("forwarding"):wrap(x:clone():requires_grad_())
    moth.seed(1)
    moth.with(helpers.spy("outer", log), moth.with, dry, function() return wrapped:dropout(), x:add_(1) end)
    local next_number = moth.rand({})
    moth.seed(1)
    assert.same({ described({ 2, 3 }), described({ 2, 3 }) }, found)
    assert.same({ 6, moth.rand({}):item() }, { x:sum():item(), next_number:item() })
    assert.same({}, log)
  end)
end)

describe("batch_dims", function()
  it("hides the first dimensions of what is wrapped, whose writes still count", function()
    local Hiding = moth.wrapper({ name = "hiding", batch_dims = 2 })
    local x = moth.zeros({ 2, 3, 5, 4 }):transpose(3, 4)
    local t = Hiding:wrap(x)
    x:add_(1)
    assert.same({ { 4, 5 }, { 1, 4 }, 20, x:version() }, { t:shape(), t:strides(), t:numel(), t:version() })
    raises(function() Hiding:wrap(moth.zeros({ 2 })) end, "hides 2 dimensions, but the tensor has 1")
    raises(function() moth.wrapper({ name = "wrong", batch_dims = -1 }) end, "batch_dims must be an integer from 0")
  end)
end)
