local helpers = require("spec.support.helpers")
local support = require("spec.system.models.support")

describe("the cloth", function()
  it("is blown into the target's shape as the loss falls, and drawn", function()
    local path = support.scratch(finally) .. "/cloth.svg"
    local output, status = helpers.launch({ "examples/cloth.lua", "--size", "11", "--picture", path })
    assert.equal(0, status, output)
    local first, last = output:match("step 1: loss ([%d.]+).*step 50: loss ([%d.]+)")
    assert.is_true(tonumber(last) < tonumber(first) / 50, output)
    -- The compiled function gives this distance, so it must agree with the scan that was optimised.
    assert.is_true(tonumber(output:match("end ([%d.]+) cm")) < 8, output)

    local file = assert(io.open(path))
    local drawn = file:read("*a")
    file:close()
    assert.equal(3 * 10 * 10, select(2, drawn:gsub('<path d="M[-%d, ]+z" color="#%x%x%x%x%x%x"/>', "")))
  end)
end)
