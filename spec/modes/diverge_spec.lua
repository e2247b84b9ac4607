local diverge = require("moth.modes.diverge")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local raises, T, with = helpers.raises, moth.tensor, moth.with

local function recorded(fn, ...)
  local mode = diverge()
  with(mode, fn, ...)
  return mode
end

local function step(nudge, dtype)
  moth.seed(1)
  local w = moth.randn({ 5, 4 }):to(dtype or "float32"):requires_grad_()
  local path = moth.empty({ 2, 5 }, { dtype = dtype })
  path[1] = (w:exp() + nudge):tanh():sum(2)
  path[1]:sum():backward()
end

describe("the diverge mode", function()
  it("raises once, at the first op that differs, with its line", function()
    local first = recorded(step, 0)
    with(diverge({ against = first }), step, 0)
    local second = diverge({ against = first })
    raises(function() with(second, step, 1e-6) end, "diverge_spec.lua:17: add: the runs diverge at op")
    with(second, step, 0)
    assert.matches("add: the runs diverge", second.difference)
  end)

  it("tells every change of bits, and of order, but not one NaN from another", function()
    local long = moth.zeros({ 70000 })
    local function changed(at)
      local copy = long:clone()
      copy[at] = 1e-30
      return copy
    end
    local pairs_of = {
      { T({ 0, 0 }), T({ 0, 0 }):neg() },
      { T({ 1, 2 }), T({ -1, -2 }) },
      { T({ 1, 2 }), T({ 2, 1 }) },
      { helpers.ints({ 2 ^ 53 }) + 1, helpers.ints({ 2 ^ 53 }) },
      { T({ true }), T({ false }) },
      { changed(1), changed(2 ^ 15 + 1) },
      { long, changed(70000) },
    }
    for _, two in ipairs(pairs_of) do
      raises(function() with(diverge({ against = recorded(moth.clone, two[1]) }), moth.clone, two[2]) end, "diverge")
    end
    with(diverge({ against = recorded(moth.clone, T(0 / 0)) }), moth.clone, T(0 / 0):neg())
  end)

  it("tells another op, a longer run, and a write that is not returned", function()
    local x = T({ { 1 }, { 3 } })
    local first = recorded(moth.neg, x)
    raises(function() with(diverge({ against = first }), moth.abs, x) end, "it is abs[2,1], but was neg[2,1]")
    raises(function()
      with(diverge({ against = first }), function() return -x, -x end)
    end, "had ended")
    local function normalize(mean) return x:batch_norm(mean, mean:ones_like(), nil, nil, true) end
    local against = recorded(normalize, T({ 0 }))
    raises(function() with(diverge({ against = against }), normalize, T({ 1 })) end, "batch_norm")
  end)

  it("compares summaries within a tolerance, across dtypes", function()
    local first = recorded(step, 0)
    with(diverge({ against = first, tolerance = 1e-5 }), step, 1e-7, "float64")
    raises(function() with(diverge({ against = first, tolerance = 1e-5 }), step, 1e-3, "float64") end, "add", "0.001")
  end)

  it("tells what a script reads, and the kinds of non-finite values, but not unset elements", function()
    local x = T({ 1, 2, 1 / 0, -1 / 0, 1e200, 2e200 }, { dtype = "float64" })
    local flags = x:gt(1)
    for _, read in ipairs({
      function(i) return x:slice(1, i, i):totable() end,
      function(i) return flags[i]:item() end,
      function(i) return -x[i + 2] end,
      function(i) return -x[i + 4] end,
    }) do
      raises(function() with(diverge({ against = recorded(read, 1), tolerance = 1e-3 }), read, 2) end, "diverge")
    end
    local function fill(stale)
      moth.without("diverge", moth.full, { 64 }, stale):free()
      return moth.empty({ 64 }):index_put_({ helpers.ints({ 1 }) }, 5)
    end
    with(diverge({ against = recorded(fill, 1) }), fill, 2)
  end)

  it("leaves a trace able to replay", function()
    helpers.close({ 1 }, with(diverge(), function() return moth.trace(moth.exp, T({ 2 }))(T({ 0 })) end))
  end)

  it("sees through transforms and compiled functions", function()
    local function run(k)
      return moth.vmap(moth.grad(moth.compile(function(t) return (t * k):sum() end)))(moth.ones({ 2, 3 }))
    end
    local first = recorded(run, 2)
    with(diverge({ against = first }), run, 2)
    raises(function() with(diverge({ against = first }), run, 3) end, "mul")
  end)

  describe("with a file", function()
    local path

    before_each(function() path = os.tmpname() end)
    after_each(function() os.remove(path) end)

    local function write(text)
      local file = assert(io.open(path, "wb"))
      file:write(text)
      file:close()
    end

    it("reads what it saved", function()
      recorded(step, 0):save(path)
      with(diverge({ against = path }), step, 0)
      raises(function() with(diverge({ against = path }), step, 1e-6) end, "add")
    end)

    it("reads version 1, also as Windows saves it, and refuses a file that is cut off", function()
      local lines = { "moth diverge 1", "neg[2]\t19712a9d2de3170a\t-1.5\t1.5\t0\t0,0,0\tgame.lua:3", "1 ops" }
      write("\239\187\191" .. table.concat(lines, "\r\n"))
      with(diverge({ against = path }), moth.neg, T({ 1, 2 }))
      write(table.concat(lines, "\n", 1, 2))
      raises(function() diverge({ against = path }) end, "cut off after 1 ops")
      write("other text")
      raises(function() diverge({ against = path }) end, "does not start with")
      raises(function() diverge({ against = {} }) end, "against must be")
    end)
  end)
end)
