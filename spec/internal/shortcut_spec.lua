--- The cache of src/core/shortcut.c must give what dispatch does. An included mode keeps a call from it.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local T = moth.tensor

local Passing = moth.mode({ name = "passing", fallback = moth.fallthrough })

local function outcome(fn, a, b, c)
  local ok, result = pcall(fn, a, b, c)
  if not ok then return (result:gsub("^.-: ", "")) end
  return result:dtype() .. " " .. tostring(result:to("float64")) .. table.concat(result:shape(), "x")
end

describe("the shortcut of a pointwise op", function()
  it("agrees with dispatch for each type of argument, whichever numbers came first", function()
    local random, operands = helpers.new_random(1), { 2, 0, -1, 300, 0.5, 2.0000001, 1e300, 0 / 0, false }
    for _, dtype in ipairs({ "bool", "uint8", "int64", "float16", "float32", "float64" }) do
      operands[#operands + 1], operands[#operands + 2] = T({ 2, 0, 100 }):to(dtype), T(3):to(dtype)
    end
    for _, name in ipairs(moth.list_ops()) do
      local op = not name:find("::") and moth.op(name)
      local is_served = op and op.tags.pointwise and not (op.tags.inplace or op.tags.random)
      for _ = 1, is_served and 12 * op.arg_count ^ 2 or 0 do
        local args = {}
        for i = 1, math.min(op.arg_count, 3) do
          args[i] = operands[random(#operands)] or nil
        end
        local a, b, c = args[1], args[2], args[3]
        assert.equal(moth.with(Passing, outcome, moth[name], a, b, c), outcome(moth[name], a, b, c), name)
      end
    end
  end)

  it("follows the kernels that scripts register", function()
    local x, lib = T({ 1 }), moth.library("core", { fragment = true })
    assert.equal(-1, x:neg():item())
    local registration = lib:impl("neg", "cpu", function(t) return t * 5 end)
    assert.equal(5, x:neg():item())
    registration:remove()
    assert.equal(-1, x:neg():item())
  end)
end)
