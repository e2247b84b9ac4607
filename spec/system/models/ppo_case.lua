local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.system.models.support")

describe("PPO", function()
  it("has carts that move as the classic equations say, and stop when their poles fall", function()
    local cartpole = require("ppo.cartpole")
    local carts = cartpole.new(2, "cpu")
    for _, name in ipairs({ "x", "v", "angle", "spin" }) do
      carts[name]:zero_()
    end
    carts = cartpole.step(carts, helpers.ints({ 1, 2 }))
    helpers.close({ { -8 / 41, 8 / 41 }, { 12 / 41, -12 / 41 } }, { carts.v, carts.spin })
    for _ = 1, 20 do
      carts = cartpole.step(carts, helpers.ints({ 1, 2 }))
    end
    assert.same({ { 9, 9 }, { false, false } }, { carts.age:totable(), carts.alive:totable() })
    assert.same({ 0, 9 }, cartpole.restart(carts, moth.tensor({ true, false })).age:totable())
  end)

  it("learns to balance the pole, and draws the curve", function()
    local path = support.scratch(finally) .. "/ppo.svg"
    local output, status = helpers.launch({ "examples/ppo.lua", "--iterations", "30", "--picture", path })
    assert.equal(0, status, output)
    local first, last = output:match("iteration 1: episodes last ([%d.]+).*iteration 30: episodes last ([%d.]+)")
    assert.is_true(tonumber(first) < 25 and tonumber(last) > 100, output)
    assert.equal(30, select(2, files.read(path):match('points="(.-)"'):gsub("[%d.]+,[%d.]+", "")))
  end)
end)
