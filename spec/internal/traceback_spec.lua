local helpers = require("spec.support.helpers")
local moth = require("moth")

local function fail() error("boom") end

local function my_layer()
  fail()
  return 1
end

local function step(x)
  my_layer()
  return x
end

local idle = moth.mode({ name = "idle" })

local BLOCKS = {
  scope = function() moth.scope(step) end,
  unscoped = function() moth.unscoped(step) end,
  no_grad = function() moth.no_grad(step) end,
  with = function() moth.with(idle, step) end,
  ["nested blocks"] = function() moth.scope(moth.with, idle, moth.no_grad, step) end,
  ["a handler"] = function() moth.with(moth.mode({ name = "failing", fallback = step }), moth.ones, { 1 }) end,
  grad = function() moth.grad(step)(moth.ones({})) end,
  vmap = function() moth.vmap(step)(moth.ones({ 1 })) end,
  compile = function() moth.compile(step)(moth.ones({ 1 })) end,
  functional_call = function()
    local module = moth.nn.Module()
    module.forward = step
    moth.nn.functional_call(module, {})
  end,
  ["a sandbox"] = function() moth.sandbox():take(step)() end,
  ["a derivative"] = function()
    local lib = moth.library("core", { fragment = true })
    lib:derivative("exp", { x = step })
    local y = moth.ones({}):requires_grad_():exp()
    lib:close()
    y:backward()
  end,
}

describe("an error", function()
  for name, run in pairs(BLOCKS) do
    it("keeps its traceback through " .. name .. ", with each frame once", function()
      local _, message = xpcall(run, debug.traceback)
      assert.equal(1, select(2, message:gsub("in function 'my_layer'", "")), message)
    end)

    it(
      "keeps its message through " .. name .. ", for pcall",
      function() assert.matches("^[^\n]*: boom$", (helpers.raises(run))) end
    )
  end

  it("keeps its traceback when it ends a coroutine", function()
    local job = coroutine.create(BLOCKS.scope)
    assert.matches("my_layer", debug.traceback(job, select(2, coroutine.resume(job))))
  end)

  it("stays the same object if it is no string", function()
    local raised = {}
    assert.equal(raised, select(2, xpcall(moth.scope, debug.traceback, function() error(raised) end)))
  end)
end)
