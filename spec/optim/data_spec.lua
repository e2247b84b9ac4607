local helpers = require("spec.support.helpers")
local moth = require("moth")

local batches, raises = moth.data.batches, helpers.raises

local function listed(...)
  local list = {}
  for batch in batches(...) do
    list[#list + 1] = moth.map(batch, moth.totable)
  end
  return list
end

describe("batches", function()
  local numbers = moth.range(1, 5)

  it("have each example once, in an order that the seed decides and that all tensors share", function()
    local function epoch(generator)
      local seen = {}
      for x, y in batches({ moth.range(1, 50), moth.range(51, 100):unsqueeze(2) }, 8, { generator = generator }) do
        assert.is_true((x + 50):equal(y:squeeze(2)))
        seen[#seen + 1] = x
      end
      assert.is_true(moth.cat(seen):sort():equal(moth.range(1, 50)))
      return moth.cat(seen):totable()
    end
    moth.seed(4)
    local first, second = epoch(), epoch()
    assert.same(first, epoch(moth.generator(4)))
    assert.are_not.same(first, second)
  end)

  it("may keep the order, drop the last, lie along another dimension, or be none", function()
    assert.same({ { 1, 2 }, { 3, 4 }, { 5 } }, listed(numbers, 2, { shuffle = false }))
    local options = { shuffle = false, drop_last = true, dim = 2 }
    assert.same({ { x = { { 1, 2, 3 } } } }, listed({ x = numbers:unsqueeze(1) }, 3, options))
    assert.same({}, listed(moth.ones({ 0, 2 }), 3))
  end)

  it("can be taken in different scopes, and in a compiled function", function()
    local take, total = moth.compile(moth.scope(batches, numbers, 2)), 0
    for _ = 1, 3 do
      moth.scope(function() total = total + take():sum():item() end)
    end
    assert.same({ 15 }, { total, take() })
  end)

  it("show a bar on a terminal, and nothing elsewhere", function()
    local code = 'local m = require("moth") for _ in m.data.batches(m.ones({ 4 }), 1, { progress = "epoch" }) do end'
    assert.same({ "", 0 }, { helpers.launch({ "-e", code }) })
    if helpers.is_windows then return pending("Wine redraws what goes to a terminal") end
    local command = helpers.quote(helpers.runner .. " " .. helpers.build .. "/moth -e " .. helpers.quote(code))
    local output = helpers.shell("script -qc " .. command .. " /dev/null </dev/null")
    assert.matches("epoch %[%-+%] 0/4.*\repoch %[#+%] 4/4[^\n]*\n$", output)
  end)

  it("name what is wrong with the arguments", function()
    raises(function() batches({ numbers, moth.ones({ 4 }) }, 2) end, "data_spec.lua", "got 5 and 4")
    raises(function() batches({ numbers, { 1, 2, 3, 4, 5 } }, 2) end, "a tensor, or a table of them, got 1")
    raises(function() batches({}, 2) end, "a table of them")
    raises(function() batches(numbers, 0) end, "a positive integer")
    raises(function() batches(numbers, 2, { progress = 1 }) end, "true or a label")
  end)
end)
