local helpers = require("spec.support.helpers")

local function lacking(text, wanted)
  local present, absent = {}, {}
  for line in text:gmatch("[^\n]+") do
    present[line] = true
  end
  for line in wanted:gmatch("[^\n]+") do
    absent[#absent + 1] = not present[line] and line or nil
  end
  return absent
end

describe("the public surface", function()
  local now = helpers.launch({ "spec/system/builds/surface.lua", helpers.build .. "/libmoth.so" })
  local released = helpers.shell("cat spec/system/builds/surface.txt")

  it("has lost no name, as programs may use any", function() assert.same({}, lacking(now, released)) end)

  it("has no name that surface.txt lacks", function() assert.same({}, lacking(released, now)) end)
end)
