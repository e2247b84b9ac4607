local helpers = require("spec.support.helpers")
local moth = require("moth")
local new_profile = require("moth.modes.profile")

local close, raises, with = helpers.close, helpers.raises, moth.with

--- The calls and bytes of each row, by op or by op and line.
local function totals(profile)
  local found = {}
  for _, row in ipairs(profile:rows()) do
    found[row.op .. (row.source and " " .. row.source or "")] = { row.calls, row.bytes }
  end
  return found
end

local function saved(profile)
  local path = os.tmpname()
  profile:save(path)
  local file = assert(io.open(path))
  local text = file:read("*a")
  file:close()
  os.remove(path)
  return text
end

describe("profile", function()
  local x, profile
  before_each(function()
    x, profile = moth.ones({ 2, 3 }), new_profile()
  end)

  it("counts calls and the bytes of results, and changes nothing", function()
    close(18, with(profile, function() return (x + x + x):sum():item() end))
    with(profile, moth.max, x, 2)
    with(profile, moth.unbind, x:to("float64"))
    assert.same(
      { add = { 2, 48 }, sum = { 1, 4 }, item = { 1, 0 }, max = { 1, 24 }, unbind = { 1, 48 } },
      totals(profile)
    )
  end)

  it("counts a composite whole, and a wrapper's call once", function()
    with(profile, moth.linear, helpers.forwarding_wrapper("w"):wrap(x), x:requires_grad_())
    assert.same({ linear = { 1, 16 } }, totals(profile))
  end)

  it("sees backward ops", function()
    local loss = x:requires_grad_():sin():sum()
    with(profile, loss.backward, loss)
    assert.same({ 1, 24 }, totals(profile).cos)
  end)

  it("lists the slowest first", function()
    with(profile, function() return x:exp():neg():sum():abs():cos():item() end)
    local rows = profile:rows()
    assert.equal(6, #rows)
    for i = 2, #rows do
      assert.is_true(rows[i - 1].seconds >= rows[i].seconds and rows[i].seconds >= 0)
    end
  end)

  it("lets an error through, and does not count the call", function()
    raises(function() with(profile, moth.matmul, x, x) end, "matmul", "2x3")
    assert.same({}, profile:rows())
  end)

  it("forgets on reset, and shares nothing with another", function()
    local other = new_profile()
    with(other, with, profile, moth.neg, x)
    profile:reset()
    with(profile, moth.exp, x)
    assert.same({ { exp = { 1, 24 } }, { neg = { 1, 24 } } }, { totals(profile), totals(other) })
  end)

  it("holds no tensor", function()
    local weak = setmetatable({}, { __mode = "v" })
    coroutine.wrap(function() weak[1] = with(profile, moth.neg, x) end)()
    collectgarbage()
    collectgarbage()
    assert.is_nil(weak[1])
  end)

  it("keeps a row for each line with by_line, also under another mode", function()
    local script = assert(loadstring("local x = ...\nx:neg()\nx:neg():neg()", "@game.lua"))
    profile = new_profile({ by_line = true })
    with(profile, with, helpers.spy("above", {}), script, x)
    assert.same({ ["neg game.lua:2"] = { 1, 24 }, ["neg game.lua:3"] = { 2, 48 } }, totals(profile))
  end)

  it("prints a table with a total", function()
    local code = [[
      local moth, profile = require("moth"), require("moth.modes.profile")()
      profile:report()
      moth.with(profile, function() return moth.ones({ 1000 }):neg():neg() end)
      profile:report()]]
    local output = helpers.launch({ "-e", code })
    assert.matches("^op +calls +time +share +per call +bytes\ntotal +0 ", output)
    assert.matches("\nneg +2 [^\n]* 8%.0 kB\n", output)
    assert.matches("\ntotal +3 [^\n]* 100%.0%% [^\n]* 12%.0 kB\n$", output)
  end)

  it("saves trace events in order, up to max_events", function()
    profile = new_profile({ max_events = 2 })
    with(profile, function() return x:neg():exp():sum() end)
    local text, names = saved(profile), {}
    for name in text:gmatch('{"name":"(%w+)","cat":"op","ph":"X","pid":1,"tid":1,"ts":[%d.]+,"dur":[%d.]+}') do
      names[#names + 1] = name
    end
    assert.same({ "neg", "exp" }, names)
    assert.matches('^{"otherData":{"dropped_events":1},"traceEvents":%[\n%b{},\n%b{}\n%]}\n$', text)
    assert.equal(3, #profile:rows())
  end)

  it("refuses bad options and paths", function()
    raises(function() new_profile({ byline = true }) end, "profile", "byline", "by_line")
    raises(function() new_profile({ max_events = -1 }) end, "profile", "max_events")
    raises(function() profile:save() end, "profile_spec.lua", "save", "path")
    raises(function() profile:save("a\0.json") end, "save: the path must be the name of a file")
    raises(function() profile:save(helpers.build .. "/no/such/folder.json") end, "save", "folder.json")
  end)
end)
