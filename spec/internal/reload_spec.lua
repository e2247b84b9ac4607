local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises = helpers.close, helpers.raises

local MODE = [[
  return function(options)
    local mode = require("moth").mode({
      name = "scaling",
      ops = { neg = function(m, call) m.count = m.count + 1 return call[1] * (options and options.by or %d) end },
      describe = function() return "version %d" end,
    })
    mode.count = 0
    %s
    return mode
  end]]

local WRAPPER = [[
  local Tagged
  Tagged = require("moth").wrapper({
    name = "tagged",
    fallback = function(_, call) return Tagged:wrap(Tagged:unwrap(call):forward(), { tag = %d }) end,
    methods = { version_of = function() return %d end },
  })
  function Tagged:make(x) return self:wrap(x) end
  %s
  return Tagged]]

local function source(template, version, more) return template:format(version, version, more or "") end

local function reload(key, text, options)
  options = options or {}
  function options.read() return text end
  return moth.reload(key, "mods/key.lua", options)
end

describe("moth.reload", function()
  local x, mode = moth.ones({ 1 }), nil
  local function negated() return moth.with(mode, moth.neg, x) end

  before_each(function() mode = assert(loadstring(source(MODE, 1)))()() end)

  it("replaces handlers and functions from a file, inside a block, and keeps the state", function()
    local path = os.tmpname()
    finally(function() os.remove(path) end)
    local file = assert(io.open(path, "w"))
    file:write(source(MODE, 2))
    file:close()
    close({ { 1 }, true, { 2 } }, { moth.with(mode, function() return -x, moth.reload(mode, path), -x end) })
    assert.same({ 2, "version 2" }, { mode.count, mode.describe() })
  end)

  it("passes options to the file's function", function()
    assert(reload(mode, source(MODE, 2), { options = { by = 5 } }))
    close({ 5 }, negated())
  end)

  it("removes the handlers that the file no longer has", function()
    assert(reload(mode, 'return require("moth").mode({ name = "scaling" })'))
    close({ -1 }, negated())
  end)

  it("takes a mode that has an update of its own", function()
    local more = "function mode:update() error('called') end"
    assert(reload(mode, source(MODE, 2, more)))
    assert(reload(mode, "#!/bin/moth\n" .. source(MODE, 3, more)))
    assert.matches("late", select(2, reload(mode, source(MODE, 4, "error('late')"))))
    close({ 3 }, negated())
  end)

  it("refuses a wrapper whose tensors would have to change", function()
    for _, field in ipairs({ "batch_dims = 1", "level = true" }) do
      local text = ('return require("moth").wrapper({ name = "w", %s })'):format(field)
      assert.matches("cannot change", select(2, reload(moth.wrapper({ name = "w" }), text)))
    end
  end)

  it("keeps a wrapper's tensors, though its handlers name their own key", function()
    local Tagged = assert(loadstring(source(WRAPPER, 1)))()
    local t = Tagged:make(x)
    assert.is_nil(reload(Tagged, source(WRAPPER, 2, "error('late')")))
    assert.same({ 1, 1 }, { (t + 1).tag, t:version_of() })
    assert(reload(Tagged, source(WRAPPER, 3)))
    assert.same({ true, 3, 3 }, { Tagged:is(t + 1), (t + 1).tag, t:version_of() })
  end)

  for _, case in ipairs({
    { "a syntax error", "return function(", "mods/key.lua:1:" },
    { "an error after the definition", source(MODE, 2, "mode.extra = 1 error('late')"), "mods/key.lua:8: late" },
    { "a bad handler", 'return require("moth").mode({ name = "scaling", ops = { nge = print } })', "nge" },
    { "another name", 'return require("moth").mode({ name = "other" })', "must return the mode 'scaling'" },
    { "another kind", 'return require("moth").wrapper({ name = "scaling" })', "must return the mode 'scaling'" },
    { "an empty file", "", "must return" },
    { "bytecode", string.dump(function() end), "wrong mode" },
    { "a file that cannot be read", nil, "cannot read mods/key.lua" },
    { "a check that fails", source(MODE, 2), "too large", function() assert(negated():item() < 2, "too large") end },
  }) do
    it("leaves the old version, and reports " .. case[1], function()
      local define = moth.mode
      local reloaded, fault = reload(mode, case[2], { check = case[4] })
      assert.is_nil(reloaded)
      assert.matches(case[3], fault, 1, true)
      assert.same({ 0, "version 1" }, { mode.count, mode.describe(), mode.extra })
      close({ 1 }, negated())
      assert.equal(define, moth.mode)
    end)
  end

  it("reports a missing file, and refuses wrong arguments", function()
    assert.matches("cannot read no/such.lua", select(2, moth.reload(mode, "no/such.lua")), 1, true)
    raises(function() moth.reload("key.lua") end, "reload: the first argument must be a mode or a wrapper")
    raises(function() moth.reload(mode) end, "reload: the path")
  end)
end)

it("moth.reload refuses a file that yields, and leaves moth.mode as it was", function()
  local define, mode = moth.mode, moth.mode({ name = "scaling" })
  local reloaded, err = coroutine.wrap(reload)(mode, "coroutine.yield()")
  assert.is_nil(reloaded)
  assert.matches("cannot yield", err)
  assert.equal(define, moth.mode)
end)
