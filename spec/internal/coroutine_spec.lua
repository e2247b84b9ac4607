local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T, with, without = helpers.close, helpers.raises, moth.tensor, moth.with, moth.without
local yield = coroutine.yield

local x, log

local function spy(name) return helpers.spy(name, log) end

--- A coroutine that waits inside `block(...)`. `job(fn, ...)` calls `fn` there, and `job()` ends the block.
local function job_in(block, ...)
  local args = { ... }
  local function serve(fn, ...)
    if fn then return serve(yield(fn(...))) end
  end
  args[#args + 1] = function() return serve(yield()) end
  local job = coroutine.wrap(block)
  job(unpack(args))
  return job
end

--- The names of the spies that an op reaches from here, highest first.
local function reached()
  local start = #log
  x:neg()
  return (table.concat(log, " ", start + 1):gsub(":neg", ""))
end

local function yielding(_, call)
  yield()
  return call:forward()
end

--- Runs `fn` in a coroutine to its end, with `between` at each yield. Returns its result and the number of yields.
local function drive(fn, between)
  local job, yields = coroutine.create(fn), 0
  while true do
    local ok, result = coroutine.resume(job)
    assert(ok, result)
    if coroutine.status(job) == "dead" then return result, yields end
    yields = yields + 1
    between()
  end
end

describe("coroutines", function()
  before_each(function()
    x, log = T({ 1, 2 }), {}
  end)

  describe("with blocks", function()
    it("rank by the present order of resuming, among many that wait", function()
      local random, jobs, names = helpers.new_random(1), {}, {}
      for i = 1, 30 do
        names[i] = i % 5 > 0 and "job" .. i
        jobs[i] = names[i] and job_in(with, spy(names[i])) or job_in(pcall)
      end
      for _ = 1, 600 do
        local chain, expected, used = {}, {}, {}
        for _ = 1, random(4) == 1 and 12 or random(4) - 1 do
          local i = random(random(2) == 1 and 5 or #jobs)
          chain[#chain + 1] = not used[i] and jobs[i] or nil
          if names[i] and not used[i] then table.insert(expected, 1, names[i]) end
          used[i] = true
        end
        chain[#chain + 1] = reached
        assert.equal(table.concat(expected, " "), chain[1](unpack(chain, 2)))
      end
      for _, job in ipairs(jobs) do
        job()
      end
    end)

    it("have them only while running", function()
      local job = job_in(with, spy("job"))
      assert.same({ "", "job", "" }, { reached(), job(reached), reached() })
      job()
      assert.equal("", reached())
    end)

    it("are inside the blocks of whoever resumes them now", function()
      local bare, job = with(spy("birth"), job_in, pcall), with(spy("birth"), job_in, with, spy("job"))
      assert.same({ "a", "" }, { with(spy("a"), bare, reached), bare(reached) })
      assert.same(
        { "job a", "job b", "job" },
        { with(spy("a"), job, reached), with(spy("b"), job, reached), job(reached) }
      )
    end)

    it("rank by the present order of resuming", function()
      local a, b, c = job_in(with, spy("a")), job_in(with, spy("b")), job_in(with, spy("c"))
      assert.equal("c b a", a(b, c, reached))
      assert.equal("a b c", c(b, a, reached))
      assert.equal("c a b", b(a, c, reached))
      assert.equal("a c", c(job_in(pcall), a, reached))
    end)

    it("rank by it when no op runs between two orders", function()
      local a, b = job_in(with, spy("a")), job_in(with, spy("b"))
      for _ = 1, 100 do
        assert.equal("b a", a(b, reached))
        assert.equal("a b", b(a, reached))
      end
    end)

    it("rank by it when seen from a coroutine without blocks", function()
      local a, b, bare = job_in(with, spy("a")), job_in(with, spy("b")), job_in(pcall)
      assert.same({ "b a", "a b" }, { a(b, bare, reached), b(a, bare, reached) })
    end)

    it("let the innermost with or without decide", function()
      local s = spy("s")
      local on, off = job_in(with, s), job_in(without, s)
      assert.same({ "", "s", "s" }, { on(off, reached), off(on, reached), with(s, on, reached) })
    end)

    it("end them in any order", function()
      local a, b = job_in(with, spy("a")), job_in(with, spy("b"))
      with(spy("main"), function()
        b(a)
        assert.equal("b main", b(reached))
        b()
        assert.equal("main", reached())
      end)
    end)

    it("keep no_grad to themselves", function()
      local job = job_in(moth.no_grad)
      x:requires_grad_()
      assert.same(
        { true, false, true },
        { (-x):requires_grad(), job(moth.neg, x):requires_grad(), (-x):requires_grad() }
      )
    end)

    it("lose them on an error", function()
      raises(function() job_in(with, spy("job"))(error, "boom") end, "boom")
      assert.equal("", reached())
    end)

    it("see a switch that was set while they waited", function()
      local job, s = job_in(with, spy("job")), spy("switch")
      finally(function() s:include(false) end)
      s:include(true)
      assert.equal("job switch", job(reached))
    end)

    it("take turns in a hot loop", function()
      local job = coroutine.wrap(with)
      job(spy("job"), function()
        while true do
          yield(-x)
        end
      end)
      for _ = 2, 500 do
        x = job() + 0
      end
      assert.equal(500, #log)
    end)

    it("keep a level's tensors good across a yield", function()
      local function forward(self, call) return self:wrap(self:unwrap(call):forward()) end
      local Level = moth.wrapper({ name = "level", level = true, fallback = forward })
      local job = job_in(with, Level)
      local t = job(moth.neg, x)
      raises(function() t:neg() end, "neg", "level")
      assert.same({ -1, -2 }, with(spy("s"), job, moth.totable, t))
    end)
  end)

  describe("in handlers", function()
    it("may yield from a mode, and leave the resumer's modes on", function()
      local slicer = moth.mode({ name = "slicer", fallback = yielding })
      local function work()
        return with(slicer, function() return (x + 1) * 3 end)
      end
      local result, yields = with(spy("main"), drive, work, function() x:neg() end)
      assert.same({ 2, { "main:neg", "main:add", "main:neg", "main:mul" } }, { yields, log })
      close({ 6, 9 }, result)
    end)

    it("may yield from a mode of the resumer, which stays on for the resumer", function()
      local s = spy("s")
      s:update({ ops = { exp = yielding } })
      local result = with(s, drive, function() return x:exp() end, function() x:neg() end)
      assert.same({ "s:neg" }, log)
      close(x:exp(), result)
    end)

    it("do not return to the handler when it resumes under other blocks", function()
      local s = spy("s")
      s:update({ ops = { exp = yielding } })
      local job = coroutine.wrap(function() return (x:exp()) end)
      with(s, job)
      close(x:exp(), with(spy("other"), with, s, job))
      assert.same({ "other:exp" }, log)
    end)

    it("may yield from a wrapper, inside a composite and in backward", function()
      local W = helpers.forwarding_wrapper("w")
      W:update({ ops = { neg = function(self, call) return self:wrap(yielding(self, self:unwrap(call))) end } })
      local slicer = moth.mode({ name = "slicer", ops = { mul = yielding } })
      local loss = (x:requires_grad_() * 3):sum()
      for _, work in ipairs({
        function() return -W:wrap(x) end,
        function() return with(slicer, moth.outer, x, x) end,
        function() return with(slicer, loss.backward, loss) end,
      }) do
        assert.equal(1, (select(2, drive(work, function() assert.is_true((-x):requires_grad()) end))))
      end
      close({ 3, 3 }, x.grad)
    end)

    it("inherit what is off in the handler that resumes them", function()
      local s = spy("s")
      s:update({ ops = { exp = function(_, call) return coroutine.wrap(call.forward)(call):neg() end } })
      with(spy("below"), with, s, moth.exp, x)
      assert.same({ "below:exp", "below:neg" }, log)
    end)
  end)

  describe("with scopes", function()
    it("are in the resumer's scope if they have no block", function()
      local job, made = job_in(pcall), nil
      moth.scope(function() made = job(moth.neg, x) end)
      raises(function() made:neg() end, "freed")
    end)

    it("are outside it if they have one", function()
      local job, made = job_in(with, spy("job")), nil
      moth.scope(function() made = job(moth.neg, x) end)
      close({ -1, -2 }, made)
    end)

    it("hand what an older tensor holds to a scope that opened later, which spares it too", function()
      local w, total = moth.ones({ 2 }):requires_grad_(), moth.zeros({ 2 })
      local job = coroutine.wrap(function()
        moth.scope(function()
          (w * 2):sum():backward()
          total:add_(w * w * 2)
          yield()
        end)
      end)
      moth.scope(job)
      moth.scope(moth.scope, job)
      close({ 2, 2 }, w.grad)
      total:sum():backward()
      close({ 6, 6 }, w.grad)
    end)

    it("keep their own scopes apart", function()
      local a, b = job_in(moth.scope), job_in(moth.scope)
      local of_a, outside, of_b = a(moth.neg, x), -x, a(b, moth.neg, x)
      a()
      raises(function() of_a:neg() end, "freed")
      close(outside, of_b)
      b()
      raises(function() of_b:neg() end, "freed")
    end)
  end)

  describe("that are abandoned", function()
    it("are collected with their modes and tensors", function()
      local weak = setmetatable({}, { __mode = "k" })
      local function collected()
        for _ = 1, 4 do
          collectgarbage()
        end
        return moth.memory().bytes
      end
      local before = collected()
      for _ = 1, 20 do
        local mode = moth.mode({ name = "abandoned", ops = { neg = yielding } })
        local job = coroutine.create(moth.scope)
        weak[job], weak[mode] = true, true
        assert(coroutine.resume(job, with, mode, moth.neg, moth.zeros({ 1e4 })))
      end
      assert.is_true(collected() <= before)
      assert.is_nil(next(weak))
      assert.equal("s", with(spy("s"), reached))
    end)

    it("may be collected while others are running", function()
      local survivor = job_in(with, spy("survivor"))
      for _ = 1, 10 do
        survivor(job_in, with, spy("abandoned"), moth.scope)
        survivor(collectgarbage)
        assert.equal("survivor", survivor(reached))
      end
    end)
  end)
end)
