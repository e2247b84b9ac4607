--- Where make must refuse. These are dry runs.
local helpers = require("spec.support.helpers")

local function plan(words) return (helpers.shell("MAKEFLAGS= make --no-print-directory -n " .. words)) end

describe("make", function()
  it("builds in a path with a space, but does not test there", function()
    assert.matches("examples/fashion_mnist.lua", plan("demo CURDIR='/my work/moth'"), 1, true)
    assert.matches("need a path without spaces", plan("test CURDIR='/my work/moth'"), 1, true)
  end)

  it("cleans no folder that holds the sources", function()
    assert.matches("^rm %-rf ", plan("clean"))
    for _, folder in ipairs({ "", ".", "..", "/" }) do
      assert.matches("holds the sources", plan("clean BUILD=" .. folder), 1, true)
    end
  end)
end)
