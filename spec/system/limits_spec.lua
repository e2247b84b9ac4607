--- What docs/limits.md states. `make test-limits` runs the long jobs at their full size.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local raises = helpers.raises

local THOROUGH = os.getenv("MOTH_THOROUGH")

local function nest(value, depth, width)
  for _ = 1, depth do
    local list = {}
    for i = 1, width do
      list[i] = value
    end
    value = list
  end
  return value
end

describe("the limit", function()
  local meta = { device = "meta" }

  it("on dimensions is 8", function()
    local x = moth.tensor(nest(1, 8, 1))
    raises(function() return x:unsqueeze(1) end, "at most 8 dimensions")
    raises(function() return moth.tensor(nest(1, 9, 1)) end, "deeper than 8")
  end)

  it("on elements is 2^53, in an empty tensor too", function()
    assert.equal(2 ^ 53, moth.empty({ 2 ^ 26, 2 ^ 27 }, meta):numel())
    raises(function() return moth.empty({ 2 ^ 27, 2 ^ 27 }, meta) end, "at most 2^53 elements")
    raises(function() return moth.empty({ 0, 2 ^ 27, 2 ^ 27 }) end, "at most 2^53 elements")
  end)

  it("on the parts of a tensor is 2^24", function()
    for _, x in ipairs({ moth.empty({ 2 ^ 24 + 1, 0 }), moth.empty({ 2 ^ 24 + 1 }, meta) }) do
      raises(function() return x:unbind() end, "unbind: it would make 16777217 tensors")
      raises(function() return x:split(1) end, "at most 2^24")
      raises(function() return x:chunk(2 ^ 40) end, "at most 2^24")
      assert.equal(2, #x:split(2 ^ 24))
    end
  end)

  it("on a dimension in totable is 2^27, and is checked before anything is copied", function()
    local vast = moth.ones({ 1, 1 }):expand({ 2 ^ 20, 2 ^ 27 + 1 })
    raises(function() return vast:totable() end, "1048576x134217729 is too large for Lua tables")
  end)

  it("on the lists of an empty tensor is 2^24", function()
    raises(function() return moth.empty({ 2 ^ 20, 2 ^ 20, 0 }):totable() end, "too large for Lua tables")
    raises(function() return moth.tensor(nest({}, 7, 100)) end, "over 2^24 empty lists")
    assert.same({}, moth.empty({ 0, 2 ^ 26 }):totable())
  end)

  it("on wrappers in one another is 500", function()
    local wrapper, t = helpers.forwarding_wrapper("layer"), moth.tensor(1)
    for _ = 1, 500 do
      t = wrapper:wrap(t)
    end
    assert.equal(1, t:item())
    raises(function() return wrapper:wrap(t):item() end, "nested 500 deep")
  end)

  it("on blocks is Lua's stack, and none stays open", function()
    local log = {}
    local function deeper() return (moth.with(helpers.spy("spy", log), moth.scope, deeper)) end
    raises(deeper, "stack overflow")
    assert.same({ 1, {} }, { moth.tensor(1):item(), log })
  end)

  it("on headers is checked before they are read", function()
    raises(function() moth.decode("\1\225\245\5\0\0\0\0{}") end, "claims 100000001 bytes", "limit is 100000000")
    raises(function() moth.decode("\147NUMPY\2\0\1\0\16\0") end, "claims 1048577 bytes", "limit is 1048576")
    raises(function() moth.decode('\0\0\1\0\0\0\0\0{"a":' .. ("["):rep(65531)) end, "maximum parsing depth")
  end)

  it("on a schema is 32 arguments, 16 results and 4,096 characters", function()
    local library, names = moth.library("limits"), {}
    finally(function() library:close() end)
    for i = 1, 33 do
      names[i] = "int a" .. i
    end
    library:def(("most(%s) -> (int%s)"):format(table.concat(names, ", ", 1, 32), (", int"):rep(15)))
    raises(function() library:def(("more(%s) -> ()"):format(table.concat(names, ", "))) end, "32")
    raises(function() library:def(("more() -> (int%s)"):format((", int"):rep(16))) end, "16")
    raises(function() library:def(("more(int %s) -> ()"):format(("a"):rep(4096))) end, "4096")
  end)
end)

describe("a long job", function()
  it("has a backward pass of any length", function()
    local count = THOROUGH and 1e6 or 1e4
    local w = moth.tensor(0, { dtype = "float64" }):requires_grad_()
    local total = w
    for _ = 1, count do
      total = total + w
    end
    total:backward()
    assert.equal(count + 1, w.grad:item())
  end)

  it("leaves memory flat under modes", function()
    local x, tenth, held = moth.ones({ 4 }), THOROUGH and 1e6 or 1e3, {}
    local function work()
      for round = 1, 10 do
        for _ = 1, tenth do
          x = -x
        end
        for _ = 1, (round == 2 or round == 10) and 3 or 0 do
          collectgarbage()
          held[round] = { tensors = moth.memory().tensors, kilobytes = collectgarbage("count") }
        end
      end
    end
    local profile = require("moth.modes.profile")({ max_events = 100 })
    local own = moth.mode({ name = "own", fallback = function(_, call) return call:forward() end })
    moth.with(profile, moth.with, require("moth.modes.flops")(), moth.with, own, work)
    assert.equal(10 * tenth, profile:rows()[1].calls)
    assert.is_true(held[10].tensors <= held[2].tensors and held[10].kilobytes < held[2].kilobytes + 256)
  end)
end)
