local helpers = require("spec.support.helpers")
local moth = require("moth")
local ops_used = require("moth.modes.ops_used")

local function used(fn)
  local mode = ops_used()
  moth.with(mode, fn)
  return { mode:list() }
end

describe("ops_used", function()
  local x = moth.ones({ 2, 2 })

  it("lists a composite with its parts, and an op with a kernel alone", function()
    assert.same({ { "argmax", "max" }, { "float32", "int64" } }, used(function() x:argmax(1) end))
    assert.same({ { "linear" }, { "float32" } }, used(function() moth.linear(x, x) end))
    assert.same({ "max.other", "maximum" }, used(function() x:max(x) end)[1])
  end)

  it("lists the dtype that a comparison promotes to", function()
    local integers = helpers.ints({ 1 })
    assert.same({ "bool", "float32", "int64" }, used(function() integers:eq(0.5) end)[2])
    assert.same({ "bool", "int64" }, used(function() integers:eq(2) end)[2])
  end)

  it("sees the ops of backward, of wrappers' handlers and of libraries' composites", function()
    local Negating = moth.wrapper({
      name = "negating",
      fallback = function(self, call) return self:unwrap(call):forward():neg() end,
    })
    local library = moth.library("used")
    finally(function() library:close() end)
    library:def("twice(Tensor x) -> Tensor")
    library:impl("twice", function(t) return t + t end)
    local y = x:clone():requires_grad_():sin()
    assert.same({ "exp", "neg" }, used(function() Negating:wrap(x):exp() end)[1])
    assert.same({ "add" }, used(function() moth.ops.used.twice(x) end)[1])
    assert.matches("cos", table.concat(used(function() y:backward(x) end)[1], " "))
  end)

  it("prints the list for make", function()
    local code = "require('moth').ones({ 2 }):relu():gt(0)"
    assert.same({ "gt ones relu\n", 0 }, { helpers.launch({ "--mode", "ops_used", "-e", code }) })
    assert.equal(
      'OPS="gt ones relu" DTYPES="bool float32"\n',
      (helpers.launch({ "--mode", "ops_used:make", "-e", code }))
    )
    helpers.raises(function() ops_used({ mak = true }) end, 'there is no option "mak"')
  end)
end)
